"""A message from the other end builds plain data of the expected type, and changes nothing here."""

import math
import pickle
import sys

import msgspec
import pytest

from computeai_hpc.client.remote.rpc import values
from computeai_hpc.client.remote.sync.transfer import TransferItem
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.storage.workspace.records import Cause, Heartbeat


@pytest.mark.parametrize(
    ("value", "kind"),
    [
        ((Heartbeat(seconds=1), Cause.LOST), tuple[Heartbeat, Cause]),
        ([TransferItem("caf\udce9")], list[TransferItem]),
        ({"\udcff": b"\0\xff"}, dict[str, bytes]),
        ({1: math.inf}, dict[int, float]),
        (JobSpec(command=["echo", "\udcff"], name="\udcff"), JobSpec),
    ],
)
def test_a_value_arrives_as_it_was_sent(value, kind):
    assert values.unpack(values.pack(value), kind) == value


def test_a_value_of_another_type_is_refused():
    with pytest.raises(msgspec.ValidationError):
        values.unpack(values.pack(["a"]), list[int])


@pytest.mark.parametrize("target", [Heartbeat, Cause.LOST, len])
def test_only_builtin_values_are_unpickled(target):
    with pytest.raises(pickle.UnpicklingError):
        values.unpack(pickle.dumps(target), object)


def test_no_module_is_imported():
    with pytest.raises(pickle.UnpicklingError):
        values.unpack(b"cthis\ns\n.", object)
    assert "this" not in sys.modules
