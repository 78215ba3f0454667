"""The export of models that several ranks, Lightning or Keras have trained."""

import pytest

from tests.runtime.export.support import EXPORTING, catalogue, check_answers, find_task, read_interface
from tests.support import CHECKOUT, SCRIPTS

pytestmark = pytest.mark.heavy
CURRENT = CHECKOUT / ".venv-heavy/bin/python"
OLD = CHECKOUT / ".venv-old/bin/python"


def train(user, script, python, *options, words=()):
    user.write("script.py", (SCRIPTS / script).read_text())
    user.run(*EXPORTING, "--python", python, *options, "script.py", *words)
    user.wait()
    return find_task(user)


def check_served(task, folder, names, python):
    pairs = [(catalogue(task, task.cwd / name, folder), task.cwd / f"{name.split('.')[0]}.npz") for name in names]
    check_answers(pairs, python)


def read_problem(task, folder, name):
    return read_interface(catalogue(task, task.cwd / name, folder)).lacks[0]


@pytest.mark.parametrize(("trainer", "server"), [(CURRENT, OLD), (OLD, CURRENT)], ids=["current", "old"])
def test_ddp_under_torch_compile_is_served_by_another_release(user, tmp_path, trainer, server):
    task = train(user, "export_ranks.py", trainer, "--ntasks", 2, words=["whole"])
    assert [path.name[0] for path in task.attempt(1).probe.iterdir() if "exporting" in path.read_text()] == ["0"]
    check_served(task, tmp_path, ["model.pt"], server)


def test_a_sharded_model_says_why_it_is_not_exported(user):
    train(user, "export_ranks.py", CURRENT, "--ntasks", 2, words=["sharded"])
    assert "it lacks an export, since it is sharded" in user("models", "show", "job").stdout


@pytest.mark.parametrize("python", [CURRENT, OLD], ids=["current", "old"])
def test_lightning_modules(user, tmp_path, python):
    served = ["NoForward", "ForwardByName", "ForwardUnused"]
    task = train(user, "export_lightning.py", python, "--launcher", "none", words=[*served, "TwoParts"])
    check_served(task, tmp_path, [f"{name}.ckpt" for name in served], python)
    assert "several trained models" in read_problem(task, tmp_path, "TwoParts.ckpt")


@pytest.mark.parametrize(
    ("python", "backend"), [(CURRENT, "tensorflow"), (CURRENT, "jax"), (CURRENT, "torch"), (OLD, "torch")]
)
def test_keras_models(user, tmp_path, python, backend):
    words = ["subclass", "weights", "function", "own_weights"]
    task = train(user, "export_keras.py", python, "--env", f"BACKEND={backend}", words=words)
    check_served(task, tmp_path, ["subclass.keras", "weights.weights.h5"], python)
    assert "since it has a Lambda" in read_problem(task, tmp_path, "function.weights.h5")
    assert "its own class Scale has weights" in read_problem(task, tmp_path, "own_weights.weights.h5")
