"""The guides' examples, as they are printed, with the files that they name."""

import json
import re

import numpy

from tests.guides import enter, lines, newest, printed
from tests.models import linear_onnx
from tests.registry.conftest import zip_of
from tests.serving.support import X, add_linear, connected, with_triton
from tests.support import causes, until


def test_sweeps(alice):
    script = """
        import os, sys
        lr, seed = sys.argv[2::2]
        assert (lr, seed, os.environ["COMPUTEAI_ATTEMPT"]) != ("3e-4", "5", "1")
        print("epoch 1 val_loss", float(lr) * int(seed))
    """
    alice.write("train.py", script)
    run, status, metrics, logs, resume = lines("sweeps")
    enter(alice, run)
    alice.wait("lr", "FAILED")
    assert "9 completed" in enter(alice, status)
    assert enter(alice, metrics).splitlines()[1].startswith("lr/5")
    assert enter(alice, logs) == "epoch 1 val_loss 0.004\n"
    enter(alice, resume)
    assert alice.wait("lr")["counts"] == {"COMPLETED": 10}


def test_data_and_shared_code(alice):
    alice.write("flowers.zip", zip_of({"labels.csv": b"id\n1\n", "a.tmp": b"", "train/rose/a.jpg": b""}))
    for name in ("new.jpg", "augment.py", "src/mylib/__init__.py"):
        alice.write(name)
    alice.write("train.py", "import os, augment, mylib\nprint(*os.listdir(os.environ['DATASET_DIR'] + '/flowers'))")
    enter(alice, *lines("data", 2), *lines("data"))
    alice.wait(name := newest(alice))
    assert sorted(alice.log(name=name).split()) == ["a.tmp", "labels.csv", "train"]
    changes = enter(alice, *lines("data", 1), env={"EDITOR": "sed -i s/1/2/"})
    assert all(name in changes for name in ("labels.csv", "train/rose/new.jpg", "a.tmp"))


def test_models(alice):
    alice.write("resnet.onnx", linear_onnx(1).SerializeToString())
    add, _from_a_hub, alias, _for_bare_weights = lines("models")
    enter(alice, add, alias)
    assert alice.json("models", "show", "resnet@prod")["description"] == "first try"


def test_metrics(alice, lab):
    start = "import torch\nmodel, epochs, train_one_epoch = torch.nn.Linear(1, 1), 2, lambda: 0.5\n"
    alice.write("train.py", start + printed("metrics", "python")[0])
    alice.run("--wait", "--python", lab.python, "train.py")
    assert [one["epoch"] for one in alice.json("checkpoints", "job")] == [1, 2]
    table, _of_two_jobs, usage = (re.sub("JOB…?", "job", line) for line in lines("metrics"))
    assert enter(alice, table).count("0.5") == 2
    assert "memory" in enter(alice, usage).lower()


def test_serving(alice):
    add_linear(with_triton(alice), name="resnet")
    numpy.save(alice.write("batch.npy"), X)
    serve, create, predict, _until_ctrl_c = lines("serving")
    key = enter(alice, serve.replace(" --gpus 1", ""), create).strip()  # the cluster's GPUs have no hardware
    assert "y" in enter(alice, predict)
    with connected(alice) as url:
        ask = printed("serving")[1]
        until(lambda: "outputs" in json.loads(enter(alice, ask, env={"KEY": key, "URL": url})))
    add_linear(alice, 2, "resnet"), add_linear(alice, 3, "resnet")
    to_version, to_resources, back = lines("serving", 2)
    enter(alice, to_version, to_resources.replace("--gpus a100:1", "--mem 2G"), back)
    now = alice.json("deployments", "show", "vision", "--wait")
    assert (now["model"], now["replicas"], now["state"]) == ("resnet@3", 1, "READY")


def test_roles(alice):
    alice.write("job.toml", printed("distributed", "toml")[0])
    alice.write("serve.py", "import signal, sys\nprint(sys.argv[2])\nsignal.pause()")
    alice.write("train.py", "import sys\nassert sys.argv[1:] == ['--epochs', '90']")
    job = alice.run("--wait", "job.toml")
    assert [role["states"] for role in job["roles"]] == [["stopped"], ["succeeded"] * 4]


def test_sbatch(alice):
    alice.write("job.sh", f"#!/bin/bash\n{printed('sbatch')[1]}")
    enter(alice, *lines("sbatch"))
    assert causes(alice.wait(name := newest(alice))) == ["completed"]
    assert alice.json("checkpoints", name)[-1]["epoch"] == 3


def test_submitit(alice, lab):
    example = printed("submitit", "python")[0]
    alice.write("sweep.py", f"def train(lr): return 1 / lr\n{example}print([job.result() for job in jobs])")
    assert alice.shell(f"{lab.tool}/bin/python", "sweep.py").stdout == "[10.0, 100.0]\n"
