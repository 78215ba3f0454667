"""Choose GPUs by their memory, which Slurm does not know. It is read from the names of types and features. Pure."""

import math
import re
from typing import NamedTuple

from computeai_hpc.cluster.schedulers.slurm.discovery import NodeKind, is_slice
from computeai_hpc.common.units import parse_size
from computeai_hpc.errors import InputError

_GIGABYTE = 2**30
_SIZE = re.compile(r"(?<![\d.])(\d{1,3}) ?gb?(?![a-z.])", re.I)
_OF_A_GPU = re.compile(r"gpu|vram|hbm|^\d+gb$|^[a-z]+\d+[a-z]?[-_]\d+gb?$", re.I)
# These are the gigabytes of each model's smallest and largest version.
_MODELS = {
    "k80": (12, 12), "p100": (12, 16), "v100": (16, 32), "t4": (16, 16), "rtx6000": (24, 48), "rtx8000": (48, 48),
    "a10": (24, 24), "a30": (24, 24), "a40": (48, 48), "a100": (40, 80), "a100l": (80, 80), "a5000": (24, 24),
    "a6000": (48, 48), "l4": (24, 24), "l40": (48, 48), "l40s": (48, 48), "h100": (80, 96), "h200": (141, 141),
    "gh200": (96, 144), "b200": (180, 192), "mi210": (64, 64), "mi250": (64, 64), "mi250x": (64, 64),
    "mi300a": (128, 128), "mi300x": (192, 192),
}  # fmt: skip


class GpuOffer(NamedTuple):
    """One type of GPU on one kind of node, with the least and the most gigabytes that it may have."""

    gpu_type: str
    features: tuple[str, ...]
    least: float
    most: float


class GpuChoice(NamedTuple):
    """What to add to a request, and a note if that may not give the wanted memory."""

    gpu_type: str | None = None
    constraint: str | None = None
    note: str | None = None


def _look_up_model(gpu_type: str, features: tuple[str, ...]) -> tuple[float, float]:
    for word in re.split(r"[^a-z0-9]+", " ".join([gpu_type, *features]).lower()):
        if word in _MODELS:
            return _MODELS[word]
    return 0, math.inf


def _guess_gigabytes(gpu_type: str, features: tuple[str, ...]) -> tuple[float, float]:
    """Return the least and the most memory that a GPU with these names may have."""
    least, most = _look_up_model(gpu_type, features)
    names = [gpu_type]
    if not is_slice(gpu_type):  # A node's features describe the whole GPU.
        names += filter(_OF_A_GPU.search, features)
    for name in names:
        size = _SIZE.search(name)
        # A bare figure beside an unknown model may be the host's memory, and so is one too large for the model.
        is_doubtful = not least and re.fullmatch(r"\d+gb", name, re.I)
        if size and not is_doubtful and int(size[1]) <= most:
            return int(size[1]), int(size[1])
    return least, most


def _list_offers(gpu_type: str | None, kinds: list[NodeKind]) -> list[GpuOffer]:
    offers = []
    for kind in kinds:
        for name, _ in kind.gpus:
            if gpu_type is None or name.lower() == gpu_type.lower():
                offers.append(GpuOffer(name, kind.features, *_guess_gigabytes(name, kind.features)))
    return offers


def may_have(size: str, gpu_type: str | None, kinds: list[NodeKind]) -> bool:
    """Return whether a GPU on these nodes may have at least `size`."""
    return any(offer.most * _GIGABYTE >= parse_size(size, "gpu_memory") for offer in _list_offers(gpu_type, kinds))


def _find_own_features(wanted: list[GpuOffer], others: list[GpuOffer]) -> set[str]:
    """Return a feature that none of the `others` has, for each wanted offer that has one. A size is preferred."""
    taken = {feature for offer in others for feature in offer.features}
    found = set()
    for offer in wanted:
        own = [feature for feature in offer.features if feature not in taken]
        if own:
            found.add(min(own, key=lambda feature: not _SIZE.search(feature)))
    return found


def _tell_apart(wanted: list[GpuOffer], others: list[GpuOffer]) -> GpuChoice | None:
    """Find features that only the wanted nodes have, or else a type that only they have."""
    taken_types = {"", *(offer.gpu_type for offer in others)}
    with_own_type = [offer for offer in wanted if offer.gpu_type not in taken_types]
    is_one_type = with_own_type == wanted and len({offer.gpu_type for offer in wanted}) == 1
    features = _find_own_features(wanted, others)
    if features and not is_one_type:
        return GpuChoice(constraint="|".join(sorted(features)))
    if not with_own_type:
        return None
    smallest = min(with_own_type, key=lambda offer: offer.least)
    return GpuChoice(gpu_type=smallest.gpu_type)


def _find_possible(offers: list[GpuOffer], size: str, gigabytes: float) -> list[GpuOffer]:
    possible = [offer for offer in offers if offer.most >= gigabytes]
    if offers and not possible:
        largest = max(offer.most for offer in offers)
        fix = "another --flavor or --partition"
        raise InputError(f"no GPU there has the flavor's {size}", f"The largest has {largest:g}G.", fix)
    return possible


def choose(size: str, gpu_type: str | None, kinds: list[NodeKind]) -> GpuChoice:
    """Return what to ask for, so that each GPU has at least `size`. Raise InputError if none of `kinds` has that."""
    gigabytes = parse_size(size, "gpu_memory") / _GIGABYTE
    offers = _list_offers(gpu_type, kinds)
    certain = [offer for offer in offers if offer.least >= gigabytes]
    wanted = certain or _find_possible(offers, size, gigabytes)
    others = [offer for offer in offers if offer not in wanted]
    choice = _tell_apart(wanted, others) if others else GpuChoice()
    doubt = f"Slurm's names for these GPUs do not show whether they have the flavor's {size}."
    if choice is None:
        return GpuChoice(note=doubt)
    if not certain:
        return choice._replace(note=doubt)
    return choice
