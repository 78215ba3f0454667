"""What a user sees of idle GPUs, from samples that the script hands in. tests/gpu/test_idle.py has real GPUs."""

import json

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.jobs.status.job_list import JobList
from computeai_hpc.tui.store import list_news
from tests.support import SCRIPTS, causes, until
from tests.tui.driver import opened, run_async

# A real GPU of this machine must not add samples of its own.
UNREAD = ("--env", "CUDA_VISIBLE_DEVICES=")


def write_script(user):
    return user.write("gpus.py", (SCRIPTS / "idle_gpus.py").read_text())


def test_a_job_is_flagged_cleared_warned_ended_and_resumed(user):
    user.configure('gpu_idle_timeout = "30m"')
    user.run(*UNREAD, "--gpus", 2, "--ntasks", 1, "--retries", 3, write_script(user), "90,0")
    percents = user.folder("output") / "percents"
    until(lambda: user.status()["idle_gpus"] == 1)
    assert "warning: 1 of its 2 GPUs has been idle for " in user("status", "job").stdout
    assert user("jobs").stdout.splitlines()[1].endswith("1 idle GPU")

    percents.write_text("90,90")
    until(lambda: user.status()["idle_gpus"] == 0)
    assert user.status()["warnings"] == [] and "no GPU of this job" not in user.log()

    percents.write_text("0,0")
    job = user.wait(state="FAILED")
    assert causes(job) == ["idle-gpus"] and job["idle_gpus"] == 0
    assert "gpu_idle_timeout" in job["summary"] and "computeai resume job" in job["next"]
    assert "computeai: no GPU of this job has worked for" in user.log()
    job = user.json("resume", "job", "--wait")
    assert causes(job) == ["idle-gpus", "completed"] and job["attempts"][1]["resume_epoch"] == 1


@run_async
async def test_the_jobs_own_screen_shows_the_flag_until_it_clears(user):
    user.run(*UNREAD, "--gpus", 2, "--ntasks", 1, write_script(user), "90,0")
    async with opened(user) as ui:
        await ui.sees("idle GPUs")
        await ui.press("enter")
        await ui.sees("running  1 idle GPU  1 rank")
        (user.folder("output") / "percents").write_text("90,90")
        await ui.sees("running  1 rank")


def test_a_users_own_sbatch_script_is_sampled_and_never_ended(alice):
    alice.configure('gpu_idle_timeout = "1s"')
    script = alice.write("own.sh", "#!/bin/sh\n#SBATCH --gres=gpu:1 -J job\nuntil [ -e finish ]; do sleep 0.1; done\n")
    alice("sbatch", script)
    folder = alice.folder("job")
    until((folder / "tasks/0/attempts/1/usage-0.jsonl").exists)
    rules = json.loads((folder / "requests/1.json").read_text())["plan"]["idle"]
    assert (rules["flag_seconds"], rules["end_seconds"]) == (600, None)
    alice.write("finish")
    alice.wait()


def test_a_sweep_names_its_idle_tasks_and_the_terminal_ui_tells_of_them(user):
    user.run(*UNREAD, "--gpus", 1, "--max-parallel", 2, "--sweep", "percent=90,0", write_script(user), "{percent}")
    until(lambda: user.status()["idle_gpus"] == 1)
    assert "These tasks have idle GPUs: 1." in user.status()["warnings"]
    assert user("jobs").stdout.splitlines()[1].endswith("2 running, 1 idle GPU")
    rows = JobList(Site(user.environ))
    (sweep,) = rows.live().lines
    assert sweep.note == "idle GPUs, 2 running"
    busy, idle = rows.tasks("job")
    assert (busy.note, idle.note) == ("", "idle GPUs")
    assert list(list_news(busy, idle)) == [("job/1 has idle GPUs", "warning")] and not list(list_news(idle, idle))
