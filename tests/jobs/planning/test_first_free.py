"""--gpu-types and lists of partitions, as the flags that sbatch gets."""

import tomllib
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace

from computeai_hpc.cluster.schedulers.slurm.discovery import ClusterFacts, NodeKind, Partition, QosLimits
from computeai_hpc.cluster.schedulers.slurm.node_groups import NodeGroup, shorten
from computeai_hpc.cluster.site.policy import Policy
from computeai_hpc.cluster.site.settings import Settings
from computeai_hpc.errors import InputError, UnreachableError
from computeai_hpc.executor import parameters
from computeai_hpc.jobs.planning import batch_file, flavors
from computeai_hpc.jobs.planning.first_free import FirstFree, Survey
from computeai_hpc.spec import command_line
from computeai_hpc.spec.job import JobSpec, overlay
from computeai_hpc.spec.plan import Resources
from computeai_hpc.spec.toml import TomlFile
from computeai_hpc.tui.screens import submit_fields

CENTRES = tomllib.loads(Path(__file__).with_name("centres.toml").read_text())
A100 = NodeKind(count=4, cpus=32, memory_mb=256 * 1024, gpus=(("A100", 4),), partitions=("gpu",))
H100 = NodeKind(count=4, cpus=64, memory_mb=1024 * 1024, gpus=(("h100", 4),), partitions=("gpu",))
V100 = NodeKind(count=4, cpus=16, memory_mb=64 * 1024, gpus=(("v100", 4),), partitions=("gpu",))


def make_cluster(*nodes, **settings):
    """The first partition is the default. `settings` has the fields of some partitions."""
    names = list(dict.fromkeys(name for kind in nodes for name in kind.partitions))
    partitions = [Partition(name=name, default=name == names[0], **settings.get(name, {})) for name in names]
    return ClusterFacts(name="c", version="24.11", partitions=partitions, nodes=list(nodes))


def apart(**settings):
    cpus = NodeKind(count=2, cpus=8, memory_mb=8192, partitions=("cpu",))
    return make_cluster(cpus, replace(A100, partitions=("a",)), replace(H100, partitions=("h",)), **settings)


PLAIN = make_cluster(A100, H100, V100)
FEATURED = make_cluster(
    replace(A100, features=("ib", "amd", "gpu_a100")),
    replace(H100, features=("ib", "hopper")),
    replace(V100, features=("ib", "volta")),
)


def choose(line, cluster=PLAIN, site="generic", check_access=lambda asked: None, disabled=()):
    settings = Settings({"COMPUTEAI_SITE": site, "HOME": "/nowhere"})
    settings.policy.disabled |= dict.fromkeys(disabled, "the site's file")
    groups = [NodeGroup(kind, f"n{position}") for position, kind in enumerate(cluster.nodes)]
    spec = flavors.combine_options(settings, command_line.parse(line.split()))
    survey = Survey(lambda: groups, check_access)
    chosen = FirstFree("torch", settings.profile, settings.policy, cluster, survey).resolve(spec)
    return batch_file.resource_flags(chosen.allocation, settings.profile), " ".join(chosen.notes)


def refusal(*arguments, **options):
    with pytest.raises(InputError) as caught:
        choose(*arguments, **options)
    return str(caught.value)


def test_types_with_partitions_of_their_own_need_only_a_list():
    flags, notes = choose("--gpus 2 --gpu-types a100,H100", apart())
    assert (flags["partition"], flags["gres"]) == ("a,h", "gpu:2")
    assert not {"constraint", "exclude"} & set(flags)
    assert (flags["cpus-per-task"], flags["mem"]) == (8, "128G")
    assert notes == "On any of its nodes, the job gets the smallest node's share of CPUs and memory."


