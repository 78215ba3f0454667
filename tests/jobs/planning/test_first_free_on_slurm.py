"""--gpu-types and lists of partitions on real Slurm, with two small a100 nodes, a large h100 node and a v100 node."""

import pytest

from tests.cluster import lab as labs
from tests.support import until

LARGE_NODE = {"CPUs=16 RealMemory=65536 Gres=gpu:h100:4": "CPUs=32 RealMemory=131072 Gres=gpu:h100:4"}
PARTITIONS = """
EnforcePartLimits=ALL
PartitionName=a Nodes=n[1-2] DefCpuPerGPU=3 DefMemPerGPU=8000
PartitionName=h Nodes=n3 DefCpuPerGPU=8 DefMemPerGPU=20000
PartitionName=short Nodes=n4 MaxTime=30
"""
SHOW = """
    import os, time
    print("threads", os.environ.get("OMP_NUM_THREADS"), "cpus", os.environ["SLURM_CPUS_PER_TASK"])
    while os.path.exists(os.path.expanduser("~/stay")):
        time.sleep(0.1)
"""
ROLES = """
    gpu-types = ["h100", "v100"]
    [[roles]]
    name = "server"
    shell = "true"
    [[roles]]
    name = "worker"
    gpus = 1
    shell = "echo on $SLURMD_NODENAME"
"""


@pytest.fixture
def mixed_cluster(own_cluster, monkeypatch):
    monkeypatch.setitem(labs.NODES, "n3", "h100")

    def start(changes=None, **settings):
        user = own_cluster(changes=LARGE_NODE | (changes or {}), **{"accounting": False} | settings)
        user.write("show.py", SHOW)
        return user

    return start


def occupy(lab, nodes, *more):
    count = len(lab.admin("scontrol", "show", "hostnames", nodes).split())
    flags = ["--parsable", "--chdir=/", "--output=/dev/null", f"--nodelist={nodes}", f"--nodes={count}", "--gres=gpu:4"]
    slurm_id = lab.admin("sbatch", *flags, *more, "--wrap=sleep 600")
    until(lambda: lab.job(slurm_id)["JobState"] == "RUNNING")
    return slurm_id


def granted(job):
    return [(attempt["nodes"], *attempt["granted"].values()) for attempt in job["attempts"]]


def test_the_job_waits_for_either_type_and_gets_all_of_the_node_that_is_free(mixed_cluster):
    alice = mixed_cluster()
    lab = alice.lab
    occupy(lab, "n[1-2]")
    on_h100 = occupy(lab, "n3")
    alice.run("--gpus", 4, "--gpu-types", "A100,h100", "--sbatch=--exclude=n2", "show.py")
    (slurm_id,) = alice.status()["slurm_ids"]
    until(lambda: lab.job(slurm_id)["Reason"] == "Resources")  # The v100 node is idle.
    assert lab.job(slurm_id)["ExcNodeList"] == "n[2,4]"
    lab.admin("scancel", on_h100)
    assert granted(alice.wait()) == [("n3", "gpu", ["h100"], 8)]
    assert "threads 8 cpus 8" in alice.log()
    assert "cpu=32,mem=128G" in lab.job(slurm_id).get("AllocTRES", lab.job(slurm_id).get("TRES"))
    assert "got h100 GPUs in partition gpu, 8 CPUs per rank" in alice("status", "job").stdout


@pytest.mark.heavy
@pytest.mark.parametrize("way", ["requeue", "successor"])
def test_each_attempt_is_free_to_take_another_partition_with_its_defaults(mixed_cluster, way):
    alice = mixed_cluster(extra=PARTITIONS)
    lab = alice.lab
    stay = alice.write(alice.home / "stay")
    on_a100 = occupy(lab, "n[1-2]")
    # Slurm would refuse the whole list for the sake of "short".
    submitted = alice("run", "-J", "job", "--gpus", 2, "-p", "a,short,h", "--time", "1h", "show.py")
    assert 'Leaving out partition "short"' in submitted.stderr
    alice.until_logged("threads 8 cpus 8")
    (slurm_id,) = alice.status()["slurm_ids"]
    lab.admin("scancel", on_a100)
    if way == "successor":
        lab.admin("scontrol", "update", f"JobId={slurm_id}", "Requeue=0")
    occupy(lab, "n3", "--partition=urgent", "--exclusive")
    alice.until_logged("threads 3 cpus 3", attempt=2)
    stay.unlink()
    job = alice.wait()
    assert [row[1:] for row in granted(job)] == [("h", ["h100"], 8), ("a", ["a100"], 3)]
    assert len(job["slurm_ids"]) == (1 if way == "requeue" else 2)


