"""A fine-tune: LLaMA-Factory's configuration, and the job that runs it."""

import json
import os
import re
from pathlib import Path
from typing import Any, Literal

import msgspec
import yaml

from computeai_hpc.errors import InputError, nearest
from computeai_hpc.jobs import naming, submit
from computeai_hpc.jobs.shelves import Shelves
from computeai_hpc.jobs.submit import Submitted
from computeai_hpc.library import finding
from computeai_hpc.recipes import bench, conversations
from computeai_hpc.sites.site import Site
from computeai_hpc.spec.job import JobSpec, overlay
from computeai_hpc.store.progress import Meter, Watcher
from computeai_hpc.store.records import Version

Method = Literal["lora", "qlora", "full", "freeze"]
Stage = Literal["sft", "dpo", "ppo", "rm", "kto", "pt"]
_OURS = {
    "model_name_or_path": "MODEL",
    "dataset": "--data",
    "dataset_dir": "--data",
    "output_dir": "computeai path JOB",
    "resume_from_checkpoint": "computeai resume JOB",
    "stage": "--stage",
    "finetuning_type": "--method",
}
_MODELS = ("reward_model", "ref_model")


class Tuning(msgspec.Struct, frozen=True, kw_only=True):
    data: list[str] = []
    method: Method = "lora"
    stage: Stage = "sft"
    merge: bool = False
    settings: list[str] = []  # KEY=VALUE
    encoding: str | None = None


class Tuned(msgspec.Struct, frozen=True, kw_only=True):
    submitted: Submitted
    configuration: str
    rows: int


def _settings(typed: list[str]) -> dict[str, Any]:
    found = {}
    for text in typed:
        key, equals, value = (part.strip() for part in text.partition("="))
        if not equals or not re.fullmatch(r"\w+", key := key.lstrip("-").replace("-", "_"), re.ASCII):
            raise InputError(f'--set "{text}" is not KEY=VALUE', fix="--set learning_rate=5e-5")
        if key in _OURS:
            raise InputError(f"--set cannot change {key}", fix=_OURS[key])
        try:  # as JSON, since YAML would read 5e-5 as text, and "no" as false
            found[key] = json.loads(value.lower() if value in ("True", "False") else re.sub(r"^\.(?=\d)", "0.", value))
        except ValueError:
            found[key] = None if value == "None" else value
    return found


def _write_data(site: Site, tuning: Tuning, folder: Path, meter: Meter) -> tuple[list[Version], int]:
    versions, described, count = [], {}, 0
    for number, typed in enumerate(tuning.data, 1):
        version, inner = conversations.find(site, typed)
        meter.announce(f"checking {version}")
        keys, root = set[str](), Shelves(site, "datasets").of(version.project).root(version)
        with (folder / f"rows-{number}.jsonl").open("w", encoding="utf-8") as file:
            for row in conversations.read(site, version, inner, tuning.stage, tuning.encoding):
                row |= {
                    kind: [str(root / str(name)) for name in row[kind]] for kind in conversations.MEDIA if kind in row
                }
                file.write(json.dumps(row, ensure_ascii=False) + "\n")
                keys |= row.keys()
                count += 1
        names = {"text": "prompt", "conversations": "messages", "label": "kto_tag"}
        described[f"rows-{number}"] = {
            "file_name": f"rows-{number}.jsonl",
            "formatting": "alpaca" if tuning.stage == "pt" else "sharegpt",
            "ranking": "chosen" in keys,
            "columns": {names.get(key, key): key for key in sorted(keys)},
        }
        versions.append(version)
    (folder / "dataset_info.json").write_text(json.dumps(described, indent=2))
    return versions, count


def _configuration(tuning: Tuning) -> dict[str, Any]:
    is_adapter = tuning.method in ("lora", "qlora")
    return {
        "stage": tuning.stage,
        "do_train": bool(tuning.data),
        "finetuning_type": "lora" if is_adapter else tuning.method,
        **({"quantization_bit": 4, "quantization_method": "bnb"} if tuning.method == "qlora" else {}),
        "dataset": ",".join(f"rows-{number}" for number in range(1, len(tuning.data) + 1)),
        "dataset_dir": ".",
        "cutoff_len": 2048,
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": 8,
        "learning_rate": (1e-4 if is_adapter else 1e-5) / (1 if tuning.stage in ("sft", "pt", "rm") else 20),
        "num_train_epochs": 3,
        "lr_scheduler_type": "cosine",
        "logging_steps": 1,
        "save_steps": 500,
        "save_total_limit": 2,
        "disable_tqdm": True,
        "report_to": "none",
    }


