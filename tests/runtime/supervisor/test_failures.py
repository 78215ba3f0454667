"""What scripts do to themselves."""

import shutil
from pathlib import Path

import pytest

from tests.support import causes, resumed_at, until


def test_a_failure_is_final_without_retries(alice, lab):
    alice.run("train.py", "--at", 2, "--do", "crash")
    result = alice("wait", "job", status=1)
    assert "ValueError: the loss is not a number" in result.stderr
    job = alice.status()
    assert causes(job) == ["crashed"]
    until(lambda: lab.job(job["slurm_ids"][0])["JobState"] == "FAILED")


def test_retries_go_on_from_the_checkpoint_and_preemption_uses_none(alice, lab):
    alice.write(
        "flaky.sh", "python3 train.py --at 2 --attempts 2 --do $([ $COMPUTEAI_ATTEMPT = 1 ] && echo hang || echo crash)"
    )
    alice.run("--retries", 1, "--sbatch", "--nodelist=n1", "flaky.sh")
    alice.until_logged("waiting")
    lab.preempt("n1")
    job = alice.wait()
    assert (causes(job), resumed_at(job)) == (["preempted", "crashed", "completed"], [None, 1, 1])


def test_one_crash_ends_every_rank_within_ten_seconds(alice):
    alice.run("--nodes", 2, "--ntasks-per-node", 2, "train.py", "--at", 0, "--do", "crash", "--on-term", "ignore")
    (attempt,) = alice.wait(state="FAILED")["attempts"]
    assert attempt["seconds"] < 10
    assert (attempt["failure"]["rank"], attempt["failure"]["host"]) == (3, "node2")
    assert len(list(alice.folder("job").glob("tasks/0/attempts/1/rank-*.exit.json"))) == 4


def test_the_report_shows_the_first_failure_and_not_those_it_caused(alice, lab):
    """The crashing rank closes its connections at once, and is then the slowest to exit."""
    alice.write(
        "crash.py",
        """
        import atexit, time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        if dist.get_rank() == 2:
            atexit.register(time.sleep, 3)
            atexit.register(dist.destroy_process_group)
            raise KeyError("the real cause")
        dist.all_reduce(torch.ones(1))
        """,
    )
    alice.run("--nodes", 3, "--python", lab.python, "crash.py")
    assert alice.wait(state="FAILED")["attempts"][0]["failure"]["rank"] == 2
    report = alice("why", "job").stdout
    assert "KeyError: 'the real cause'" in report and "Connection" not in report


def test_a_hang_leaves_each_ranks_stack_and_is_a_failure(alice):
    alice.run("--nodes", 2, "--stall-timeout", "3s", "--retries", 1, "train.py", "--at", 2)
    job = alice.wait()
    assert (causes(job), resumed_at(job)) == (["stalled", "completed"], [None, 1])
    for rank in (0, 1):
        assert " in hang\n" in alice.log("--rank", rank, "--attempt", 1)
    assert " in hang\n" in alice("why", "job").stdout


def test_slurm_killing_a_job_for_its_memory(own_cluster):
    alice = own_cluster(accounting=False, extra="JobAcctGatherParams=OverMemoryKill\nJobAcctGatherFrequency=task=1")
    alice.write("greedy.sh", "python3 train.py; python3 -c 'import time; held = b\"x\" * 2**29; time.sleep(999)'")
    alice.run("--mem", "200M", "greedy.sh")
    job = alice.wait(state="FAILED")
    assert job["cause"] == "out-of-memory" and "--mem 400M" in job["next"]
    assert [checkpoint["intact"] for checkpoint in alice.json("checkpoints", "job")] == [True] * 4


