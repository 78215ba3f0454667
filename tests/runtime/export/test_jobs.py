"""A finished job is served as it is, and its export never changes how it ends."""

import sys

import numpy
import pytest

from tests.runtime.export.support import EXPORTING, find_task
from tests.serving.support import predict, serve, with_triton
from tests.support import SCRIPTS, causes


def start(user, how, *options, python=sys.executable):
    user.write("script.py", (SCRIPTS / "export_job.py").read_text())
    user.run("--python", python, *options, "script.py", how)


def list_records(user):
    """Return the kinds of files that the probe has left for exports."""
    return sorted({path.name.partition("-")[0] for path in find_task(user).exports.glob("*")})


def check_served(user, source, epoch):
    serve(user, source)
    (answer,) = predict(user).values()
    user("deployments", "stop", "vision")
    numpy.testing.assert_allclose(answer, numpy.load(find_task(user).cwd / f"answer_{epoch}.npy"), atol=1e-6)


def test_a_job_that_was_requeued_is_served_with_its_best_weights(alice):
    start(with_triton(alice), "pause", *EXPORTING, python=f"{alice.lab.checkout}/.venv/bin/python")
    alice.until_logged("pausing")
    alice("requeue", "job")
    assert causes(alice.wait()) == ["requeued", "completed"]
    # The script exits with 0 when it is told to stop, and that is no end of its training.
    # It may exit before its launcher has the signal, and so start an export. The second attempt must have made it.
    second = find_task(alice).attempt(2).probe
    assert any("exporting" in path.read_text() for path in second.iterdir())
    check_served(alice, "job", epoch=1)


@pytest.mark.heavy
def test_any_checkpoint_is_served_and_a_loader_overrules_the_export(user):
    start(with_triton(user), "end", *EXPORTING)
    user.wait()
    check_served(user, "job@3", epoch=3)
    user("models", "get", "job@1", "copy")
    assert sorted(path.name for path in (user.project / "copy").iterdir()) == ["epoch_1.pt", "epoch_1.pt.export.json"]
    user.write("loader.py", "import torch\ndef load():\n    return torch.nn.Linear(4, 3)")
    tensors = ("--input-tensor", "rows:float32:-1,4", "--output-tensor", "y:float32:-1,3")
    user("models", "set", "job@1", "--loader", "loader:load", *tensors)
    user("rerun", "job", "--wait")
    for version in ("job@1", "job@2"):
        shown = user("models", "show", version).stdout
        assert "loader:load" in shown and "pytorch_export" not in shown


@pytest.mark.heavy
def test_the_winner_of_a_sweep_is_ready_also_where_it_lies(user):
    user.configure('model_copy_max = "1K"')
    user.write("script.py", (SCRIPTS / "export_job.py").read_text())
    user.run(*EXPORTING, "--array", "0-1", "script.py", "end")
    user.wait()
    shown = user.json("models", "show", "job")
    assert shown["linked"] and shown["whole"] and shown["ready"]


@pytest.mark.heavy
@pytest.mark.parametrize("how", ["raise", "exit"])
def test_a_script_that_fails_is_not_exported(user, how):
    start(user, how, *EXPORTING, "--retries", 0)
    user.wait(state="FAILED")
    assert list_records(user) == ["layout"]
    user("models", "add", "job")
    assert "since the script has not come to a normal end" in user("models", "show", "job").stdout


@pytest.mark.heavy
def test_nothing_is_seen_under_no_register(user):
    start(user, "end", *EXPORTING, "--no-register")
    user.wait()
    assert list_records(user) == []


@pytest.mark.heavy
def test_an_export_that_hangs_is_given_up_and_is_no_stall(user):
    start(user, "hang", "--env", "COMPUTEAI_EXPORT_SECONDS=25", "--stall-timeout", "15s")
    assert causes(user.wait()) == ["completed"]
    shown = user("models", "show", "job").stdout
    assert "it lacks an export, since that took over 25 s" in shown
    assert "from your_script import Net" in shown and "--input-tensor x:float32:-1,4 " in shown


@pytest.mark.heavy
def test_an_export_makes_way_for_the_time_limit(user):
    start(user, "hang", *EXPORTING, "--time", "45s")
    assert causes(user.wait()) == ["completed"]
    assert "came to its time limit" in user("models", "show", "job").stdout
