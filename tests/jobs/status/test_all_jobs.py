"""A listing from the index says what the jobs' files say. The jobs are those of the stored workspace."""

import os
import shutil
import subprocess
import time

import msgspec
import pytest

from computeai_hpc.client import Client
from computeai_hpc.common import files
from computeai_hpc.jobs.status import all_jobs, reports
from computeai_hpc.storage.workspace.history import TaskRecords
from computeai_hpc.storage.workspace.layout import Workspace
from computeai_hpc.storage.workspace.records import Catalogued
from tests.support import CHECKOUT, User


@pytest.fixture
def user(tmp_path):
    user = User(tmp_path)
    root = user.scratch / "workspace"
    root.mkdir()
    subprocess.run(["tar", "xf", CHECKOUT / "tests/formats/format-1.tar.xz", "--no-same-owner"], cwd=root, check=True)
    user.environ |= {"COMPUTEAI_WORKSPACE": str(root), "XDG_RUNTIME_DIR": str(user.scratch)}
    user.workspace = Workspace(root)
    return user


@pytest.fixture
def indexed(user, monkeypatch):
    """The same user, with an index that holds all the jobs."""
    monkeypatch.setattr(all_jobs, "FEWEST_INDEXED_JOBS", 1)
    read_files(user)  # This clears the marks of unfinished jobs.
    Client(user.environ).jobs.all_as_json()
    return user


def read_files(user):
    return Client(user.environ).jobs.all(last=10**6)


def read_index(user):
    """Return the listing by job name, after checking that it is what the files say."""
    jobs = Client(user.environ).jobs
    expected = read_files(user)
    assert jobs.all_as_json().reports == list(map(msgspec.json.encode, expected))
    assert jobs.all() == expected
    return {job.name: job for job in expected}


def test_a_warm_index_spares_every_job(indexed, monkeypatch):
    expected = read_files(indexed)
    monkeypatch.delattr(reports, "read_listed_job")
    assert len(expected) == 4
    assert Client(indexed.environ).jobs.all() == expected


def test_a_stray_folder_whose_name_is_not_text(indexed):
    os.mkdir(os.fsencode(indexed.workspace.jobs) + b"/x\xff")
    assert [job.state for job in read_index(indexed).values()].count("UNKNOWN") == 1


def test_a_resume_is_seen(indexed):
    job = indexed.workspace.named("crashed")
    submission = msgspec.structs.replace(TaskRecords(job).submission, time=time.time())
    files.create(job.request(2), submission)
    assert read_index(indexed)["crashed"].cause != "crashed"


def test_a_new_name_and_a_removal_are_seen(indexed):
    job = indexed.workspace.named("crashed")
    files.replace(job.spec, msgspec.structs.replace(TaskRecords(job).job, name="renamed"))
    shutil.rmtree(indexed.workspace.named("sweep").path)
    assert read_index(indexed).keys() == {"preempted", "renamed", "cancelled"}


def test_a_new_model_is_seen(indexed):
    files.replace(indexed.workspace.named("preempted").catalogued, Catalogued(model="best@7"))
    assert read_index(indexed)["preempted"].model == "best@7"


def test_a_late_attempt_of_a_job_without_a_final_record_is_seen(indexed):
    job = indexed.workspace.named("cancelled")
    files.delete_tree(job.task().attempts)
    job.task().attempts.mkdir(parents=True)
    for folder in (job.task().attempts, job.path):
        os.utime(folder, (1, 1))
    assert read_index(indexed)["cancelled"].attempts == []
    shutil.copytree(indexed.workspace.named("crashed").task().attempt(1).path, job.task().attempt(1).path)
    assert len(read_index(indexed)["cancelled"].attempts) == 1


def test_a_purged_job_is_reported_as_damaged(indexed):
    indexed.workspace.named("crashed").spec.unlink()
    assert read_index(indexed)["crashed"].state == "UNKNOWN"


def test_a_new_purge_period_is_seen(indexed):
    indexed.configure("purge_days = 17")
    assert read_index(indexed)["crashed"].purge_days == 17


def test_the_command_prints_the_same_from_the_index(user):
    original = user.workspace.named("preempted").path
    for number in range(all_jobs.FEWEST_INDEXED_JOBS):
        copy = original.with_name(f"20200101-000000-{number:07}")
        shutil.copytree(original, copy, symlinks=True, copy_function=os.link)
    expected = read_files(user)
    expected_json = msgspec.json.format(msgspec.json.encode(expected)).decode() + "\n"
    newest = [line.split() for line in user("jobs").stdout.splitlines()]
    for _ in ("cold", "warm"):
        table = [line.split() for line in user("jobs", "--all").stdout.splitlines()]
        assert table[: len(newest)] == newest
        assert len(table) == len(expected) + 1
        assert user("jobs", "--all", "--json").stdout == expected_json
    assert list(user.scratch.glob("computeai-*/*.db"))


@pytest.mark.parametrize("line", ["jobs", "jobs --all", "jobs --json", "status crashed", "run --dry-run true"])
def test_a_command_that_needs_no_index_does_not_import_it(user, line):
    listing = user(*line.split(), env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    imported = {entry.rpartition("|")[2].strip() for entry in listing.splitlines()}
    assert "click" in imported
    assert not imported & {"sqlite3", "sqlite_utils", "numpy"}
