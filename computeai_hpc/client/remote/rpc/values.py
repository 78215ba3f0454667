"""Values on the wire. Both ends run the same version; neither may make the other build anything but plain data."""

import enum
import io
import pickle
from importlib import import_module
from typing import Any, NamedTuple

import msgspec

from computeai_hpc.errors import ComputeAIError, InputError, UnreachableError

# These are programs, or run in other Pythons, so importing them would do something.
_NOT_FOR_IMPORT = ("__", ".runtime.inject", ".gateway.triton.backend", ".recipes.scripts")
_KINDS = {kind.exit_status: kind for kind in (ComputeAIError, InputError, UnreachableError)}


class Failure(NamedTuple):
    status: int
    title: str
    detail: str = ""
    fix: str = ""

    @property
    def error(self) -> ComputeAIError:
        return _KINDS[self.status](self.title, self.detail, self.fix)


def failure_of(error: BaseException, where: str) -> Failure:
    if isinstance(error, ComputeAIError):
        return Failure(error.exit_status, error.title, error.detail, error.fix)
    if isinstance(error, OSError):
        return Failure(
            1,
            f"{error.strerror or error}{f': {error.filename}' * bool(error.filename)}",
            f"That is on {where}.",
            "check the space and permissions there",
        )
    import traceback

    return Failure(1, f"computeai has failed on {where}", "".join(traceback.format_exception(error)))


def rebuild(kind: type, fields: dict[str, Any]) -> object:
    return kind(**fields)


class _Writer(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        """Their own ways differ between versions of Python and of msgspec."""
        if isinstance(value, enum.Enum):
            return type(value), (value.value,)
        if isinstance(value, msgspec.Struct):
            return rebuild, (type(value), msgspec.structs.asdict(value))
        return NotImplemented


def _refuse_state(*_: object) -> None:
    raise pickle.UnpicklingError("a message may not set attributes")


class _SafeUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        found = self._plain(module, name)
        # Without this hook, pickle's BUILD would write into whatever it is given, be it a class or an enum's member.
        found.__setstate__ = _refuse_state
        return found

    @staticmethod
    def _plain(module: str, name: str) -> Any:
        if (module, name) == (__name__, "rebuild"):
            return rebuild
        if module.startswith("computeai_hpc.") and not any(part in module for part in _NOT_FOR_IMPORT):
            found = getattr(import_module(module), name, None)
            if isinstance(found, type) and issubclass(found, msgspec.Struct | enum.Enum | tuple):
                return found
        raise pickle.UnpicklingError(f"{module}.{name} is not plain data")


def pack(value: object) -> bytes:
    _Writer(packed := io.BytesIO(), 5).dump(value)
    return packed.getvalue()


def unpack(data: bytes) -> Any:
    return _SafeUnpickler(io.BytesIO(data)).load()
