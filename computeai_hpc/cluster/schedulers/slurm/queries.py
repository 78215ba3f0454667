"""Queue, node and accounting queries: by pyslurm where it is installed and matches, and else by Slurm's commands."""

import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING, TypeVar

import msgspec

from computeai_hpc.cluster.schedulers.slurm import commands, discovery
from computeai_hpc.common.bundled import PACKAGE

if TYPE_CHECKING:
    from computeai_hpc.cluster.schedulers.slurm.queue import QueueEntry

T = TypeVar("T")
_START = """
import sys
sys.path.append(sys.argv.pop(1))
from computeai_hpc.cluster.schedulers.slurm.bindings import main
main()
"""


@cache
def _installed() -> str | None:
    if find_spec("pyslurm") is None:
        return None
    from importlib.metadata import version

    return version("pyslurm")


class Queries:
    def __init__(self, slurm_version: Callable[[], str], allowed: bool) -> None:
        self._slurm_version, self._allowed = slurm_version, allowed

    @property
    def choice(self) -> tuple[str, str]:
        """What answers, and why."""
        if not self._allowed:
            return "commands", "the setting pyslurm is false"
        if (own := _installed()) is None:
            return "commands", "pyslurm is not installed"
        slurm = self._slurm_version()
        if [int(n) for n in own.split(".")[:2]] != [int(n) for n in slurm.split(".")[:2] if n.isdecimal()]:
            return "commands", f"pyslurm {own} does not match Slurm {slurm}"
        return "pyslurm", f"pyslurm {own} matches Slurm {slurm}"

    def examined(self, environ: Mapping[str, str]) -> tuple[str, str]:
        """The choice, after a trial."""
        if self.choice[0] == "pyslurm" and (trial := _run(["queue"], environ)).returncode:
            last_words = trial.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            return "commands", f"pyslurm fails: {last_words or f'status {trial.returncode}'}"
        return self.choice

    def _ask(self, words: list[str], kind: type[T], environ: Mapping[str, str], otherwise: Callable[[], T]) -> T:
        """On any failure the command is run, since its errors are the ones that we can tell apart."""
        if self.choice[0] == "pyslurm":
            with suppress(msgspec.DecodeError):
                return msgspec.json.decode(_run(words, environ).stdout, type=kind)
        return otherwise()

    def my_jobs(self, environ: Mapping[str, str]) -> "list[QueueEntry]":
        from computeai_hpc.cluster.schedulers.slurm import queue

        return self._ask(["queue"], list[queue.QueueEntry], environ, lambda: queue.my_jobs(environ))

    def accounted_states(self, slurm_ids: list[str], environ: Mapping[str, str]) -> dict[str, str]:
        from computeai_hpc.cluster.schedulers.slurm import queue

        words = ["states", *slurm_ids]
        return self._ask(words, dict[str, str], environ, lambda: queue.accounted_states(slurm_ids, environ))

    def node_kinds(self, environ: Mapping[str, str]) -> list[discovery.NodeKind]:
        return self._ask(["nodes"], list[discovery.NodeKind], environ, lambda: discovery.node_kinds(environ))


def _run(words: list[str], environ: Mapping[str, str]) -> "subprocess.CompletedProcess[bytes]":
    """In a process of its own: libslurm exits on a bad configuration, and blocks every thread while it waits."""
    command = [sys.executable, "-P", "-c", _START, str(PACKAGE.parent), *words]
    plain = commands.without_slurm_variables(environ) | commands.PLAIN_OUTPUT
    try:
        return subprocess.run(
            command, env=plain, stdin=subprocess.DEVNULL, capture_output=True, timeout=commands.TIMEOUT
        )
    except subprocess.TimeoutExpired:
        return subprocess.CompletedProcess(command, 1, b"", b"no answer")
