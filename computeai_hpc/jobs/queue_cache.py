"""One query for all of a user's jobs, shared by all their processes, at most once in the site's interval."""

import time
from contextlib import suppress

import msgspec

from computeai_hpc.errors import ComputeAIError
from computeai_hpc.schedulers.slurm import queue
from computeai_hpc.schedulers.slurm.queue import QueueEntry
from computeai_hpc.sites.site import Site
from computeai_hpc.workspace import files
from computeai_hpc.workspace.history import History


class QueueView(msgspec.Struct, frozen=True, kw_only=True):
    time: float = 0.0
    entries: list[QueueEntry] = []
    # Only of what existed before the query does absence say anything: Slurm ids, and scripts with no id yet.
    asked: set[str] = set()
    accounted: dict[str, str] = {}
    error: str | None = None

    def of_script(self, script: str) -> list[QueueEntry]:
        return [entry for entry in self.entries if entry.script == script]


def view(site: Site, fresh: bool = False) -> QueueView:
    path = site.workspace.cache / "queue.json"
    cached = files.read(path, QueueView) or QueueView()
    if not fresh and abs(time.time() - cached.time) < site.profile.query_interval:
        return cached
    with suppress(OSError):  # so that other processes do not ask while we wait for the answer
        files.replace(path, msgspec.structs.replace(cached, time=time.time()))
    try:
        cached = _ask(site)
    except ComputeAIError as error:
        # A controller in trouble is the last to want more queries, so the failure is cached too.
        cached = msgspec.structs.replace(cached, time=time.time(), error=error.detail or error.title)
    with suppress(OSError):
        files.replace(path, cached)
    return cached


def _ask(site: Site) -> QueueView:
    ids, scripts = set(), set()
    for job in site.workspace.unfinished_jobs():
        with suppress(ComputeAIError):
            history = History(job)
            if not history.recorded_ending:
                ids.update(history.slurm_ids_of(history.number)[-1:])
                scripts.add(str(job.request(history.number, "sbatch")))
    entries = [entry for entry in queue.my_jobs(site.environ) if entry.script.startswith(f"{site.workspace.jobs}/")]
    accounted = {}
    if gone := ids - {entry.id for entry in entries}:
        with suppress(ComputeAIError):  # accounting may be down, or absent
            accounted = queue.accounted_states(sorted(gone), site.environ)
    return QueueView(time=time.time(), entries=entries, asked=ids | scripts, accounted=accounted)
