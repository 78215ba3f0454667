"""What a name that the user typed is taken to mean."""

import pytest

from computeai_hpc.common.text import model_source
from computeai_hpc.spec.goals import lower_is_better


@pytest.mark.parametrize(
    ("metric", "lower"),
    {"val_mape": True, "dice_loss": True, "wer": True, "map50": False, "confidence": None, "power": None}.items(),
)
def test_which_way_a_metric_improves(metric, lower):
    assert lower_is_better(metric) is lower


@pytest.mark.parametrize(
    ("typed", "is_path"),
    {"net@2": False, "run": False, "run/3": False, "org/model": False, "run/best.pt": True, "a.onnx": True}.items(),
)
def test_a_model_or_a_job_goes_before_a_file(tmp_path, typed, is_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "a.onnx").touch()
    assert model_source(typed, str(tmp_path), ["net"], ["run"]) == (str(tmp_path / typed) if is_path else typed)
