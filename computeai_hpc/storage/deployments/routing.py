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


def _rank_pattern(pattern: str) -> tuple[bool, int]:
    """Return a key by which a more exact pattern sorts later: an exact name, and else the longest pattern."""
    return not set(pattern) & set("*?["), len(pattern.replace("*", ""))


class Provider(DeploymentRecord, frozen=True, kw_only=True):
    """providers/NAME.json, which only its owner can read."""

    format: int = FORMAT
    name: str
    protocol: Protocol
    url: str
    secret: str
    costs: dict[str, Price] = msgspec.field(default_factory=dict)  # by a pattern of its models

    def find_cost(self, model: str) -> Price:
        """Return what the provider charges for a model, by the most exact pattern that matches."""
        patterns = [pattern for pattern in self.costs if fnmatchcase(model, pattern)]
        if not patterns:
            return Price()
        cost = self.costs[max(patterns, key=_rank_pattern)]
        # A cost is stored only once something has been said, so one that is all zeros is free.
        return cost if cost.amounts() else Price.from_amounts({"input": 0, "output": 0})


class Target(msgspec.Struct, frozen=True):
    """One of a route's upstreams."""

    name: str  # of a deployment or a provider
    is_provider: bool
    model: str | None = None  # the provider's; None for the one that was asked for
    weight: float = 1  # 0 for only when the others fail

    def __str__(self) -> str:
        where = f"{self.name}/{self.model}" if self.model else self.name
        return where if self.weight == 1 else f"{where}={self.weight:g}"


class Route(DeploymentRecord, frozen=True, kw_only=True):
    """routes/NAME.json: which upstreams answer for the models and paths that match its patterns."""

    format: int = FORMAT
    name: str
    model: str
    path: str = "*"
    targets: list[Target]
    timeout: float = 120
    price: Price | None = None  # None for the upstream's own
    fills_price: bool = False  # Whether the upstream's price fills in what `price` leaves unsaid.


def get_folder(workspace: Workspace, record_type: type[DeploymentRecord]) -> Path:
    """Return the folder that holds the providers, or the routes."""
    return workspace.durable / ("providers" if record_type is Provider else "routes")


def read_each(workspace: Workspace, record_type: type[R]) -> tuple[dict[str, R], dict[str, ComputeAIError]]:
    """Return the records that can be read, and what is wrong with each of the others. Both are by name."""
    folder = get_folder(workspace, record_type)
    found: dict[str, R] = {}
    unreadable: dict[str, ComputeAIError] = {}
    for path in sorted(folder / name for name in files.names_in(folder) if name.endswith(".json")):
        try:
            files.refuse_if_newer(path, FORMAT)
            if record := files.read(path, record_type):
                found[path.stem] = record
        except files.DamagedRecordError as error:
            command = "providers add" if record_type is Provider else "routes rm"
            unreadable[path.stem] = ComputeAIError(error.title, fix=f"restore it, or computeai {command} {path.stem}")
        except ComputeAIError as error:
            unreadable[path.stem] = error
        except PermissionError:
            unreadable[path.stem] = ComputeAIError(f"the record {path} may not be read", fix=f"chmod 600 {path}")
    return found, unreadable


def read_all(workspace: Workspace, record_type: type[R]) -> dict[str, R]:
    """Return every record by name. Raise ComputeAIError if one is unreadable, since a list without it would mislead."""
    found, unreadable = read_each(workspace, record_type)
    if unreadable:
        raise unreadable[min(unreadable)]
    return found


def find_route(routes: dict[str, Route], model: str, path: str) -> Route | None:
    """Return the route whose patterns match this model and path most exactly."""
    matching = (route for route in routes.values() if fnmatchcase(model, route.model) and fnmatchcase(path, route.path))
    return max(matching, key=lambda route: (_rank_pattern(route.model), _rank_pattern(route.path)), default=None)
