"""Queries of the queue, the nodes and accounting: by Slurm's commands, or by pyslurm where a setting asks for it."""

import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from functools import cache
from importlib.util import find_spec
from typing import NamedTuple, TypeVar

import msgspec

from computeai_hpc.cluster.schedulers.slurm import commands, discovery, queue
from computeai_hpc.common import log
from computeai_hpc.common.bundled import PACKAGE
from computeai_hpc.errors import ComputeAIError, printable

T = TypeVar("T")
_START_BINDINGS = """
import sys
sys.path.append(sys.argv.pop(1))
from computeai_hpc.cluster.schedulers.slurm.bindings import main
main()
"""


class QueryMethod(NamedTuple):
    """What answers the queries, and why."""

    name: str  # It is "commands" or "pyslurm".
    reason: str


class PyslurmError(ComputeAIError):
    """pyslurm is missing, is for another release of Slurm, or has failed."""


class Queries:
    """If pyslurm is asked for and cannot answer, the user is warned and Slurm's commands answer in its place."""

    def __init__(self, slurm_version: Callable[[], str], wants_pyslurm: bool, is_own_cluster: bool) -> None:
        self._slurm_version = slurm_version
        self._wants_pyslurm = wants_pyslurm
        self._is_own_cluster = is_own_cluster

    def my_jobs(self, environ: Mapping[str, str]) -> list[queue.QueueEntry]:
        """Return all of the user's jobs that the controller still remembers."""
        return self._ask(["queue"], list[queue.QueueEntry], environ, lambda: queue.my_jobs(environ))

    def accounted_states(self, slurm_ids: list[str], environ: Mapping[str, str]) -> dict[str, str]:
        """Return the state of each job's latest run."""
        question = ["states", *slurm_ids]
        return self._ask(question, dict[str, str], environ, lambda: queue.accounted_states(slurm_ids, environ))

    def node_kinds(self, environ: Mapping[str, str]) -> list[discovery.NodeKind]:
        """Return the kind of each node."""
        return self._ask(["nodes"], list[discovery.NodeKind], environ, lambda: discovery.node_kinds(environ))

    def examine(self, environ: Mapping[str, str]) -> QueryMethod:
        """Return what answers the queries and why, after a trial of pyslurm if that is asked for."""
        if not self._wants_pyslurm:
            return QueryMethod("commands", "the setting pyslurm is false")
        if not self._is_own_cluster:
            return QueryMethod("commands", "pyslurm reaches only this machine's own cluster")
        try:
            self._ask_pyslurm(["queue"], list[queue.QueueEntry], environ)
        except PyslurmError as error:
            return QueryMethod("commands", error.title)
        return QueryMethod("pyslurm", f"pyslurm {_find_pyslurm_version()} matches Slurm {self._slurm_version()}")

    def _ask(self, question: list[str], kind: type[T], environ: Mapping[str, str], by_command: Callable[[], T]) -> T:
        if self._wants_pyslurm and self._is_own_cluster:
            try:
                return self._ask_pyslurm(question, kind, environ)
            except PyslurmError as error:
                # The command is run after any failure, since only its errors tell a refusal from an outage.
                _warn_once(error.title)
        return by_command()

    def _ask_pyslurm(self, question: list[str], kind: type[T], environ: Mapping[str, str]) -> T:
        pyslurm_version = _find_pyslurm_version()
        if pyslurm_version is None:
            raise PyslurmError("pyslurm is not installed")
        slurm_version = self._slurm_version()
        if discovery.parse_release(pyslurm_version) != discovery.parse_release(slurm_version):
            raise PyslurmError(f"pyslurm {pyslurm_version} does not match Slurm {slurm_version}")
        try:
            return msgspec.json.decode(_run_bindings(question, environ), type=kind)
        except msgspec.DecodeError as error:
            raise PyslurmError(f"pyslurm fails: {error}") from None


@cache
def _find_pyslurm_version() -> str | None:
    if find_spec("pyslurm") is None:
        return None
    from importlib.metadata import version

    return version("pyslurm")


@cache
def _warn_once(problem: str) -> None:
    """Tell the user of each problem once, since a screen or a wait repeats its queries."""
    message = (
        f"warning: the setting pyslurm is true, but {printable(problem)}. Slurm's commands are used instead.\n"
        "  Try: pyslurm = false, or pip install 'computeai-hpc[pyslurm]' for this release of Slurm"
    )
    print(message, file=sys.stderr, flush=True)


def _run_bindings(question: list[str], environ: Mapping[str, str]) -> bytes:
    """Run bindings.py in a process of its own, and return what it prints.

    libslurm exits on a bad configuration, and blocks every thread while it waits.
    """
    label = ["pyslurm", *question]
    started = time.monotonic()
    try:
        result = subprocess.run(
            [sys.executable, "-P", "-c", _START_BINDINGS, str(PACKAGE.parent), *question],
            env=commands.environ_for_queries(environ),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=commands.TIMEOUT,
        )
    except subprocess.TimeoutExpired:
        commands.log_command(label, started, "timed out")
        raise PyslurmError("pyslurm fails: no answer") from None
    commands.log_command(label, started, f"status {result.returncode}")
    if result.returncode:
        complaint = result.stderr.decode(errors="replace").strip()
        log.warning("pyslurm has failed: %s", complaint)
        last_line = complaint.rpartition("\n")[2] or f"status {result.returncode}"
        raise PyslurmError(f"pyslurm fails: {last_line}")
    return result.stdout
