"""When Slurm forgets, or does not answer, and when the client dies."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support import causes, until

FORGETFUL = "MinJobAge=2"
IMPATIENT = "MessageTimeout=2"


def forgotten(user):
    until(lambda: user.lab.admin("squeue", "-h", "--states=all") == "")


@pytest.mark.parametrize("accounting", ["up", "down", "absent"])
def test_jobs_that_are_gone_from_squeue(own_cluster, accounting):
    alice = own_cluster(accounting=accounting != "absent", extra=FORGETFUL)
    alice.run("train.py", name="good")
    alice.run("train.py", "--at", 0, "--do", "crash", name="bad")
    stopped = alice.run("train.py", "--at", 0, name="stopped")["slurm_ids"]
    unstarted = alice.run("--sbatch", "--hold", "train.py", name="unstarted")["slurm_ids"]
    until(lambda: any("waiting" in log.read_text() for log in alice.scratch.rglob("rank-0.log")))
    alice.shell("scancel", *stopped, *unstarted)
    forgotten(alice)
    if accounting == "down":
        alice.lab.stop_daemon("slurmdbd")
    expected = {"good": "COMPLETED", "bad": "FAILED", "stopped": "CANCELLED"}
    expected["unstarted"] = "CANCELLED" if accounting == "up" else "UNKNOWN"
    for name, state in expected.items():
        alice.wait(name, state)
    assert {job["name"]: job["state"] for job in alice.json("jobs")} == expected


def test_with_the_controller_down(own_cluster):
    alice = own_cluster(accounting=False, extra=IMPATIENT)
    alice.write("gate.sh", "echo waiting; until [ -e go ]; do sleep 0.1; done")
    for name in ("job", "doomed"):
        alice.run("gate.sh", name=name)
        alice.until_logged("waiting", name=name)
    work = alice.folder("work")
    alice.lab.stop_daemon("slurmctld")
    assert "cannot be reached" in alice("run", "--name", "new", "train.py", status=3).stderr
    listed = alice("jobs", status=3)
    assert "RUNNING" in listed.stdout and "new" not in listed.stdout and "query to Slurm failed" in listed.stderr
    assert "cancellation is recorded" in alice("cancel", "doomed", status=3).stderr
    (work / "go").touch()
    alice.wait()
    until(lambda: list(alice.folder("job", "doomed").glob("tasks/0/attempts/1/rank-0.exit.json")))
    alice.lab.start_controller()
    alice.run("train.py", name="new")
    alice.wait("new")


def test_when_sbatch_times_out_the_job_runs_once_at_most(own_cluster):
    alice = own_cluster(accounting=False, extra=IMPATIENT)
    alice("doctor", "--test")
    controller = alice.lab.pid_of("slurmctld")
    os.kill(controller, signal.SIGSTOP)
    assert "may yet appear" in alice("run", "--name", "job", "train.py", status=3).stderr
    os.kill(controller, signal.SIGCONT)
    # The request waited in the socket, so Slurm has it now.
    until(lambda: alice.lab.admin("squeue", "-h", "--states=all", "--name=job"))
    assert "in use" in alice("run", "--name", "job", "train.py", status=2).stderr
    job = alice.wait()
    assert len(job["slurm_ids"]) == len(job["attempts"]) == 1


@pytest.mark.parametrize("sbatch_survives", [True, False])
def test_a_client_killed_in_mid_submit(alice, lab, sbatch_survives):
    """The controller is paused so that the client can be caught while its sbatch waits."""
    alice("doctor", "--test")
    name = f"killed-{sbatch_survives}"
    paused = lab.pid_of("slurmctld" if sbatch_survives else "munged")
    os.kill(paused, signal.SIGSTOP)
    try:
        client = alice.start("computeai", "run", "--name", name, "train.py", stdout=subprocess.DEVNULL)
        children = ["pgrep", "--parent", str(client.pid), "--exact", "sbatch"]
        sbatch = int(until(lambda: subprocess.run(children, capture_output=True).stdout))
        lab.kill([client.pid] if sbatch_survives else [client.pid, sbatch])
        client.communicate()
    finally:
        os.kill(paused, signal.SIGCONT)
    until(lambda: not Path(f"/proc/{sbatch}/exe").exists())
    if not sbatch_survives:
        assert alice.wait(name, "FAILED")["cause"] == "not-submitted"
    alice("run", "--name", name, "train.py", status=2 if sbatch_survives else 0)
    assert len(alice.wait(name)["attempts"]) == len(alice.json("jobs")) == 1
    assert len(lab.admin("squeue", "-h", "--states=all", f"--name={name}").splitlines()) == 1


def test_many_commands_cost_one_query(alice, lab):
    alice.write(alice.home / ".config/computeai/config.toml")
    for name in "abc":
        alice.run("--sbatch", "--hold", "train.py", name=name)
    before = lab.queries()
    for command in ("jobs", "status a", "status b", "logs c", "jobs"):
        alice(*command.split())
    assert lab.queries() == before + 1


@pytest.mark.heavy
def test_a_controller_that_is_slow_at_a_preemption_loses_no_job(own_cluster):
    """The ranks get their SIGTERM while the supervisor can learn nothing from Slurm."""
    alice = own_cluster(accounting=False, extra=IMPATIENT)
    lab = alice.lab
    alice.run("train.py", "--at", 2)
    alice.until_logged("waiting")
    os.kill(lab.pid_of("slurmctld"), signal.SIGSTOP)
    lab.kill([lab.process("n1", "start.py launch")], signal.SIGTERM)
    events = next(alice.scratch.rglob("events.jsonl"))
    until(lambda: "stopping" in events.read_text())
    os.kill(lab.pid_of("slurmctld"), signal.SIGCONT)
    assert len(alice.wait()["attempts"]) == 2


def test_an_error_from_squeue_is_no_sign_that_a_job_has_ended(own_cluster):
    """When the user cannot be looked up, squeue says so, lists nothing, and exits with 0."""
    alice = own_cluster(accounting=False)
    alice.run("train.py", "--at", 0)
    alice.until_logged("waiting")
    work = alice.folder("work")
    script = """
        import os, sys
        from computeai_hpc.client import Client

        client = Client(dict(os.environ))
        print(client.jobs.status("job").state, flush=True)
        sys.stdin.readline()
        try:
            client.jobs.remove("job")
        except Exception as error:
            print(error)
        print(client.jobs.status("job").state)
        """
    alice.write("watch.py", script)
    watcher = alice.start(f"{alice.lab.tool}/bin/python", "watch.py")
    assert watcher.stdout.readline() == "RUNNING\n"
    passwd = alice.lab.root / "passwd"
    users = passwd.read_text()
    passwd.write_text("".join(line for line in users.splitlines(True) if not line.startswith("alice:")))
    (cache,) = alice.scratch.rglob("queue.json")
    cache.unlink()
    said = watcher.communicate("\n")[0]
    passwd.write_text(users)
    assert said.startswith("job is still RUNNING") and said.endswith("RUNNING\n")
    assert work.exists()


def test_a_retried_submit_really_submits_again(own_cluster):
    alice = own_cluster(accounting=False, extra=IMPATIENT)
    lab = alice.lab
    alice("doctor", "--test")
    lab.kill([lab.pid_of("slurmctld")], signal.SIGSTOP)
    submit = alice.start("computeai", "run", "--name=job", "--pai-variables", "--retries=5", "--wait", "echo", "ran")
    assert "trying again" in submit.stderr.readline()
    # The request that waits in its socket dies with it.
    lab.kill([lab.pid_of("slurmctld")])
    lab.start_controller()
    assert "COMPLETED" in submit.communicate()[0]
    assert alice.log() == "ran\n"


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_removing_a_completed_job_does_not_bar_those_after_it(alice, lab, is_cancelled):
    alice.run("sleep", "1", name="first")
    (slurm_id,) = alice.run("--after", "first", "--sbatch=--begin=now+1hour", "true")["slurm_ids"]
    alice.wait("first")
    if is_cancelled:
        alice("cancel", "job")
    alice("rm", "--yes", "first")
    if is_cancelled:
        alice("resume", "job", "--sbatch=--begin=now")
    else:
        lab.admin("scontrol", "update", f"JobId={slurm_id}", "StartTime=now")
    alice.wait()


@pytest.mark.parametrize("partition", ["cancel", "cancel-grace"])
def test_a_preempted_job_asks_for_its_requeue_before_anything_else(own_cluster, partition):
    """The controller is silent from the preemption until the supervisor is killed, or its query has failed."""
    alice = own_cluster(accounting=False)
    lab = alice.lab
    (slurm_id,) = alice.run("--partition", partition, "train.py", "--at", 2)["slurm_ids"]
    alice.until_logged("waiting")
    supervisor = lab.process("n1", "start.py supervise")
    events = next(alice.scratch.rglob("events.jsonl"))
    with lab.silent_after_preempting("n1"):
        if partition == "cancel":
            until(lambda: supervisor not in lab.processes("node1"))
        until(lambda: "stopping" in events.read_text())
    until(lambda: lab.job(slurm_id)["Restarts"] == "1")
    if partition == "cancel-grace":  # Slurm has missed the step's end, and takes a minute to start the job again.
        assert causes(alice.status()) == ["preempted"]
        return
    job = alice.wait()
    assert (causes(job), job["slurm_ids"]) == (["preempted", "completed"], [slurm_id])


@pytest.mark.heavy
@pytest.mark.timeout(1200)
def test_a_rate_limit_loses_no_task_of_a_preempted_sweep(own_cluster, monkeypatch):
    """Slurm's own limit and KillWait, on the first release here that has the limit."""
    monkeypatch.setenv("TEST_SLURM", "24.11")
    changes = {"KillWait=5": "KillWait=30", "cred_expire=12": "cred_expire=60"}
    alice = own_cluster(accounting=False, extra="SlurmctldParameters=rl_enable", changes=changes)
    alice.run("--partition", "cancel", "--array", "0-47", "train.py", "--at", 2)
    logs = alice.folder("job") / "tasks"
    until(lambda: sum("waiting" in log.read_text() for log in logs.glob("*/attempts/1/rank-0.log")) == 48, 300)
    alice.lab.preempt("n[1-4]")
    until(lambda: len(list(logs.glob("*/attempts/1/rank-0.exit.json"))) == 48)
    until(lambda: not alice.lab.admin("squeue", "-h", "--states=COMPLETING"))
    assert alice.lab.admin("squeue", "-h", "--states=PREEMPTED") == ""
    until(lambda: alice.lab.admin("squeue", "-h") == "", 600)
    assert "RPC rate limit exceeded" in (alice.lab.root / "log/slurmctld.log").read_text()
    assert [causes(task) for task in alice.wait()["tasks"]] == [["preempted", "completed"]] * 48
