"""Jobs, sweeps and queries from Python, as local processes."""

import asyncio
import os
import pickle
import shutil
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas
import pytest

from computeai_hpc import ComputeAIError, InputError, JobFailedError, WaitTimeoutError
from tests.support import all_bytes, until


def test_a_job_through_a_timeout_a_cancel_and_a_resume(cluster, user):
    user.write("conf/job.toml", 'name = "filed"\nscript = "train.py"\nargs = "--at 2"')
    user.configure('[defaults]\nretries = 3\ntime = "1h"')
    job = cluster.run(Path("conf/job.toml"), ["--lr", 0.5], time="2h")
    until(lambda: "waiting" in job.logs())
    with pytest.raises(TimeoutError, match="filed is still RUNNING") as caught:
        job.wait(0.2)
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), WaitTimeoutError)
    assert job.status().resources.seconds == 7200
    assert cluster.query("select state, lr, epochs, loss from results") == [
        {"state": "RUNNING", "lr": 0.5, "epochs": 4, "loss": 0.25}
    ]
    assert cluster.jobs(active=True) == [job] == [pickle.loads(pickle.dumps(cluster)).job("filed")]

    job.cancel()
    assert job.wait() == job.state == "CANCELLED"
    job.resume("--epochs 3")
    assert job.wait("2m", check=True) == "COMPLETED"
    assert "starting at 2" in job.logs(attempt=2) and "starting at 0" not in job.logs(attempt=2)
    assert job.metrics() == user.json("metrics", "filed")
    assert list(pandas.DataFrame(job.metrics())["loss"]) == [0.5, 0.25, 0.1667]
    assert [checkpoint.epoch for checkpoint in job.checkpoints()] == [0, 1, 2]
    assert job.model().reference == "filed@1" and job.tasks() == [job] == [job.best()]

    again = job.rerun(["--lr", 0.25, "--at", 9], same_code=True, unset="time")
    assert (again.name, again.wait(), again.model().reference) == ("filed-2", "COMPLETED", "filed@2")
    assert ("0.5", "0.25") in [(pair.a, pair.b) for pair in job.diff(again).arguments]
    assert [path.name for path in again.get("*_2.pt").rglob("*.pt")] == ["epoch_2.pt"]
    assert job.model().reference == "filed@1" == cluster.models.show(job).reference
    tuned = cluster.run("echo", "{job.model}", model=job, after=again)
    assert tuned.wait() == "COMPLETED" and tuned.logs().strip() == job.model().path
    tuned.remove()

    fork = cluster.run("train.py", name="fork", from_=job)
    assert fork.wait() == "COMPLETED" and "starting at 3" in fork.logs()
    ancestry = [tuple(row.values()) for row in cluster.query("select rerun_of, fork_of from jobs order by name")]
    assert ancestry == [(None, None), ("filed", None), (None, "filed")]

    fork.remove()
    again.remove()
    job.remove()
    assert cluster.jobs() == cluster.query("select * from jobs") == []
    with pytest.raises(InputError, match="there is no job"):
        job.logs()


def test_a_sweep_from_a_notebook(cluster, monkeypatch):
    async def cell():
        sweep = cluster.run("train.py", "--epochs 2", name="lr", sweep={"lr": [0.5, 0.1], "file": ["a, b.pt"]})
        sweep.wait(check=True)
        return sweep

    monkeypatch.setenv("PATH", "/usr/bin:/bin")  # A kernel's environment has not been activated.
    sweep = asyncio.run(cell())
    assert sweep.status().command.startswith(os.path.dirname(sys.executable))
    assert [task.parameters for task in sweep.tasks()] == [{"lr": lr, "file": "a, b.pt"} for lr in (0.5, 0.1)]
    assert sweep.best("loss") == cluster.job("lr/1") and sweep.best("loss:max").name == "lr/0"
    ranking = pandas.DataFrame(sweep.metrics(sort="loss"))
    assert list(ranking["lr"]) == [0.1, 0.5] and list(ranking["loss"]) == [0.05, 0.25]
    curves = pandas.DataFrame(sweep.metrics(by="epoch"))
    assert curves.pivot(index="epoch", columns="lr", values="loss").loc[1, 0.5] == 0.25
    with pytest.raises(InputError, match="lr has 2 tasks"):
        sweep.logs()
    with pytest.raises(InputError, match='no metric "los"'):
        sweep.best("los:min")
    with pytest.raises(InputError, match="one of epoch, step"):
        sweep.metrics(by="day")


