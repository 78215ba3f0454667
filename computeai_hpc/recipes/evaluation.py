"""An evaluation: the job that scores a model and its base, and the one in which a judge grades their answers."""

import json
import time
from itertools import islice
from pathlib import Path

import msgspec

from computeai_hpc.errors import InputError
from computeai_hpc.gateway.language.judge import Judging
from computeai_hpc.jobs import naming, submit
from computeai_hpc.jobs.submit import Submitted
from computeai_hpc.library import finding
from computeai_hpc.recipes import bench, conversations, scores
from computeai_hpc.recipes.scores import Evaluation
from computeai_hpc.serving import folders
from computeai_hpc.serving.routes import Routes
from computeai_hpc.sites.site import Site
from computeai_hpc.spec.job import JobSpec, overlay
from computeai_hpc.store.progress import Meter, Watcher
from computeai_hpc.workspace import files, toolkit

_RUBRIC = "The answer is correct, complete and to the point, and agrees with the reference where there is one."
_FETCHES = "Its environment cannot be entered on the login node, so the job will fetch the tasks' data."
_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "function_call": "assistant"}


class Testing(msgspec.Struct, frozen=True, kw_only=True):
    tasks: list[str] = []
    include_path: str | None = None
    fewshot: int | None = None
    data: str | None = None
    judge: str | None = None
    rubric: str | None = None
    limit: int | None = None
    max_tokens: int = 256
    encoding: str | None = None


class Begun(msgspec.Struct, frozen=True, kw_only=True):
    model: str
    jobs: list[Submitted]


def _check(testing: Testing) -> None:
    if bool(testing.tasks) == bool(testing.data):
        raise InputError("give either --tasks or --data", "Each is an evaluation of its own.")
    if (testing.judge and not testing.data) or (testing.rubric and not testing.judge):
        raise InputError("--rubric needs --judge, and --judge needs --data")
    if testing.include_path and not Path(testing.include_path).is_dir():
        raise InputError(
            f"there is no folder {testing.include_path} on the cluster", fix="the folder of the tasks' YAML files"
        )


def _write_questions(site: Site, testing: Testing, path: Path) -> tuple[str, str]:
    """The dataset's version, and the same with the path in it."""
    version, inner = conversations.find(site, testing.data or "")
    with path.open("w", encoding="ascii") as file:
        for row in islice(list(conversations.read(site, version, inner, "eval", testing.encoding)), testing.limit):
            *turns, last = row["conversations"]
            messages = [{"role": "system", "content": row["system"]}] * bool(row["system"])
            messages += [{"role": _ROLES[turn["from"]], "content": turn["value"]} for turn in turns]
            file.write(json.dumps({"conversation": messages, "reference": last["value"]}) + "\n")
    return str(version), f"{version}/{inner}".rstrip("/")


def _method(testing: Testing, data: str) -> str:
    """Name what makes two evaluations comparable. How the questions' file is encoded is no part of that."""
    fields = msgspec.structs.asdict(testing) | {"data": data}
    del fields["encoding"]
    return msgspec.json.encode(fields).decode()


def _title(testing: Testing, data: str) -> str:
    shots = f"{testing.fewshot}-shot" * (testing.fewshot is not None)
    parts = [data or ",".join(testing.tasks), shots, f"first {testing.limit:,}" if testing.limit else ""]
    return ", ".join(filter(None, [*parts, f"judged by {testing.judge}" * bool(testing.judge)]))


def _fetch_tasks(site: Site, spec: JobSpec, folder: Path, caches: dict[str, str], meter: Meter) -> dict[str, str]:
    """The variables that keep the job from fetching them again; none if only the job can."""
    meter.announce("fetching the tasks' data, since the nodes may be offline")
    if (done := bench.run_here(site, spec, folder, ["evaluate.py", "fetch"], caches)) is None:
        return {}
    if done[0]:
        raise InputError("the tasks cannot be loaded", done[1], "check their names with: lm-eval ls tasks")
    return {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}


