"""A loader and its tensors carry over to the versions that need them."""

import pytest
import torch

from computeai_hpc.errors import InputError
from computeai_hpc.registry import resolve_model
from computeai_hpc.registry.models import CallingOptions
from tests.models import linear_onnx
from tests.support import until

TENSORS = {"inputs": ["rows:float32:-1,4"], "outputs": ["answer:float32:-1,3"]}


@pytest.fixture
def calling(user):
    torch.save(torch.nn.Linear(4, 3).state_dict(), user.project / "w.pt")
    user.write("net.py", "def load(path): ...\ndef other(path): ...")
    return lambda **options: CallingOptions(folder=str(user.project), **options)


def called(client, reference):
    found = client.models.interface(reference)
    return found.ready, found.loader, [tensor.name for tensor in (*found.inputs, *found.outputs)], found.carried_from


def test_later_versions_take_what_they_lack(user, client, calling):
    weights = str(user.project / "w.pt")
    client.models.add(weights, "net")
    client.models.add(weights, "net", calling=calling(loader="net:load", **TENSORS))
    client.models.add(weights, "net")
    client.models.add(weights, "net", calling=calling(outputs=["more:float32:-1,5"]))
    assert called(client, "net@1") == (False, None, [], "")
    assert called(client, "net@3") == (True, "net:load", ["rows", "answer"], "net@2")
    assert called(client, "net@4") == (True, "net:load", ["rows", "more"], "net@2")
    assert "from net@2" in user("models", "show", "net@3").stdout

    client.models.set_calling("net@2", calling(loader="net:other"))
    assert called(client, "net@3")[1] == "net:other"
    client.models.remove("net@2")
    assert called(client, "net@3") == (True, "net:other", ["rows", "answer"], "net@2")
    assert "net.py" in resolve_model.resolve(client.models._site, "net", None, True, None).usage.loader_files
    client.models.remove("net")
    client.models.add(weights, "net")
    assert called(client, "net") == (False, None, [], "")


@pytest.mark.filterwarnings("ignore")
def test_a_version_that_is_ready_or_of_another_format_takes_nothing(user, client, calling):
    user.write("net.onnx", linear_onnx().SerializeToString())
    torch.jit.trace(torch.nn.Linear(4, 3), torch.zeros(2, 4)).save(user.project / "traced.pt")
    for file in ("w.pt", "net.onnx"):
        client.models.add(str(user.project / file), "net", calling=calling(loader="net:load", **TENSORS))
    client.models.add(str(user.project / "net.onnx"), "net")
    assert called(client, "net") == (True, None, ["x", "y"], "")
    client.models.add(str(user.project / "traced.pt"), "net")
    assert called(client, "net") == (False, None, [], "")
    client.models.set_calling("net", calling(**TENSORS))
    client.models.add(str(user.project / "traced.pt"), "net")
    assert called(client, "net") == (True, None, ["rows", "answer"], "net@4")


def test_a_file_that_only_the_loader_knows(user, client, calling):
    client.models.add(str(user.write("a.joblib", "1")), "forest", calling=calling(loader="net:load", **TENSORS))
    client.models.add(str(user.write("b.joblib", "2")), "forest")
    assert called(client, "forest") == (True, "net:load", ["rows", "answer"], "forest@1")
    with pytest.raises(InputError, match="not of a known format"):
        client.models.add(str(user.write("notes.txt", "3")), "forest")


def test_reruns_and_checkpoints_take_the_loader_of_the_jobs_model(user, client, calling):
    script = """
        import os, shutil
        for epoch in range(4):
            shutil.copy(os.environ["HOME"] + "/project/w.pt", os.environ["CHECKPOINT_DIR"] + f"/epoch_{epoch}.pt")
    """
    user.write("save.py", script)
    user.run("--wait", "save.py", name="net")
    user("rerun", "net", "--wait")
    until(lambda: user.status("net-2")["model"])
    client.models.add_of_job("net@0", calling=calling(loader="net:other", **TENSORS))
    client.models.add_of_job("net@1")
    assert [called(client, one)[3] for one in ("net.epoch1", "net@1", "net@2")] == ["net.epoch0@1"] * 2 + [""]
    client.models.set_calling("net@1", calling(loader="net:load", **TENSORS))
    client.models.add_of_job("net-2@2")
    for reference in ("net", "net-2", "net-2@2", "net.epoch1"):
        assert called(client, reference) == (True, "net:load", ["rows", "answer"], "net@1")


def test_a_damaged_record_of_another_version_stops_nothing(user, client, calling):
    for name in ("net", "net", "other"):
        client.models.add(str(user.project / "w.pt"), name, calling=calling(loader="net:load", **TENSORS))
    next(user.home.rglob("catalogue/models/net/1.json")).write_text("{")
    assert called(client, "net")[0]
    assert [item.reference for item in client.models.remove("other")] == ["other@1"]
