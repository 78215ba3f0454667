"""A fine-tune: its rows, its checks before the queue, and the job that runs LLaMA-Factory."""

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
from computeai_hpc.jobs.submission.submit import Submitted
from computeai_hpc.recipes import configuration, conversations, tool_job, trained_on
from computeai_hpc.recipes.configuration import Method, Stage
from computeai_hpc.registry import resolve_model
from computeai_hpc.spec.job import JobSpec, overlay
from computeai_hpc.storage.versions.records import Version

_MODELS = ("reward_model", "ref_model")
_COLUMNS = {"text": "prompt", "conversations": "messages", "label": "kto_tag"}
_UNCHECKED = "Its environment cannot be entered on the login node, so the job will check the rows' text and lengths."
_NOT_YET_CHECKED = "This dry run has not checked the rows' text and lengths, which sets cutoff_len."


class Tuning(msgspec.Struct, frozen=True, kw_only=True):
    data: list[str] = []
    method: Method = "lora"
    stage: Stage = "sft"
    merge: bool = False
    settings: list[str] = []  # KEY=VALUE
    encoding: str | None = None
    skip_long_rows: bool = False


class Tuned(msgspec.Struct, frozen=True, kw_only=True):
    submitted: Submitted
    configuration: str
    rows: int


def _check(tuning: Tuning, settings: dict[str, Any]) -> None:
    if not tuning.data and not tuning.merge:
        raise InputError("a fine-tune needs data", fix="--data NAME")
    if tuning.merge and tuning.method not in ("lora", "qlora"):
        raise InputError(f"--method {tuning.method} leaves no adapter to merge", fix="leave out --merge")
    if tuning.stage == "ppo" and "reward_model" not in settings:
        raise InputError("ppo needs a reward model", "--stage rm trains one.", "--set reward_model=NAME")


def _write_data(site: Site, tuning: Tuning, folder: Path, meter: ProgressMeter) -> tuple[list[Version], int]:
    versions, described, count = [], {}, 0
    questions: set[str] = set()
    for number, typed in enumerate(tuning.data, 1):
        version, inner = conversations.find(site, typed)
        meter.announce(f"checking {version}")
        root = StoreResolver(site, "datasets").of(version.project).root(version)
        keys: set[str] = set()
        with (folder / f"rows-{number}.jsonl").open("w", encoding="utf-8") as file:
            for where, row in conversations.located(site, version, inner, tuning.stage, tuning.encoding, to_train=True):
                row |= {
                    kind: [str(root / str(name)) for name in row[kind]] for kind in conversations.MEDIA if kind in row
                }
                file.write(json.dumps(row | {"where": f"{version}/{where}"}, ensure_ascii=False) + "\n")
                keys |= row.keys()
                questions.update(trained_on.digests(row))
                count += 1
        described[f"rows-{number}"] = {
            "file_name": f"rows-{number}.jsonl",
            "formatting": "alpaca" if tuning.stage == "pt" else "sharegpt",
            "ranking": "chosen" in keys,
            "columns": {_COLUMNS.get(key, key): key for key in sorted(keys)},
        }
        versions.append(version)
    (folder / "dataset_info.json").write_text(json.dumps(described, indent=2))
    trained_on.write(folder, questions)
    return versions, count


def _check_for_ppo(site: Site, models: list[Version]) -> None:
    """Transformers 4 would skip the newer layout's position settings in silence, and train a different model."""
    for model in models:
        path = Path(tool_job.path_of(site, model), "config.json")
        if path.is_file() and b'"rope_parameters"' in path.read_bytes():
            detail = "LLaMA-Factory's ppo needs Transformers 4, which misreads its config.json."
            raise InputError(f"{model} was saved by Transformers 5", detail, "the adapter, in place of a merged model")


