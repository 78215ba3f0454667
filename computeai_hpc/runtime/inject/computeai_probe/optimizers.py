"""Notice from its optimizers that a script trains several models in turn, such as folds."""

from __future__ import annotations

from weakref import WeakSet

from . import events, program

_COUNTER_WORDS = ("epoch", "step", "iter")


class OptimizerTracker:
    """Tells from the optimizers behind two saves whether they are of one run."""

    def __init__(self) -> None:
        self.since_save: WeakSet[object] = WeakSet()
        self._before_save: WeakSet[object] = WeakSet()
        self._counters: dict[str, int] | None = None

    def has_stepped(self, optimizer: object) -> bool:
        return optimizer in self.since_save or optimizer in self._before_save

    def note_save(self, state: object) -> None:
        """Report another model if this save is of other optimizers than the last, and its counters have not gone on."""
        if not self.since_save:
            return
        counters = _counters(state)
        if self._counters is not None and self.since_save.isdisjoint(self._before_save):
            # One run may get a new optimizer too, as when it unfreezes layers. Its epoch goes on then.
            counts_on = any(counters.get(name, 0) > before for name, before in self._counters.items())
            if not counts_on:
                events.write("another", program=program.name(), is_stopped=False)
        self._counters = counters
        self._before_save.update(self.since_save)
        self.since_save.clear()


def _counters(state: object) -> dict[str, int]:
    items = state.items() if isinstance(state, dict) else ()
    numbers = {str(name): value for name, value in items if isinstance(value, int)}
    return {name: value for name, value in numbers.items() if any(word in name for word in _COUNTER_WORDS)}


OPTIMIZERS = OptimizerTracker()
