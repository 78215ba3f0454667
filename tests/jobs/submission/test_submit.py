"""Submitting: what is asked of Slurm, what the ranks get, and what is refused."""

import json
import os
import re
import signal
import stat
from pathlib import Path

import pytest

from tests.support import until

SHOW = "import json, os, sys; print(json.dumps({'argv': sys.argv[1:], 'env': dict(os.environ), 'cwd': os.getcwd()}))"


def seen_by(user, rank=0, name="job"):
    return json.loads(user.log("--rank", rank, name=name))


def test_eight_ranks_get_the_contract(alice, lab):
    alice.write("show.py", SHOW)
    result = alice("run", "--name", "job", "--nodes", 2, "--gpus-per-node", "a100:4", "--time", "4h", "show.py")
    assert "8 ranks on 2 nodes, 4 a100 GPUs per node, 4 CPUs per rank, 64G per node, 4h" in result.stderr
    job = alice.wait()
    asked = lab.job(job["slurm_ids"][0])
    assert (asked["TimeLimit"], asked["NumCPUs"], asked["UserId"]) == ("04:00:00", "32", "alice(61001)")
    ranks = [seen_by(alice, rank)["env"] for rank in range(8)]
    for rank, env in enumerate(ranks):
        place = [int(env[name]) for name in ("RANK", "LOCAL_RANK", "NODE_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")]
        assert place == [rank, rank % 4, rank // 4, 8, 4]
        assert env["CUDA_VISIBLE_DEVICES"] == "0,1,2,3"
        assert (env["MASTER_ADDR"], env["MASTER_PORT"]) == ("10.214.0.11", ranks[0]["MASTER_PORT"])
        assert env["COMPUTEAI_ATTEMPT"] == "1"
        assert not {"resume_epoch", "COMPUTEAI_RESUME_EPOCH", "COMPUTEAI_RESUME_CHECKPOINT"} & env.keys()
    workspace = Path(env["USER_WORKSPACE"])
    assert workspace.is_relative_to(alice.scratch)
    assert stat.S_IMODE(workspace.stat().st_mode) == 0o700
    assert {"datasets", "code", "jobs", "checkpoints"} <= set(os.listdir(workspace))
    for name in ("DATASET_DIR", "CODE_DIR", "JOB_OUTPUT_DIR", "CHECKPOINT_DIR"):
        assert Path(env[name]).is_dir()
    assert env["CODE_DIR"] in env["PYTHONPATH"].split(":")
    assert "--launcher none" in job["warnings"][0]
    assert alice.status(job["slurm_ids"][0])["name"] == "job"


@pytest.mark.parametrize(
    ("options", "count"),
    [("--gpus 6", 6), ("--gpus 5", 5), ("--gres gpu:v100:2 --nodes 2", 4), ("--gpus 4 --ntasks-per-node 2", 2)],
)
def test_every_local_rank_has_a_gpu(alice, options, count):
    alice.run(*options.split(), "python", "-c", SHOW)
    alice.wait()
    ranks = [seen_by(alice, rank)["env"] for rank in range(count)]
    assert {env["WORLD_SIZE"] for env in ranks} == {str(count)}
    for env in ranks:
        assert int(env["LOCAL_RANK"]) < int(env["LOCAL_WORLD_SIZE"]) <= len(env["CUDA_VISIBLE_DEVICES"].split(","))


def test_launcher_none_starts_one_process_on_each_node(alice):
    alice.run("--nodes", 2, "--gpus-per-node", 4, "--launcher", "none", "python", "-c", SHOW)
    assert alice.wait()["warnings"] == []
    env = seen_by(alice, 1)["env"]
    assert (env["PET_NNODES"], env["NODE_RANK"], env["SLURM_CPUS_PER_TASK"]) == ("2", "1", "16")


def test_jobs_of_two_users_on_one_node_keep_apart(alice, bob):
    script = "import os, time; print(os.environ['MASTER_PORT'], 'waiting'); time.sleep(999)"
    for user in (alice, bob):
        user.run("--sbatch", "--nodelist=n1", "python", "-c", script)
    for user in (alice, bob):
        user.until_logged("waiting")
    assert alice.log() != bob.log()
    assert "Permission denied" in bob.shell("ls", alice.folder("work"), status=2).stderr
    assert [job["slurm_ids"] for job in bob.json("jobs")] == [bob.status()["slurm_ids"]]


def test_arguments_arrive_byte_for_byte(alice):
    words = [
        "a b",
        "it's",
        '"q"',
        "{x}",
        "$(touch pwned)",
        "`id`",
        "100%",
        "%j",
        "l1\n#SBATCH --nodes=4\n",
        "",
        "\\",
        "é",
    ]
    alice.write("odd dir %j/it's $x.py", SHOW)
    alice.run("--setup", "true", "--env", "ODD=$(id) 'x'\n", "odd dir %j/it's $x.py", *words, b"\xff\xfe", "--name")
    job = alice.wait()
    seen = seen_by(alice)
    assert seen["argv"] == [*words, "\udcff\udcfe", "--name"]
    assert seen["env"]["ODD"] == "$(id) 'x'\n"
    assert job["attempts"][0]["ranks"] == 1
    assert not list(alice.home.parent.rglob("pwned"))


def test_a_workspace_with_an_awkward_path(alice):
    alice.environ["COMPUTEAI_WORKSPACE"] = str(alice.scratch / "my work #1 %j 'é' \"q\" $HOME")
    alice.run("--sbatch", "--comment=a # b --nodes=4", "train.py")
    job = alice.wait()
    assert job["attempts"][0]["nodes"] == "n1"
    assert Path(job["folders"]["job"], f"slurm-{job['slurm_ids'][0]}.log").exists()


def test_dry_run_changes_nothing_and_shows_what_is_submitted(alice, lab):
    before = sorted(alice.home.parent.rglob("*"))
    options = ["--name", "job", "--gpus", 2, "--sbatch", "--mail-type=NONE", "train.py"]
    shown = alice("run", "--dry-run", *options).stdout
    assert sorted(alice.home.parent.rglob("*")) == before
    assert len(shown.splitlines()) < 22
    assert "#SBATCH --gres=gpu:2\n" in shown and "#SBATCH --mail-type=NONE\n" in shown
    job = alice.json("run", *options)
    held = lab.admin("scontrol", "write", "batch_script", job["slurm_ids"][0], "-")
    assert held == re.sub(r"\d{8}-\d{6}-\w{7}", job["id"], shown).strip()


@pytest.mark.parametrize(
    ("options", "cause", "fix"),
    [
        ("--gpus-per-node h100:4", 'no node in partition "gpu" has h100 GPUs', "--gpus-per-node a100:4"),
        ("--gpus-per-node a100:8", "has 8 a100 GPUs", "--nodes 2 --gpus-per-node a100:4"),
        ("--gpus a100:12", "cannot have 3 nodes", "--gpus a100:8"),
        ("--time 2d", "The limit is 1d", "--time 1d --total-time 2d"),
        ("--partition spto", 'no partition "spto"', "--partition spot"),
        ("--mem 1T", "1024G of memory", "--mem 64G"),
    ],
)
def test_the_impossible_is_refused_before_sbatch(alice, options, cause, fix):
    result = alice("run", *options.split(), "train.py", status=2)
    assert cause in result.stderr and f"Try: {fix}" in result.stderr
    assert alice.json("jobs") == []


def test_a_refusal_by_slurm_is_shown_whole_and_leaves_nothing(alice):
    result = alice("run", "--name", "job", "--constraint", "quantum", "train.py", status=2)
    assert "sbatch: error: Batch job submission failed: Invalid feature specification" in result.stderr
    assert alice.json("jobs") == []
    alice.run("train.py")
    alice.wait()


def test_cached_facts_are_checked_before_a_refusal(alice, lab):
    alice.run("train.py")
    lab.admin("scontrol", "create", "PartitionName=new", "Nodes=n4")
    try:
        assert "--partition=new" in alice("run", "--dry-run", "--partition", "new", "train.py").stdout
    finally:
        lab.admin("scontrol", "delete", "PartitionName=new")


def test_of_racing_submits_one_gets_the_name(alice, lab):
    racers = [alice.start("computeai", "run", "--name", "raced", "--sbatch", "--hold", "train.py") for _ in range(6)]
    said = [racer.communicate()[1] for racer in racers]
    assert sorted(racer.returncode for racer in racers) == [0, 2, 2, 2, 2, 2], said
    assert sum('"raced" is in use' in text for text in said) == 5
    assert len(lab.admin("squeue", "-h", "--name=raced").splitlines()) == len(alice.json("jobs")) == 1


def test_a_submit_from_inside_a_job_inherits_nothing_of_it(alice):
    alice.write("show.py", SHOW)
    outer = ["srun", "--nodes=2", "--ntasks=2", "--gres=gpu:2", "--cpus-per-task=3", "--mem=3G"]
    alice.shell(*outer, "sh", "-c", '[ "$SLURM_PROCID" = 0 ] || computeai run --name job show.py')
    job = alice.wait()
    env = seen_by(alice)["env"]
    assert (env["SLURM_JOB_ID"], env["WORLD_SIZE"], env["SLURM_NNODES"]) == (job["slurm_ids"][0], "1", "1")
    assert not {"SLURM_CPUS_PER_TASK", "SLURM_MEM_PER_NODE", "CUDA_VISIBLE_DEVICES"} & env.keys()


def test_edits_while_a_job_waits_do_not_change_it(alice, lab):
    alice.write("main.py", "import helper; print(helper.WORD, open('data/big.bin', 'rb').read(2))")
    alice.write("helper.py", "WORD = 'frozen'")
    alice.write("data/big.bin", b"ok" * 6_000_000)
    (slurm_id,) = alice.run("--sbatch", "--hold", "main.py")["slurm_ids"]
    alice.write("helper.py", "WORD = 'edited'")
    assert "put it on hold" in alice("why", "job").stdout
    lab.admin("scontrol", "release", slurm_id)
    alice.wait()
    assert alice.log() == "frozen b'ok'\n"


def test_modules_setup_and_python(alice):
    alice.write("../modules/tool/1.0", "#%Module\nsetenv FROM_MODULE yes\n")
    alice.shell("python3", "-m", "venv", "--without-pip", alice.home / "env")
    script = "import os, sys, computeai; print(sys.prefix, os.environ['FROM_MODULE'], os.environ['FROM_SETUP'])"
    options = ["--module", "tool/1.0", "--setup", "export FROM_SETUP=$FROM_MODULE-too", "--python", "~/env"]
    env = {"MODULEPATH": str(alice.home / "modules"), "PYTHONHOME": "/usr"}
    alice.run(*options, "python", "-c", script, env=env)
    alice.wait()
    assert alice.log().split()[-3:] == [str(alice.home / "env"), "yes", "yes-too"]
    alice.run("--module", "missing", "train.py", name="bad")
    assert (
        "this set-up line failed: module load missing" in alice.wait("bad", "FAILED")["attempts"][0]["failure"]["tail"]
    )


def test_ctrl_c_detaches(alice):
    follower = alice.start("computeai", "run", "--name", "job", "--follow", "train.py", "--at", 1)
    until(lambda: follower.stdout.readline() == "waiting\n")
    follower.send_signal(signal.SIGINT)
    assert "Detached. The job goes on" in follower.communicate()[1]
    assert alice.status()["state"] == "RUNNING"


def test_doctor_shows_its_sources_and_proves_the_cluster(alice):
    result = alice("doctor", "--test", "--nodes", 2)
    assert "found at $SCRATCH" in result.stdout and "a100:4" in result.stdout
    assert re.search(r"passed: ranks met at 10\.214\.0\.\d+:\d+ on node\d, node\d", result.stdout)
    assert alice.json("jobs") == []


def test_why_names_a_request_that_would_start_sooner(alice, bob):
    bob.run("--gpus", "a100:8", "--time", "10h", "train.py", "--at", 0)
    bob.until_logged("waiting")
    alice.run("--gpus-per-node", "a100:4", "train.py")
    why = until(lambda: (found := alice.json("why", "job"))["reason"] and found)
    assert why["expected_start"] > why["submitted"] + 9 * 3600
    assert why["next"] == "computeai cancel job && computeai resume job --gpu-types a100,v100"
    alice.shell("sh", "-c", why["next"])
    assert alice.wait()["attempts"][0]["nodes"] in ("n3", "n4")


def test_the_template_that_sites_copy_gives_the_usual_file(alice, lab):
    def script():
        return re.sub(r"\d{8}-\d{6}-\w{7}", "ID", alice.run("--dry-run", "--array", "0-1999", "train.py")["script"])

    usual = script()
    alice.configure(f'template = "{lab.checkout}/sbatch_templates/job.sbatch.j2"')
    assert script() == usual
    alice.configure(f'template = "{alice.write("own.j2", "#!/bin/bash")}"')
    assert "does not start the job" in alice("run", "train.py", status=2).stderr
