"""Providers and routes, as they are stored. docs/files.md describes the files; new fields need defaults."""

from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal, TypeVar

import msgspec

from computeai_hpc.gateway.records import FORMAT, Record
from computeai_hpc.store.records import Price
from computeai_hpc.workspace import files
from computeai_hpc.workspace.layout import Workspace

Protocol = Literal["openai", "anthropic", "zhipu"]
R = TypeVar("R", bound=Record)


def _exactness(pattern: str) -> tuple[bool, int]:
    return not set(pattern) & set("*?["), len(pattern.replace("*", ""))


class Provider(Record, frozen=True, kw_only=True):
    """providers/NAME.json, which only its owner can read."""

    format: int = FORMAT
    name: str
    protocol: Protocol
    url: str
    secret: str
    costs: dict[str, Price] = msgspec.field(default_factory=dict)  # by a pattern of its models

    def cost_of(self, model: str) -> Price:
        patterns = (pattern for pattern in self.costs if fnmatchcase(model, pattern))
        return self.costs.get(max(patterns, key=_exactness, default=""), Price())


class Target(msgspec.Struct, frozen=True):
    name: str  # of a deployment or a provider
    is_provider: bool
    model: str | None = None  # the provider's; None for the one that was asked for
    weight: float = 1  # 0 for only when the others fail

    def __str__(self) -> str:
        return f"{self.name}{f'/{self.model}' if self.model else ''}{f'={self.weight:g}' * (self.weight != 1)}"


class Route(Record, frozen=True, kw_only=True):
    """routes/NAME.json"""

    format: int = FORMAT
    name: str
    model: str
    path: str = "*"
    targets: list[Target]
    timeout: float = 120
    price: Price | None = None  # None for the upstream's own


def folder_of(workspace: Workspace, kind: type[Record]) -> Path:
    return workspace.durable / ("providers" if kind is Provider else "routes")


def read_all(workspace: Workspace, kind: type[R]) -> dict[str, R]:
    folder, found = folder_of(workspace, kind), {}
    for name in sorted(files.names_in(folder)):
        files.refuse_if_newer(folder / name, FORMAT)
        if record := files.read_if_whole(folder / name, kind):
            found[name.removesuffix(".json")] = record
    return found


def route_for(routes: dict[str, Route], model: str, path: str) -> Route | None:
    """The most exact one wins."""
    fitting = (one for one in routes.values() if fnmatchcase(model, one.model) and fnmatchcase(path, one.path))
    return max(fitting, key=lambda one: (_exactness(one.model), _exactness(one.path)), default=None)
