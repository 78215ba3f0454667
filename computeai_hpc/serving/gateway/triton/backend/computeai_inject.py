"""Load a module that the workers share with the probe. Runs in the user's Python."""

import functools
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

# This folder stays off sys.path, where its other modules would hide those of a user's loader.
_FOLDER = Path(__file__).resolve().parents[4] / "runtime" / "inject"


@functools.lru_cache(maxsize=None)
def load(name: str) -> Any:
    spec: Any = spec_from_file_location(name, _FOLDER / f"{name}.py")
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
