"""Stay out of the way of torch.compile, which would otherwise compile the probe's own code with the script's."""

from __future__ import annotations

import sys
from typing import Any, Callable, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])
_EVALUATION = "torch._dynamo.eval_frame"
_waiting: set[Any] = set()  # The compiler has yet to be told of this code.


def never_compiled(function: Function) -> Function:
    """Have the compiler run this function as it is, wherever it does not inline it."""
    _waiting.add(function.__code__)
    tell_compiler()
    return function


def tell_compiler() -> None:
    skip_code = getattr(sys.modules.get(_EVALUATION), "skip_code", None)
    while skip_code and _waiting:
        skip_code(_waiting.pop())


@never_compiled
def is_active() -> bool:
    """Return whether the caller is being compiled, or runs within a compiled function."""
    torch = sys.modules["torch"]
    if torch.compiler.is_compiling():
        return True
    set_callback = torch._C._dynamo.eval_frame.set_eval_frame
    callback = set_callback(None)
    set_callback(callback)
    return callback is not None
