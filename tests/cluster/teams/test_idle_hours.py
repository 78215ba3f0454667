"""The summaries that jobs leave in a project's folder, and the idle hours that `usage` makes of them."""

import csv
import os
import time

import msgspec
import pytest

from computeai_hpc.cluster.schedulers.slurm.accounting import AccountingRun
from computeai_hpc.cluster.teams.idle_hours import add_up
from computeai_hpc.cluster.teams.period import Period
from computeai_hpc.runtime.supervisor.idleness import GpuSeconds, Idleness
from computeai_hpc.runtime.supervisor.project_summary import ProjectSummary
from computeai_hpc.storage import gpu_hours
from tests.support import SCRIPTS, causes, until

HOUR = 3600
ALWAYS = Period(0, 1e12)


def summary(since=0, until=HOUR, gpus=4, measured=4 * HOUR, idle=HOUR):
    return gpu_hours.GpuSummary(slurm_id="7", since=since, until=until, gpus=gpus, measured=measured, idle=idle)


def read(folder, user="ann", uid=None):
    return list(gpu_hours.read(folder, user, os.getuid() if uid is None else uid, "1970-01", "9999-12"))


def count(summaries, start=0, end=HOUR, gpus=4, period=ALWAYS):
    run = AccountingRun("7", "ann", "vision", "COMPLETED", start, end, end - start, {}, "n1", "/", "job")
    return add_up(summaries, run, gpus, (min(end, period.until) - max(start, period.since)) / HOUR, period)


def test_summaries_are_divided_among_runs_periods_and_components():
    both = [summary(), summary(since=2 * HOUR, until=3 * HOUR, idle=0)]
    assert count(both) == (4, 1)
    assert count(both, start=2 * HOUR, end=3 * HOUR) == (4, 0)
    assert count(both, period=Period(HOUR / 2, HOUR)) == (2, 0.5)
    assert count(both, gpus=1) == (1, 0.25)


def test_tasks_that_share_a_gpu_count_it_once():
    first = summary(until=HOUR, gpus=1, measured=HOUR, idle=HOUR)
    second = summary(since=HOUR / 2, until=2 * HOUR, gpus=1, measured=1.5 * HOUR, idle=0)
    assert count([second, first, first, first], end=10 * HOUR, gpus=1) == pytest.approx((2, 1))


def test_no_summary_can_claim_more_hours_than_slurm_has_counted():
    assert count([summary(measured=1e9, idle=1e12)] * 2) == (4, 4)
    assert count([summary(since=HOUR, until=0), summary(until=0)]) == (0, 0)


def test_a_users_jobs_on_one_host_share_a_file_that_only_they_can_change(tmp_path):
    mask = os.umask(0o077)
    try:
        for _ in range(3):
            gpu_hours.append(tmp_path, "ann", summary())
    finally:
        os.umask(mask)
    (file,) = tmp_path.rglob("*.jsonl")
    assert [path.stat().st_mode & 0o777 for path in (file, *file.parents[:3])] == [0o640, 0o750, 0o770, 0o770]
    assert read(tmp_path) == [summary()] * 3
    assert read(tmp_path, uid=os.getuid() + 1) == []
    file.chmod(0o660)
    assert read(tmp_path) == []


def test_damaged_files_are_passed_over(tmp_path):
    gpu_hours.append(tmp_path, "ann", summary())
    (file,) = tmp_path.rglob("*.jsonl")
    whole = msgspec.json.encode(summary())
    bad = [whole[:20], b"\xff\0", b"[]", b'{"x":' + b"[" * 100_000, whole.replace(b":4,", b":0,")]
    bad += [msgspec.json.encode(summary(idle=amount)) for amount in (-1, 1e300, float("nan"))]
    file.write_bytes(b"\n".join([*bad, whole]))
    os.mkfifo(file.with_name("1970-01@pipe.jsonl"))
    file.with_name("1970-01@folder.jsonl").mkdir()
    file.with_name("1970-01@link.jsonl").symlink_to(file)
    with file.with_name("1970-01@.jsonl").open("wb") as huge:
        huge.truncate(2**40)
        os.fchmod(huge.fileno(), 0o640)
    assert read(tmp_path) == [summary()]
    assert read(tmp_path, "nobody") == []


