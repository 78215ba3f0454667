"""Without Slurm."""

import csv
import io
import json
import os
import shutil
import signal
from pathlib import Path

import pytest

from computeai_hpc.client import Client
from computeai_hpc.runtime.rank.variables import INJECTED
from computeai_hpc.spec.job import JobSpec
from tests.support import causes, resumed_at, until


def test_the_same_commands_work_and_say_so(user):
    started = user("run", "--ntasks-per-node", 2, "train.py", "--at", 2)
    assert "local processes, without Slurm" in started.stdout
    (job,) = user.json("jobs")
    name = job["name"]
    assert name.startswith("train-") and job["slurm_ids"] == []
    user.until_logged("waiting", rank=1, name=name)
    user("requeue", name)
    job = user.wait(name)
    assert (causes(job), resumed_at(job)) == (["requeued", "completed"], [None, 1])
    assert "without Slurm" in user("status", name).stdout
    assert [piece["attempt"] for piece in user.json("logs", name)] == [1, 2]


def test_sigterm_passes_through_a_shell_once_and_its_save_is_awaited(user):
    user.write("job.sh", "python train.py --at 1 --on-term save --save-takes 1\necho never")
    user.run("job.sh")
    user.until_logged("waiting")
    user("cancel", "job")
    until(lambda: (user.folder("job") / "tasks/0/attempts/1/rank-0.exit.json").exists())
    assert user.log().endswith("waiting\nsaved 1 on SIGTERM\n")


def pids(user):
    script = "import os, time; print(os.getpid(), os.getppid(), 'waiting'); time.sleep(999)"
    user.run("python", "-c", script)
    user.until_logged("waiting")
    return map(int, user.log().split()[:2])


def test_sigterm_to_the_launcher_alone_is_passed_on(user):
    """As at sites that track processes by cgroup."""
    _, launcher = pids(user)
    os.kill(launcher, signal.SIGTERM)
    assert user.wait(state="CANCELLED")["attempts"][0]["seconds"] < 20
    assert json.loads((user.folder("job") / "tasks/0/attempts/1/rank-0.exit.json").read_text())["code"] == -15


@pytest.mark.parametrize(("victim", "state"), [("launcher", "FAILED"), ("supervisor", "UNKNOWN")])
def test_no_rank_outlives_those_who_watch_it(user, victim, state):
    script, launcher = pids(user)
    supervisor = json.loads((user.folder("job") / "requests/1.receipt.json").read_text())["processes"][0]["pid"]
    os.kill(launcher if victim == "launcher" else supervisor, signal.SIGKILL)
    user.wait(state=state)
    until(lambda: not Path(f"/proc/{script}/exe").exists())


def test_a_repeated_submit_finds_the_same_job(user):
    client = Client(user.environ)
    first, second = (client.jobs.submit(JobSpec(command=["true"]), str(user.project), "id-1") for _ in range(2))
    assert first.name == second.name and len(user.wait(first.name)["attempts"]) == len(user.json("jobs")) == 1


def test_rm_asks_and_never_follows_a_link(user):
    user.write("data/x.bin", b"x" * 11 * 2**20)
    user.run(
        "--wait",
        "sh",
        "-c",
        'ln -s "$HOME" home; rmdir $CHECKPOINT_DIR; ln -s "$HOME" $CHECKPOINT_DIR; mkdir -m 500 ro',
    )
    folder = user.folder("job")
    assert str(folder) in user("rm", "job", typed="n\n", status=1).stderr
    assert "--yes" in user("rm", "job", status=2).stderr and folder.exists()
    user("rm", "job", typed="y\n")
    assert not folder.exists() and (user.project / "data/x.bin").exists()
    assert resumed_at(user.run("--wait", "train.py")) == [None]


def test_a_running_job_is_neither_removed_nor_resumed(user):
    pids(user)
    assert "computeai cancel job" in user("rm", "--yes", "job", status=2).stderr
    assert "still RUNNING" in user("resume", "job", status=2).stderr
    assert "still RUNNING" in user("wait", "job", "--timeout", "1s", status=1).stderr


