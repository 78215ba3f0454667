"""`computeai get`. Most tests call the client twice over: on the login node, and through the agent as a laptop does."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from computeai_hpc.client import Client
from computeai_hpc.common import progress
from computeai_hpc.errors import InputError
from computeai_hpc.jobs.results import outputs
from computeai_hpc.storage.snapshots.file_kinds import GET_MARK, GET_RECORD
from tests.client.test_calls import remote  # noqa: F401

WRITER = """
    import os, shutil, helper
    def write(path, text):
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        with open(path, "w") as file:
            file.write(text)
    write("out/model.bin", "weights")
    write("notes.txt", "rewritten")
    write("data/cache.txt", "made")
    write(os.environ["JOB_OUTPUT_DIR"] + "/plot.png", "plot")
    write(os.environ["CHECKPOINT_DIR"] + "/epoch_1/state.bin", "state")
    shutil.copy2("config.yaml", "out/config.yaml")
    os.symlink("model.bin", "out/last.bin")
    os.symlink("epoch_1", os.environ["CHECKPOINT_DIR"] + "/best")
    os.symlink(os.environ["HOME"], "out/home")
    os.symlink("..", "out/up")
    os.symlink("loop", "out/loop")
    os.mkfifo("out/pipe")
"""
WRITTEN = {
    "data/cache.txt": "made",
    "job-checkpoints/best/state.bin": "state",
    "job-checkpoints/epoch_1/state.bin": "state",
    "job-output/plot.png": "plot",
    "notes.txt": "rewritten",
    "out/config.yaml": "lr: 1",
    "out/last.bin": "weights",
    "out/model.bin": "weights",
}


def read_tree(folder):
    paths = [path for path in folder.rglob("*") if path.name not in (GET_MARK, GET_RECORD)]
    assert not any(map(Path.is_symlink, paths))
    return {str(path.relative_to(folder)): path.read_text() for path in paths if path.is_file()}


@pytest.fixture(params=["here", "laptop"])
def results(request, user):
    client = request.getfixturevalue("remote") if request.param == "laptop" else Client(user.environ)
    return client.results


@pytest.fixture
def work(user):
    """The working folder of a job that has ended, in which a test writes as the job would have."""
    user.run("--wait", "sh", "-c", "echo one > a.bin; mkdir out; echo two > out/b.bin")
    return Path(Client(user.environ).jobs.status("job").folders["work"])


def test_outputs_are_what_the_script_wrote(user):
    user.write("write.py", WRITER)
    user.write("helper.py")
    user.write("config.yaml", "lr: 1")
    user.write("notes.txt", "frozen")
    user.write("data/large.bin", bytes(20_000_000))
    user.run("--wait", "write.py")
    copied = user("get", "job")
    assert read_tree(user.project / "job") == WRITTEN
    assert copied.stdout.startswith("Copied 8 files of job")
    assert copied.stderr == "note: out/home is left out, since it is a link that leads out of the job's folders.\n"
    assert "is up to date" in user("get", "job").stdout
    assert [file["path"] for file in user.json("get", "job", "--list")] == list(WRITTEN)

    results = Client(user.environ).results
    folders = Client(user.environ).jobs.status("job").folders
    for path, expected in {
        "out/last.bin": ["out/last.bin"],
        "./job-checkpoints/best/": ["job-checkpoints/best/state.bin"],
        "*.png": ["job-output/plot.png"],
        folders["output"]: ["job-output/plot.png"],
    }.items():
        assert [file.path for file in results.outputs("job", [path]).files] == expected
    for path in ("write.py", "data/large.bin", "out/home/project/write.py", str(user.project / "write.py")):
        with pytest.raises(InputError, match="has no output"):
            results.outputs("job", [path])
    with pytest.raises(InputError, match="leads out"):
        results.outputs("job", ["../attempts"])

    next(Path(folders["job"]).glob("snapshots/*.tar")).unlink()
    assert {file["path"] for file in user.json("get", "job", "--list")} == WRITTEN.keys() - {"out/config.yaml"}


def test_a_sweep_and_one_of_its_tasks(user):
    user.run("--wait", "--sweep", "x=a,b", "sh", "-c", "echo {x} > x.txt; echo y > y.txt", name="lr")
    user("get", "lr/1")
    assert read_tree(user.project / "lr") == {"1/x.txt": "b\n", "1/y.txt": "y\n"}
    assert user.json("get", "lr", "x.txt")["copied"] == ["0/x.txt"]
    assert [file.path for file in Client(user.environ).results.outputs("lr", ["0/y.txt"]).files] == ["0/y.txt"]


def test_a_copy_is_not_frozen_as_the_next_jobs_code(user, work):
    user.write("configs/own.txt")
    results = Client(user.environ).results
    results.get("job", str(user.project / "copies/job"))
    results.get("job", str(user.project / "configs"), ["a.bin"])
    user.run("--wait", "find", ".", "-type", "f", name="next")
    assert sorted(user.log(name="next").split()) == ["./configs/a.bin", "./configs/own.txt", "./train.py"]
    user.run("--wait", "cat", "copies/job/a.bin", name="reader")
    user.write("copies/job/arch/net.yaml")
    user.run("--wait", "true", name="later")
    assert (user.folder("work", "later") / "copies/job/arch/net.yaml").exists()


def test_a_task_updates_the_copy_that_came_with_its_sweep(user, tmp_path):
    user.run("--wait", "--array", "0-1", "sh", "-c", "echo first > out.txt")
    results = Client(user.environ).results
    results.get("job", str(tmp_path / "copy"))
    (user.folder("work", "job/1") / "out.txt").write_text("second")
    assert results.get("job/1", str(tmp_path / "copy/1")).updated == ["out.txt"]


def test_above_the_working_folder_and_checkpoints_elsewhere(user, tmp_path):
    subprocess.run(["git", "init", "-q", user.project], check=True)
    script = user.write("sub/train.py", (user.project / "train.py").read_text() + "open('../up.txt', 'w').close()")
    elsewhere = tmp_path / "saves"
    elsewhere.mkdir()
    (elsewhere / "epoch_9.pt").write_text("of an older job")
    words = ["--checkpoint-dir", elsewhere, "train.py", "--epochs", 1, "--file", elsewhere / "epoch_{epoch}.pt"]
    user.run("--wait", *words, cwd=script.parent)
    paths = [file.path for file in Client(user.environ).results.outputs("job").files]
    assert paths == [f"job-elsewhere{elsewhere}/epoch_0.pt", "job-project/up.txt"]


def test_a_job_in_place_has_what_changed_while_it_ran(user):
    user.run("--wait", "--in-place", "sh", "-c", "echo a > a.txt")
    user.write("later.txt")
    for _ in range(2):
        copied = user.json("get", "job")
        assert copied["files"] == ["a.txt"] and "ran in place" in copied["notes"][0]


def test_earlier_copies_are_updated_and_the_users_files_are_kept(results, work, tmp_path):
    target = tmp_path / "copy"
    (work / "caf\udce9").write_text("odd")
    assert results.get("job", str(target)).copied == ["a.bin", "caf\udce9", "out/b.bin"]
    assert results.get("job", str(target)).copied == []

    (work / "a.bin").write_text("new\n")
    (target / "out/b.bin").unlink()
    again = results.get("job", str(target))
    assert (again.copied, again.updated) == (["a.bin", "out/b.bin"], ["a.bin"])

    (target / GET_RECORD).unlink()
    assert results.get("job", str(target)).copied == []

    (target / "a.bin").write_text("own\n")
    (work / "c.bin").write_text("three")
    with pytest.raises(InputError, match=r"(?s)differ.*a\.bin.*Nothing was copied"):
        results.get("job", str(target))
    assert (target / "a.bin").read_text() == "own\n" and not (target / "c.bin").exists()
    assert results.get("job", str(target), force=True).replaced == ["a.bin"]
    assert (target / "a.bin").read_text() == "new\n"

    (target / "a.bin").write_text("own\n")
    (work / "a.bin").write_text("newer\n")
    with pytest.raises(InputError, match="differ"):
        results.get("job", str(target))


def test_the_copy_of_another_job_is_not_updated(user, work, tmp_path):
    user.run("--wait", "sh", "-c", "echo other > a.bin", name="other")
    results = Client(user.environ).results
    results.get("job", str(tmp_path / "copy"))
    with pytest.raises(InputError, match="differ"):
        results.get("other", str(tmp_path / "copy"))


def test_nothing_is_written_through_a_link_or_into_the_job(user, work, tmp_path, monkeypatch):
    results = Client(user.environ).results
    target = tmp_path / "copy"
    outside = tmp_path / "outside"
    target.mkdir()
    outside.mkdir()
    (outside / "kept").write_text("kept")
    for name in ("out", GET_RECORD):
        (target / name).symlink_to(outside)
        with pytest.raises(InputError, match="is a link"):
            results.get("job", str(target), force=True)
        (target / name).unlink()
    (target / "a.bin").symlink_to(outside / "kept")
    with pytest.raises(InputError, match="differ"):
        results.get("job", str(target))
    results.get("job", str(target), force=True)
    assert read_tree(outside) == {"kept": "kept"} and read_tree(target)["a.bin"] == "one\n"
    with pytest.raises(InputError, match="inside the folders of job"):
        results.get("job", str(work / "copy"))
    with pytest.raises(InputError, match="is not a folder"):
        results.get("job", str(outside / "kept/copy"))
    monkeypatch.setattr(outputs, "MOST_FILES", 1)
    with pytest.raises(InputError, match="has over 1 outputs"):
        results.outputs("job")


def test_a_cut_copy_leaves_no_half_file_and_goes_on(results, work, tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_REPORTS", 0)
    content = os.urandom(4_000_000)
    (work / "big.bin").write_bytes(content)
    target = tmp_path / "copy"

    def cut(done):
        if done.done > 2_000_000:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        results.get("job", str(target), watcher=cut)
    assert not (target / "big.bin").exists()
    reports = []
    assert results.get("job", str(target), watcher=reports.append).copied == ["big.bin", "out/b.bin"]
    assert reports[-1].total < 2_000_000
    assert (target / "big.bin").read_bytes() == content
    assert sorted(os.listdir(target)) == [GET_RECORD, GET_MARK, "a.bin", "big.bin", "out"]


def test_a_file_that_changes_under_the_copy_is_never_taken_in_part(user, work, tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_REPORTS", 0)
    results = Client(user.environ).results
    for name in ("busy.bin", "train.log"):
        (work / name).write_bytes(bytes(1_000_000))

    def write_as_the_job(_):
        (work / "a.bin").write_text("a longer version")
        os.utime(work / "a.bin", (2e9, 2e9))
        (work / "out/b.bin").unlink(missing_ok=True)
        for name in ("busy.bin", "train.log"):
            with (work / name).open("ab") as file:
                file.write(b"more")

    result = results.get("job", str(tmp_path / "copy"), watcher=write_as_the_job)
    assert (result.files, result.missed) == (["a.bin", "train.log"], ["busy.bin"])
    assert sorted(os.listdir(tmp_path / "copy")) == [GET_RECORD, GET_MARK, "a.bin", "out", "train.log"]
    assert (tmp_path / "copy/a.bin").read_text() == "a longer version"


def test_a_running_jobs_unfinished_checkpoint_is_left_out(user):
    user.write("tear-now")
    user.run("train.py", "--at", 1, "--do", "tear")
    user.until_logged("waiting")
    listing = Client(user.environ).results.outputs("job")
    assert [file.path for file in listing.files] == ["job-checkpoints/epoch_0.pt"]
    assert "epoch_1.pt is left out" in listing.notes[0]


@pytest.mark.heavy
def test_memory_does_not_grow_with_a_file(user):
    user.run("--wait", sys.executable, "-c", "open('big.bin', 'wb').truncate(2**30)")
    assert user.peak_megabytes("get", "job") < 100
    assert (user.project / "job/big.bin").stat().st_size == 2**30
