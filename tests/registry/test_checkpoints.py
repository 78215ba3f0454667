"""JOB@EPOCH as a model, beside MODEL@VERSION."""

import json
import zipfile

import pytest

from computeai_hpc.errors import InputError
from computeai_hpc.registry import resolve_model
from tests.support import until

TRAINER = """
    import json, os
    for step, epoch in [(5, 0.5), (10, 1.0), (15, 1.5), (20, 2.0)]:
        folder = f"{os.environ['CHECKPOINT_DIR']}/checkpoint-{step}"
        os.makedirs(folder)
        header = json.dumps({"w": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}}).encode()
        open(f"{folder}/model.safetensors", "wb").write(len(header).to_bytes(8, "little") + header + bytes([step]))
        json.dump({}, open(f"{folder}/config.json", "w"))
        json.dump({"epoch": epoch, "global_step": step}, open(f"{folder}/trainer_state.json", "w"))
"""


def train(user, *argv, name="net"):
    user.run("--wait", *argv, name=name)
    until(lambda: user.status(name)["model"])


def resolve(client, typed, dry_run=False):
    return resolve_model.resolve(client.models._site, typed, None, dry_run, None)


def note(client, typed):
    return " ".join(resolve_model.explain(client.models._site, typed, str(resolve(client, typed))))


def epoch_in(client, typed):
    """Return the epoch that the script wrote into the file itself."""
    return int(zipfile.ZipFile(client.models.item(str(resolve(client, typed))).path).read("epoch"))


def test_a_number_is_a_version_if_it_can_be_and_else_an_epoch(user, client):
    train(user, "train.py", "--epochs", 5)
    with pytest.raises(InputError, match="a dry run adds nothing"):
        resolve(client, "net@2", dry_run=True)
    assert "models add net@2" in user("run", "--dry-run", "--model", "net@2", "train.py", status=2).stderr
    typed = ["net@2", "net@epoch=1", "net@epoch_0.pt", "net@last", "net@1", "net", "net@latest", "net@2"]
    assert [epoch_in(client, one) for one in typed] == [2, 1, 0, 4, 4, 4, 4, 2]
    held = sorted(item.reference for item in client.models.all(every_version=True))
    assert held == ["net.epoch0@1", "net.epoch1@1", "net.epoch2@1", "net@1"]
    item = client.models.item("net@2")
    assert (item.lineage.job, item.lineage.epoch, item.metrics["loss"]) == ("net", 2, 0.3333)
    assert "net@2 is the checkpoint epoch_2.pt of the job net" in note(client, "net@2")
    assert "net@1 is version 1" in note(client, "net@1") and "give net@epoch=1" in note(client, "net@1")
    assert "give net@epoch=1" in user("run", "--dry-run", "--model", "net@1", "train.py").stderr
    assert "already, as net.epoch1@1" in user("models", "add", "net@1").stdout
    assert "models rm net.epoch2@1" in user("models", "rm", "net@2", "--yes", status=2).stderr
    with pytest.raises(InputError, match=r'(?s)epochs: 0-4.*no version "9". It has: 1'):
        resolve(client, "net@9")
    with pytest.raises(InputError, match="not known which checkpoint of net is the best"):
        resolve(client, "net@best")
    client.models.alias("net@1", "epoch_0.pt")
    assert [epoch_in(client, one) for one in ("net@epoch_0.pt", "net@checkpoint=epoch_0.pt")] == [4, 0]

    (user.folder("checkpoints", "net") / "epoch_2.pt").unlink()
    assert epoch_in(client, "net@2") == 2
    client.models.remove("net@1")
    with pytest.raises(InputError, match="give net@epoch=1"):
        resolve(client, "net@1")
    client.models.add_of_job("net")
    with pytest.raises(InputError, match=r'(?s)no version "3".*give net@epoch=3'):
        resolve(client, "net@3")


def test_a_running_job_keeps_its_own_model_and_a_file_that_changes_is_added_again(user, client):
    script = """
        import os, time, zipfile
        for epoch in range(2):
            with zipfile.ZipFile(os.environ["CHECKPOINT_DIR"] + "/last.pt", "w") as file:
                file.writestr("epoch", str(epoch))
            print("saved", epoch, flush=True)
            while not os.path.exists(os.environ["HOME"] + f"/go{epoch}"):
                time.sleep(0.02)
    """
    user.write("slow.py", script)
    user.run("slow.py", name="net")
    user.until_logged("saved 0", name="net")
    assert client.models.add_of_job("net@last", "net").reference == "net@1"
    (user.home / "go0").touch()
    user.until_logged("saved 1", name="net")
    assert (str(resolve(client, "net@last")), epoch_in(client, "net@last")) == ("net.last@1", 1)
    (user.home / "go1").touch()
    assert until(lambda: user.status("net")["model"]) == "net@2"


def test_a_task_of_a_sweep_and_its_best(user, client):
    train(user, "--sweep", "lr=1,2", "--keep-best", "acc:min", "train.py", name="lr")
    assert user.json("models", "add", "lr/1@3")["name"] == "lr.task1.epoch3"
    assert client.models.item("lr/1@3").lineage.parameters == {"lr": "2"}
    assert epoch_in(client, "lr/1@best") == 0
    with pytest.raises(InputError, match="lr has 2 tasks"):
        resolve(client, "lr@2")


def test_the_trainers_checkpoints_go_by_the_epochs_that_they_end(user, client):
    user.write("trainer.py", TRAINER)
    train(user, "trainer.py")
    listed = [(one["epoch"], one["step"]) for one in user.json("checkpoints", "net")]
    assert listed == [(None, 5), (1, 10), (None, 15), (2, 20)]
    for typed, name, step in [("net@epoch=1", "net.epoch1", 10), ("net@step=15", "net.step15", 15)]:
        item = client.models.item(str(resolve(client, typed)))
        with open(f"{item.path}/trainer_state.json") as file:
            assert (item.name, json.load(file)["global_step"]) == (name, step)
    assert "checkpoint-10 of net" in user("run", "--dry-run", "--from", "net@1", "trainer.py").stderr
