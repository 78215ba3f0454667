import json
import re

import pytest

from tests.support import causes, resumed_at, until

SMALL_ARRAYS = "MaxArraySize=4"
# Each task notes when it ran, and stays until enough have come to show that the throttle is used in full.
COUNTED = """
    mkdir -p ~/running; touch ~/running/$COMPUTEAI_TASK
    until [ -e ~/full ]; do [ $(ls ~/running | wc -l) -ge $1 ] && touch ~/full; sleep 0.1; done
    sleep 0.5; ls ~/running | wc -l; echo $SLURM_ARRAY_TASK_ID; rm ~/running/$COMPUTEAI_TASK
    """


def states(user, name="job"):
    return [task["state"] for task in user.status(name)["tasks"]]


def test_a_grid_is_one_array_with_its_tasks_ranked(alice, lab):
    options = ["--sweep", "lr=1e-0,3e-1", "--sweep", "epochs=1..3", "--max-parallel", 4, "--gpus", 1]
    (array,) = alice.run(*options, "train.py", "--lr", "{lr}")["slurm_ids"]
    assert "ArrayTaskThrottle=4" in lab.admin("scontrol", "show", "job", array)
    job = alice.wait()
    assert job["counts"] == {"COMPLETED": 6}
    assert (job["tasks"][4]["parameters"], job["tasks"][4]["slurm_ids"]) == (
        {"lr": "3e-1", "epochs": "2"},
        [f"{array}_4"],
    )
    assert alice.status(f"{array}_4")["command"].endswith("train.py --lr 3e-1 --epochs=2")
    assert [len(alice.json("checkpoints", f"job/{task}")) for task in range(6)] == [1, 2, 3, 1, 2, 3]
    best = alice.json("metrics", "job")[0]
    assert (best["job"], best["lr"], best["epochs"], best["loss"]) == ("job/5", "3e-1", "3", 0.1)
    assert "job/0" in alice("logs", "job", status=2).stderr


@pytest.mark.parametrize(("partition", "refused"), [("gpu", False), ("cancel", False), ("cancel", True)])
def test_one_task_over_two_nodes_recovers_alone_and_a_later_job_waits_for_it(alice, lab, partition, refused):
    alice.write("task.sh", "python3 train.py --at 2 & until [ -e ~/go ] || ! kill -0 $! 2>&-; do sleep 0.1; done")
    alice.run("--array", "0-1", "--nodes", 2, "--gpus-per-node", 4, "--partition", partition, "task.sh")
    alice.run("--after", "job", "--partition", "urgent", "--mem", "0", "true", name="all")
    alice.run("--after", "job/1", "true", name="one")
    for task in (0, 1):
        alice.until_logged("waiting", rank=7, name=f"job/{task}")
    victim = alice.status("job/1")
    if refused:
        lab.admin("scontrol", "update", f"JobId={victim['slurm_ids'][0]}", "Requeue=0")
    lab.preempt(victim["attempts"][0]["nodes"])
    victim = alice.wait("job/1")
    assert (causes(victim), resumed_at(victim), len(victim["slurm_ids"])) == (
        ["preempted", "completed"],
        [None, 1],
        1 + refused,
    )
    (attempt,) = alice.wait("one")["attempts"]
    assert attempt["started"] > victim["attempts"][1]["started"]
    assert causes(alice.status("job/0")) == [None] and alice.status("all")["state"] == "PENDING"
    alice.write("../go")
    alice.wait("all")


def test_a_job_after_one_that_fails_never_starts(alice):
    alice.write("gate.sh", "until [ -e ~/go ]; do sleep 0.1; done; [ $COMPUTEAI_ATTEMPT = 2 ]")
    alice.run("gate.sh")
    alice.run("--after", "job", "true", name="next")
    alice.write("../go")
    job = alice.wait("next", "CANCELLED")
    assert (job["cause"], job["attempts"]) == ("dependency", [])
    assert "would never start" in alice("run", "--after", "job", "true", status=2).stderr
    alice("resume", "job")
    alice("resume", "next")
    alice.wait("next")


