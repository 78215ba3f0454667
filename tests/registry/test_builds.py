"""Which build of PyTorch a site gets, from what its login node can know."""

import pytest

from computeai_hpc.cluster.schedulers.factory import make_scheduler
from computeai_hpc.cluster.schedulers.slurm.discovery import ClusterFacts, NodeKind, Partition
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.errors import InputError
from computeai_hpc.registry.tools import builds, tools
from computeai_hpc.registry.tools.builds import Hardware
from computeai_hpc.spec.plan import Resources


class KnownSite(Site):
    """Each of its partitions has one kind of node, and is named after its GPUs."""

    def __init__(self, user, *names, profile="generic", features=()):
        super().__init__(user.environ | {"COMPUTEAI_SITE": profile})
        self.scheduler = make_scheduler("slurm")
        self._kinds = [
            NodeKind(cpus=4, memory_mb=1, gpus=((name, 4),), features=features, partitions=(name,)) for name in names
        ]

    def cluster(self, max_age=0):
        partitions = [Partition(name=kind.partitions[0]) for kind in self._kinds]
        return ClusterFacts(name="known", partitions=partitions, nodes=self._kinds)


def asking(**what):
    return Resources(ranks=1, nodes=1, ranks_per_node=1, gpus=1, **what)


@pytest.mark.parametrize(
    ("name", "driver", "expected"),
    [
        ("Tesla V100-SXM2-32GB", 580, ["cu126"]),
        ("p100", None, ["cu126"]),
        ("a100", 570, ["cu126"]),
        ("a100", 470, ["cu118"]),
        ("a100", None, ["cu126", "cu130"]),
        ("NVIDIA H100 80GB HBM3", 580, ["cu130", "cu126"]),
        ("gh200", 590, ["cu130", "cu126"]),
        ("b200", None, ["cu130"]),
        ("b200", 570, ["cu128"]),
        ("mi250x", None, ["rocm6.4"]),
        ("amd_instinct_mi300a", 580, ["rocm6.4"]),
    ],
)
def test_builds_by_name_and_driver(name, driver, expected):
    assert builds.gpu_named(name, driver).builds == expected


@pytest.mark.parametrize("profile", ["lumi", "frontier"])
def test_amds_sites_get_rocm_and_refuse_the_engines_for_cuda(user, profile):
    user.configure('scratch = "$SCRATCH"')
    site = KnownSite(user, "", profile=profile)
    assert Hardware(site).builds() == ["rocm6.4"]
    for engine in ("vllm", "sglang"):
        with pytest.raises(InputError, match=r"(?s)CUDA 13, and cannot run here.*rocm6\.4.*--image"):
            tools.find(site, engine, 1)


def test_jean_zay_refuses_vllm_on_its_v100s_alone(user):
    site = KnownSite(user, "", profile="jean-zay")
    volta = asking(account="abc@v100")
    hopper = asking(account="abc@h100", constraint="h100")
    with pytest.raises(InputError, match="v100 GPUs need cu126"):
        tools.find(site, "vllm", 1, volta)
    assert tools.find(site, "vllm", 1, hopper).is_due
    assert tools.find(site, "transformers", 1, volta) == tools.find(site, "transformers", 1, hopper)


def test_the_type_follows_from_the_job_its_partition_or_a_feature(user):
    site = KnownSite(user, "v100", "b200", "mi210")
    assert Hardware(site, 1, asking(gpu_type="b200")).builds() == ["cu130"]
    assert Hardware(site, 1, asking(partition="mi210")).builds() == ["rocm6.4"]
    assert "no code for v100" in Hardware(site, 1, asking(partition="v100")).objection_to_cuda(13)
    assert Hardware(site, 1).objection_to_cuda(13) is None
    assert Hardware(KnownSite(user, "", features=("amd", "GPU_SKU:V100_PCIE"))).builds() == ["cu126"]
    assert Hardware(KnownSite(user)).builds() == ["cpu"]
