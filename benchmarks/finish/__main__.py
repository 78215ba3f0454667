"""Run one Lightning script to its end under each contender, among other users' jobs. Needs root, and 22 minutes."""

import argparse
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import product

from benchmarks.finish.contenders import CONTENDERS, OURS, PEERS
from benchmarks.finish.trial import STEPS, make_lab, run_trial
from benchmarks.finish.workloads import WORKLOADS
from tests.support import CHECKOUT

# Importing Lightning takes seconds of a core, so trials that began together would slow each other.
SECONDS_BETWEEN_STARTS = 8


def run_all(pairs, minutes):
    subprocess.run([CHECKOUT / ".venv-heavy/bin/python", "-c", "import lightning"], check=True)  # Warms the cache.
    # The labs close first, so that Ctrl-C also ends the trials.
    with ThreadPoolExecutor(len(pairs)) as pool, ExitStack() as stack:
        labs = [stack.enter_context(make_lab(WORKLOADS[workload], contender)) for workload, contender in pairs]
        trials = []
        for lab, pair in zip(labs, pairs, strict=True):
            trials.append(pool.submit(run_one, lab, *pair, minutes))
            time.sleep(SECONDS_BETWEEN_STARTS)
        return {pair: trial.result() for pair, trial in zip(pairs, trials, strict=True)}


def run_one(lab, workload, contender, minutes):
    print(f"{workload}, {contender}: begins in {lab.root}", file=sys.stderr)
    outcome = run_trial(lab, WORKLOADS[workload], contender, minutes)
    print(f"{workload}, {contender}: {outcome}", file=sys.stderr)
    return outcome


def print_row(label, figures):
    """Follow each of our figures with its ratio to the lowest among the peers. An unfinished run has no figure."""
    best = min((figure for name, figure in figures.items() if name in PEERS and figure is not None), default=None)
    cells = []
    for name, figure in figures.items():
        if figure is None:
            cells.append("unfinished")
        elif name in OURS and best:
            cells.append(f"{figure:.0f}: {figure / best:.2f}")
        else:
            cells.append(f"{figure:.0f}")
    print(f"| {label} | {' | '.join(cells)} |")


def print_comparison(outcomes, workloads, contenders):
    print(f"| Workload | {' | '.join(contenders)} |\n|{'---|' * (len(contenders) + 1)}")
    for workload in workloads:
        row = {name: outcomes[workload, name] for name in contenders}
        print_row(f"{workload}: seconds to the result", {name: one.seconds for name, one in row.items()})
        if any(job.partition == "urgent" for job in WORKLOADS[workload].jobs):
            repeated = {name: one.steps_repeated if one.seconds else None for name, one in row.items()}
            print_row(f"{workload}: steps repeated", repeated)


def print_raw_figures(outcomes):
    print("| Workload | Contender | Seconds | Steps done | Repeated | Resubmitted | Trained during |")
    print("|---|---|---|---|---|---|---|")
    for (workload, contender), one in outcomes.items():
        seconds = f"{one.seconds:.1f}" if one.seconds else "unfinished"
        stretches = ", ".join(f"{start:.0f}-{end:.0f}" for start, end in one.stretches)
        cells = [seconds, f"{one.steps_done} of {STEPS}", one.steps_repeated, one.resubmissions, stretches]
        print(f"| {workload} | {contender} | {' | '.join(map(str, cells))} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.finish", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--minutes", type=float, default=20.5, help="how long to wait for each result")
    chosen = parser.parse_args()
    outcomes = run_all(list(product(chosen.workloads, chosen.contenders)), chosen.minutes)
    print_comparison(outcomes, chosen.workloads, chosen.contenders)
    print()
    print_raw_figures(outcomes)
