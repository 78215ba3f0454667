"""The results of evaluations. They outlast their jobs."""

from contextlib import suppress

import msgspec

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import files
from computeai_hpc.registry import resolve_model

Scores = dict[str, float | None]


class Evaluation(msgspec.Struct, frozen=True, kw_only=True):
    """evaluations/ID.json. Its jobs leave ID.scores and ID.judged beside it."""

    format: int = 1
    id: str
    time: float
    job: str
    title: str
    method: str  # equal for those that can be compared
    models: list[str]
    is_judged: bool = False


class Comparison(msgspec.Struct, frozen=True, kw_only=True):
    title: str
    job: str
    time: float
    is_complete: bool
    model: str
    scores: Scores
    base: str | None
    base_scores: Scores


def begin(site: Site, evaluation: Evaluation) -> None:
    (folder := site.workspace.durable / "evaluations").mkdir(exist_ok=True)
    files.replace(folder / f"{evaluation.id}.json", evaluation)


def _part(site: Site, name: str, model: str) -> Scores | None:
    kept, kind = site.workspace.durable / "evaluations" / name, dict[str, Scores]
    found = files.read(kept, kind)
    if found is None and (found := files.read(site.workspace.root / "evaluations" / name, kind)):
        with suppress(OSError):
            files.replace(kept, found)
    return (found and found.get(model)) or None


def _of(site: Site, model: str) -> list[tuple[Evaluation, Scores, bool]]:
    """Oldest first, each with whether it is complete."""
    found = []
    for path in sorted(site.workspace.durable.glob("evaluations/[!.]*.json")):
        if (one := files.read(path, Evaluation)) and model in one.models:
            parts = [_part(site, f"{one.id}.{kind}", model) for kind in ("scores", "judged")[: 1 + one.is_judged]]
            if any(parts) or site.workspace.job(one.id).path.exists():
                found.append((one, {k: v for part in parts for k, v in (part or {}).items()}, all(parts)))
    return found


def has(site: Site, model: str, method: str) -> bool:
    return any(one.method == method and is_complete for one, _, is_complete in _of(site, model))


def comparisons(site: Site, source: str) -> list[Comparison]:
    version = resolve_model.model(site, source, None, True, None)
    base = resolve_model.base_of(site, version)
    of_base = {one.method: scores for one, scores, _ in (_of(site, str(base)) if base else []) if scores}
    return [
        Comparison(
            title=one.title,
            job=one.job,
            time=one.time,
            is_complete=is_complete,
            model=str(version),
            scores=scores,
            base=str(base) if base else None,
            base_scores=of_base.get(one.method, {}),
        )
        for one, scores, is_complete in _of(site, str(version))
    ]
