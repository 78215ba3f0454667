"""A model whose inputs are decoded on the CPU before it runs. Runs in the user's Python."""

from typing import Any, Callable, NamedTuple


class BadInputError(ValueError):
    """An input that the model cannot take, through the fault of whoever sent it."""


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
