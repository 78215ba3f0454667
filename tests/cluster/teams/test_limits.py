"""Quotas, pools and flavors decide where and when a job runs."""

from tests.cluster.teams.support import TEAMS, apply, configured, quota_of
from tests.support import until


def test_a_quota_blocks_a_job_until_it_is_raised(team):
    alice, bob = team.alice, team.bob
    alice("projects", "use", "Vision")
    refused = alice("run", "--gpus", "a100:3", "true", status=2).stderr
    assert "The limit on a100 GPUs is 2, and it needs 3" in refused
    assert (
        "GPU hours is 500" in alice("run", "--gpus", "v100:4", "--time", "200h", "-p", "crowd", "true", status=2).stderr
    )
    assert 'not in a project "speech"' in alice("run", "--project", "speech", "true", status=2).stderr

    bob.run("--project", "vision", "--gpus", "a100:2", "sleep", "600", name="first")
    until(lambda: quota_of(alice, "vision", "gpu:a100")["left"] == 0)
    slurm_id = alice.run("--gpus", "a100:1", "true")["slurm_ids"][0]
    assert team.lab.job(slurm_id)["Account"] == "vision"
    until(lambda: "The quota of vision on a100 GPUs is 2; 2 in use, and it needs 1." in alice("why", "job").stdout)
    seen = {(job["user"], job["name"], job["state"], job["gpus"]) for job in alice.json("jobs", "--project", "acme")}
    assert seen == {("bob", "first", "RUNNING", 2), ("alice", "job", "PENDING", 1)}
    assert "a100 GPUs" in alice("projects").stdout

    apply(team.root, TEAMS.replace("a100:2", "a100:3"))
    alice.wait()
    assert bob.status("first")["state"] == "RUNNING"


def test_pools_admit_their_own_projects(team):
    alice, carol = team.alice, team.carol
    assert 'partition "sight" is closed to speech' in carol("run", "-p", "sight", "true", status=2).stderr
    assert "qos" in alice("run", "--qos", "burst", "true", status=None).stderr.lower()
    assert alice.json("jobs") == []
    carol.run("--qos", "burst", "true")
    carol.wait()
    apply(team.root, TEAMS.replace("a100:2", "a100:4"))
    slurm_id = alice.run("-p", "sight", "true")["slurm_ids"][0]
    alice.wait()
    assert team.lab.job(slurm_id)["NumCPUs"] == "16"


def test_flavors_and_two_jobs_on_one_gpu(team):
    alice, carol = team.alice, team.carol
    offered = {one["name"]: (one["price"], one["could_start"]) for one in carol.json("flavors")}
    assert offered == {"pair": (23, 4), "fast": (21, 8), "sliver": (4.5, 8)}
    assert {one["name"]: one["could_start"] for one in alice.json("flavors")} == {"pair": 3, "fast": 2, "sliver": 8}
    planned = carol.run("--dry-run", "--flavor", "pair", "--nodes", "2", "--time", "1h", "true")["plan"]
    assert [planned["allocation"][key] for key in ("gpus", "ranks", "cpus_per_task", "memory_mb")] == [4, 4, 3, 8192]
    assert planned["cost"]["most"] == 2 * 23 * 3  # three attempts' time
    assert (
        "at most 21.00 EUR" in carol("run", "--dry-run", "--flavor", "fast", "-t", "1h", "--no-requeue", "true").stderr
    )
    assert "Try: pair" in carol("run", "--flavor", "pari", "true", status=2).stderr

    for user in (alice, carol):
        user.run("--flavor", "sliver", "sh", "-c", "echo on $SLURMD_NODENAME gpu $CUDA_VISIBLE_DEVICES; sleep 600")
    for user in (alice, carol):
        user.until_logged("on n4 gpu 0\n")
    assert [user.status()["state"] for user in (alice, carol)] == ["RUNNING", "RUNNING"]
    offered = {one["name"]: one["could_start"] for one in carol.json("flavors")}
    assert (offered["sliver"], offered["pair"]) == (6, 3)


def test_roles_take_flavors(team):
    role = '[[roles]]\nname = "{0}"\nflavor = "{0}"\nshell = "echo $SLURMD_NODENAME sees $CUDA_VISIBLE_DEVICES"\n'
    team.carol.write("job.toml", role.format("fast") + role.format("sliver"))
    planned = team.carol.run("--time", "1h", "--no-requeue", "job.toml")["plan"]
    assert planned["cost"]["hourly"] == 21 + 4.5
    team.carol.wait()
    assert team.carol.log("--role", "fast") in ("n1 sees 0\n", "n2 sees 0\n")
    assert team.carol.log("--role", "sliver") == "n4 sees 0\n"


def test_without_accounting_these_commands_say_why(own_cluster):
    user = configured(own_cluster(accounting=False))
    user.write("teams.toml", TEAMS)
    for line in ("projects", "usage", "admin plan teams.toml", "jobs --project a", "run --project a true"):
        assert "this cluster keeps no accounts" in user(*line.split(), status=2).stderr
    assert [one["could_start"] for one in user.json("flavors")] == [4, 8, 8]
    user.run("--flavor", "fast", "true")
    user.wait()
