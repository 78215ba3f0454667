"""Tasks that run side by side hold one GPU, in every figure."""

import time

import pytest

from computeai_hpc.cluster.schedulers.slurm.accounting import AccountingRun
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.cluster.teams.kept_work import KeptWork
from computeai_hpc.jobs.status.job_list import JobList
from computeai_hpc.jobs.status.shared_gpus import add_up_gpus
from computeai_hpc.storage.workspace.history import JobRecords
from computeai_hpc.storage.workspace.layout import JobFolder
from tests.runtime.supervisor.test_side_by_side import let_go, start_gated, until_waiting
from tests.support import until


def test_the_list_and_the_report_count_the_gpu_once(user):
    began = time.time()
    start_gated(user, 3, 3)
    (sweep,) = JobList(Site(user.environ)).live().lines
    assert sweep.gpus == 1
    assert "3 share 1 GPU" in " ".join(user("status", "job").stdout.split())
    tasks = list(JobRecords(JobFolder(user.folder("job"))).task_records())
    assert add_up_gpus(zip(tasks, (0, 1, 1), strict=True)) == 1
    until(lambda: user.json("report", "job")["allocated"] > 3)
    for task in range(3):
        let_go(user, task)
    user.wait()
    assert user.json("query", "select sum(gpus) as gpus from jobs") == [{"gpus": 1}]
    report = user.json("report", "job")
    longest = max(task["allocated"] for task in report["tasks"])
    assert longest - 0.1 <= report["shared_gpu_seconds"] < min(report["allocated"], time.time() - began)
    assert "Side by side, they took" in user("report", "job").stdout


def test_a_task_that_ran_out_of_memory_is_told_to_share_with_fewer(user):
    script = "echo 'torch.OutOfMemoryError: CUDA out of memory'; [ $COMPUTEAI_ATTEMPT = 2 ]"
    user.run("--array", "0-3", "--gpus", 1, "--tasks-per-gpu", 4, "sh", "-c", script)
    user.wait(state="FAILED")
    assert "computeai resume job --failed --tasks-per-gpu 2" in user("why", "job/1").stdout
    assert user.json("resume", "job", "--failed", "--tasks-per-gpu", 2)["plan"]["array"]["tasks_per_gpu"] == 2
    user.wait()


@pytest.mark.heavy
def test_usage_takes_a_shared_run_for_lost_unless_the_interrupted_tasks_kept_their_work(alice):
    (array,) = start_gated(alice, 3, 2, "--pack", 2)["slurm_ids"]
    let_go(alice, 0)
    until_waiting(alice, [2])
    alice("requeue", "job")
    until_waiting(alice, [1, 2], attempt=2)
    folder = JobFolder(alice.folder("job"))
    first, second, third = (task["attempts"][0]["started"] for task in alice.status()["tasks"])
    start = min(first, second)
    run = AccountingRun(f"{array}_0", "alice", "", "REQUEUED", start, third + 1, 0, {}, "n1", str(folder.path), "job")
    # Neither has saved, so each has lost all of the time since its own start.
    assert KeptWork(folder.workspace).count_seconds(run) == pytest.approx((second + third) / 2 - start, abs=0.01)
