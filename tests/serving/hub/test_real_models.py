"""Public models give the answers that their own libraries give, whatever else is in the batch."""

import json
import os
import subprocess
from pathlib import Path

import msgspec
import numpy
import pytest
from huggingface_hub import snapshot_download

from computeai_hpc.serving.gateway.triton.repository import BACKEND
from computeai_hpc.storage.versions import hub_models
from tests.support import CHECKOUT

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(1200)]
PYTHON = CHECKOUT / ".venv-heavy/bin/python"
HERE = Path(__file__).parent
PUBLIC = {
    "timm": "timm/resnet18.a1_in1k",
    "resnet": "microsoft/resnet-50",
    "dinov2": "facebook/dinov2-small",
    "sentiment": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "reranker": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "whisper": "openai/whisper-tiny",
    "wav2vec2": "facebook/wav2vec2-base-960h",
}
MADE = (
    "multi-label", "regression", "convbert", "no-padding", "bare-encoder", "sound-classes", "no-pooler",
    "timm-labels", "timm-features",
)  # fmt: skip


def download(name):
    wanted = ["*.json", "*.txt", "model.safetensors"]
    return Path(snapshot_download(PUBLIC[name], allow_patterns=wanted))


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    paths = {name: download(name) for name in PUBLIC} | {name: folder / name for name in MADE}
    subprocess.run([PYTHON, HERE / "compare.py", "make", folder, paths["minilm"], paths["wav2vec2"]], check=True)
    cases = {name: hub_models.recognise(path)._asdict() | {"path": str(path)} for name, path in paths.items()}
    file = folder / "cases.json"
    file.write_bytes(msgspec.json.encode(cases))
    subprocess.run([PYTHON, HERE / "compare.py", "answer", file], env=os.environ | {"PYTHONPATH": BACKEND}, check=True)
    return json.loads(file.read_text())


def test_a_batch_gets_the_answers_that_the_library_gives_each_row(answers):
    for name, answer in answers.items():
        for output, expected in answer["library"].items():
            found = answer["batch"][output]
            if output in ("labels", "transcript"):
                assert found == expected, name
            else:
                numpy.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4, err_msg=name)
    assert answers["sentiment"]["batch"]["labels"][0] == ["POSITIVE", "NEGATIVE"]
    assert len(answers["multi-label"]["batch"]["labels"][0]) == 7
    assert "going to the park" in answers["whisper"]["batch"]["transcript"][0]

    # What is longer than a model's own length is read whole, or refused, or cut as its library documents.
    assert "3,002 tokens, and this model reads 512" in answers["sentiment"]["long"]
    assert "longer than the 30 seconds" in answers["sound-classes"]["long"]
    assert answers["minilm"]["long"]["tokens"] == [256]
    assert answers["minilm"]["batch"]["tokens"][:2] == [6, 3]
    for name in ("whisper", "wav2vec2"):
        assert answers[name]["long"]["transcript"][0].lower().count("we are going") == 9, name
