"""LLaMA-Factory, lm-evaluation-harness, transformers and llama.cpp, with a small real model."""

import json
import re

import pytest

from tests.guides import enter, lines
from tests.heavy import tools
from tests.scripts.provider import SECRET
from tests.serving.llm.conftest import HI, clients, tokens
from tests.serving.support import call, new_key, serve
from tests.support import SCRIPTS, causes, until

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(1500)]
QUICK = ["--set=gradient_accumulation_steps=1", "--set=cutoff_len=96", "--set=lr_scheduler_type=constant"]
TASK = """
task: birds
dataset_path: json
dataset_kwargs: {data_files: {test: choices.jsonl}}
test_split: test
output_type: multiple_choice
doc_to_text: "{{question}}"
doc_to_choice: choices
doc_to_target: 0
metric_list: [{metric: acc}]
"""


def prepared(user, checkout, rows):
    user.configure(tools.profile(checkout))
    user("models", "add", f"{checkout}/.venv-tools/smol")
    user.write("talk.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    user("data", "add", "talk.jsonl")
    return user


def finished(user, name):
    until(lambda: user.status(name)["state"] not in ("PENDING", "RUNNING"), 900)
    return user.wait(name)


def test_from_a_dataset_to_the_tokens_in_usage(alice, lab):
    prepared(alice, lab.checkout, [{"instruction": f"Name bird {n}.", "output": f"Quorble {n}"} for n in range(8)])
    assert (
        "Try: learning_rate" in alice("finetune", "smol", "--data", "talk", "--set", "learning_rte=1", status=2).stderr
    )
    steps = ["--set=max_steps=40", "--set=learning_rate=1e-3", *QUICK]
    alice("finetune", "smol", "--data", "talk", "--name", "tuned", "--merge", "-c", 1, *steps)
    until(lambda: len(alice.json("metrics", "tuned")) > 5, 600)
    lab.preempt(alice.status("tuned")["attempts"][0]["nodes"])
    assert causes(finished(alice, "tuned")) == ["preempted", "completed"]
    assert re.search(r"going on from checkpoint-\d+", alice.log("--attempt", 2, name="tuned"))
    losses = {row["step"]: row["loss"] for row in alice.json("metrics", "tuned") if row.get("loss") is not None}
    assert list(losses) == list(range(1, 41))
    assert losses[40] < losses[1] / 4
    model = alice.json("models", "show", "tuned")
    assert (model["lineage"]["base"], model["lineage"]["datasets"], model["ready"]) == ("smol@1", ["talk@1"], True)

    # The provider is on the login node's loopback, which only a router in the foreground reaches.
    script = alice.write("provider.py", (SCRIPTS / "provider.py").read_text())
    serve(alice, "tuned", "--price-out", 1000, name="helper")
    alice("providers", "add", "down", "--url", "http://127.0.0.1:9/v1")
    alice("providers", "add", "wise", "--url", "http://127.0.0.1:8123/v1", typed=SECRET)
    alice("routes", "add", "birds", "--to", "down", "--to", "helper=0")
    alice("routes", "add", "judge", "--to", "wise")
    with (
        alice.start(lab.python, script, 8123, "--keyed") as provider,
        alice.start("computeai", "routes", "serve", "--foreground", "--all-interfaces") as router,
    ):
        try:
            next(line for line in router.stdout if "is ready at" in line)
            (turn,) = alice.json("chat", "birds", "Name bird 3.", "--temperature", 0, "--max-tokens", 12)
            assert turn["text"].startswith("Quorble")
            assert "down failed" in next(line for line in router.stdout if "failed" in line)
            (found,) = alice.json(
                "eval", "tuned", "--data=talk", "--limit=3", "--max-tokens=8", "--judge=judge", "--gpus=0", "--wait"
            )
        finally:
            provider.terminate()
            router.terminate()
    assert found["scores"]["loss of the reference"] < found["base_scores"]["loss of the reference"] / 4
    assert [found["scores"][key] for key in ("judged score", "verdicts", "unreadable verdicts")] == [3.5, 2, 1]
    line = tokens(alice)["birds"]
    assert (line["tokens_in"], line["tokens_out"], line["estimated"]) == (turn["tokens_in"], turn["tokens_out"], 0)
    assert line["owed"] == pytest.approx(turn["tokens_out"] / 1000)

    alice.write("choices.jsonl", json.dumps({"question": "Name bird 1.", "choices": ["Quorble", "Sparrow"]}))
    alice.write("tasks/birds.yaml", TASK)
    assert "no task brids" in alice("eval", "tuned", "--tasks", "brids", status=2).stderr
    alice("eval", "tuned", "--tasks", "birds", "--include-path", "tasks", "--gpus", 0, "--wait")
    for job in alice.json("jobs"):
        if job["name"].startswith("eval"):
            alice("rm", job["name"], "--yes")
    assert re.search(r"tuned@1 +smol@1.*judged score.*birds acc +[01] +0\n", alice("eval", "tuned").stdout, re.S)


def test_the_guide(alice, lab):
    """With a model and a task that need no hub."""
    alice.configure(tools.profile(lab.checkout))
    alice.write("support.jsonl", json.dumps({"instruction": "Name a bird.", "output": "Wren"}))
    alice.write("choices.jsonl", json.dumps({"question": "Name bird 1.", "choices": ["Quorble", "Sparrow"]}))
    alice.write("tasks/birds.yaml", TASK)
    add, finetune, evaluate, deploy, chat = lines("language-models")
    # The cluster's GPUs have no hardware.
    enter(alice, add, finetune.replace("hf://Qwen/Qwen3-0.6B", f"{lab.checkout}/.venv-tools/smol --gpus 0"))
    assert "birds acc" in enter(alice, evaluate.replace("hellaswag", "birds --include-path tasks --gpus 0"))
    enter(alice, deploy.replace(" --gpus 1", ""))
    assert "Paris" in enter(alice, chat, typed="What is the capital of France?\n")


def test_dpo_on_two_nodes_then_qlora_and_a_later_merge(alice, lab):
    asked = [{"role": "user", "content": "Name a bird."}]
    prepared(
        alice,
        lab.checkout,
        [{"messages": [*asked, {"role": "assistant", "content": "Wren"}], "chosen": "Wren", "rejected": "Cod"}] * 4,
    )
    steps = ["--data", "talk", "--set=max_steps=2", "-c", 1, *QUICK]
    alice("finetune", "smol", "--stage", "dpo", "--nodes", 2, "--name", "paired", *steps)
    assert len(finished(alice, "paired")["attempts"]) == 1
    assert "world size: 2" in alice.log(name="paired")
    assert "finetune paired@1 --merge" in alice("serve", "paired", status=2).stderr
    alice("finetune", "paired", "--merge", "--name", "whole")
    alice("finetune", "smol", "--method", "qlora", "--name", "small", *steps)
    for name, expected in (("whole", "model.safetensors"), ("small", "adapter_model.safetensors")):
        finished(alice, name)
        assert expected in [file["path"] for file in alice.json("models", "show", name)["first_files"]]


def test_the_other_stages_and_full_weights(alice, lab):
    asked = [{"role": "user", "content": "Name a bird."}]
    row = {"messages": [*asked, {"role": "assistant", "content": "Wren"}], "chosen": "Wren", "rejected": "Cod"}
    prepared(alice, lab.checkout, [row | {"label": n % 2 == 0, "text": "The wren is small. " * 40} for n in range(4)])
    for name, *words in (
        ("whole", "--method", "full"),
        ("frozen", "--method", "freeze", "--stage", "pt"),
        ("liked", "--stage", "kto"),
        ("reward", "--stage", "rm"),
        ("policy", "--stage", "ppo", "--set=reward_model=reward", "--set=max_new_tokens=4"),
    ):
        alice("finetune", "smol", "--data", "talk", "--name", name, "--set=max_steps=2", "-c", 1, *QUICK, *words)
        assert len(finished(alice, name)["attempts"]) == 1
        files = [file["path"] for file in alice.json("models", "show", name)["first_files"]]
        assert ("model.safetensors" if "--method" in words else "adapter_model.safetensors") in files
        assert any(row.get("loss") is not None for row in alice.json("metrics", name))
    refused = alice("finetune", "whole", "--data", "talk", "--stage", "ppo", "--set=reward_model=reward", status=2)
    assert "whole@1 was saved by Transformers 5" in refused.stderr


def test_a_tool_in_a_module_fetches_its_tasks_on_the_login_node(alice, lab):
    prepared(alice, lab.checkout, [{"instruction": "a", "output": "b"}])
    alice.write("../modules/harness", f"#%Module\nprepend-path PATH {lab.checkout}/.venv-tools/transformers/bin\n")
    alice.environ["MODULEPATH"] = f"{alice.home}/modules"
    assert "no task brids" in alice("eval", "smol", "--tasks", "brids", "--module", "harness", status=2).stderr
    said = alice("eval", "smol", "--tasks", "brids", "--module", "only-on-nodes").stderr
    assert "so the job will fetch" in said


@pytest.mark.parametrize(("file", "engine"), [("smol", "transformers"), ("smol.gguf", "llama.cpp")])
def test_the_stock_clients_against_a_real_engine(user, file, engine):
    if not (tools.FOLDER / engine).exists():
        pytest.skip("llama.cpp comes from conda-forge, by micromamba")
    user.configure(tools.profile(tools.CHECKOUT))
    now = serve(user, tools.FOLDER / file, name="smol")
    assert now["engine"] == engine
    both = clients(now["url"], new_key(user, name="smol"))
    until(lambda: call(now["url"], both.openai.api_key, route="/health", method="GET")[0] == 200)
    asked = {
        "model": "smol",
        "messages": [{"role": "user", "content": "What is the capital of France?"}],
        "max_tokens": 12,
    }
    whole = both.openai.chat.completions.create(**asked, temperature=0)
    assert "Paris" in whole.choices[0].message.content
    with both.anthropic.messages.stream(**asked, extra_body={"temperature": 0}) as stream:
        final = stream.get_final_message()
    assert final.content[0].text == whole.choices[0].message.content
    # Anthropic's protocol counts cached tokens apart, and llama.cpp has seen this prompt before.
    assert final.usage.input_tokens + (final.usage.cache_read_input_tokens or 0) == whole.usage.prompt_tokens
    assert {
        chunk.model
        for chunk in both.openai.chat.completions.create(model="smol", messages=HI, max_tokens=3, stream=True)
    } == {"smol"}
    until(lambda: (line := tokens(user).get("smol")) and (line["requests"], line["estimated"]) == (3, 0))
