"""Where the templates and site profiles that ship with the package are."""

from pathlib import Path

PACKAGE = Path(__file__).parent.parent


def bundled(folder: str) -> Path:
    """Return a folder that ships with the package. A checkout has it beside the package, and a wheel inside."""
    is_checkout = (PACKAGE.parent / "pyproject.toml").exists()
    if is_checkout:
        return PACKAGE.parent / folder
    return PACKAGE / "data" / folder
