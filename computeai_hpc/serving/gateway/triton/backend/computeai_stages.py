"""A model whose inputs are decoded on the CPU before it runs. Runs in the user's Python."""

import sys
from typing import Any, Callable, NamedTuple


class BadInputError(ValueError):
    """An input that the model cannot take, through the fault of whoever sent it."""


def describe_exception(error: Exception) -> str:
    """Return an error's kind and message. For a missing module, also say which Python lacks it."""
    text = f"{type(error).__name__}: {error}"
    if isinstance(error, ImportError):
        return f"{text} in {sys.executable}. Give --python, --conda or --module"
    return text


class Stages(NamedTuple):
    """A model in two steps, so that one batch can be prepared while another is on the GPU.

    `prepare` takes a batch of inputs by name, and raises BadInputError if any of them is bad. It touches no GPU, may
    run in another thread or a forked process, and returns something that can be pickled. `finish` takes that.
    """

    prepare: Callable[["dict[str, Any]"], Any]
    finish: Callable[[Any], Any]

    def __call__(self, given: "dict[str, Any]") -> Any:
        return self.finish(self.prepare(given))


def as_stages(run: Callable[["dict[str, Any]"], Any]) -> Stages:
    """Return any model as stages. A model that takes tensors has nothing to prepare."""
    if isinstance(run, Stages):
        return run
    return Stages(lambda given: given, run)
