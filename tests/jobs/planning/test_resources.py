import msgspec
import pytest

from computeai_hpc.cluster.schedulers.slurm import discovery
from computeai_hpc.cluster.schedulers.slurm.directives import directive, parse_user_flag
from computeai_hpc.cluster.schedulers.slurm.discovery import ClusterFacts, NodeKind, Partition, QosLimits
from computeai_hpc.cluster.site.policy import Policy
from computeai_hpc.cluster.site.profile import Flavor, Profile
from computeai_hpc.cluster.site.settings import Settings, bundled_profiles
from computeai_hpc.errors import InputError
from computeai_hpc.jobs.planning import batch_file, gpu_memory
from computeai_hpc.jobs.planning.resources import resolve
from computeai_hpc.spec.job import JobSpec

CLUSTER = ClusterFacts(
    name="c",
    partitions=[Partition(name="cpu", default=True), Partition(name="gpu", max_seconds=7200)],
    nodes=[
        NodeKind(count=9, cpus=128, memory_mb=256_000, partitions=("cpu",)),
        NodeKind(count=4, cpus=64, memory_mb=512 * 1024, gpus=(("a100", 4),), partitions=("gpu",)),
    ],
)


def flags(site="generic", cluster=CLUSTER, **options):
    settings = Settings({"COMPUTEAI_SITE": site, "HOME": "/nowhere"})
    asked = resolve(JobSpec(**options), "torch", settings.profile, settings.policy, cluster).allocation
    return " ".join(directive(*pair) for pair in batch_file.resource_flags(asked, settings.profile).items())


def with_gpu_partition(**changes):
    return msgspec.structs.replace(CLUSTER, partitions=[Partition(name="gpu", default=True, **changes)])


def test_defaults_are_the_gpus_share_in_the_only_partition_that_has_any():
    assert flags(gpus="A100:2") == (
        "--partition=gpu --nodes=1 --ntasks-per-node=2 --gres=gpu:a100:2 --cpus-per-task=16 --mem=256G --time=02:00:00"
    )
    assert flags() == "--nodes=1 --ntasks-per-node=1 --time=04:00:00"


def test_the_sites_own_defaults_and_limits_win():
    left_alone = flags(cluster=with_gpu_partition(cpus_per_gpu=8, sets_memory=True), gpus="1")
    assert "--mem" not in left_alone and "--cpus" not in left_alone
    assert "--mem=32G" in flags(cluster=with_gpu_partition(max_memory_per_cpu=2048), gpus="1")


def test_what_a_qos_or_a_submit_filter_may_allow_is_left_to_slurm():
    assert "--time=1-00:00:00" in flags(gpus="1", time="1d", qos="long")
    filtered = msgspec.structs.replace(CLUSTER, submit_filter=True)
    assert "--partition=gpu" in flags(cluster=filtered, gpus="1")
    also_long = [Partition(name="cpu", default=True, max_seconds=3600), Partition(name="gpu")]
    asked = flags(cluster=msgspec.structs.replace(filtered, partitions=also_long), time="1d")
    assert asked == "--nodes=1 --ntasks-per-node=1 --time=1-00:00:00"


@pytest.mark.parametrize(
    ("site", "wanted", "unwanted"),
    [
        ("nersc", ["--constraint=gpu", "--gpus-per-node=a100:4"], ["--gres"]),
        ("frontier", ["--ntasks-per-node=4"], ["--gres", "--gpus"]),
        ("tacc", ["--ntasks-per-node=4"], ["--gres", "--gpus", "--mem"]),
        ("jean-zay", ["--account=p@a100", "--constraint=a100", "--gres=gpu:4"], ["--mem"]),
        ("lumi", ["--gpus-per-node=a100:4"], ["--gres"]),
        ("sherlock", ["--gpus=a100:8"], ["--gres"]),
    ],
)
def test_sites_ask_in_their_own_way(site, wanted, unwanted):
    asked = flags(site, nodes=2, gpus_per_node="a100:4", account="p", partition="gpu")
    assert set(wanted) <= set(asked.split()) and not any(flag in asked for flag in unwanted)


