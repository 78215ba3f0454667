"""The records of an `infer` job, and where they are. docs/files.md describes them."""

from pathlib import Path

import msgspec

from computeai_hpc.common import files
from computeai_hpc.errors import ComputeAIError
from computeai_hpc.spec.tensors import Tensor
from computeai_hpc.storage.workspace.layout import JobFolder


class TableFile(msgspec.Struct, frozen=True):
    """A file of rows, as it was at the submit. The files of a linked dataset may change."""

    path: str
    size: int
    modified: int


class RowSource(msgspec.Struct, frozen=True, kw_only=True):
    """Where the rows are. Without tables, each file of the manifest that has one of the suffixes is a row."""

    root: str
    manifest: str
    inner: str = ""  # Only this file or folder of the dataset is read.
    suffixes: list[str] = []
    tables: list[TableFile] = []
    encoding: str | None = None
    columns: dict[str, list[str]] = {}  # Each of the model's inputs is made of these columns.
    id_column: str | None = None


class Generation(msgspec.Struct, frozen=True, kw_only=True):
    """How a language model answers."""

    max_tokens: int
    system: str | None = None
    adapter: str | None = None
    trust_remote_code: bool = False


class ModelSettings(msgspec.Struct, frozen=True, kw_only=True):
    """What the model's process is told. The fields are those that the runners of a deployment read."""

    path: str
    format: str
    inputs: list[Tensor]
    outputs: list[Tensor]
    loader: str | None = None
    generation: Generation | None = None


class InferencePlan(msgspec.Struct, frozen=True, kw_only=True):
    """inference.json: what the job is to do."""

    dataset: str  # The results become the next version of this name.
    job: str
    model: str
    data: str
    durable: str
    fresh_for: float = 0
    shards: int = 1
    batch_size: int
    python: str  # This is only the program's name, since `resume --python` may change its folder.
    source: RowSource
    settings: ModelSettings


class ShardProgress(msgspec.Struct, frozen=True, kw_only=True):
    """N.json: how far a shard has come. Only its answers decide where it goes on."""

    counts: list[int]  # Each table has so many rows. Files that are rows count as one table.
    rows: int  # These are the shard's own.
    done: int = 0
    bad: int = 0
    attempt: int = 0
    began_at: int = 0  # So many rows were done when that attempt began.
    rate: float = 0  # These are rows in a second.
    batch_size: int | None = None  # It is None until the trial of batches is over.

    @property
    def is_under_way(self) -> bool:
        return self.began_at < self.done < self.rows


class InferenceFolder:
    """The paths of an `infer` job."""

    def __init__(self, job: JobFolder) -> None:
        self.job = job
        self.plan = job.recipe / "inference.json"
        self.loader = job.recipe / "loader"
        self.path = job.path / "answers"
        self.published = self.path / "published.json"

    def read_plan(self) -> InferencePlan:
        plan = files.read(self.plan, InferencePlan)
        if plan is None:
            raise ComputeAIError(f"{self.plan} has been removed or purged", fix="computeai infer, again")
        return plan

    def progress(self, shard: int) -> Path:
        return self.path / f"{shard}.json"

    def read_progress(self, shard: int) -> ShardProgress | None:
        return files.read_if_whole(self.progress(shard), ShardProgress)

    def has_progressed(self, shard: int, attempt: int) -> bool:
        """Return whether this attempt has answered any row."""
        progress = self.read_progress(shard)
        return progress is not None and progress.attempt == attempt and progress.done > progress.began_at

    def finished(self, shard: int) -> Path:
        """Return the file that holds a shard's number of rows, once all of them have their answers on disk."""
        return self.path / f"{shard}.finished"
