import pytest

from tests import reference
from tests.support import CHECKOUT


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run trian.py", "Try: train.py"),
        ("run python missing.py", 'no script "missing.py"'),
        ("run --name a/b train.py", "cannot be a job's name"),
        ("run --name 123 train.py", "would read as a Slurm id"),
        ("run --nodes 0 train.py", "out of range"),
        ("run --ntasks 9999 train.py", "too many for one machine"),
        ("run --time soon train.py", "not a length of time"),
        ("run --time 1m --save-time 5 train.py", "a bare number is minutes"),
        ("run --gpus many train.py", "not a number of GPUs"),
        ("run --env NOVALUE train.py", "has no value"),
        ("run --python /no/python train.py", "not a program"),
        ("run --launcher spark train.py", "one of torch, tensorflow"),
        ("run --resume-args={ckpt} train.py", "Try: {checkpoint}"),
        ("run --keep-best mystery train.py", "mystery:min"),
        ("run --link nothing train.py", "cannot link"),
        ("run --no-requeue --retries 2 train.py", "turns recovery off"),
        ("run missing.toml", "cannot read missing.toml"),
        ("run windows.sh", "Windows line endings"),
        ("status nothing", 'no job "nothing"'),
        ("status ../..", "no job"),
        ("stauts", "Did you mean 'status'"),
    ],
)
def test_mistakes_get_a_cause_and_status_2(user, line, message):
    user.write("windows.sh", b"echo\r\n")
    assert message in user(*line.split(), status=2).stderr
    assert user.json("jobs") == []


def test_a_job_file_with_options_over_it(user):
    user.write("conf/job.toml", 'name = "filed"\nscript = "train.py"\nargs = "--epochs 9"\nntasks-per-node = 3')
    job = user.json("run", "--wait", "--ntasks", 2, "conf/job.toml", "--epochs", 1)
    assert (job["name"], job["attempts"][0]["ranks"]) == ("filed", 2)
    assert job["command"].endswith("train.py --epochs 9 --epochs 1")
    assert "It has 2 ranks" in user("logs", "filed", "--rank", 2, status=2).stderr


def test_a_scripts_output_cannot_drive_the_terminal_through_a_report(user):
    user.run("--wait", "sh", "-c", r"printf '\033]0;title\007'; false", status=1)
    assert r"\x1b]0;title\x07" in user("why", "job").stdout


def test_completion_has_job_names(user):
    user.run("--wait", "true", name="resnet")
    env = {"_COMPUTEAI_COMPLETE": "bash_complete", "COMP_WORDS": "computeai logs re", "COMP_CWORD": "2"}
    assert user(env=env).stdout == "plain,resnet\n"


@pytest.mark.parametrize(
    ("line", "unwanted"),
    [("--help", {"msgspec", "jinja2", "rich"}), ("run true", {"jinja2", "rich", "plotext", "h5py"})],
)
def test_start_up_imports_little(user, line, unwanted):
    listed = user(*line.split(), env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    imported = {line.rpartition("|")[2].strip() for line in listed.splitlines()}
    assert "click" in imported and not imported & unwanted


def test_the_reference_is_current():
    assert (CHECKOUT / "docs/commands.md").read_text() == reference.text(), "run `make docs`"


@pytest.mark.parametrize(
    ("words", "hint"),
    [
        (["python", "-c", "import torch_of_mine"], "resume job --python PATH"),
        (["--launcher", "ray", "train.py"], "pip install ray; then computeai resume job"),
        (["train.py", "--time", "5m"], "--time before the script"),
        (["--sweep", "at=0,1", "train.py", "--do", "crash"], "resume job --failed --fresh-code"),
    ],
)
def test_the_hint_fits_the_crash(user, words, hint):
    assert hint in user.run("--wait", *words, status=1)["next"]
