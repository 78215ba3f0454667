"""--time-min, in a gap that Slurm's backfill finds."""

import pytest

from tests.support import causes, until

# Slurm's shortest limit is a minute, of which this leaves a few seconds for training.
SHORT_SLICES = ("--sbatch=--nodelist=n2", "--time", "30m", "--time-min", "1m", "--save-time", "52s")
SAVES_AND_WAITS = ("train.py", "--at", 2, "--on-term", "save")
TWICE_AS_LONG = [("00:01:00", "00:02:00"), ("00:02:00", "00:04:00")]
ALL_THAT_IS_LEFT = ("00:28:00", "00:29:00", "00:30:00")


def make_gap(lab, *flags):
    """Leave n2 free for two or three minutes. It is then planned for a job that also needs the busy n1.

    Return the id of the job on n1. Before Slurm 25.11 a slice gets one minute of the gap, and later all that fits.
    """
    sbatch = ("sbatch", "--parsable", "--exclusive", "--chdir=/", "--output=/dev/null")
    busy = lab.admin(*sbatch, "--nodelist=n1", "--time=3", "--wrap=sleep 180")
    until(lambda: lab.job(busy)["JobState"] == "RUNNING")
    lab.admin(*sbatch, "--nodelist=n1,n2", "--nodes=2", "--time=60", *flags, "--wrap=true")
    return busy


@pytest.fixture
def gap(lab):
    return make_gap(lab)


def next_slice(user, name="job"):
    """The id of the job that follows the first slice."""
    return until(lambda: user.status(name)["slurm_ids"][1:])[0]


def limits(lab, slurm_id):
    job = lab.job(slurm_id)
    return job["TimeLimit"], job["TimeMin"]


def test_a_job_starts_in_a_gap_and_goes_on_as_a_new_job(alice, lab, gap):
    (whole,) = alice.run("--sbatch=--nodelist=n2", "--time", "30m", "true", name="whole")["slurm_ids"]
    (first,) = alice.run(*SHORT_SLICES, "--sbatch=--begin=now", *SAVES_AND_WAITS)["slurm_ids"]
    (follower,) = alice.run("--after", "job", "true", name="follower")["slurm_ids"]
    job = alice.wait()
    assert causes(job) == ["time-limit", "completed"]
    assert lab.job(first)["TimeLimit"] in ("00:01:00", "00:02:00", "00:03:00")
    assert lab.job(first)["Restarts"] == "0"
    assert len(job["slurm_ids"]) == 2
    assert "saved 2 on SIGTERM" in alice.log("--attempt", 1)
    assert "starting at 3" in alice.log("--attempt", 2)
    assert "of 30m, in 2 slices" in alice("status", "job").stdout
    assert f"Its next slice is Slurm job {job['slurm_ids'][1]}" in alice("why", "job").stdout
    assert lab.job(whole)["JobState"] == "PENDING"
    assert alice.wait("follower")["slurm_ids"] == [follower]


def test_a_slice_without_a_checkpoint_is_followed_by_a_longer_one_that_can_be_cancelled(alice, lab, gap):
    (first,) = alice.run(*SHORT_SLICES, "train.py", "--at", 0, "--attempts", 2)["slurm_ids"]
    second = next_slice(alice)
    assert (lab.job(first)["TimeLimit"], lab.job(second)["TimeMin"]) in TWICE_AS_LONG
    alice("cancel", "job")
    until(lambda: lab.job(second)["JobState"] == "CANCELLED")
    assert alice.status()["state"] == "CANCELLED"


@pytest.mark.heavy
def test_a_script_that_starts_over_gets_the_rest_in_one_piece(alice, lab, gap):
    alice.run(*SHORT_SLICES, "train.py", "--at", 2, "--attempts", 2, "--forgetful")
    next_slice(alice)
    lab.admin("scontrol", "update", f"JobId={gap}", "TimeLimit=4")  # The first slice may have filled the gap.
    until(lambda: "does not resume" in str(alice.status()["slices"]))
    until(lambda: lab.job(alice.status()["slurm_ids"][-1])["TimeMin"] in ALL_THAT_IS_LEFT)
    job = alice.status()
    assert job["summary"].startswith("It waits for its next slice")
    limit, minimum = limits(lab, job["slurm_ids"][-1])
    assert limit == minimum


