import json
import shutil

import pytest

from computeai_hpc.client import Client
from computeai_hpc.client.arguments import new_job_id
from computeai_hpc.spec.job import JobSpec
from tests.guides import enter, lines

SHOW = "import os, sys; print(WORD, os.environ.get('MODE'), sys.argv[1:])"


def rerun(user, *words, **options):
    return json.loads(user("rerun", "--json", *words, **options).stdout)


def planned_command(user, *words):
    return rerun(user, "--dry-run", *words)["plan"]["program"]["command"][1:]


def test_a_chain_of_reruns_makes_versions_of_one_model(user):
    user.run("--wait", "--retries", "2", "train.py", "--epochs", "1", "--lr", "1", name="a")
    done = user("rerun", "a", "--wait", "--", "--lr", "0.5")
    assert "a-2 runs: " in done.stderr and "train.py --epochs 1 --lr 0.5" in done.stderr
    assert "starting at 0\nEpoch 0/1 loss: 0.5000" in user.log(name="a-2")
    user("rm", "a", "--yes")
    third = rerun(user, "a-2", "--wait")
    assert (third["name"], third["model"]) == ("a-3", "a@3")
    assert user.json("models", "show", "a@2")["lineage"]["job"] == "a-2"
    assert user.json("models", "show", "a-2")["version"] == 2
    assert rerun(user, "a-3", "--dry-run", "--model", "a-2")["plan"]["inputs"]["models"][0]["version"] == 2
    plan = rerun(user, "a-2", "--dry-run", "--name", "b")["plan"]
    assert plan["recovery"]["retries"] == 2 and plan["ancestry"] == {"rerun_of": "a-2", "first_name": "a"}
    assert rerun(user, "a-2", "--dry-run", "--unset", "retries")["plan"]["recovery"]["retries"] == 0
    assert "Try: --unset retries" in user("rerun", "a-2", "--unset", "retrys", status=2).stderr
    assert "is in use" in user("rerun", "a-2", "--name", "a-3", status=2).stderr
    assert [job["name"] for job in user.json("jobs")] == ["a-3", "a-2"]
    user("models", "rm", "a-2", "--yes")
    assert [user.json("models", "show", name)["version"] for name in ("a@1", "a-3")] == [1, 3]


def test_todays_code_or_the_frozen_copy_from_any_folder(user):
    user.write("show.py", f"WORD = 'first'\n{SHOW}")
    user.run("--wait", "show.py", "x=1", env={"MODE": "fast"})
    user.write("show.py", f"WORD = 'later'\n{SHOW}")
    done = user("rerun", "job", "--follow", "--", "x=2", cwd=user.scratch, env={"MODE": "slow"})
    assert done.stdout.startswith("later fast ['x=2']\n") and "not as in this shell: MODE." in done.stderr
    shutil.rmtree(user.project)
    assert "Try: --same-code" in user("rerun", "job", cwd=user.scratch, status=2).stderr
    user("rerun", "job", "--same-code", "--wait", cwd=user.scratch)
    user.project.mkdir()
    user("rm", "job", "--yes")
    assert user("rerun", "job-3", "--same-code", "--follow").stdout.startswith("first fast ['x=1']\n")


def test_files_defaults_and_resumes_count_once(user):
    user.configure('[defaults]\nsetup = ["echo default"]')
    user.write("job.toml", 'script = "train.py"\nargs = "--epochs 1"\nsetup = ["echo file"]')
    user.run("--wait", "job.toml")
    user("resume", "job", "--wait", "--retries", "3", "--", "--epochs", "2")
    user.write("job.toml", "broken")
    plan = rerun(user, "job", "--dry-run", "--", "--epochs", "5")["plan"]
    assert plan["program"]["setup"] == ["echo default", "echo file"]
    assert plan["program"]["command"][1:] == ["train.py", "--epochs", "5"] and plan["recovery"]["retries"] == 3


@pytest.mark.heavy
def test_datasets_keep_their_versions_and_a_completed_job_is_not_waited_for(user):
    user("data", "add", user.write(user.home / "rows/a.txt", "1").parent)
    user.run("--wait", "true", name="first")
    user.run("--wait", "--data", "rows", "--after", "first", "true")
    user("rm", "first", "--yes")
    user("data", "add", user.write(user.home / "rows/a.txt", "2").parent)
    plan = rerun(user, "job", "--dry-run")["plan"]
    assert plan["inputs"]["datasets"][0]["version"] == 1 and plan["after"] == []
    assert "The job keeps rows@1. --data rows takes rows@2." in plan["notes"]
    assert rerun(user, "job", "--dry-run", "--data", "rows")["plan"]["inputs"]["datasets"][0]["version"] == 2