@pytest.mark.parametrize("site", sorted(set(bundled_profiles()) - {"generic", "local"}))
def test_real_sites_are_marked_untried(site):
    assert Settings({"COMPUTEAI_SITE": site, "HOME": "/nowhere"}).profile.untried


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"site": "lumi"}, "needs an account"),
        ({"site": "jean-zay", "account": "p", "mem": "1G"}, "refuses --mem"),
        ({"gpus": "1", "partition": "cpu"}, "Try: --partition gpu"),
        ({"gpus": "1", "nodes": 2}, "cannot be spread"),
        ({"gpus": "8", "gpus_per_node": "3"}, "do not agree"),
        ({"gpus": "4", "cpus_per_task": 32}, "Try: --cpus-per-task 16"),
        ({"mem": "1G", "mem_per_cpu": "1G"}, "cannot be used together"),
        ({"account": "a\n#SBATCH --uid=0"}, "line break"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(InputError, match=message):
        flags(**options)


def test_passed_flags():
    typed = ["--exclusive", "--mail-type END", "-x n1", "--comment='a b'"]
    lines = [directive(*parse_user_flag(text)) for text in typed]
    assert lines == ["--exclusive", "--mail-type=END", "--exclude=n1", '--comment="a b"']
    for text in ("--out=x", "--wrap=id", "-N 2", "exclusive", "--exclusive --hold"):
        with pytest.raises(InputError):
            parse_user_flag(text)


def test_gres_as_real_nodes_list_it():
    node = "NodeName=g CPUTot=64 Gres=gpu:a100:3(S:0-1),gpu:1g.5gb:7(S:0),shard:8 RealMemory=9 Reason=Gres=gpu:9"
    assert discovery.node_kind(discovery.parse_rows(node, "NodeName")[0]).gpus == (("a100", 3), ("1g.5gb", 7))


def with_nodes(*kinds):
    nodes = [NodeKind(count=2, cpus=64, memory_mb=512_000, partitions=("gpu",), **kind) for kind in kinds]
    return msgspec.structs.replace(with_gpu_partition(), nodes=nodes)


def test_mig_slices_are_no_gpus_unless_they_are_asked_for():
    cluster = with_nodes({"gpus": (("a100", 4),)}, {"gpus": (("a100_1g.10gb", 28),)})
    assert "--gres=gpu:a100:1 --cpus-per-task=16 --mem=125G" in flags(cluster=cluster, gpus="1")
    assert "--nodes=2 --ntasks-per-node=4 --gres=gpu:a100:4" in flags(cluster=cluster, gpus="8")
    assert "--cpus-per-task=2 " in flags(cluster=cluster, gpus="a100_1g.10gb:1")
    mixed = with_nodes({"gpus": (("a100", 3), ("1g.5gb", 7))})
    assert "--gres=gpu:a100:3 --cpus-per-task=16" in flags(cluster=mixed, gpus="3")


def test_a_share_is_whole_cores():
    assert "--cpus-per-task=20 " in flags(cluster=with_nodes({"gpus": (("", 3),), "threads": 2}), gpus="1")


def test_nodes_that_cannot_run_our_python_are_refused():
    with pytest.raises(InputError, match="are sparc64, and computeai is installed for"):
        flags(cluster=with_nodes({"architecture": "sparc64"}))


@pytest.mark.parametrize(
    ("size", "kinds", "expected"),
    [
        ("40G", [("a100", ()), ("v100", ())], ("a100", None)),
        ("80G", [("a100", ("40gb",)), ("a100", ("80gb",))], (None, "80gb")),
        (
            "32G",
            [("", ("GPU_MEM:11GB",)), ("", ("GPU_MEM:32GB",)), ("", ("GPU_MEM:80GB",))],
            (None, "GPU_MEM:32GB|GPU_MEM:80GB"),
        ),
        ("80G", [("a100_80gb", ("mem512g",)), ("a100_1g.10gb", ("mem512g",))], ("a100_80gb", None)),
        ("16G", [("a100", ()), ("v100", ())], (None, None)),
    ],
)
def test_gpus_are_chosen_by_their_memory(size, kinds, expected):
    nodes = with_nodes(*({"gpus": ((name, 4),), "features": features} for name, features in kinds)).nodes
    assert gpu_memory.choose(size, None, nodes) == (*expected, None)


def test_gpu_memory_chooses_the_partition_and_is_not_the_hosts():
    nodes = [
        NodeKind(count=1, cpus=8, memory_mb=9999, gpus=((name, 4),), features=("192gb",), partitions=(name,))
        for name in ("v100", "h100")
    ]
    cluster = ClusterFacts(
        name="c", partitions=[Partition(name="v100", default=True), Partition(name="h100")], nodes=nodes
    )
    profile = Profile(flavors={"big": Flavor(gpu_memory="80G")})
    assert resolve(JobSpec(flavor="big", gpus="1"), "torch", profile, Policy(), cluster).allocation.partition == "h100"


def test_a_bare_size_is_not_taken_for_the_memory_of_an_unknown_gpu():
    kinds = [{"gpus": (("rtx2080ti", 4),), "features": ("256gb",)}, {"gpus": (("a100", 4),), "features": ("80gb",)}]
    assert gpu_memory.choose("80G", None, with_nodes(*kinds).nodes) == ("a100", None, None)


def test_a_type_that_the_user_names_overrides_a_flavors_gpu_memory():
    cluster = with_nodes({"gpus": (("t4", 4),)}, {"gpus": (("h100", 4),)})
    profile = Profile(flavors={"big": Flavor(gpu_memory="80G")})
    assert resolve(JobSpec(flavor="big", gpus="t4:1"), "torch", profile, Policy(), cluster).allocation.gpu_type == "t4"


@pytest.mark.parametrize(("gpus", "nodes"), [(8, 1), (9, 3), (13, 4), (16, 4)])
def test_gpus_are_spread_over_nodes_that_exist(gpus, nodes):
    kinds = [
        NodeKind(count=count, cpus=64, memory_mb=512_000, gpus=(("a100", each),), partitions=("gpu",))
        for count, each in ((1, 8), (20, 4))
    ]
    cluster = msgspec.structs.replace(with_gpu_partition(), nodes=kinds)
    assert f"--nodes={nodes} " in flags(cluster=cluster, gpus=str(gpus))


@pytest.mark.parametrize(
    ("options", "allowed"), [({"gpus": "4"}, ["2 GPUs"]), ({"time": "3h"}, ["1h"]), ({"gpus": "2", "time": "1h"}, [])]
)
def test_a_request_that_is_over_its_qos_is_warned_of(options, allowed):
    qos = {"main": QosLimits(max_seconds=3600, per_user={"gpu": 2})}
    cluster = msgspec.structs.replace(with_gpu_partition(qos="main"), qos=qos)
    notes = resolve(JobSpec(**options), "torch", Profile(), Policy(), cluster).notes
    assert [note.removeprefix("The job's QOS allows ").partition(",")[0] for note in notes] == allowed
