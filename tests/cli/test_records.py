"""Records that are damaged, and jobs that come after one that is removed."""

import pytest

from tests.support import until

GATE = "until [ -e go ]; do sleep 0.1; done"


@pytest.mark.parametrize("record", ["requests/1.receipt.json", "catalogued.json", "tasks/0/attempts/1/events.jsonl"])
def test_a_damaged_record_is_reported(user, record):
    user.run("--wait", "train.py")
    until(lambda: user.status()["model"])
    path = user.folder("job") / record
    path.write_bytes(b"\0" * 40)
    job = user.status()
    assert any(f"{path} is damaged" in warning for warning in job["warnings"])
    assert job["state"] == ("UNKNOWN" if "events" in record else "COMPLETED")


def test_a_damaged_record_of_the_workspace_is_not_taken_for_none(user):
    user.run("--wait", "true")
    (path,) = user.home.rglob("workspace.json")
    whole = path.read_bytes()
    path.write_bytes(whole[:9])
    assert f"{path} is damaged" in user("jobs", status=1).stderr
    path.write_bytes(whole)


def test_rm_never_deletes_a_live_job_whose_records_are_damaged(user):
    user.run("sh", "-c", GATE)
    work = user.folder("work")
    until(work.exists)
    spec = user.folder("job") / "spec.json"
    whole = spec.read_bytes()
    spec.write_bytes(b"")
    assert "still with the scheduler" in user("rm", "--yes", "job", status=2).stderr
    spec.write_bytes(whole)
    (work / "go").touch()
    user.wait()


def test_the_list_of_jobs_follows_a_large_sweep_that_is_resumed(user):
    user.run("--wait", "--array", "0-19%8", "sh", "-c", "[ {task}$COMPUTEAI_ATTEMPT != 31 ]", status=1)
    assert "1 failed, 19 completed" in user("jobs").stdout
    user("resume", "job")
    until(lambda: "20 completed" in user("jobs").stdout)
    assert user("jobs").stdout.splitlines()[1].split()[:4] == ["job", "COMPLETED", "local", "21"]