@pytest.mark.parametrize(
    ("line", "constraint"),
    [
        ("--gpus 2", "gpu_a100|hopper"),
        ("--gpus 2 -C ib", "ib&(gpu_a100|hopper)"),
        ("--gpus 8", "[gpu_a100|hopper]"),
        ("--gpus 8 -C ib", "ib&[gpu_a100|hopper]"),
    ],
)
def test_features_tell_the_types_apart_and_keep_several_nodes_to_one(line, constraint):
    flags, _ = choose(f"{line} --gpu-types a100,h100", FEATURED)
    assert flags["constraint"] == constraint and "exclude" not in flags


@pytest.mark.parametrize("line", ["-C [ib*1]", "--sbatch=--prefer=ib"])
def test_a_constraint_that_cannot_be_added_to_gives_way_to_an_exclusion(line):
    flags, _ = choose(f"--gpu-types a100,h100 {line}", FEATURED)
    assert flags["exclude"] == "n2" and "hopper" not in flags.get("constraint", "")


def test_without_features_the_other_nodes_are_excluded():
    flags, notes = choose("--gres gpu:1 --gpu-types a100,h100")
    assert (flags["exclude"], flags["gres"], flags["cpus-per-task"]) == ("n2", "gpu:1", 8)
    assert "different types" not in notes
    assert "different types" in choose("--gpus 8 --gpu-types a100,h100")[1]


def test_a_node_that_also_has_other_gpus_or_slices_is_excluded():
    sliced = replace(A100, gpus=(("a100", 2), ("a100_1g.10gb", 14)), features=("ampere",))
    cluster = make_cluster(replace(A100, features=("ampere",)), replace(H100, features=("hopper",)), sliced)
    assert choose("--gpu-types a100,h100", cluster)[0]["exclude"] == "n2"
    assert "also has a100_1g.10gb" in refusal("--gpu-types a100,h100", make_cluster(sliced, H100))


def test_types_that_only_features_name():
    kinds = [replace(kind, gpus=(("", 4),), features=(kind.gpus[0][0],)) for kind in (A100, H100, V100)]
    assert choose("--gpu-types a100,h100", make_cluster(*kinds))[0]["constraint"] == "A100|h100"
    assert choose("--gpu-types h100", make_cluster(*kinds))[0]["constraint"] == "h100"


def test_a_type_is_sought_in_the_partition_that_is_named_after_it():
    a100 = replace(A100, partitions=("spot", "gpu-a100-dev", "gpu-a100"))
    cluster = make_cluster(V100, a100, replace(H100, partitions=("spot", "gpu-h100")))
    assert choose("--gpu-types v100,a100,h100", cluster)[0]["partition"] == "gpu,gpu-a100,gpu-h100"


def test_one_type_is_asked_for_by_name():
    assert choose("--gpus 2 --gpu-types a100,a100")[0]["gres"] == "gpu:A100:2"


def test_the_nodes_are_as_many_as_every_type_needs():
    cluster = make_cluster(A100, replace(H100, gpus=(("h100", 8),)))
    flags, _ = choose("--gpus 8 --gpu-types a100,h100", cluster)
    assert (flags["nodes"], flags["gres"]) == (2, "gpu:4") and "exclusive" not in flags


def test_a_job_with_all_of_a_nodes_gpus_gets_all_of_whichever_node():
    flags, notes = choose("--gpus 4 --gpu-types a100,h100")
    assert (flags["exclusive"], flags["mem"], flags["cpus-per-task"], notes) == (None, "0M", 8, "")
    assert "exclusive" in choose("--gpus 4 -p a,h", apart())[0]
    flags, _ = choose("--gpus 4 --gpu-types a100,h100 -c 2 --mem 9G")
    assert (flags["cpus-per-task"], flags["mem"]) == (2, "9G") and "exclusive" not in flags


def test_the_sites_limits_keep_a_job_from_whole_nodes():
    cluster = apart(h={"max_cpus_per_node": 48, "max_memory_per_cpu": 4096})
    flags, _ = choose("--gpus 4 --gpu-types a100,h100", cluster)
    assert (flags["cpus-per-task"], flags["mem"]) == (8, "128G") and "exclusive" not in flags


