"""--tasks-per-gpu: several tasks of a sweep at once in one allocation."""

import os
import signal
from pathlib import Path

import pytest

from tests.support import causes, resumed_at, until

# Each task says what it was given, and then waits for a file that holds its exit status.
GATED = """
    echo gpu=$CUDA_VISIBLE_DEVICES job=$SLURM_JOB_ID port=$MASTER_PORT threads=$OMP_NUM_THREADS \\
        grow=$TF_FORCE_GPU_ALLOW_GROWTH preallocate=$XLA_PYTHON_CLIENT_PREALLOCATE output=$JOB_OUTPUT_DIR
    echo restarts=$SLURM_RESTART_COUNT waiting
    gate=~/go-$COMPUTEAI_TASK-$COMPUTEAI_ATTEMPT
    until [ -s $gate ]; do sleep 0.1; done
    exit $(cat $gate)
    """


def start_gated(user, tasks, at_once, *options):
    user.write("task.sh", GATED)
    submitted = user.run("--array", f"0-{tasks - 1}", "--gpus", 1, "--tasks-per-gpu", at_once, *options, "task.sh")
    until_waiting(user, range(at_once))
    return submitted


def until_waiting(user, tasks, attempt=1):
    for task in tasks:
        user.until_logged("waiting", attempt, name=f"job/{task}")


def let_go(user, task, status=0, attempt=1):
    user.write(f"../go-{task}-{attempt}", str(status))


def states(user):
    return [task["state"] for task in user.status()["tasks"]]


def given_to(user, task):
    return dict(word.split("=") for word in user.log(name=f"job/{task}").split() if "=" in word)


def find_supervisor(user, task):
    """Return the pid of one task's supervisor."""
    ending = f"\0supervise\0{user.folder('job')}\0{1}\0{0}\0{task}\0".encode()
    (pid,) = (path.parent.name for path in Path("/proc").glob("[0-9]*/cmdline") if read(path).endswith(ending))
    return int(pid)


def read(path):
    try:
        return path.read_bytes()
    except OSError:
        return b""


def test_without_slurm_each_task_ends_alone_and_the_next_takes_its_place(user):
    start_gated(user, 5, 3, "--retries", 1, "--cpus-per-task", 7, "--env", "TF_FORCE_GPU_ALLOW_GROWTH=false")
    assert states(user) == ["RUNNING"] * 3 + ["PENDING"] * 2
    given = [given_to(user, task) for task in range(3)]
    assert len({one["port"] for one in given}) == len({one["output"] for one in given}) == 3
    assert (given[0]["threads"], given[0]["grow"], given[0]["preallocate"]) == ("2", "false", "false")
    let_go(user, 0, status=3)
    until_waiting(user, [0], attempt=2)
    user("cancel", "job/1")
    until_waiting(user, [3])
    assert states(user) == ["RUNNING", "CANCELLED", "RUNNING", "RUNNING", "PENDING"]
    let_go(user, 0, status=3, attempt=2)
    for task in (2, 3, 4):
        let_go(user, task)
    tasks = user.wait(state="FAILED")["tasks"]
    assert list(map(causes, tasks)) == [["crashed", "crashed"], ["cancelled"], *[["completed"]] * 3]


def test_without_slurm_a_killed_supervisor_a_requeue_and_a_cancel_reach_the_right_tasks(user):
    start_gated(user, 4, 2)
    os.kill(find_supervisor(user, 0), signal.SIGKILL)
    until_waiting(user, [2])
    user("requeue", "job")
    until_waiting(user, [1, 2], attempt=2)
    user("cancel", "job")
    until(lambda: all(None not in causes(task) for task in user.status()["tasks"]))
    found = list(map(causes, user.status()["tasks"]))
    assert found == [["lost"], ["requeued", "cancelled"], ["requeued", "cancelled"], []]


@pytest.mark.parametrize("waits_for_return", [False, pytest.param(True, marks=pytest.mark.heavy)])
def test_tasks_share_one_gpu_and_a_preemption_brings_back_only_the_unfinished(alice, lab, waits_for_return):
    submitted = start_gated(alice, 5, 5, "--cpus-per-task", 10, "--sbatch=--nodelist=n1")
    given = [given_to(alice, task) for task in range(5)]
    assert len({(one["gpu"], one["job"]) for one in given}) == 1 and given[0]["gpu"].isdecimal()
    assert len({one["port"] for one in given}) == 5
    assert (given[0]["threads"], given[0]["grow"]) == ("2", "true")
    let_go(alice, 0)
    let_go(alice, 1, status=3)
    alice("cancel", "job/2")
    until(lambda: states(alice) == ["COMPLETED", "FAILED", "CANCELLED", "RUNNING", "RUNNING"])
    for task in (3, 4):
        let_go(alice, task, attempt=2)
    lab.preempt("n1")
    until(lambda: lab.job(f"{submitted['slurm_ids'][0]}_0")["Restarts"] == "1")
    assert [causes(task)[0] for task in alice.status()["tasks"]][3:] == ["preempted", "preempted"]
    # Slurm holds a requeued job for a while.
    if not waits_for_return:
        return
    tasks = alice.wait(state="FAILED")["tasks"]
    assert list(map(causes, tasks)) == [["completed"], ["crashed"], ["cancelled"], *[["preempted", "completed"]] * 2]
    assert given_to(alice, 3)["restarts"] == given_to(alice, 4)["restarts"] == "1"


