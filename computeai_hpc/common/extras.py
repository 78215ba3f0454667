"""Name the extra to install when a feature needs a library that the default install leaves out."""

from importlib.util import find_spec

from computeai_hpc.errors import InputError


class MissingExtraError(InputError):
    """A feature needs an extra that is not installed."""


def require(module: str, extra: str, feature: str) -> None:
    """Raise an error that names the extra, unless the module is installed."""
    if find_spec(module) is None:
        raise MissingExtraError(
            f"{feature} needs the {extra!r} extra",
            f"The Python package {module} is not installed where computeai runs.",
            f"pip install 'computeai-hpc[{extra}]'",
        )
