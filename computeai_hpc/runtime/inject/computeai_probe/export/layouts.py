"""Find out, as a checkpoint is saved, which model it holds and under what names. No weight is copied."""

from __future__ import annotations

import re
import sys
from collections.abc import Mapping
from typing import Any, Iterator, NamedTuple

from . import attributes, calls, records
from .calls import WATCHER, SeenModel
from .records import NotExportedError

_DEEPEST = 6
_LONGEST_LIST = 64


class SavedModel(NamedTuple):
    seen: SeenModel
    names: dict[str, str]  # For each name in the model's state_dict, this has the name in the checkpoint.


def is_loss(module: Any) -> bool:
    """Return whether a module is a loss function, which may have weights of its own."""
    return any(re.search("(?<!With)Loss$|Criterion$", kind.__name__) for kind in type(module).__mro__)


def _list_tensors(value: Any, name: str = "", depth: int = _DEEPEST) -> Iterator[tuple[str, Any]]:
    """Yield the tensors in a saved object, named as storage/file_formats/pytorch.py names them."""
    torch = sys.modules["torch"]
    items: Any = ()
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        yield name, value
    elif isinstance(value, torch.nn.Module):
        items = _list_weights(value).items()
    elif isinstance(value, Mapping) and "param_groups" not in value:
        items = value.items()
    elif isinstance(value, (list, tuple)):
        items = enumerate(value[:_LONGEST_LIST])
    for key, item in items if depth else ():
        yield from _list_tensors(item, f"{name}.{key}".lstrip("."), depth - 1)


def _identify(tensor: Any) -> object:
    """Return what a weight shares with its entry in a state_dict, and with no copy of it."""
    return tensor.data_ptr(), tensor.device, tensor.dtype, tuple(tensor.shape)


def _is_sharded(model: Any) -> bool:
    if any(type(module).__name__ == "FullyShardedDataParallel" for module in model.modules()):
        return True
    return any(hasattr(weight, "placements") or hasattr(weight, "ds_id") for weight in model.parameters())


def _list_weights(model: Any) -> dict[str, Any]:
    """Return a model's tensors by name. Unlike state_dict(), this runs none of the script's hooks."""
    return {**dict(model.named_parameters(remove_duplicate=False)), **_list_saved_buffers(model)}


def _list_saved_buffers(model: Any) -> dict[str, Any]:
    found = {}
    for path, module in model.named_modules(remove_duplicate=False):
        for name, buffer in module._buffers.items():
            if buffer is not None and name not in module._non_persistent_buffers_set:
                found[f"{path}.{name}".lstrip(".")] = buffer
    return found


def _match_by_identity(model: Any, places: dict[object, str]) -> dict[str, str]:
    if not any(_identify(weight) in places for weight in model.parameters()):
        return {}
    identities = {name: _identify(weight) for name, weight in _list_weights(model).items()}
    return {name: places[identity] for name, identity in identities.items() if identity in places}


def _strip_wrappers(name: str) -> str:
    return re.sub(r"(^|(?<=\.))(_orig_mod|module)\.", "", name)


def _match_by_name(model: Any, tensors: dict[str, Any]) -> dict[str, str]:
    """Find a copy of the model's state_dict, as a script saves that keeps its best weights or moves them to the CPU."""
    weights = _list_weights(model)
    saved = {_strip_wrappers(name): name for name in tensors}
    first = _strip_wrappers(next(iter(weights)))
    prefixes = [name[: -len(first)] for name in saved if name == first or name.endswith(f".{first}")]
    matches = []
    for prefix in prefixes:
        names = {name: saved.get(prefix + _strip_wrappers(name), "") for name in weights}
        if all(names[name] and tensors[names[name]].shape == weight.shape for name, weight in weights.items()):
            matches.append(names)
    if len(matches) > 1:
        matches = [names for names in matches if _has_same_values(weights, names, tensors)][:1]
    return matches[0] if matches else {}


def _has_same_values(weights: dict[str, Any], names: dict[str, str], tensors: dict[str, Any]) -> bool:
    copies = {name: tensors[names[name]] for name in weights}
    return all(weights[name].detach().to(copy).equal(copy) for name, copy in copies.items())


def _map_places(tensors: dict[str, Any]) -> dict[object, str]:
    """Return the first name of each tensor. Tied weights have several."""
    return {_identify(tensor): name for name, tensor in reversed(list(tensors.items()))}


def _find_saved_models(tensors: dict[str, Any], places: dict[object, str]) -> list[SavedModel]:
    alive = {seen: seen.get() for seen in WATCHER.models}
    alive = {seen: model for seen, model in alive.items() if model is not None and not _is_sharded(model)}
    found = {seen: _match_by_identity(model, places) for seen, model in alive.items()}
    taken = {name for names in found.values() for name in names.values()}
    others = {name: tensor for name, tensor in tensors.items() if places[_identify(tensor)] not in taken}
    saved = [SavedModel(seen, found[seen] or _match_by_name(model, others)) for seen, model in alive.items()]
    return [one for one in saved if one.names]


