"""Unchanged scripts of real frameworks, preempted on the real cluster."""

import json
import os
import re
import shutil
import subprocess

import pytest

from tests.runtime.rank.test_torch import example
from tests.support import causes, until

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(900)]
ONE_THREAD = ("--env", "OMP_NUM_THREADS=1")


def preempt_after(user, lab, saves):
    until(lambda: any((c["epoch"] or c["step"] or 0) >= saves for c in user.json("checkpoints", "job")), 400)
    lab.preempt(user.status()["attempts"][0]["nodes"])


def finished(user):
    job = user.wait()
    assert causes(job) == ["preempted", "completed"] and job["warnings"] == []
    return job["attempts"][1]


def test_keras(alice, lab, python):
    resume = "--resume {checkpoint} --initial-epoch {epoch}"
    alice.run("--python", python, "--resume-args", resume, example(alice, "keras_fit.py"), "--epochs", 25)
    preempt_after(alice, lab, 3)
    resumed = finished(alice)
    assert re.findall(r"Epoch (\d+)/", alice.log("--attempt", 2))[0] == str(resumed["resume_epoch"] + 1)
    assert [row["epoch"] for row in alice.json("metrics", "job")] == list(range(1, 26))
    for checkpoint in alice.json("checkpoints", "job")[:3]:  # Keras put the loss in the name
        assert checkpoint["loss"] == pytest.approx(float(checkpoint["path"][-11:-6]), abs=0.0011)


def test_lightning_with_hydra_on_two_nodes(alice, lab, python):
    options = ["--nodes", 2, "--gpus-per-node", 1, "--python", python, "--resume-args", "ckpt_path={checkpoint}"]
    alice.run(*options, *ONE_THREAD, example(alice, "lightning_fit.py"), "nodes=2", "epochs=20")
    preempt_after(alice, lab, 2)
    resumed = finished(alice)
    assert f"epoch={resumed['resume_epoch']}-step=" in resumed["resume_checkpoint"]
    log = alice.log("--attempt", 2)
    assert "Restored all states" in log and "Starting with 2 processes" in log and "SLURM" not in alice.log()
    assert [row["epoch"] for row in alice.json("metrics", "job")] == list(range(20))


def test_the_hugging_face_trainer_with_a_torn_newest_folder(alice, lab, python):
    script = [example(alice, "hf_trainer.py"), "--output_dir", "out", "--use_cpu", "--max_steps", 1500]
    script += ["--save_steps", 50, "--logging_steps", 50]
    # "True" is the Trainer's own search for the latest, which crashes on a torn folder.
    alice.write(
        "hf_trainer.py",
        (alice.project / script[0])
        .read_text()
        .replace("arguments.resume_from_checkpoint", "bool(arguments.resume_from_checkpoint)"),
    )
    alice.run("--python", python, "--resume-args", "--resume_from_checkpoint {checkpoint}", *ONE_THREAD, *script)
    preempt_after(alice, lab, 100)
    until(lambda: alice.status()["state"] == "PENDING")
    newest = [c for c in alice.json("checkpoints", "job") if c["intact"]][-1]
    os.truncate(f"{newest['path']}/trainer_state.json", 20)
    resumed = finished(alice)
    assert (
        resumed["resume_checkpoint"].endswith(f"checkpoint-{newest['step'] - 50}") and resumed["resume_epoch"] is None
    )
    state = json.loads((alice.folder("work") / "out/checkpoint-1500/trainer_state.json").read_text())
    rows = alice.json("metrics", "job", "--by", "step")
    assert [(row["step"], row["loss"]) for row in rows] == [
        (entry["step"], entry["loss"]) for entry in state["log_history"]
    ]


def test_the_hugging_face_trainer_on_two_nodes(alice, lab, python):
    script = [example(alice, "hf_trainer.py"), "--output_dir", "out", "--use_cpu", "--max_steps", 600]
    script += ["--save_steps", 50, "--ddp_backend", "gloo"]
    options = ["--nodes", 2, "--gpus-per-node", 1, "--resume-args", "--resume_from_checkpoint {checkpoint}"]
    alice.run("--python", python, *options, *ONE_THREAD, *script)
    preempt_after(alice, lab, 50)
    assert re.search(r"checkpoint-\d+$", finished(alice)["resume_checkpoint"])
    last = alice.folder("work") / "out/checkpoint-600"
    assert json.loads((last / "trainer_state.json").read_text())["epoch"] == 600 * 8 * 2 / 512  # both ranks' batches
    assert (last / "rng_state_1.pth").exists()


@pytest.mark.parametrize("launcher", ["torchrun", "accelerate launch --multi_gpu"])
def test_launchers_of_their_own(alice, python, launcher):
    alice.write(
        "sum.py", "import torch.distributed as d; d.init_process_group('gloo'); print(f'of {d.get_world_size()}')"
    )
    # The scripts' first lines name the checkout, where users may be unable to go.
    program, *rest = launcher.split()
    alice.write(f"bin/{program}", f'#!/bin/sh\nexec {python} {os.path.dirname(python)}/{program} "$@"').chmod(0o755)
    env = {"PATH": f"{alice.project}/bin:{alice.environ['PATH']}"}
    alice.run("--nodes", 2, "--gpus-per-node", 2, program, *rest, "sum.py", env=env)
    assert alice.wait()["attempts"][0]["ranks"] == 2
    assert alice.log("--rank", 1).count("of 4") == 2


@pytest.mark.parametrize("manager", ["conda", "micromamba"])
def test_a_conda_environment_with_python_3_8(alice, manager):
    micromamba = shutil.which("micromamba") or pytest.skip("needs micromamba")
    create = [micromamba, "create", "--yes", "--quiet", "--channel", "conda-forge", "--copy", "--prefix"]
    subprocess.run([*create, alice.home / "old", "python=3.8"], check=True)
    if manager == "conda":
        subprocess.run([*create, alice.home / "base", "conda"], check=True)
    else:
        alice.write("../base/condabin/micromamba")
        shutil.copy(micromamba, alice.home / "base/condabin/micromamba")
    script = """
        import os, sys, computeai
        with computeai.checkpoint("epoch_1.json") as path:
            path.write_text("{}")
        computeai.log(epoch=1, loss=0.5)
        print(sys.version_info[:2], os.environ["CONDA_PREFIX"], computeai.stop_requested())
        """
    alice.write("old.py", script)
    alice.run("--conda", "../old", "old.py", env={"PATH": f"{alice.environ['PATH']}:{alice.home}/base/condabin"})
    alice.wait()
    assert alice.log() == f"(3, 8) {alice.home}/old False\n"
    assert alice.json("checkpoints", "job")[0]["loss"] == 0.5
