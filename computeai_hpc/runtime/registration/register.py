"""Put a task's model in the registry, with its lineage."""

import hashlib
import io
import os
import re
from pathlib import Path

import msgspec

from computeai_hpc.common.progress import Watcher
from computeai_hpc.errors import printable
from computeai_hpc.runtime.registration import exports
from computeai_hpc.runtime.registration.selection import Pick
from computeai_hpc.storage.versions import exported, folders, model_files
from computeai_hpc.storage.versions.draft import Draft
from computeai_hpc.storage.versions.folders import FoundFile
from computeai_hpc.storage.versions.records import Lineage, Version
from computeai_hpc.storage.versions.version_store import VersionStore, as_name
from computeai_hpc.storage.workspace import forks
from computeai_hpc.storage.workspace.history import TaskRecords


def add(
    store: VersionStore,
    name: str,
    history: TaskRecords,
    pick: Pick,
    copy_limit: int | None,
    watcher: Watcher | None = None,
) -> Version:
    """Add a task's model as a version of this name, and return the version.

    `copy_limit` is given for a model that nobody asked to register. Once all such models together would pass it, the
    files are linked and stay where they are.
    """
    lineage = _make_lineage(history, pick)
    found = _list_files(pick)
    is_linked = False
    if copy_limit is not None:
        earlier = store.find_by_attempt(name, lineage.attempt)
        if earlier:
            return earlier
        size = sum(file.status.st_size for file in found if not file.is_folder)
        is_linked = _measure_unasked_copies(store) + size > copy_limit
    with Draft(store, name, f"{lineage.attempt} {is_linked}", watcher) as draft:
        if is_linked:
            folders.refer(draft, found, by_link=True)
        else:
            folders.copy(draft, found, f"the model {name}")
        _add_export(draft, history, pick)
        return draft.commit(
            source=str(pick.paths[0]),
            main=_locate_in_version(pick.paths[0], pick),
            linked=is_linked,
            unasked=copy_limit is not None,
            lineage=lineage,
            metrics=pick.metrics,
        )


def _add_export(draft: Draft, history: TaskRecords, pick: Pick) -> None:
    """Put the probe's export beside the model's file, with which it can be served without a loader."""
    export = exports.for_checkpoint(history.task, pick.paths[0])
    if export:
        text = msgspec.json.encode(export)
        path = _locate_in_version(pick.paths[0], pick) + exported.SUFFIX
        draft.put(path, len(text), io.BytesIO(text).read, stamp=hashlib.sha256(text).hexdigest())


def _measure_unasked_copies(store: VersionStore) -> int:
    versions = (version for name in store.names() for version in store.versions(name))
    return sum(version.size for version in versions if version.unasked and not version.linked)


def _make_lineage(history: TaskRecords, pick: Pick) -> Lineage:
    plan = history.plan
    setup = [*plan.program.loads, *plan.program.setup_once, *plan.program.setup]
    held = None if pick.is_exported else pick.checkpoint
    return Lineage(
        job=history.name,
        attempt=f"{history.folder.id}/{history.index}/{history.attempts[-1].number}",
        command=list(map(printable, history.argv)),
        commit=plan.code.commit,
        dirty=plan.code.dirty,
        datasets=list(map(str, plan.inputs.datasets)),
        base=next(map(str, plan.inputs.models), None),
        rerun_of=history.records.first_plan.ancestry.rerun_of,
        fork=forks.report(history),
        code=list(map(str, plan.inputs.code)),
        parameters=history.records.parameters(history.index),
        epoch=pick.checkpoint.listed_epoch if pick.checkpoint else None,
        step=pick.checkpoint.step if pick.checkpoint else None,
        python=_find_python(history),
        setup=[history.fill(line, shell=True) for line in setup],
        chosen=pick.why,
        checkpoint=printable(os.path.basename(held.path)) if held else "",
        saved=held.modified if held else None,
        checkpoint_of=as_name(history.records.model_name) if pick.is_named else "",
    )


def _find_python(history: TaskRecords) -> str | None:
    """Return the Python that trained the model, if that is known."""
    program = history.argv[0]
    if re.fullmatch(r"python[\d.]*", os.path.basename(program)):
        return program
    folder = history.plan.program.python_folder
    return f"{folder}/python" if folder else None


def _locate_in_version(path: Path, pick: Pick) -> str:
    return "" if path == pick.base else os.path.relpath(path, pick.base)


def _list_files(pick: Pick) -> list[FoundFile]:
    """Return the model's files, each once. An exported model also brings the files beside it, such as a tokenizer."""
    found: list[FoundFile] = []
    for path in pick.paths:
        found += model_files.parts(path, _locate_in_version(path, pick))
    main = pick.paths[0]
    if pick.is_exported and main != pick.base:
        found += model_files.side_files(main, _locate_in_version(main, pick))
    return list({file.path: file for file in found}.values())
