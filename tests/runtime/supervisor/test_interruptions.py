"""What the cluster and the user do to a running job."""

import pytest

from tests.support import causes, resumed_at, until

TWO_NODES = ("--nodes", 2, "--gpus-per-node", "a100:1")


def running(user, *options, script=()):
    """The id of a job that has saved epochs 0 and 1, and waits in the third."""
    (slurm_id,) = user.run(*TWO_NODES, *options, "train.py", "--at", 2, *script)["slurm_ids"]
    for rank in (0, 1):
        user.until_logged("waiting", rank=rank)
    return slurm_id


def stays_cancelled(user, lab, slurm_id):
    until(lambda: lab.job(slurm_id)["JobState"] not in ("RUNNING", "COMPLETING"))
    assert lab.job(slurm_id)["JobState"] == "CANCELLED"
    assert lab.admin("squeue", "-h", "--user=alice") == ""
    assert len(user.wait(state="CANCELLED")["attempts"]) == 1


@pytest.mark.parametrize(
    ("on_term", "partition"),
    [
        *(("die", partition) for partition in ("gpu", "spot", "cancel", "cancel-grace")),
        *(("ignore", partition) for partition in ("spot", "cancel")),
        *(pytest.param("ignore", partition, marks=pytest.mark.heavy) for partition in ("gpu", "cancel-grace")),
    ],
)
def test_a_preempted_job_goes_on(alice, lab, partition, on_term):
    slurm_id = running(alice, "--partition", partition, script=["--on-term", on_term])
    lab.preempt("n1")
    job = alice.wait()
    assert (causes(job), resumed_at(job), job["slurm_ids"]) == (["preempted", "completed"], [None, 1], [slurm_id])
    assert "starting at 2" in alice.log("--attempt", 2)
    assert "preempted" in alice("why", "job").stdout


@pytest.mark.parametrize("partition", ["gpu", "spot"])
def test_saving_on_sigterm_and_exiting_0_is_not_completion(alice, lab, partition):
    """The rank that saves takes two seconds longer than the one that exits."""
    running(alice, "--partition", partition, script=["--on-term", "save", "--save-takes", 2])
    lab.preempt("n2")
    job = alice.wait()
    assert (causes(job), resumed_at(job)) == (["preempted", "completed"], [None, 2])
    if partition == "gpu":  # Slurm itself signals twice when it ends a job
        assert "a second SIGTERM" not in alice.log("--rank", 1)


@pytest.mark.parametrize("partition", ["cancel", "cancel-grace"])
def test_resubmitted_where_requeueing_is_refused(alice, lab, partition):
    slurm_id = running(alice, "--partition", partition)
    lab.admin("scontrol", "update", f"JobId={slurm_id}", "Requeue=0")
    lab.preempt("n1")
    job = alice.wait()
    assert (causes(job), resumed_at(job)) == (["preempted", "completed"], [None, 1])
    assert len(job["slurm_ids"]) == 2 and lab.job(job["slurm_ids"][1])["JobName"] == "job"


def test_with_no_way_back_status_says_so_and_resume_does_it(alice, lab):
    alice.configure("submit_from_nodes = false")
    slurm_id = running(alice, "--partition", "cancel")
    lab.admin("scontrol", "update", f"JobId={slurm_id}", "Requeue=0")
    lab.preempt("n1")
    job = alice.wait(state="FAILED")
    assert (job["limit"], job["next"]) == ("no-way-back", "computeai resume job")
    alice("resume", "job")
    assert resumed_at(alice.wait()) == [None, 1]


def test_no_requeue_turns_recovery_off(alice, lab):
    running(alice, "--no-requeue")
    lab.preempt("n1")
    job = alice.wait(state="FAILED")
    assert (job["cause"], job["limit"]) == ("preempted", "recovery-off")


@pytest.mark.parametrize("how", ["scontrol", "computeai"])
def test_a_requeued_job_goes_on(alice, how):
    slurm_id = running(alice)
    alice.shell(how, "requeue", slurm_id)
    job = alice.wait()
    assert (causes(job), resumed_at(job)) == (["requeued", "completed"], [None, 1])


@pytest.mark.parametrize("node", ["n1", "n2"])
def test_a_node_set_down(alice, lab, node):
    running(alice)
    lab.fail_node(node)
    job = alice.wait()
    assert (causes(job), resumed_at(job)) == (["node-failure", "completed"], [None, 1])


def test_the_attempt_cap_ends_a_loop(alice):
    slurm_id = running(alice, "--max-attempts", 1)
    alice.shell("scontrol", "requeue", slurm_id)
    assert alice.wait(state="FAILED")["limit"] == "attempts"
    until(lambda: alice.shell("squeue", "-h", "--me").stdout == "")


