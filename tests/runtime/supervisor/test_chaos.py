"""200 seeded faults over eight training jobs, on a folder with NFS's caches. CHAOS_SEED picks another run."""

import os
import random
import re
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest

from tests.runtime.supervisor.test_bad_nodes import WITH_A_TIMEOUT
from tests.support import CHECKOUT, causes, until

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(5400)]
EPOCHS = 600
FAULTS = 25  # For each job.
# Each round has two jobs on nodes of their own: the partition, the number of nodes, and those that it may not use.
ROUNDS = [
    [("gpu", 2, "n4"), ("cancel", 1, "n[1-3]")],
    [("cancel", 2, "n4"), ("spot", 1, "n[1-3]")],
    [("spot", 2, "n4"), ("cancel-grace", 1, "n[1-3]")],
    [("gpu", 1, "n[3-4]"), ("cancel", 1, "n[1-2]")],
]
# This goes at the end of each epoch. As under NCCL, a rank gives up on a silent peer before Slurm does.
EACH_EPOCH = """
    if epoch == first_epoch:
        dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=15))
    orders = os.listdir(os.environ["ORDERS"])
    if f"ecc-{os.environ['SLURMD_NODENAME']}" in orders:
        raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
    if "hurry" not in orders:
        time.sleep(0.5)

if rank == 0:
    weights"""
# What each fault must be taken for.
CAUSES = {
    "preempt": "preempted",
    "slow_controller": "preempted",
    "requeue": "requeued",
    "tear": "requeued",
    "node_down": "node-failure",
    "silent_death": "node-failure",
    "bad_gpu": "bad-node",
    "bad_mount": "bad-node",
    "kill_rank": "crashed",
    "kill_launcher": "lost",
    "hang": "stalled",
    "cancel_and_resume": "cancelled",
}


class Victim:
    def __init__(self, user, name, seed, controller):
        self.user, self.lab, self.name = user, user.lab, name
        self.random = random.Random(f"{os.environ.get('CHAOS_SEED', 1)} {seed} {name}")
        self.controller = controller  # Whoever needs an answer from Slurm holds this lock.
        self.faults = []
        self.since_resume = Counter()
        self.orders = user.home / f"orders-{name}"
        user.write(self.orders / "none")

    def submit(self, partition, nodes, excluded):
        options = ["--partition", partition, f"--sbatch=--exclude={excluded}", "--nodes", nodes, "--gpus", 2]
        options += ["--retries", 99, "--stall-timeout", "60s", "--keep-last", 5, "--python", self.lab.python]
        options += ["--env", "OMP_NUM_THREADS=1", "--env", f"ORDERS={self.orders}"]
        self.user.run(*options, "ddp.py", "--epochs", EPOCHS, "--samples", 256, name=self.name)
        self.attempts = self.user.folder("job", self.name) / "tasks/0/attempts"

    def has_ended(self):
        return '"ended"' in (self.attempts / f"{len(self.faults)}/events.jsonl").read_text()

    def preempt(self):
        with self.controller:
            self.lab.preempt(self.node)

    def slow_controller(self):
        """It answers nothing from the preemption until the supervisor has recorded that."""
        with self.controller, self.lab.silent_after_preempting(self.nodes[0]):
            until(self.has_ended)

    def requeue(self):
        with self.controller:
            self.user.shell("scontrol", "requeue", self.slurm_id)

    def node_down(self):
        with self.controller:
            self.lab.fail_node(self.node)

    def silent_death(self):
        self.lab.cut_off(self.node)
        until(lambda: "State=DOWN" in self.lab.admin("scontrol", "show", "node", self.node, check=False), 300)
        self.lab.reboot(self.node)

    def bad_gpu(self):
        order = self.user.write(self.orders / f"ecc-{self.node}")
        until(self.has_ended)
        order.unlink()

    def bad_mount(self):
        self.lab.break_mount(self.nodes[0], self.random.choice(["EIO", "ESTALE"]), "/epoch_")
        until(self.has_ended)
        self.lab.mend_mount(self.nodes[0])

    def kill_rank(self):
        os.kill(self.lab.process(self.node, "ddp.py"), signal.SIGKILL)

    def kill_launcher(self):
        os.kill(self.lab.process(self.node, "start.py launch"), signal.SIGKILL)

    def hang(self):
        for node in self.nodes:
            self.lab.kill(self.lab.all_processes(node, "ddp.py"), signal.SIGSTOP)

    def cancel_and_resume(self):
        with self.controller:
            self.user("cancel", self.name)
            self.user("resume", self.name)
        self.since_resume.clear()

    def tear(self):
        with self.controller:
            self.user.shell("scontrol", "requeuehold", self.slurm_id)
            until(lambda: self.lab.job(self.slurm_id)["JobState"] != "COMPLETING")
            os.truncate([one for one in self.user.json("checkpoints", self.name) if one["intact"]][-1]["path"], 1000)
            self.user.shell("scontrol", "release", self.slurm_id)

    def choose(self):
        # A third bad node in a row would rightly end the job.
        allowed = [name for name in CAUSES if not name.startswith("bad") or self.since_resume[name] < 2]
        self.faults.append(self.random.choice(allowed))
        self.since_resume[self.faults[-1]] += 1
        return getattr(self, self.faults[-1])

    def suffer(self):
        try:
            return self.suffer_all()
        except BaseException:
            print(self.name, self.faults, self.user("why", self.name, status=None).stdout, self.lab.diagnostics())
            raise

    def suffer_all(self):
        for attempt in range(1, FAULTS + 1):
            log = self.attempts / f"{attempt}/rank-0.log"
            epochs = self.random.randint(3, 5)
            until(lambda: log.exists() and log.read_text().count("loss=") >= epochs, 400)  # noqa: B023
            with self.controller:
                running = self.user.status(self.name)["attempts"][-1]
            self.slurm_id = running["slurm_id"]
            self.nodes = self.lab.admin("scontrol", "show", "hostnames", running["nodes"]).split()
            self.node = self.nodes[self.random.randrange(2) % len(self.nodes)]
            self.choose()()
        until((self.attempts / f"{FAULTS + 1}/rank-0.log").exists, 400)
        return self.finish()

    def finish(self):
        self.user.write(self.orders / "hurry")
        last = self.attempts / f"{len(self.faults) + 1}/events.jsonl"
        until(lambda: last.exists() and '"ended"' in last.read_text(), 1200)
        with self.controller:
            return self.user.wait(self.name)

    def check(self, job, weights):
        taken_for = list(zip(self.faults, causes(job), strict=False))
        print(self.name, *(f"{fault}:{cause}" for fault, cause in taken_for))
        assert len(job["attempts"]) == FAULTS + 1 and job["warnings"] == []
        assert self.user.log(name=self.name).splitlines()[-1] == weights
        assert [(fault, cause) for fault, cause in taken_for if cause != CAUSES[fault]] == []
        for fault, (before, after) in zip(self.faults, pairwise(job["attempts"]), strict=True):
            assert before["started"] + before["seconds"] <= after["started"] + 0.1
            log = (self.attempts / f"{before['number']}/rank-0.log").read_text()
            last_printed = int(re.findall(r"epoch (\d+) loss", log)[-1])
            assert last_printed - after["resume_epoch"] <= 1 + (fault == "tear")
        printed = re.findall(r"epoch (\d+) loss", self.user.log(name=self.name))
        assert [row["epoch"] for row in self.user.json("metrics", self.name)] == sorted({*map(int, printed)})


