"""Keep PyTorch's recurrent layers whole in a trace. It would work out their shapes step by step, and fix the length."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Any, Iterator

import torch

NAMESPACE = "computeai"  # Each operator here stands for aten's NAME.input, and has its arguments.
_NAMES = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_LIBRARY = torch.library.Library(NAMESPACE, "DEF")


def _make_empty_results(given: Any, hidden: Any, *options: Any) -> tuple[Any, ...]:
    states = hidden if isinstance(hidden, (list, tuple)) else [hidden]
    is_bidirectional, is_batch_first = options[-2:]
    width = states[0].shape[-1] * (2 if is_bidirectional else 1)
    if is_batch_first:  # The real result lies in memory with time first.
        output = given.new_empty(given.shape[1], given.shape[0], width).transpose(0, 1)
    else:
        output = given.new_empty(*given.shape[:2], width)
    return (output, *(state.new_empty(state.shape) for state in states))


def _define(name: str) -> None:
    real = getattr(torch.ops.aten, name).input
    _LIBRARY.define(name + str(real._schema)[len(f"aten::{name}.input") :])
    _LIBRARY.impl(name, real, "CPU")
    _LIBRARY.impl(name, _make_empty_results, "Meta")


def _stand_in(name: str) -> Any:
    def call(given: Any, hidden: Any, weights: Any, *options: Any) -> Any:
        # A packed sequence has one more argument, and depends on its values in any case.
        owner = getattr(torch.ops, NAMESPACE) if len(options) == 6 else torch
        return getattr(owner, name)(given, hidden, weights, *options)

    return call


@contextmanager
def kept_whole() -> Iterator[None]:
    for name in _NAMES:
        if not hasattr(getattr(torch.ops, NAMESPACE), name):
            _define(name)
        setattr(torch._VF, name, _stand_in(name))
    try:
        yield
    finally:
        for name in _NAMES:
            delattr(torch._VF, name)
