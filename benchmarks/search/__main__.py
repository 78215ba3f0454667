"""Run searches with --stop-early on the test cluster, beside the same trials run to the end and Optuna's pruner.

Needs root.
"""

import argparse
import re
import statistics
from pathlib import Path
from typing import NamedTuple

import numpy as np
import optuna

from benchmarks.search import deciding, train
from tests.cluster.fixtures import log_in
from tests.cluster.lab import Lab

TRIALS = 40
PARALLEL = 4  # So many trials of a sweep run at once.
SWEEPS_AT_ONCE = 3
EPOCH_SECONDS = 2
SPACE = ("--sweep", "lr=log:1e-5..1e-2", "--sweep", "wd=uniform:0..0.1", "--goal", "val_loss")
PRUNERS = {
    "Optuna, the same rungs": lambda: optuna.pruners.SuccessiveHalvingPruner(min_resource=2, reduction_factor=3),
    "Optuna, its defaults": optuna.pruners.SuccessiveHalvingPruner,
}


class Result(NamedTuple):
    best: float
    epochs: int


def submit(user, name, seed, *options):
    resources = ("--gpus", 1, "-c", 1, "--mem", "500M", "--max-parallel", PARALLEL)
    environment = ("--python", user.lab.python, "--env", "OPENBLAS_NUM_THREADS=1")
    script = ("train.py", "--seed", seed, "--epoch-seconds", EPOCH_SECONDS)
    user.run(*SPACE, "--trials", TRIALS, "--sweep-seed", seed, *resources, *environment, *options, *script, name=name)


def wait(user, name):
    sweep = user.json("wait", name)
    assert not sweep["failures"], sweep["failures"]
    return sweep


def read_attempts(sweep, task):
    """Return the losses that each attempt of a trial has printed, and so has really trained for."""
    folder = Path(sweep["folders"]["job"], "tasks", str(task["task"]))
    logs = [log.read_text() for log in folder.glob("attempts/*/rank-0.log")]
    return [list(map(float, re.findall(r"val_loss (\S+)", log))) for log in logs]


def train_to_the_end(sweep, seed):
    values = [task["parameters"] for task in sweep["tasks"]]
    return [list(train.train(float(one["lr"]), float(one["wd"]), seed)) for one in values]


def prune_with_optuna(curves, pruner):
    """Let Optuna's pruner decide on the same trials, one after another."""
    study = optuna.create_study(pruner=pruner)
    trained = []
    for curve in curves:
        trial = study.ask()
        for epoch, loss in enumerate(curve, start=1):
            trial.report(loss, epoch)
            if epoch < len(curve) and trial.should_prune():
                study.tell(trial, state=optuna.trial.TrialState.PRUNED)
                break
        else:
            study.tell(trial, loss)
        trained.append(curve[:epoch])
    return trained


def summarise(curves):
    return Result(min(map(min, curves)), sum(map(len, curves)))


def compare(results):
    """Print a row for each seed, and the means."""
    names = list(results[0])[1:]
    print(f"| Seed | Best, run to the end | {' | '.join(names)} |\n|---|---|{'---|' * len(names)}")
    gaps = {name: [] for name in names}
    shares = {name: [] for name in names}
    for seed, of_seed in enumerate(results):
        full = of_seed["full"]
        for name in names:
            gaps[name].append(of_seed[name].best / full.best - 1)
            shares[name].append(of_seed[name].epochs / full.epochs)
        cells = [f"{gaps[name][-1]:.2%} for {shares[name][-1]:.2f}" for name in names]
        print(f"| {seed} | {full.best:.4f} | {' | '.join(cells)} |")
    means = [f"{statistics.mean(gaps[name]):.2%} for {statistics.mean(shares[name]):.2f}" for name in names]
    print(f"| Mean | | {' | '.join(means)} |", flush=True)


def run_sweeps(user, seeds):
    """Return a sweep with --stop-early for each seed, and the first seed's sweep without it."""
    user.write("train.py", Path(train.__file__).read_text())
    submit(user, "whole", 0)
    sweeps = []
    for first in range(0, seeds, SWEEPS_AT_ONCE):
        batch = range(first, min(first + SWEEPS_AT_ONCE, seeds))
        for seed in batch:
            submit(user, f"seed{seed}", seed, "--stop-early")
        sweeps += [wait(user, f"seed{seed}") for seed in batch]
    return sweeps, wait(user, "whole")


def measure_seed(sweep, seed):
    curves = train_to_the_end(sweep, seed)
    stopped = []
    for task, curve in zip(sweep["tasks"], curves, strict=True):
        attempts = read_attempts(sweep, task)
        stopped += filter(None, attempts)
        # The last digit may differ from run to run.
        assert all(np.allclose(part, curve[: len(part)], atol=0.002) for part in attempts), task["name"]
    trained = {"full": curves, "--stop-early": stopped}
    trained |= {name: prune_with_optuna(curves, make()) for name, make in PRUNERS.items()}
    return {name: summarise(its_curves) for name, its_curves in trained.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    seeds = parser.parse_args().seeds
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    deciding.main()
    with Lab() as lab:
        user = log_in(lab)
        sweeps, whole = run_sweeps(user, seeds)
        held = sweeps[0]["seconds_in_all"]
        held_in_full = whole["seconds_in_all"]
        print(f"\nSeed 0 held GPUs for {held:.0f} s, against {held_in_full:.0f} s: {held / held_in_full:.2f}.\n")
        compare([measure_seed(sweep, seed) for seed, sweep in enumerate(sweeps)])


if __name__ == "__main__":
    main()
