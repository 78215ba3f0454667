"""The nodes that have failed the user's jobs, and that later jobs avoid. Each report is a file with one writer."""

import time
from collections.abc import Iterator
from pathlib import Path

from computeai_hpc.common import files
from computeai_hpc.storage.workspace.layout import Workspace
from computeai_hpc.storage.workspace.records import Fault, Record

AVOIDED_FOR = 86400  # These are seconds.


class BadNode(Record, frozen=True, kw_only=True):
    """bad-nodes/NODE@….json: a fault that a job met on a node."""

    node: str
    cluster: str | None = None  # It is None for the login node's own.
    fault: Fault
    evidence: str
    time: float
    job: str
    job_id: str
    slurm_id: str
    task: int
    attempt: int


def _read_all(workspace: Workspace) -> Iterator[tuple[Path, BadNode]]:
    for name in files.names_in(workspace.bad_nodes):
        path = workspace.bad_nodes / name
        if report := files.read_if_whole(path, BadNode):
            yield path, report


def _is_current(report: BadNode) -> bool:
    return time.time() - report.time < AVOIDED_FOR


def current(workspace: Workspace) -> list[BadNode]:
    """Return the reports of the last day, the newest first."""
    reports = [report for _, report in _read_all(workspace) if _is_current(report)]
    return sorted(reports, key=lambda report: -report.time)


def add(workspace: Workspace, report: BadNode) -> None:
    """Store a report, and delete those that are out of date."""
    workspace.bad_nodes.mkdir(exist_ok=True)
    files.replace(workspace.bad_nodes / f"{report.node}@{report.slurm_id}.{report.task}.{report.attempt}.json", report)
    remove(workspace, [old for _, old in _read_all(workspace) if not _is_current(old)])


def remove(workspace: Workspace, reports: list[BadNode]) -> None:
    """Delete these reports."""
    if not reports:
        return
    for path, report in _read_all(workspace):
        if report in reports:
            path.unlink(missing_ok=True)
