"""Sites that are set up in awkward ways."""

import shutil
import subprocess

import pytest

from tests.support import SCRIPTS, User, causes, resumed_at, until

FILTER = """
function slurm_job_submit(job, partitions, uid)
    if uid == 0 then return slurm.SUCCESS end
    if job.comment == "forbidden" then
        slurm.log_user("Ask the help desk for an allocation.")
        return slurm.ERROR
    end
    job.partition, job.name, job.comment, job.time_limit = "spot", "renamed", "theirs", 30
    slurm.log_user("Moved to spot.")
    return slurm.SUCCESS
end
function slurm_job_modify() return slurm.SUCCESS end
"""


def check_it_comes_back(user, *options, reader=None, **more):
    """Two ranks, preempted in their third epoch."""
    user.run("--nodes", 2, "--gpus-per-node", "a100:1", *options, "train.py", "--at", 2, **more)
    for rank in (0, 1):
        user.until_logged("waiting", rank=rank)
    reader = reader or user
    assert reader.status()["state"] == "RUNNING"
    user.lab.preempt("n1")
    job = reader.wait()
    assert (causes(job), resumed_at(job)) == (["preempted", "completed"], [None, 1])
    return job


def on_the_nodes(lab, *command):
    """In the mount namespace of each slurmd, which its jobs share."""
    for node in ("n1", "n2", "n3", "n4"):
        subprocess.run(["nsenter", "--mount", f"--target={lab.pid_of(f'slurmd-{node}')}", *command], check=True)


def test_private_data(own_cluster):
    alice = own_cluster(extra="PrivateData=accounts,events,jobs,nodes,partitions,reservations,usage,users")
    alice.lab.admin("sacctmgr", "-i", "add", "account", "birds")
    alice.lab.admin("sacctmgr", "-i", "add", "user", "alice", "account=birds")
    until(lambda: [project["name"] for project in alice.json("projects")] == ["birds"])
    alice("projects", "use", "birds")
    assert "private" in alice("doctor").stdout
    check_it_comes_back(alice)
    alice.run("--gpus-per-node", "v100:4", "--ntasks", 300, "--nodes", 2, "--dry-run", "train.py", name="large")
    assert "--nodes N" in alice("run", "--gpus", 8, "train.py", status=2).stderr
    alice.run("--wait", alice.write("job.toml", "[[roles]]\nname = 'a'\nranks = 2\nshell = 'true'"), name="roles")
    assert "Slurm refused" in alice("run", "--gpus-per-node", "h100:1", "train.py", status=2).stderr
    alice.run("--sbatch=--hold", "train.py", name="held")
    assert "held" in alice("why", "held").stdout
    until(lambda: sum(line["attempts"] for line in alice.json("usage", "--project", "birds")) == 3)


def test_a_submit_filter_that_rewrites_or_rejects(own_cluster):
    alice = own_cluster(accounting=False, extra="JobSubmitPlugins=lua", files={"job_submit.lua": FILTER})
    assert "help desk" in alice("run", "--sbatch=--comment=forbidden", "train.py", status=2).stderr
    assert alice.json("jobs") == []
    assert "Moved to spot" in alice("run", "--name", "told", "true").stderr
    (slurm_id,) = check_it_comes_back(alice)["slurm_ids"]
    assert [alice.lab.job(slurm_id)[field] for field in ("Partition", "JobName")] == ["spot", "renamed"]


def test_requeueing_is_off_by_default(own_cluster):
    assert len(check_it_comes_back(own_cluster(accounting=False, extra="JobRequeue=0"))["slurm_ids"]) == 1


def test_no_variable_is_exported(own_cluster):
    """By a wrapper in sbatch's place, as some sites have."""
    alice = own_cluster(accounting=False, extra="MaxArraySize=2")
    alice.write("../bin/sbatch", '#!/bin/sh\nexec /usr/bin/sbatch --export=NONE "$@"\n').chmod(0o755)
    alice.environ |= {"PATH": f"{alice.home}/bin:{alice.environ['PATH']}", "UNSENT": "sent"}
    alice.run("--sweep", "n=1..5", "--env", "ASKED=yes", "sh", "-c", "echo $0 $ASKED $UNSENT", "{n}", name="sweep")
    alice.wait("sweep")
    assert [alice.log(name=f"sweep/{task}") for task in range(5)] == [f"{n} yes\n" for n in range(1, 6)]
    check_it_comes_back(alice)


