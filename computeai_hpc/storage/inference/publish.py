"""Join the shards' answers into one version of a dataset. Several processes may try, and be killed at any time."""

import os
from pathlib import Path

from computeai_hpc.common import files
from computeai_hpc.common.units import plural
from computeai_hpc.errors import ComputeAIError
from computeai_hpc.storage.inference import journal
from computeai_hpc.storage.inference.records import InferenceFolder, InferencePlan
from computeai_hpc.storage.versions.draft import Draft
from computeai_hpc.storage.versions.records import Lineage, Version
from computeai_hpc.storage.versions.version_store import VersionStore
from computeai_hpc.storage.workspace.layout import Workspace

RESULTS = "results.jsonl"


def _make_key(folder: InferenceFolder) -> str:
    """Return what stands for the whole job in the version's lineage. The store takes one version with this key."""
    return f"{folder.job.id}/all/all"


def _join_shards(folder: InferenceFolder, counts: list[int], target: Path) -> int:
    """Write all answers to one file, and return how many of the rows are bad."""
    bad = 0
    with target.open("wb") as file:
        for shard, expected in enumerate(counts):
            found = 0
            for line in journal.read(folder.path, shard):
                file.write(line)
                found += 1
                bad += journal.is_bad(line)
            if found != expected:
                title = f"shard {shard} has answers to {found:,} of its {expected:,} rows"
                raise ComputeAIError(title, f"Files in {folder.path} have been lost.", "computeai infer, again")
        file.flush()
        os.fsync(file.fileno())
    return bad


def _commit(folder: InferenceFolder, plan: InferencePlan, store: VersionStore, counts: list[int]) -> Version:
    key = _make_key(folder)
    store.make(store.records / plan.dataset)  # A node that may not write there finds out before it copies.
    with Draft(store, plan.dataset, key, fresh_for=plan.fresh_for) as draft:
        try:
            draft.incoming.mkdir(exist_ok=True)
            bad = _join_shards(folder, counts, draft.incoming / RESULTS)
        except (OSError, ComputeAIError):
            draft.discard()
            raise
        draft.take(RESULTS, draft.incoming / RESULTS)
        chosen = f"{plural(sum(counts), 'row')}, of which {bad:,} bad"
        data = plan.data.partition("/")[0]
        lineage = Lineage(job=plan.job, attempt=key, command=[], datasets=[data], base=plan.model, chosen=chosen)
        return draft.commit(source=f"{plan.model} on {plan.data}", unasked=True, lineage=lineage)


def find_published(folder: InferenceFolder, plan: InferencePlan) -> Version | None:
    """Return the job's version if it has been made, and do what a kill may have left undone after that."""
    store = _open_store(folder, plan)
    version = store.find_by_attempt(plan.dataset, _make_key(folder))
    if version:
        store.publish(plan.dataset)
        files.replace(folder.published, str(version))
        journal.delete_all(folder.path)
    return version


def _open_store(folder: InferenceFolder, plan: InferencePlan) -> VersionStore:
    return VersionStore(Workspace(folder.job.workspace.root, Path(plan.durable)), "datasets")


def publish_if_finished(folder: InferenceFolder, plan: InferencePlan) -> Version | None:
    """Return the job's version, which is made now if need be, or None while a shard has rows left."""
    counts: list[int] = []
    for shard in reversed(range(plan.shards)):  # The last shards are the likeliest to be unfinished.
        count = files.read(folder.finished(shard), int)
        if count is None:
            return None
        counts.insert(0, count)
    if version := find_published(folder, plan):
        return version
    try:
        _commit(folder, plan, _open_store(folder, plan), counts)
    except (OSError, ComputeAIError):
        # Another shard may have made the version meanwhile, and deleted the answers that this one was reading.
        if not find_published(folder, plan):
            raise
    return find_published(folder, plan)