def _starting_from(site: Site, version: Version, tuning: Tuning) -> tuple[list[Version], dict[str, Any]]:
    """Return the models that the job needs, and our settings for them."""
    whole = resolve_model.under_adapter(site, version)
    if whole is None and not tuning.data:
        raise InputError(f"{version} is no adapter, so there is nothing to merge", fix="--data NAME")
    if whole and tuning.method not in ("lora", "qlora"):
        raise InputError(f"{version} is an adapter", fix=f"computeai finetune {version} --merge, first")
    settings = configuration.of_model(tool_job.path_of(site, whole or version))
    settings |= configuration.usual(tuning.method, tuning.stage, len(tuning.data))
    if whole is None:
        return [version], settings
    return [version, whole], settings | configuration.of_adapter(tool_job.path_of(site, version))


def _copy_deepspeed(settings: dict[str, Any], where: Path, folder: Path) -> None:
    if isinstance(settings.get("deepspeed"), str):
        if not os.path.isfile(where / settings["deepspeed"]):
            raise InputError(f"there is no file {settings['deepspeed']}", fix="its path on the cluster")
        (folder / "deepspeed.json").write_bytes((where / settings["deepspeed"]).read_bytes())
        settings["deepspeed"] = "deepspeed.json"


def _usual_resources(site: Site, tuning: Tuning, settings: dict[str, Any], models: list[Version]) -> JobSpec | None:
    """Return what a job asks for that has no use for a GPU."""
    if not tuning.data:
        # A merge holds the weights twice.
        gigabytes = 4 + 2 * sum(model.size for model in models) // 2**30
        return JobSpec(cpus_per_task=2, mem=f"{gigabytes}G" if site.profile.memory_flags else None)
    return tool_job.ON_CPUS if settings.get("use_cpu") else None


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
    typed = configuration.parse(tuning.settings)
    _check(tuning, typed)
    meter = ProgressMeter(watcher)
    with tool_job.folder_for(site, job_id, "finetune.py") as folder:
        datasets, count = _write_data(site, tuning, folder, meter)
        version = resolve_model.model(site, source, None, dry_run, watcher)
        models, settings = _starting_from(site, version, tuning)
        settings |= typed
        for key in _MODELS:
            if key in typed and not str(typed[key]).startswith(("/", "http")):
                models.append(resolve_model.model(site, str(typed[key]), None, dry_run, watcher))
                settings[key] = tool_job.path_of(site, models[-1])
        _copy_deepspeed(settings, where, folder)
        configuration.write(folder, settings)

        tool = "llamafactory-ppo" if tuning.stage == "ppo" else "llamafactory"
        if tuning.stage == "ppo" and not tool_job.names_environment(given):
            _check_for_ppo(site, models)
        resources = _usual_resources(site, tuning, settings, models)
        spec = tool_job.in_tool(site, tool, given, where, None if dry_run else meter, resources)
        words = ["merge"] if tuning.merge else []
        if tuning.skip_long_rows:
            words.append("skip-long-rows")
        meter.announce("encoding the rows with the model's chat template")
        checked = tool_job.check_here(site, spec, folder, ["finetune.py", "check", *words], {}, dry_run)
        if checked is None and tuning.data:
            words.append("unchecked")
            checked = tool_job.Checked(notes=[_NOT_YET_CHECKED if dry_run else _UNCHECKED])
        checked = checked or tool_job.Checked()
        if checked.cutoff_len:
            settings["cutoff_len"] = checked.cutoff_len
        text = configuration.write(folder, settings)

        kind = tuning.stage if tuning.data else "merged"
        own = JobSpec(
            command=["python", "finetune.py", "train", *words],
            name=given.name or naming.free(f"{version.name}-{kind}", site.workspace),
            model=list(map(str, models)),
            data=list(map(str, datasets)) or None,
            env=tool_job.VARIABLES,
            probe=False,  # The recipe's own script saves when it is told to stop, and resumes.
        )
        submitted = submit.submit(site, overlay(spec, own), folder, job_id, dry_run)
    return Tuned(
        submitted=tool_job.with_notes(submitted, checked.notes), configuration=text, rows=checked.rows or count
    )