def test_torch_running_out_of_memory(alice, lab):
    alice.run("--python", lab.python, "python", "-c", "import torch; torch.empty(2**50)", name="host")
    assert alice.wait("host", "FAILED")["cause"] == "out-of-memory"
    # With no GPU here, the error is torch's own class and words, but raised by the script.
    script = "import torch; raise torch.OutOfMemoryError('CUDA out of memory. Tried to allocate 2.00 GiB')"
    alice.run("--python", lab.python, "python", "-c", script, name="gpu")
    job = alice.wait("gpu", "FAILED")
    assert job["cause"] == "gpu-out-of-memory" and "batch size" in job["next"]


def test_a_full_disk_is_named_and_earlier_checkpoints_are_untouched(alice, lab):
    alice.write(
        "big.py",
        """
        import os, torch
        for epoch in range(99):
            torch.save(torch.ones(2**19), f"{os.environ['CHECKPOINT_DIR']}/epoch_{epoch}.pt")
        """,
    )
    alice.environ["COMPUTEAI_WORKSPACE"] = str(lab.small_disk / "work")
    try:
        alice.run("--python", lab.python, "big.py")
        job = alice.wait(state="FAILED")
        assert job["cause"] == "disk-full" and "--keep-last" in job["next"]
        *earlier, last = alice.json("checkpoints", "job")
        assert earlier and all(checkpoint["intact"] for checkpoint in earlier) and not last["intact"]
        alice("rm", "job", "--yes")
    finally:
        shutil.rmtree(lab.small_disk / "work")


def about_to_tear(alice, *options, file):
    alice.run(
        "--partition",
        "spot",
        "--sbatch",
        "--nodelist=n1",
        *options,
        "train.py",
        "--at",
        2,
        "--do",
        "tear",
        "--file",
        file,
    )
    alice.until_logged("about to tear")
    return alice.folder("work")


def preempt_in_mid_write(alice, lab):
    (alice.folder("work") / "tear-now").touch()
    alice.until_logged("waiting")
    lab.preempt("n1")
    return alice.wait()


def test_a_torn_checkpoint_is_set_aside(alice, lab):
    about_to_tear(alice, file="runs/2026-01-0{attempt}/epoch_{epoch}.pt")
    job = preempt_in_mid_write(alice, lab)
    assert resumed_at(job) == [None, 1]
    (torn,) = map(Path, job["attempts"][1]["set_aside"])
    assert (torn.name, torn.stat().st_size) == ("epoch_2.pt", 40)
    assert not (alice.folder("work") / "runs/2026-01-01/epoch_2.pt").exists()


def test_a_file_overwritten_in_place_comes_back_intact(alice, lab):
    work = about_to_tear(alice, "--resume-args", "--resume {checkpoint}", file="out/ckpt.pt")
    job = preempt_in_mid_write(alice, lab)
    assert job["attempts"][1]["resume_checkpoint"] == str(work / "out/ckpt.pt")
    assert "starting at 2" in alice.log("--attempt", 2)
    assert [path.name for path in (work / "out").iterdir()] == ["ckpt.pt"]


def test_a_script_that_starts_over_loses_no_checkpoint(alice):
    alice.run("--retries", 1, "train.py", "--at", 3, "--do", "crash", "--forgetful")
    (warning,) = alice.wait()["warnings"]
    assert "started over" in warning and "--resume-args" in warning and warning in alice("why", "job").stdout
    kept = sorted(alice.folder("job").glob("tasks/0/kept/*/*"))
    assert [path.name for path in kept] == ["epoch_0.pt", "epoch_1.pt", "epoch_2.pt"]
    assert all(b"attempt1" in path.read_bytes() for path in kept)


@pytest.mark.parametrize("node", ["n1", "n2"])
def test_a_killed_launcher_is_a_failure_and_no_cancellation(alice, lab, node):
    alice.run("--nodes", 2, "--gpus-per-node", "a100:1", "--retries", 1, "train.py", "--at", 2)
    for rank in range(2):
        alice.until_logged("waiting", rank=rank)
    lab.kill([lab.process(node, "start.py launch")])
    assert causes(alice.wait()) == ["lost", "completed"]
