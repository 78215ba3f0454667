"""The probe sees each library's saves and loads, and undoes a save that is cut short."""

import shutil
import subprocess

import pytest

from tests.runtime.resuming.support import interrupt, interrupted, start
from tests.runtime.resuming.test_probe import trains
from tests.support import CHECKOUT

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(900)]

# Each library's lines define put(), take() and `weight`. The third save stops before its last file.
SAVES_OVER = """
    import torch
    {library}
    step = 0
    for step in (1, 2, 3) * (ATTEMPT == 1):
        train(step)
        put()
    take(given()[0])
    print("loaded", float(weight()))
    """
MODEL = """
    model = torch.nn.Linear(1, 1, bias=False)
    optimizer = torch.optim.Adam(model.parameters(), 0)
    weight = model.weight.detach

    def train(step):
        weight().fill_(step)
        model(torch.ones(1)).backward()
        optimizer.step()
    """
LIBRARIES = {
    "Accelerate": """
    import accelerate

    class Pause:
        state_dict = lambda self: step == 3 and pause() or {}
        load_state_dict = lambda self, state: None

    accelerator = accelerate.Accelerator(cpu=True)
    accelerator.register_for_checkpointing(Pause())
    model, optimizer = accelerator.prepare(model, optimizer)
    put, take = lambda: accelerator.save_state("state"), accelerator.load_state
    """,
    "distributed checkpoints": """
    import torch.distributed.checkpoint as dcp

    class Pausing(dcp.FileSystemWriter):
        def finish(self, metadata, results):
            step == 3 and pause()
            super().finish(metadata, results)

    put = lambda: dcp.save(model.state_dict(), storage_writer=Pausing("state"))
    take = lambda path: dcp.load(model.state_dict(), checkpoint_id=path)
    """,
}


def python(release):
    return ["--python", CHECKOUT / f".venv-{release}/bin/python"]


@pytest.mark.parametrize("release", ["heavy", "old"])
@pytest.mark.parametrize("library", LIBRARIES)
def test_a_folder_that_is_saved_over_comes_back(user, library, release):
    job = interrupted(user, SAVES_OVER.format(library=MODEL + LIBRARIES[library]), *python(release))
    assert "loaded 2.0" in user.log() and "probe leaves" not in user.log()
    assert job["attempts"][1]["origin"] == "from state" and job["attempts"][1]["put_back"]


@pytest.mark.parametrize("release", ["heavy", "old"])
def test_pytorchs_save_is_given_to_the_scripts_option(user, release):
    job = interrupted(user, trains(), *python(release))
    assert job["attempts"][1]["origin"] == "from mnist_cnn.pt" and user.log().count("loss=") == 6


def test_a_compiled_optimizer_is_compiled_once(user):
    script = """
        import torch
        from torch._dynamo.utils import counters
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.Adam(model.parameters())
        step = torch.compile(lambda: optimizer.step(), backend="eager")
        for _ in range(5):
            model(torch.ones(2)).backward()
            step()
        print("graphs", counters["stats"]["unique_graphs"], sum(counters["graph_break"].values()))
        """
    for name in ("probe", "no-probe"):
        start(user, script, "--wait", f"--{name}", *python("heavy"), name=name)
    assert user.log(name="probe").splitlines()[-1] == user.log(name="no-probe").splitlines()[-1]


def test_deepspeed_is_resumed_by_a_tag_of_any_name(user):
    script = """
        import argparse, deepspeed, torch
        parser = argparse.ArgumentParser()
        parser.add_argument("--resume")
        resume = parser.parse_args().resume
        model = torch.nn.Linear(2, 1)
        settings = {"train_batch_size": 2, "zero_optimization": {"stage": 1}}
        engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.Adam(model.parameters()), config=settings)
        if resume:
            engine.load_checkpoint(*os.path.split(resume))
        while engine.global_steps < 4:
            engine.backward(engine(torch.ones(1, 2)).sum())
            engine.step()
            print("trained", engine.global_steps)
            engine.save_checkpoint("saves", tag=f"after{engine.global_steps}", save_latest=False)
            if engine.global_steps == 2:
                torch.distributed.barrier()
                pause()
        """
    job = interrupted(user, script, "--ntasks", 2, *python("heavy"))
    assert job["attempts"][1]["origin"] == "from after2" and user.log().count("trained") == 4


@pytest.mark.parametrize("checkpointer", ["ocp.StandardCheckpointer()", "ocp.PyTreeCheckpointer()"])
def test_orbax_is_seen_with_its_optimizer(user, checkpointer):
    script = f"""
        import argparse, numpy, orbax.checkpoint as ocp
        parser = argparse.ArgumentParser()
        parser.add_argument("--resume")
        resume = parser.parse_args().resume
        checkpointer = {checkpointer}
        for step in (1, 2) * (ATTEMPT == 1):
            state = {{"params": numpy.array([step]), "opt_state": numpy.ones(1)}}
            checkpointer.save(os.path.expanduser("~/state"), state, force=True)
        getattr(checkpointer, "wait_until_finished", list)()
        pause()
        print("loaded", checkpointer.restore(resume)["params"])
        """
    job = interrupted(user, script, *python("heavy"))
    assert "loaded [2]" in user.log() and job["attempts"][1]["origin"] == "from state"
    assert job["attempts"][1]["set_aside"] == [] and "probe leaves" not in user.log()


def test_a_keras_file_that_is_saved_over_comes_back(user):
    script = """
        import keras
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
        for step in (1, 2) * (ATTEMPT == 1):
            model.weights[0].assign([[step]])
            model.save_weights("anything.weights.h5")
        if ATTEMPT == 1:
            os.truncate("anything.weights.h5", 900)
        pause()
        model.load_weights(given()[0])
        print("loaded", model.get_weights()[0])
        """
    assert interrupted(user, script, *python("heavy"))["attempts"][1]["origin"] == "from anything.weights.h5"
    assert "loaded [[1.]]" in user.log()


def test_python_3_8_is_enough(user):
    micromamba = shutil.which("micromamba") or pytest.skip("needs micromamba")
    create = [micromamba, "create", "--yes", "--quiet", "--channel", "conda-forge", "--prefix", user.home / "old"]
    subprocess.run([*create, "python=3.8"], check=True)
    script = """
        import argparse, importlib, pathlib, pkgutil, computeai_probe
        for module in pkgutil.walk_packages(computeai_probe.__path__, "computeai_probe."):
            try:
                importlib.import_module(module.name)
            except ModuleNotFoundError as error:
                # The modules that trace a model are loaded only beside PyTorch. Their syntax has been read by now.
                assert error.name == "torch" and module.name.startswith("computeai_probe.export.")
        argparse.ArgumentParser().parse_args()
        if not pathlib.Path("last.pkl").exists():
            save(1, "last.pkl")
            save(2, "last.pkl")
            save(3, "last.pkl", whole=False)
            pause()
        print(sys.version_info[:2], load("last.pkl"))
        """
    start(user, script, "--python", user.home / "old/bin/python")
    interrupt(user)
    assert user.wait()["attempts"][1]["origin"] == "from last.pkl" and user.log() == "pausing\n(3, 8) 2\n"