def test_a_sweep_and_one_of_its_tasks(user):
    user.write("show.py", f"WORD = 'w'\n{SHOW}")
    user.write("rows.csv", "tag\na b\n")
    sweep = ["--sweep", "lr=1,2", "--sweep-file", "rows.csv", "--env", "MODE={task}", "--max-parallel", "2"]
    user.run("--wait", *sweep, "show.py", "--rate", "{lr}", "{{x}}", "{{job.x}}", name="lr")
    whole = rerun(user, "lr", "--dry-run", "--sweep", "lr=3,4,5")["plan"]
    assert whole["sweep"]["tasks"] == [[0, 3, 1]] and whole["array"]["max_parallel"] == 2
    assert "Try: --sweep lr=7" in user("rerun", "lr", "--", "--rate", "7", status=2).stderr
    assert "Try: another --sweep-file" in user("rerun", "lr", "--", "--tag", "c", status=2).stderr
    assert "Try: rerun one task" in user("rerun", "lr", "--unset=sweep", "--unset=sweep-file", status=2).stderr
    one = rerun(user, "lr/1", "--wait")
    assert (one["name"], one["tasks"]) == ("lr-2", [])
    assert user.log(name="lr-2") == user.log(name="lr/1") == "w 1 ['--rate', '2', '{x}', '{job.x}', '--tag=a b']\n"
    assert planned_command(user, "lr/1", "--", "--tag", "c")[-1] == "--tag=c"


def test_what_a_resume_gave_one_task_stays_with_that_task(user):
    numbers = "echo $COMPUTEAI_TASK $SLURM_ARRAY_TASK_ID $SLURM_ARRAY_TASK_COUNT"
    user.run("--wait", "--sweep", "lr=1,2", "--setup", numbers, "true", name="lr")
    user("resume", "lr/1", "--wait")
    assert not [note for note in rerun(user, "lr", "--dry-run")["plan"]["notes"] if "lr/1" in note]
    user("resume", "lr/0", "--wait", "--env", "DEBUG=1", "--", "--epochs", "5")
    plan = rerun(user, "lr", "--dry-run")["plan"]
    assert plan["program"]["command"][1:] == [] and "DEBUG" not in plan["program"]["variables"]
    assert "changed only for lr/0 is left out" in "".join(plan["notes"])
    assert "env" not in user.status("lr")["options"] and "env" in user.status("lr/0")["options"]
    assert [pair["name"] for pair in user.json("diff", "lr", "lr/0")["options"]] == ["--env DEBUG"]
    user("rerun", "lr/1", "--wait")
    user("rerun", "lr-2", "--wait", "--env", "COMPUTEAI_TASK=9")
    assert (user.log(name="lr-2"), user.log(name="lr-3")) == ("1 1 2\n", "9 1 2\n")


@pytest.mark.heavy
def test_a_task_of_an_array_keeps_its_index(user):
    user.run("--wait", "--array", "3,7", "printenv", "SLURM_ARRAY_TASK_ID", "SLURM_ARRAY_TASK_COUNT")
    user("rerun", "job/7", "--wait")
    assert user.log(name="job-2/7") == "7\n2\n"


@pytest.mark.parametrize(
    ("first", "fix", "change"),
    [
        ("--in-place train.py --file e{epoch}.pt", "--no-in-place", "--no-in-place"),
        ("--checkpoint-dir OUT makes.py --to OUT", "another --checkpoint-dir", "--checkpoint-dir OUT2"),
        ("train.py --file OUT/e{epoch}.pt", "{job.output} as the script's file", "-- --file {job.output}/e{epoch}.pt"),
        ("makes.py --out-dir OUT", "{job.output} as the script's out_dir", "-- --out-dir {job.output}"),
        ("--link runs makes.py --out-dir runs/x", "{job.output} as the script's out_dir", "-- --out-dir runs/y"),
        ("makes.py --out-dir ~/x", "{job.output} as the script's out_dir", "-- --out-dir ~/y"),
        ("named.py --to OUT --run one", "{job.output} as the script's to", "-- --run two"),
    ],
)
def test_the_first_jobs_files_are_not_saved_over(user, first, fix, change):
    saves = "to = pathlib.Path(sys.argv[2], sys.argv[4]); to.mkdir(parents=True); (to / 'last.pt').write_text('1')"
    user.write("named.py", f"import pathlib, sys; {saves}")
    user.write("makes.py", "import os, sys; os.mkdir(os.path.expanduser(sys.argv[2]))")
    (user.project / "runs").mkdir()
    user.run("--wait", *first.replace("OUT", str(user.scratch / "out")).split())
    assert f"Try: {fix}" in user("rerun", "job", status=2).stderr
    user("rerun", "job", "--dry-run", *change.replace("OUT", str(user.scratch / "out")).split())
    if "--in-place" in first:
        user("rerun", "job", "--dry-run", "--overwrite")


