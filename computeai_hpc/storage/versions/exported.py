"""The probe's export of a job's model, which a version keeps in a file beside the checkpoint that it is for."""

from pathlib import Path
from typing import Literal

import msgspec

from computeai_hpc.common import files
from computeai_hpc.spec.tensors import Tensor

SUFFIX = ".export.json"
Library = Literal["pytorch", "keras"]


class ModelExport(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a model computes from the weights in its checkpoint, or why that is not known."""

    library: Library
    model: str = ""  # This is the model's module and class.
    inputs: list[Tensor] = []  # Without a graph, these are what training gave it.
    outputs: list[Tensor] = []
    problem: str = ""
    names: dict[str, str] = {}  # For each weight of the graph, this has its name in the checkpoint.
    graph: msgspec.Raw = msgspec.Raw(b"null")  # Only the user's Python reads this.

    @property
    def format(self) -> str:
        return f"{self.library}_export"

    def describe(self) -> str:
        """Name the model's class, and the entry of the checkpoint that its weights come from."""
        kind = self.model.rpartition(".")[2]
        entries = {saved.partition(".")[0] for saved in self.names.values()}
        has_own_names = all(saved == name for name, saved in self.names.items())
        if has_own_names or len(entries) != 1 or entries & {"module", "_orig_mod"}:
            return kind
        return f'{kind}, with the weights under "{entries.pop()}"'


def read(checkpoint: Path) -> ModelExport | None:
    """Return the export that lies beside a version's checkpoint, if there is one."""
    if next(checkpoint.glob("*.distcp"), None):
        return ModelExport(library="pytorch", problem="it was saved in shards, as a distributed checkpoint")
    if not checkpoint.is_file():
        return None
    return files.read_if_whole(checkpoint.with_name(checkpoint.name + SUFFIX), ModelExport)
