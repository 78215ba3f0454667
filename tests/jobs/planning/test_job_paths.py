import shutil
import subprocess
import zipfile
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace

from computeai_hpc.storage.workspace.records import Submission
from tests.support import User

SHOW = "import os, sys; print(*sys.argv[1:], os.environ.get('WHERE'), sep='\\n')"


@pytest.fixture
def spaced(tmp_path):
    """A user whose workspace has a path that a shell would take apart."""
    return User(tmp_path / "a b'; touch ran; '")


def test_the_paths_reach_a_script_that_reads_no_variables(user):
    user.write("show.py", SHOW)
    user("data", "add", user.write(user.home / "rows/a.txt", "row").parent)
    user.run("--wait", "train.py", "--epochs", "1", name="net")
    words = ["--out={job.output}/x", "{job.checkpoints}", "{job.data}", "{job.model}", "{{job.id}} {{x}} ${job.name}"]
    user.run("--wait", "--data", "rows", "--model", "net", "--env", "WHERE={job.output}", "show.py", *words)
    out, checkpoints, data, model, as_typed, where = user.log().splitlines()
    folders = user.status()["folders"]
    assert (out, checkpoints, where) == (f"--out={folders['output']}/x", folders["checkpoints"], folders["output"])
    assert Path(data, "a.txt").read_text() == "row" and zipfile.ZipFile(model).read("epoch") == b"0"
    assert as_typed == "{job.id} {{x}} ${job.name}"


def test_each_task_gets_its_own_path_also_in_shell_code(spaced):
    code = "touch {job.output}/{n}; echo '{job.output}'"
    setup = "touch {job.checkpoints}/up"
    spaced.run("--wait", "--sweep", "n=4,5", "--checkpoint-dir", "{job.output}", "--setup", setup, "bash", "-c", code)
    output = spaced.folder("output", "job/1")
    assert (output / "5").exists() and spaced.log(name="job/1") == f"{output}\n"
    assert (spaced.folder("checkpoints", "job/0") / "up").exists()
    assert "would not stay text" in spaced("run", "bash", "-c", "eval ls {job.output}", status=2).stderr
    assert not list(spaced.home.parent.rglob("ran"))


def test_roles_get_the_paths(spaced):
    roles = """
        [[roles]]
        name = "words"
        command = ["touch", "{job.output}/a"]
        [[roles]]
        name = "line"
        shell = "touch {job.output}/b"
    """
    spaced.write("job.toml", roles)
    spaced.run("--wait", "job.toml")
    assert sorted(path.name for path in spaced.folder("output").iterdir()) == ["a", "b"]


def test_the_data_is_the_local_copy(user, tmp_path):
    user.configure(f'local_disk = "{tmp_path}"')
    for name in ("rows", "more"):
        user("data", "add", user.write(user.home / name / "a.txt", name).parent)
    both = ["--data", "rows", "--data", "more"]
    assert "Try: {job.data.rows} or {job.data.more}" in user("run", *both, "ls", "{job.data}", status=2).stderr
    user.run("--wait", *both, "--local-copy", "sh", "-c", 'test {job.data.more} = "$DATASET_DIR/more" && echo same')
    assert "copied rows@1, more@1" in user.log() and user.log().endswith("same\n")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("echo {job.outptu}", "Try: {job.output}, or {{job.outptu}} for the braces"),
        ("--sweep n=1,2 echo {job.checkpoint}", "Try: {job.checkpoints}"),
        ("--env A={job.data} true", "Try: add --data NAME"),
        ("echo {job.model}", "Try: add --model NAME"),
    ],
)
def test_a_placeholder_that_stands_for_nothing_is_refused(user, words, message):
    assert message in user("run", *words.split(), status=2).stderr


@pytest.mark.heavy
@pytest.mark.timeout(600)
def test_the_paths_and_a_forks_checkpoint_are_there_in_a_container(alice, lab):
    micromamba = shutil.which("micromamba") or pytest.skip("needs micromamba")
    place = lab.root / "own-apptainer"
    subprocess.run([micromamba, "create", "-yq", "-c", "conda-forge", "--copy", "-p", place, "apptainer"], check=True)
    alice.environ["PATH"] += f":{place}/bin"
    image = alice.home / "image"
    alice.write(image / "bin/busybox", Path("/bin/busybox").read_bytes()).chmod(0o755)
    for tool in ("sh", "cat"):
        (image / "bin" / tool).symlink_to("busybox")
    alice.write(image / "word", "image ")
    alice("data", "add", alice.write("../pets/a.txt", "cat ").parent)
    alice.write("job.sh", 'cat /word "$1/a.txt" $COMPUTEAI_RESUME_CHECKPOINT > "$2/epoch_$3.txt"')
    options = ("--data", "pets", "--local-copy", "--checkpoint-pattern", "epoch_{epoch}.txt")
    alice.run("--wait", "--image", image, *options, "sh", "job.sh", "{job.data}", "{job.checkpoints}", "1")
    arguments = ("--replace-args", "--", "{job.data}", "{job.output}", "2")
    alice("rerun", "job", "--wait", "--same-code", "--from", "job@1", *arguments)
    assert (alice.folder("output", "job-2") / "epoch_2.txt").read_text() == "image cat image cat "


def test_braces_stay_text_in_a_job_that_was_stored_without_path_placeholders(user):
    user.write("show.py", SHOW)
    user.run("--wait", "--env", "WHERE=LITERAL", "show.py", "LITERAL")
    literal = "{job.id} {job.output} {{job.output}} ${job.name}"
    record = user.folder("job") / "requests/1.json"
    stored = msgspec.json.decode(record.read_bytes(), type=Submission)
    spec = replace(stored.spec, env={"WHERE": literal})
    plan = replace(stored.plan, fills_paths=False)
    record.write_bytes(msgspec.json.encode(replace(stored, spec=spec, plan=plan, words=[b"show.py", literal.encode()])))
    user("rerun", "job", "--wait")
    assert user.log(name="job-2").splitlines() == [literal, literal]
    user("resume", "job", "--wait", "--", "{job.output}")
    assert user.log().splitlines()[-3:] == [literal, str(user.folder("output")), literal]
