"""Lightning, the Trainer and Keras are saved and resumed by the probe, in scripts that have no code for that."""

import os
import re
import shutil
import signal
import subprocess

import pytest
import torch

from tests.guides import blocks
from tests.support import CHECKOUT, SCRIPTS, causes, until

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(900)]
RELEASES = ["heavy", "old"]
# These run on the old PyTorch, as they do for those who install them beside a cluster's module.
OTHER_RELEASES = {
    "2025": "transformers==4.57.6 tokenizers==0.22.1 accelerate==1.10.1 pytorch-lightning==2.5.5",
}
EXACT = ["with_lightning.py", "with_trainer.py"]


def submit(user, script, *words, release="heavy", pauses=(), name="job", options=()):
    for source in (SCRIPTS / "fits").glob("*.py"):
        user.write(source.name, source.read_bytes())
    python = f"{user.lab.checkout if user.lab else CHECKOUT}/.venv-{release}/bin/python"
    variables = ["--env", "OMP_NUM_THREADS=1", "--env", f"PAUSES={' '.join(map(str, pauses))}"]
    user.run("--python", python, *variables, *options, script, *words, name=name)


def requeue_at_each(user, pauses):
    for attempt in range(1, len(pauses) + 1):
        user.until_logged("pausing", attempt=attempt, timeout=300)
        user("requeue", "job")
    return user.wait()


def trained(user, *words):
    return [int(step) for step in re.findall(r"trained (\d+)\.", user.log(*words))]


def weights(user, name="job"):
    return re.findall(r"^weights (.*)", user.log("--attempt", len(user.wait(name)["attempts"]), name=name), re.M)


def undisturbed(user, script, *words, release="heavy", options=()):
    submit(user, script, *words, release=release, name="calm", options=["--no-probe", *options])
    assert weights(user, "calm")
    return weights(user, "calm")


@pytest.fixture(scope="module", params=[*RELEASES, *OTHER_RELEASES])
def libraries(request, tmp_path_factory):
    """The environment's name, and the options that put other releases before its own."""
    if request.param in RELEASES:
        return request.param, []
    folder = tmp_path_factory.mktemp("libraries")
    install = [CHECKOUT / ".venv-old/bin/pip", "install", "--quiet", "--no-deps", "--target", folder]
    subprocess.run([*install, *OTHER_RELEASES[request.param].split()], check=True)
    return "old", ["--env", f"PYTHONPATH={folder}"]


@pytest.mark.parametrize(
    ("script", "words", "pauses", "steps"),
    [
        ("with_lightning.py", "", [2, 4, 5, 11], 12),
        ("with_lightning.py", "--validate --checkpoints --workers 1", [3, 4, 8, 10], 12),
        ("with_lightning.py", "--checkpoints --save-last --start-from last", [2, 6, 8, 11], 12),
        ("with_lightning.py", "--accumulate 2 --validate", [1, 2, 3], 6),
        ("with_trainer.py", "", [2, 4, 5, 11], 12),
        ("with_trainer.py", "--validate --checkpoints", [3, 4, 8, 10], 12),
        ("with_trainer.py", "--accumulate 2", [1, 2, 3], 6),
        ("with_trainer.py", "--quick", [5, 10], 12),
        ("with_trainer.py", "--quick --accumulate 2", [4], 6),
    ],
)
def test_no_step_is_repeated_and_the_weights_are_the_same(user, libraries, script, words, pauses, steps):
    release, options = libraries
    expected = undisturbed(user, script, *words.split(), release=release, options=options)
    submit(user, script, *words.split(), release=release, pauses=pauses, options=options)
    job = requeue_at_each(user, pauses)
    assert trained(user) == list(range(1, steps + 1))
    assert weights(user) == expected
    assert job["warnings"] == [] and all(attempt["loaded"] for attempt in job["attempts"][1:])
    assert not (user.folder("job") / "tasks/0/autosaves").exists()


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("command", [*EXACT, "with_trainer.py --quick"])
def test_two_nodes_agree_on_the_step_at_a_preemption(alice, lab, command, release):
    options = ["--nodes", 2, "--gpus-per-node", "a100:1"]
    expected = undisturbed(alice, *command.split(), release=release, options=options)
    submit(alice, *command.split(), release=release, pauses=[6], options=options)
    for rank in range(2):
        alice.until_logged("pausing", rank=rank, timeout=300)
    lab.preempt("n2")
    assert causes(alice.wait()) == ["preempted", "completed"]
    assert trained(alice) == trained(alice, "--rank", 1) == list(range(1, 13))
    assert weights(alice) == expected


@pytest.mark.parametrize("script", [*EXACT, "with_keras.py"])
def test_each_call_of_fit_gets_only_its_own_checkpoint(user, script):
    expected = undisturbed(user, script, "--folds", 3)
    submit(user, script, "--folds", 3, pauses=[108])
    job = requeue_at_each(user, [108])
    again = trained(user, "--attempt", 2)
    assert next(step for step in again if step > 100) == 109 and 201 in again
    assert weights(user) == expected and job["warnings"] == []


def test_a_command_that_is_repeated_is_not_given_the_others_checkpoint(user):
    commands = 'for pauses in "" 6; do PAUSES=$pauses python with_lightning.py --checkpoints; done'
    user.write("twice.sh", commands)
    submit(user, "twice.sh")
    user.until_logged("pausing", timeout=300)
    until(lambda: any("It trains several models" in warning for warning in user.status()["warnings"]))
    requeue_at_each(user, [6])
    assert trained(user, "--attempt", 2) == [*range(1, 13)] * 2