@pytest.mark.heavy
def test_the_ranks_use_all_of_a_node_that_its_partition_gives_whole(mixed_cluster):
    whole = "PartitionName=a Nodes=n1 OverSubscribe=EXCLUSIVE\nPartitionName=h Nodes=n3 OverSubscribe=EXCLUSIVE"
    alice = mixed_cluster(extra=f"{whole}\nMessageTimeout=2")
    occupy(alice.lab, "n1")
    alice.run("--gpus", 2, "-p", "a,h", "show.py")
    assert granted(alice.wait()) == [("n3", "h", ["h100"], 16)]
    assert "threads 16 cpus 16" in alice.log()

    alice.lab.stop_daemon("slurmctld")
    for cached in alice.scratch.rglob("*node-groups*"):
        cached.unlink()
    assert "--partition=a,h" in alice("run", "--dry-run", "--gpus", 2, "-p", "a,h", "show.py").stdout


@pytest.mark.heavy
def test_features_keep_the_nodes_of_a_job_to_one_type(own_cluster):
    features = {"gpu:a100:4": "gpu:a100:4 Features=ampere", "Gres=gpu:v100:4": "Features=volta Gres=gpu:v100:4"}
    alice = own_cluster(accounting=False, changes=features)
    lab = alice.lab
    occupy(lab, "n1")
    on_n3 = occupy(lab, "n3")
    alice.run("--gpus", 2, "--nodes", 2, "--gpu-types", "a100,v100", "true")
    (slurm_id,) = alice.status()["slurm_ids"]
    until(lambda: lab.job(slurm_id)["Reason"] == "Resources")  # One node of each type is idle.
    lab.admin("scancel", on_n3)
    assert granted(alice.wait()) == [("n[3-4]", "gpu", ["v100"], 4)]


@pytest.mark.heavy
def test_each_task_of_a_sweep_and_each_role_keeps_to_the_types(mixed_cluster):
    alice = mixed_cluster()
    lab = alice.lab
    stay = alice.write(alice.home / "stay")
    alice.run("--gpus", 4, "--gpu-types", "a100,h100", "--array", "0-3", "show.py", name="sweep")
    until(lambda: len(lab.admin("squeue", "-h", "-t", "R").splitlines()) == 3)
    assert sorted(lab.admin("squeue", "-h", "-t", "R", "-o", "%N:%C").split()) == ["n1:16", "n2:16", "n3:32"]
    stay.unlink()
    alice.wait("sweep")

    alice.write("job.toml", ROLES)
    occupy(lab, "n3")
    alice.run("job.toml", name="roles")
    alice.wait("roles")
    assert "on n4" in alice.log("--rank", 1, name="roles")


@pytest.mark.heavy
@pytest.mark.parametrize("types", [("a100", "h100"), ("ampere", "hopper")], ids=["in-gres", "features"])
def test_the_quote_is_for_the_dearest_type_and_usage_for_the_one_that_the_job_got(mixed_cluster, types):
    features = {"gpu:a100:4": "gpu:a100:4 Features=ampere", "gpu:h100:4": "gpu:h100:4 Features=hopper"}
    alice = mixed_cluster(features, accounting=True, extra="AccountingStorageTRES=gres/gpu")
    alice.configure(f'prices = {{ cpu = 1, "gpu:{types[0]}" = 10, "gpu:{types[1]}" = 30, "gpu:v100" = 500 }}')
    occupy(alice.lab, "n3")
    submitted = alice.run("--gpu-types", ",".join(types), "--cpus-per-task", 2, "sleep", "2")
    assert submitted["plan"]["cost"]["hourly"] == 32
    alice.wait()
    (line,) = until(lambda: [line for line in alice.json("usage", "--by", "job") if line["cpu_hours"]])
    assert 2 * line["cost"] / line["cpu_hours"] == pytest.approx(12)


@pytest.mark.heavy
def test_a_type_that_the_account_has_no_quota_for_is_left_out(mixed_cluster):
    alice = mixed_cluster(accounting=True, extra="AccountingStorageEnforce=limits")
    alice.lab.admin("sacctmgr", "-i", "add", "account", "vision", "GrpTRES=gres/gpu:v100=0")
    alice.lab.admin("sacctmgr", "-i", "add", "user", "alice", "account=vision")
    until(lambda: "alice" in alice.lab.admin("scontrol", "show", "assoc_mgr", "flags=assoc"))
    plan = alice.run("--dry-run", "--gpu-types", "a100,h100,v100", "show.py")["plan"]
    assert (plan["allocation"]["gpu_types"], plan["allocation"]["excluded_nodes"]) == (["a100", "h100"], "n4")
    assert "Leaving out v100: the job can never fit the quota of vision." in plan["notes"]