def test_a_purged_job_is_listed_and_can_be_removed(user):
    user.configure("purge_days = 30")
    user.run("--wait", "true")
    assert "after 30 days" in user("status", "job").stdout
    shutil.rmtree(user.folder("job") / "requests")
    assert [(job["name"], job["state"]) for job in user.json("jobs")] == [("job", "UNKNOWN")]
    user("rm", "job", "--yes")
    assert user.json("jobs") == []


def test_wandb_keeps_one_run(user):
    user.configure("offline = true")
    script = "echo $WANDB_RUN_ID $WANDB_RESUME $WANDB_MODE; false"
    user.run("--retries", 1, "--wait", "sh", "-c", script, status=1)
    first, second = user.log().splitlines()
    assert first == second == f"{user.status()['id']}-0 allow offline"
    assert user("run", "-f", "sh", "-c", script, env={"WANDB_RUN_ID": "mine"}, status=1).stdout.startswith("mine ")


def test_secrets_are_not_stored(user):
    user.run("--wait", "true", env={"HF_TOKEN": "hunter2", "DB": "pg://me:hunter2@db", "PLAIN": "kept"})
    stored = b"".join(path.read_bytes() for path in user.folder("job").rglob("*") if path.is_file())
    assert b"hunter2" not in stored and b"kept" in stored


@pytest.mark.parametrize(
    ("options", "left"),
    [
        ("--keep-last 2", [4, 5]),
        ("--keep-best acc", [5]),
        ("--keep-best loss:max --keep-last 2", [0, 4, 5]),
        ("", range(6)),
    ],
)
def test_pruning(user, options, left):
    user.run("--wait", *options.split(), "train.py", "--epochs", 6, "--seconds", 0.1)
    found = user.json("checkpoints", "job")
    assert [(one["epoch"], one["loss"], one["accuracy"]) for one in found] == [
        (epoch, round(1 / (epoch + 1), 4), epoch / 10) for epoch in left
    ]


def test_resume_args_are_added_only_when_there_is_a_checkpoint(user):
    user.write("job.sh", 'echo "$@"; python train.py --file "epoch={epoch}-step=9.ckpt" >/dev/null; false')
    user.run("--retries", 1, "--resume-args", "ckpt={checkpoint} -e {epoch} '-n {next_epoch}'", "job.sh", "x")
    user.wait(state="FAILED")
    fresh, resumed = user.log().splitlines()
    _, override, *rest = resumed.split()
    assert fresh == "x" and rest == ["-e", "3", "-n", "4"] and override.count("=") == 1
    assert Path(override.removeprefix("ckpt=")).resolve().name == "epoch=3-step=9.ckpt"


def test_each_rank_resumes_from_its_own_shard(user):
    script = ["train.py", "--file", "epoch{epoch}_rank{rank}.pt"]
    user.run("--wait", "--ntasks", 2, *script)
    user.write("train.py", "import os; print(os.environ['COMPUTEAI_RESUME_CHECKPOINT'])")
    user("resume", "job", "--fresh-code", "--wait")
    assert user.log("--attempt", 2, "--rank", 1).endswith("/epoch3_rank1.pt\n")


HELPED = """
import time, computeai
print("from", computeai.resume_epoch(), computeai.resume_checkpoint() and computeai.resume_checkpoint().name)
epoch = (computeai.resume_epoch() or 0) + 1
computeai.stop_requested()
computeai.log(epoch=epoch, Loss=1 / epoch, **{"=cmd()": float("nan") if epoch == 1 else 2})
print("waiting")
while epoch == 1 and not computeai.stop_requested() and "COMPUTEAI_ATTEMPT" in __import__("os").environ:
    time.sleep(0.05)
with computeai.checkpoint(f"epoch_{epoch}.json") as path:
    path.write_text("{}")
"""


