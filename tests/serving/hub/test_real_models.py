"""Public models give the answers that their own libraries give, whatever else is in the batch."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import msgspec
import numpy
import pytest
from huggingface_hub import snapshot_download

from computeai_hpc.serving.gateway.triton.repository import BACKEND
from computeai_hpc.storage.versions import hub_models
from tests.serving.support import printed_curl, serve, show, with_triton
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
    "timm-labels", "timm-features", "timm-wrapped", "bart",
)  # fmt: skip


def download(name):
    wanted = ["*.json", "*.txt", "model.safetensors"]
    return Path(snapshot_download(PUBLIC[name], allow_patterns=wanted))


def compare(folder, gpus):
    """Return each model's answers from our runner and from its library."""
    paths = {name: download(name) for name in PUBLIC} | {name: folder / name for name in MADE}
    subprocess.run([PYTHON, HERE / "compare.py", "make", folder, paths["minilm"], paths["wav2vec2"]], check=True)
    cases = {
        name: hub_models.recognise(path)._asdict() | {"path": str(path), "gpus": gpus} for name, path in paths.items()
    }
    file = folder / "cases.json"
    file.write_bytes(msgspec.json.encode(cases))
    subprocess.run([PYTHON, HERE / "compare.py", "answer", file], env=os.environ | {"PYTHONPATH": BACKEND}, check=True)
    return json.loads(file.read_text())


def test_a_batch_gets_the_answers_that_the_library_gives_each_row(tmp_path):
    answers = compare(tmp_path, gpus=0)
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
    assert "Give whole pairs" in answers["reranker"]["uneven"]

    # What is longer than a model's own length is read whole, or refused, or cut as its library documents.
    assert "3,002 tokens, and this model reads 512" in answers["sentiment"]["long"]
    assert "longer than the 30 seconds" in answers["sound-classes"]["long"]
    assert answers["minilm"]["long"]["tokens"] == [256]
    assert answers["minilm"]["batch"]["tokens"][:2] == [6, 3]
    for name in ("whisper", "wav2vec2"):
        assert answers[name]["long"]["transcript"][0].lower().count("we are going") == 9, name


TRAIN = """
import os
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments
base = os.path.expanduser("~/minilm")
tokenizer = AutoTokenizer.from_pretrained(base)
model = AutoModelForSequenceClassification.from_pretrained(base, id2label={0: "sport", 1: "food"})
rows = [dict(tokenizer(text), labels=label) for label, text in enumerate(["he scored a goal", "bake the bread"])] * 8
options = TrainingArguments(os.environ["JOB_OUTPUT_DIR"], learning_rate=3e-4, save_total_limit=1, report_to=[])
Trainer(model, options, train_dataset=rows, processing_class=tokenizer).train()
"""


def test_a_trainers_job_and_a_timm_model_are_served_on_nodes_with_no_network(alice):
    with_triton(alice)
    python = f"{alice.lab.checkout}/.venv-heavy/bin/python"
    for name in ("minilm", "timm"):
        shutil.copytree(download(name), alice.home / name)
    alice("run", "--name", "topics", "--python", python, "--wait", alice.write("topics.py", TRAIN))
    serve(alice, "topics", name="topics")
    assert alice.json("predict", "topics", "--text", "bake the bread")["labels"] == [["food", "sport"]]
    assert show(alice, "topics")["max_batch_size"] == 32
    alice("deployments", "stop", "topics")

    serve(alice, alice.home / "timm", "--python", python)
    assert show(alice)["max_batch_size"] == 32
    assert printed_curl(alice)["outputs"][0]["shape"] == [1, 5]
    photo = next(PYTHON.parent.parent.glob("lib/*/site-packages/sklearn/datasets/images/china.jpg"))
    assert "bell cote" in alice("predict", "vision", "-i", alice.write("photo.jpg", photo.read_bytes())).stdout
