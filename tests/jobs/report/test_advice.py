import pytest
from msgspec.structs import replace

from computeai_hpc.cluster.schedulers.slurm.discovery import NodeKind
from computeai_hpc.cluster.site.policy import Bound, Policy
from computeai_hpc.common.units import parse_duration
from computeai_hpc.jobs.report.advice import advise
from computeai_hpc.jobs.report.evidence import Evidence, Room
from computeai_hpc.jobs.report.time_split import TimeReport, TimeSplit
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.spec.plan import CheckpointRules, Recovery, Resources

GB = 2**30
HOUR = 3600
NODE = NodeKind(cpus=32, memory_mb=256 * 1024, gpus=(("a100", 4),))
ASKED = Resources(ranks=2, nodes=1, ranks_per_node=2, gpus=2, gpus_per_node=2, cpus_per_task=4, memory_mb=32768)


def times(workers=2, steps=1000, **seconds):
    parts = {"startup": 60, "data": 40, "compute": 3500, "checkpoint": 0, "repeated": 0} | seconds
    total = sum(filter(None, parts.values()))
    return TimeReport(time=TimeSplit(**parts), wall=total, allocated=total, steps=steps, loader_workers=workers)


HEALTHY = Evidence(
    spec=JobSpec(time="2h", mem="32G"),
    asked=ASKED,
    recovery=Recovery(),
    checkpoints=CheckpointRules(),
    times=times(),
    gpu_percent=60,
    cpu_share=0.4,
    cpus_per_rank=4,
    peak_cpus=5,
    peak_memory=10 * GB,
    memory_bound=12 * GB,
    needed_memory=12 * GB,
    memory_limit=32 * GB,
    time_limit=2 * HOUR,
    whole_seconds=HOUR,
    used_gpus=[0, 1],
)
STALLED = {"times": times(data=2000, compute=1600)}
ROOMY = {"memory_limit": 200 * GB, "time_limit": 24 * HOUR}


def advice_for(room=None, **changes):
    pieces = advise(replace(HEALTHY, **changes), room or Room(Policy(), [NODE]))
    return {piece.kind: (piece.options, piece.script) if piece.script else piece.options for piece in pieces}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        ROOMY | {"whole_seconds": 5},
        ROOMY | {"whole_seconds": None, "needed_memory": None},  # It has not completed.
        ROOMY | {"spec": JobSpec(), "whole_seconds": 60},  # This is a trial with the defaults.
        {"times": times(data=2, compute=1)},
        {"times": times(data=2000, compute=1600, steps=5)},
        {"times": times(data=None, workers=None)},
        STALLED | {"gpu_percent": 95},
        STALLED | {"memory_bound": None},  # It ran out of memory, or out of the sampler's sight.
        {"used_gpus": None},
        {"times": times(repeated=2000)},  # The saves are the script's own.
    ],
)
def test_a_job_that_is_healthy_or_cannot_be_judged_gets_no_advice(changes):
    assert advice_for(**changes) == {}


def test_less_memory_and_time_leave_a_margin():
    assert advice_for(**ROOMY) == {"memory": "--mem 19G", "time": "--time 2h"}


@pytest.mark.parametrize("seconds", [10, 100, 1000, 2200, 3600, 9000, 30_000, 200_000])
def test_a_shorter_time_holds_the_run_and_its_last_save(seconds):
    advised = advice_for(whole_seconds=seconds, time_limit=240 * HOUR, recovery=Recovery(save_seconds=600))["time"]
    assert parse_duration(advised.removeprefix("--time "), "--time") >= 1.5 * seconds + 600


def test_a_job_that_may_get_a_slower_gpu_keeps_more_time():
    mixed = Room(Policy(), [NODE, replace(NODE, gpus=(("v100", 4),))])
    assert advice_for(mixed, **ROOMY)["time"] == "--time 5h"
    assert advice_for(mixed, **ROOMY, asked=replace(ASKED, gpu_type="a100"))["time"] == "--time 2h"


def test_more_workers_come_with_their_cpus_and_less_memory_leaves_room_for_them():
    assert advice_for(**STALLED, **ROOMY) == {
        "workers": ("--cpus-per-task 7", "num_workers=6 in the script's DataLoader"),
        "memory": "--mem 43G",
        "time": "--time 2h",
    }


def test_more_workers_fit_into_the_memory_or_come_with_more():
    assert advice_for(**STALLED, memory_limit=24 * GB)["workers"][1].startswith("num_workers=5 ")
    assert advice_for(**STALLED, memory_limit=16 * GB)["workers"][0] == "--cpus-per-task 5 --mem 20G"
    assert advice_for(Room(Policy(), [NODE], takes_memory=False), **STALLED, memory_limit=16 * GB) == {}


def test_more_workers_are_no_help_where_all_cpus_of_the_node_are_busy():
    full = Room(Policy(), [replace(NODE, cpus=8)])
    assert advice_for(full, **STALLED)["workers"][0] == ""
    assert advice_for(full, **STALLED, cpu_share=0.95) == {}


@pytest.mark.parametrize(
    ("words", "change"),
    [
        (["--workers", "2"], "--workers 6"),
        (["--dataloader_num_workers=2"], "--dataloader_num_workers=6"),
        (["data.num_workers=2"], "data.num_workers=6"),
        (["workers"], "num_workers=6 in"),
    ],
)
def test_the_scripts_own_option_for_workers_is_named(words, change):
    assert advice_for(**STALLED, words=["python", "train.py", *words])["workers"][1].startswith(change)


def test_fewer_gpus_keep_the_ranks_the_time_and_enough_cpus_and_memory():
    assert advice_for(**ROOMY, used_gpus=[0]) == {"gpus": "--gpus 1 --ntasks-per-node 2 --cpus-per-task 4 --mem 19G"}
    assert "--cpus-per-task 2 " in advice_for(used_gpus=[0], peak_cpus=1)["gpus"]
    spread = Resources(ranks=2, nodes=2, ranks_per_node=1, gpus=8, gpus_per_node=4, gpu_type="a100")
    advised = advice_for(asked=spread, used_gpus=[0], needed_memory=30 * GB)
    assert advised == {"gpus": "--nodes 2 --gpus-per-node a100:1 --cpus-per-task 4 --mem 32G"}


def test_repeated_work_gets_more_saves_if_the_probe_makes_them_and_they_are_cheap():
    assert advice_for(is_saved_by_probe=True, times=times(repeated=900)) == {"repeated": "--save-every 5m"}
    assert advice_for(is_saved_by_probe=True, times=times(repeated=900, checkpoint=200)) == {}


def test_there_are_at_most_three_pieces():
    everything = times(data=2000, compute=1600, repeated=900)
    assert list(advice_for(**ROOMY, is_saved_by_probe=True, times=everything)) == ["workers", "repeated", "memory"]


def test_advice_stays_within_the_sites_policy():
    policy = Policy()
    policy.locked["mem_per_gpu"] = "site.toml"
    policy.bounds.append(Bound("time", is_max=False, typed="6h", source="site.toml"))
    assert advice_for(Room(policy, [NODE]), **ROOMY) == {"time": "--time 6h"}
