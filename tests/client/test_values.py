"""A message from the other end builds plain data, and changes nothing here."""

import pickle
import sys

import pytest

from computeai_hpc.client.remote.rpc import values
from computeai_hpc.storage.workspace.records import Cause, Heartbeat

SETS_AN_ATTRIBUTE = b"N}Vplanted\nI1\ns\x86b."


@pytest.mark.parametrize("target", [Heartbeat, Cause.LOST, values.rebuild])
def test_no_attribute_is_set(target):
    with pytest.raises(pickle.UnpicklingError):
        values.unpack(pickle.dumps(target, 2)[:-1] + SETS_AN_ATTRIBUTE)
    assert not hasattr(target, "planted")
    assert values.unpack(values.pack([Heartbeat(seconds=1), Cause.LOST])) == [Heartbeat(seconds=1), Cause.LOST]


def test_no_program_is_imported():
    module = "computeai_hpc.serving.gateway.triton.backend.computeai_frames"
    with pytest.raises(pickle.UnpicklingError):
        values.unpack(f"c{module}\nsend\n.".encode())
    assert module not in sys.modules
