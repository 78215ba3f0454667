"""One contender meets one workload, on a cluster of its own."""

import time
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from benchmarks.finish.contenders import CONTENDERS, OURS
from tests.cluster.fixtures import log_in
from tests.cluster.lab import GRACE, Lab

STEPS = 960
_SECONDS_BETWEEN_LOOKS = 3
_PAUSE = 10  # A longer time between two steps is an interruption.
_SLURM_CHANGES = {
    "cred_expire=12": "cred_expire=120",
    "KillWait=5": "KillWait=30",
    f"GraceTime={GRACE}": "GraceTime=60",
    # Jobs here last minutes and not hours, so backfill looks and plans thirty times as finely as by default.
    "bf_interval=2": "bf_interval=1,bf_resolution=2",
}


class Outcome(NamedTuple):
    seconds: float | None  # From the submit to the result. None if there was no result.
    steps_done: int
    steps_repeated: int
    resubmissions: int
    stretches: list[tuple[float, float]]  # When it trained, in seconds after the submit.


class PeerLab(Lab):
    def _install(self):
        """Save the time of an install, since a peer does not use the package."""


def make_lab(workload, contender):
    kind = Lab if contender in OURS else PeerLab
    settings = f"PriorityType=priority/multifactor\nPriorityWeightAge=1000\n{workload.settings}"
    return kind(accounting=False, extra=settings, changes=_SLURM_CHANGES)


def run_trial(lab, workload, contender, minutes):
    alice = log_in(lab)
    alice.write(alice.home / ".config/computeai/config.toml")  # The tests' users have settings, and this one has none.
    alice.write("train.py", Path(__file__).with_name("train.py").read_bytes())
    script = ["train.py", str(alice.scratch), str(STEPS)]
    bob = log_in(lab, "bob")
    coming = list(workload.jobs)
    while coming and coming[0].arrives == 0:
        _submit_other(bob, coming.pop(0))
    began = time.time()
    CONTENDERS[contender](alice, workload.partition, script)
    result = alice.scratch / "result.pt"
    resubmissions = 0
    while not result.exists() and time.time() - began < 60 * minutes:
        if coming and began + coming[0].arrives < time.time() + _SECONDS_BETWEEN_LOOKS:
            time.sleep(max(0, began + coming[0].arrives - time.time()))
            _submit_other(bob, coming.pop(0))
            continue
        time.sleep(_SECONDS_BETWEEN_LOOKS)
        # A peer has a user who never sleeps, and submits it again as soon as it ends unfinished.
        if not alice.shell("squeue", "--me", "--noheader").stdout and not result.exists():
            if contender in OURS:
                break
            CONTENDERS[contender](alice, workload.partition, script)
            resubmissions += 1
    return _read_outcome(alice.scratch, began, resubmissions)


def _submit_other(user, job):
    resources = [f"--partition={job.partition}", f"--nodes={job.nodes}", "--gpus-per-node=4", f"--time={job.limit}"]
    user.shell("sbatch", *resources, "--output=/dev/null", f"--wrap=sleep {job.runs}")


def _read_outcome(folder, began, resubmissions):
    """Judge by the script's own log and its result, and by nothing that a contender says."""
    journal = folder / "steps.log"
    lines = [line.split() for line in journal.read_text().splitlines()] if journal.exists() else []
    steps = {int(step) for step, _ in lines}
    result = folder / "result.pt"
    is_finished = result.exists() and steps == set(range(STEPS))
    seconds = result.stat().st_mtime - began if is_finished else None
    stretches = _find_stretches([float(moment) - began for _, moment in lines])
    return Outcome(seconds, len(steps), len(lines) - len(steps), resubmissions, stretches)


def _find_stretches(moments):
    pauses = [(before, after) for before, after in pairwise(moments) if after - before > _PAUSE]
    starts = moments[:1] + [after for _, after in pauses]
    ends = [before for before, _ in pauses] + moments[-1:]
    return list(zip(starts, ends, strict=True))
