"""The choices of --launcher: how each is planned, and what each tells a rank.

To add a launcher, add an entry to LAUNCHERS. The help, the planner, the supervisor and the ranks all read that table.
Every command and every rank imports this file, so a launcher's function imports what only that launcher needs.
"""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

Variables = dict[str, str]


class RankAddress(Protocol):
    """Where one of a job's ranks can be reached."""

    @property
    def role(self) -> str: ...
    @property
    def index(self) -> int: ...
    @property
    def host(self) -> str: ...
    @property
    def ports(self) -> dict[str, list[int]]: ...


class RankContext(NamedTuple):
    """What a launcher knows about the rank that is about to start."""

    number: int
    peers: Sequence[RankAddress]  # These are in the order of their ranks.
    variables: Variables  # These are RANK and the rest, as torchrun sets them.
    argv: list[str]
    gpus: int
    token_file: Path  # If the launcher needs a token, the supervisor writes it here.


def _prepare_nothing(rank: RankContext) -> tuple[Variables, list[str]]:
    return {}, rank.argv


def _prepare_tensorflow(rank: RankContext) -> tuple[Variables, list[str]]:
    import json

    cluster: dict[str, list[str]] = {}
    for peer in rank.peers:
        if peer.role != "evaluator":
            address = f"{peer.host}:{peer.ports['launcher'][0]}"
            cluster.setdefault(peer.role or "worker", []).append(address)
    own = rank.peers[rank.number]
    task = {"type": own.role or "worker", "index": own.index}
    return {"TF_CONFIG": json.dumps({"cluster": cluster, "task": task})}, rank.argv


def _prepare_deepspeed(rank: RankContext) -> tuple[Variables, list[str]]:
    variables = {
        "CROSS_RANK": rank.variables["NODE_RANK"],
        "CROSS_SIZE": rank.variables["GROUP_WORLD_SIZE"],
        "LOCAL_SIZE": rank.variables["LOCAL_WORLD_SIZE"],
    }
    local_rank = f"--local_rank={rank.variables['LOCAL_RANK']}"
    return variables, [local_rank if word == "--local_rank" else word for word in rank.argv]


def _add_ray_starter(argv: list[str]) -> list[str]:
    """Put our starter before the command, in the command's own Python, and after a runner such as `uv run`."""
    starter = str(Path(__file__).parent.parent / "runtime" / "inject" / "computeai_ray.py")
    for position, word in enumerate(argv):
        before = argv[:position]
        if re.fullmatch(r"python(3(\.\d+)?)?", Path(word).name):
            return [*before, word, starter, *argv[position:]]
        if word.endswith(".py") and "run" in before:
            return [*before, "python", starter, *argv[position:]]
    return ["python3", starter, *argv]


def _prepare_ray(rank: RankContext) -> tuple[Variables, list[str]]:
    import hashlib

    from computeai_hpc.common import files

    head = rank.peers[0]
    ports = head.ports["launcher"]
    # All nodes agree on this name, and nobody else can tell it beforehand.
    folder_name = hashlib.sha256(files.read_bytes(rank.token_file)).hexdigest()[:12]
    variables = {
        "RAY_ADDRESS": f"{head.host}:{ports[0]}",
        "RAY_AUTH_MODE": rank.variables.get("RAY_AUTH_MODE") or os.environ.get("RAY_AUTH_MODE", "token"),
        "RAY_AUTH_TOKEN_PATH": str(rank.token_file),
        "COMPUTEAI_RAY_HOST": rank.peers[rank.number].host,
        "COMPUTEAI_RAY_PORTS": ",".join(map(str, ports)),
        "COMPUTEAI_RAY_GPUS": str(rank.gpus),
        "COMPUTEAI_RAY_FOLDER": f"/tmp/ray-{folder_name}",
    }
    return variables, _add_ray_starter(rank.argv)


class LauncherTraits(NamedTuple):
    """All that sets one launcher apart from the others."""

    # This runs in each rank. It returns the variables to add, and the command to start.
    prepare: Callable[[RankContext], tuple[Variables, list[str]]] = _prepare_nothing
    # --env may not set these, because `prepare` does.
    reserved_variables: tuple[str, ...] = ()
    # The ranks find each other at MASTER_ADDR.
    meets_at_master: bool = False
    # Each rank needs this many free ports, which `prepare` finds under the name "launcher".
    ports: int = 0
    # The default is one rank on each node, rather than one for each GPU.
    one_on_each_node: bool = False
    # The command starts its own workers, so there is always one rank on each node.
    starts_its_own: bool = False
    # A single rank with several GPUs may start its own workers, as Lightning does.
    single_rank_may_spawn: bool = False
    # Only the first node runs the command, and the other nodes serve it.
    runs_on_first_node: bool = False
    # All ranks must be in one step of srun.
    needs_one_step: bool = False
    # The supervisor writes a secret for each attempt, which `prepare` finds in `token_file`.
    needs_token: bool = False
    # `prepare` sets this variable to a folder on the node, which is deleted when the rank ends.
    temporary_folder_variable: str | None = None
    srun_flags: tuple[str, ...] = ()
    # If there are any, a job's roles must have these names.
    role_names: tuple[str, ...] = ()


DEFAULT_LAUNCHER = "torch"
LAUNCHERS = {
    "torch": LauncherTraits(meets_at_master=True, single_rank_may_spawn=True),
    "tensorflow": LauncherTraits(
        _prepare_tensorflow,
        reserved_variables=("TF_CONFIG",),
        ports=1,
        one_on_each_node=True,
        role_names=("chief", "worker", "ps", "evaluator"),
    ),
    "mpi": LauncherTraits(needs_one_step=True, srun_flags=("--mpi=pmix",)),
    "deepspeed": LauncherTraits(_prepare_deepspeed, meets_at_master=True),
    "ray": LauncherTraits(
        _prepare_ray,
        ports=3,
        one_on_each_node=True,
        starts_its_own=True,
        runs_on_first_node=True,
        needs_token=True,
        temporary_folder_variable="COMPUTEAI_RAY_FOLDER",
    ),
    "none": LauncherTraits(one_on_each_node=True, starts_its_own=True),
}


def describe_choices() -> str:
    """Return the help of --launcher."""
    *others, last = (name for name in LAUNCHERS if name != DEFAULT_LAUNCHER)
    return f"{DEFAULT_LAUNCHER} (the default), {', '.join(others)} or {last}."
