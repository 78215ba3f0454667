"""Where the templates and site profiles that ship with the package are."""

from pathlib import Path

PACKAGE = Path(__file__).parent.parent


def bundled(folder: str) -> Path:
    """In a checkout these folders stand beside the package; a wheel carries them inside it."""
    beside = PACKAGE.parent
    return (beside if (beside / "pyproject.toml").exists() else PACKAGE / "data") / folder