@pytest.mark.parametrize(
    ("backend", "release"), [("tensorflow", "heavy"), ("jax", "heavy"), ("torch", "heavy"), ("torch", "old")]
)
def test_keras_repeats_at_most_one_epoch(user, backend, release):
    submit(user, "with_keras.py", release=release, pauses=[6, 12], options=["--env", f"KERAS_BACKEND={backend}"])
    job = requeue_at_each(user, [6, 12])
    assert trained(user) == [*range(1, 7), *range(5, 17)]
    assert "history of 4, after 18 steps" in user.log() and job["warnings"] == []


def kill_without_warning(user, attempt=1):
    user.until_logged("pausing", attempt=attempt, timeout=300)
    (events,) = user.folder("job").glob(f"tasks/0/attempts/{attempt}/probe/0-*")
    os.kill(int(events.stem.rpartition("-")[2]), signal.SIGKILL)


@pytest.mark.parametrize("script", [*EXACT, "with_keras.py"])
def test_with_no_warning_it_goes_on_from_the_scripts_own_save(user, script):
    submit(user, script, "--checkpoints", pauses=[10], options=["--retries", 1])
    kill_without_warning(user)
    job = user.wait()
    assert trained(user, "--attempt", 2)[0] == 9
    assert "/autosaves/" not in job["attempts"][1]["loaded"] and job["warnings"] == []


def test_the_timer_saves_keeps_only_the_newest_and_stays_within_its_share(user):
    submit(user, "with_lightning.py", "--epochs", 10**6, options=["--save-every", "1s"])
    folder = user.folder("job") / "tasks/0"
    until(lambda: list(folder.glob("autosaves/*/1-3/*.ckpt")), 300)
    assert "without warning from epoch=" in until(lambda: user.status()["restart"])
    user("cancel", "job")
    job = user.wait(state="CANCELLED")
    until(lambda: len(list(folder.glob("autosaves/*/*"))) == 1)
    (listed,) = until(lambda: user.json("checkpoints", "job"))
    assert listed["by_probe"] and listed["resumes"]
    times = re.findall(r'"event": "(saved?)", "time": ([\d.]+)', next(folder.glob("attempts/1/probe/*")).read_text())
    timed = [float(time) for _, time in times[:6]]
    assert sum(timed[1::2]) - sum(timed[::2]) <= 0.02 * job["attempts"][0]["seconds"]


def test_no_save_is_made_without_room_for_it(alice, lab):
    alice.environ["COMPUTEAI_WORKSPACE"] = str(lab.small_disk / "work")
    try:
        submit(alice, "with_lightning.py", "--ballast", 10, pauses=[2])
        assert causes(requeue_at_each(alice, [2])) == ["requeued", "completed"]
        assert "no room for it" in alice.log("--attempt", 1) and trained(alice, "--attempt", 2)[0] == 1
    finally:
        shutil.rmtree(lab.small_disk / "work")


def test_an_older_checkpoint_is_only_the_starting_point(user):
    submit(user, "with_lightning.py", "--checkpoints", "--epochs", 1, name="first")
    user.wait("first")
    (older,) = user.json("checkpoints", "first")
    submit(user, "with_lightning.py", "--start-from", older["path"], pauses=[7])
    requeue_at_each(user, [7])
    assert trained(user) == list(range(5, 13))


def test_a_script_that_cannot_load_the_save_keeps_it_and_is_told_how_to_start_over(user):
    submit(user, "with_lightning.py", "--cannot-load", pauses=[6])
    user.until_logged("pausing", timeout=300)
    user("requeue", "job")
    job = user.wait(state="FAILED")
    (save,) = user.json("checkpoints", "job")
    assert job["attempts"][1]["origin"] == "was loading epoch=1-step=6.ckpt"
    assert job["attempts"][1]["loaded"] is None
    (warning,) = job["warnings"]
    assert save["path"] in warning and warning.endswith("computeai resume job --no-probe")
    user("resume", "job", "--no-probe")
    user.wait()
    assert trained(user, "--attempt", 3) == list(range(1, 13))


def test_resume_args_win_over_the_probe(user):
    options = ["--resume-args", "--start-from {checkpoint}"]
    submit(user, "with_lightning.py", "--checkpoints", pauses=[6], options=options)
    job = requeue_at_each(user, [6])
    assert trained(user, "--attempt", 2)[0] == 5 and job["attempts"][1]["loaded"].endswith("epoch=0-step=4.ckpt")


def test_a_drill_needs_no_save_of_the_scripts_own(user):
    submit(user, "with_lightning.py", "--epochs", 10**6, options=["--drill"])
    until(lambda: user.status()["drill"].startswith("passed"), 300)
    user("cancel", "job")
    assert causes(user.wait(state="CANCELLED")) == ["drill", "cancelled"]


def test_the_readmes_first_example(alice, lab, python):
    source = blocks(CHECKOUT / "README.md", "python")[0]
    assert "computeai" not in source
    alice.write("train.py", source)
    alice.environ["OMP_NUM_THREADS"] = "1"
    alice.run("--python", python, "--gpus", 1, "--no-probe", "train.py", name="calm")
    alice.run("--python", python, "--gpus", 1, "train.py", name="net")
    until(lambda: alice.json("checkpoints", "net"), 300)
    lab.preempt(alice.status("net")["attempts"][0]["nodes"])
    job = alice.wait("net")
    assert causes(job) == ["preempted", "completed"] and "/autosaves/" in job["attempts"][1]["loaded"]
    alice.wait("calm")
    ours, calm = (torch.load(alice.json("checkpoints", name)[-1]["path"]) for name in ("net", "calm"))
    assert ours["global_step"] == calm["global_step"]
    torch.testing.assert_close(ours["state_dict"], calm["state_dict"], rtol=0, atol=0)
