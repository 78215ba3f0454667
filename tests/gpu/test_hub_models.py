"""The hubs' models give their libraries' answers from a GPU too."""

import numpy
import pytest

from tests.serving.hub.test_real_models import compare

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(1200)]


def test_each_kind_of_model_answers_from_the_gpu(tmp_path):
    answers = compare(tmp_path, gpus=1)
    for name, answer in answers.items():
        for output in answer["library"].keys() & {"scores", "embedding"}:
            expected = numpy.array(answer["library"][output])
            rounding = 2e-2 * abs(expected).max()  # A GPU's convolutions multiply in fewer bits.
            numpy.testing.assert_allclose(answer["batch"][output], expected, atol=rounding, err_msg=name)
    for name in ("whisper", "wav2vec2"):
        assert "we are going" in answers[name]["batch"]["transcript"][0].lower()
