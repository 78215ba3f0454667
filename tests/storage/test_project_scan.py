"""What of a project is copied, linked or left out, without starting a job."""

import subprocess

import pytest

from computeai_hpc.common.bundled import PACKAGE
from computeai_hpc.storage.snapshots.git import Repository
from computeai_hpc.storage.snapshots.project_scan import ProjectScan
from computeai_hpc.storage.workspace.layout import OWN_FOLDER_PREFIX


@pytest.fixture
def scan(tmp_path):
    def scan(sizes, tracked=(), named=()):
        for name, size in sizes.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(bytes(size))
        subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
        subprocess.run(["git", "add", "--force", "--", *tracked], cwd=tmp_path, check=True, capture_output=True)
        is_tracked = Repository(tmp_path).is_tracked
        limits = {"link_over": 100, "max_size": 1000}
        return ProjectScan(
            tmp_path, link=set(), needed=set(), named=set(named), skip=set(), is_tracked=is_tracked, **limits
        )

    return scan


def list_copied(result):
    return [entry.path for entry in result.entries if entry.kind == "file"]


def test_what_git_tracks_is_no_output_whatever_its_name(scan):
    sizes = {"results/table.txt": 1, "last.ckpt": 1, "out/.gitkeep": 0, "out/log.txt": 1, "best.pt": 1}
    result = scan(sizes, tracked=["results", "last.ckpt", "out/.gitkeep"])
    assert list_copied(result) == ["last.ckpt", "results/table.txt"]
    assert result.left_out == ["best.pt", "out/"]


def test_weights_that_git_tracks_are_linked_once_there_is_no_room(scan):
    result = scan({"a.pth": 450, "tracked.pth": 90, "untracked.pth": 90}, tracked=["tracked.pth"])
    assert (list_copied(result), result.guarded, result.left_out) == (["a.pth"], ["tracked.pth"], ["untracked.pth"])
    assert result.kept_by_git == {"tracked.pth"}


def test_what_git_ignores_still_reaches_the_job(scan, tmp_path):
    (tmp_path / ".gitignore").write_text("data/\n*.so\nlocal.yaml\n")
    result = scan({"data/rows.csv": 200, "kernel.so": 200, "local.yaml": 1})
    assert (list_copied(result), result.linked) == ([".gitignore", "kernel.so", "local.yaml"], ["data/"])


def test_of_an_output_folder_only_what_the_command_names_is_taken(scan):
    result = scan({"out/best.pt": 1, "out/last.pt": 1}, named=["out/best.pt"])
    assert (list_copied(result), result.left_out) == (["out/best.pt"], ["out/last.pt"])


def test_the_probe_names_a_tasks_own_folders_as_unpacking_expects():
    """The probe runs in the user's Python, so it has the prefix as text of its own."""
    sources = (PACKAGE / "runtime/inject/computeai_probe").glob("*.py")
    assert any(f'= "{OWN_FOLDER_PREFIX}"' in path.read_text() for path in sources)