def test_a_job_that_is_let_go_too_early_goes_back_to_wait(alice, lab):
    alice.write("gate.sh", "until [ -e ~/go ]; do sleep 0.1; done")
    alice.run("gate.sh")
    (slurm_id,) = alice.run("--after", "job", "true", name="next")["slurm_ids"]
    lab.admin("scontrol", "update", f"JobId={slurm_id}", "Dependency=")
    job = until(lambda: len((found := alice.status("next"))["slurm_ids"]) == 2 and found)
    assert (job["state"], job["attempts"]) == ("PENDING", [])
    alice.write("../go")
    alice.wait("next")


def test_failures_are_grouped_and_only_they_are_rerun(alice):
    script = "import os; os.path.exists(os.path.expanduser('~/fixed')) or [1][{n} % 2 * {n}] / ({n} - 2)"
    alice.run("--sweep", "n=0..5", "python", "-c", script)
    job = alice.wait(state="FAILED")
    groups = [(group["tasks"], group["error"].split(":")[0]) for group in job["failures"]]
    assert groups == [("1-5:2", "IndexError"), ("2", "ZeroDivisionError")]
    assert "3 crashed (tasks 1-5:2): IndexError" in alice("status", "job").stdout
    assert "ZeroDivisionError" in alice("why", "job").stdout
    alice.write("../fixed")
    alice("resume", "job", "--failed")
    assert [len(task["attempts"]) for task in alice.wait()["tasks"]] == [1, 2, 2, 2, 1, 2]


def test_tasks_are_cancelled_alone(alice):
    (array,) = alice.run("--array", "1-4%2", "train.py", "--at", 1)["slurm_ids"]
    alice.until_logged("waiting", name="job/2")
    alice.shell("scancel", f"{array}_4")
    alice("cancel", "job/2")
    until(lambda: states(alice) == ["RUNNING", "CANCELLED", "RUNNING", "CANCELLED"])
    alice("cancel", "job")
    until(lambda: alice.shell("squeue", "-h", "--me").stdout == "")
    assert alice.status()["state"] == "CANCELLED"


@pytest.mark.parametrize("throttle", [2, 4])
def test_the_throttle_holds_over_a_split_sweep(own_cluster, throttle):
    alice = own_cluster(accounting=False, extra=SMALL_ARRAYS)
    alice.write("task.sh", COUNTED)
    assert len(alice.run("--array", "0-9", "--max-parallel", throttle, "task.sh", throttle)["slurm_ids"]) == 3
    alice.wait()
    logs = [alice.log(name=f"job/{task}").split() for task in range(10)]
    assert max(int(running) for running, _ in logs) == throttle
    assert [int(index) for _, index in logs] == list(range(10))


def test_an_array_that_waits_its_turn_keeps_the_users_dependency(own_cluster):
    alice = own_cluster(accounting=False, extra=SMALL_ARRAYS)
    (held,) = alice.run("--sbatch=--hold", "true", name="held")["slurm_ids"]
    options = ["--array", "0-7", "--max-parallel", 1, f"--sbatch=--depend=afterok:{held}"]
    first, second = alice.run(*options, "true")["slurm_ids"]
    dependency = alice.lab.job(second)["Dependency"]
    assert f"afterok:{held}" in dependency and f"afterany:{first}" in dependency


