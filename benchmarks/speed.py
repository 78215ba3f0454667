"""Speed, as ratios to a baseline that is measured in turn with it. Needs root: `make bench`."""

import json
import os
import statistics
import tempfile
import time
from pathlib import Path

from tests.cluster.fixtures import log_in
from tests.cluster.lab import Lab
from tests.runtime.task import Task

# Run as the user on the login host, so that entering the cluster is not timed.
TIMER = """
import json, statistics, subprocess, sys, time
rounds, commands = json.loads(sys.argv[1])
times = [[] for _ in commands]
for round in range(rounds + 1):
    for command, taken in zip(commands, times):
        start = time.perf_counter()
        subprocess.run([word.replace("ROUND", str(round)) for word in command], check=True, capture_output=True)
        taken.append(time.perf_counter() - start)
print(json.dumps([statistics.median(taken[1:]) for taken in times]))
"""
SUBMITIT = """
import submitit
executor = submitit.AutoExecutor("../submitit", cluster="slurm")
executor.update_parameters(gpus_per_node=1, timeout_min=10)
executor.submit(submitit.helpers.CommandFunction(["python3", "train.py"]))
"""
MAP_ARRAY = "import computeai_hpc, submitit; {}('../submitit').map_array(abs, range(1000))"
MEMORY = """
for pid in $PPID $(pgrep -P $PPID -x cat) $(pgrep -n -f 'start.py [s]upervise'); do grep VmRSS /proc/$pid/status; done
"""


def medians(user, rounds, *commands, inside=()):
    return json.loads(user.shell(*inside, "python3", "-c", TIMER, json.dumps([rounds, commands])).stdout)


def row(what, ours, baseline, measured):
    print(f"| {what} | {ours * 1000:.0f} ms | {baseline * 1000:.0f} ms | {measured} |", flush=True)


def submit(user):
    for number in range(20):
        user.write(f"package/module_{number}.py", "x = 1\n" * 300)
    user.shell("sh", "-c", "git init && git add . && git -c user.name=t -c user.email=t@example.org commit -m x")
    user.lab.admin("scontrol", "update", "PartitionName=gpu", "State=DOWN")  # so that no job competes for the cores
    python = f"{user.lab.tool}/bin/python"
    ours, theirs = medians(user, 40, ["computeai", "run", "--gpus", "1", "train.py"], [python, "-c", SUBMITIT])
    row("One submit, beside submitit's", ours, theirs, f"{ours / theirs:.2f} times")
    ours, bare = medians(user, 40, ["computeai", "--help"], [python, "-c", "pass"])
    row("`--help`, beside a bare Python start", ours, bare, f"{ours / bare:.1f} times")
    user.lab.reset()
    user.lab.admin("scontrol", "update", "PartitionName=gpu", "State=UP")


def sweeps(user):
    lab, python = user.lab, f"{user.lab.tool}/bin/python"
    lab.admin("scontrol", "update", "PartitionName=gpu", "State=DOWN")
    sweep = ["computeai", "run", "--name", "n1000-ROUND", "--sweep", "seed=1..1000", "train.py"]
    arrays = [[python, "-c", MAP_ARRAY.format(made)] for made in ("computeai_hpc.Executor", "submitit.AutoExecutor")]
    ours, executor, theirs = medians(user, 15, sweep, *arrays)
    row("A sweep of 1,000 tasks, beside submitit's `map_array`", ours, theirs, f"{ours / theirs:.2f} times")
    row("The same through `Executor.map_array`", executor, theirs, f"{executor / theirs:.2f} times")
    lab.admin("scancel", "--user=alice")
    user = log_in(lab)  # one whose queue holds only these
    for size in (1000, 10_000):
        user.run("--sweep", f"seed=1..{size}", "train.py", name=f"n{size}")
    fresh = f"rm -f {user.folder('job', 'n1000').parent.parent}/cache/queue.json; computeai status "
    large, small = medians(user, 9, ["sh", "-c", fresh + "n10000"], ["sh", "-c", fresh + "n1000"])
    row("`status` of 10,000 waiting tasks, beside 1,000", large, small, f"{large / small:.1f} times")
    lab.reset()
    lab.admin("scontrol", "update", "PartitionName=gpu", "State=UP")


def overhead(user):
    """The job's real sbatch file, run by hand in an allocation, so that the scheduler's delays are left out."""
    for nodes, each, words in ((1, 1, "1 rank"), (2, 1, "2 ranks on 2 nodes"), (2, 4, "8 ranks on 2 nodes")):
        shape, rounds = [f"--nodes={nodes}", f"--ntasks-per-node={each}"], 9
        for number in range(rounds + 1):
            job = user.run(*shape, "--sbatch=--hold", "true", name=f"{nodes}x{each}-{number}")
            user.write(f"../{number}.sbatch", job["script"])
        ours, bare = medians(user, rounds, ["bash", "../ROUND.sbatch"], ["srun", "true"], inside=["salloc", *shape])
        what = f"A job of {words}, beside bare `srun`"
        row(what, ours, bare, f"{ours - bare:.2f} s more")
    user.run("--wait", "sh", "-c", MEMORY)
    launcher, canary, supervisor = (int(line.split()[1]) / 1024 for line in user.log().splitlines())
    print(f"| Resident memory for each rank | | | {launcher + canary:.0f} MB (and {supervisor:.0f} MB once) |")


def resume_point():
    with tempfile.TemporaryDirectory() as folder:
        task = Task(Path(folder))
        task.put(*(f"$CHECKPOINT_DIR/epoch_{number}.pt" for number in range(10_000)))

        def ours():
            assert task.choice().point.epoch == 9999

        def listing():
            return [entry.stat() for entry in os.scandir(task.checkpoints)]

        times = {ours: [], listing: []}
        for function in [ours, listing] * 15:
            start = time.perf_counter()
            function()
            times[function].append(time.perf_counter() - start)
    found, bare = map(statistics.median, times.values())
    row("The resume point among 10,000, beside a listing with `stat`", found, bare, f"{found / bare:.1f} times")


if __name__ == "__main__":
    print("| What | computeai | Baseline | Measured |\n|---|---|---|---|")
    with Lab() as lab:
        submit(log_in(lab))
        overhead(log_in(lab))
    with Lab(accounting=False, extra="MaxJobCount=100000") as lab:
        sweeps(log_in(lab))
    resume_point()
