"""Encode values for the wire, and decode them as the type that the reader expects.

Only built-in values travel, so neither end can make the other import or run anything. Pickle is their container,
because JSON and MessagePack cannot hold a file name that is not UTF-8.
"""

import io
import pickle
from typing import Any, NoReturn, TypeVar, overload

import msgspec

from computeai_hpc.errors import ComputeAIError, InputError, UnreachableError

T = TypeVar("T")
_PICKLE_PROTOCOL = 5  # The two ends may run different versions of Python.
_ERROR_BY_STATUS = {kind.exit_status: kind for kind in (ComputeAIError, InputError, UnreachableError)}


class RemoteFailure(msgspec.Struct, frozen=True, tag=True):
    """An error on its way to the other end."""

    status: int
    title: str
    detail: str = ""
    fix: str = ""

    def to_error(self) -> ComputeAIError:
        return _ERROR_BY_STATUS[self.status](self.title, self.detail, self.fix)


def describe_failure(error: BaseException, where: str) -> RemoteFailure:
    """Describe an error for a user who is on another machine than `where`."""
    if isinstance(error, ComputeAIError):
        return RemoteFailure(error.exit_status, error.title, error.detail, error.fix)
    if isinstance(error, OSError):
        title = str(error.strerror or error)
        if error.filename:
            title += f": {error.filename}"
        return RemoteFailure(1, title, f"That is on {where}.", "check the space and permissions there")
    import traceback

    return RemoteFailure(1, f"computeai has failed on {where}", "".join(traceback.format_exception(error)))


class _BuiltinsUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"{module}.{name} is not plain data")


def pack(value: object) -> bytes:
    """Encode a value without its types."""
    return pickle.dumps(msgspec.to_builtins(value, builtin_types=(bytes,)), _PICKLE_PROTOCOL)


@overload
def unpack(data: bytes, kind: type[T]) -> T: ...
@overload
def unpack(data: bytes, kind: object) -> Any: ...
def unpack(data: bytes, kind: object) -> Any:
    """Decode what `pack` has encoded as a value of this kind, which may be a union."""
    return convert(_BuiltinsUnpickler(io.BytesIO(data)).load(), kind)


def convert(builtins: object, kind: object) -> Any:
    """Build a value of this kind from built-in values, or raise msgspec.ValidationError."""
    return msgspec.convert(builtins, kind, builtin_types=(bytes,))
