import json
import os
import shutil
import textwrap
from pathlib import Path

import gguf
import h5py
import numpy
import onnx
import pytest
import safetensors.torch
import torch

from computeai_hpc.common import extras
from computeai_hpc.errors import InputError
from computeai_hpc.registry import readiness
from computeai_hpc.registry.models import CallingOptions
from computeai_hpc.spec.tensors import parse_tensors
from computeai_hpc.storage.versions.records import ModelUsage
from tests.models import linear_onnx
from tests.registry.conftest import tree, zip_of

TENSORS = ("--input-tensor", "x:float32:-1,4", "--output-tensor", "y:float32:-1,3")


def models(user, *argv, **options):
    return json.loads(user("models", *argv, "--json", **options).stdout)


def signature(interface):
    return [*map(str, interface.inputs), *map(str, interface.outputs)]


@pytest.mark.parametrize("text", ["x:float32:-1,3", "x:FP32:[-1, 3]", "x:torch.float:(None,3)", " x : TYPE_FP32 : ?x3"])
def test_tensors_as_people_type_them(text):
    assert list(map(str, parse_tensors([text], "--input-tensor"))) == ["x:float32:-1,3"]


@pytest.mark.parametrize("texts", [["x"], ["x:real:3"], ["x:int8:0"], ["x:int8:"], ['"x:int8:1'], ["x:int8:1"] * 2])
def test_what_is_no_tensor(texts):
    with pytest.raises(InputError, match="--input-tensor"):
        parse_tensors(texts, "--input-tensor")


