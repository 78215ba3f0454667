"""What the default install can do, and what it says about the rest. A module that is None cannot be imported."""

import subprocess
import sys

import pytest

from computeai_hpc.client import Client
from computeai_hpc.errors import InputError
from computeai_hpc.recipes import rows


def test_the_client_imports_without_any_extra(user):
    script = """
import importlib, os, pkgutil, sys
sys.modules.update(dict.fromkeys(["grpc", "h5py", "pyarrow", "uvloop"]))
from computeai_hpc.client import Client, connect
from computeai_hpc.client.remote.rpc.methods import TOPICS
for module in pkgutil.iter_modules(connect.__path__, "computeai_hpc.client.connect."):
    print(importlib.import_module(module.name).__name__)
for topic in TOPICS:
    getattr(Client(os.environ), topic)
"""
    assert "connect.local" in subprocess.check_output([sys.executable, "-c", script], env=user.environ, text=True)


def test_parquet_rows_name_their_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(InputError, match=r"computeai-hpc\[parquet\]"):
        next(rows.read_rows(tmp_path / "a.parquet", "a.parquet", None))


@pytest.mark.parametrize(("hub", "module"), [("hf", "huggingface_hub"), ("modelscope", "modelscope_hub")])
def test_a_hub_names_its_extra(user, monkeypatch, hub, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=rf"computeai-hpc\[{hub}\]"):
        Client(user.environ).datasets.add(f"{hub}://some/data")
