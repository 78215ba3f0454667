"""What a job costs the cluster: requests by sdiag, and calls on the workspace's files by strace. Needs root."""

import re
import subprocess
import time
from collections import Counter
from contextlib import contextmanager

from tests.cluster.fixtures import log_in
from tests.cluster.lab import NODES, Lab
from tests.support import until

CALLS = "trace=%file,getdents64"  # those that reach a metadata server
SLEEPER = "echo waiting; [ $COMPUTEAI_ATTEMPT = 1 ] && sleep $0; true"
TASKS = 16


class Meter:
    def __init__(self, lab):
        self.lab, self.user, self.log = lab, log_in(lab), lab.root / "log/strace.log"
        self.user.write(self.user.home / ".config/computeai/config.toml")
        self.user.run("--wait", "true", name="first")  # which discovers the cluster, and copies the toolkit
        nodes = [f"--attach={lab.pid_of(f'slurmd-{node}')}" for node in NODES]
        self._strace = [
            "strace",
            "--follow-forks",
            "--quiet=all",
            "--decode-fds=path",
            "-e",
            CALLS,
            "-A",
            "-o",
            self.log,
        ]
        self.tracer = subprocess.Popen([*self._strace, *nodes])
        until(self.log.exists)

    def command(self, *words):
        user = self.user
        command = [*self._strace, *user.command("computeai", *words)]
        subprocess.run(command, env=user.environ, cwd=user.project, check=True, capture_output=True)

    def _counts(self):
        requests = re.search(r"^\s*alice\s.*?count:(\d+)", self.lab.admin("sdiag"), re.M)
        lines = self.log.read_text(errors="replace").splitlines()
        paths = (re.findall(r'"(/[^"]*)"|getdents64\(\d+<([^>]*)', line)[:1] for line in lines)
        ours = ["".join(found[0]) for found in paths if found and "/computeai/lab" in "".join(found[0])]
        toolkit = sum("/toolkits/" in path for path in ours)
        return Counter(requests=int(requests[1]), records=len(ours) - toolkit, toolkit=toolkit)

    @contextmanager
    def row(self, what, each=1):
        before = self._counts()
        yield
        after = self._counts()
        print(f"| {what} | {' | '.join(f'{(after[key] - before[key]) / each:.0f}' for key in before)} |", flush=True)

    def until_quiet(self):
        until(lambda: not self.lab.admin("squeue", "-h"), 300)

    def until_waiting(self, count):
        logs = self.user.scratch.glob
        until(lambda: sum(bool(log.stat().st_size) for log in logs("**/attempts/1/rank-0.log")) >= count, 300)


def main():
    print("| What | Controller requests | Calls on the workspace | Calls on the toolkit's copy |\n|---|---|---|---|")
    with Lab() as lab:
        meter = Meter(lab)
        with meter.row("A job of one rank, from submit to end"):
            meter.command("run", "true")
            meter.until_quiet()
        with meter.row("A job of 8 ranks on two nodes"):
            meter.command("run", "--nodes", 2, "--ntasks-per-node", 4, "true")
            meter.until_quiet()
        meter.command("run", "--name", "idle", "sh", "-c", SLEEPER, 999)
        meter.until_waiting(1)
        with meter.row("The first minute of a job that is only running"):
            time.sleep(60)
        time.sleep(180)
        with meter.row("Its fifth minute"):
            time.sleep(60)
        with meter.row("`jobs`, with four jobs and no cached answer"):
            meter.command("jobs")
        meter.user("cancel", "idle")
        meter.command("run", "--name", "sweep", "--array", f"1-{TASKS}", "--gpus", 1, "sh", "-c", SLEEPER, 999)
        meter.until_waiting(1 + TASKS)
        with meter.row(f"A sweep of {TASKS} tasks, preempted at once and run again: for each task", TASKS):
            lab.preempt("n[1-4]")
            meter.until_quiet()
        meter.user.wait("sweep")
        meter.tracer.terminate()


if __name__ == "__main__":
    main()