def _judge(site: Site, judging: Judging, first: Submitted, given: JobSpec, where: Path, dry_run: bool) -> Submitted:
    """A job of its own, so that no GPU waits for the judge."""
    job_id = f"{first.id}j"
    with bench.folder_for(site, job_id, None) as folder:
        files.replace(folder / "judging.json", judging)
        command = [*toolkit.command(toolkit.locate(site.workspace)), "service", "computeai_hpc.gateway.language.judge"]
        own = JobSpec(
            command=[*command, "judging.json"],
            name=naming.free(f"{first.name}-judge", site.workspace),
            after=None if dry_run else [first.id],
            project=given.project,
            account=given.account,
            register=False,
        )
        return submit.submit(site, bench.charged_as(site, own, where), folder, job_id, dry_run)


def start(
    site: Site,
    source: str,
    testing: Testing,
    given: JobSpec,
    where: Path,
    job_id: str,
    dry_run: bool,
    watcher: Watcher | None,
) -> Begun:
    _check(testing)
    meter, workspace = Meter(watcher), site.workspace
    speaker = Routes(site).speaker(testing.judge) if testing.judge else None
    with bench.folder_for(site, job_id, "evaluate.py") as folder:
        pinned, data = _write_questions(site, testing, folder / "questions.jsonl") if testing.data else ("", "")
        version = finding.model(site, source, None, dry_run, watcher)
        method = _method(testing, data)
        base = finding.base_of(site, version)
        subjects = [version, *([base] if base and not scores.has(site, str(base), method) else [])]
        wholes = [finding.under_adapter(site, one) for one in subjects]
        described = [
            {"name": str(one), "path": bench.path_of(site, whole or one), "adapter": whole and bench.path_of(site, one)}
            for one, whole in zip(subjects, wholes, strict=True)
        ]
        stores = [str(top / "evaluations" / f"{job_id}.scores") for top in (workspace.durable, workspace.root)]
        folder_there = str(where) if where.is_dir() else None  # a task's files may be named from there
        files.replace(
            folder / "evaluation.json",
            msgspec.structs.asdict(testing) | {"models": described, "stores": stores, "folder": folder_there},
        )
        spec = bench.in_tool(site, "lm-eval", given, where, None if dry_run else meter)
        environ = {f"HF_{kind}_CACHE": str(workspace.cache / f"hf-{kind.lower()}") for kind in ("DATASETS", "HUB")}
        if testing.tasks and not dry_run:
            environ |= _fetch_tasks(site, spec, folder, environ, meter)
        own = JobSpec(
            command=["python", "evaluate.py", "run"],
            name=given.name or naming.free(f"eval-{version.name}", workspace),
            model=[str(one) for one in (*subjects, *wholes) if one],
            data=[pinned] if pinned else None,
            env=environ,
            launcher="none",
            register=False,
        )
        jobs = [submit.submit(site, overlay(spec, own), folder, job_id, dry_run)]
    if testing.tasks and not dry_run and "HF_HUB_OFFLINE" not in environ:
        jobs[0] = msgspec.structs.replace(jobs[0], said=f"{jobs[0].said}\n{_FETCHES}".strip())
    models = list(map(str, subjects))
    if not dry_run:
        scores.begin(
            site,
            Evaluation(
                id=job_id,
                time=time.time(),
                job=jobs[0].name,
                title=_title(testing, data),
                method=method,
                models=models,
                is_judged=bool(speaker),
            ),
        )
    if speaker:
        output = workspace.job(job_id).task().output
        judging = Judging(
            evaluation=job_id,
            root=str(workspace.root),
            durable=str(workspace.durable),
            deployment=folders.find(workspace, speaker[0]).id,
            model=speaker[1],
            rubric=testing.rubric or _RUBRIC,
            answers={name: str(output / f"answers-{at}.jsonl") for at, name in enumerate(models, 1)},
        )
        jobs.append(_judge(site, judging, jobs[0], given, where, dry_run))
    return Begun(model=str(version), jobs=jobs)
