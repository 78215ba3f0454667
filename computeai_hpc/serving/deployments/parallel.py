"""Spread a model over the GPUs of its node, or refuse a count that cannot work."""

from pathlib import Path

from computeai_hpc.cluster.site.profile import Tool
from computeai_hpc.common.units import plural
from computeai_hpc.errors import InputError
from computeai_hpc.serving.deployments import arguments, model_traits
from computeai_hpc.serving.deployments.model_traits import Heads
from computeai_hpc.storage.deployments.records import Command, Revision

_TENSOR = "--tensor-parallel-size"
_PIPELINE = "--pipeline-parallel-size"
_DATA = "--data-parallel-size"
_MOST_ON_A_NODE = 16


def _divides(heads: Heads, shares: int) -> bool:
    """Return whether the heads can be split into so many shares. Heads for keys and values may be copied instead."""
    return heads.attention % shares == 0 and (heads.key_value % shares == 0 or shares % heads.key_value == 0)


def _read_count(given: dict[str, str], option: str) -> int:
    text = given.get(option, "1")
    if not text.isdecimal() or not int(text):
        raise InputError(f'{option} "{text}" is not a count', fix=f"{option} 2")
    return int(text)


def _check_heads(revision: Revision, model: Path, shares: int, groups: int, option: str) -> None:
    heads = model_traits.read_heads(model)
    if heads is None or _divides(heads, shares):
        return
    working = [count * groups for count in range(1, _MOST_ON_A_NODE + 1) if _divides(heads, count)]
    raise InputError(
        f"{revision.model} cannot be split over {plural(shares, 'GPU')}",
        f"Each needs an equal share of its {heads.attention} attention heads, and of its {heads.key_value} for keys "
        f"and values.\nThese counts work: {', '.join(map(str, working))}.",
        f"{option} {max(count for count in working if count < shares * groups)}",
    )


def spread_over_gpus(tool: Tool, command: Command, revision: Revision, gpus: int) -> list[str]:
    """Return the command's words for so many GPUs. Tensors are split over the GPUs that the user leaves free."""
    given = arguments.parse_options(command.extra)
    # With this option, SGLang divides the heads by rules of its own.
    if tool.options_of is None or not gpus or "--enable-dp-attention" in given:
        return command.words
    model = Path(command.base or revision.path)
    groups = _read_count(given, _PIPELINE) * _read_count(given, _DATA)
    if _TENSOR in given:
        shares = _read_count(given, _TENSOR)
        _check_heads(revision, model, shares, 1, _TENSOR)
        if shares * groups > gpus:
            detail = f"The deployment has {gpus}, and a model is served on one node."
            raise InputError(f"the words after -- need {shares * groups} GPUs", detail, f"--gpus {shares * groups}")
        return command.words
    if gpus % groups:
        title = f"the words after -- make {groups} groups, which cannot share {plural(gpus, 'GPU')}"
        raise InputError(title, fix=f"--gpus {groups}, or a multiple of it")
    _check_heads(revision, model, gpus // groups, groups, "--gpus")
    return _set_tensor_size(command.words, "{gpus}" if groups == 1 else str(gpus // groups))


def _set_tensor_size(words: list[str], size: str) -> list[str]:
    changed = list(words)
    for index, word in enumerate(words[:-1]):
        if arguments.get_full_name(word) == _TENSOR:
            changed[index + 1] = size
    return changed
