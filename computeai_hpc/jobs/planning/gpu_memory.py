"""Choose GPUs by their memory, which Slurm does not know. It is read from the names of types and features. Pure."""

import re
from typing import NamedTuple

from computeai_hpc.cluster.schedulers.slurm.discovery import NodeKind, is_slice
from computeai_hpc.common.units import parse_size
from computeai_hpc.errors import InputError

_GIGABYTE = 2**30
_SIZE = re.compile(r"(?<![\d.])(\d{1,3}) ?gb?(?![a-z.])", re.I)
_OF_A_GPU = re.compile(r"gpu|vram|hbm|^\d+gb$|^[a-z]+\d+[a-z]?[-_]\d+gb?$", re.I)
# Each model's smallest and largest version, in GB.
_MODELS = {
    "k80": (12, 12), "p100": (12, 16), "v100": (16, 32), "t4": (16, 16), "rtx6000": (24, 48), "rtx8000": (48, 48),
    "a10": (24, 24), "a30": (24, 24), "a40": (48, 48), "a100": (40, 80), "a100l": (80, 80), "a5000": (24, 24),
    "a6000": (48, 48), "l4": (24, 24), "l40": (48, 48), "l40s": (48, 48), "h100": (80, 96), "h200": (141, 141),
    "gh200": (96, 144), "b200": (180, 192), "mi210": (64, 64), "mi250": (64, 64), "mi250x": (64, 64),
    "mi300a": (128, 128), "mi300x": (192, 192),
}  # fmt: skip


class GpuOffer(NamedTuple):
    """One type of GPU on one kind of node."""

    gpu_type: str
    features: tuple[str, ...]
    least: float
    most: float


class GpuChoice(NamedTuple):
    gpu_type: str | None = None
    constraint: str | None = None
    note: str | None = None


def _range(gpu_type: str, features: tuple[str, ...]) -> tuple[float, float]:
    texts = [gpu_type] if is_slice(gpu_type) else [gpu_type, *filter(_OF_A_GPU.search, features)]
    words = re.split(r"[^a-z0-9]+", " ".join([gpu_type, *features]).lower())
    least, most = next((_MODELS[word] for word in words if word in _MODELS), (0, float("inf")))
    # A bare figure may be the host's memory, and so is one that is too large for the model.
    if not least:
        texts = [text for text in texts if not re.fullmatch(r"\d+gb", text, re.I)]
    sizes = [int(size[1]) for size in map(_SIZE.search, texts) if size and int(size[1]) <= most]
    return (sizes[0], sizes[0]) if sizes else (least, most)


def _offers(gpu_type: str | None, kinds: list[NodeKind]) -> list[GpuOffer]:
    return [
        GpuOffer(name, kind.features, *_range(name, kind.features))
        for kind in kinds
        for name, _ in kind.gpus
        if gpu_type is None or name.lower() == gpu_type.lower()
    ]


def may_have(size: str, gpu_type: str | None, kinds: list[NodeKind]) -> bool:
    return any(offer.most * _GIGABYTE >= parse_size(size, "gpu_memory") for offer in _offers(gpu_type, kinds))


def _by_names(wanted: list[GpuOffer], others: list[GpuOffer]) -> GpuChoice | None:
    """Find features that only the wanted nodes have, or else a type that only they have."""
    taken = {feature for offer in others for feature in offer.features}
    own = [sorted(set(offer.features) - taken, key=lambda name: not _SIZE.search(name)) for offer in wanted]
    types = {offer.gpu_type for offer in wanted} - {offer.gpu_type for offer in others} - {""}
    is_one_type = len(types) == 1 and all(offer.gpu_type in types for offer in wanted)
    if any(own) and not is_one_type:
        return GpuChoice(constraint="|".join(sorted({features[0] for features in own if features})))
    smallest = min((offer for offer in wanted if offer.gpu_type in types), key=lambda one: one.least, default=None)
    return GpuChoice(gpu_type=smallest.gpu_type) if smallest else None


def choose(size: str, gpu_type: str | None, kinds: list[NodeKind]) -> GpuChoice:
    """Return what to ask for, so that each GPU has at least `size`. Raises InputError if none of `kinds` has that."""
    gigabytes = parse_size(size, "gpu_memory") / _GIGABYTE
    offers = _offers(gpu_type, kinds)
    certain = [offer for offer in offers if offer.least >= gigabytes]
    wanted = certain or [offer for offer in offers if offer.most >= gigabytes]
    if offers and not wanted:
        largest = max(offer.most for offer in offers)
        fix = "another --flavor or --partition"
        raise InputError(f"no GPU there has the flavor's {size}", f"The largest has {largest:g}G.", fix)
    others = [offer for offer in offers if offer not in wanted]
    choice = _by_names(wanted, others) if others else GpuChoice()
    if choice is None or not certain:
        note = f"Slurm's names for these GPUs do not show whether they have the flavor's {size}."
        return (choice or GpuChoice())._replace(note=note)
    return choice
