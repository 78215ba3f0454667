"""Where the time goes between a fault and the next step of eight ranks on two nodes. Needs root.

Name some of the cases to run only those: python -m benchmarks.restart light torch
The phases come from the supervisor's own log, from the start times of processes, and from the script.
"""

import os
import re
import signal
import statistics
import sys
import time
from contextlib import contextmanager
from datetime import datetime
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from tests.cluster.fixtures import log_in
from tests.cluster.lab import Lab
from tests.support import until

RANKS = 8
SHAPE = ["--nodes=2", "--ntasks-per-node=4"]
TIMED_SRUN = 'echo "$EPOCHREALTIME"; srun --kill-on-bad-exit "$@" >&2; echo "$EPOCHREALTIME"'
# The heading, the kind of script, whether the job comes back in a new allocation, and the rounds.
CASES = {
    "light": ("Light script", "light", False, 9),
    "torch": ("PyTorch DDP", "torch", False, 5),
    "requeued": ("Light script, new allocation", "light", True, 3),
    "stubborn": ("Light script that ignores SIGTERM", "stubborn", False, 1),
}
NOTICE = "Noticing the fault"
STOP = "Stopping the other ranks"
SRUN_END = "The end of the launchers and of srun"
CLOSE = "Closing the attempt"
HOLD = "Waiting in Slurm's queue"
SUPERVISOR = "The supervisor's start"
CHOOSE = "Choosing and checking the checkpoint"
SRUN = "srun"
LAUNCHERS = "The launchers' start"
ORDER = "The order to launch"
SCRIPT = "The script's start and load, until its step"
QUERIES = "Of these phases, waiting for squeue and scontrol"
TOTAL = "From the fault to the next step, without the queue"
BARE_SRUN = "Bare srun"
BARE_SCRIPT = "The script alone"
OURS = "**Our own part**"
OURS_BEFORE = "Of that, before the script starts"
BARE_END = "Not subtracted: bare srun, from the same fault to its end"
PHASES = [NOTICE, STOP, SRUN_END, CLOSE, SUPERVISOR, CHOOSE, SRUN, LAUNCHERS, ORDER, SCRIPT]
ROWS = [*PHASES, QUERIES, TOTAL, BARE_SRUN, BARE_SCRIPT, OURS, OURS_BEFORE, BARE_END]


class Process(NamedTuple):
    pid: int
    parent: int
    born: float