@pytest.mark.parametrize("number", range(len(ROUNDS)))
def test_none_is_lost_or_doubled_and_the_weights_are_equal(own_cluster, number):
    changes = {"KillWait=5": "KillWait=10", "cred_expire=12": "cred_expire=20"}
    alice = own_cluster(accounting=False, nfs=True, extra="SlurmdTimeout=60", changes=changes)
    script = (CHECKOUT / "examples/ddp.py").read_text().replace("\nif rank == 0:\n    weights", EACH_EPOCH)
    alice.write("ddp.py", f"import datetime, time\n{script}")
    controller = threading.Lock()
    calm, *victims = (Victim(alice, name, number, controller) for name in ("calm", "a", "b"))
    calm.submit(*ROUNDS[number][0])
    calm.finish()
    weights = alice.log(name="calm").splitlines()[-1]
    assert weights.startswith("final weights")
    for victim, where in zip(victims, ROUNDS[number], strict=True):
        victim.submit(*where)
    with ThreadPoolExecutor() as pool:
        jobs = list(pool.map(Victim.suffer, victims))
    for victim, job in zip(victims, jobs, strict=True):
        victim.check(job, weights)
    until(lambda: alice.lab.admin("squeue", "-h", "--user=alice") == "")


def test_a_controller_that_is_silent_after_a_nodes_death_loses_no_job(own_cluster):
    alice = own_cluster(accounting=False, extra="SlurmdTimeout=60")
    lab = alice.lab
    alice.write("loop.py", WITH_A_TIMEOUT)
    alice.run("--nodes", 2, "--gpus", 2, "--python", lab.python, "loop.py")
    for rank in (0, 1):
        alice.until_logged("waiting", rank=rank)
    lab.cut_off("n2")
    lab.kill([lab.pid_of("slurmctld")], signal.SIGSTOP)
    try:
        until(lambda: lab.all_processes("n1", "scontrol requeue"), timeout=300)
    finally:
        lab.kill([lab.pid_of("slurmctld")], signal.SIGCONT)
    job = alice.json("wait", "job", "--timeout", "600s")
    assert (causes(job)[0], causes(job)[-1]) == ("node-failure", "completed")
    until(lambda: lab.admin("squeue", "-h", "--states=PENDING,RUNNING") == "")
    assert causes(alice.status()) == causes(job)
