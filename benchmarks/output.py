"""How fast a job may print, and what a finished sweep costs to list and to remove. Needs root."""

import os
import statistics
import time

from benchmarks.scale import make_uncached_command, make_user
from benchmarks.speed import medians
from tests.cluster.lab import Lab

LINES = {
    "Plain lines": "INFO worker fetched object number {0} from the store and found it to be fine\\n",
    "Metric lines": "epoch 1 step {0} loss=0.4321 acc=0.8765 lr=0.0003 tokens_per_s=12345.6\\n",
    "A progress bar": "\\rEpoch 1:  45%|####5     | {0}/99999999 [00:12<00:15, 36.2it/s, loss=0.432]",
}
PRINTER = """
import sys, time
began, written, count = time.perf_counter(), 0, 0
while written < 500e6:
    written += sys.stdout.write("".join("LINE".format(count + at) for at in range(500)))
    count += 500
print(f"\\n{written / 1e6 / (time.perf_counter() - began)}")
"""
TRAINEE = """
import os, pickle, sys
for epoch in range(20):
    print(f"epoch {epoch} loss={1 / (epoch + 1):.4f} val_loss={1 / (epoch + 1):.4f}")
pickle.dump(1, open(os.environ["CHECKPOINT_DIR"] + "/epoch_19.pt", "wb"))
"""


def last_number(path):
    with path.open("rb") as file:
        file.seek(-100, os.SEEK_END)
        return float(file.read().split()[-1])


def printing(lab):
    print("| Output | In a job | To a file | Ratio |\n|---|---|---|---|")
    user = make_user(lab)
    for what, line in LINES.items():
        user.write("printer.py", PRINTER.replace("LINE", line))
        ours, direct = [], []
        for _ in range(3):
            user.shell("srun", "sh", "-c", "python3 -u printer.py > ../direct.log")
            direct.append(last_number(user.home / "direct.log"))
            user.run("--wait", "printer.py")
            ours.append(last_number(user.folder("job") / "tasks/0/attempts/1/rank-0.log"))
            user("rm", "--yes", "job")
        job, file = statistics.median(ours), statistics.median(direct)
        print(f"| {what} | {job:.0f} MB/s | {file:.0f} MB/s | {job / file:.2f} |", flush=True)


def copy_task(top, count):
    """Give the tasks between the first and the last the files of the first."""
    for folder, _, names in os.walk(top / "0"):
        inner = os.path.relpath(folder, top / "0")
        for task in range(1, count - 1):
            os.makedirs(top / str(task) / inner, exist_ok=True)
            for name in names:
                os.link(f"{folder}/{name}", top / str(task) / inner / name, follow_symlinks=False)


def finished_sweep(lab, count):
    """The first and the last task really run."""
    user = make_user(lab)
    user.write("trainee.py", TRAINEE)
    (array,) = user.run("--sbatch=--hold", "--sweep", f"seed=1..{count}", "trainee.py", name="sweep")["slurm_ids"]
    lab.admin("scontrol", "release", f"{array}_0")
    user.wait("sweep/0")
    for top in (user.folder("job", "sweep/0") / "tasks", user.folder("checkpoints", "sweep/0").parent):
        copy_task(top, count)
    user.own()
    lab.admin("scancel", f"{array}_[1-{count - 2}]")
    lab.admin("scontrol", "release", f"{array}_{count - 1}")
    while lab.admin("squeue", "--noheader", f"--jobs={array}"):
        time.sleep(0.5)
    return user


def seconds(user, *words):
    began = time.perf_counter()
    user(*words)
    return time.perf_counter() - began


def sweeps(lab):
    print("\n| Tasks | The first `jobs` | Later ones | `status` | `metrics` | `rm` |\n|---|---|---|---|---|---|")
    empty = make_user(lab, "bob")
    for count in (1000, 10_000):
        user = finished_sweep(lab, count)
        first = seconds(user, "jobs") / statistics.median(seconds(empty, "jobs") for _ in range(5))
        assert f"{count:,} completed" in user("jobs").stdout
        ours, base = (medians(one, 9, make_uncached_command(one, ["jobs"]))[0] for one in (user, empty))
        others = [f"{seconds(user, *words, 'sweep'):.1f} s" for words in (["status"], ["metrics"], ["rm", "--yes"])]
        print(f"| {count:,} | {first:.2f} | {ours / base:.2f} | {' | '.join(others)} |", flush=True)


if __name__ == "__main__":
    with Lab(accounting=False, extra="MaxJobCount=200000\nMaxArraySize=10001") as lab:
        printing(lab)
        sweeps(lab)
