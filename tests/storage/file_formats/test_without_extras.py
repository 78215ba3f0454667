"""What needs h5py or pyarrow names the extra to install, in an install that has neither."""

import sys

import h5py
import numpy
import pytest

from computeai_hpc.errors import InputError
from computeai_hpc.storage.file_formats import preview, signatures, weights


@pytest.fixture
def default_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    monkeypatch.setitem(sys.modules, "pyarrow", None)


@pytest.mark.parametrize(("name", "extra"), [("a.h5", "hdf5"), ("a.parquet", "parquet")])
def test_a_preview_names_the_extra_and_raises_nothing(tmp_path, default_install, name, extra):
    (tmp_path / name).touch()
    shown = preview.preview_file(tmp_path / name, name, 5)
    assert shown.rows == []
    assert f"pip install 'computeai-hpc[{extra}]'" in shown.note


@pytest.mark.parametrize("read", [signatures.keras, lambda path: next(weights.hdf5(path))])
def test_reading_a_model_names_the_extra(tmp_path, default_install, read):
    with pytest.raises(InputError) as refusal:
        read(tmp_path / "model.h5")
    assert "computeai-hpc[hdf5]" in refusal.value.fix


def test_a_job_still_tells_a_keras_model_from_data(tmp_path, monkeypatch):
    with h5py.File(tmp_path / "model.weights.h5", "w") as file:
        file["layers/dense/vars/0"] = numpy.ones(500_000)
    with h5py.File(tmp_path / "model.h5", "w") as file:
        file.attrs["model_config"] = "{}"
    with h5py.File(tmp_path / "features.h5", "w") as file:
        file["hidden_layers"] = numpy.ones(5000)
    monkeypatch.setitem(sys.modules, "h5py", None)
    assert weights.is_keras(tmp_path / "model.weights.h5")
    assert weights.is_keras(tmp_path / "model.h5")
    assert not weights.is_keras(tmp_path / "features.h5")
    assert not weights.is_keras(tmp_path / "missing.h5")
