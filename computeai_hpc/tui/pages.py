"""Find the screens. Each is a folder with a PAGE in its __init__.py, and a SCREEN in its screen.py."""

import pkgutil
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple


class Page(NamedTuple):
    title: str
    order: int
    key: str = ""  # the first ten have digits


@cache
def pages() -> dict[str, Page]:
    folders = (module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)]) if module.ispkg)
    found = {name: getattr(import_module(f"{__package__}.{name}"), "PAGE", None) for name in folders}
    ordered = sorted(((name, page) for name, page in found.items() if page), key=lambda item: item[1].order)
    return {name: page._replace(key=page.key or str(n % 10)) for n, (name, page) in enumerate(ordered, 1)}


def make_screen(name: str) -> Any:
    """Imported on first use, so that a new screen costs the first paint nothing."""
    return import_module(f"{__package__}.{name}.screen").SCREEN()
