"""supervisor.log and the launchers' logs, from jobs that run as local processes."""

import re

from tests.support import until

SECRET = "hunter2"


def attempt_folder(user, number):
    return user.folder("job") / f"tasks/0/attempts/{number}"


def test_each_attempts_log_tells_its_story_and_no_secret(user):
    script = 'echo "$HF_TOKEN"; [ "$COMPUTEAI_ATTEMPT" = 2 ] || { echo {} > "$CHECKPOINT_DIR/epoch_3.json"; exit 7; }'
    user.run("--retries", 1, "--wait", "sh", "-c", script, env={"HF_TOKEN": SECRET})
    first, second = ((attempt_folder(user, number) / "supervisor.log").read_text() for number in (1, 2))
    story = r"Attempt 1 of job has started.*Checkpoint: none.*status 7 by themselves: \[0\].*Retries allowed: 1"
    assert re.search(story + r".*Cause: crashed.*Decision: again", first, re.S)
    assert re.search(r"Checkpoint: \S+epoch_3.json \(epoch 3.*Cause: completed.*Decision: done", second, re.S)
    assert SECRET not in first + second and "WARNING" not in first + second
    assert not list(user.folder("job").rglob("launcher-*.log")) + list(user.folder("job").glob("supervisor-*"))


def test_signals_and_the_limit_that_ends_a_job_are_logged(user):
    user.run("sh", "-c", '[ "$COMPUTEAI_ATTEMPT" = 1 ] && echo waiting && sleep 999')
    user.until_logged("waiting")
    user("requeue", "job")
    user.wait(state="FAILED")
    assert re.search("SIGUSR1.*stopped: requeued", (attempt_folder(user, 1) / "supervisor.log").read_text(), re.S)
    assert "Limit reached: retries" in (attempt_folder(user, 2) / "supervisor.log").read_text()


def test_records_that_cannot_be_written_are_logged(user):
    user.run("sh", "-c", "echo waiting; until [ -e go ]; do sleep 0.1; done")
    user.until_logged("waiting")
    folder = attempt_folder(user, 1)
    go = user.folder("work") / "go"
    (folder / "events.jsonl").rename(folder / "events.saved")
    for name in ("events.jsonl", "rank-0.exit.json"):
        (folder / name).mkdir()
    try:
        go.touch()
        until(lambda: "The supervisor leaves" in (folder / "supervisor.log").read_text(), timeout=30)
    finally:
        (folder / "events.jsonl").rmdir()
        (folder / "events.saved").rename(folder / "events.jsonl")
    assert re.search("recorded: [^.]*Ended.*IsADirectoryError", (folder / "supervisor.log").read_text(), re.S)
    assert "IsADirectoryError" in (folder / "launcher-0.log").read_text()


def test_a_log_that_cannot_be_written_ends_no_job(user):
    script = 'cd "$COMPUTEAI_ATTEMPT_DIR"; until mkdir supervisor.log; do rm supervisor.log; done'
    user.run("--wait", "sh", "-c", script)
    assert user.status()["state"] == "COMPLETED"
    assert (user.folder("job") / "local.log").read_text() == ""
