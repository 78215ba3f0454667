"""A job's variables and shell lines, and its output on a terminal."""

import pexpect
import pytest

from tests.support import until


def test_resume_keeps_settings_and_names_the_secrets_that_it_did_not_store(user):
    settings = {"MAX_TOKENS": "40960000", "NUM_KEYPOINTS": "17", "TOKENIZER": "gpt2", "AUTHOR": "me"}
    secrets = {"HF_TOKEN": "hf_hidden", "API_TOKENS": "hidden,too", "DB_PASSWORD": "31337", "MY_APIKEY": "123456"}
    script = f"echo {' '.join(f'${name}' for name in settings)} $HF_TOKEN; test $COMPUTEAI_ATTEMPT = 2"
    user.run("--wait", "sh", "-c", script, env=settings | secrets, status=1)
    stored = (user.folder("job") / "spec.json").read_text()
    assert "hidden" not in stored and '"31337"' not in stored
    notes = user("resume", "job", "--wait", env={"HF_TOKEN": "new"}).stderr
    assert "come from this shell: HF_TOKEN." in notes
    assert "lacks some that the job had: API_TOKENS, DB_PASSWORD, MY_APIKEY." in notes
    assert user.log("--attempt", 2) == "40960000 17 gpt2 me new\n"


@pytest.mark.parametrize("name", ["CHECKPOINT_DIR", "JOB_OUTPUT_DIR", "RANK", "COMPUTEAI_ATTEMPT"])
def test_a_variable_that_would_be_overridden_is_refused(user, name):
    assert f"--env cannot set {name}" in user("run", "--env", f"{name}=x", "true", status=2).stderr


def test_every_other_variable_of_a_job_can_be_set(user):
    user.run("--wait", "--ntasks", 2, "env")
    names = {line.partition("=")[0] for line in user.log().splitlines()} - user.environ.keys() - {"PYTHONPATH"}
    free = [name for name in names if not user("run", "--dry-run", f"--env={name}=7", "true", status=None).returncode]
    user.run("--wait", "--ntasks", 2, *(f"--env={name}=7" for name in free), "env", name="set")
    assert free and {f"{name}=7" for name in free} <= set(user.log(name="set").splitlines())


def test_lines_run_once_before_and_after_all_ranks_in_one_shell(user):
    setup = ["--setup-once", "mkdir staged && cd staged; private=$PWD", "--setup-once", "export OMP_NUM_THREADS=5"]
    script = 'sleep "0.$RANK"; echo $OMP_NUM_THREADS > "rank-$RANK"'
    user.run("--wait", "--ntasks", 3, *setup, "--teardown", 'cat "$private"/* > ../all', "sh", "-c", script)
    assert (user.folder("work") / "all").read_text() == "5\n5\n5\n"


@pytest.mark.heavy
def test_a_job_can_be_cancelled_during_its_set_up(user):
    user.run("--setup-once", "echo $$ > pid; exec sleep 600", "true")
    pid = until(lambda: (path := user.folder("work") / "pid").exists() and path.read_text().strip())
    user("cancel", "job")
    until(lambda: user.shell("kill", "-0", pid, status=None).returncode)


def test_logs_on_a_terminal_obey_colours_only(user):
    raw = "\x1b[31mred\x1b[0m\x1b]0;title\x07\x1b[2J\x1b]52;c;YQ==\x1b\\ 1%\r2% \u009b2J é"
    user.run("--wait", "printf", "%s", raw)
    shown = pexpect.run("computeai logs job", env=user.environ, encoding="utf-8")
    assert shown == "\x1b[31mred\x1b[0m 1%\r2% \\x9b2J é"
    assert user.log() == raw.replace("\r", "\n")
