"""The index gives a stored summary only while the job's folders are as they were."""

import os
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from computeai_hpc.storage.workspace import index
from computeai_hpc.storage.workspace.index import JobIndex, JobSummary
from computeai_hpc.storage.workspace.layout import Workspace

LONG_AGO = 1_600_000_000


class History:
    """Three jobs, each of which is summarised by the text of its spec.json."""

    def __init__(self, root):
        self.workspace = Workspace(root / "workspace")
        self.workspace.prepare()
        self.root = root
        self.read = []
        for job_id in "abc":
            job = self.workspace.job(job_id)
            job.requests.mkdir(parents=True)
            job.tasks.mkdir()
            job.spec.write_text(f"job {job_id}")
            for folder in (job.requests, job.tasks, job.path):
                os.utime(folder, (LONG_AGO, LONG_AGO))

    @property
    def database(self):
        (path,) = self.root.glob("computeai-*/*.db")
        return path

    def open(self, context=""):
        return JobIndex(self.workspace, {"XDG_RUNTIME_DIR": str(self.root)}, "tests", context)

    def summarise(self, job):
        self.read.append(job.id)
        return JobSummary(job.spec.read_bytes(), is_final=True, watched=["tasks"])

    def list_jobs_read(self, context="", **options):
        """List the jobs, check the listing against their files, and return the ids of those that had to be read."""
        self.read = []
        summaries = self.open(context).collect(self.summarise, **options)
        assert summaries == ([job.spec.read_bytes() for job in self.workspace.all_jobs()], True)
        return "".join(self.read)


@pytest.fixture
def history(tmp_path):
    history = History(tmp_path)
    assert history.list_jobs_read() == "cba"
    return history


def test_a_second_listing_reads_no_job(history):
    assert history.list_jobs_read() == ""


@pytest.mark.parametrize("path", ["requests/2.json", "catalogued.json", "tasks/0"])
def test_a_changed_job_is_read_again(history, path):
    changed = history.workspace.job("b").path / path
    changed.touch()
    os.utime(changed.parent, (LONG_AGO + 1, LONG_AGO + 1))
    assert history.list_jobs_read() == "b"
    assert history.list_jobs_read() == ""


def test_a_job_that_has_only_just_changed_is_not_stored(history):
    history.workspace.job("b").request(2).touch()
    assert history.list_jobs_read() == "b"
    assert history.list_jobs_read() == "b"


def test_a_removed_job_leaves_the_index(history):
    shutil.rmtree(history.workspace.job("b").path)
    assert history.open().read_unchecked() == [b"job c", b"job a"]
    assert history.list_jobs_read() == ""
    with closing(sqlite3.connect(history.database)) as connection:
        assert connection.execute("select id from tests order by id").fetchall() == [("a",), ("c",)]


def test_an_unfinished_job_is_read_whatever_the_index_holds(history):
    assert history.list_jobs_read(always_read={"a"}) == "a"


def test_summaries_of_another_context_or_version_are_not_used(history, monkeypatch):
    assert history.list_jobs_read(context="other") == "cba"
    monkeypatch.setattr(index, "__version__", "99")
    assert history.list_jobs_read(context="other") == "cba"


@pytest.mark.parametrize("damage", ["deleted", "header", "cut short", "value", "other columns"])
def test_a_damaged_index_is_made_anew(history, damage):
    path = history.database
    data = path.read_bytes()
    contents = {
        "header": b"x" * len(data),
        "cut short": data[: len(data) // 2],
        "value": data.replace(b"job ", b"bug "),
        "other columns": data.replace(b"checksum", b"checkers"),
    }
    path.unlink()
    if damage in contents:
        path.write_bytes(contents[damage])
    assert history.list_jobs_read() == "cba"
    assert history.list_jobs_read() == ""


def test_a_listing_needs_no_index(history):
    folder = history.database.parent
    shutil.rmtree(folder)
    folder.write_text("not a folder")
    assert history.list_jobs_read(seconds=0) == "cba"


def test_a_listing_that_runs_out_of_time_goes_on_in_the_next_call(history):
    history.database.unlink()
    calls = [history.open().collect(history.summarise, seconds=0) for _ in range(3)]
    assert [(len(summaries), is_complete) for summaries, is_complete in calls] == [(1, False), (2, False), (3, True)]


def test_several_listings_can_fill_the_index_at_once(history):
    history.database.unlink()
    with ThreadPoolExecutor(8) as pool:
        listings = list(pool.map(lambda _: history.open().collect(history.summarise), range(8)))
    assert listings == [([b"job c", b"job b", b"job a"], True)] * 8
    assert history.list_jobs_read() == ""
