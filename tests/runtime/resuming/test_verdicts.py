"""What `status` says will happen at a restart, and what it says did."""

import fcntl
import signal

import pytest

from tests.runtime.resuming.support import forecast, interrupt, interrupted, start
from tests.support import causes, until

COUNTS_STEPS = """
    first = load("out/ckpt.pt") if "--continue" in sys.argv else 0
    for step in range(first, 200, 20):
        print(f"step {step}: loss {1000 / (step + 100):.3f}")
        if step % 100 == 0:
            save(step, "out/ckpt.pt")
        if step == 140:
            pause()
    """


@pytest.mark.parametrize("probe", ["--probe", "--no-probe"])
def test_a_script_that_counts_steps_and_overwrites_one_file_is_seen_to_start_over(user, probe):
    job = interrupted(user, COUNTS_STEPS, probe)
    (warning,) = job["warnings"]
    assert job["attempts"][1]["origin"] == "started over" and "--resume-args" in warning
    assert "from ckpt.pt" not in user("status", "job").stdout + user("why", "job").stdout


def test_the_user_is_told_before_the_interruption(user):
    start(user, COUNTS_STEPS)
    (warning,) = forecast(user, "A restart would start over")["warnings"]
    assert "--resume-args" in warning and "would start over" in user("requeue", "job").stdout


def test_resume_args_are_forecast_and_seen_to_work(user):
    start(user, COUNTS_STEPS, "--resume-args=--continue")
    assert forecast(user, "would resume from ckpt.pt, by --resume-args")["warnings"] == []
    interrupt(user)
    job = user.wait()
    assert job["attempts"][1]["origin"] == "from ckpt.pt" and job["warnings"] == [] and job["restart"] is None


def test_resume_args_that_have_no_effect_are_named(user):
    (warning,) = interrupted(user, COUNTS_STEPS, "--resume-args", "--continue-from {checkpoint}")["warnings"]
    assert "had no effect" in warning and "Add --resume-args" not in warning


def test_loading_the_weights_and_counting_from_zero_is_starting_over(user):
    (warning,) = interrupted(user, "    given()[0] and load(given()[0])\n" + COUNTS_STEPS)["warnings"]
    assert "loaded ckpt.pt, and yet started over" in warning


def test_an_earlier_stage_that_is_trained_again_is_not_starting_over(user):
    script = """
        for epoch in range(3):
            save(epoch, f"{CK}/teacher_epoch_{epoch}.pt")
            time.sleep(0.5)
        first = load(given()[0]) + 1 if given()[0] else 0
        for epoch in range(first, 5):
            save(epoch, f"{CK}/student_epoch_{epoch}.pt")
            if epoch == 2:
                pause()
        """
    job = interrupted(user, script)
    assert job["attempts"][1]["origin"] == "from student_epoch_2.pt" and job["warnings"] == []


def test_nothing_is_claimed_of_a_program_that_shows_nothing(user):
    user.write("job.sh", 'echo weights > "$CHECKPOINT_DIR/last.pt"; [ "$COMPUTEAI_ATTEMPT" = 2 ]')
    assert user.run("--wait", "--retries", 1, "job.sh")["attempts"][1]["origin"] == "was offered last.pt"


SLICES = """
    path = f"{sys.argv[1]}/ckpt.pt"
    first = load(path) + 1 if "--resumes" in sys.argv and os.path.exists(path) else 0
    for step in range(first, first + 5):
        print(f"iter {step}: loss 1.0")
        save(step, path)
    pause(2)
    """
IN_SLICES = ("--time", "4s", "--save-time", "2s", "--total-time", "1m")


def test_starting_over_is_no_progress(user):
    start(user, SLICES.replace("pause(2)", "pause(99)"), *IN_SLICES, words=["out"])
    job = user.wait(state="FAILED")
    assert (causes(job), job["limit"]) == (["time-limit"] * 2, "no-progress") and "started over" in job["summary"]


def test_a_script_that_resumes_by_itself_from_anywhere_goes_on_in_slices(user):
    start(user, SLICES, *IN_SLICES, words=[user.home / "experiment", "--resumes"])
    forecast(user, "since the script looks for its checkpoint")
    job = user.wait()
    assert [attempt["origin"] for attempt in job["attempts"]] == ["from the start", "from ckpt.pt", "from ckpt.pt"]


def test_a_save_to_an_absolute_path_is_resumed_from(user):
    script = COUNTS_STEPS.replace('"out/ckpt.pt"', 'os.path.expanduser("~/experiment/last.pt")')
    job = interrupted(user, script, "--resume-args", "--continue {checkpoint}")
    assert job["attempts"][1]["loaded"] == f"{user.home}/experiment/last.pt" and job["warnings"] == []


@pytest.mark.parametrize(("options", "result"), [(["--resume-args=--continue"], "passed"), ([], "failed")])
def test_a_drill_interrupts_once_in_the_same_allocation_and_reports(alice, options, result):
    start(alice, COUNTS_STEPS, "--drill", "--max-attempts", 1, *options)
    job = alice.wait()
    assert causes(job) == ["drill", "completed"] and job["drill"].startswith(result)
    assert len(job["slurm_ids"]) == 1 and f"drill        {result}" in alice("status", "job").stdout
    assert "Restarts=0" in alice.shell("scontrol", "show", "job", job["slurm_ids"][0]).stdout


def test_a_drill_of_a_job_that_never_saves_says_so(user):
    assert "not held" in user("run", "--drill", "--wait", "true").stderr
    assert "--drill needs" in user("run", "--drill", "--no-requeue", "true", status=2).stderr


def test_the_requeue_is_asked_for_before_any_checkpoint_is_checked(alice, lab):
    """Opening this checkpoint blocks for as long as the test holds a lease on it."""
    start(alice, 'save(1, "draft"); pause()', "--partition", "cancel")
    alice.until_logged("pausing")
    draft = alice.folder("work") / "draft"
    earlier = signal.signal(signal.SIGIO, signal.SIG_IGN)
    try:
        with draft.open("r+b") as file:
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
            draft.rename(draft.with_name("epoch_1.pt"))
            lab.preempt(alice.status()["attempts"][0]["nodes"])
            until(lambda: len(alice.status()["attempts"]) == 2, 40)
    finally:
        signal.signal(signal.SIGIO, earlier)
    assert causes(alice.wait()) == ["preempted", "completed"]
