"""A torn HDF5 or .keras checkpoint is noticed whether or not h5py is installed."""

import os
import shutil
import sys
import zipfile

import h5py
import numpy
import pytest

from computeai_hpc.runtime.checkpoints import integrity
from computeai_hpc.runtime.checkpoints.integrity import IntegrityResult

# These give the superblock versions 0, 2 and 3, and a superblock that is not at the start.
FORMATS = [{}, {"libver": "v108"}, {"libver": "latest"}, {"userblock_size": 1024}]


@pytest.fixture(params=[True, False], ids=["with h5py", "without h5py"])
def has_h5py(request):
    return request.param


@pytest.fixture
def check(has_h5py, monkeypatch):
    """Check a file. h5py is hidden only meanwhile, since the tests write with it."""

    def run(path):
        with monkeypatch.context() as patch:
            if not has_h5py:
                patch.setitem(sys.modules, "h5py", None)
            return integrity.check(str(path))

    return run


def as_if_killed_now(path):
    """Return a copy, since HDF5 lets a process read a file that it has open itself."""
    return shutil.copy(path, path.with_name("killed.h5"))


@pytest.mark.parametrize("options", FORMATS)
def test_a_whole_file_passes_and_any_cut_fails(tmp_path, check, options, has_h5py):
    path = tmp_path / "model.h5"
    with h5py.File(path, "w", **options) as file:
        file["kernel"] = numpy.ones(5000)
    assert check(path) == IntegrityResult(checked=has_h5py)
    size = path.stat().st_size
    for cut in (size - 1, size // 2, 100, 30, 9, 3):
        os.truncate(path, cut)
        assert check(path).problem, cut


@pytest.mark.parametrize("options", FORMATS)
def test_a_writer_that_is_killed_in_mid_save(tmp_path, check, options):
    path = tmp_path / "model.h5"
    with h5py.File(path, "w", **options) as file:
        assert check(as_if_killed_now(path)).problem == "cut short"
        file["first"] = numpy.ones(50_000)
        assert check(as_if_killed_now(path)).problem == "was not closed by its writer"
        file.flush()
        file["second"] = numpy.ones(50_000)
        assert check(as_if_killed_now(path)).problem == "was not closed by its writer"


@pytest.mark.parametrize(("libver", "is_readable"), [("earliest", True), ("latest", False)])
def test_a_file_that_was_flushed_and_left_open_counts_if_hdf5_can_read_it(tmp_path, check, libver, is_readable):
    path = tmp_path / "model.h5"
    with h5py.File(path, "w", libver=libver) as file:
        file["kernel"] = numpy.ones(5000)
        file.flush()
        assert (check(as_if_killed_now(path)).problem is None) == is_readable


def test_only_h5py_finds_that_a_closed_file_has_no_weights(tmp_path, check, has_h5py):
    h5py.File(tmp_path / "model.h5", "w").close()
    expected = IntegrityResult("has no weights") if has_h5py else IntegrityResult(checked=False)
    assert check(tmp_path / "model.h5") == expected


def test_a_keras_archive(tmp_path, check):
    path = tmp_path / "model.keras"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("config.json", "{}")
    assert check(path).problem == "has no weights"
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("model.weights.h5", "weights")
    assert check(path) == IntegrityResult()
    os.truncate(path, path.stat().st_size - 1)
    assert check(path).problem
