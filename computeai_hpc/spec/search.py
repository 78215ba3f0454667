"""The sections of a plan that describe a search: how its trials are drawn, and when they are stopped."""

import msgspec

RANDOM = "random"
SAMPLERS = (RANDOM, "tpe", "gp")  # All but the first are Optuna's.
_FIRST_RUNG = 2  # A script's first measurement is often from before its training.


class Draws(msgspec.Struct, frozen=True, kw_only=True):
    """How the values of --trials are drawn. The random values are stored as the rows of the sweep."""

    parameters: list[str]  # Each is one --sweep, as it was typed.
    seed: int
    sampler: str = RANDOM
    python: str | None = None  # This Python has Optuna.

    @property
    def learns(self) -> bool:
        """Return whether a trial gets its values only when it starts, from the results of the others."""
        return self.sampler != RANDOM


class StopRules(msgspec.Struct, frozen=True, kw_only=True):
    """What stops a sweep's tasks before they are done."""

    stop_early: bool = False
    stop_after: int | None = None  # The first rung is at so many measurements. None leaves that to the supervisors.
    budget: int | None = None  # This is in GPU seconds, for all of the sweep's submissions together.
    unclaimed: float = 0  # So much of it was used by earlier submissions that had no budget.

    @property
    def first_rung(self) -> int:
        return self.stop_after or _FIRST_RUNG
