"""Submit the job that scores a model and its base, and the job in which a judge grades their answers."""

import json
import time
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import files
from computeai_hpc.common.progress import ProgressMeter, Watcher
from computeai_hpc.errors import InputError
from computeai_hpc.jobs.submission import naming, submit
from computeai_hpc.jobs.submission.dispatch import Submitted
from computeai_hpc.recipes import conversations, scores, tool_job, trained_on
from computeai_hpc.recipes.scores import Evaluation
from computeai_hpc.recipes.scripts.computeai_messages import make_messages, read_tools
from computeai_hpc.registry import resolve_model
from computeai_hpc.serving.deployments import folders
from computeai_hpc.serving.deployments.routes import Routes
from computeai_hpc.serving.gateway.llm.judge import Judging
from computeai_hpc.spec.job import JobSpec, overlay
from computeai_hpc.storage.versions.records import Version
from computeai_hpc.storage.workspace import runtime_bundle

_RUBRIC = "The answer is correct, complete and to the point, and agrees with the reference where there is one."
_CHECK_COMMAND = ["evaluate.py", "check"]
_JOB_WILL_FETCH = "Its environment cannot be entered on the login node, so the job will fetch the tasks' data."


class EvaluationOptions(msgspec.Struct, frozen=True, kw_only=True):
    """The options of an evaluation."""

    tasks: list[str] = []
    include_path: str | None = None
    fewshot: int | None = None
    data: str | None = None
    judge: str | None = None
    rubric: str | None = None
    limit: int | None = None
    max_tokens: int = 256
    encoding: str | None = None
    chat_template: bool = False
    thinking: bool = False
    trust_remote_code: bool = False


class Questions(NamedTuple):
    """The dataset whose rows a model is asked. It is empty for an evaluation by tasks."""

    version: str = ""
    source: str = ""  # This is the version, with the path within it.
    digests: tuple[str, ...] = ()


class Begun(msgspec.Struct, frozen=True, kw_only=True):
    """An evaluation that has been submitted."""

    model: str
    jobs: list[Submitted]


def _check_judge_options(testing: EvaluationOptions) -> None:
    if (testing.judge and not testing.data) or (testing.rubric and not testing.judge):
        raise InputError("--rubric needs --judge, and --judge needs --data")


def _check_options(testing: EvaluationOptions) -> None:
    if bool(testing.tasks) == bool(testing.data):
        raise InputError("give either --tasks or --data", "Each is an evaluation of its own.")
    _check_judge_options(testing)
    if testing.thinking and testing.tasks and not testing.chat_template:
        raise InputError("--thinking needs --chat-template, or --data")
    if testing.include_path and not Path(testing.include_path).is_dir():
        raise InputError(
            f"there is no folder {testing.include_path} on the cluster", fix="the folder of the tasks' YAML files"
        )


def _write_questions(site: Site, testing: EvaluationOptions, path: Path) -> Questions:
    """Check all rows of the dataset, and write those that are to be asked."""
    version, inner = conversations.find(site, testing.data or "")
    rows = list(conversations.read_checked_rows(site, version, inner, "eval", testing.encoding, to_train=False))
    digests = []
    with path.open("w", encoding="ascii") as file:
        for where, row in islice(rows, testing.limit):
            media = [kind for kind in conversations.MEDIA if kind in row]
            if media:
                detail = "eval --data asks in text only, and a question without its media is another question."
                raise InputError(f"{version}/{where}: it has {media[0]}", detail, "a dataset without such rows")
            *before, expected = make_messages(row["conversations"], row["system"])
            question = {"conversation": before, "tools": read_tools(row["tools"]), "expected": expected}
            file.write(json.dumps(question | {"where": f"{version}/{where}"}) + "\n")
            digests.append(trained_on.digests(row)[-1])
    return Questions(str(version), f"{version}/{inner}".rstrip("/"), tuple(digests))