def _check_keys(site: Site, spec: JobSpec, folder: Path, keys: list[str]) -> None:
    if (done := bench.run_here(site, spec, folder, ["finetune.py", "keys"], {})) is None:
        return
    status, said = done
    if status:
        raise InputError("LLaMA-Factory does not start", said)
    known = said.strip().rpartition("\n")[2].split()
    if unknown := [key for key in keys if key not in known]:
        raise InputError(f'LLaMA-Factory has no setting "{unknown[0]}"', fix=nearest(unknown[0], known) or "its manual")


def _check_for_ppo(site: Site, models: list[Version]) -> None:
    """Transformers 4 would skip the newer layout's position settings in silence, and train a different model."""
    for model in models:
        path = Path(bench.path_of(site, model), "config.json")
        if path.is_file() and b'"rope_parameters"' in path.read_bytes():
            detail = "LLaMA-Factory's ppo needs Transformers 4, which misreads its config.json."
            raise InputError(f"{model} was saved by Transformers 5", detail, "the adapter, in place of a merged model")


def start(
    site: Site,
    source: str,
    tuning: Tuning,
    given: JobSpec,
    where: Path,
    job_id: str,
    dry_run: bool,
    watcher: Watcher | None,
) -> Tuned:
    settings, meter = _settings(tuning.settings), Meter(watcher)
    if not tuning.data and not tuning.merge:
        raise InputError("a fine-tune needs data", fix="--data NAME")
    if tuning.merge and tuning.method not in ("lora", "qlora"):
        raise InputError(f"--method {tuning.method} leaves no adapter to merge", fix="leave out --merge")
    if tuning.stage == "ppo" and "reward_model" not in settings:
        raise InputError("ppo needs a reward model", "--stage rm trains one.", "--set reward_model=NAME")
    with bench.folder_for(site, job_id, "finetune.py") as folder:
        datasets, count = _write_data(site, tuning, folder, meter)
        version = finding.model(site, source, None, dry_run, watcher)
        whole, models = finding.under_adapter(site, version), [version]
        if whole is None and not tuning.data:
            raise InputError(f"{version} is no adapter, so there is nothing to merge", fix="--data NAME")
        if whole and tuning.method not in ("lora", "qlora"):
            raise InputError(f"{version} is an adapter", fix=f"computeai finetune {version} --merge, first")
        configuration = {"model_name_or_path": bench.path_of(site, whole or version)} | _configuration(tuning)
        if whole:
            configuration["adapter_name_or_path"] = bench.path_of(site, version)
            models.append(whole)
        for key in (key for key in _MODELS if key in settings and not str(settings[key]).startswith(("/", "http"))):
            models.append(finding.model(site, str(settings[key]), None, dry_run, watcher))
            settings[key] = bench.path_of(site, models[-1])
        if isinstance(settings.get("deepspeed"), str):
            if not os.path.isfile(where / settings["deepspeed"]):
                raise InputError(f"there is no file {settings['deepspeed']}", fix="its path on the cluster")
            (folder / "deepspeed.json").write_bytes((where / settings["deepspeed"]).read_bytes())
            settings["deepspeed"] = "deepspeed.json"
        (folder / "llamafactory.yaml").write_text(text := yaml.safe_dump(configuration | settings, sort_keys=False))
        tool = "llamafactory-ppo" if tuning.stage == "ppo" else "llamafactory"
        if tuning.stage == "ppo" and not bench.names_environment(given):
            _check_for_ppo(site, models)
        spec = bench.in_tool(site, tool, given, where, None if dry_run else meter)
        if settings.keys() - configuration.keys() and (not dry_run or (spec.python and not spec.image)):
            meter.announce("checking --set")
            _check_keys(site, spec, folder, list(settings))
        own = JobSpec(
            command=["python", "finetune.py", "train", *["merge"] * tuning.merge],
            name=given.name
            or naming.free(f"{version.name}-{tuning.stage if tuning.data else 'merged'}", site.workspace),
            model=list(map(str, models)),
            data=list(map(str, datasets)) or None,
            probe=False,  # The recipe's own script saves when it is told to stop, and resumes.
        )
        return Tuned(
            submitted=submit.submit(site, overlay(spec, own), folder, job_id, dry_run), configuration=text, rows=count
        )
