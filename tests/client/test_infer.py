"""`computeai infer` from a laptop."""

import json

import pytest

from tests.recipes.inference.support import OUTPUTS, WORDS, add_model, add_texts, expect
from tests.serving.support import with_triton

pytestmark = pytest.mark.heavy
TEXTS = [f"row {number}" for number in range(100)]


def test_a_deployments_model_with_the_loader_that_only_it_was_given(laptop):
    with_triton(laptop.far)
    add_texts(laptop, TEXTS)
    add_model(laptop, "other", "def load(path): ...")
    laptop.write("words.py", WORDS)
    python = ("--python", f"{laptop.lab.tool}/bin/python")
    calling = ("--loader", "words:load", "--input-tensor", "text:string:-1", *OUTPUTS)
    laptop("serve", "other", "--name", "vision", *python, *calling, "--wait")
    laptop("deployments", "stop", "vision")
    ran = laptop("infer", "vision", "--data", "texts", "--name", "labels", "--shards", "2", "--wait")
    assert "100 of 100 rows" in ran.stderr
    laptop("infer", "other.safetensors", "--data", "texts", "--name", "labels", *python, *calling, "--wait")
    for version in ("labels@1", "labels@2"):
        laptop("data", "get", version, "--force")
        lines = (laptop.project / "labels/results.jsonl").read_text().splitlines()
        assert list(map(json.loads, lines)) == expect(TEXTS)