def test_a_pack_goes_on_with_the_task_that_was_interrupted(alice, lab):
    options = ["--sweep", "at=-1,2,-1,0,-1", "--pack", 5, "--time", "10m", "--sbatch", "--nodelist=n1"]
    (array,) = alice.run(*options, "train.py")["slurm_ids"]
    alice.until_logged("waiting", name="job/1")
    assert states(alice) == ["COMPLETED", "RUNNING", "PENDING", "PENDING", "PENDING"]
    assert lab.job(f"{array}_0")["TimeLimit"] == "00:50:00"
    lab.preempt("n1")
    alice.until_logged("waiting", name="job/3")
    alice("cancel", "job/3")
    tasks = alice.wait(state="CANCELLED")["tasks"]
    assert list(map(causes, tasks)) == [
        ["completed"],
        ["preempted", "completed"],
        ["completed"],
        ["cancelled"],
        ["completed"],
    ]


def test_a_sweep_past_the_submit_limit_is_told_what_fits(own_cluster):
    alice = own_cluster(extra="AccountingStorageEnforce=limits")
    alice.lab.admin("sacctmgr", "-i", "add", "account", "ml")
    alice.lab.admin("sacctmgr", "-i", "add", "user", "alice", "account=ml", "MaxSubmitJobs=5")
    until(lambda: alice("run", "--sbatch", "--hold", "true", status=None).returncode == 0)
    refusal = alice("run", "--sweep", "n=1..10", "true", status=2).stderr
    assert "You may have 5 jobs submitted, and have 1" in refusal and "Try: --pack 3" in refusal
    alice.run("--sweep", "n=1..10", "--pack", 3, "true")
    assert alice.wait()["counts"] == {"COMPLETED": 10}


@pytest.mark.heavy
def test_resume_submits_the_parts_that_were_refused(own_cluster):
    """The cluster's own table of jobs is nearly full, which no user can know."""
    alice = own_cluster(accounting=False, extra=f"{SMALL_ARRAYS}\nMaxJobCount=12\nMinJobAge=2\nMessageTimeout=2")
    alice.lab.admin("scontrol", "update", "PartitionName=gpu", "State=DOWN")
    alice.lab.admin("scontrol", "update", "PartitionName=spot", "State=DOWN")
    filler = alice.lab.admin("sbatch", "--parsable", "--partition=spot", "--array=0-3", "--chdir=/", "--wrap=true")
    message = alice("run", "--name", "job", "--sweep", "n=1..11", "true", status=None).stderr
    assert "Submitted: tasks 0-3," in message or "Submitted: tasks 0-7," in message, message
    first_missing = int(re.search(r"Not submitted: tasks (\d+)-10", message)[1])
    assert states(alice) == ["PENDING"] * first_missing + ["FAILED"] * (11 - first_missing)
    alice.lab.admin("scancel", filler)
    alice.lab.admin("scontrol", "update", "PartitionName=gpu", "State=UP")
    until(lambda: alice.lab.admin("squeue", "-h", "--states=all") == "")
    alice("resume", "job")
    assert [len(task["attempts"]) for task in alice.wait()["tasks"]] == [1] * 11


def test_a_large_sweep_writes_no_more_files_and_its_status_is_one_query(alice, lab):
    counts = []
    for name, size in (("small", 10), ("large", 5000)):
        alice.run("--sbatch", "--hold", "--sweep", f"n=1..{size}", "true", name=name)
        counts.append(len(list(alice.folder("job", name).rglob("*"))))
    assert counts[0] == counts[1]
    (cache,) = alice.scratch.rglob("queue.json")
    cache.unlink()
    before = lab.queries()
    job = json.loads(alice("status", "large", "--json").stdout)
    assert (job["counts"], len(job["slurm_ids"]), lab.queries() - before) == ({"PENDING": 5000}, 5, 1)


def test_scattered_tasks_past_the_length_of_an_array_option(own_cluster):
    alice = own_cluster(accounting=False, extra="MaxArraySize=100000")
    scattered = ",".join(str(n * 30 + n * n % 7) for n in range(1500))
    alice.run("--sbatch=--hold", "--array", scattered, "true")
    assert alice.status()["counts"] == {"PENDING": 1500}
    assert "1,500 pending" in alice("jobs").stdout