def _holds(outer: SavedModel, inner: SavedModel) -> bool:
    return set(inner.names.values()) <= set(outer.names.values())


def _choose(saved: list[SavedModel]) -> SavedModel:
    """Return the one model of a checkpoint that is to be served. Teachers, averages and losses are not."""
    able = [one for one in saved if calls.has_forward(one.seen.get()) and not is_loss(one.seen.get())]
    if not able:
        raise NotExportedError("the probe did not see the script call a model with the weights of this file")
    trained = [one for one in able if _is_trained(one.seen)] or able
    # Of models that hold the same weights, the outermost is taken, and else the latest.
    chosen = max(reversed(trained), key=lambda one: len(one.names))
    rivals = [one for one in trained if not _holds(chosen, one) or _is_other_program(one, chosen)]
    if rivals:
        names = ", ".join(one.seen.name.rpartition(".")[2] for one in (chosen, *rivals))
        raise NotExportedError(f"the file holds several trained models ({names}), and none that calls the others")
    return chosen


def _is_trained(seen: SeenModel) -> bool:
    return seen.is_trained or any(part.owner is seen and part.is_trained for part in WATCHER.models)


def _is_other_program(one: SavedModel, chosen: SavedModel) -> bool:
    """Return whether two separate models that compute differently both fit the same copied weights."""
    own_weights = {id(weight) for weight in chosen.seen.get().parameters()}  # type: ignore[union-attr]
    is_separate = not any(id(weight) in own_weights for weight in one.seen.get().parameters())  # type: ignore[union-attr]
    return is_separate and one.seen.program != chosen.seen.program


def _check_nothing_is_left_out(chosen: SavedModel, saved: list[SavedModel], places: dict[object, str]) -> None:
    """Refuse what may be only a part of the model, since the file has other weights that were trained with it."""
    groups = [group for optimizer in WATCHER.optimizers for group in optimizer.param_groups]
    weights = [weight for group in groups for weight in group["params"] if weight.requires_grad]
    trained = {places.get(_identify(weight)) for weight in weights if not hasattr(weight, "placements")}
    covered = set(chosen.names.values())
    for one in saved:
        model = one.seen.get()
        if one.seen is chosen.seen.owner:
            trained.update(map(one.names.get, list_trained_weights(model)))
        if is_loss(model):
            covered.update(one.names.values())
    left_out = sorted(filter(None, trained - covered))
    if left_out:
        kind = chosen.seen.name.rpartition(".")[2]
        raise NotExportedError(f'the script trains "{left_out[0]}" too, which is no part of the {kind} that it calls')


def list_trained_weights(model: Any) -> dict[str, Any]:
    """Return the parameters that training may change, without those of loss functions."""
    losses = [module for module in model.modules() if module is not model and is_loss(module)]
    of_losses = {id(weight) for module in losses for weight in module.parameters()}
    named = model.named_parameters()
    return {name: weight for name, weight in named if weight.requires_grad and id(weight) not in of_losses}


def _describe_inputs(seen: SeenModel) -> list[dict[str, Any]]:
    """Describe the tensors that the model was given, for the user who has to write its loader."""
    tensors = attributes.list_tensors(list(seen.call or ()))
    return [
        {"name": f"x{at or ''}", "dtype": str(tensor.dtype)[len("torch.") :], "shape": [-1, *tensor.shape[1:]]}
        for at, tensor in enumerate(tensors)
    ]


def record(state: object) -> str:
    """Write the layout of an object that is being saved, and return its name. Other ranks leave that to the first."""
    if not WATCHER.is_first_rank:
        return ""
    _models = [seen.get() for seen in WATCHER.models]  # The collector must not take one meanwhile.
    layout: dict[str, Any] = {"library": "pytorch"}
    likeliest = [seen for seen in WATCHER.models if seen.get() is not None and _is_trained(seen)]
    try:
        if WATCHER.problem and not WATCHER.models:
            raise NotExportedError(WATCHER.problem)
        if any(_is_sharded(seen.get()) for seen in likeliest):
            raise NotExportedError("it is sharded, so no one rank has all of its weights")
        tensors = dict(_list_tensors(state))
        places = _map_places(tensors)
        saved = _find_saved_models(tensors, places)
        likeliest = [one.seen.owner or one.seen for one in saved]
        chosen = _choose(saved)
        _check_nothing_is_left_out(chosen, saved, places)
        likeliest = [chosen.seen]
        chosen.seen.notice_changes()
        layout.update(program=chosen.seen.program, names=chosen.names)
        WATCHER.keep(chosen.seen)
    except NotExportedError as error:
        layout["problem"] = str(error)
    if likeliest:
        layout.update(model=likeliest[0].name, inputs=_describe_inputs(likeliest[0]))
    return records.write_layout(layout)
