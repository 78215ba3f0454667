import pytest

from computeai_hpc.cluster.schedulers.slurm import updating

BEFORE = {"nodes": "2", "ntasks-per-node": "4", "time": "04:00:00", "constraint": "a100", "mem": "64G"}


@pytest.mark.parametrize(
    ("changes", "fields"),
    [
        ({"time": "01:00:00", "partition": "a,b"}, {"TimeLimit": "01:00:00", "Partition": "a,b"}),
        ({"time-min": "00:30:00"}, {"TimeMin": "00:30:00", "TimeLimit": "04:00:00"}),
        ({"constraint": None}, {"Features": ""}),
        ({"mem": None, "mem-per-cpu": "2G"}, {"MinMemoryCPU": "2048"}),
        ({"cpus-per-task": "3"}, {"CPUsPerTask": "3", "MinCPUsNode": "12", "NumCPUs": "24"}),
    ],
)
def test_changed_flags_become_fields(changes, fields):
    after = {name: value for name, value in (BEFORE | changes).items() if value}
    assert updating.find_fixed(BEFORE, after) is None
    assert updating.make_fields(BEFORE, after) == fields


@pytest.mark.parametrize("changes", [{"nodes": "1"}, {"gres": "gpu:v100:4"}, {"mem": None}, {"time": None}])
def test_what_slurm_cannot_change_is_named(changes):
    after = {name: value for name, value in (BEFORE | changes).items() if value}
    assert [updating.find_fixed(BEFORE, after)] == list(changes)


def test_each_part_of_a_heterogeneous_job_has_its_flags():
    directives = ["--time=1", '--constraint="a|b"', "--requeue", "hetjob", "--time=2"]
    assert updating.split_components(directives) == [{"time": "1", "constraint": "a|b", "requeue": ""}, {"time": "2"}]


def test_a_change_is_undone_with_what_slurm_had():
    shown = "JobId=7 Account=(null) TimeLimit=04:00:00 TimeMin=N/A Partition=gpu CPUs/Task=4 MinMemoryCPU=1.50G"
    changes = {"TimeLimit": "60", "TimeMin": "30", "MinMemoryNode": "1024"}
    undoing = updating.choose_undoing(updating.parse_fields(shown), changes)
    assert undoing == {"TimeLimit": "04:00:00", "TimeMin": "0", "MinMemoryCPU": "1536"}


@pytest.mark.parametrize(
    ("complaint", "started"),
    [
        ("7_1-2: Job is no longer pending execution\n7_3: No error", ["7_1", "7_2"]),
        ("Job is no longer pending execution for job 7_[1-3]", ["7_1", "7_2", "7_3"]),
        ("7_1: Job is no longer pending execution\n7_2-3: Access/permission denied", None),
        ("", None),
    ],
)
def test_jobs_that_have_started_are_told_from_a_refusal(complaint, started):
    assert updating.list_not_waiting(["7_1", "7_2", "7_3"], complaint) == started
