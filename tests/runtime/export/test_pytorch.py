"""The export of PyTorch models of many kinds, which all train in one job to save time."""

import json
import sys

import pytest

from computeai_hpc.storage.versions.exported import SUFFIX
from tests.runtime.export.support import EXPORTING, catalogue, check_answers, find_task, read_interface
from tests.support import CHECKOUT, SCRIPTS

SERVED = ["plain", "averaged", "with_logits", "tokens", "rewritten"]
REFUSED = {
    "changed_global": "no state_dict has: __main__.TEMPERATURE",
    "annealed": "its answers depend on values that training changed, and no state_dict has: scale",
    "partial": 'the file lacks the model\'s tensor "1.running_mean"',
    "loose": 'the script trains "head" too',
    "beheaded": "the script changed its layers after this save",
    "adversarial": "the file holds several trained models (Linear, Linear)",
}
MORE_SERVED = ["whole", "copied", "compiled", "parallel", "autocast", "only_loss", "by_name", "activations"]
MORE_SERVED += ["compiled_in_place", "causal", "conditional", "wrapped_within"]
MORE_SERVED += ["searched", "ablated", "idle_option", "mapped", "rebuilt"]
MORE_REFUSED = {
    "changed_option": "no state_dict has: options.scale",
    "with_option": "its answers depend on optional arguments that are not tensors: normalise",
    "with_mode": 'its argument "mode" is not a tensor',
    "broken_step": "the probe did not see the script call a model",
    "compiled_step": "the probe did not see the script call a model with the weights of this file",
    "dropped": "the script dropped it before its end, and built another model",
    "branching": "its code chooses a path by the values of tensors",
    "by_size": "the export did not give the model's own answers at a size of 11",
    "crashing": "the process that traced it was ended by SIGABRT",
}


def check_zoo(user, folder, python, served, refused):
    user.write("zoo.py", (SCRIPTS / "export_zoo.py").read_text())
    user.run(*EXPORTING, "--python", python, "zoo.py", *served, *refused)
    user.wait()
    assert "computeai" not in user.log() and "in the child" not in user.log()
    task = find_task(user)
    copies = {path.stem: catalogue(task, path, folder) for path in task.cwd.glob("*.pt")}
    for name, reason in refused.items():
        interface = read_interface(copies.pop(name))
        assert not interface.ready and reason in interface.lacks[0]
    assert set(copies) >= set(served)
    check_answers([(copy, task.cwd / f"{name}.npz") for name, copy in copies.items()], python)
    return copies


def test_a_checkpoint_gives_its_own_answers_and_not_those_of_the_last_weights(user, tmp_path):
    copies = check_zoo(user, tmp_path, sys.executable, [*SERVED, "sent"], REFUSED)
    assert read_interface(copies["averaged"]).exported == 'Sequential, with the weights under "model"'
    assert read_interface(copies["tokens"]).exported == "Language"
    assert list(map(str, read_interface(copies["with_logits"]).inputs)) == ["rows:float32:-1,4"]
    assert list(map(str, read_interface(copies["tokens"]).inputs)) == ["tokens:int64:-1,-1"]
    export = json.loads((tmp_path / f"tokens.pt{SUFFIX}").read_bytes())
    assert ["tokens", 1, 1, 12] in export["graph"]["limits"]
    # The only numbers that an export holds are the model's constants: no weights, and no rows of the training data.
    steps = json.loads((tmp_path / f"with_logits.pt{SUFFIX}").read_bytes())["graph"]["steps"]
    assert [step["constant"]["shape"] for step in steps if "numbers" in step] == [[4]]


@pytest.mark.heavy
def test_options_in_omegaconf_and_members_of_an_enum_tell_models_apart(user, tmp_path):
    refused = {"changed_hydra": "no state_dict has: options.scale"}
    check_zoo(user, tmp_path, sys.executable, ["with_hydra", "with_members"], refused)


@pytest.mark.heavy
@pytest.mark.parametrize("environment", [".venv-heavy", ".venv-old"])
def test_every_kind_of_model_on_current_and_old_releases(user, tmp_path, environment):
    python = CHECKOUT / environment / "bin/python"
    check_zoo(user, tmp_path, python, SERVED + MORE_SERVED, REFUSED | MORE_REFUSED)
