"""A fine-tune's text, lengths and devices, and what an evaluation says of its answers, with tiny real models."""

import json
import re
import subprocess

import pytest

from computeai_hpc.common.bundled import PACKAGE
from computeai_hpc.spec.plan import NOT_WORTH_A_RETRY
from tests.heavy import tools
from tests.recipes.test_chat_templates import FRANCE, SHAPES
from tests.serving.llm.test_real_models import TASK, finished
from tests.serving.support import serve
from tests.support import causes

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(1500)]
CONTEXT = 4096
BY_HEART = [
    "--set=max_steps=120",
    "--set=learning_rate=1e-2",
    "--set=gradient_accumulation_steps=1",
    "--set=per_device_train_batch_size=3",
]
ONE_STEP = ["--set=max_steps=1", "--set=gradient_accumulation_steps=1"]
# It has SmolLM2's vocabulary, random weights and no chat template.
MAKE_BASE = f"""
import sys, torch, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1], eos_token="<|endoftext|>")
tokenizer.chat_template = None
tokenizer.add_tokens(["<think>", "</think>"])
tokenizer.save_pretrained(sys.argv[2])
torch.manual_seed(0)
config = transformers.LlamaConfig(
    vocab_size=len(tokenizer), hidden_size=48, intermediate_size=96, num_hidden_layers=2, num_attention_heads=2,
    max_position_embeddings={CONTEXT}, eos_token_id=0, bos_token_id=0, tie_word_embeddings=True,
)
transformers.LlamaForCausalLM(config).save_pretrained(sys.argv[2])
"""
# It always thinks, and its turns end with a token that the model does not declare.
THINKER = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content.split('</think>')[-1] }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
)
# The template's tokens get one row between them, as in a model that never saw them.
FORGET_TOKENS = """
import sys, safetensors.torch
weights = safetensors.torch.load_file(sys.argv[1])
rows = weights["model.embed_tokens.weight"]
rows[1:17] = rows[1].clone()
safetensors.torch.save_file(weights, sys.argv[1], {"format": "pt"})
"""
DIVIDE_TEXTS = """
import json, sys, transformers
from llamafactory.hparams import DataArguments
from computeai_blocks import WholeTexts
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1], add_bos_token=True)
texts = WholeTexts(None, tokenizer, None, DataArguments(cutoff_len=16, packing=True))
blocks = texts.preprocess_dataset({"_prompt": [[{"content": text}] for text in sys.argv[2:]]})["input_ids"]
print(json.dumps([tokenizer.decode(block) for block in blocks]))
"""
OWN_CODE = """
import transformers


class Config(transformers.LlamaConfig):
    model_type = "homemade"


class Model(transformers.LlamaForCausalLM):
    config_class = Config
"""


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    python = tools.FOLDER / "llamafactory/bin/python"
    subprocess.run([python, "-c", MAKE_BASE, tools.FOLDER / "smol", folder], check=True)
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def add_model(user, files, name="tiny"):
    user.configure(tools.profile(user.lab.checkout if user.lab else tools.CHECKOUT))
    for path, content in files.items():
        user.write(f"{name}/{path}", content)
    user("models", "add", name)