def test_a_link_in_the_projects_folder_is_not_written_through(tmp_path):
    (tmp_path / "computeai").mkdir()
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "computeai/usage").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(NotADirectoryError):
        gpu_hours.append(tmp_path, "ann", summary())
    assert not any((tmp_path / "elsewhere").iterdir())


def test_a_running_job_writes_as_it_goes_and_makes_up_for_a_failed_write(tmp_path, monkeypatch):
    monkeypatch.setattr("computeai_hpc.runtime.supervisor.project_summary._FIRST_AFTER", 0.01)
    monkeypatch.setattr("computeai_hpc.runtime.supervisor.project_summary._EVERY", 0.01)
    monkeypatch.setenv("SLURM_JOB_USER", "ann")
    failures = []
    monkeypatch.setattr("computeai_hpc.common.log.warning", lambda *_, error: failures.append(error))
    idleness = Idleness(gpus=1, nodes=1)
    folder = tmp_path / "vision"
    writer = ProjectSummary(folder, "7", idleness)
    idleness.total = GpuSeconds(60, 0)
    until(lambda: failures)
    idleness.total = GpuSeconds(120, 60)
    folder.mkdir()
    until(lambda: sum(line.measured for line in read(folder)) == 120)
    idleness.total = GpuSeconds(180, 120)
    writer.close()
    lines = read(folder)
    assert (sum(line.measured for line in lines), sum(line.idle for line in lines)) == (180, 120)


def test_a_lead_sees_whose_hours_were_idle(team):
    alice, bob, lab = team.alice, team.bob, team.lab
    since = ("--since", time.strftime("%Y-%m-%dT%H:%M:%S"))
    config = bob.home / ".config/computeai/config.toml"
    bob.write(config, 'gpu_idle_timeout = "15m"\n' + config.read_text())
    bob.write("gpus.py", (SCRIPTS / "idle_gpus.py").read_text())
    bob.run("--gpus", 1, "gpus.py", "0")
    alice.run("--gpus", 1, "sleep", "2")
    assert causes(bob.wait(state="FAILED")) == ["idle-gpus"]
    alice.wait()
    slurm_ids = ",".join(user.status()["slurm_ids"][0] for user in (alice, bob))
    until(lambda: sorted(lab.admin("sacct", "-aXn", "-j", slurm_ids, "-o", "State").split()) == ["COMPLETED", "FAILED"])

    def report(*options):
        return alice("usage", "--project", "vision", *since, *options)

    def read_rows():
        return {row["user"]: row for row in alice.json("usage", "--project", "vision", *since, "--by", "user")}

    # A job may show in sacct by its id before it shows in a period.
    until(lambda: read_rows().keys() == {"alice", "bob"}, timeout=60)
    rows = read_rows()
    assert rows["bob"]["idle_gpu_hours"] == pytest.approx(rows["bob"]["gpu_hours"]) and rows["bob"]["gpu_hours"]
    assert rows["bob"]["unmeasured_gpu_hours"] == 0
    # This cluster's GPUs cannot be read, so nothing is known of a job that hands in no samples.
    assert rows["alice"]["idle_gpu_hours"] is None
    assert rows["alice"]["unmeasured_gpu_hours"] == rows["alice"]["gpu_hours"] > 0
    table = {row["user"]: row for row in csv.DictReader(report("--by", "user", "--csv").stdout.splitlines())}
    assert table["alice"]["idle_gpu_hours"] == "" and float(table["bob"]["idle_gpu_hours"]) > 0
    assert "Idle GPU hours: bob 0.0" in report().stderr and "alice" not in report().stderr

    (file,) = (lab.root / "projects/vision/computeai/usage/bob").iterdir()
    assert alice.shell("sh", "-c", f"echo >> {file}", status=None).returncode
    assert alice.shell("rm", "-f", file, status=None).returncode
    assert team.carol.shell("cat", file, status=None).returncode
    # A member can put a copy in the folder's place, but the copy is then that member's.
    alice.shell("sh", "-c", "mv bob was-bob && cp -r was-bob bob", cwd=file.parent.parent)
    rows = {row["user"]: row for row in alice.json("usage", "--project", "vision", *since, "--by", "user")}
    assert rows["bob"]["idle_gpu_hours"] is None
    alice.shell("sh", "-c", "rm -r bob && mv was-bob bob", cwd=file.parent.parent)
