"""Says, for real chat templates, whether LLaMA-Factory would train on the text that is served. Runs in its Python.

Arguments: the recipe's scripts, a model whose vocabulary is borrowed, and templates. Rows come on the standard input.
"""

import json
import re
import shutil
import sys
from pathlib import Path

from llamafactory.data import get_template_and_fix_tokenizer
from llamafactory.data.converter import SharegptDatasetConverter
from llamafactory.data.parser import DatasetAttr
from llamafactory.data.processor import SupervisedDatasetProcessor
from llamafactory.data.template import TEMPLATES
from llamafactory.hparams import DataArguments
from transformers import AutoTokenizer

SPECIAL = r"<\|[\w/]+\|>|<\uff5c[^\uff5c]+\uff5c>|<\|\w+>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|</assistant>"


def make_model(vocabulary, jinja, folder):
    """Save a tokenizer with this template. It declares no stop token of the template's own."""
    tokenizer = AutoTokenizer.from_pretrained(
        vocabulary, bos_token="<s>", eos_token="</s>", add_bos_token="bos_token" in jinja
    )
    tokenizer.add_tokens(sorted(set(re.findall(SPECIAL, jinja))), special_tokens=True)
    tokenizer.chat_template = jinja
    tokenizer.save_pretrained(folder)
    config = json.loads(Path(vocabulary, "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"eos_token_id": tokenizer.eos_token_id}))
    return tokenizer


def encoded(tokenizer, name, rows):
    """Return the tokens and labels that LLaMA-Factory trains on."""
    arguments = DataArguments(template=name, cutoff_len=8192)
    template = get_template_and_fix_tokenizer(tokenizer, arguments)
    columns = DatasetAttr("file", "rows", formatting="sharegpt", system="system", tools="tools")
    aligned = list(map(SharegptDatasetConverter(columns, arguments), rows))
    batch = {key: [row[key] for row in aligned] for key in aligned[0]}
    made = SupervisedDatasetProcessor(template, tokenizer, None, arguments).preprocess_dataset(batch)
    return list(zip(made["input_ids"], made["labels"], strict=True))


def lessons(examples):
    """Give each run of tokens that is learnt, with all that precedes it."""
    for ids, labels in examples:
        for run in re.finditer("1+", "".join("0" if label == -100 else "1" for label in labels)):
            yield ids[: run.start()], ids[run.start() : run.end()]


def served(tokenizer, messages, tools, **switches):
    """Return the prompt of an engine, which gives a template lists of parts if it takes no plain text."""
    options = {"tools": tools, "tokenize": False, "add_generation_prompt": True, **switches}
    parts = [one | {"content": [{"type": "text", "text": one["content"]}]} for one in messages]
    try:
        if "Qq" in tokenizer.apply_chat_template([{"role": "user", "content": "Qq"}], tokenize=False):
            parts = messages
    except Exception:
        pass
    return tokenizer.apply_chat_template(parts, **options)


def fault(tokenizer, given, examples):
    """Say what is wrong, if anything. Each answer must be learnt once, after its prompt, and up to a stop token."""
    messages, learnt = given["messages"], list(lessons(examples))
    answers = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
    if len(learnt) != len(answers):
        return f"{len(learnt)} answers are learnt"
    for at in answers:
        message = messages[at]
        switches = {"enable_thinking": True} if "<think>" in message["content"] else {}
        prompt = served(tokenizer, messages[:at], given.get("tools"), **switches)
        ids = tokenizer.encode(prompt, add_special_tokens=False)
        answer = next((answer for before, answer in learnt if before == ids), None)
        if answer is None:
            return f"nothing is learnt after {prompt!r}"
        text = tokenizer.decode(answer)
        wanted = re.split("</?think>", message["content"])
        wanted += [call["function"]["arguments"]["city"] for call in message.get("tool_calls", [])]
        if any(part.strip() not in text for part in wanted) or "Action Input" in text:
            return f"it learns {text!r}"
        turn = prompt[-12:] + text
        if turn.count("<think>") > turn.count("</think>") or turn.count("<think>") > 1:
            return f"its thought is malformed in {turn!r}"
        if not text.rstrip().endswith(tuple(tokenizer.added_tokens_encoder)):
            return f"it does not stop after {text!r}"
    return None


def outcome(tokenizer, settings, given, row):
    from computeai_fitting import fit
    from computeai_refusal import Refusal

    Path("rows.jsonl").write_text(json.dumps(row | {"where": "row"}) + "\n")
    try:
        fit(TEMPLATES["tokenizer"], settings, Path(), False)
    except Refusal as refusal:
        return f"refused: {refusal.title}\n{refusal.detail}"
    rows = list(map(json.loads, Path("rows.jsonl").read_text().splitlines()))
    examples = encoded(tokenizer, "tokenizer", rows)
    if problem := fault(tokenizer, given, examples):
        return f"wrong: {problem}"
    return "right: " + " ".join(tokenizer.decode(answer) for _, answer in lessons(examples))


def main(scripts, vocabulary, *templates):
    sys.path.insert(0, scripts)
    from computeai_template import install

    shapes, found = json.load(sys.stdin), {}
    folder = Path("model").absolute()
    settings = {"model_name_or_path": str(folder), "template": "tokenizer", "stage": "sft", "do_train": True}
    settings |= {"dataset": "rows", "finetuning_type": "lora"}
    for path in map(Path, templates):
        shutil.rmtree(folder, ignore_errors=True)
        tokenizer = make_model(vocabulary, path.read_text(), folder)
        install(settings)
        found[path.stem] = {name: outcome(tokenizer, settings, *pair) for name, pair in shapes.items()}
    Path("found.json").write_text(json.dumps(found, indent=1))


if __name__ == "__main__":
    main(*sys.argv[1:])
