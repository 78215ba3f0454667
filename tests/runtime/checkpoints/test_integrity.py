"""On files that the real libraries wrote. Those of PyTorch and HDF5 have tests of their own."""

import json
import pickle

import joblib
import numpy
import pytest
import safetensors.numpy

from computeai_hpc.runtime.checkpoints.integrity import IntegrityResult, check
from tests.runtime.checkpoints.cuts import assert_whole_passes_and_any_cut_fails

WRITERS = {
    "arrays.npz": lambda path: numpy.savez(path, a=numpy.ones(99)),
    "plain.pkl": lambda path: path.write_bytes(pickle.dumps({"a": numpy.ones(300_000)})),
    "state.json": lambda path: path.write_text(json.dumps({"step": 5})),
    "late.joblib": lambda path: joblib.dump([list(range(50_000)), numpy.ones(300_000)], path),
    "a.safetensors": lambda path: safetensors.numpy.save_file({"a": numpy.ones(99)}, path, {"format": "np"}),
}


@pytest.mark.parametrize("name", WRITERS)
def test_whole_passes_and_any_cut_fails(tmp_path, name):
    path = tmp_path / name
    WRITERS[name](path)
    assert_whole_passes_and_any_cut_fails(path)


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
