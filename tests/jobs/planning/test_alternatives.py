import msgspec

from computeai_hpc.cluster.schedulers.slurm.discovery import ClusterFacts, NodeKind, Partition
from computeai_hpc.jobs.planning import alternatives, sooner
from computeai_hpc.spec.command_line import spell
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.spec.plan import CheckpointRules, Code, Plan, Program, Recovery, Resources

CLUSTER = ClusterFacts(
    name="c",
    partitions=[
        Partition(name="gpu", default=True),
        Partition(name="same"),
        Partition(name="ahead", priority_tier=2, max_seconds=3600),
        Partition(name="spot", preempt_mode="REQUEUE"),
        Partition(name="closed", open=False),
    ],
    nodes=[
        NodeKind(count=2, cpus=16, memory_mb=1, gpus=(("a100", 4),), partitions=("gpu", "same", "ahead")),
        NodeKind(count=2, cpus=16, memory_mb=1, gpus=(("v100", 4),), partitions=("gpu",)),
        NodeKind(count=2, cpus=16, memory_mb=1, gpus=(("a100", 4), ("t4", 1)), partitions=("spot", "closed")),
    ],
)
ASKED = Resources(ranks=8, nodes=2, ranks_per_node=4, gpus=8, gpus_per_node=4, gpu_type="a100", seconds=4 * 3600)


def propose(requeues=True, **changes):
    plan = Plan(
        name="job",
        scheduler="slurm",
        allocation=msgspec.structs.replace(ASKED, **changes),
        program=Program(command=[], launcher="none"),
        code=Code(project="/"),
        recovery=Recovery(enabled=requeues),
        checkpoints=CheckpointRules(),
    )
    return {" ".join(spell(one.change)): one.trade for one in alternatives.propose(JobSpec(), plan, CLUSTER)}


def test_each_kind_of_change_says_what_it_costs():
    assert propose() == {
        "--partition gpu,spot": "It can be preempted in spot.",
        "--time-min 30m": "It then runs in slices and waits again for each, so its script must save and resume.",
        "--gpu-types a100,v100": "It may get v100 GPUs, which can be slower or have less memory.",
        "--nodes 1 --gpus-per-node a100:4": "With 4 GPUs in place of 8, it trains more slowly and on a smaller batch.",
    }


def test_a_partition_of_the_same_nodes_helps_only_if_it_goes_first():
    proposed = list(propose(seconds=600, nodes=1))
    assert proposed == [
        "--partition gpu,ahead",
        "--gpu-types a100,v100",
        "--partition gpu,spot",
    ]


def test_a_job_that_cannot_go_on_is_not_sliced():
    assert "--time-min 30m" not in propose(requeues=False)


def test_a_waiting_job_does_not_stand_in_its_own_way():
    # It takes half of the partition's CPUs for four hours.
    assert sooner.count_own_delay(ASKED, CLUSTER.partitions[0], CLUSTER) == 2 * 3600
