"""Check a fine-tune on the login node, or run it as one rank of a job, in LLaMA-Factory's own Python.

LLaMA-Factory is imported late. That takes long, and a job whose GPUs are of no use should not wait for it.
"""

import dataclasses
import difflib
import os
import shutil
import sys
from pathlib import Path
from typing import Any

import computeai_model
import yaml
from computeai_refusal import Refusal, ending_the_job, report

Json = dict[str, Any]


def _check_keys(settings: Json) -> None:
    from llamafactory.hparams.parser import _TRAIN_ARGS

    known = [field.name for kind in _TRAIN_ARGS for field in dataclasses.fields(kind)]
    for key in settings:
        if key not in known:
            nearest = difflib.get_close_matches(key.lower(), known, n=1)
            raise Refusal(f'LLaMA-Factory has no setting "{key}"', fix=nearest[0] if nearest else "its manual")


def _install_template(settings: Json) -> Any:
    from computeai_template import install

    _check_keys(settings)
    return install(settings)


def check(settings: Json, flags: list[str]) -> Json:
    """Check the settings and the rows on the login node."""
    from computeai_fitting import fit

    template = _install_template(settings)
    if not settings["do_train"]:
        return {}
    return dict(fit(template, settings, Path(), "skip-long-rows" in flags))


def _check_in_job(template: Any, settings: Json, flags: list[str]) -> Json:
    """Do what the login node could not. Each rank has its own copy of the rows, so none waits for another."""
    from computeai_fitting import fit

    folder = Path("cache", f"rank-{os.environ.get('RANK', '0')}")
    folder.mkdir(parents=True, exist_ok=True)
    found = fit(template, settings, folder, "skip-long-rows" in flags)
    for note in found["notes"]:
        print(f"computeai: {note}", flush=True)
    return {"cutoff_len": found["cutoff_len"], "dataset_dir": str(folder)}


def _choose_device(settings: Json) -> str:
    import computeai_devices

    if not settings.get("use_cpu"):
        return str(computeai_devices.choose())
    if os.environ["COMPUTEAI_HAS_GPUS"] == "1":
        raise Refusal("this job was given GPUs, and use_cpu would leave them idle", fix="--gpus 0")
    return "cpu"


def run(settings: Json, flags: list[str]) -> None:
    """Train or merge as one rank. Rank 0 then puts the result into the job's output folder."""
    with ending_the_job():
        device = _choose_device(settings)
        template = _install_template(settings)
        if "unchecked" in flags:
            settings |= _check_in_job(template, settings, flags)
    import computeai_training

    work = Path(os.environ["CHECKPOINT_DIR"])
    output = Path(os.environ["JOB_OUTPUT_DIR"])
    model = settings["model_name_or_path"]
    adapter = settings.get("adapter_name_or_path")
    if settings["do_train"]:
        computeai_training.train(dict(settings), device, work)
    if os.environ.get("RANK", "0") != "0":
        return
    if "merge" not in flags:
        for path in filter(Path.is_file, work.iterdir()):
            shutil.move(path, output / path.name)
    elif settings["do_train"]:
        computeai_training.merge(settings, "cpu", str(work), output)  # What was trained still fills the GPU.
    else:
        computeai_training.merge(settings, device, adapter, output)
    computeai_model.save_stops(output, template.stop_ids, model, adapter)
    # A processor keeps a template of its own, and is saved after the tokenizer.
    if isinstance(template.jinja, str):
        (output / "chat_template.jinja").write_text(template.jinja, "utf-8")
    (output / "llamafactory.yaml").write_text(yaml.safe_dump(settings, sort_keys=False))
    shutil.copyfile("trained-on.txt", output / "trained-on.txt")


if __name__ == "__main__":
    given = yaml.safe_load(Path("llamafactory.yaml").read_text())
    if sys.argv[1] == "check":
        report(lambda: check(given, sys.argv[2:]))
    else:
        run(given, sys.argv[2:])
