"""Read what a pickle would build, from its opcodes. Nothing that the pickle names is imported or called."""

import os
import pickletools
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple, cast

_SKIPPED_FROM = 2**20  # A string of this many bytes holds an array, and is not read.
_PUTS = {"PUT", "BINPUT", "LONG_BINPUT", "MEMOIZE"}
_GETS = {"GET", "BINGET", "LONG_BINGET"}
_SEQUENCES = {"EMPTY_LIST", "EMPTY_TUPLE", "EMPTY_SET", "LIST", "TUPLE", "TUPLE1", "TUPLE2", "TUPLE3"}
_CALLS = {"REDUCE", "NEWOBJ", "NEWOBJ_EX"}
_UPDATES = {"SETITEM", "SETITEMS", "APPEND", "APPENDS", "ADDITEMS", "BUILD"}


@dataclass
class PickledCall:
    """Stands for the object that a pickle would have built by calling a function or a class."""

    function: Any  # This is usually a text such as "torch._utils _rebuild_tensor_v2".
    arguments: Any
    items: dict[Any, Any] = field(default_factory=dict)


class PickleOutline(NamedTuple):
    root: Any  # It is made of dictionaries, lists, plain values and PickledCall. A tuple becomes a list.
    persistent_ids: list[Any]  # These refer to data outside the pickle, as PyTorch's storages are.


def read_outline(file: IO[bytes]) -> PickleOutline:
    """Read one pickle, and leave the file just after it. Raises ValueError if the pickle is cut short."""
    machine = _PickleMachine()
    for opcode, argument, _ in pickletools.genops(file):
        machine.run(opcode, argument)
    return PickleOutline(machine.root, machine.persistent_ids)


def has_an_end(file: IO[bytes]) -> bool:
    """Return whether a pickle reaches its last opcode. This builds nothing, so a pickle of any size is cheap."""
    for _, argument, _ in pickletools.genops(file):
        # joblib puts raw arrays between the opcodes, so only the file's last byte can be checked.
        if isinstance(argument, str) and argument.startswith("joblib.numpy_pickle"):
            file.seek(-1, os.SEEK_END)
            return file.read() == b"."
    return True


def skip_arrays(file: IO[bytes], size: int) -> IO[bytes]:
    """Return a view of a pickle file that seeks over large strings, and gives zeros in their place."""
    return cast("IO[bytes]", _ArraySkipper(file, size))


class _ArraySkipper:
    def __init__(self, file: IO[bytes], size: int) -> None:
        self._file = file
        self._size = size
        self.readline = file.readline
        self.seek = file.seek

    def read(self, count: int = -1) -> bytes:
        if count < _SKIPPED_FROM:
            return self._file.read(count)
        if self._file.seek(count, os.SEEK_CUR) > self._size:
            return b""
        return bytes(count)  # Zeros cost no memory until they are touched.


class _PickleMachine:
    """Follows the stack and the memo of the unpickler, with a stand-in for each object."""

    def __init__(self) -> None:
        self.root: Any = None
        self.persistent_ids: list[Any] = []
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[Any, Any] = {}

    def run(self, opcode: pickletools.OpcodeInfo, argument: Any) -> None:
        name = opcode.name
        if name in _PUTS:
            key = len(self._memo) if argument is None else argument
            self._memo[key] = self._stack[-1]
        elif name in _GETS:
            self._stack.append(self._memo[argument])
        elif name == "MARK":
            self._marks.append(len(self._stack))
        elif name == "POP" and self._marks[-1:] == [len(self._stack)]:
            self._marks.pop()
        elif name == "STOP":
            self.root = self._stack.pop()
        else:
            result = self._make(name, argument, self._pop_operands(opcode))
            if opcode.stack_after:
                self._stack.append(result)

    def _pop_operands(self, opcode: pickletools.OpcodeInfo) -> list[Any]:
        expected = opcode.stack_before
        if not expected:
            return []
        if pickletools.markobject in expected:
            start = self._marks.pop() - expected.index(pickletools.markobject)
        else:
            start = len(self._stack) - len(expected)
        operands = self._stack[start:]
        del self._stack[start:]
        return operands

    def _make(self, name: str, argument: Any, operands: list[Any]) -> Any:
        if name in _SEQUENCES:
            return operands
        if name in _CALLS:
            return PickledCall(operands[0], operands[1])
        if name in _UPDATES:
            _update(name, operands[0], operands[1:])
            return operands[0]
        if name == "BINPERSID":
            self.persistent_ids.append(operands[0])
            return operands[0]
        if name == "EMPTY_DICT":
            return {}
        if name == "STACK_GLOBAL":
            return " ".join(operands)
        return argument


def _update(opcode_name: str, target: Any, values: list[Any]) -> None:
    if opcode_name.startswith("SETITEM"):
        _set_items(target, values)
    elif opcode_name.startswith("APPEND") and isinstance(target, list):
        target += values
    elif opcode_name == "BUILD" and isinstance(target, PickledCall) and isinstance(values[0], dict):
        target.items |= values[0]


def _set_items(target: Any, keys_and_values: list[Any]) -> None:
    items = target.items if isinstance(target, PickledCall) else target
    if not isinstance(items, dict):  # The outline has no stand-in for this object.
        return
    for key, value in zip(keys_and_values[::2], keys_and_values[1::2], strict=True):
        if isinstance(key, str | int):
            items[key] = value
