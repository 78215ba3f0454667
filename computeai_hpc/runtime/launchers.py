"""What each --launcher tells a rank. Pure: to add one, write its function and name it in the two tables."""

from collections.abc import Callable
from typing import NamedTuple

from computeai_hpc.runtime.channel import Peer

Variables = dict[str, str]


class Rank(NamedTuple):
    number: int
    peers: list[Peer]  # by rank
    variables: Variables  # RANK and the rest, as torchrun sets them
    argv: list[str]


def _plain(rank: Rank) -> tuple[Variables, list[str]]:
    return {}, rank.argv


def _tensorflow(rank: Rank) -> tuple[Variables, list[str]]:
    import json  # every rank of every job imports this file

    cluster: dict[str, list[str]] = {}
    for peer in (peer for peer in rank.peers if peer.role != "evaluator"):
        cluster.setdefault(peer.role or "worker", []).append(f"{peer.host}:{peer.ports['launcher'][0]}")
    own = rank.peers[rank.number]
    return {
        "TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": own.role or "worker", "index": own.index}})
    }, rank.argv


def _deepspeed(rank: Rank) -> tuple[Variables, list[str]]:
    names = {"CROSS_RANK": "NODE_RANK", "CROSS_SIZE": "GROUP_WORLD_SIZE", "LOCAL_SIZE": "LOCAL_WORLD_SIZE"}
    argv = [f"{word}={rank.variables['LOCAL_RANK']}" if word == "--local_rank" else word for word in rank.argv]
    return {name: rank.variables[ours] for name, ours in names.items()}, argv


TELLS: dict[str, Callable[[Rank], tuple[Variables, list[str]]]] = {
    "torch": _plain, "none": _plain, "mpi": _plain, "tensorflow": _tensorflow, "deepspeed": _deepspeed,
}  # fmt: skip