def test_onnx_with_its_external_weights(user, client):
    onnx.save(linear_onnx(), user.project / "net.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    item = client.models.add(str(user.project / "net.onnx"))
    interface = client.models.interface("net")
    assert interface.ready and signature(interface) == ["x:float32:-1,4", "y:float32:-1,3"]
    assert onnx.load(item.path).graph.initializer[0].raw_data
    with pytest.raises(InputError, match="It has: x"):
        client.models.set_calling("net", CallingOptions(inputs=["image:float32:-1,4"]))
    user.write("net.zip", zip_of({"export/net.onnx": linear_onnx().SerializeToString()}))
    assert client.models.add(str(user.project / "net.zip")).path.endswith("export/net.onnx")


@pytest.mark.filterwarnings("ignore")
def test_torch_formats(user, client):
    net, example = torch.nn.Linear(4, 3), (torch.zeros(2, 4),)
    torch.export.save(
        torch.export.export(net, example, dynamic_shapes=({0: torch.export.Dim("n")},)), user.project / "a.pt2"
    )
    torch.jit.trace(net, example).save(user.project / "traced.pt")
    client.models.add(str(user.project / "a.pt2"))
    assert signature(client.models.interface("a")) == ["input:float32:-1,4", "linear:float32:-1,3"]
    traced = models(user, "add", "traced.pt")
    assert (traced["format"], traced["ready"], len(traced["lacks"])) == ("torchscript", False, 2)
    assert "it lacks its inputs: --input-tensor" in user("models", "show", "traced").stdout
    assert models(user, "set", "traced", *TENSORS)["ready"]


def test_bare_weights_keep_their_loader(user, client):
    torch.save(torch.nn.Linear(4, 3).state_dict(), user.project / "best.pth")
    user.write("net.py", "import torch\nfrom parts import layers\ndef load(path): ...")
    user.write("parts/layers.py", "from . import other")
    user.write("parts/other.py")
    assert "--loader" in "".join(models(user, "add", "best.pth", *TENSORS)["lacks"])
    assert 'has no "lode"' in user("models", "set", "best", "--loader", "net:lode", status=2).stderr
    assert models(user, "set", "best", "--loader", "net.py:load")["ready"]
    assert set(client.models._find("best").usage.loader_files) == {"net.py", "parts/layers.py", "parts/other.py"}
    assert models(user, "show", "best")["previews"][0]["rows"][0] == ["weight", "float32", "[3, 4]"]


def test_safetensors_gguf_and_a_hugging_face_folder(user, client):
    for name in ("config.json", "optimizer.pt", "checkpoint-5/config.json", "tokenizer.json"):
        user.write(f"bert/{name}", "{}")
    safetensors.torch.save_file({"w": torch.zeros(2, 5, dtype=torch.bfloat16)}, user.project / "bert/model.safetensors")
    writer = gguf.GGUFWriter(user.project / "tiny.gguf", "llama")
    writer.add_token_list(["a", "b"])
    writer.add_tensor("w", numpy.zeros((2, 5), "float16"))
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    for path, kind, dtype in (
        ("bert", "huggingface", "bfloat16"),
        ("bert/model.safetensors", "safetensors", "bfloat16"),
        ("tiny.gguf", "gguf", "float16"),
    ):
        name = client.models.add(str(user.project / path)).name
        assert client.models.interface(name).format == kind
        assert client.models.contents(name).previews[0].rows == [["w", dtype, "[2, 5]"]]
    with pytest.raises(InputError, match="cut short"):
        client.models.add(str(user.write("cut.gguf", (user.project / "tiny.gguf").read_bytes()[:-40])))
    assert set(tree(client.models.item("bert").path)) == {"config.json", "model.safetensors", "tokenizer.json"}


@pytest.mark.parametrize("name", ["a.onnx", "a.pt", "a.pt2", "a.h5", "a.keras", "a.safetensors", "a.gguf", "a.txt"])
def test_a_file_that_is_no_model_is_refused(user, client, name):
    for content in (b"", linear_onnx().SerializeToString()[:-40], b"version https://git-lfs.github.com/spec/v1\n"):
        with pytest.raises(InputError, match=name):
            client.models.add(str(user.write(name, content)))
    assert client.models.all() == []


def test_versions_aliases_and_descriptions(user):
    for scale in (1, 2):
        user.write("net.onnx", linear_onnx(scale).SerializeToString())
        user("models", "add", "net.onnx", "--name", "resnet", "--description", f"times {scale}")
    user("models", "alias", "resnet@1", "prod")
    assert models(user, "show", "resnet@prod")["description"] == "times 1"
    user("models", "alias", "resnet", "prod")
    user("models", "describe", "resnet@prod", "the good one")
    listed = [(item["version"], item["aliases"], item["description"]) for item in models(user, "list", "resnet")]
    assert listed == [(2, ["prod"], "the good one"), (1, [], "times 1")]
    user("models", "get", "resnet@prod")
    assert (user.project / "resnet/net.onnx").read_bytes() == linear_onnx(2).SerializeToString()
    user("models", "rm", "resnet@2", "-y")
    assert 'no version "prod"' in user("models", "show", "resnet@prod", status=2).stderr


def save(epoch, name=None):
    if name:
        return f"cp $CHECKPOINT_DIR/epoch_{epoch}.pt $CHECKPOINT_DIR/{name}"
    return f"echo {epoch} > weights; python -m zipfile -c $CHECKPOINT_DIR/epoch_{epoch}.pt weights"


@pytest.mark.parametrize(
    ("metric", "extra", "file", "why"),
    [
        ("loss", "true", "epoch_2.pt", "the last checkpoint that it saved"),
        ("val_loss", "true", "epoch_1.pt", "the checkpoint with the lowest val_loss"),
        ("val_loss", save(1, "best.pt"), "best.pt", "the checkpoint called best"),
        ("val_loss", "cp net.onnx labels.json $JOB_OUTPUT_DIR", "net.onnx", "exported to $JOB_OUTPUT_DIR"),
    ],
)
def test_a_completed_jobs_model_is_catalogued(user, metric, extra, file, why):
    user.write("net.onnx", linear_onnx().SerializeToString())
    user.write("labels.json", "[]")
    steps = [f"echo epoch {epoch} {metric}={value}; {save(epoch)}" for epoch, value in enumerate((0.9, 0.2, 0.5))]
    user.run("--wait", "sh", "-c", "; ".join([*steps, extra]))
    (model,) = models(user, "list")
    assert (model["name"], Path(model["path"]).name, model["lineage"]["chosen"]) == ("job", file, why)
    assert model["metrics"].get(metric) == {"epoch_1.pt": 0.2, "best.pt": 0.2, "epoch_2.pt": 0.5}.get(file)
    assert model["files"] == 1 + (file == "net.onnx") and user.status()["model"] == "job@1"
    user("rm", "job", "-y")
    assert models(user, "check", "job", "--checksums")["whole"]


def test_of_a_sweep_only_the_best_task_is_copied(user):
    script = f"echo epoch 0 val_acc={{acc}}; {save(0)}; test {{acc}} != 0.99"
    user.run("--wait", "--sweep", "acc=0.5,0.8,0.99,0.6", "sh", "-c", script, status=1)
    (model,) = models(user, "list", "--all")
    assert (model["lineage"]["job"], model["lineage"]["parameters"]) == ("job/1", {"acc": "0.8"})
    assert models(user, "add", "job/3", "--name", "other")["metrics"] == {"val_acc": 0.6}


def test_past_the_cap_a_model_is_recorded_in_place(user):
    user.configure("model_copy_max = '0.3K'")
    for name in ("first", "second"):
        user.run("--wait", "train.py", name=name)
    user.run("--wait", "--no-register", "train.py", name="unwanted")
    user.run("--wait", "train.py", "--at", 2, "--do", "crash", name="failed", status=1)
    first, second = models(user, "list")
    assert (first["linked"], second["linked"]) == (False, True) and "model_copy_max" in second["warnings"][0]
    assert os.path.samefile(second["path"], user.folder("checkpoints", "second") / "epoch_3.pt")
    assert "was not copied" in user("rm", "second", "--dry-run").stderr
    assert not models(user, "add", "second")["linked"] and user.status("second")["warnings"] == []


def test_what_a_job_cannot_store_the_next_command_does(user):
    user("data", "add", "train.py")
    obstacle = user.write(user.home / ".local/share/computeai/local/store/models")
    user.run("--wait", "train.py")
    assert models(user, "list") == [] and "not in the registry yet" in user.status()["warnings"][0]
    obstacle.unlink()
    assert user.status()["model"] == "job@1"
    shutil.rmtree(user.folder("checkpoints"))
    assert [model["whole"] for model in models(user, "list", "--all")] == [True]


def zipped(*paths):
    return "; ".join(f"python -m zipfile -c {path} train.py" for path in paths).replace("OUT", "$JOB_OUTPUT_DIR")


@pytest.mark.parametrize(
    ("script", "kept"),
    [
        (zipped("OUT/model.pt", "OUT/predictions.pt") + "; cp plain.h5 $JOB_OUTPUT_DIR/results.h5", ["model.pt"]),
        (zipped("OUT/best_model.pt", "OUT/model.pt"), ["best_model.pt"]),
        (zipped("epoch_1.pt", "final_model.pt"), ["final_model.pt"]),
        (zipped("mnist_cnn.pt", "embeddings.pt"), ["mnist_cnn.pt"]),
        (zipped("OUT/model.joblib"), ["model.joblib"]),
        ("cp -r export/* $JOB_OUTPUT_DIR", ["net.onnx", "scaler.pkl", "tokenizer/vocab.txt", "weights/w"]),
        ("true", None),
    ],
)
def test_what_scripts_leave_behind(user, script, kept):
    for name in ("scaler.pkl", "tokenizer/vocab.txt", "net.onnx.intact", "logs/events", "weights/.keep"):
        user.write(f"export/{name}", "x")
    options = {"save_as_external_data": True, "location": "weights/w", "size_threshold": 0}
    onnx.save(linear_onnx(), user.project / "export/net.onnx", **options)
    user.write("pretrained.onnx", linear_onnx().SerializeToString())
    with h5py.File(user.project / "plain.h5", "w") as file:
        file["scores"] = [1]
    user.run("--wait", "sh", "-c", script)
    assert [sorted(tree(Path(model["path"]).parent)) for model in models(user, "list")] == [kept] * bool(kept)


def test_a_heap_of_results_is_no_part_of_the_model(user):
    script = """
        import os, torch
        os.chdir(os.environ["JOB_OUTPUT_DIR"])
        torch.save(torch.nn.Linear(2, 1).state_dict(), "model.pt")
        for number in range(1200):
            torch.save(torch.ones(1), f"case_{number}.pt")
        """
    user.run("--wait", "python", "-c", textwrap.dedent(script))
    assert [sorted(tree(Path(model["path"]).parent)) for model in models(user, "list")] == [["model.pt"]]


def test_a_sweep_goes_by_test_metrics_before_those_of_training(user):
    user.run("--wait", "--sweep", "n=1,2", "sh", "-c", f"echo epoch 0 acc=0.{{n}} test_loss=0.{{n}}; {save(0)}")
    assert models(user, "list")[0]["lineage"]["job"] == "job/0"


def test_a_hugging_face_folder_that_is_not_whole_is_refused(user, client):
    user.write("net/config.json", "{}")
    user.write("net/pytorch_model.bin", "version https://git-lfs.github.com/spec/v1")
    with pytest.raises(InputError, match="cannot be read"):
        client.models.add(str(user.project / "net"))
    torch.save({"w": torch.zeros(1)}, user.project / "net/pytorch_model.bin")
    user.write("net/pytorch_model.bin.index.json", '{"weight_map": {"v": "second.bin"}}')
    with pytest.raises(InputError, match=r"lacks second\.bin"):
        client.models.add(str(user.project / "net"))


def test_a_missing_extra_is_not_blamed_on_the_file(tmp_path, monkeypatch):
    path = tmp_path / "model.h5"
    with h5py.File(path, "w") as file:
        file["weights"] = [1.0]
    monkeypatch.setattr(extras, "find_spec", lambda module: None)
    lacks = readiness.interface(path, ModelUsage(), "model").lacks
    assert "a library that can read the file: pip install 'computeai-hpc[hdf5]'" in lacks
