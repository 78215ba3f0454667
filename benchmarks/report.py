"""How closely the report finds planted delays. Jobs run as local processes, and the script records the truth."""

import sys
import tempfile
from pathlib import Path

from tests.jobs.report.planted import run_planted
from tests.support import CHECKOUT, User

LOOPS = {"plain": "PyTorch", "lightning": "Lightning", "trainer": "the Trainer"}
TWO_RANKS = ["--ntasks-per-node", 2]
# Each has what is compared, the options of `run`, and the script's arguments.
OF_EVERY_LOOP = {
    "Nothing": (["data", "checkpoint", "slow rank"], TWO_RANKS, []),
    "Slow batches": (["data"], [], ["--stall", 0.03]),
    "Slow saves": (["checkpoint"], [], ["--save", 0.5]),
    "A slow rank": (["slow rank"], TWO_RANKS, ["--slow", 0.03]),
    "All three": (["data", "checkpoint", "slow rank"], TWO_RANKS, ["--stall", 0.02, "--save", 0.5, "--slow", 0.03]),
}
OF_THE_PLAIN_LOOP = {
    "Slow batches, from two workers": (["data"], [], ["--stall", 0.16, "--workers", 2]),
    "A rank with a slow backward pass": (["slow rank"], TWO_RANKS, ["--slow", 0.03, "--slow-in", "backward"]),
    "A rank with slow batches": (["slow rank"], TWO_RANKS, ["--slow", 0.03, "--slow-in", "data"]),
    "Slow workers on every rank": (["slow rank"], TWO_RANKS, ["--stall", 0.1, "--workers", 1, "--save", 0.5]),
    "SIGKILL late in an epoch": (["repeated"], ["--retries", 1], ["--killed-after", 58]),
}


def compare(part, report, truth):
    """Return the true share and the reported one."""
    if part == "slow rank":
        # Naming the wrong rank counts as the largest error.
        shares = {slow.rank: slow.share for slow in report.slow_ranks}
        return truth.slow_share, float("inf") if 0 in shares else shares.get(1, 0.0)
    return truth.share(part), getattr(report.time, part) / truth.seconds


def measure(user, loop):
    """Print a row for each planted delay, and yield its error in points."""
    cases = OF_EVERY_LOOP | OF_THE_PLAIN_LOOP if loop == "plain" else OF_EVERY_LOOP
    for number, (planted, (parts, options, words)) in enumerate(cases.items()):
        python = ["--python", CHECKOUT / ".venv-heavy/bin/python"]
        report, truth = run_planted(user, [*python, *options], ["--loop", loop, *words], name=f"{loop}-{number}")
        for part in parts:
            true, found = compare(part, report, truth)
            error = 100 * abs(found - true)
            print(f"| {LOOPS[loop]} | {planted} | {part} | {true:.1%} | {found:.1%} | {error:.1f} |", flush=True)
            yield error


if __name__ == "__main__":
    print("| Loop | Planted | Part | Truth | Report | Error in points |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        someone = User(Path(folder))
        errors = [error for loop in sys.argv[1:] or LOOPS for error in measure(someone, loop)]
    print(f"\nThe largest error is {max(errors):.1f} points.")