@pytest.mark.heavy
def test_where_nodes_cannot_submit_the_job_is_requeued(alice, lab, gap):
    alice.configure("[policy]\ndisabled = ['resubmit']")
    (slurm_id,) = alice.run(*SHORT_SLICES, *SAVES_AND_WAITS)["slurm_ids"]
    until(lambda: lab.job(slurm_id)["Restarts"] == "1" and lab.job(slurm_id)["TimeLimit"] in ALL_THAT_IS_LEFT)
    assert lab.job(slurm_id)["TimeMin"] == "00:01:00"
    job = alice.wait()
    assert (causes(job), job["slurm_ids"]) == (["time-limit", "completed"], [slurm_id])


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("options", "is_requeued"), [((), False), (("--max-parallel", 2), True), (("--pack", 2), False)]
)
def test_each_task_of_a_sweep_goes_on(alice, gap, options, is_requeued):
    alice.run(*SHORT_SLICES, "--sweep", "lr=1,2", *options, *SAVES_AND_WAITS)
    tasks = alice.wait()["tasks"]
    assert [causes(task) for task in tasks] == [["time-limit", "completed"]] * 2
    assert (len(tasks[0]["slurm_ids"]) == 1) == is_requeued


@pytest.mark.heavy
def test_the_job_ends_once_its_slices_add_up_to_its_time(alice, lab, gap):
    alice.run(*SHORT_SLICES, "--total-time", "70s", "train.py", "--epochs", 999, "--seconds", 0.5)
    job = alice.wait(state="FAILED")
    assert job["limit"] == "total-time"
    assert set(causes(job)) == {"time-limit"} and len(job["attempts"]) > 1
    # The time to save is held back from the last slice.
    assert 70 - 53 <= sum(attempt["seconds"] for attempt in job["attempts"]) <= 70
    assert "Its slices have added up to its 1m10s" in job["summary"]


@pytest.mark.heavy
def test_a_job_that_can_start_whole_does_so_and_has_its_minimum_after_a_preemption(alice, lab):
    (slurm_id,) = alice.run(*SHORT_SLICES, "--partition", "spot", "train.py", "--at", 2)["slurm_ids"]
    alice.until_logged("waiting")
    assert lab.job(slurm_id)["TimeLimit"] == "00:30:00"
    lab.preempt("n2")
    until(lambda: (lab.job(slurm_id)["Restarts"], limits(lab, slurm_id)) == ("1", ("00:30:00", "00:01:00")))
    assert causes(alice.wait()) == ["preempted", "completed"]


@pytest.mark.heavy
def test_a_job_that_does_not_start_as_expected_gets_its_minimum(alice, lab):
    """Slurm's estimate does not count a waiting job of another partition."""
    make_gap(lab, "--partition=spot")
    (slurm_id,) = alice.run(*SHORT_SLICES, *SAVES_AND_WAITS)["slurm_ids"]
    assert causes(alice.wait()) == ["time-limit", "completed"]
    assert lab.job(slurm_id)["TimeMin"] == "00:01:00"


@pytest.mark.heavy
def test_a_slice_that_is_requeued_after_its_handover_leaves_the_work_to_its_successor(alice, lab, gap):
    # The successor asks for all of the time, which the gap does not have.
    (first,) = alice.run(*SHORT_SLICES, "--max-attempts", 2, *SAVES_AND_WAITS)["slurm_ids"]
    until(lambda: lab.job(first)["JobState"] == "FAILED")
    lab.admin("scontrol", "requeue", first)
    until(lambda: (lab.job(first)["Restarts"], lab.job(first)["JobState"]) == ("1", "FAILED"))
    assert causes(alice.status()) == ["time-limit"]
    assert lab.job(next_slice(alice))["JobState"] == "PENDING"