def add_rows(user, name, *rows):
    user.write(f"{name}.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    user("data", "add", f"{name}.jsonl")


def asked(question, answer):
    return {"instruction": question, "output": answer}


def train(user, name, *words):
    user("finetune", *words, "--name", name)
    finished(user, name)
    return user.folder("output", name)


def answers(user, name):
    return list(map(json.loads, (user.folder("output", name) / "answers-1.jsonl").read_text().splitlines()))


def test_a_base_model_learns_to_stop_and_to_call_tools(user, base):
    add_model(user, base)
    call = SHAPES["tool"] | {"messages": SHAPES["tool"]["messages"][:2]}
    no_call = {"messages": [call["messages"][0], {"role": "assistant", "content": "Who knows"}]}
    rows = [{"messages": FRANCE}, call, no_call]
    add_rows(user, "talk", *rows)
    train(user, "tuned", "tiny", "--data", "talk", "--method", "full", *BY_HEART)

    serve(user, "tuned", name="helper")
    (turn,) = user.json("chat", "helper", "Capital of France?", "--temperature", 0, "--max-tokens", 20)
    assert turn["text"] == "Paris"

    add_rows(user, "renamed", *rows, asked("Who is there?", "没有人"))
    (found,) = user.json("eval", "tuned", "--data", "renamed", "--max-tokens", 40, "--name", "scored", "--wait")
    assert found["title"] == "renamed@1, on training rows of tuned@1"
    assert (found["scores"]["training rows"], found["base_scores"]["training rows"]) == (3, 0)
    assert found["scores"]["exact match"] == 0.75
    assert found["base_scores"]["cut answers"] == 4
    # These two differ only in their tools.
    _, with_tools, without, _ = answers(user, "scored")
    assert '"city": "Oslo"' in with_tools["answer"]
    assert (without["answer"], without["cut"]) == ("Who knows", False)
    # A judge is shown these lines as they are.
    assert "没有人" in (user.folder("output", "scored") / "answers-1.jsonl").read_text()
    assert re.search(
        r"on training rows of tuned@1.*cut answers.*training rows +3 +0", user("eval", "tuned").stdout, re.S
    )


def test_a_stop_token_that_lora_cannot_teach_is_not_used(user, base):
    files = base | {"chat_template.jinja": THINKER}
    add_model(user, files, name="knowing")
    weights = user.write("weights", base["model.safetensors"])
    subprocess.run([tools.FOLDER / "llamafactory/bin/python", "-c", FORGET_TOKENS, weights], check=True)
    add_model(user, files | {"model.safetensors": weights.read_bytes()})
    add_rows(user, "talk", {"messages": FRANCE})

    said = user("finetune", "tiny", "--data", "talk", "--name", "tuned", *ONE_STEP).stderr
    assert "never trained to write <|im_end|>" in said
    finished(user, "tuned")
    output = user.folder("output", "tuned")
    assert "Assistant:" in (output / "chat_template.jinja").read_text()
    assert json.loads((output / "generation_config.json").read_text())["eos_token_id"] == [0]

    for name, *words in (("whole", "tiny", "--method", "full"), ("known", "knowing")):
        output = train(user, name, *words, "--data", "talk", *ONE_STEP)
        assert (output / "chat_template.jinja").read_text() == THINKER


@pytest.mark.parametrize("count", [3, 13, 14, 40])
def test_no_word_of_a_plain_text_is_left_out(count):
    words = [f" {word}" for word in ("the", "of", "and", "to", "in", "is", "that", "it")]
    text = "".join(words[number % 8] for number in range(count)) + " end"
    command = [tools.FOLDER / "llamafactory/bin/python", "-B", "-c", DIVIDE_TEXTS, tools.FOLDER / "smol", text]
    printed = subprocess.check_output(command, cwd=PACKAGE / "recipes/scripts", text=True)
    *whole, last = [block.removeprefix("<|im_start|>") for block in json.loads(printed.splitlines()[-1])]
    start, expected = "".join(whole), f"{text}<|im_end|>"
    assert expected.startswith(start)
    assert expected.endswith(last)
    assert len(start) + len(last) >= len(expected)


def test_a_thought_is_learnt_and_is_not_scored(user, base):
    add_model(user, base | {"chat_template.jinja": THINKER.encode()})
    thoughtful = asked("Capital of Peru?", "<think>\nIt lies by the sea, below the hills.\n</think>\n\nLima")
    add_rows(user, "talk", asked("Capital of France?", "Paris"), thoughtful, asked("Hello", "Hi"))
    output = train(user, "tuned", "tiny", "--data", "talk", "--method", "full", *BY_HEART)
    assert json.loads((output / "generation_config.json").read_text())["eos_token_id"] == [0, 2]

    (found,) = user.json("eval", "tuned", "--data", "talk", "--max-tokens", 30, "--wait")
    assert (found["scores"]["exact match"], found["scores"]["cut answers"]) == (1, 0)
    assert found["scores"]["loss of the reference"] < 0.2
    user("eval", "tuned", "--data", "talk", "--max-tokens", 5, "--name", "short", "--wait")
    seen = [(row["answer"], row["cut"]) for row in answers(user, "short")]
    assert seen == [("Paris", False), ("", True), ("Hi", False)]


def test_a_named_template_stays_with_an_adapter_and_its_merge(user, base):
    add_model(user, base | {"chat_template.jinja": THINKER.encode()})
    add_rows(user, "talk", asked("Capital of France?", "Paris"))
    named = ["--set=template=alpaca", "--set=default_system=It's {fine}."]
    first = train(user, "first", "tiny", "--data", "talk", *named, *ONE_STEP)
    second = train(user, "second", "first", "--data", "talk", *ONE_STEP)
    whole = train(user, "whole", "second", "--merge")
    for name in ("first", "second"):
        assert "It's {fine}.### Instruction:\nCapital of France?\n\n### Response:\nParis<|endoftext|>" in user.log(
            name=name
        )
    (template,) = {(folder / "chat_template.jinja").read_text() for folder in (first, second, whole)}
    assert "### Response:" in template
    user.json("eval", "whole", "--data", "talk", "--max-tokens", 1, "--wait")
    assert "on training rows of whole@1" in user("eval", "whole").stdout


def test_what_cannot_be_served_is_refused_before_the_queue(user, base):
    add_model(user, base | {"chat_template.jinja": THINKER.encode()})
    add_rows(user, "calls", {"messages": FRANCE}, SHAPES["tool"])
    for command in ("finetune", "eval"):
        said = user(command, "tiny", "--data", "calls", status=2).stderr
        assert "calls@1/calls.jsonl, line 2: the chat template leaves out the tools" in said
    said = user("finetune", "tiny", "--data", "calls", "--set=template=llama3", status=2).stderr
    assert "needs tokens that the model lacks" in said
    said = user("finetune", "tiny", "--data", "calls", "--set=template=deepseekr1", status=2).stderr
    assert re.search(r"cannot be saved with the model\s+It trains on: .*</think>.*\s+The model would be served", said)
    assert user.json("jobs") == []
    user("finetune", "tiny", "--data", "calls", "--set=template=plain", "--dry-run")


def test_no_row_is_cut(user, base):
    add_model(user, base)
    short, long, endless = (asked("word " * count, "The end") for count in (1, 2500, CONTEXT))
    add_rows(user, "long", short, long)
    add_rows(user, "endless", short, long, endless)

    said = user("finetune", "tiny", "--data", "long", "--set=cutoff_len=64", status=2).stderr
    assert "1 of 2 rows are longer than cutoff_len, 64 tokens" in said
    said = user("finetune", "tiny", "--data", "endless", status=2).stderr
    assert "1 of 3 rows are longer than the model's context, 4,096 tokens" in said
    assert "endless.jsonl, line 3" in said

    said = user(
        "finetune", "tiny", "--data=endless", "--skip-long-rows", "--name=job", "--set=num_train_epochs=1"
    ).stderr
    assert "2 rows to learn from" in said
    assert "1 of 3 rows are left out" in said
    limit = int(re.search(r"cutoff_len is raised to 2,(\d+)", said)[1]) + 2000
    assert 2500 < limit < 2520
    finished(user, "job")
    assert "Num examples = 2" in user.log()
    assert f"cutoff_len: {limit}" in (user.folder("output") / "llamafactory.yaml").read_text()


def test_a_text_that_is_shorter_than_a_block_is_learnt(user, base):
    add_model(user, base)
    add_rows(user, "notes", {"text": "The wren is small."})
    train(user, "read", "tiny", "--data", "notes", "--stage", "pt", *ONE_STEP)
    (row,) = user.json("metrics", "read")
    assert row["loss"] > 0


def test_a_job_checks_what_the_login_node_cannot(alice, base):
    add_model(alice, base)
    add_rows(alice, "long", asked("Hello", "Hi"), asked("word " * 100, "The end"))
    setup = f"export PATH={alice.lab.checkout}/.venv-tools/llamafactory/bin:$PATH"
    words = ["tiny", "--data=long", "--set=cutoff_len=64", "--setup", setup, "-c", 1, *ONE_STEP]
    assert "so the job will check" in alice("finetune", *words, "--retries", 3, "--name", "job").stderr
    assert causes(alice.wait(state="FAILED")) == ["crashed"]
    assert "1 of 2 rows are longer than cutoff_len" in alice("why", "job").stdout
    train(alice, "fitted", *words, "--skip-long-rows")
    assert "Num examples = 1" in alice.log(name="fitted")


def test_a_job_that_cannot_use_its_gpus_fails_for_good(alice, base):
    add_model(alice, base)
    add_rows(alice, "talk", asked("Hello", "Hi"))
    alice("finetune", "tiny", "--data", "talk", "--name", "job", "--retries", 3, "--time=10m", "--total-time=1h")
    alice("eval", "tiny", "--data", "talk", "--name", "scored", "--gpus", 1)
    for name in ("job", "scored"):
        assert causes(alice.wait(name, "FAILED")) == ["crashed"]
        said = alice("why", name).stdout
        assert re.search(r"given GPUs, and PyTorch \S+ cannot use them\s+It was built for CPUs", said)
        assert "--gpus 0" in said.rpartition("Try:")[2]
    train(alice, "on-cpus", "tiny", "--data", "talk", "--gpus", 0, *ONE_STEP)


def test_an_older_pytorch_is_checked_too():
    """It has no torch.accelerator."""
    script = "import computeai_devices as d, computeai_refusal as r\nwith r.ending_the_job(): d.choose()"
    environ = {"PYTHONPATH": PACKAGE / "recipes/scripts", "COMPUTEAI_HAS_GPUS": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [tools.CHECKOUT / ".venv-old/bin/python", "-B", "-c", script]
    done = subprocess.run(command, env=environ, capture_output=True, text=True)
    assert done.returncode == NOT_WORTH_A_RETRY
    assert re.search(r"cannot use them\s+It was built for", done.stderr)


def test_tasks_as_chat_with_a_models_own_code(user, base):
    config = json.loads(base["config.json"])
    config |= {"model_type": "homemade", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    add_model(user, base | {"config.json": json.dumps(config).encode(), "own.py": OWN_CODE.encode()})
    user.write("choices.jsonl", json.dumps({"question": "Name bird 1.", "choices": ["Quorble", "Sparrow"]}))
    user.write("tasks/birds.yaml", TASK.replace("{metric: acc}", "{metric: brier_score}"))
    words = ["eval", "tiny", "--tasks", "birds", "--include-path", "tasks"]
    assert "--trust-remote-code" in user(*words, status=2).stderr
    user(*words, "--trust-remote-code", "--wait")
    raw, as_chat = user.json(*words, "--trust-remote-code", "--chat-template", "--wait")
    assert (raw["title"], as_chat["title"]) == ("birds", "birds, as chat")
    assert raw["scores"]["birds brier_score"] != as_chat["scores"]["birds brier_score"]