@pytest.mark.heavy
@pytest.mark.parametrize(("partition", "refused"), [("spot", False), ("cancel", False), ("cancel", True)])
def test_a_preemption_without_grace_resumes_the_running_tasks_and_then_starts_the_rest(alice, lab, partition, refused):
    options = ["--sweep", "at=2,2,2,-1", "--tasks-per-gpu", 3, "--pack", 2, "--gpus", 1, "--time", "10m"]
    (array,) = alice.run(*options, "--partition", partition, "--sbatch=--nodelist=n1", "train.py")["slurm_ids"]
    until_waiting(alice, range(3))
    assert lab.job(f"{array}_0")["TimeLimit"] == "00:20:00"
    if refused:
        lab.admin("scontrol", "update", f"JobId={array}_0", "Requeue=0")
    lab.preempt("n1")
    job = alice.wait()
    assert list(map(causes, job["tasks"])) == [*[["preempted", "completed"]] * 3, ["completed"]]
    assert list(map(resumed_at, job["tasks"])) == [*[[None, 1]] * 3, [None]]
    assert len(job["slurm_ids"]) == 1 + refused
    assert lab.job(f"{job['slurm_ids'][-1]}_0")["Restarts"] == ("0" if refused else "1")


@pytest.mark.heavy
def test_the_end_of_one_step_is_not_taken_for_a_neighbours(alice, lab):
    (array,) = start_gated(alice, 4, 4, "--retries", 1, "--sbatch=--nodelist=n1")["slurm_ids"]
    launcher = lab.process("n1", f"launch {alice.folder('job')}/tasks/0/")
    os.kill(launcher, signal.SIGKILL)
    os.kill(find_supervisor(alice, 1), signal.SIGKILL)
    until(lambda: states(alice) == ["PENDING", "PENDING", "RUNNING", "RUNNING"])
    for task in (0, 1):
        let_go(alice, task, attempt=2)
    for task in (2, 3):
        let_go(alice, task)
    assert list(map(causes, alice.wait()["tasks"])) == [*[["lost", "completed"]] * 2, *[["completed"]] * 2]
    assert lab.job(f"{array}_0")["Restarts"] == "1"


@pytest.mark.heavy
def test_a_requeue_interrupts_each_task_once_and_an_scancel_ends_them_all(alice, lab):
    (array,) = start_gated(alice, 3, 2, "--pack", 2)["slurm_ids"]
    alice("requeue", "job")
    until_waiting(alice, range(2), attempt=2)
    alice.shell("scancel", array)
    until(lambda: alice.shell("squeue", "-h", "--me").stdout == "")
    assert list(map(causes, alice.wait(state="CANCELLED")["tasks"])) == [*[["requeued", "cancelled"]] * 2, []]
    assert (lab.job(f"{array}_0")["JobState"], lab.job(f"{array}_0")["Restarts"]) == ("CANCELLED", "1")


@pytest.mark.heavy
@pytest.mark.parametrize("limits", [("--time", "25s"), ("--time", "5m", "--time-min", "1m")])
def test_the_time_limit_brings_back_the_tasks_that_have_more_to_do(alice, lab, limits):
    options = ["--sweep", "at=2,-1,2", "--tasks-per-gpu", 3, "--gpus", 1, "--total-time", "20m", "--save-time", "5s"]
    (array,) = alice.run(*options, *limits, "--sbatch=--hold", "train.py")["slurm_ids"]
    if "--time-min" in limits:
        lab.admin("scontrol", "update", f"JobId={array}", "TimeLimit=1")
    alice.shell("scontrol", "release", array)
    tasks = alice.wait()["tasks"]
    assert list(map(causes, tasks)) == [["time-limit", "completed"], ["completed"], ["time-limit", "completed"]]
    assert lab.job(f"{array}_0")["Restarts"] == "1"


@pytest.mark.heavy
def test_a_bad_gpu_moves_the_job_once_its_other_tasks_have_ended(alice, lab):
    fault = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
    alice.write("bad.sh", f"[ $COMPUTEAI_TASK$COMPUTEAI_ATTEMPT = 01 ] && echo '{fault}' && exit 1\n{GATED}")
    alice.run("--array", "0-2", "--gpus", 1, "--tasks-per-gpu", 2, "--pack", 2, "bad.sh")
    until(lambda: states(alice) == ["PENDING", "RUNNING", "PENDING"] and causes(alice.status("job/0")))
    let_go(alice, 0, attempt=2)
    let_go(alice, 1)
    let_go(alice, 2)
    first, second, third = alice.wait()["tasks"]
    assert (causes(first), causes(second)) == (["bad-node", "completed"], ["completed"])
    bad_node = first["attempts"][0]["nodes"]
    assert bad_node not in (first["attempts"][1]["nodes"], third["attempts"][0]["nodes"])
