"""Scores models, in the Python of lm-evaluation-harness. After an interruption, those that are done are passed over."""

import json
import math
import os
import re
import sys
import unicodedata
from collections import Counter
from pathlib import Path
from typing import Any

Json = dict[str, Any]


def _manager(asked: Json) -> Any:
    from lm_eval.tasks import TaskManager

    if asked["folder"] and os.path.isdir(asked["folder"]):
        os.chdir(asked["folder"])
    return TaskManager(include_path=asked["include_path"])


def fetch(asked: Json) -> None:
    from lm_eval.tasks import get_task_dict

    manager = _manager(asked)
    if unknown := [name for name in asked["tasks"] if name not in manager.all_tasks]:
        sys.exit(f"There is no task {', '.join(unknown)}.")
    get_task_dict(asked["tasks"], manager)


def _loaded(model: Json) -> Any:
    import torch
    from lm_eval.models.huggingface import HFLM

    gpus = torch.cuda.device_count()
    where = (
        {"device": "cuda", "batch_size": "auto", "parallelize": gpus > 1}
        if gpus
        else {"device": "cpu", "dtype": "float32"}
    )
    return HFLM(pretrained=model["path"], peft=model["adapter"], **where)


def on_tasks(asked: Json, model: Json, record: Path) -> Json:
    from lm_eval import simple_evaluate

    found = simple_evaluate(
        _loaded(model),
        tasks=asked["tasks"],
        task_manager=_manager(asked),
        limit=asked["limit"],
        num_fewshot=asked["fewshot"],
    )
    record.write_text(
        json.dumps({key: value for key, value in found.items() if key != "samples"}, default=str, indent=2)
    )
    return {
        f"{task} {name.removesuffix(',none')}": value
        for task, metrics in found["results"].items()
        for name, value in metrics.items()
        if "," in name and isinstance(value, int | float)
    }


def _words(text: str) -> list[str]:
    """Chinese and Japanese have no spaces, so each of their characters is a word."""
    spaced = re.sub(r"([\u3040-\u30ff\u4e00-\u9fff])", r" \1 ", unicodedata.normalize("NFKC", text).casefold())
    words = (
        word.strip(".,;:!?\"'`*()\u3001\u3002\u201c\u201d") or word.strip(".,\u3001\u3002") for word in spaced.split()
    )
    return list(filter(None, words))


def overlap(answer: str, reference: str) -> float:
    ours, theirs = Counter(_words(answer)), Counter(_words(reference))
    return 2 * (ours & theirs).total() / (ours.total() + theirs.total() or 1)


def on_questions(asked: Json, model: Json, questions: list[Json], record: Path) -> Json:
    import torch

    loaded, rows, loss, count = _loaded(model), [], 0.0, 0
    tokenizer, network = loaded.tokenizer, loaded.model
    for row in questions:
        if tokenizer.chat_template:
            text = tokenizer.apply_chat_template(row["conversation"], tokenize=False, add_generation_prompt=True)
        else:
            text = "".join(f"{message['content']}\n" for message in row["conversation"])
        prompt = tokenizer(text, add_special_tokens=not tokenizer.chat_template, return_tensors="pt").to(loaded.device)
        reference = tokenizer(row["reference"], add_special_tokens=False, return_tensors="pt").input_ids.to(
            loaded.device
        )
        length = prompt.input_ids.shape[1]
        with torch.no_grad():
            made = network.generate(
                input_ids=prompt.input_ids,
                attention_mask=prompt.attention_mask,
                max_new_tokens=asked["max_tokens"],
                do_sample=False,
            )
            if reference.numel():
                logits = network(input_ids=torch.cat([prompt.input_ids, reference], 1)).logits[0, length - 1 : -1]
                loss += torch.nn.functional.cross_entropy(logits.float(), reference[0], reduction="sum").item()
                count += reference.numel()
        rows.append(row | {"answer": tokenizer.decode(made[0, length:], skip_special_tokens=True).strip()})
        print(f"{model['name']} has answered {len(rows)} of {len(questions)}", flush=True)
    record.write_text("".join(json.dumps(row) + "\n" for row in rows))
    if not (pairs := [(row["answer"], row["reference"]) for row in rows if row["reference"]]):
        return {"answers": len(rows)}
    return {
        "answers": len(rows),
        "exact match": sum(_words(answer) == _words(reference) for answer, reference in pairs) / len(pairs),
        "word F1": sum(overlap(*pair) for pair in pairs) / len(pairs),
        "loss of the reference": loss / max(1, count),
    }


def _save(path: Path, value: Json) -> None:
    path.parent.mkdir(exist_ok=True)
    (draft := path.with_name(f".{path.name}")).write_text(json.dumps(value, indent=2))
    draft.replace(path)


def run(asked: Json) -> None:
    output = Path(os.environ["JOB_OUTPUT_DIR"])
    scores = json.loads((output / "scores.json").read_text()) if (output / "scores.json").exists() else {}
    questions = list(map(json.loads, Path("questions.jsonl").read_text().splitlines())) if asked["data"] else []
    for at, model in enumerate(asked["models"], 1):
        if model["name"] not in scores:
            if questions:
                found = on_questions(asked, model, questions, output / f"answers-{at}.jsonl")
            else:
                found = on_tasks(asked, model, output / f"results-{at}.json")
            scores[model["name"]] = {name: value if math.isfinite(value) else None for name, value in found.items()}
            _save(output / "scores.json", scores)
    durable, scratch = map(Path, asked["stores"])
    try:
        _save(durable, scores)
    except OSError:  # a node may see it read-only
        _save(scratch, scores)


if __name__ == "__main__":
    # This folder has an evaluate.py, and so has one of the harness's libraries.
    sys.path.pop(0)
    {"fetch": fetch, "run": run}[sys.argv[1]](json.loads(Path("evaluation.json").read_text("utf-8")))
