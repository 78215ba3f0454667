"""On files that PyTorch wrote."""

import os
import pickle
import zipfile

import pytest
import torch

from computeai_hpc.runtime.checkpoints.integrity import IntegrityResult, check
from tests.runtime.checkpoints.cuts import assert_whole_passes_and_any_cut_fails

STATE = {"epoch": 3, "a": torch.ones(300_000), "b": torch.zeros(7, dtype=torch.int64), "c": torch.ones(5).half()}


def recursive_tuple():
    outer = ([],)
    outer[0].append(outer)
    return outer


WRITERS = {
    "zip.pt": lambda path: torch.save(STATE, path),
    "legacy.pt": lambda path: torch.save(STATE, path, _use_new_zipfile_serialization=False),
    "module.pth": lambda path: torch.save(torch.nn.Linear(3, 3), path),
    "torch.h5": lambda path: torch.save(STATE, path),
    "torch.safetensors": lambda path: torch.save(STATE, path),
    "torch.keras": lambda path: torch.save(STATE, path),
    "framed.pt": lambda path: torch.save([torch.ones(1) for _ in range(9000)], path, pickle_protocol=4),
    "old_protocol.pt": lambda path: torch.save([STATE, recursive_tuple()], path, pickle_protocol=1),
    "script.pt": lambda path: torch.jit.script(torch.nn.Linear(3, 3)).save(str(path)),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("name", WRITERS)
def test_whole_passes_and_any_cut_fails(tmp_path, name):
    path = tmp_path / name
    WRITERS[name](path)
    assert_whole_passes_and_any_cut_fails(path)


def test_a_zip_that_was_closed_in_mid_save(tmp_path):
    torch.save(STATE, tmp_path / "whole.pt")
    with zipfile.ZipFile(tmp_path / "whole.pt") as whole, zipfile.ZipFile(tmp_path / "cut.pt", "w") as cut:
        for name in whole.namelist():
            if not name.endswith("data/2"):
                cut.writestr(name, whole.read(name))
    assert check(str(tmp_path / "cut.pt")).problem == "lacks some of its tensors"


def test_nothing_is_unpickled(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    torch.save(Trap(), tmp_path / "a.pt")
    (tmp_path / "b.pkl").write_bytes(pickle.dumps(Trap()))
    assert check(str(tmp_path / "a.pt")) == check(str(tmp_path / "b.pkl")) == IntegrityResult()
    assert not (tmp_path / "sprung").exists()


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_torchs_distributed_format(task):
    import torch.distributed.checkpoint as dcp

    for name in ("first", "second"):
        dcp.save({"a": torch.ones(3)}, checkpoint_id=task.cwd / name, no_dist=True)
    (task.cwd / "second/.metadata").unlink()
    assert task.resumes_from() == ("first", None, None)