def test_a_search_ranks_by_its_goal(cluster):
    search = cluster.run("train.py", sweep={"lr": "log:1e-5..1e-2"}, trials=3, goal="loss:max")
    search.wait(check=True)
    drawn = sorted(task.parameters["lr"] for task in search.tasks())
    assert 1e-5 <= drawn[0] < drawn[-1] <= 1e-2
    assert search.best().name == search.metrics()[0]["job"]
    assert search.best().parameters == {"lr": drawn[-1]}
    assert [row["lr"] for row in cluster.query("select lr from results order by lr")] == drawn


@pytest.mark.heavy
def test_a_stopped_task_is_no_failure_and_can_be_resumed(cluster):
    options = {"sweep": {"lr": [1, 2, 3, 4, 5]}, "goal": "loss", "stop_after": 2, "max_parallel": 1}
    search = cluster.run("train.py", "--epochs 20 --seconds 0.3", **options)
    search.wait(check=True)
    last = search.tasks()[-1]
    assert last.wait() == "STOPPED" and search.best().parameters == {"lr": 1}
    assert cluster.query("select state from results where lr = 5") == [{"state": "STOPPED"}]
    last.resume(stopped=True)
    assert last.wait() == "COMPLETED"
    assert cluster.query("select state, epoch from results where lr = 5") == [{"state": "COMPLETED", "epoch": 19}]


def test_a_value_that_is_not_drawn_yet_is_missing(cluster):
    options = {"sweep": {"lr": "log:1e-5..1e-2"}, "trials": 2, "sampler": "tpe", "goal": "loss", "max_parallel": 1}
    search = cluster.run("train.py", "--at 0", **options)
    assert search.tasks()[1].parameters == {}
    assert cluster.query("select * from parameters where name = 'lr' and job = ?", [search.tasks()[1]]) == []


def test_a_logged_value_does_not_mix_with_the_parameter_of_its_name(cluster):
    code = "print('epoch 1 loss=1.0'); print('epoch 2 loss=0.5 lr=0.001')"
    sweep = cluster.run(["python", "-c", code], sweep={"lr": [0.1]})
    sweep.wait(check=True)
    assert [(row.get("lr"), row["given_lr"]) for row in sweep.metrics(by="epoch")] == [(None, 0.1), (0.001, 0.1)]
    assert [(row["lr"], row["last_lr"]) for row in sweep.metrics()] == [(0.1, 0.001)]


def test_threads_share_a_cluster(cluster):
    def run(number):
        job = cluster.run(["sh", "-c", 'echo "said $0"; exit $0', number], name=f"job-{number}")
        return job.wait(), job.logs()

    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(run, range(3)))
    assert results == [("COMPLETED", "said 0\n"), ("FAILED", "said 1\n"), ("FAILED", "said 2\n")]
    failed = cluster.job("job-2")
    with pytest.raises(JobFailedError, match=r"job-2: FAILED(.|\n)*said 2"):
        failed.wait(check=True)
    assert "said 2" in failed.why() and failed.metrics() == []
    for ask in (failed.model, failed.best):
        with pytest.raises(ComputeAIError, match=r"no model|no task has reported"):
            ask()


def test_datasets(cluster, user):
    user.write("flowers/a.txt", "one")
    first = cluster.datasets.add(Path("flowers"))
    user.write("flowers/a.txt", "two")
    assert cluster.datasets.add("flowers", only="*.txt").reference == "flowers@2"
    cluster.datasets.alias(first, "old")
    assert (cluster.datasets.get("flowers@old", "copy") / "a.txt").read_text() == "one"
    cluster.datasets.remove(first)
    assert [item.version for item in cluster.datasets.list("flowers")] == [2]
    assert "cat" in cluster.dry_run("cat", data=cluster.datasets.show("flowers")) and cluster.jobs() == []


def test_a_fault_of_the_disk_is_our_error(cluster, user, monkeypatch):
    monkeypatch.setenv("COMPUTEAI_WORKSPACE", str(user.project / "train.py/workspace"))
    with pytest.raises(ComputeAIError, match="Not a directory"):
        cluster.run("train.py")


