"""Put a task's model in the registry, with its lineage."""

import os
import re
from pathlib import Path

from computeai_hpc.common.progress import Watcher
from computeai_hpc.errors import printable
from computeai_hpc.runtime.registration.selection import Pick
from computeai_hpc.storage.versions import folders, model_files
from computeai_hpc.storage.versions.draft import Draft
from computeai_hpc.storage.versions.folders import FoundFile
from computeai_hpc.storage.versions.records import Lineage, Version
from computeai_hpc.storage.versions.version_store import VersionStore
from computeai_hpc.storage.workspace.history import TaskRecords


def lineage(history: TaskRecords, pick: Pick) -> Lineage:
    plan = history.plan
    in_folder = plan.program.python_folder and f"{plan.program.python_folder}/python"
    setup = [*plan.program.loads, *plan.program.setup_once, *plan.program.setup]
    return Lineage(
        job=history.name,
        attempt=f"{history.folder.id}/{history.index}/{history.attempts[-1].number}",
        command=list(map(printable, history.argv)),
        commit=plan.code.commit,
        dirty=plan.code.dirty,
        datasets=list(map(str, plan.inputs.datasets)),
        base=next(map(str, plan.inputs.models), None),
        code=list(map(str, plan.inputs.code)),
        parameters=history.records.parameters(history.index),
        epoch=pick.checkpoint.epoch if pick.checkpoint else None,
        step=pick.checkpoint.step if pick.checkpoint else None,
        python=history.argv[0] if re.fullmatch(r"python[\d.]*", os.path.basename(history.argv[0])) else in_folder,
        setup=[history.fill(line, shell=True) for line in setup],
        chosen=pick.why,
    )


def _inner(path: Path, pick: Pick) -> str:
    return "" if path == pick.base else os.path.relpath(path, pick.base)


def _files(pick: Pick) -> list[FoundFile]:
    found = {item.path: item for path in pick.paths for item in model_files.parts(path, _inner(path, pick))}
    main = pick.paths[0]
    if pick.is_exported and main != pick.base:
        found |= {item.path: item for item in model_files.side_files(main, _inner(main, pick))}
    return list(found.values())


def add(
    shelf: VersionStore,
    name: str,
    history: TaskRecords,
    pick: Pick,
    copy_limit: int | None,
    watcher: Watcher | None = None,
) -> Version:
    """`copy_limit` is for what nobody asked for: past it, the files stay where they are."""
    origin, found = lineage(history, pick), _files(pick)
    linked = False
    if copy_limit is not None:
        if earlier := shelf.of_attempt(name, origin.attempt):
            return earlier
        versions = (version for other in shelf.names() for version in shelf.versions(other))
        copied = sum(version.size for version in versions if version.unasked and not version.linked)
        linked = copied + sum(item.status.st_size for item in found if not item.is_folder) > copy_limit
    with Draft(shelf, name, f"{origin.attempt} {linked}", watcher) as draft:
        folders.refer(draft, found, by_link=True) if linked else folders.copy(draft, found, f"the model {name}")
        return draft.commit(
            source=str(pick.paths[0]),
            main=_inner(pick.paths[0], pick),
            linked=linked,
            unasked=copy_limit is not None,
            lineage=origin,
            metrics=pick.metrics,
        )
