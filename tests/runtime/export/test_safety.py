"""An export and its checkpoint may be a colleague's, so neither may run code in a worker."""

import argparse
import importlib
import json
import pickle

import numpy
import pytest
import torch

from computeai_hpc.serving.gateway.triton.repository import BACKEND


@pytest.fixture
def backend(monkeypatch):
    """Import a module of the workers."""
    monkeypatch.syspath_prepend(BACKEND)
    return importlib.import_module


class MakesFile:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


def test_a_checkpoint_is_read_without_running_what_it_names(backend, tmp_path):
    weights = torch.arange(12.0).reshape(3, 4)
    state = {"net": {"turned": weights.t()[1:], "brief": weights.bfloat16(), "count": torch.tensor(7)}}
    others = {"args": argparse.Namespace(tags={"a"}), "hook": MakesFile(tmp_path / "made")}
    torch.save(others | state, tmp_path / "a.pt", pickle_protocol=pickle.HIGHEST_PROTOCOL)
    read = backend("computeai_checkpoints").read_tensors
    found = read(tmp_path / "a.pt", [f"net.{name}" for name in state["net"]])
    assert all(found[f"net.{name}"].equal(tensor) for name, tensor in state["net"].items())
    assert not (tmp_path / "made").exists()
    with pytest.raises(ValueError, match=r'lacks the tensor "net\.bias"'):
        read(tmp_path / "a.pt", ["net.bias"])


def test_safetensors_are_read_without_their_library(backend, tmp_path):
    weights = {"a": torch.arange(6.0).reshape(2, 3).half(), "b": torch.tensor([True, False])}
    importlib.import_module("safetensors.torch").save_file(weights, tmp_path / "a.safetensors")
    found = backend("computeai_checkpoints").read_tensors(tmp_path / "a.safetensors", ["a", "b"])
    assert all(found[name].equal(tensor) for name, tensor in weights.items())


@pytest.mark.parametrize(
    "step",
    [
        {"call": "print", "args": [], "kwargs": {}},
        {"call": "aten.from_file.default", "args": ["a.bin"], "kwargs": {}},
        {"call": "aten.__class__.__init__", "args": [], "kwargs": {}},
        {"call": "aten.relu.default", "args": [{"torch": "load"}], "kwargs": {}},
        {"call": "aten.relu.default", "args": [], "kwargs": {"a=print(), b": 1}},
    ],
)
def test_a_graph_may_name_only_tensor_operators(backend, step):
    graph = backend("computeai_inject").load("computeai_graph")
    with pytest.raises(ValueError, match="the export"):
        graph.build({"steps": [step], "results": []}, {}, "cpu")


@pytest.mark.parametrize(
    ("tokens", "refusal"),
    [([[0, 5]], "has the token 5, and tokens are from 0 to 4"), ([[-1]], "token -1"), ([[0] * 4], "from 1 to 3")],
)
def test_tokens_that_the_model_cannot_take_are_the_callers_fault(backend, tmp_path, tokens, refusal):
    steps = [
        {"weight": {"name": "table", "dtype": "float32", "shape": [5, 1]}},
        {"input": "tokens"},
        {"call": "aten.embedding.default", "args": [{"step": 0}, {"step": 1}], "kwargs": {}},
    ]
    graph = {"steps": steps, "results": [{"step": 2}], "limits": [["tokens", 1, 1, 3]]}
    tensors = {"inputs": [{"name": "tokens"}], "outputs": [{"name": "output", "shape": [-1, -1, 1]}]}
    torch.save({"saved": torch.arange(5.0)[:, None]}, tmp_path / "a.pt")
    (tmp_path / "a.pt.export.json").write_text(json.dumps(tensors | {"graph": graph, "names": {"table": "saved"}}))
    settings = {"path": str(tmp_path / "a.pt"), "gpus": 0, "threads": torch.get_num_threads()}
    run = backend("computeai_exports").load_pytorch(tensors | settings)
    assert run({"tokens": numpy.array([[4, 0, 2]])})[0].tolist() == [[[4], [0], [2]]]
    with pytest.raises(backend("computeai_stages").BadInputError, match=refusal):
        run({"tokens": numpy.array(tokens)})
