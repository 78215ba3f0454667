"""Default requests that Slurm can start, on sites that are set up as real ones are."""

import json
import subprocess

import pytest

from tests.support import until

PLACE = "import os; print(os.environ['LOCAL_RANK'], os.environ['CUDA_VISIBLE_DEVICES'])"


def test_a_submit_plugin_does_not_bring_in_other_partitions(own_cluster):
    changes = {
        "PartitionName=gpu Default=YES": "PartitionName=gpu Default=YES MaxTime=2:00:00",
        "PartitionName=spot": "PartitionName=spot MaxMemPerNode=2000",
    }
    alice = own_cluster(accounting=False, extra="JobSubmitPlugins=require_timelimit", changes=changes)
    asked = alice.run("--gpus", 1, "--wait", "true")["resources"]
    assert (asked["seconds"], asked["memory_mb"]) == (7200, 16384)
    assert "will never start" in alice("run", "--time", "3h", "--dry-run", "true").stderr


def test_a_submit_plugin_with_no_such_gpus_in_the_default_partition(own_cluster):
    changes = {
        "PartitionName=gpu Default=YES": "PartitionName=cpu Default=YES Nodes=n[1-2]\nPartitionName=gpu",
        "PartitionName=spot": "PartitionName=spot MaxMemPerNode=2000 MaxTime=30",
    }
    alice = own_cluster(accounting=False, extra="JobSubmitPlugins=require_timelimit", changes=changes)
    asked = alice.run("--gpus", "v100:1", "--dry-run", "true")["plan"]["allocation"]
    assert (asked["seconds"], asked["memory_mb"]) == (4 * 3600, 16384)
    assert "Try: --partition gpu or" in alice("run", "--gpus", "v100:1", "true", status=2).stderr


def test_a_share_is_counted_in_cores_where_jobs_get_one_thread(own_cluster):
    changes = {"CPUs=16": "Sockets=2 CoresPerSocket=4 ThreadsPerCore=2", "CR_CPU_Memory": "CR_Core_Memory"}
    alice = own_cluster(accounting=False, changes=changes)
    assert alice.run("--gpus", 4, "--wait", "true", name="threads")["resources"]["cpus_per_task"] == 4
    cores = alice.run("--gpus", 4, "--sbatch=--threads-per-core=1", "--wait", "true")
    assert cores["resources"]["cpus_per_task"] == 2


def test_the_default_share_keeps_within_the_qos(own_cluster):
    alice = own_cluster(extra="AccountingStorageEnforce=limits,qos")
    limits = ("MaxTRESPerUser=cpu=6,mem=12G,gres/gpu=2", "MaxWall=1:00:00")
    alice.lab.admin("sacctmgr", "-i", "add", "qos", "main", *limits)
    alice.lab.admin("sacctmgr", "-i", "add", "account", "birds")
    alice.lab.admin("sacctmgr", "-i", "add", "user", "alice", "account=birds", "qos=normal,main", "defaultqos=main")
    until(lambda: alice.shell("sbatch", "--test-only", "-t1", "--wrap=true", status=None).returncode == 0)
    asked = alice.run("--gpus", 2, "--wait", "true")["resources"]
    assert (asked["cpus_per_task"], asked["memory_mb"], asked["seconds"]) == (3, 12 * 1024, 3600)
    unlimited = alice.run("--gpus", 2, "--qos", "normal", "--wait", "true", name="normal")["resources"]
    assert (unlimited["cpus_per_task"], unlimited["memory_mb"]) == (4, 32 * 1024)


def test_memory_follows_the_sites_own_cpus_for_a_gpu(own_cluster):
    changes = {"Default=YES": "Default=YES DefCpuPerGPU=4 MaxMemPerCPU=3000"}
    job = own_cluster(accounting=False, changes=changes).run("--gpus", 1, "--wait", "true")
    assert (job["resources"]["cpus_per_task"], job["resources"]["memory_mb"]) == (None, 12000)


@pytest.mark.parametrize(
    ("setting", "options", "ranks"),
    [('gpu_request = "gpus"', "--nodes 2 --gpus-per-node 2", 4), ("", "--gpus 7", 7), ("", "--gpus 5", 5)],
)
def test_every_rank_has_a_gpu_on_its_node(alice, setting, options, ranks):
    """Another job leaves only three GPUs on the first node."""
    alice.configure(setting)
    alice.run("--gpus", 1, "--sbatch=--nodelist=n1", "train.py", "--at", 0, name="other")
    alice.until_logged("waiting", name="other")
    assert alice.run(*options.split(), "--wait", "python", "-c", PLACE)["resources"]["nodes"] == 2
    for rank in range(ranks):
        local_rank, gpus = alice.log("--rank", rank).split()
        assert int(local_rank) < len(gpus.split(","))


def test_a_flavors_gpu_memory_selects_the_gpus(alice):
    alice.configure('flavors = { big = { gpus = 1, gpu_memory = "40G" }, huge = { gpus = 1, gpu_memory = "96G" } }')
    alice.run("--gpus", "a100:8", "train.py", "--at", 0, name="other")
    (slurm_id,) = alice.run("--flavor", "big", "true")["slurm_ids"]
    until(lambda: alice.lab.job(slurm_id)["Reason"] == "Resources")
    alice("cancel", "other")
    assert alice.wait()["attempts"][0]["nodes"] in ("n1", "n2")
    assert "The largest has 80G" in alice("run", "--flavor", "huge", "true", status=2).stderr


def test_submit_warns_when_the_workspace_is_in_the_home(alice):
    assert "your home" not in alice("run", "--dry-run", "true").stderr
    del alice.environ["SCRATCH"]
    assert "jobs write to your home" in alice("run", "true").stderr


def test_a_profile_shows_every_gpu_and_gives_caches_on_the_node(alice):
    alice.configure('hides_gpus = true\nnode_caches = ["MIOPEN_USER_DB_PATH"]')
    script = "echo $CUDA_VISIBLE_DEVICES $MIOPEN_USER_DB_PATH $(stat -c %a $MIOPEN_USER_DB_PATH)"
    alice.run("--gpus", 2, "--srun=--gpu-bind=map_gpu:0,1", "--wait", "sh", "-c", script)
    gpus, cache, mode = alice.log("--rank", 1).split()
    assert (gpus, mode) == ("0,1", "700")
    until(lambda: alice.shell("test", "-e", cache, status=None).returncode)


@pytest.mark.parametrize("is_set_up", [False, True])
def test_status_says_that_packages_have_changed(alice, is_set_up):
    """With a set-up line, the Python is not known until the job runs."""
    subprocess.run(["/usr/bin/python3", "-m", "venv", "--without-pip", alice.home / "env"], check=True)
    (packages,) = alice.home.glob("env/lib/*/site-packages")
    (packages / "numpy-1.26.4.dist-info").mkdir()
    python = ["--setup", f". {alice.home}/env/bin/activate"] if is_set_up else ["--python", alice.home / "env"]
    alice.run(*python, "train.py", "--at", 2)
    alice.until_logged("waiting")
    assert alice.status()["warnings"] == []
    (packages / "numpy-1.26.4.dist-info").rename(packages / "numpy-2.1.0.dist-info")
    alice("requeue", "job")
    since = "attempt 1" if is_set_up else "the submit"
    assert f"between {since} and attempt 2: numpy 1.26.4 to 2.1.0" in json.dumps(alice.wait()["warnings"])