@pytest.mark.parametrize(
    ("limits", "has_whole_nodes"),
    [
        (QosLimits(per_job={"cpu": 64, "mem": 1024 * 1024}), True),
        (QosLimits(per_user={"cpu": 128, "mem": 2048 * 1024, "gpu": 8}), True),
        (QosLimits(per_user={"cpu": 128, "mem": 2048 * 1024, "gpu": 16}), False),
        (QosLimits(per_node={"cpu": 48, "mem": 512 * 1024}), False),
    ],
)
def test_only_a_qos_that_the_largest_node_exceeds_keeps_a_job_from_whole_nodes(limits, has_whole_nodes):
    flags, _ = choose("--gpus 4 --gpu-types a100,h100", replace(PLAIN, qos={"normal": limits}))
    assert ("exclusive" in flags, flags["mem"] == "0M") == (has_whole_nodes, has_whole_nodes)


def test_in_partitions_of_whole_nodes_any_job_gets_all_of_its_node():
    whole = {"whole_nodes": True}
    flags, notes = choose("--gpus 1 -p a,h", apart(a=whole, h=whole))
    assert (flags["exclusive"], flags["mem"], notes) == (None, "0M", "")
    for shared in (apart(a=whole), replace(apart(a=whole, h=whole), submit_filter=True)):
        flags, _ = choose("--gpus 1 -p a,h", shared)
        assert "exclusive" not in flags and flags["mem"] == "64G"


@pytest.mark.parametrize("flag", ["--oversubscribe", "-s", "--exclusive=user"])
def test_the_users_own_way_of_sharing_nodes_is_kept(flag):
    flags, _ = choose(f"--gpus 4 -p a,h --sbatch={flag}", apart())
    assert "exclusive" not in flags and flags["mem"] == "256G"


def test_a_list_of_partitions_is_planned_while_slurm_does_not_answer():
    def time_out(asked):
        raise UnreachableError("no answer")

    assert choose("--gpus 1 -p a,h", apart(), check_access=time_out)[0]["partition"] == "a,h"
    with pytest.raises(UnreachableError):
        choose("--gpu-types a100,h100", check_access=time_out)


def test_the_partitions_own_defaults_are_left_to_slurm_if_all_have_them():
    small = {"cpus_per_gpu": 4, "sets_memory": True}
    both = apart(a=small, h={"cpus_per_gpu": 12, "sets_memory": True})
    flags, _ = choose("--gpus 2 -p a,h", both)
    assert flags["partition"] == "h,a" and not {"cpus-per-task", "mem"} & set(flags)
    flags, _ = choose("--gpus 2 -p a,h", apart(a=small))
    assert (flags["cpus-per-task"], flags["mem"]) == (8, "128G")
    uneven, _ = choose("--gpus 5 -p a,h", both)
    assert "gpus-per-task" in uneven and uneven["cpus-per-task"] == 8


def test_a_place_where_the_job_cannot_run_is_left_out():
    cluster = apart(a={"max_seconds": 3600})
    flags, notes = choose("--gpus 1 -p a,h,cpu --time 2h", cluster)
    assert (flags["partition"], flags["cpus-per-task"]) == ("h", 16)
    assert 'Leaving out partition "a": --time 2h is over its limit.' in notes and 'Leaving out partition "cpu"' in notes
    flags, notes = choose("--gpu-types a100,h100 --mem 500G")
    assert flags["gres"] == "gpu:h100:1" and notes.startswith("Leaving out a100: no node")
    _, notes = choose("--gpu-types a100,h100 -p cpu,a", cluster)
    assert "Leaving out h100: the job's partitions have no such nodes. These have some: h." in notes
    assert "is over the limit" in refusal("--gpu-types a100,h100 -p cpu,a --time 2h", cluster)


