"""How long one trial among 1,000 takes to decide whether to go on, to claim its budget, and to get its values."""

import random
import statistics
import tempfile
import time
from pathlib import Path

from computeai_hpc.runtime.search import sampling
from computeai_hpc.runtime.search.halving import Halving
from computeai_hpc.runtime.search.measurements import read_measurements
from computeai_hpc.storage.workspace.history import TaskRecords
from computeai_hpc.storage.workspace.layout import JobFolder
from computeai_hpc.storage.workspace.search import Claim, SampledTrial
from tests.support import User, until

TRIALS = 1000
MEASURED = range(2, 7)  # Each of these trials takes each step once.
PRINTER = """
import os, signal
if os.environ["COMPUTEAI_TASK"] != "0":
    signal.pause()
for epoch in range(1, 21):
    print(f"epoch {epoch} val_loss={1 / epoch:.4f}")
"""


def add_other_trials(history):
    """Write what the other trials would have left, had all of them come to every rung."""
    search = history.folder.search
    for task in range(MEASURED.stop, TRIALS):
        score = random.random()
        for rung in (2, 6, 18):
            search.add_to_rung(rung, task, score)
        search.add_length(task, 20)
        search.write_claim(Claim(f"1_{task}-0", f"{task}-1", 1, 0, 60, is_open=False), None)
        search.write_trial(task, SampledTrial(values=history.records.values.read_row(task), outcome="done", best=score))


def decide(job, task):
    history = TaskRecords(job, 0)
    values = read_measurements(history, history.plan.goal, is_running=True).values
    assert len(values) == 20
    Halving(job.search, task, history.plan.goal, history.plan.stopping).enter_rungs(values)


def count_budget(job, task):
    assert job.search.count_spent() > 0


def choose_values(job, task):
    history = TaskRecords(job, task)
    sampling.choose_values(history)
    assert history.records.values.read_trial(task).problem is None


def make_sweep(user):
    """Return the folder of a sweep whose first trial has really run. Its second waits until it is cancelled."""
    user.write("printer.py", PRINTER)
    space = ("--sweep", "lr=log:1e-5..1e-2", "--sweep", "wd=uniform:0..0.1", "--trials", TRIALS)
    user.run(*space, "--goal", "val_loss", "--sampler", "tpe", "--stop-early", "--max-parallel", 1, "printer.py")
    until(lambda: user.status("job/1")["attempts"])
    user("cancel", "job")
    return JobFolder(user.folder("job"))


def measure(folder):
    """Print the median times."""
    job = make_sweep(User(folder))
    add_other_trials(TaskRecords(job, 0))
    print("| One trial among 1,000 | Seconds |\n|---|---|")
    steps = {
        "Decides at three rungs": decide,
        "Adds up the budget": count_budget,
        "Gets its values from TPE": choose_values,
    }
    for what, step in steps.items():
        seconds = []
        for task in MEASURED:
            began = time.perf_counter()
            step(job, task)
            seconds.append(time.perf_counter() - began)
        print(f"| {what} | {statistics.median(seconds):.3f} |", flush=True)


def main():
    with tempfile.TemporaryDirectory() as folder:
        measure(Path(folder))


if __name__ == "__main__":
    main()
