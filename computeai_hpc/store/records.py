"""The record of a version. docs/files.md describes it; new fields need defaults."""

import math
from typing import Annotated, Literal

import msgspec

from computeai_hpc.errors import InputError
from computeai_hpc.spec.plan import qualified
from computeai_hpc.spec.tensors import Tensor
from computeai_hpc.spec.units import money

FORMAT = 1
Kind = Literal["datasets", "code", "models"]


class Lineage(msgspec.Struct, frozen=True, kw_only=True):
    job: str
    attempt: str  # ID/TASK/ATTEMPT, by which a result is catalogued only once
    command: list[str]
    commit: str | None = None
    dirty: bool = False
    datasets: list[str] = []
    code: list[str] = []
    base: str | None = None  # the model that it was trained from
    parameters: dict[str, str] = {}
    epoch: int | None = None
    step: int | None = None
    python: str | None = None  # with `setup`, where it can be loaded
    setup: list[str] = []
    chosen: str = ""  # why this file, and this task
    measured: str = ""  # when the metrics were, unless they are known to be of these weights


class Usage(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How to call a model, where its file does not say."""

    inputs: list[Tensor] = []
    outputs: list[Tensor] = []
    loader: str | None = None
    loader_files: dict[str, bytes] = {}  # its module, and what that imports from beside it


class Price(msgspec.Struct, frozen=True):
    input: float = 0  # for a million tokens
    output: float = 0
    requests: float = 0  # for a thousand

    def shown(self, currency: str = "") -> str:
        parts = ((self.input, "a million tokens in"), (self.output, "a million out"), (self.requests, "1,000 requests"))
        return ", ".join(f"{money(amount, currency)} for {unit}" for amount, unit in parts if amount) or "free"

    def of(self, tokens_in: int, tokens_out: int) -> float:
        return (tokens_in * self.input + tokens_out * self.output) / 1e6 + self.requests / 1000


class Repricing(msgspec.Struct, frozen=True):
    """A price as typed: what is not said stays as it was."""

    input: float | None = None
    output: float | None = None
    requests: float | None = None

    def over(self, before: Price | None = None) -> Price:
        said = {name: amount for name, amount in msgspec.structs.asdict(self).items() if amount is not None}
        if not all(math.isfinite(amount) and amount >= 0 for amount in said.values()):
            raise InputError("a price must be a number, and not below 0")
        return msgspec.structs.replace(before or Price(), **said)


class Version(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    name: str
    number: int = 0
    time: float
    content: Annotated[str, msgspec.Meta(pattern=r"^\w[^/]*$")]  # the folder's name in the store
    files: int
    size: int
    new_files: int  # those not shared with an earlier version
    new_size: int
    oldest: float  # when the oldest of its files was written, which is what a purge goes by
    source: str = ""
    linked: bool = False  # the files lie elsewhere, and are not ours
    main: str = ""  # the module, or the model's file or folder
    description: str = ""
    removed: bool = False  # the record stays, so that its number is never given out again
    unasked: bool = False
    lineage: Lineage | None = None
    metrics: dict[str, float | None] = {}
    usage: Usage = Usage()
    project: str = ""  # on whose shelf it was found
    author: str = ""
    price: Price = Price()
    # A hub's model lies on scratch. With each file's size and SHA-256, what a purge takes can be fetched again.
    hub_files: dict[str, tuple[int, str]] = {}

    def __str__(self) -> str:
        return f"{qualified(self.project, self.name)}@{self.number}"
