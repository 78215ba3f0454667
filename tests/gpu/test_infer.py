"""`computeai infer` on a GPU, where one bad row spoils the process for all that follow."""

import json

import pytest

from tests.recipes.inference.support import add_model, read_results
from tests.support import CHECKOUT

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(600)]
SQUARES = """
    import torch

    def load(path):
        return torch.nn.Embedding.from_pretrained(torch.arange(200.0)[:, None] ** 2)
"""


def test_a_number_outside_the_vocabulary_spoils_only_its_own_row(user):
    add_model(user, "squares", SQUARES, "--input-tensor=x:int64:-1", "--output-tensor=y:float32:-1,1")
    numbers = [*range(100), 10_000, *range(100, 200)]
    user.write("numbers.jsonl", "".join(json.dumps({"x": number}) + "\n" for number in numbers))
    user("data", "add", "numbers.jsonl")
    python = CHECKOUT / ".venv-heavy/bin/python"
    user("infer", "squares", "--data", "numbers", "--name", "out", "--gpus", "1", "--python", python, "--wait")
    assert [row["y"] for row in read_results(user)] == [[number**2] if number < 200 else None for number in numbers]