@pytest.mark.parametrize("option", ["--out-dir", "--to"])
def test_the_files_of_siblings_and_grandparents_are_not_saved_over(user, option):
    saves = "to = pathlib.Path(sys.argv[2]); to.mkdir(parents=True); (to / 'last.pt').write_text('1')"
    user.write("saves.py", f"import pathlib, sys; {saves}")
    user.run("--wait", "--sweep", "lr=1,2", "saves.py", option, user.scratch / "a/{lr}")
    assert "as job/1 does" in user("rerun", "job", "--sweep", "lr=2,3", status=2).stderr
    user("rerun", "job", "--dry-run", "--sweep", "lr=3,4")
    user("rerun", "job/0", "--wait", "--", option, user.scratch / "b")
    assert "as job-2 does" in user("rerun", "job/1", "--", option, f"{user.scratch}/b/", status=2).stderr
    assert "as job/1 does" in user("rerun", "job-2", "--", option, user.scratch / "a/2", status=2).stderr
    user("rerun", "job-2", "--dry-run", "--", option, user.scratch / "c", "--teacher", user.scratch / "a/1")


@pytest.mark.heavy
def test_a_folder_that_was_never_made_is_free_and_an_argument_can_be_swept(user):
    user.run("--wait", "false", "--out-dir", user.scratch / "out", "lr=1", status=1)
    assert planned_command(user, "job")[-1] == "lr=1"
    plan = rerun(user, "job", "--dry-run", "--sweep", "lr=2,3")["plan"]
    assert plan["program"]["command"][-1] == "lr={lr}" and plan["sweep"]["appended"] == []


def test_other_kinds_of_job_are_refused_with_the_reason(alice):
    alice.write("own.sbatch", "#!/bin/sh\n#SBATCH --job-name=own\n#SBATCH --hold\ntrue\n")
    alice("sbatch", "own.sbatch")
    alice.run("--sbatch=--hold", "--no-check", "python3", "-m", "computeai_hpc.executor.worker", name="function")
    assert "It runs your own sbatch script" in alice("rerun", "own", status=2).stderr
    assert "It calls a function for the Executor" in alice("rerun", "function", status=2).stderr


@pytest.mark.heavy
def test_a_service_and_a_recipe_are_refused_with_their_own_commands(user):
    client = Client(user.environ)
    site = client.jobs._site
    job_id = new_job_id()
    recipe = site.create_workspace().job(job_id).recipe
    recipe.mkdir(parents=True)
    client.jobs.submit(JobSpec(name="tuned", command=["true"]), str(recipe), job_id)
    assert "Try: computeai finetune" in user("rerun", "tuned", status=2).stderr
    user("serve", "--name", "web", "--health", "/", "--", "python", "-m", "http.server", "-b", "127.0.0.1", "{port}")
    assert "Try: computeai deployments start" in user("rerun", "web", status=2).stderr


def test_a_waiting_job_is_rerun_as_it_was_updated(alice):
    alice.run("--sbatch=--hold", "true", name="first")
    alice.run("--after", "first", "--time", "10m", "--gpus", "1", "train.py")
    alice("update", "job", "--time", "5m")
    again = rerun(alice, "job", "--gpus", "2")
    assert "--time=00:05:00" in again["script"] and again["plan"]["allocation"]["gpus"] == 2
    assert again["plan"]["after"] == [alice.status("first")["id"]] and again["slurm_ids"]


@pytest.mark.heavy
def test_the_guide(alice):
    enter(alice, *lines("again"))
    assert alice.wait("net-2")["command"].endswith("train.py --epochs 4 --lr 0.01")
    assert alice.wait("net-3")["fork"]["loaded"] and "starting at 2" in alice.log(name="net-3")
    enter(alice, *lines("again", 2))
    assert alice.wait("long")["fork"]["epoch"] == 3 and alice.wait("lr")["counts"] == {"COMPLETED": 2}
    enter(alice, *lines("again", 1))
    assert alice.wait("lr-2")["tasks"][0]["parameters"] == {"lr": "3e-4"}
    assert alice.wait("lr-3")["command"].endswith("train.py --lr=0.01 --epochs=90")
