"""Take and restore the state of the random number generators that a script has imported."""

from __future__ import annotations

import random
import sys
from typing import Any, Sequence


def capture_cpu(generators: Sequence[Any] = ()) -> dict[str, Any]:
    """Take the generators that data loading uses. It costs some tens of microseconds."""
    state = {"python": random.getstate(), "own": [generator.get_state() for generator in generators]}
    if "numpy.random" in sys.modules:
        state["numpy"] = sys.modules["numpy.random"].get_state()
    if "torch" in sys.modules:
        state["torch"] = sys.modules["torch"].get_rng_state()
    return state


def capture_all(generators: Sequence[Any] = ()) -> dict[str, Any]:
    """Take the generators of the CPU, and CUDA's if it is in use."""
    state = capture_cpu(generators)
    if _uses_cuda():
        state["cuda"] = sys.modules["torch"].cuda.get_rng_state()
    return state


def _uses_cuda() -> bool:
    return "torch" in sys.modules and bool(sys.modules["torch"].cuda.is_initialized())


def restore(state: dict[str, Any], generators: Sequence[Any] = ()) -> None:
    """Put back a state that `capture_cpu` or `capture_all` took."""
    random.setstate(state["python"])
    for generator, own in zip(generators, state["own"]):
        generator.set_state(own)
    if "numpy" in state:
        sys.modules["numpy"].random.set_state(state["numpy"])
    if "torch" in state and "torch" in sys.modules:
        sys.modules["torch"].set_rng_state(state["torch"])
    if "cuda" in state and _uses_cuda():
        sys.modules["torch"].cuda.set_rng_state(state["cuda"])
