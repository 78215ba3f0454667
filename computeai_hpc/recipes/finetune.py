"""Write a fine-tune's rows, check them before the queue, and submit the job that runs LLaMA-Factory."""

import json
import os
from pathlib import Path
from typing import Any

import msgspec

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.cluster.store_resolver import StoreResolver
from computeai_hpc.common.progress import ProgressMeter, Watcher
from computeai_hpc.errors import InputError
from computeai_hpc.jobs.submission import naming, submit
from computeai_hpc.jobs.submission.dispatch import Submitted
from computeai_hpc.recipes import configuration, conversations, tool_job, trained_on
from computeai_hpc.recipes.configuration import Method, Stage
from computeai_hpc.registry import resolve_model
from computeai_hpc.spec.job import JobSpec, overlay
from computeai_hpc.storage.versions.records import Version

_MODEL_SETTINGS = ("reward_model", "ref_model")
_COLUMNS = {"text": "prompt", "conversations": "messages", "label": "kto_tag"}
_UNCHECKED = "Its environment cannot be entered on the login node, so the job will check the rows' text and lengths."
_NOT_YET_CHECKED = "This dry run has not checked the rows' text and lengths, which sets cutoff_len."


class FinetuneOptions(msgspec.Struct, frozen=True, kw_only=True):
    """The options of a fine-tune."""

    data: list[str] = []
    method: Method = "lora"
    stage: Stage = "sft"
    merge: bool = False
    settings: list[str] = []  # Each is KEY=VALUE.
    encoding: str | None = None
    skip_long_rows: bool = False


class Tuned(msgspec.Struct, frozen=True, kw_only=True):
    """A fine-tune that has been submitted."""

    submitted: Submitted
    configuration: str
    rows: int


def _check_options(tuning: FinetuneOptions, settings: dict[str, Any]) -> None:
    if not tuning.data and not tuning.merge:
        raise InputError("a fine-tune needs data", fix="--data NAME")
    if tuning.merge and tuning.method not in ("lora", "qlora"):
        raise InputError(f"--method {tuning.method} leaves no adapter to merge", fix="leave out --merge")
    if tuning.stage == "ppo" and "reward_model" not in settings:
        raise InputError("ppo needs a reward model", "--stage rm trains one.", "--set reward_model=NAME")


def _write_rows(
    site: Site, tuning: FinetuneOptions, version: Version, inner: str, path: Path, questions: set[str]
) -> tuple[set[str], int]:
    """Write one dataset's rows, and add their digests to `questions`. Return the rows' keys and their number."""
    root = StoreResolver(site, "datasets").for_project(version.project).root(version)
    keys: set[str] = set()
    count = 0
    with path.open("w", encoding="utf-8") as file:
        for where, row in conversations.read_checked_rows(
            site, version, inner, tuning.stage, tuning.encoding, to_train=True
        ):
            for kind in row.keys() & set(conversations.MEDIA):
                row[kind] = [str(root / str(name)) for name in row[kind]]
            file.write(json.dumps(row | {"where": f"{version}/{where}"}, ensure_ascii=False) + "\n")
            keys |= row.keys()
            questions.update(trained_on.digests(row))
            count += 1
    return keys, count


def _write_data(site: Site, tuning: FinetuneOptions, folder: Path, meter: ProgressMeter) -> tuple[list[Version], int]:
    """Write all rows into the job's folder, as LLaMA-Factory reads them. Return their datasets and their number."""
    versions = []
    dataset_info = {}
    total = 0
    questions: set[str] = set()
    for number, typed in enumerate(tuning.data, 1):
        version, inner = conversations.find(site, typed)
        meter.announce(f"checking {version}")
        keys, count = _write_rows(site, tuning, version, inner, folder / f"rows-{number}.jsonl", questions)
        dataset_info[f"rows-{number}"] = {
            "file_name": f"rows-{number}.jsonl",
            "formatting": "alpaca" if tuning.stage == "pt" else "sharegpt",
            "ranking": "chosen" in keys,
            "columns": {_COLUMNS.get(key, key): key for key in sorted(keys)},
        }
        versions.append(version)
        total += count
    (folder / "dataset_info.json").write_text(json.dumps(dataset_info, indent=2))
    trained_on.write(folder, questions)
    return versions, total


def _check_for_ppo(site: Site, models: list[Version]) -> None:
    """Refuse a model that Transformers 5 has saved. Transformers 4 would skip its position settings in silence."""
    for model in models:
        path = Path(tool_job.locate_model(site, model), "config.json")
        if path.is_file() and b'"rope_parameters"' in path.read_bytes():
            detail = "LLaMA-Factory's ppo needs Transformers 4, which misreads its config.json."
            raise InputError(f"{model} was saved by Transformers 5", detail, "the adapter, in place of a merged model")