def _describe_method(testing: EvaluationOptions, data: str) -> str:
    """Name what makes two evaluations comparable. How the files are read is no part of that."""
    fields = msgspec.structs.asdict(testing) | {"data": data}
    del fields["encoding"], fields["trust_remote_code"]
    return msgspec.json.encode(fields).decode()


def _make_title(testing: EvaluationOptions, data: str, model: dict[str, Any]) -> str:
    parts = [data or ",".join(testing.tasks)]
    if testing.fewshot is not None:
        parts.append(f"{testing.fewshot}-shot")
    if testing.tasks and testing.chat_template:
        parts.append("as chat")
    if testing.thinking:
        parts.append("thinking")
    if testing.limit:
        parts.append(f"first {testing.limit:,}")
    if testing.judge:
        parts.append(f"judged by {testing.judge}")
    if model["training_rows"]:
        parts.append(f"on training rows of {model['name']}")
    return ", ".join(parts)


def _describe_model(site: Site, model: Version, whole: Version | None, questions: Questions) -> dict[str, Any]:
    """Describe a model for the job's script. `whole` is the model under it, if it is an adapter."""
    seen = trained_on.read_questions(site, model) if questions.digests else set()
    return {
        "name": str(model),
        "path": tool_job.locate_model(site, whole or model),
        "adapter": whole and tool_job.locate_model(site, model),
        "training_rows": sum(digest in seen for digest in questions.digests),
    }


def _prepare_on_login_node(
    site: Site, spec: JobSpec, testing: EvaluationOptions, folder: Path, meter: ProgressMeter, dry_run: bool
) -> tuple[dict[str, str], list[str]]:
    """Do the login node's part. Return the job's variables, and what to tell the user."""
    caches = {f"HF_{kind}_CACHE": str(site.workspace.cache / f"hf-{kind.lower()}") for kind in ("DATASETS", "HUB")}
    if testing.data:
        meter.announce("checking the questions against the model's chat template")
        tool_job.check_here(site, spec, folder, _CHECK_COMMAND, {}, dry_run)
    if testing.data or dry_run:
        return caches, []
    meter.announce("fetching the tasks' data, since the nodes may be offline")
    if tool_job.check_here(site, spec, folder, _CHECK_COMMAND, caches, dry_run) is None:
        return caches, [_JOB_WILL_FETCH]
    return caches | {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}, []


def _submit_judge(
    site: Site, judging: Judging, first: Submitted, given: JobSpec, where: Path, dry_run: bool
) -> Submitted:
    """Submit the judge's job. It is a job of its own, so that no GPU waits for the judge."""
    job_id = f"{first.id}j"
    with tool_job.make_folder(site, job_id, None) as folder:
        files.replace(folder / "judging.json", judging)
        command = [
            *runtime_bundle.command(runtime_bundle.locate(site.workspace)),
            "service",
            "computeai_hpc.serving.gateway.llm.judge",
        ]
        judge = JobSpec(
            command=[*command, "judging.json"],
            name=naming.find_free_name(f"{first.name}-judge", site.workspace),
            after=None if dry_run else [first.id],
            project=given.project,
            account=given.account,
            register=False,
        )
        return submit.submit(site, tool_job.add_project_defaults(site, judge, where), folder, job_id, dry_run)


def _find_judge(site: Site, typed: str) -> tuple[str, str]:
    """Return the deployment and the model that `--judge` names, if a job can reach them."""
    name, model = Routes(site).resolve_model(typed)
    deployment = folders.find(site.workspace, name).read()
    if site.scheduler.has_compute_nodes and not deployment.is_on_network:
        raise InputError(
            f"the judge's job cannot reach {name}",
            "It listens only on this host's loopback.",
            f"computeai routes serve --foreground --all-interfaces --name {name}",
        )
    return name, model


def _choose_models(site: Site, version: Version, method: str, meter: ProgressMeter, dry_run: bool) -> list[Version]:
    """Return the model, and its base unless that has been scored in this way before."""
    base = resolve_model.find_base(site, version)
    if not base:
        return [version]
    if not dry_run:
        resolve_model.make_whole(site, base, meter)
    if scores.is_scored(site, str(base), method):
        return [version]
    return [version, base]


