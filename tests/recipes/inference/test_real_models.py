"""`computeai infer` with the frameworks, beside their own answers."""

import json
import subprocess

import numpy
import pytest

from tests.models import WEIGHTS, linear_onnx
from tests.recipes.inference.support import read_results
from tests.support import CHECKOUT

pytestmark = pytest.mark.heavy
PYTHON = CHECKOUT / ".venv-heavy/bin/python"
X = numpy.random.default_rng(0).normal(size=(100, 4)).astype("float32")
TRAIN = """
    import os, numpy, torch
    x = torch.from_numpy(numpy.load("x.npy"))
    net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 2))
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for batch in x.split(20):
        optimizer.zero_grad()
        net(batch).square().mean().backward()
        optimizer.step()
    torch.save(net.state_dict(), "net.pt")
    torch.export.save(torch.export.export(net.eval(), (x[:1],)), os.path.expanduser("~/fixed.pt2"))
    print(net(x).tolist())
"""
TRAIN_EPOCHS = """
    import numpy, torch
    x = torch.from_numpy(numpy.load("x.npy"))
    net = torch.nn.Linear(4, 2)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for epoch in (1, 2):
        optimizer.zero_grad()
        net(x).square().mean().backward()
        optimizer.step()
        print("epoch", epoch, "loss", 1 / epoch)
        print(net(x).tolist())
        torch.save(net.state_dict(), f"epoch{epoch}.pt")
"""
ASK_ALONE = """
    import json, sys, torch
    from huggingface_hub import snapshot_download
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = snapshot_download(sys.argv[1], allow_patterns=["*.json", "*.txt", "model.safetensors"])
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    answers = []
    for text in sys.argv[2:]:
        if tokenizer.chat_template:
            messages = [{"role": "user", "content": text}]
            text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        given = tokenizer(text, return_tensors="pt")
        made = model.generate(**given, max_new_tokens=10, do_sample=False)[0, given["input_ids"].shape[1] :]
        answers.append(tokenizer.decode(made, skip_special_tokens=True))
    print(json.dumps([folder, answers]))
"""


def add_numbers(user):
    numpy.save(user.project / "x.npy", X)
    user("data", "add", "x.npy")


def read_output(user, name):
    return [list(row.values())[1] for row in read_results(user, name)]


def test_onnx(user):
    add_numbers(user)
    user.write("net.onnx", linear_onnx().SerializeToString())
    user("infer", "net.onnx", "--data", "x", "--wait")
    numpy.testing.assert_allclose(read_output(user, "x-net"), X @ WEIGHTS, rtol=1e-4, atol=1e-5)
    assert "one at a time" not in user.log(name="x-net")


def test_a_jobs_export_and_a_program_of_one_row(user):
    add_numbers(user)
    user.write("train.py", TRAIN)
    user.run("--wait", "--env", "COMPUTEAI_EXPORT_SECONDS=120", "train.py", name="net")
    expected = json.loads(user.log(name="net").splitlines()[-1])
    for model, name in (("net", "exported"), (user.home / "fixed.pt2", "fixed")):
        user("infer", model, "--data", "x", "--name", name, "--wait")
        numpy.testing.assert_allclose(read_output(user, name), expected, atol=1e-5)


def test_a_job_and_its_earlier_epoch(user):
    add_numbers(user)
    user.write("train.py", TRAIN_EPOCHS)
    user.run("--wait", "--env", "COMPUTEAI_EXPORT_SECONDS=120", "train.py", name="net")
    first, last = (json.loads(line) for line in user.log(name="net").splitlines() if line.startswith("[["))
    for model, name, expected in (("net", "last", last), ("net@epoch=1", "first", first)):
        ran = user("infer", model, "--data", "x", "--name", name, "--wait")
        assert "not a checkpoint" not in ran.stderr
        numpy.testing.assert_allclose(read_output(user, name), expected, atol=1e-5)


@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_a_language_model_answers_in_a_batch_as_it_does_alone(user, model):
    prompts = ["The capital of France is", "Hello", "Say, in a few words, why the sky over the sea is blue by day:"]
    user.write("ask.py", ASK_ALONE)
    folder, expected = json.loads(subprocess.check_output([PYTHON, user.project / "ask.py", model, *prompts]))
    user("models", "add", folder, "--name", "lm")
    messages = [{"role": "user", "content": "Hello"}]
    spellings = (messages, json.dumps(messages, indent=1), str(messages))
    rows = [{"prompt": prompt, "system": numpy.nan} for prompt in (*prompts, *spellings, "word " * 9000, numpy.nan)]
    user.write("questions.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    user("data", "add", "questions.jsonl")
    user("infer", "lm", "--data", "questions", "--name", "out", "--max-tokens", 10, "--python", PYTHON, "--wait")
    *answered, as_list, as_json, as_python, long, empty = read_results(user)
    assert as_list["answer"] == as_json["answer"] == as_python["answer"] is not None
    assert [row["answer"] for row in answered] == expected
    assert "context" in long["error"] and empty["error"] == "it has no prompt"
    assert "one at a time" not in user.log(name="out")