def test_the_default_time_suits_every_partition():
    flags, notes = choose("--gpus 1 -p a,h", apart(a={"max_seconds": 3600}))
    assert (flags["partition"], flags["time"]) == ("a,h", "01:00:00") and "time limit is 1h" in notes


def test_with_slices_a_partition_need_only_allow_the_shortest():
    cluster = apart(a={"max_seconds": 3600})
    flags, _ = choose("--gpus 1 -p a,h --time 8h --time-min 30m", cluster)
    assert (flags["partition"], flags["time"]) == ("a,h", "08:00:00")
    strict = replace(cluster, checks_every_partition=True)
    assert choose("--gpus 1 -p a,h --time 8h --time-min 30m", strict)[0]["time"] == "01:00:00"
    assert choose("--gpus 1 -p a,h --time 8h --time-min 2h", cluster)[0]["partition"] == "h"


def test_a_type_that_the_account_or_the_qos_may_not_use_is_left_out():
    def refuse_h100(asked):
        if asked.gpu_type == "h100":
            raise InputError("no quota")

    flags, notes = choose("--gpu-types a100,h100,v100", check_access=refuse_h100)
    assert flags["exclude"] == "n1" and "Leaving out h100: no quota." in notes
    limited = replace(PLAIN, qos={"normal": QosLimits(per_user={"gpu:h100": 1})})
    assert choose("--gpus 2 --gpu-types a100,h100", limited)[0]["gres"] == "gpu:A100:2"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--gpu-types a100,h10", "no h10 GPUs\n  It has a100, h100, v100.\n  Try: --gpu-types a100,h100"),
        ("--gpu-types a100:2,h100", "is not a list of types"),
        ("--gpu-types ,", "is not a list of types"),
        ("--gpu-types 2", "is not a list of types"),
        ("--gpu-types a100,h100 --gpus a100:2", "Try: --gpus 2 --gpu-types a100,h100"),
        ("--gpu-types a100,h100 --gres gpu:a100", "both say which type"),
        ("--gpu-types a100,h100 --gres shard:1", "a share of a GPU"),
        ("--gpu-types a100,h100 -p gpu,gpi", 'there is no partition "gpi"'),
        ("--gpu-types a100,h100 --gpus-per-node 8", "has 8 a100 GPUs"),
    ],
)
def test_refusals(line, message):
    assert message in refusal(line)


def test_without_lists_of_partitions_the_types_must_share_one():
    assert "turned off by the site's file" in refusal("--gpu-types a100,h100", apart(), disabled=["partition_lists"])
    assert choose("--gpu-types a100,h100", disabled=["partition_lists"])[0]["exclude"] == "n2"


def test_a_site_that_hides_its_nodes_is_not_trusted_to_have_no_other_types():
    private = ClusterFacts(name="c", version="24.11")
    assert "keeps its nodes private" in refusal("--gpu-types a100,h100", private)
    assert choose("--gpus 1 -p a,h", private)[0]["partition"] == "a,h"


def centre(name):
    return msgspec.convert(CENTRES[name] | {"name": name, "version": "24.11"}, ClusterFacts)


def test_sites_that_name_types_in_their_own_way():
    flags, _ = choose("-A p --gpu-types v100-16g,v100-32g", centre("jean-zay"), "jean-zay")
    assert (flags["account"], flags["partition"], flags["constraint"]) == ("p@v100", "gpu_p13", "v100-16g|v100-32g")
    assert "p@a100 and p@h100" in refusal("-A p --gpu-types a100,h100", centre("jean-zay"), "jean-zay")
    flags, _ = choose("--gpus 2 --gpu-types a100,h100", centre("tacc lonestar6"), "tacc")
    assert flags["partition"] == "gpu-a100,gpu-h100" and not {"gres", "exclude"} & set(flags)
    assert choose("--gpu-types a100l,v100", centre("mila"), "mila")[0]["constraint"] == "80gb|32gb"


