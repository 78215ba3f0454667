"""The parts of the Executor that need no job."""

import pickle

import pytest
import submitit

from computeai_hpc.executor import bundle, parameters


def test_auto_executor_passes_slurm_parameters_to_ours_and_to_no_other(tmp_path):
    ours = submitit.AutoExecutor(tmp_path, cluster="computeai", slurm_max_num_timeout=7)
    other = submitit.AutoExecutor(tmp_path, cluster="local", slurm_max_num_timeout=7)
    for executor in (ours, other):
        executor.update_parameters(slurm_partition="spot", timeout_min=9)
    assert (ours._executor.max_num_timeout, ours.parameters) == (7, {"partition": "spot", "time": 9})
    assert other.parameters["timeout_min"] == 9 and "partition" not in other.parameters


def test_cpus_per_gpu_and_gpus_per_task_become_what_a_job_asks_for():
    given = {"tasks_per_node": 2, "slurm_gpus_per_task": 2, "cpus_per_gpu": 3, "exclusive": True, "comment": "x"}
    spec = parameters.to_spec(parameters.normalise(given), slices=1)
    assert (spec.gpus_per_node, spec.cpus_per_task) == ("4", 6)
    assert "--comment=x" in spec.sbatch


def test_each_task_reads_its_own_pickle(tmp_path):
    bundle.write(tmp_path / "all", ["a", "bb", "ccc"], most_bytes=1000)
    assert [pickle.loads(bundle.read(tmp_path / "all", index)) for index in range(3)] == ["a", "bb", "ccc"]


@pytest.mark.parametrize("items", [["x" * 600, "y"], ["y", "x" * 2000]])
def test_pickles_that_are_too_large_or_look_it_are_refused(tmp_path, items):
    with pytest.raises(RuntimeError, match="max_pickle_size_gb"):
        bundle.write(tmp_path / "all", items, most_bytes=1000)
    assert not list(tmp_path.iterdir())
