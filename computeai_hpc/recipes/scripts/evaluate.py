"""Score models, in the Python of lm-evaluation-harness. After an interruption, those that are done are passed over."""

import json
import math
import os
import sys
from pathlib import Path
from typing import Any

import computeai_devices
import computeai_questions
from computeai_refusal import Refusal, ending_the_job, report

Json = dict[str, Any]


def _make_task_manager(asked: Json) -> Any:
    import datasets
    from lm_eval.tasks import TaskManager

    if asked["trust_remote_code"]:
        datasets.config.HF_DATASETS_TRUST_REMOTE_CODE = True
    if asked["folder"] and os.path.isdir(asked["folder"]):
        os.chdir(asked["folder"])
    return TaskManager(include_path=asked["include_path"])


def _fetch_tasks(asked: Json) -> None:
    from lm_eval.tasks import get_task_dict

    manager = _make_task_manager(asked)
    if unknown := [name for name in asked["tasks"] if name not in manager.all_tasks]:
        raise Refusal(f"there is no task {', '.join(unknown)}", fix="lm-eval ls tasks")
    try:
        get_task_dict(asked["tasks"], manager)
    except Exception as error:  # Each task has its own way to load its data.
        raise Refusal("the tasks cannot be loaded", f"{type(error).__name__}: {str(error)[:800]}") from None


def _read_questions() -> list[Json]:
    return list(map(json.loads, Path("questions.jsonl").read_text().splitlines()))


def check(asked: Json) -> Json:
    """Check the model and the questions, or fetch the tasks' data."""
    if asked["data"]:
        computeai_questions.chat_for(asked, asked["models"][0], _read_questions())
    else:
        computeai_questions.tokenizer_for(asked, asked["models"][0])
        _fetch_tasks(asked)
    return {}


def _load_model(asked: Json, model: Json, tokenizer: Any, device: str, **options: Any) -> Any:
    import torch
    from lm_eval.models.huggingface import HFLM

    if device == "cpu":
        options["dtype"] = "float32"
    else:
        options["batch_size"] = "auto"
    if device == "cuda":
        options["parallelize"] = torch.cuda.device_count() > 1
    return HFLM(
        pretrained=model["path"],
        peft=model["adapter"],
        tokenizer=tokenizer,
        device=device if device in ("cpu", "cuda", "mps") else f"{device}:0",
        trust_remote_code=asked["trust_remote_code"],
        **options,
    )


def _load_model_for_tasks(asked: Json, model: Json, device: str) -> Any:
    if not asked["chat_template"]:
        return _load_model(asked, model, computeai_questions.tokenizer_for(asked, model), device)
    chat = computeai_questions.chat_for(asked, model, [])
    switches = {"enable_thinking": asked["thinking"]}
    closer = chat.thought_marks()[1]
    loaded = _load_model(asked, model, chat.tokenizer, device, think_end_token=closer, chat_template_args=switches)
    loaded.model.generation_config.eos_token_id = chat.stop_ids
    return loaded


def score_on_tasks(asked: Json, model: Json, device: str, record: Path) -> Json:
    from lm_eval import simple_evaluate

    found = simple_evaluate(
        _load_model_for_tasks(asked, model, device),
        tasks=asked["tasks"],
        task_manager=_make_task_manager(asked),
        limit=asked["limit"],
        num_fewshot=asked["fewshot"],
        apply_chat_template=asked["chat_template"],
        fewshot_as_multiturn=asked["chat_template"],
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


def score_on_questions(asked: Json, model: Json, device: str, record: Path) -> Json:
    questions = _read_questions()
    chat = computeai_questions.chat_for(asked, model, questions)
    loaded = _load_model(asked, model, chat.tokenizer, device)
    return dict(computeai_questions.score(asked, model, chat, loaded, questions, record))


def _save(path: Path, value: Json) -> None:
    path.parent.mkdir(exist_ok=True)
    draft = path.with_name(f".{path.name}")
    draft.write_text(json.dumps(value, indent=2))
    draft.replace(path)


def run(asked: Json) -> None:
    """Score each model that an earlier attempt has not, and store all scores."""
    device = computeai_devices.choose()
    output = Path(os.environ["JOB_OUTPUT_DIR"])
    scores = json.loads((output / "scores.json").read_text()) if (output / "scores.json").exists() else {}
    for number, model in enumerate(asked["models"], 1):
        if model["name"] not in scores:
            if asked["data"]:
                found = score_on_questions(asked, model, device, output / f"answers-{number}.jsonl")
            else:
                found = score_on_tasks(asked, model, device, output / f"results-{number}.json")
            scores[model["name"]] = {name: value if math.isfinite(value) else None for name, value in found.items()}
            _save(output / "scores.json", scores)
    durable, scratch = map(Path, asked["stores"])
    try:
        _save(durable, scores)
    except OSError:  # A node may see the durable folder read-only.
        _save(scratch, scores)


if __name__ == "__main__":
    # This folder has an evaluate.py, and so has one of the harness's libraries.
    sys.path.pop(0)
    given = json.loads(Path("evaluation.json").read_text("utf-8"))
    if sys.argv[1] == "check":
        report(lambda: check(given))
    else:
        with ending_the_job():
            run(given)
