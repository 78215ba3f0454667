"""Keep the results of evaluations, which outlast their jobs."""

from typing import NamedTuple

import msgspec

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import files, log
from computeai_hpc.registry import resolve_model

Scores = dict[str, float | None]


class Evaluation(msgspec.Struct, frozen=True, kw_only=True):
    """The record evaluations/ID.json. Its jobs leave ID.scores and ID.judged beside it."""

    format: int = 1
    id: str
    time: float
    job: str
    title: str
    method: str  # This is equal for evaluations that can be compared.
    models: list[str]
    is_judged: bool = False


class Comparison(msgspec.Struct, frozen=True, kw_only=True):
    """A model's scores in one evaluation, beside those of its base by the same method."""

    title: str
    job: str
    time: float
    is_complete: bool
    model: str
    scores: Scores
    base: str | None
    base_scores: Scores


class _ModelResult(NamedTuple):
    evaluation: Evaluation
    scores: Scores
    is_complete: bool


def record(site: Site, evaluation: Evaluation) -> None:
    """Record that an evaluation has been submitted."""
    folder = site.workspace.durable / "evaluations"
    folder.mkdir(exist_ok=True)
    files.replace(folder / f"{evaluation.id}.json", evaluation)


def _read_scores(site: Site, name: str, model: str) -> Scores:
    """Return a model's scores from one of an evaluation's files. A job may have had to leave that file on scratch."""
    durable_file = site.workspace.durable / "evaluations" / name
    by_model = files.read(durable_file, dict[str, Scores])
    if by_model is None:
        by_model = files.read(site.workspace.root / "evaluations" / name, dict[str, Scores])
        if not by_model:
            return {}
        with log.on_error(f"{durable_file} cannot be written", OSError):
            files.replace(durable_file, by_model)
    return by_model.get(model, {})


def _list_results(site: Site, model: str) -> list[_ModelResult]:
    """Return a model's results, oldest first. One without scores counts only for as long as its job exists."""
    results = []
    for path in sorted(site.workspace.durable.glob("evaluations/[!.]*.json")):
        evaluation = files.read(path, Evaluation)
        if not evaluation or model not in evaluation.models:
            continue
        scores = _read_scores(site, f"{evaluation.id}.scores", model)
        is_complete = bool(scores)
        if evaluation.is_judged:
            grades = _read_scores(site, f"{evaluation.id}.judged", model)
            is_complete = is_complete and bool(grades)
            scores = scores | grades
        if scores or site.workspace.job(evaluation.id).path.exists():
            results.append(_ModelResult(evaluation, scores, is_complete))
    return results


def is_scored(site: Site, model: str, method: str) -> bool:
    """Return whether a model has all its scores by this method."""
    return any(result.evaluation.method == method and result.is_complete for result in _list_results(site, model))


def list_comparisons(site: Site, source: str) -> list[Comparison]:
    """Return a model's evaluations, oldest first, each beside the scores of the model's base."""
    version = resolve_model.resolve(site, source, calling=None, dry_run=True, watcher=None)
    base = resolve_model.find_base(site, version)
    base_results = _list_results(site, str(base)) if base else []
    base_scores = {result.evaluation.method: result.scores for result in base_results if result.scores}
    return [
        Comparison(
            title=evaluation.title,
            job=evaluation.job,
            time=evaluation.time,
            is_complete=is_complete,
            model=str(version),
            scores=scores,
            base=str(base) if base else None,
            base_scores=base_scores.get(evaluation.method, {}),
        )
        for evaluation, scores, is_complete in _list_results(site, str(version))
    ]