def test_no_sbatch_and_a_read_only_home_on_the_nodes(own_cluster):
    alice = own_cluster(accounting=False)
    on_the_nodes(alice.lab, "mount", "--bind", "/dev/null", "/usr/bin/sbatch")
    on_the_nodes(alice.lab, "mount", "--bind", "-o", "ro", alice.home, alice.home)
    check_it_comes_back(alice)
    assert [model["name"] for model in until(lambda: alice.json("models", "list"))] == ["job"]
    (slurm_id,) = alice.run("--partition", "cancel", "--gpus", "a100:1", "train.py", "--at", 2, name="stuck")[
        "slurm_ids"
    ]
    alice.until_logged("waiting", name="stuck")
    alice.lab.admin("scontrol", "update", f"JobId={slurm_id}", "Requeue=0")
    alice.lab.preempt(alice.status("stuck")["attempts"][0]["nodes"])
    alice.shell(*alice.wait("stuck", "FAILED")["next"].split())
    assert resumed_at(alice.wait("stuck")) == [None, 1]


@pytest.mark.parametrize(("nodes", "login"), [("-7200", "7200"), ("7200", "-7200")])
def test_clocks_that_disagree(alice, nodes, login):
    """The nodes' and the login host's, with each other and with the file server's."""
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", alice.home / "skew.so", SCRIPTS / "skew.c"], check=True)
    alice.environ |= {"LD_PRELOAD": str(alice.home / "skew.so"), "SKEW": login}
    job = check_it_comes_back(alice, env={"SKEW": nodes})
    assert all(0 <= attempt["seconds"] < 200 for attempt in job["attempts"])
    assert abs(job["attempts"][0]["started"] - alice.folder("job").stat().st_mtime) > 3600


def test_a_users_own_formats_and_filters(alice):
    alice.environ |= {
        "SQUEUE_FORMAT": "%j",
        "SQUEUE_FORMAT2": "Name",
        "SQUEUE_STATES": "CD",
        "SQUEUE_PARTITION": "urgent",
    }
    alice.environ |= {
        "SLURM_TIME_FORMAT": "relative",
        "SACCT_FORMAT": "User",
        "SINFO_PARTITION": "x",
        "SLURM_BITSTR_LEN": "4",
    }
    alice.run("--sbatch=--begin=now+1hour", "--array", "1,3,4,9,20-150", "train.py", name="later")
    later = until(lambda: (now := alice.status("later"))["reason"] and now)
    assert (later["counts"], later["reason"]) == ({"PENDING": 135}, "BeginTime")
    assert 3000 < later["expected_start"] - later["submitted"] < 4000
    check_it_comes_back(alice)


def test_two_login_hosts_on_one_workspace(alice, lab):
    elsewhere = User(alice.home.parent / "elsewhere", lab, alice.uid, host="node4")
    elsewhere.environ, elsewhere.project = alice.environ, alice.project
    racers = [
        user.start("computeai", "run", "--name", "one", "--sbatch=--hold", "true") for user in (alice, elsewhere) * 2
    ]
    assert sorted(racer.wait() for racer in racers) == [0, 2, 2, 2]
    check_it_comes_back(alice, reader=elsewhere)
    elsewhere("cancel", "one")
    assert {job["name"]: job["state"] for job in alice.json("jobs")} == {"one": "CANCELLED", "job": "COMPLETED"}


def test_an_upgrade_breaks_no_job_that_waits_or_runs(alice, lab):
    installed = shutil.copytree(
        next(lab.tool.glob("lib/*/site-packages/computeai_hpc")), alice.home / "lib/computeai_hpc"
    )
    alice.environ["PYTHONPATH"] = str(installed.parent)
    (held,) = alice.run("--sbatch=--hold", "train.py", name="waiting")["slurm_ids"]
    alice.run("--gpus", "a100:1", "train.py", "--at", 2)
    alice.until_logged("waiting")
    with (installed / "__init__.py").open("a") as file:
        file.write("\n__version__ = '99.0'\n")
    (installed / "runtime/entry.py").write_text("raise SystemExit('this release starts jobs in another way')")
    assert "99.0" in alice("--version").stdout
    alice.run("true", name="new")
    alice("clean")
    alice.shell("scontrol", "release", held)
    lab.preempt(alice.status()["attempts"][0]["nodes"])
    alice.wait("waiting")
    assert resumed_at(alice.wait()) == [None, 1]
    alice.wait("new", "FAILED")