SCRIPT = """
import argparse, os
parser = argparse.ArgumentParser()
parser.add_argument("-b", "--batch-size", type=int, default=8)
parser.add_argument("--amp", action="store_true")
parser.add_argument("--api-key", default=os.environ["API_KEY"])
parser.add_argument("--note")
parser.add_argument("--password")
parser.add_argument("data")
parser.parse_args()
os.makedirs("my logs")
open("my logs/metrics.csv", "w").write("epoch,val_loss\\n1,0.5\\n2,0.25\\n3,0.4\\n")
"""


def test_a_query_follows_the_files(cluster, user, monkeypatch):
    monkeypatch.setenv("API_KEY", "hunter2")
    user.write("fit.py", SCRIPT)
    job = cluster.run("fit.py", ["--note", "=1+1", "--password", "hunter3", "--amp", "data/"], name="fit")
    job.wait(check=True)
    assert {tuple(row.values()) for row in cluster.query("select name, value, source from parameters")} == {
        ("note", "=1+1", "given"),
        ("password", "(hidden)", "given"),
        ("amp", 1, "given"),
        ("batch_size", 8, "seen"),
        ("data", "data/", "seen"),
    }
    assert "hunter" not in str(cluster.query("select * from jobs"))
    assert b"hunter2" not in all_bytes(job.status().folders["job"])
    assert user("query", "select note, -1 as n from results", "--csv").stdout == "note,n\n'=1+1,-1\n"

    def ask():
        return [tuple(row.values()) for row in cluster.query("select value, lowest, highest from metrics")]

    log = Path(job.status().folders["work"], "my logs/metrics.csv")
    assert ask() == [(0.4, 0.25, 0.5)]
    (index,) = user.scratch.glob("computeai-*/*.db")
    until(lambda: ask() and b"val_loss" in index.read_bytes())
    written = log.stat().st_mtime
    log.write_text("epoch,val_loss\n1,0.125\n")
    os.utime(log, (written + 0.001, written + 0.001))
    assert ask() == [(0.125, 0.125, 0.125)]
    shutil.rmtree(index.parent)
    assert ask() == [(0.125, 0.125, 0.125)]
    log.unlink()
    assert ask() == []
    Path(job.status().folders["job"], "spec.json").unlink()
    assert cluster.query("select name, state from jobs") == [{"name": "fit", "state": "UNKNOWN"}]


def test_the_options_of_click_are_seen_and_those_of_a_tool_are_not(cluster, user):
    user.write("fit.py", "import click\nclick.command()(click.option('--depth', default=3)(lambda depth: None))()")
    cluster.run(["sh", "-c", "python -m calendar 2020 && python fit.py"]).wait(check=True)
    assert cluster.query("select name, value from parameters") == [{"name": "depth", "value": 3}]


def test_a_service_of_ones_own(cluster):
    service = cluster.serve(args="python -m http.server --bind 127.0.0.1 {port}", name="files", health="/")
    service.wait(120)
    request = urllib.request.Request(service.status().url, headers={"Authorization": f"Bearer {service.create_key()}"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
        assert b"train.py" in answer.read()
    with pytest.raises(InputError, match="takes no tensors"):
        cluster.deployment("files").predict([1])
    service.stop()
    with pytest.raises(ComputeAIError, match="files is STOPPED"):
        service.wait()
    service.remove()
    assert cluster.deployments() == []


@pytest.mark.heavy
def test_a_job_serves_its_own_model_and_not_its_reruns(cluster, user):
    from tests.models import WEIGHTS, linear_onnx
    from tests.serving.support import X, with_triton

    with_triton(user)
    for scale in (1, 2):
        user.write(f"{scale}.onnx", linear_onnx(scale).SerializeToString())
    user.write("export.py", "import os, shutil, sys\nshutil.copy(sys.argv[2], os.environ['JOB_OUTPUT_DIR'])")
    job = cluster.run("export.py", "--file 1.onnx", name="net")
    job.wait(check=True)
    again = job.rerun("--file 2.onnx")
    again.wait(check=True)
    assert again.model().reference == "net@2"
    assert cluster.models.add(job, "copy").reference == "copy@1"
    served = cluster.serve(job)
    served.wait(200)
    assert (served.predict(pandas.DataFrame(X))["y"] == X @ WEIGHTS).all()