def _write_plan(
    site: Site, testing: EvaluationOptions, models: list[dict[str, Any]], job_id: str, where: Path, folder: Path
) -> None:
    """Write what the job's script is to do into the job's folder."""
    workspace = site.workspace
    plan = msgspec.structs.asdict(testing) | {
        "models": models,
        "stores": [str(top / "evaluations" / f"{job_id}.scores") for top in (workspace.durable, workspace.root)],
        "folder": str(where) if where.is_dir() else None,  # A task's files may be named from the user's folder.
    }
    files.replace(folder / "evaluation.json", plan)


def _make_job(site: Site, given: JobSpec, models: list[Version], questions: Questions, env: dict[str, str]) -> JobSpec:
    """Return the options of the job that scores. The first model is the one that the user has named."""
    return JobSpec(
        command=["python", "evaluate.py", "run"],
        name=given.name or naming.find_free_name(f"eval-{models[0].name}", site.workspace),
        model=list(map(str, models)),
        data=[questions.version] if questions.version else None,
        env=env | tool_job.VARIABLES,
        launcher="none",
        register=False,
    )


def _plan_judging(
    site: Site, testing: EvaluationOptions, judge: tuple[str, str], job_id: str, models: list[str]
) -> Judging:
    workspace = site.workspace
    deployment, model = judge
    output = workspace.job(job_id).task().output
    return Judging(
        evaluation=job_id,
        root=str(workspace.root),
        durable=str(workspace.durable),
        deployment=folders.find(workspace, deployment).id,
        model=model,
        rubric=testing.rubric or _RUBRIC,
        answers={name: str(output / f"answers-{number}.jsonl") for number, name in enumerate(models, 1)},
    )


def start(
    site: Site,
    source: str,
    testing: EvaluationOptions,
    given: JobSpec,
    where: Path,
    job_id: str,
    dry_run: bool,
    watcher: Watcher | None,
) -> Begun:
    """Check an evaluation, and submit its jobs. `given` has the user's options for the job, from the folder `where`."""
    _check_options(testing)
    meter = ProgressMeter(watcher)
    judge = _find_judge(site, testing.judge) if testing.judge else None
    with tool_job.make_folder(site, job_id, "evaluate.py") as folder:
        questions = _write_questions(site, testing, folder / "questions.jsonl") if testing.data else Questions()
        version = resolve_model.resolve(site, source, None, dry_run, watcher)
        method = _describe_method(testing, questions.source)
        subjects = _choose_models(site, version, method, meter, dry_run)
        wholes = [resolve_model.under_adapter(site, model) for model in subjects]
        described = [
            _describe_model(site, model, whole, questions) for model, whole in zip(subjects, wholes, strict=True)
        ]
        _write_plan(site, testing, described, job_id, where, folder)

        spec = tool_job.add_environment(site, "lm-eval", given, where, None if dry_run else meter)
        environ, notes = _prepare_on_login_node(site, spec, testing, folder, meter, dry_run)
        notes += resolve_model.explain(site, source, str(version))
        if seen := described[0]["training_rows"]:
            notes.append(f"{version} was trained on {seen:,} of these {len(questions.digests):,} questions.")
        recipe = _make_job(site, given, [*subjects, *filter(None, wholes)], questions, environ)
        scoring = tool_job.add_notes(submit.submit(site, overlay(spec, recipe), folder, job_id, dry_run), notes)
    models = list(map(str, subjects))
    if not dry_run:
        evaluation = Evaluation(
            id=job_id,
            time=time.time(),
            job=scoring.name,
            title=_make_title(testing, questions.source, described[0]),
            method=method,
            models=models,
            is_judged=bool(judge),
        )
        scores.record(site, evaluation)
    jobs = [scoring]
    if judge:
        jobs.append(
            _submit_judge(site, _plan_judging(site, testing, judge, job_id, models), scoring, given, where, dry_run)
        )
    return Begun(model=str(version), jobs=jobs)
