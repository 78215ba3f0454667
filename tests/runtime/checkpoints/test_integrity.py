"""On files that the real libraries wrote."""

import json
import os
import pickle
import zipfile

import h5py
import joblib
import numpy
import pytest
import torch

from computeai_hpc.runtime.checkpoints.integrity import IntegrityResult, check

STATE = {"epoch": 3, "a": torch.ones(300_000), "b": torch.zeros(7, dtype=torch.int64), "c": torch.ones(5).half()}


def write_hdf5(path):
    with h5py.File(path, "w") as file:
        file["layers/kernel"] = numpy.ones(5000)


WRITERS = {
    "zip.pt": lambda path: torch.save(STATE, path),
    "legacy.pt": lambda path: torch.save(STATE, path, _use_new_zipfile_serialization=False),
    "module.pth": lambda path: torch.save(torch.nn.Linear(3, 3), path),
    "arrays.npz": lambda path: numpy.savez(path, a=numpy.ones(99)),
    "plain.pkl": lambda path: path.write_bytes(pickle.dumps({"a": numpy.ones(300_000)})),
    "state.json": lambda path: path.write_text(json.dumps({"step": 5})),
    "model.h5": write_hdf5,
    "torch.h5": lambda path: torch.save(STATE, path),
    "torch.safetensors": lambda path: torch.save(STATE, path),
    "torch.keras": lambda path: torch.save(STATE, path),
    "framed.pt": lambda path: torch.save([torch.ones(1) for _ in range(9000)], path, pickle_protocol=4),
    "late.joblib": lambda path: joblib.dump([list(range(50_000)), numpy.ones(300_000)], path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_whole_passes_and_any_cut_fails(tmp_path, name):
    path = tmp_path / name
    WRITERS[name](path)
    assert check(str(path)) == IntegrityResult()
    size = path.stat().st_size
    for cut in sorted({size - 1, size * 9 // 10, size // 2, min(100, size - 2), 3, 1, 0}, reverse=True):
        os.truncate(path, cut)
        assert check(str(path)).problem, cut


def test_a_zip_that_was_closed_in_mid_save(tmp_path):
    torch.save(STATE, tmp_path / "whole.pt")
    with zipfile.ZipFile(tmp_path / "whole.pt") as whole, zipfile.ZipFile(tmp_path / "cut.pt", "w") as cut:
        for name in whole.namelist():
            if not name.endswith("data/2"):
                cut.writestr(name, whole.read(name))
    assert check(str(tmp_path / "cut.pt")).problem == "lacks some of its tensors"


def test_raw_numbers_may_begin_with_zeros(tmp_path):
    numpy.arange(-20, 20).clip(0).tofile(tmp_path / "weights.bin")
    assert check(str(tmp_path / "weights.bin")) == IntegrityResult(checked=False)


@pytest.mark.parametrize("name", ["model.h5", "model.keras", "model.npz"])
def test_another_format_under_a_known_name_is_not_damaged_but_zeros_are(tmp_path, name):
    path = tmp_path / name
    joblib.dump(numpy.ones(99), path, compress=3)
    assert check(str(path)) == IntegrityResult(checked=False)
    path.write_bytes(bytes(4096))
    assert check(str(path)).problem


def test_nothing_is_unpickled(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    torch.save(Trap(), tmp_path / "a.pt")
    (tmp_path / "b.pkl").write_bytes(pickle.dumps(Trap()))
    assert check(str(tmp_path / "a.pt")) == check(str(tmp_path / "b.pkl")) == IntegrityResult()
    assert not (tmp_path / "sprung").exists()


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_torchs_distributed_format(task):
    import torch.distributed.checkpoint as dcp

    for name in ("first", "second"):
        dcp.save({"a": torch.ones(3)}, checkpoint_id=task.cwd / name, no_dist=True)
    (task.cwd / "second/.metadata").unlink()
    assert task.resumes_from() == ("first", None, None)