def _choose_start(site: Site, version: Version, tuning: FinetuneOptions) -> tuple[list[Version], dict[str, Any]]:
    """Return the models that the job needs, and our settings for them."""
    whole = resolve_model.under_adapter(site, version)
    if whole is None and not tuning.data:
        raise InputError(f"{version} is no adapter, so there is nothing to merge", fix="--data NAME")
    if whole and tuning.method not in ("lora", "qlora"):
        raise InputError(f"{version} is an adapter", fix=f"computeai finetune {version} --merge, first")
    settings = configuration.make_model_settings(tool_job.locate_model(site, whole or version))
    settings |= configuration.make_defaults(tuning.method, tuning.stage, len(tuning.data))
    if whole is None:
        return [version], settings
    return [version, whole], settings | configuration.make_adapter_settings(tool_job.locate_model(site, version))


def _copy_deepspeed(settings: dict[str, Any], where: Path, folder: Path) -> None:
    """Copy DeepSpeed's file from the user's folder into the job's, and point the settings at the copy."""
    typed = settings.get("deepspeed")
    if not isinstance(typed, str):
        return
    if not os.path.isfile(where / typed):
        raise InputError(f"there is no file {typed}", fix="its path on the cluster")
    (folder / "deepspeed.json").write_bytes((where / typed).read_bytes())
    settings["deepspeed"] = "deepspeed.json"


def _choose_resources(
    site: Site, tuning: FinetuneOptions, settings: dict[str, Any], models: list[Version]
) -> JobSpec | None:
    """Return what a job asks for that has no use for a GPU."""
    if not tuning.data:
        # A merge holds the weights twice.
        gigabytes = 4 + 2 * sum(model.size for model in models) // 2**30
        return JobSpec(cpus_per_task=2, mem=f"{gigabytes}G" if site.profile.memory_flags else None)
    return tool_job.ON_CPUS if settings.get("use_cpu") else None


def _find_other_models(
    site: Site, typed: dict[str, Any], settings: dict[str, Any], dry_run: bool, watcher: Watcher | None
) -> list[Version]:
    """Return the registry's models that --set names, and put their paths into the settings."""
    models = []
    for key in _MODEL_SETTINGS:
        if key in typed and not str(typed[key]).startswith(("/", "http")):
            model = resolve_model.resolve(site, str(typed[key]), None, dry_run, watcher)
            settings[key] = tool_job.locate_model(site, model)
            models.append(model)
    return models


def _choose_tool(site: Site, tuning: FinetuneOptions, given: JobSpec, models: list[Version]) -> str:
    if tuning.stage != "ppo":
        return "llamafactory"
    if not tool_job.names_environment(given):
        _check_for_ppo(site, models)
    return "llamafactory-ppo"


def _check_rows(
    site: Site, spec: JobSpec, tuning: FinetuneOptions, folder: Path, dry_run: bool
) -> tuple[tool_job.CheckResult, list[str]]:
    """Check the rows on the login node if that can be done. Return the result, and the flags for the job's script."""
    flags = []
    if tuning.merge:
        flags.append("merge")
    if tuning.skip_long_rows:
        flags.append("skip-long-rows")
    checked = tool_job.check_here(site, spec, folder, ["finetune.py", "check", *flags], {}, dry_run)
    if checked is not None:
        return checked, flags
    if not tuning.data:
        return tool_job.CheckResult(), flags
    note = _NOT_YET_CHECKED if dry_run else _UNCHECKED
    return tool_job.CheckResult(notes=[note]), [*flags, "unchecked"]


def start(
    site: Site,
    source: str,
    tuning: FinetuneOptions,
    given: JobSpec,
    where: Path,
    job_id: str,
    dry_run: bool,
    watcher: Watcher | None,
) -> Tuned:
    """Check a fine-tune, and submit its job. `given` has the user's options for the job, from the folder `where`."""
    typed = configuration.parse(tuning.settings)
    _check_options(tuning, typed)
    meter = ProgressMeter(watcher)
    with tool_job.make_folder(site, job_id, "finetune.py") as folder:
        datasets, count = _write_data(site, tuning, folder, meter)
        version = resolve_model.resolve(site, source, None, dry_run, watcher)
        models, settings = _choose_start(site, version, tuning)
        settings |= typed
        models += _find_other_models(site, typed, settings, dry_run, watcher)
        _copy_deepspeed(settings, where, folder)
        configuration.write(folder, settings)

        tool = _choose_tool(site, tuning, given, models)
        resources = _choose_resources(site, tuning, settings, models)
        spec = tool_job.add_environment(site, tool, given, where, None if dry_run else meter, resources)
        meter.announce("encoding the rows with the model's chat template")
        checked, flags = _check_rows(site, spec, tuning, folder, dry_run)
        if checked.cutoff_len:
            settings["cutoff_len"] = checked.cutoff_len
        text = configuration.write(folder, settings)

        kind = tuning.stage if tuning.data else "merged"
        recipe = JobSpec(
            command=["python", "finetune.py", "train", *flags],
            name=given.name or naming.find_free_name(f"{version.name}-{kind}", site.workspace),
            model=list(map(str, models)),
            data=list(map(str, datasets)) or None,
            env=tool_job.VARIABLES,
            probe=False,  # The recipe's own script saves when it is told to stop, and resumes.
        )
        submitted = submit.submit(site, overlay(spec, recipe), folder, job_id, dry_run)
    notes = [*resolve_model.explain(site, source, str(version)), *checked.notes]
    return Tuned(submitted=tool_job.add_notes(submitted, notes), configuration=text, rows=checked.rows or count)