def inspect(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    booted = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    # The kernel rounds the time down to a tick, so the middle of that tick is taken.
    return Process(pid, int(fields[1]), booted + (int(fields[19]) + 0.5) / os.sysconf("SC_CLK_TCK"))


class Ranks:
    """The ranks of restarted.py that work in one folder."""

    def __init__(self, user, kind, name):
        self.folder = user.scratch / name
        (self.folder / "checkpoints").mkdir(parents=True)
        for rank in range(RANKS):
            os.mkfifo(self.folder / f"gate-{rank}")
        script = user.write("restarted.py", Path(__file__).with_name("restarted.py").read_bytes())
        self.command = [user.lab.python, script, kind, self.folder]

    def _collect(self, name):
        paths = [self.folder / f"{name}-{rank}" for rank in range(RANKS)]
        until(lambda: all(path.read_text().endswith("\n") for path in paths))
        notes = [path.read_text().split() for path in paths]
        for path in paths:
            path.unlink()
        return notes

    def follow(self):
        """Wait for the ranks' step and their save. Return their processes, and the time of the last rank's step."""
        notes = self._collect("stepped")
        for rank in range(RANKS):
            (self.folder / f"gate-{rank}").write_text("")
        self._collect("saved")
        return [inspect(int(pid)) for pid, _ in notes], max(float(stepped) for _, stepped in notes)


class SupervisorLog:
    def __init__(self, job, attempt):
        text = (job / f"tasks/0/attempts/{attempt}/supervisor.log").read_text()
        lines = re.findall(r"^(\S+ \S+) DEBUG (.*)", text, re.M)
        self._lines = [(datetime.fromisoformat(stamp).timestamp(), message) for stamp, message in lines]

    def time_of(self, pattern):
        return next(at for at, message in self._lines if re.search(pattern, message))

    def list_queries(self):
        matches = [(at, re.match(r"(squeue|scontrol) .* after (\S+) s", message)) for at, message in self._lines]
        return [(at - float(match[2]), at) for at, match in matches if match]


@contextmanager
def paused(lab, pids):
    """Keep the job's processes from slowing down the baseline."""
    lab.kill(pids, signal.SIGSTOP)
    yield
    lab.kill(pids, signal.SIGCONT)
    time.sleep(0.3)  # Their timers have all run out.


def start_bare(user, ranks):
    """Time the script under bare srun, in an allocation on the other two nodes."""
    variables = {"MASTER_ADDR": "node3", "MASTER_PORT": "29500", "OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
    timed = ["bash", "-c", TIMED_SRUN, "bash", *ranks.command]
    salloc = user.start("salloc", *SHAPE, "--nodelist=n3,n4", *timed, env=variables)
    began = float(salloc.stdout.readline())
    processes, stepped = ranks.follow()
    fault = time.time()
    os.kill(processes[-1].pid, signal.SIGKILL)
    ended = float(salloc.communicate()[0])
    born = max(process.born for process in processes)
    return {BARE_SRUN: born - began, BARE_SCRIPT: stepped - born, BARE_END: ended - fault}


def requeue(lab, slurm_id, supervisor):
    """Requeue the job, and return when its supervisor was gone. Slurm's hold is then cut short, to save time."""
    lab.admin("scontrol", "requeue", slurm_id)
    while Path(f"/proc/{supervisor}").exists():
        time.sleep(0.005)
    left = time.time()
    until(lambda: lab.job(slurm_id)["JobState"] == "PENDING")
    # Slurm refuses to start a job again within the second in which it has ended it.
    lab.admin("scontrol", "update", f"JobId={slurm_id}", "StartTime=now+2")
    return left


def split_into_phases(marks, logs):
    """Take pairs of a phase and the time at which it has ended, of which the first pair is the fault."""
    times = dict.fromkeys(PHASES, 0.0)
    for (_, began), (phase, ended) in pairwise(marks):
        times[phase] = ended - began
    times.pop(HOLD, None)
    fault, launched = marks[0][1], dict(marks)[ORDER]
    queries = [(began, ended) for log in logs for began, ended in log.list_queries() if fault < ended < launched]
    return times | {TOTAL: sum(times.values()), QUERIES: sum(ended - began for began, ended in queries)}


def measure(lab, kind, is_requeued, rounds):
    """Yield the times of each round: a restart of the job, and then a start under bare srun."""
    user = log_in(lab)
    ours, bare = Ranks(user, kind, "ours"), Ranks(user, kind, "bare")
    options = [*SHAPE, "--sbatch=--nodelist=n1,n2", f"--retries={rounds}", f"--checkpoint-dir={ours.folder}"]
    (slurm_id,) = user.run(*options, *ours.command)["slurm_ids"]
    job = user.folder("job")
    processes, _ = ours.follow()
    (bare.folder / "checkpoints/epoch_0.pt").hardlink_to(ours.folder / "checkpoints/epoch_0.pt")
    for attempt in range(1, rounds + 1):
        supervisor = lab.process("n1", "start.py supervise")
        with paused(lab, [supervisor, *(pid for process in processes for pid in (process.pid, process.parent))]):
            # A virtual machine is slow to give out memory that was not in use just now, as that of a restart was.
            start_bare(user, bare)
            baseline = start_bare(user, bare)
        if is_requeued:
            marks = [("", time.time())]
            left = requeue(lab, slurm_id, supervisor)
        else:
            marks = [("", time.time())]
            os.kill(processes[-1].pid, signal.SIGKILL)
        processes, stepped = ours.follow()
        old, new = SupervisorLog(job, attempt), SupervisorLog(job, attempt + 1)
        marks.append((NOTICE, old.time_of("is being stopped")))
        if is_requeued:
            returned = inspect(lab.process("n1", "start.py supervise")).born
            marks += [(STOP, old.time_of("^srun ")), (CLOSE, left), (HOLD, returned)]
            marks.append((SUPERVISOR, new.time_of("has started on")))
        else:
            marks += [(STOP, old.time_of("All ranks have ended")), (SRUN_END, old.time_of("^srun "))]
            marks.append((CLOSE, new.time_of("has started on")))
        marks += [
            (CHOOSE, new.time_of(f"Checkpoint: .*epoch_{attempt - 1}.pt")),
            (SRUN, max(inspect(process.parent).born for process in processes)),
            (LAUNCHERS, new.time_of("All launchers have started")),
            (ORDER, max(process.born for process in processes)),
            (SCRIPT, stepped),
        ]
        times = split_into_phases(marks, [old, new]) | baseline
        before_script = times[TOTAL] - times[SCRIPT] - times[BARE_SRUN]
        yield times | {OURS_BEFORE: before_script, OURS: before_script + times[SCRIPT] - times[BARE_SCRIPT]}
    lab.reset()


def print_table(columns):
    print(f"| Milliseconds | {' | '.join(columns)} |\n|---{'|---' * len(columns)}|")
    for row in ROWS:
        cells = []
        for rounds in columns.values():
            taken = [times[row] * 1000 for times in rounds]
            has_spread = row in (OURS, OURS_BEFORE) and len(taken) > 1
            spread = f" ({min(taken):.0f} to {max(taken):.0f})" if has_spread else ""
            cells.append(f"{statistics.median(taken):.0f}{spread}" if any(taken) else "")
        print(f"| {row} | {' | '.join(cells)} |")


if __name__ == "__main__":
    cases = [CASES[name] for name in sys.argv[1:] or CASES]
    with Lab(accounting=False) as lab:
        print_table({heading: list(measure(lab, *case)) for heading, *case in cases})