@pytest.mark.parametrize("command", ["computeai cancel job", "scancel {}", "scancel --signal=TERM {}", "scancel {}.0"])
def test_a_cancelled_job_stays_cancelled(alice, lab, command):
    slurm_id = running(alice, "--retries", 3, script=["--on-term", "save"])
    alice.shell(*command.format(slurm_id).split())
    stays_cancelled(alice, lab, slurm_id)


@pytest.mark.parametrize("command", ["computeai cancel", "scancel"])
@pytest.mark.parametrize("partition", ["gpu", "cancel-grace"])
def test_cancelled_during_grace_time(alice, lab, command, partition):
    slurm_id = running(alice, "--partition", partition, script=["--on-term", "ignore"])
    lab.preempt("n1")
    until(lambda: lab.job(slurm_id).get("PreemptTime", "None") != "None")
    alice.shell(*command.split(), slurm_id)
    stays_cancelled(alice, lab, slurm_id)


@pytest.mark.parametrize("command", ["computeai cancel", "scancel"])
def test_cancelled_while_it_waits_to_go_on(alice, lab, command):
    slurm_id = running(alice)
    lab.preempt("n1")
    until(lambda: lab.job(slurm_id)["JobState"] == "PENDING")
    alice.shell(*command.split(), slurm_id)
    stays_cancelled(alice, lab, slurm_id)


def test_a_finished_job_that_is_requeued_by_hand_does_not_run_again(alice, lab):
    (slurm_id,) = alice.run("train.py")["slurm_ids"]
    alice.wait()
    until(lambda: lab.job(slurm_id)["JobState"] == "COMPLETED")
    alice.shell("scontrol", "requeue", slurm_id)
    until(lambda: [lab.job(slurm_id)[field] for field in ("JobState", "Restarts")] == ["COMPLETED", "1"])
    assert causes(alice.status()) == ["completed"]


def test_a_cancelled_job_is_resumed_with_other_resources(alice, lab):
    running(alice, script=["--on-term", "save", "--save-takes", 2])
    alice("cancel", "job")
    alice("resume", "job", "--nodes", 1, "--gpus-per-node", "v100:3")
    job = alice.wait()
    assert (causes(job), resumed_at(job)) == (["cancelled", "completed"], [None, 2])
    assert [attempt["ranks"] for attempt in job["attempts"]] == [2, 3]


def test_the_time_limit_gives_time_to_save_and_names_the_way_on(alice):
    running(alice, "--time", "12s", "--save-time", "6s", script=["--on-term", "save", "--save-takes", 2])
    job = alice.wait(state="FAILED")
    assert (job["cause"], job["next"]) == ("time-limit", "computeai resume job --total-time 36s")
    assert job["attempts"][0]["seconds"] < 12
    alice.shell(*job["next"].split())
    assert resumed_at(alice.wait()) == [None, 2]


def test_slices_go_on_while_they_make_progress(alice):
    script = ["train.py", "--epochs", 3, "--at", 1, "--attempts", 99, "--on-term", "save"]
    alice.run("--time", "6s", "--save-time", "3s", "--total-time", "1h", *script)
    job = alice.wait()
    assert (causes(job), resumed_at(job)) == (["time-limit", "time-limit", "completed"], [None, 1, 2])


def test_a_slice_without_progress_is_the_last(alice):
    alice.run("--time", "6s", "--save-time", "3s", "--total-time", "1h", "train.py", "--at", 1, "--attempts", 99)
    job = alice.wait(state="FAILED")
    assert (causes(job), job["limit"]) == (["time-limit", "time-limit"], "no-progress")


def test_attempts_stay_within_the_total_time(alice):
    alice.run("--time", "8s", "--save-time", "1s", "--total-time", "12s", "train.py", "--epochs", 999, "--seconds", 0.2)
    job = alice.wait(state="FAILED")
    assert (len(job["attempts"]), job["limit"]) == (2, "total-time")
    assert sum(attempt["seconds"] for attempt in job["attempts"]) <= 12


def test_a_job_that_was_revived_by_hand_can_be_cancelled(alice, lab):
    (slurm_id,) = alice.run("--sbatch", "--hold", "train.py")["slurm_ids"]
    alice.shell("scancel", slurm_id)
    alice.wait(state="CANCELLED")
    alice.shell("scontrol", "requeuehold", slurm_id)
    alice("cancel", "job")
    assert lab.job(slurm_id)["JobState"] == "CANCELLED"
