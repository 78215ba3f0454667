"""What fine-tunes and evaluations decide without their tools: a row's messages, and which rows were trained on."""

import json
import struct

import pytest

from computeai_hpc.recipes import conversations, trained_on
from computeai_hpc.recipes.scripts.computeai_messages import make_messages, read_tools
from computeai_hpc.spec.plan import GIVES_UP, NOT_WORTH_A_RETRY
from tests.support import causes

QUESTION = {"role": "user", "content": "Does it rain?"}
ANSWER = {"role": "assistant", "content": "No"}
SAVE_MODEL = """
import os, shutil
shutil.copytree("weights", os.environ["JOB_OUTPUT_DIR"], dirs_exist_ok=True)
"""


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def digests(row):
    return trained_on.digests(conversations.normalised(row, "eval"))


def write_model(user):
    header = json.dumps({"w": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}).encode()
    user.write("weights/model.safetensors", struct.pack("<Q", len(header)) + header + bytes(4))
    user.write("weights/config.json", json.dumps({"architectures": ["LlamaForCausalLM"]}))


def test_calls_keep_their_remark_and_results_stay_apart():
    calls = [{"function": {"name": "weather", "arguments": json.dumps({"city": city})}} for city in ("Oslo", "Rome")]
    asks = {"role": "assistant", "content": "Let me look.", "tool_calls": calls}
    results = [{"role": "tool", "content": text} for text in ("wet\nand cold", "dry")]
    row = conversations.normalised({"messages": [QUESTION, asks, *results, ANSWER]}, "sft")
    _, calling, first, second, _ = make_messages(row["conversations"], row["system"])
    assert calling["content"] == "Let me look."
    assert [call["function"]["arguments"]["city"] for call in calling["tool_calls"]] == ["Oslo", "Rome"]
    assert (first["content"], second["content"]) == ("wet\nand cold", "dry")
    assert [first["tool_call_id"], second["tool_call_id"]] == [call["id"] for call in calling["tool_calls"]]


def test_bare_functions_become_tools():
    tool = {"type": "function", "function": {"name": "weather"}}
    assert read_tools(json.dumps([{"name": "weather"}, tool])) == [tool, tool]


def test_a_question_is_known_in_any_form():
    later = {"role": "user", "content": "And tomorrow?"}
    both = digests({"messages": [QUESTION, ANSWER, later, ANSWER]})
    assert digests({"instruction": "does it  rain? ", "output": "Yes"}) == both[:1]
    assert digests({"messages": [later, ANSWER]})[0] not in both


def test_training_rows_are_counted_under_any_name(user):
    write_model(user)
    user.write("save.py", SAVE_MODEL)
    learnt, unseen = ({"instruction": text, "output": "No"} for text in ("Does it rain?", "Does it snow?"))
    user.write("talk/train.jsonl", lines(learnt))
    user.write("talk/test.jsonl", lines(unseen))
    user.write("other.jsonl", lines({"messages": [QUESTION, ANSWER]}, unseen))
    user("data", "add", "talk")
    user("data", "add", "other.jsonl")
    user.run("--data", "talk", "save.py")
    user.wait()
    assert "job@1 was trained on 1 of these 2 questions" in user("eval", "job", "--data", "other", "--dry-run").stderr
    assert "was trained on" not in user("eval", "job", "--data", "talk", "--dry-run").stderr


def test_a_question_with_images_is_refused_by_name(user):
    user.write("seen.jsonl", lines({"instruction": "<image>What is it?", "output": "A wren", "images": ["a.png"]}))
    user("data", "add", "seen.jsonl")
    assert "seen.jsonl, line 1: it has images" in user("eval", "any", "--data", "seen", status=2).stderr


@pytest.mark.parametrize(("words", "attempts"), [([], 2), (["--env", f"{GIVES_UP}=1"], 1)])
def test_only_a_job_that_says_so_gives_up_by_its_exit_status(user, words, attempts):
    user.write("quit.py", f"raise SystemExit({NOT_WORTH_A_RETRY})")
    user.run("--retries", 1, *words, "quit.py")
    assert len(causes(user.wait(state="FAILED"))) == attempts


def test_lora_is_told_where_gpt2s_layers_are(user):
    write_model(user)
    user.write("weights/config.json", json.dumps({"architectures": ["GPT2LMHeadModel"], "model_type": "gpt2"}))
    user.write("talk.jsonl", lines({"messages": [QUESTION, ANSWER]}))
    user("models", "add", "weights")
    user("data", "add", "talk.jsonl")
    assert "lora_target: c_attn" in user("finetune", "weights", "--data", "talk", "--dry-run").stderr
