import json
import re

import pytest

from tests.support import CHECKOUT, causes, until

MEET = """
import json, os, socket, time
e = os.environ
if e["COMPUTEAI_ROLE"] == "server":
    with socket.create_server(("", int(e["COMPUTEAI_PORT_rpc"]))) as server:
        while True:
            server.accept()[0].sendall(e["COMPUTEAI_ATTEMPT"].encode())
host, port = e["COMPUTEAI_HOSTS_server_rpc"].split(":")
while (link := socket.socket()).connect_ex((host, int(port))):
    time.sleep(0.1)
names = ("RANK", "LOCAL_RANK", "COMPUTEAI_ROLE_RANK", "CUDA_VISIBLE_DEVICES")
print(json.dumps([link.recv(9).decode(), *map(e.get, names)]))
time.sleep(600 * (e["COMPUTEAI_ATTEMPT"] == "1"))
"""
ROLES = """
end-after = "worker"
[[roles]]
name = "server"
mem = "200M"
ports = ["rpc"]
command = "meet.py"
[[roles]]
name = "worker"
ranks = 3
cpus = 2
gpus = 2
gpu-type = "v100"
command = "meet.py"
"""


@pytest.mark.parametrize("partition", ["gpu", "cancel"])
def test_a_heterogeneous_job_is_preempted_and_ends_with_its_workers(alice, lab, partition):
    alice.write("meet.py", MEET)
    assert alice.run("-p", partition, alice.write("job.toml", ROLES))["script"].count("#SBATCH hetjob") == 1
    for rank in (1, 2, 3):
        alice.until_logged('["1"', rank=rank)
    assert [role["states"] for role in alice.status()["roles"]] == [["running"], ["running"] * 3]
    assert len(alice.json("jobs")) == 1
    lab.preempt("n[3-4]")
    # On a cluster where nothing else happens, 22.05's backfill never looks at it again.
    until(lambda: len(alice.status()["attempts"]) > 1 or not lab.admin("sbatch", "-D/", "-o/dev/null", "--wrap=true"))
    job = alice.wait()
    assert causes(job) == ["preempted", "completed"] and "0-2 succeeded" in alice("status", "job").stdout
    seen = [json.loads(alice.log("--attempt", 2, "--role", "worker", "--rank", rank)) for rank in range(3)]
    assert [one[:4] for one in seen] == [["2", str(rank + 1), "0", str(rank)] for rank in range(3)]
    assert {one[4] for one in seen} == {"0,1", "2,3"}
    until(lambda: not lab.admin("squeue", "-h"))


def test_alike_roles_are_a_plain_job_and_a_failure_ends_all(alice, lab):
    text = '[[roles]]\nname = "a"\nshell = "sleep 600"\n[[roles]]\nname = "b"\nranks = 2\nshell = "[[ $RANK = 1 ]]"'
    assert "hetjob" not in alice.run(alice.write("job.toml", text))["script"]
    assert [role["states"][-1] for role in alice.wait(state="FAILED")["roles"]] == ["stopped", "failed"]
    alice.write("job.toml", ROLES.replace('command = "meet.py"', 'shell = "echo up; sleep 600"'))
    alice.run("job.toml", name="other")
    alice.until_logged("up", name="other")
    assert alice.json("cancel", "other")["state"] == "CANCELLED"
    until(lambda: not lab.admin("squeue", "-h"))


def test_what_the_cluster_cannot_hold_names_its_fields(alice):
    alice.write("meet.py")
    text = ROLES.replace("200M", "900G").replace("ranks = 3", "ranks = 5")
    said = alice("run", alice.write("job.toml", text), status=2).stderr
    assert "roles[0].mem: no node" in said and "roles[1].ranks: 5 must start together, and there is room for 4" in said


def test_real_openpai_files_plan_or_name_a_field(alice):
    """They are not part of this repository. Without them, one of our own stands in."""
    own = {"jobName": "a", "image": "b", "taskRoles": [{"name": "c", "memoryMB": 100, "command": "true"}]}
    texts = {path.name: path.read_bytes() for path in (CHECKOUT.parent / "shared/openpai").glob("v[12]-*")}
    for name, text in (texts | {"own.json": json.dumps(own)}).items():
        done = alice("run", "--dry-run", "--map-path", "hdfs://=/data", alice.write(name, text), status=None)
        if "500Task" in name:
            assert done.returncode == 2 and re.search(r"taskRoles\.taskrole\.instances: 500", done.stderr)
        else:
            assert done.returncode == 0 and "#SBATCH" in done.stdout, name + done.stderr


def test_a_failed_submission_of_an_openpai_job_is_tried_again(own_cluster):
    user = own_cluster(accounting=False, extra="MessageTimeout=2")
    user.write("job.toml", 'pai-variables = true\nretries = 9\n[[roles]]\nname = "a"\nshell = "echo $PAI_TASK_INDEX"')
    user.lab.stop_daemon("slurmctld")
    with user.start("computeai", "run", "--name", "job", "job.toml") as process:
        assert "trying again" in process.stderr.readline()
        user.lab.start_controller()
        assert process.wait() == 0
    assert len(user.wait()["slurm_ids"]) == 1 and user.log() == "0\n"
