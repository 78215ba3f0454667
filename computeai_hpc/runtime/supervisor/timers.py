"""Actions that are due later, by the supervisor's clock."""

from collections.abc import Callable

from computeai_hpc.runtime.supervisor import clock

_NEVER = float("inf")


class Timers:
    """Each action has at most one timer. Nothing runs until the owner calls `run_due`."""

    def __init__(self) -> None:
        self._due_at: dict[Callable[[], None], float] = {}

    def after(self, seconds: float, action: Callable[[], None]) -> None:
        """Run the action after so many seconds, unless it is due sooner already."""
        self._due_at[action] = min(clock.now() + seconds, self._due_at.get(action, _NEVER))

    def cancel(self, action: Callable[[], None]) -> None:
        self._due_at.pop(action, None)

    def seconds_until_next(self) -> float:
        return max(0, min(self._due_at.values(), default=_NEVER) - clock.now())

    def run_due(self) -> None:
        for action, due_at in list(self._due_at.items()):
            # An earlier action may have cancelled this one.
            if due_at <= clock.now() and action in self._due_at:
                del self._due_at[action]
                action()
