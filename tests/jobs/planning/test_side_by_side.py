"""What a submit makes of --tasks-per-gpu."""

import pytest

from computeai_hpc.jobs.planning.sweeps import flags_of_part
from computeai_hpc.spec.arrays import Array

SWEEP = ("--sweep", "n=1..10", "--gpus", 1, "--time", "1h")


def plan(user, *options):
    return user.run(*SWEEP, *options, "--dry-run", "true")["plan"]


@pytest.mark.parametrize(
    ("options", "array", "time"),
    [
        ("--tasks-per-gpu 4", "0-2", "01:00:00"),
        ("--tasks-per-gpu 50", "0-0", "01:00:00"),
        ("--tasks-per-gpu 2 --pack 3", "0-1", "03:00:00"),
        ("--tasks-per-gpu 4 --pack 9", "0-0", "03:00:00"),
        ("--tasks-per-gpu 4 --max-parallel 7", "0-2%1", "01:00:00"),
        ("--tasks-per-gpu 4 --max-parallel 10", "0-2%3", "01:00:00"),
    ],
)
def test_each_slurm_job_has_one_gpu_and_the_time_for_its_turns(alice, options, array, time):
    planned = plan(alice, *options.split())
    assert {f"--array={array}", f"--time={time}"} <= set(planned["directives"])
    assert planned["allocation"]["gpus"] == 1


def test_the_throttle_counts_tasks_over_a_split_sweep():
    array = Array(runs=[(0, 48, 1)], pack=4, tasks_per_gpu=4, part_size=4, max_parallel=8)
    flags = [flags_of_part(array, part, ["1", "2"]) for part in range(3)]
    assert flags == [{"array": "0-3%1"}, {"array": "0-3%1"}, {"array": "0-3%1", "dependency": "afterany:1"}]


def test_the_submit_says_what_is_shared_and_prices_each_gpu_once(alice):
    alice.configure("[prices]\ngpu = 2")
    options = [*SWEEP, "--no-requeue", "--tasks-per-gpu", 4, "--cpus-per-task", 2, "--dry-run"]
    assert alice.run(*options, "true")["plan"]["cost"]["most"] == 3 * 2
    said = alice("run", *options, "true").stderr
    assert "10, 4 side by side on a GPU" in said and "4 share" in said
    assert "4 tasks share 2 CPUs. --cpus-per-task 4 gives each task one." in said


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ("--gpus 1", "--tasks-per-gpu is for sweeps"),
        ("--array 0-9", "needs a GPU"),
        ("--array 0-9 --gpus 2", "one GPU, and these have 2"),
        ("--array 0-9 --gpus 1 --ntasks 3", "one rank, and these have 3"),
        ("--array 0-9%2 --gpus 1", "--max-parallel 8, which uses 2 GPUs"),
        ("--array 0-99 --gpus 1 --tasks-per-gpu 65", "The limit is 64"),
    ],
)
def test_tasks_that_cannot_share_a_gpu_are_refused(user, options, error):
    assert error in user("run", "--tasks-per-gpu", 4, *options.split(), "true", status=2).stderr