def test_the_helper_module(user):
    user.write("helped.py", HELPED)
    user.run("--python", "/usr/bin/python3", "helped.py")
    user.until_logged("waiting")
    user("requeue", "job")
    user.wait()
    assert user.log() == "from None None\nwaiting\nfrom 1 epoch_1.json\nwaiting\n"
    rows = list(csv.reader(io.StringIO(user("metrics", "job", "--csv").stdout)))
    assert rows == [["job", "epoch", "loss", "'=cmd()"], ["job", "1", "1.0", "nan"], ["job", "2", "0.5", "2.0"]]
    assert "loss by epoch" in user("metrics", "job", "--plot").stdout


def test_the_helper_module_is_harmless_outside_a_job(user):
    user.write("helped.py", HELPED)
    shutil.copy(INJECTED / "computeai.py", user.project)
    assert user.shell("python", "-B", "helped.py").stdout == "from None None\nwaiting\n"
    assert sorted(os.listdir(user.project)) == ["computeai.py", "epoch_1.json", "helped.py", "train.py"]


def test_each_fold_is_pruned_alone_and_none_counts_as_starting_over(user):
    user.write(
        "folds.sh",
        "n=$COMPUTEAI_ATTEMPT\n"
        "python train.py --forgetful --file fold$n/epoch_{epoch}.pt --epochs $((6 / n)); [ $n = 2 ]",
    )
    assert user.run("--wait", "--keep-last", 1, "--retries", 1, "folds.sh")["warnings"] == []
    assert [one["path"][-16:] for one in user.json("checkpoints", "job")] == ["fold2/epoch_2.pt", "fold1/epoch_5.pt"]


def test_jobs_in_one_folder_leave_each_others_checkpoints_alone(user):
    user.run("--in-place", "--keep-last", 1, "train.py", "--at", 1, "--file", "a/epoch_{epoch}.pt", name="a")
    user.until_logged("waiting", name="a")
    user.run("--in-place", "--wait", "train.py", "--file", "b/epoch_{epoch}.pt", name="b")
    user("requeue", "a")
    job = user.wait("a")
    assert resumed_at(job) == [None, None] and "--checkpoint-dir" in job["warnings"][0]
    assert len(list(user.project.glob("b/*.pt"))) == 4


def test_a_wrapper_that_kills_its_process_group_has_only_failed(user):
    user.write("job.sh", "trap 'kill 0' EXIT; exit 3")
    user.run("--retries", 1, "job.sh")
    assert causes(user.wait(state="FAILED")) == ["crashed", "crashed"]


def test_ranks_write_one_checkpoint_folder_together(user):
    script = (
        "import computeai, os\nwith computeai.checkpoint('epoch_1') as p: p.mkdir(); (p / os.environ['RANK']).touch()"
    )
    user.run("--wait", "--ntasks", 3, "python", "-c", script)
    assert sorted(os.listdir(user.folder("checkpoints") / "epoch_1")) == ["0", "1", "2"]


def test_one_rank_may_write_the_checkpoint_alone(user):
    script = "import computeai, os\nwith computeai.checkpoint('epoch_1.json') as p: "
    user.run("--wait", "--ntasks", 2, "python", "-c", script + "int(os.environ['RANK']) or p.write_text('{}')")
    assert os.listdir(user.folder("checkpoints")) == ["epoch_1.json"]


def test_a_checkpoint_folder_under_a_tilde_that_no_shell_has_seen(user):
    user.run("--wait", "--checkpoint-dir", "~/kept", "train.py", "--file", f"{user.home}/kept/epoch_{{epoch}}.pt")
    assert user.json("checkpoints", "job")[-1]["path"] == f"{user.home}/kept/epoch_3.pt"


def test_a_saved_job_file_with_variables_is_private(user):
    user("run", "--save", "job.toml", "--env", "HF_TOKEN=x", "train.py")
    assert (user.project / "job.toml").stat().st_mode & 0o777 == 0o600
