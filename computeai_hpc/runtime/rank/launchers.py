"""What each --launcher tells a rank. To add one, write its function and name it in the two tables."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from computeai_hpc.common import files
from computeai_hpc.runtime.channel import Peer
from computeai_hpc.storage.workspace.layout import AttemptFolder

Variables = dict[str, str]
_RAY = Path(__file__).parent.parent / "inject" / "computeai_ray.py"


class RankContext(NamedTuple):
    number: int
    peers: list[Peer]  # by rank
    variables: Variables  # RANK and the rest, as torchrun sets them
    argv: list[str]
    gpus: int


def _plain(rank: RankContext) -> tuple[Variables, list[str]]:
    return {}, rank.argv


def _tensorflow(rank: RankContext) -> tuple[Variables, list[str]]:
    import json  # every rank of every job imports this file

    cluster: dict[str, list[str]] = {}
    for peer in (peer for peer in rank.peers if peer.role != "evaluator"):
        cluster.setdefault(peer.role or "worker", []).append(f"{peer.host}:{peer.ports['launcher'][0]}")
    own = rank.peers[rank.number]
    return {
        "TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": own.role or "worker", "index": own.index}})
    }, rank.argv


def _deepspeed(rank: RankContext) -> tuple[Variables, list[str]]:
    names = {"CROSS_RANK": "NODE_RANK", "CROSS_SIZE": "GROUP_WORLD_SIZE", "LOCAL_SIZE": "LOCAL_WORLD_SIZE"}
    argv = [f"{word}={rank.variables['LOCAL_RANK']}" if word == "--local_rank" else word for word in rank.argv]
    return {name: rank.variables[ours] for name, ours in names.items()}, argv


def _under_ray(argv: list[str]) -> list[str]:
    """Put our starter before the command, in the command's own Python, and after a runner such as `uv run`."""
    for at, word in enumerate(argv):
        if re.fullmatch(r"python(3(\.\d+)?)?", Path(word).name):
            return [*argv[:at], word, str(_RAY), *argv[at:]]
        if word.endswith(".py") and "run" in argv[:at]:
            return [*argv[:at], "python", str(_RAY), *argv[at:]]
    return ["python3", str(_RAY), *argv]


def _ray(rank: RankContext) -> tuple[Variables, list[str]]:
    import hashlib

    head = rank.peers[0]
    ports = head.ports["launcher"]
    token = AttemptFolder(Path(rank.variables["COMPUTEAI_ATTEMPT_DIR"])).ray_token
    # All nodes agree on this name, and nobody else can tell it beforehand.
    name = hashlib.sha256(files.read_bytes(token)).hexdigest()[:12]
    return {
        "RAY_ADDRESS": f"{head.host}:{ports[0]}",
        "RAY_AUTH_MODE": rank.variables.get("RAY_AUTH_MODE") or os.environ.get("RAY_AUTH_MODE", "token"),
        "RAY_AUTH_TOKEN_PATH": str(token),
        "COMPUTEAI_RAY_HOST": rank.peers[rank.number].host,
        "COMPUTEAI_RAY_PORTS": ",".join(map(str, ports)),
        "COMPUTEAI_RAY_GPUS": str(rank.gpus),
        "COMPUTEAI_RAY_FOLDER": f"/tmp/ray-{name}",
    }, _under_ray(rank.argv)


TELLS: dict[str, Callable[[RankContext], tuple[Variables, list[str]]]] = {
    "torch": _plain,
    "none": _plain,
    "mpi": _plain,
    "tensorflow": _tensorflow,
    "deepspeed": _deepspeed,
    "ray": _ray,
}
