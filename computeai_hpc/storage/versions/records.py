"""The record of a version. docs/files.md describes it; new fields need defaults."""

import math
from typing import Annotated, Literal

import msgspec

from computeai_hpc.common.units import money
from computeai_hpc.errors import InputError
from computeai_hpc.spec.plan import Fork, qualified
from computeai_hpc.spec.tensors import Tensor

FORMAT = 1
Kind = Literal["datasets", "code", "models"]


class Lineage(msgspec.Struct, frozen=True, kw_only=True):
    """Which job made a model, and from what."""

    job: str
    attempt: str  # ID/TASK/ATTEMPT, by which a result is catalogued only once.
    command: list[str]
    commit: str | None = None
    dirty: bool = False
    datasets: list[str] = []
    code: list[str] = []
    base: str | None = None  # The model that it was trained from.
    rerun_of: str | None = None
    fork: Fork | None = None  # Its job was submitted with --from.
    parameters: dict[str, str] = {}
    epoch: int | None = None
    step: int | None = None
    python: str | None = None  # This Python can load the model, after the `setup` commands.
    setup: list[str] = []
    chosen: str = ""  # Why this file and this task were chosen.
    measured: str = ""  # When the metrics were measured, unless they are known to be those of these weights.
    checkpoint: str = ""  # The name of the checkpoint that the version holds, and when that was saved.
    saved: float | None = None
    # It was asked for as JOB@EPOCH, so it is not the job's own model. That model has this name.
    checkpoint_of: str = ""


class ModelUsage(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How to call a model, where its file does not say."""

    inputs: list[Tensor] = []
    outputs: list[Tensor] = []
    loader: str | None = None
    loader_files: dict[str, bytes] = {}  # The loader's module, and what that imports from beside it.


_PRICED_UNITS = {
    "input": "a million tokens in",
    "output": "a million out",
    "cache_read": "a million read from the cache",
    "cache_write": "a million written to it",
    "requests": "1,000 requests",
}


class Price(msgspec.Struct, frozen=True, omit_defaults=True):
    """Amounts for a million tokens, and for a thousand requests. An amount of 0 is unset, unless `free` names it."""

    # These defaults are factories, so that the three amounts are written even when they are 0.
    input: float = msgspec.field(default_factory=float)
    output: float = msgspec.field(default_factory=float)
    requests: float = msgspec.field(default_factory=float)
    cache_read: float = 0
    cache_write: float = 0
    free: tuple[str, ...] = ()

    @classmethod
    def from_amounts(cls, amounts: dict[str, float]) -> "Price":
        """Return the price that sets exactly these amounts."""
        free = tuple(sorted(name for name, amount in amounts.items() if amount == 0))
        return cls(**amounts, free=free)

    def amounts(self) -> dict[str, float]:
        """Return the amounts that are set, by their names."""
        return {name: getattr(self, name) for name in _PRICED_UNITS if getattr(self, name) or name in self.free}

    def describe(self, currency: str = "") -> str:
        """Return the price in words."""
        parts = (f"{money(amount, currency)} for {_PRICED_UNITS[name]}" for name, amount in self.amounts().items())
        return ", ".join(parts) or "free"


class Repricing(msgspec.Struct, frozen=True):
    """A change of price as it was typed. An amount that is None stays as it was."""

    input: float | None = None
    output: float | None = None
    requests: float | None = None
    cache_read: float | None = None
    cache_write: float | None = None

    def over(self, before: Price | None = None) -> Price:
        """Return the price after this change. Raises InputError for an amount that makes no sense."""
        amounts = {name: amount for name, amount in msgspec.structs.asdict(self).items() if amount is not None}
        if not all(math.isfinite(amount) and amount >= 0 for amount in amounts.values()):
            raise InputError("a price must be a number, and not below 0")
        return Price.from_amounts((before or Price()).amounts() | amounts)


class Version(msgspec.Struct, frozen=True, kw_only=True):
    """One version of a dataset, a shared module or a model."""

    format: int = FORMAT
    name: str
    number: int = 0
    time: float
    content: Annotated[str, msgspec.Meta(pattern=r"^\w[^/]*$")]  # The name of its folder in the store.
    files: int
    size: int
    new_files: int  # These are not shared with an earlier version.
    new_size: int
    oldest: float  # When the oldest of its files was written, which is what a purge goes by.
    source: str = ""
    linked: bool = False  # The files lie elsewhere, and are not ours.
    main: str = ""  # The module, or the model's file or folder.
    description: str = ""
    removed: bool = False  # The record stays, so that its number is never given out again.
    unasked: bool = False  # A job catalogued it by itself, and no command did.
    lineage: Lineage | None = None
    metrics: dict[str, float | None] = {}
    usage: ModelUsage = ModelUsage()
    usage_from: str = ""  # The loader or the tensors were given to this other version.
    project: str = ""  # The project in whose store it was found.
    author: str = ""
    price: Price = Price()
    # A hub's model lies on scratch. With each file's size and SHA-256, what a purge takes can be fetched again.
    hub_files: dict[str, tuple[int, str]] = {}

    def __str__(self) -> str:
        return f"{qualified(self.project, self.name)}@{self.number}"
