"""One script meets each fault under plain sbatch, submitit and computeai, side by side. Needs root."""

import shlex
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from computeai_hpc.common.units import plural
from tests.cluster.fixtures import log_in
from tests.cluster.lab import Lab
from tests.support import until

PATIENCE = 60
# As submitit's documents advise: Checkpointable, so that it requeues.
SUBMITIT = """
import runpy, sys, submitit
class Train(submitit.helpers.Checkpointable):
    def __call__(self, argv):
        sys.argv = argv
        runpy.run_path(argv[0])
partition, node, minutes, *argv = sys.argv[1:]
executor = submitit.AutoExecutor("logs", cluster="slurm")
executor.update_parameters(tasks_per_node=2, gpus_per_node=1, slurm_partition=partition, slurm_nodelist=node)
executor.update_parameters(timeout_min=int(minutes), slurm_signal_delay_s=20)
print(executor.submit(Train(), argv).job_id)
"""
# The event, the partition, the script's trouble, what is done to it, and computeai's options.
FAULTS = [
    ("Preempted, with grace", "gpu", "-", "preempt", ""),
    ("Preempted, without", "spot", "-", "preempt", ""),
    ("Preempted, at a site that cancels", "cancel", "-", "preempt", ""),
    ("Saves on SIGTERM and exits 0", "gpu", "saves", "preempt", ""),
    ("Time limit (`--total-time`)", "gpu", "-", "time", "--total-time 1h"),
    ("Node failure", "gpu", "-", "down", ""),
    ("`scontrol requeue`", "gpu", "-", "scontrol requeue", ""),
    ("`scancel`", "gpu", "-", "scancel", ""),
    ("Non-zero exit (`--retries`)", "gpu", "exits", "", "--retries 1"),
    ("One rank crashes, the other waits", "gpu", "crashes", "", ""),
    ("Hang (`--stall-timeout`, `--retries`)", "gpu", "-", "", "--stall-timeout 10s --retries 1"),
    ("Killed while writing a checkpoint", "spot", "torn", "preempt", ""),
    ("Killed while overwriting its one file", "spot", "in-place", "preempt", ""),
    ("Ignores its checkpoint", "spot", "forgets", "preempt", ""),
]


def submit(user, tool, node, partition, minutes, options, script):
    resources = ["--ntasks-per-node=2", "--gres=gpu:1", f"--partition={partition}", f"--time={minutes}"]
    if tool == "sbatch":
        wrap = f"srun python3 {shlex.join(script)}"
        return user.shell("sbatch", "--parsable", "--requeue", f"-w{node}", *resources, "--wrap", wrap).stdout.strip()
    if tool == "submitit":
        return user.shell(
            f"{user.lab.tool}/bin/python", "-c", SUBMITIT, partition, node, minutes, *script
        ).stdout.strip()
    extra = ["--sbatch", f"--nodelist={node}", "--checkpoint-dir", f"{script[1]}/checkpoints", *options.split()]
    return user.run(*resources, *extra, *script)["slurm_ids"][0]


def outcome(lab, fault, tool, node):
    _, partition, trouble, action, options = fault
    user = log_in(lab)
    script = [
        str(user.write("trainee.py", Path(__file__).with_name("trainee.py").read_bytes())),
        str(user.scratch),
        trouble,
    ]
    slurm_id = submit(user, tool, node, partition, 1 if action == "time" else 60, options, script)
    until((user.scratch / "stuck").exists)
    start = time.monotonic()
    if action == "preempt":
        lab.preempt(node)
    elif action == "down":
        lab.fail_node(node)
    elif action.startswith("sc"):
        user.shell(*action.split(), slurm_id)
    patience = PATIENCE + 100 * (action == "time")
    while (state := lab.job(slurm_id)["JobState"]) in ("PENDING", "RUNNING", "COMPLETING"):
        if time.monotonic() - start > patience:
            return f"still holds its GPU after {patience} s"
        time.sleep(0.2)
    if not (user.scratch / "done").exists():
        return f"unfinished: {state} after {time.monotonic() - start:.0f} s"
    trained = (user.scratch / "trained").read_text().split()
    repeated = len(trained) - len(set(trained))
    warned = tool == "computeai" and any("started over" in warning for warning in user.status()["warnings"])
    return (
        "finishes"
        + f", repeating {plural(repeated, 'epoch')}" * bool(repeated)
        + "; says so, and keeps the old files" * warned
    )


if __name__ == "__main__":
    print("| Event | sbatch | submitit | computeai |\n|---|---|---|---|")
    with Lab() as lab, ThreadPoolExecutor() as pool:
        for fault in FAULTS:
            cells = pool.map(partial(outcome, lab, fault), ("sbatch", "submitit", "computeai"), ("n1", "n2", "n3"))
            print(f"| {fault[0]} | {' | '.join(cells)} |", flush=True)
            lab.reset()
