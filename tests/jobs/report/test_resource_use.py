from types import SimpleNamespace

from computeai_hpc.jobs.report import resource_use
from computeai_hpc.jobs.report.job_report import add_up
from computeai_hpc.jobs.report.resource_use import NodeRun
from computeai_hpc.jobs.report.time_split import TimeReport, TimeSplit
from computeai_hpc.storage.workspace.samples import GpuSample, UsageSample

MB = 2**20
GB = 2**30


def sample(seconds, host="n1", **fields):
    return UsageSample(**{"host": host, "seconds": seconds, "cpus": 1, "memory": GB, "memory_bound": GB} | fields)


def gpu(id="a", index=0, percent=0, memory=0):
    return GpuSample(id=id, index=index, percent=percent, memory=memory)


def run(*samples, peaks=(), attempt=None):
    return NodeRun(attempt, list(samples), list(peaks))


def test_a_mean_goes_by_time_since_early_samples_are_dense():
    runs = [run(sample(1, cpus=0, gpus=[gpu()]), sample(10, cpus=4, gpus=[gpu(percent=100, memory=GB)]))]
    (use,) = resource_use.summarise_gpus(runs)
    assert (use.percent, use.peak_memory, resource_use.summarise_nodes(runs)[0].cpus) == (90, GB, 3.6)


def test_a_gpu_counts_once_over_attempts_and_another_nodes_does_not_join_it():
    runs = [
        run(sample(5, gpus=[gpu(percent=20)])),
        run(sample(5, gpus=[gpu("b"), gpu(index=1, percent=40)])),
        run(sample(5, host="n2", gpus=[gpu(percent=None)])),
    ]
    found = [(use.host, use.id, use.percent) for use in resource_use.summarise_gpus(runs)]
    assert found == [("n1", "a", 30), ("n1", "b", 0), ("n2", "a", None)]


def test_a_gpu_is_unused_only_if_it_neither_worked_nor_held_anything():
    def is_unused(*looks):
        samples = [sample(second + 1, gpus=[look]) for second, look in enumerate(looks)]
        return resource_use.summarise_gpus([run(*samples)])[0].is_unused

    assert is_unused(gpu(memory=500 * MB), gpu(memory=503 * MB))  # The driver keeps this for itself.
    assert not is_unused(gpu(), gpu(memory=400 * MB))
    assert not is_unused(gpu(memory=9 * GB), gpu(memory=9 * GB))
    assert not is_unused(gpu(), gpu(percent=0.1))
    assert not is_unused(gpu(percent=None))


def test_the_needed_memory_covers_a_peak_of_all_ranks_after_the_last_sample():
    late = run(sample(9, memory_bound=5 * GB, largest_process=2 * GB), peaks=[6 * GB, 6 * GB])
    assert 13 * GB < resource_use.bound_memory([late]) < 14 * GB
    assert resource_use.summarise_nodes([late])[0].peak_memory == 6 * GB


def test_memory_is_unknown_where_the_work_ran_out_of_sight():
    outside = run(sample(1), sample(9, is_partial=True))
    assert resource_use.bound_memory([outside]) is None and resource_use.summarise_nodes([outside]) == []
    assert resource_use.bound_memory([run(sample(1, memory_bound=None))]) is None


def test_a_task_is_well_sampled_only_on_all_of_its_nodes_and_to_its_end():
    attempt = SimpleNamespace(seconds=1000, started=SimpleNamespace(ranks=2))

    def is_well_sampled(*lasts):
        runs = [run(*(sample(last - n) for n in range(5, 0, -1)), peaks=[GB], attempt=attempt) for last in lasts]
        return resource_use.is_well_sampled(SimpleNamespace(last=attempt), runs)

    assert is_well_sampled(950, 990)
    assert not is_well_sampled(990)
    assert not is_well_sampled(990, 600)


def test_a_sweeps_goodput_weighs_its_tasks_by_their_time():
    def task(allocated, goodput, **parts):
        return TimeReport(time=TimeSplit(queue=1, **parts), wall=allocated + 1, allocated=allocated, goodput=goodput)

    total = add_up([task(10, 0.1, compute=1), task(30, 0.9, compute=27), task(0, None, compute=0, data=0)])
    assert (total.goodput, total.wall, total.time) == (0.7, 43, TimeSplit(queue=3, compute=28))
    assert add_up([task(10, 0.5), task(10, None)]).goodput == 0.5
