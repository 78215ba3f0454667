"""hydra/launcher=computeai, with real Hydra."""

import re
import sys

import pytest

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.executor.multirun import make_labels
from computeai_hpc.jobs.status.job_list import JobList
from tests.support import CHECKOUT, causes, until

APP = """
    import os, pathlib, time
    import hydra
    from hydra.core.config_store import ConfigStore

    ConfigStore.instance().store("config", {"lr": 0.1, "task": "", "gate": ""})

    @hydra.main(config_name="config", version_base=None)
    def main(config):
        while config.gate and not pathlib.Path.home().joinpath(config.gate).exists():
            time.sleep(0.1)
        print(f"epoch 0 loss={1 / config.lr}")
        return 1 / config.lr

    if __name__ == "__main__":
        main()
    """
# Like Optuna's, this sweeper chooses each batch by the results so far, and goes on after a failed job.
SWEEPER = """
    from hydra.core.config_store import ConfigStore
    from hydra.core.plugins import Plugins
    from hydra.plugins.sweeper import Sweeper

    class ClimbingSweeper(Sweeper):
        def setup(self, **given):
            self.launcher = Plugins.instance().instantiate_launcher(**given)

        def sweep(self, arguments):
            failed, passed = self.launcher.launch([["lr=0"], ["lr=4"]], 0)
            (last,) = self.launcher.launch([[f"lr={passed.return_value}"]], 2)
            print("results:", failed.status.name, type(failed._return_value).__name__, last.return_value)

    node = {"_target_": "hydra_plugins.climbing.ClimbingSweeper"}
    ConfigStore.instance().store(group="hydra/sweeper", name="climbing", node=node)
    """
NO_WAIT = "hydra.launcher.wait=false"


def multirun(user, *overrides, **options):
    user.write("app.py", APP)
    python = f"{user.lab.tool}/bin/python" if user.lab else sys.executable
    return user.shell(python, "app.py", "--multirun", "hydra/launcher=computeai", *overrides, **options)


@pytest.fixture(params=["1.4", pytest.param("1.3", marks=pytest.mark.heavy)])
def hydra_user(request, alice, lab):
    """Has one of Hydra's releases. The older one is that of the heavy environment."""
    if request.param == "1.3":
        (packages,) = (CHECKOUT / ".venv-heavy").glob("lib/*/site-packages")
        older = alice.write("../older/empty").parent
        for name in ("hydra", "omegaconf", "antlr4"):
            alice.shell("cp", "-r", lab.checkout / packages.relative_to(CHECKOUT) / name, older)
        alice.environ["PYTHONPATH"] = str(older)
    version = alice.shell(f"{lab.tool}/bin/python", "-c", "import hydra; print(hydra.__version__)").stdout
    assert version.startswith(request.param)
    return alice


def test_labels_are_the_apps_own_overrides_as_plain_text():
    first = ["lr=1e-3", "+db@source=my_sql", "++net.sizes=[1,2]", "note='a, b=c'", "hydra.job.chdir=true"]
    second = ["lr=007", "~db", "hydra/launcher=computeai", "lr=2"]
    assert make_labels([first, second]) == {
        "lr": ["1e-3", "2"],
        "db@source": ["my_sql", ""],
        "net.sizes": ["[1,2]", ""],
        "note": ["a, b=c", ""],
        "db": ["", "~"],
    }


def test_a_multirun_returns_once_queued_and_shows_its_overrides_and_its_failures(hydra_user):
    user = hydra_user
    launcher = [NO_WAIT, "hydra.launcher.gpus_per_node=1", "hydra.launcher.tasks_per_gpu=3"]
    said = multirun(user, *launcher, "lr=2,4,0", "task='{lr}'", "gate=go", "+wandb.api_key=abc").stdout
    assert "computeai status app" in said
    until(lambda: user.status("app")["counts"] == {"RUNNING": 3})
    user.write("../go")
    job = user.wait("app", "FAILED")
    assert list(map(causes, job["tasks"])) == [["completed"], ["completed"], ["crashed"]]
    assert len({task["slurm_ids"][0] for task in job["tasks"]}) == 1
    assert job["tasks"][1]["parameters"] == {"lr": "4", "task": "{lr}", "gate": "go", "wandb.api_key": "(hidden)"}
    assert "ZeroDivisionError" in job["failures"][0]["error"]
    assert "submit it again from your program" in user("why", "app/2").stdout
    assert "TASK STATE ATTEMPTS lr task gate" in " ".join(user("status", "app").stdout.split())
    best = user.json("metrics", "app")[0]
    assert (best["job"], best["lr"], best["loss"]) == ("app/1", "4", 0.25)


def test_a_sweeper_that_needs_results_gets_them_and_cannot_go_without(user):
    user.write("hydra_plugins/climbing.py", SWEEPER)
    refusal = multirun(user, "hydra/sweeper=climbing", NO_WAIT, status=1).stderr
    assert "wait=false cannot be used with ClimbingSweeper" in refusal and "Traceback" not in refusal
    assert not user.json("jobs")
    assert "results: FAILED ZeroDivisionError 4.0" in multirun(user, "hydra/sweeper=climbing").stdout
    assert user.status("app")["counts"] == {"FAILED": 1, "COMPLETED": 1}
    assert user.status("app-2")["parameters"] == {"lr": "0.25"}
    assert [row.parameters for row in JobList(Site(user.environ)).tasks("app")] == ["lr=0", "lr=4"]
    found = user.json("query", "select job, name, value from parameters order by value")
    assert [tuple(row.values()) for row in found] == [("app/0", "lr", 0), ("app-2", "lr", 0.25), ("app/1", "lr", 4)]
    assert re.search(r"^  lr +4 +0.25$", user("diff", "app/1", "app-2").stdout, re.M)


def test_batches_are_not_all_queued_at_once(user):
    refusal = multirun(user, NO_WAIT, "hydra.sweeper.max_batch_size=2", "lr=1,2,3", status=1).stderr
    assert "hydra.launcher.array_parallelism=2" in refusal