@pytest.mark.parametrize(
    ("earlier", "later", "result"),
    [
        ("--gpus a100:2", "--gpu-types a,b", "--gpus 2 --gpu-types a,b"),
        ("--gpus-per-node gpu:2", "--gpu-types a,b", "--gpus-per-node gpu:2 --gpu-types a,b"),
        ("--gres tmp:1,gpu:a100:2", "--gpu-types a,b", "--gres tmp:1,gpu:2 --gpu-types a,b"),
        ("--gres gpu:2", "--gpu-types a,b", "--gres gpu:2 --gpu-types a,b"),
        ("--gpus 2 --gpu-types a,b", "--gpus v100:1", "--gpus v100:1"),
        ("--gpus 2 --gpu-types a,b", "--gpus 4", "--gpus 4 --gpu-types a,b"),
    ],
)
def test_a_later_choice_of_types_replaces_an_earlier_one(earlier, later, result):
    earlier, later, result = (command_line.parse(line.split()) for line in (earlier, later, result))
    assert overlay(earlier, later) == result


def test_a_job_file_the_executor_and_the_form_take_the_types(tmp_path):
    (tmp_path / "job.toml").write_text('gpu_types = ["a100", "h100"]\npartition = ["a", "h"]\n')
    file = TomlFile(tmp_path / "job.toml")
    assert file.job_options(file.table) == {"gpu_types": "a100,h100", "partition": "a,h"}
    spec = parameters.to_spec(parameters.normalise({"gpus_per_node": 2, "gpu_types": ["a100", "h100"]}), 1)
    assert (spec.gpus_per_node, spec.gpu_types) == ("2", "a100,h100")
    values = submit_fields.make_values(JobSpec(gpus_per_node="2", gpu_types="a100,h100", partition="a,h"))
    from_form = submit_fields.make_spec(values | {"gpu_type": "v100"})
    assert (from_form.gpus_per_node, from_form.gpu_types, from_form.partition) == ("2", "a100,h100", "a,h")


@pytest.mark.parametrize(
    ("rule", "line", "message"),
    [
        ('disabled = ["gpu_types"]', "--gpu-types a,b", "--gpu-types is not allowed here"),
        ('locked = ["gpus"]', "--gpu-types a,b", "--gpu-types is not allowed here"),
        ('disabled = ["partition_lists"]', "-p a,b", "--partition takes only one name here"),
    ],
)
def test_admins_can_turn_each_off(tmp_path, rule, line, message):
    (tmp_path / "site.toml").write_text(rule)
    file = TomlFile(tmp_path / "site.toml")
    policy = Policy()
    policy.add(file, file.table)
    policy.check_options(JobSpec(partition="a"), JobSpec())
    with pytest.raises(InputError, match=message):
        policy.check_options(command_line.parse(line.split()), JobSpec())


def test_default_types_give_no_gpu_to_a_job_that_asks_for_none():
    settings = Settings({"COMPUTEAI_SITE": "generic", "HOME": "/nowhere"})
    settings.defaults = JobSpec(gpu_types="a100,h100")
    assert flavors.combine_options(settings, JobSpec()).gpus_per_node is None
    assert flavors.combine_options(settings, JobSpec(gres="shard:1")).gpu_types is None


def test_the_ranks_divide_the_cpus_of_the_smallest_node():
    asked = Resources(ranks=12, nodes=3, ranks_per_node=4, cpus_per_task=2, cpus_follow_node=True)
    assert asked.count_cpus_per_rank({"SLURM_JOB_CPUS_PER_NODE": "64,32(x2)"}) == 8
    assert asked.count_cpus_per_rank({}) == 2


def test_names_are_shortened_as_slurm_spells_them():
    names = ["n9", "n10", "n11", "n13", "g001", "g002", "login", "r1n1", "r2n1"]
    assert shorten(names) == "n9,n[10-11,13],g[001-002],r1n1,r2n1,login"
