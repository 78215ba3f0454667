"""A program keeps to the site's pace, and takes no old state for a current one."""

import pytest

from tests.support import until

WAIT_IN_THREADS = """
import computeai_hpc
from concurrent.futures import ThreadPoolExecutor

job = computeai_hpc.connect().run("train.py", name="job", sbatch="--hold")
assert job.state == "PENDING"
with ThreadPoolExecutor(3) as pool:
    waits = [pool.submit(job.wait, 2) for _ in range(3)]
    assert {job.state for _ in range(100)} == {"PENDING"}
print(*(type(wait.exception()).__name__ for wait in waits))
"""

WITHOUT_SLURM = """
import computeai_hpc

cluster = computeai_hpc.connect()
job = cluster.job("job")
for ask in (lambda: job.state, lambda: job.wait(0), lambda: cluster.query("select state from jobs")):
    try:
        print(ask())
    except computeai_hpc.UnreachableError:
        print("unreachable")
"""


def run_program(user, code):
    return user.shell(f"{user.lab.tool}/bin/python", "-c", code)


def test_waiting_asks_slurm_once_in_the_interval(alice):
    alice.write(alice.home / ".config/computeai/config.toml", "query_interval = 600")
    before = alice.lab.queries()
    assert run_program(alice, WAIT_IN_THREADS).stdout.split() == ["WaitTimeoutError"] * 3
    assert alice.lab.queries() - before <= 1


@pytest.mark.heavy
def test_while_the_controller_is_down(alice):
    alice.run("--sbatch=--hold", "train.py")
    alice.lab.stop_daemon("slurmctld")
    try:
        result = run_program(alice, WITHOUT_SLURM)
        assert result.stdout.split() == ["unreachable"] * 3 and "RuntimeWarning: Slurm cannot" in result.stderr
        assert alice("query", "select state from jobs", "--csv", status=3).stdout == "state\nPENDING\n"
    finally:
        alice.lab.start_controller()
    until(lambda: not alice.json("status", "job", status=None)["query_error"])
