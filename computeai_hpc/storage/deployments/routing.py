"""Providers and routes, as they are stored. docs/files.md describes the files; new fields need defaults."""

from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal, TypeVar

import msgspec

from computeai_hpc.common import files
from computeai_hpc.errors import ComputeAIError
from computeai_hpc.storage.deployments.records import FORMAT, DeploymentRecord
from computeai_hpc.storage.versions.records import Price
from computeai_hpc.storage.workspace.layout import Workspace

Protocol = Literal["openai", "anthropic", "zhipu"]
R = TypeVar("R", bound=DeploymentRecord)


def _exactness(pattern: str) -> tuple[bool, int]:
    return not set(pattern) & set("*?["), len(pattern.replace("*", ""))


class Provider(DeploymentRecord, frozen=True, kw_only=True):
    """providers/NAME.json, which only its owner can read."""

    format: int = FORMAT
    name: str
    protocol: Protocol
    url: str
    secret: str
    costs: dict[str, Price] = msgspec.field(default_factory=dict)  # by a pattern of its models

    def cost_of(self, model: str) -> Price:
        patterns = [pattern for pattern in self.costs if fnmatchcase(model, pattern)]
        if not patterns:
            return Price()
        cost = self.costs[max(patterns, key=_exactness)]
        # A cost is stored only once something has been said, so one that is all zeros is free.
        return cost if cost.said() else Price.saying({"input": 0, "output": 0})


class Target(msgspec.Struct, frozen=True):
    name: str  # of a deployment or a provider
    is_provider: bool
    model: str | None = None  # the provider's; None for the one that was asked for
    weight: float = 1  # 0 for only when the others fail

    def __str__(self) -> str:
        where = f"{self.name}/{self.model}" if self.model else self.name
        return where if self.weight == 1 else f"{where}={self.weight:g}"


class Route(DeploymentRecord, frozen=True, kw_only=True):
    """routes/NAME.json"""

    format: int = FORMAT
    name: str
    model: str
    path: str = "*"
    targets: list[Target]
    timeout: float = 120
    price: Price | None = None  # None for the upstream's own
    fills_price: bool = False  # Whether the upstream's price fills in what `price` leaves unsaid.


def folder_of(workspace: Workspace, kind: type[DeploymentRecord]) -> Path:
    return workspace.durable / ("providers" if kind is Provider else "routes")


def read_each(workspace: Workspace, kind: type[R]) -> tuple[dict[str, R], dict[str, ComputeAIError]]:
    """Return the records that can be read, and what is wrong with each of the others. Both are by name."""
    folder = folder_of(workspace, kind)
    found: dict[str, R] = {}
    unreadable: dict[str, ComputeAIError] = {}
    for path in sorted(folder / name for name in files.names_in(folder) if name.endswith(".json")):
        try:
            files.refuse_if_newer(path, FORMAT)
            if record := files.read(path, kind):
                found[path.stem] = record
        except files.DamagedRecordError as error:
            command = "providers add" if kind is Provider else "routes rm"
            unreadable[path.stem] = ComputeAIError(error.title, fix=f"restore it, or computeai {command} {path.stem}")
        except ComputeAIError as error:
            unreadable[path.stem] = error
        except PermissionError:
            unreadable[path.stem] = ComputeAIError(f"the record {path} may not be read", fix=f"chmod 600 {path}")
    return found, unreadable


def read_all(workspace: Workspace, kind: type[R]) -> dict[str, R]:
    """Raise ComputeAIError if a file cannot be read, since a list that lacked it would mislead."""
    found, unreadable = read_each(workspace, kind)
    if unreadable:
        raise unreadable[min(unreadable)]
    return found


def route_for(routes: dict[str, Route], model: str, path: str) -> Route | None:
    """The most exact one wins."""
    fitting = (one for one in routes.values() if fnmatchcase(model, one.model) and fnmatchcase(path, one.path))
    return max(fitting, key=lambda one: (_exactness(one.model), _exactness(one.path)), default=None)
