"""Turn whatever a model returns into the arrays that it is declared to give. Runs in the user's Python."""

from typing import Any, Mapping

import numpy
from computeai_names import pair_up


def _convert_type(value: Any, tensor: Any) -> Any:
    """Return an output as a numpy array of the type that it is declared to have."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        if "bfloat" in str(value.dtype):
            value = value.float()
    dtype = tensor["dtype"]
    if dtype in ("string", "bytes"):
        array = numpy.array(value, object)
        array.flat[:] = [item if isinstance(item, bytes) else str(item).encode() for item in array.flat]
        return array
    array = numpy.asarray(value)
    if array.dtype.kind == "f" and not dtype.startswith("float"):
        raise TypeError(f'output "{tensor["name"]}" is said to be {dtype}, but the model gives {array.dtype}')
    return array.astype(dtype, copy=False)


def _convert_output(value: Any, tensor: Any, may_batch: bool) -> Any:
    """Return an output as Triton takes it, or raise an error if it is not as declared."""
    array = _convert_type(value, tensor)
    shape = tensor["shape"]
    if array.ndim != len(shape) or any(own not in (-1, size) for own, size in zip(shape, array.shape)):
        raise ValueError(
            f'output "{tensor["name"]}" is said to have shape {shape}, but the model gives {list(array.shape)}'
        )
    if array.ndim == 0 or (array.ndim == 1 and may_batch):  # Triton has no scalars.
        return array[..., None]
    return array


def _pick_by_name(result: "Mapping[str, Any]", names: "list[str]") -> "list[Any]":
    if len(result) > len(names) and not all(name in result for name in names):
        raise ValueError(f"the outputs must be named among those that the model gives: {', '.join(result)}")
    return [result[own] for own in pair_up(names, list(result)).values()]


def _list_values(result: Any, names: "list[str]") -> "list[Any]":
    """Return the outputs in their declared order, from whatever the model has returned."""
    if hasattr(result, "_asdict") and set(names) & set(result._fields):
        result = result._asdict()
    if isinstance(result, Mapping):
        return _pick_by_name(result, names)
    is_list_of_arrays = isinstance(result, list) and result and hasattr(result[0], "shape")
    if isinstance(result, tuple) or is_list_of_arrays:
        return list(result)
    return [result]


def convert_outputs(result: Any, settings: Any) -> "list[Any]":
    """Return the outputs in their declared order, or raise an error if they are not as declared."""
    tensors = settings["outputs"]
    values = _list_values(result, [tensor["name"] for tensor in tensors])
    if len(values) < len(tensors):
        raise ValueError(f"the model is said to have {len(tensors)} outputs, but gives {len(values)}")
    return [_convert_output(value, tensor, settings["may_batch"]) for value, tensor in zip(values, tensors)]
