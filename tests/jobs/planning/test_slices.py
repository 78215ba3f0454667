"""What a submit makes of --time-min."""

import pytest

from tests.support import causes


def plan(user, *options, script=("train.py",)):
    return user.run(*options, "--dry-run", *script, name="new")["plan"]


def time_flags(plan):
    return [line for line in plan["directives"] if line.startswith("--time")]


@pytest.mark.parametrize("option", ["--time-min=5m", "--sbatch=--time-min=5"])
def test_the_slices_add_up_to_the_time(alice, option):
    sliced = plan(alice, "--time", "10h", option)
    assert time_flags(sliced) == ["--time=10:00:00", "--time-min=00:05:00"]
    recovery = sliced["recovery"]
    assert (recovery["total_seconds"], recovery["save_seconds"], recovery["max_attempts"]) == (36000, 60, 240)


def test_a_time_over_the_partitions_limit_comes_in_slices(alice):
    sliced = plan(alice, "--time", "3d", "--time-min", "1h")
    assert time_flags(sliced) == ["--time=1-00:00:00", "--time-min=01:00:00"]
    assert sliced["recovery"]["total_seconds"] == 3 * 86400
    assert "allows 1d at a time" in "".join(sliced["notes"])


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ("--time 1h --time-min 2h", "over the job's time limit of 1h"),
        ("--time 3d --time-min 2d", "over the partition's time limit of 1d"),
        ("--time-min soon", "is not a length of time"),
        ("--time-min 5m --save-time 5m", "leaves no time to train"),
    ],
)
def test_a_minimum_that_cannot_work_is_refused(alice, options, error):
    assert error in alice("run", *options.split(), "train.py", status=2).stderr


def test_roles_are_sliced_unless_their_resources_differ(alice):
    role = '[[roles]]\nname = "{}"\ncpus = {}\ncommand = "train.py"\n'
    alice.write("same.toml", role.format("a", 1) + role.format("b", 1))
    alice.write("different.toml", role.format("a", 1) + role.format("b", 2))
    assert "--time-min=00:05:00" in time_flags(plan(alice, "--time-min", "5m", script=["same.toml"]))
    assert "roles with different resources" in alice("run", "--time-min", "5m", "different.toml", status=2).stderr


def test_a_default_minimum_is_for_the_jobs_that_are_longer(alice):
    alice.configure("[defaults]\ntime_min = '30m'")
    assert time_flags(plan(alice, "--time", "1h")) == ["--time=01:00:00", "--time-min=00:30:00"]
    assert time_flags(plan(alice, "--time", "10m")) == ["--time=00:10:00"]


@pytest.mark.parametrize(
    ("policy", "option", "error"),
    [
        ("disabled = ['time_min']", "--time-min=5m", "time_min is turned off"),
        ("disabled = ['time_min']", "--sbatch=--time-min=5", "time_min is turned off"),
        ("min.time_min = '15m'", "--time-min=5m", "time_min is at least 15m"),
    ],
)
def test_an_admin_can_forbid_slices_or_short_ones(alice, policy, option, error):
    alice.configure(f"[policy]\n{policy}")
    assert error in alice("run", option, "train.py", status=2).stderr


def test_a_local_job_gets_all_of_its_time(user):
    assert plan(user, "--time", "1h", "--time-min", "5m")["allocation"]["min_seconds"] is None


def test_a_script_that_was_seen_to_start_over_is_warned_of_until_it_is_seen_to_resume(alice):
    def warnings(script="train.py"):
        notes = plan(alice, "--time-min", "30m", script=[script])["notes"]
        return [note for note in notes if "repeat work" in note]

    alice.write("other.py")
    crashes_once = ("--retries", 1, "train.py", "--at", 2, "--do", "crash")
    alice.run(*crashes_once, "--forgetful", name="forgetful")
    assert causes(alice.wait("forgetful")) == ["crashed", "completed"]
    (warning,) = warnings()
    assert warning.startswith("train.py started over after an interruption in the job forgetful")
    assert warnings("other.py") == []
    alice.run(*crashes_once, name="mended")
    alice.wait("mended")
    assert warnings() == []
