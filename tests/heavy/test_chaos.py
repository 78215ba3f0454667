"""Fifty seeded faults over three training jobs. CHAOS_SEED picks another run."""

import os
import random
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import pytest

from tests.cluster.test_torch import example
from tests.support import until

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(3000)]
EPOCHS = 250
JOBS = {"a": ("gpu", ["n1", "n2"], 17), "b": ("spot", ["n3"], 17), "c": ("cancel", ["n4"], 16)}


class Victim:
    def __init__(self, user, name):
        self.user, self.lab, self.name = user, user.lab, name
        self.nodes = JOBS[name][1]
        self.random = random.Random(f"{os.environ.get('CHAOS_SEED', 1)} {name}")
        self.torn = set()

    def process(self, words):
        return self.lab.process(self.random.choice(self.nodes), words)

    def preempt(self, job):
        self.lab.preempt(self.random.choice(self.nodes))

    def requeue(self, job):
        self.user.shell("scontrol", "requeue", job["slurm_ids"][-1])

    def node_down(self, job):
        node = self.random.choice(self.nodes)
        self.lab.fail_node(node)

    def kill_rank(self, job):
        os.kill(self.process("ddp.py"), signal.SIGKILL)

    def kill_launcher(self, job):
        os.kill(self.process("start.py launch"), signal.SIGKILL)

    def hang(self, job):
        os.kill(self.process("ddp.py"), signal.SIGSTOP)

    def cancel_and_resume(self, job):
        self.user("cancel", self.name)
        self.user("resume", self.name)

    def tear(self, job):
        self.requeue(job)
        until(
            lambda: (
                self.user.status(self.name)["attempts"][-1]["cause"]
                and self.lab.job(job["slurm_ids"][-1])["JobState"] == "PENDING"
            )
        )
        os.truncate([c for c in self.user.json("checkpoints", self.name) if c["intact"]][-1]["path"], 1000)
        self.torn.add(len(job["attempts"]))

    def suffer(self):
        faults = [self.preempt, self.requeue, self.node_down, self.kill_rank, self.kill_launcher, self.hang]
        faults += [self.preempt, self.cancel_and_resume, self.tear]
        for attempt in range(1, JOBS[self.name][2] + 1):
            log = self.user.folder("job", self.name) / f"tasks/0/attempts/{attempt}/rank-0.log"
            epochs = self.random.randint(2, 5)
            until(lambda: log.exists() and log.read_text().count("loss=") >= epochs, 300)  # noqa: B023
            self.random.choice(faults)(self.user.status(self.name))
        until(lambda: self.user.status(self.name)["state"] not in ("PENDING", "RUNNING"), 900)
        return self.user.wait(self.name)


def test_none_is_lost_or_doubled_and_the_weights_are_equal(alice, lab):
    def submit(name, partition, nodes):
        options = ["--partition", partition, "--sbatch", f"--nodelist={','.join(nodes)}", "--nodes", len(nodes)]
        options += ["--gpus", 2, "--retries", 99, "--stall-timeout", "45s", "--env", "OMP_NUM_THREADS=1"]
        alice.run(*options, "--python", lab.python, example(alice, "ddp.py"), "--epochs", EPOCHS, name=name)

    submit("calm", "gpu", ["n1", "n2"])
    until(lambda: alice.status("calm")["state"] == "COMPLETED", 900)
    weights = alice.log(name="calm").splitlines()[-1]
    assert weights.startswith("final weights")
    for name, (partition, nodes, _) in JOBS.items():
        submit(name, partition, nodes)
    victims = [Victim(alice, name) for name in JOBS]
    with ThreadPoolExecutor() as pool:
        jobs = list(pool.map(Victim.suffer, victims))

    assert sum(len(job["attempts"]) - 1 for job in jobs) == 50
    for victim, job in zip(victims, jobs, strict=True):
        print(job["name"], *(attempt["cause"] for attempt in job["attempts"]))
        assert alice.log(name=job["name"]).splitlines()[-1] == weights
        assert job["warnings"] == []
        for before, after in pairwise(job["attempts"]):
            assert before["started"] + before["seconds"] <= after["started"] + 0.1
            log = Path(job["folders"]["job"], f"tasks/0/attempts/{before['number']}/rank-0.log").read_text()
            last_printed = int(re.findall(r"epoch (\d+) loss", log)[-1])
            assert last_printed - after["resume_epoch"] <= 1 + (before["number"] in victim.torn)
        printed = re.findall(r"epoch (\d+) loss", alice.log(name=job["name"]))
        assert [row["epoch"] for row in alice.json("metrics", job["name"])] == sorted({*map(int, printed)})
    until(lambda: lab.admin("squeue", "-h", "--user=alice") == "")
