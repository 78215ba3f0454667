"""Deployments where resources change, and where a site forbids things."""

import json
import shlex

from computeai_hpc.serving.gateway.http.listening import usual_port
from tests.serving.llm.conftest import serve_scripted
from tests.serving.llm.test_services import APP
from tests.serving.support import (
    TENSORS,
    X,
    add_linear,
    connected,
    new_key,
    printed_curl,
    serve,
    show,
    with_triton,
    without,
)
from tests.serving.test_on_cluster import caller
from tests.support import SCRIPTS, causes, until

# A job has room for one copy of it.
LARGE = """
import os
def load(path):
    try:
        os.mkdir("{folder}/" + os.environ["SLURM_JOB_ID"])
    except FileExistsError:
        raise RuntimeError("CUDA out of memory") from None
    return lambda x: {factor} * x[:, :3]
"""


def running(lab, field="%A"):
    return lab.admin("squeue", "-h", "-t", "RUNNING", "-o", field).split()


def test_resources_change_and_a_large_model_is_rolled_with_no_request_lost(alice, lab):
    def write_loader(factor):
        alice.write("net.py", LARGE.format(folder=alice.home, factor=factor))

    write_loader(1)
    alice.write("w.bin", "w")
    first = serve(with_triton(alice), "w.bin", *TENSORS, "--loader", "net:load", "--python", lab.python, "--qos=normal")
    update = ("deployments", "update", "vision", "--wait")
    key = new_key(alice)
    with connected(alice) as url, caller(alice, url, key) as calls:
        write_loader(2)
        now = alice.json(*update, "--loader", "net:load")
        until(lambda: running(lab) == now["slurm_ids"][1:])
        assert causes(alice.status("vision")) == ["handed-over", None] and now["job"] == first["job"]
        assert "has h100" in alice(*update, "--gpus", "h100:1", status=2).stderr
        now = alice.json(*update, "--cpus-per-task", 3, "--partition", "spot")
        until(lambda: running(lab) == now["slurm_ids"])
        job = lab.job(now["slurm_ids"][0])
        assert (job["NumCPUs"], job["Partition"], job["MinMemoryNode"]) == ("3", "spot", "4G")
        write_loader("missing")
        failed = alice.json(*update, "--loader", "net:load", "--mem", "8G", status=1)
        assert (failed["state"], failed["job"]) == ("READY", now["job"]) and "missing" in failed["problem"]
        until(lambda: running(lab) == now["slurm_ids"])
        answers = calls.communicate("")[0].splitlines()
    assert set(answers) == {str((factor * X[:, :3]).tolist()) for factor in (1, 2)}
    alice("deployments", "stop", "vision")
    until(lambda: not lab.admin("squeue", "-h"), timeout=30)


def test_an_engine_that_fills_its_gpus_is_never_loaded_beside_itself(alice, lab):
    script = alice.write("provider.py", (SCRIPTS / "provider.py").read_text())
    check = f"test ! -e {alice.home}/old-driver || ! echo the driver is too old"
    command = ["sh", "-c", f'mkdir {alice.home}/$SLURM_JOB_ID && exec "$@"', "sh", lab.python, str(script), "{port}"]
    alice.configure(
        f"[engines.scripted]\ncommand = {json.dumps(command)}\nformats = ['gguf']\n"
        f"fills_gpus = true\ngpu_check = {json.dumps(['sh', '-c', check])}"
    )
    serve_scripted(alice, "--gpus", 1)
    now = alice.json("deployments", "update", "own", "--price-in", 1, "--wait")
    assert len(now["slurm_ids"]) == 2 and printed_curl(alice, "own")["data"]
    now = alice.json("deployments", "update", "own", "--gpus", "v100:2", "--wait")
    until(lambda: running(lab) == now["slurm_ids"])
    assert "gres/gpu:v100=2" in lab.admin("scontrol", "show", "job", now["slurm_ids"][0])
    (alice.home / "old-driver").touch()
    failed = alice.json("deployments", "update", "own", "--gpus", 1, "--wait", status=1)
    assert failed["problem"] == "scripted cannot use the GPU that it was given: the driver is too old"


def test_a_service_takes_its_node_where_network_namespaces_are_off(alice, lab):
    alice.write("app.py", APP)
    words = ("computeai", "serve", "--name", "demo", "--health", "/echo", "--python", lab.python)
    assert "--exclusive" not in alice.shell(*words, "--dry-run", "--", "app.py").stdout
    for planned in ((*without("net"), *words), (*words, "--host-network")):
        told = alice.shell(*planned, "--dry-run", "--", "app.py")
        assert "#SBATCH --exclusive" in told.stdout and "takes a whole node" in told.stderr
    # Here only the compute nodes have them off.
    only_there = ("--setup", f'exec {shlex.join(without("net"))} "${{computeai_command[@]}}"')
    assert "no network namespace" in alice.shell(*words, *only_there, "--wait", "--", "app.py", status=1).stdout
    alice.wait("demo", "FAILED")
    now = alice.json("deployments", "start", "demo", "--wait")
    assert lab.job(now["slurm_ids"][0])["OverSubscribe"] == "NO" and printed_curl(alice, "demo")["port"]
    alice("deployments", "stop", "demo")
    alice.configure('[policy]\ndisabled = ["sbatch"]')
    assert "needs a node to itself" in alice.shell(*words, "--name", "other", "--", "app.py", status=2).stderr


def test_a_router_has_tls_on_the_network_and_stays_on_loopback_in_the_foreground(alice, bob, lab):
    assert alice.json("routes", "serve", "--wait")["url"].startswith("https://")
    assert printed_curl(alice, "router")["data"] == []
    for options, start in (((), "http://127.0.0.1:"), (("--all-interfaces",), "https://login:")):
        with alice.start("computeai", "routes", "serve", "--foreground", "--name", "here", *options) as process:
            url = next(line for line in process.stdout if "is ready at" in line).split()[-1]
            listening = lab.admin("ss", "-Hltn", f"sport = :{url.rpartition(':')[2]}").split()[3]
            assert url.startswith(start) and listening.startswith("0.0.0.0" if options else "127.0.0.1")
            assert printed_curl(alice, "here")["data"] == []
            told = alice("eval", "none", "--data", "none", "--judge", "here/model", status=2).stderr
            assert ("--all-interfaces" in told) != bool(options)
            process.terminate()
    port = usual_port(f"{alice.home} router")
    squat = f"import socket; held = socket.create_server(('127.0.0.1', {port})); print(flush=True); input()"
    with bob.start("python3", "-c", squat) as squatter:
        squatter.stdout.readline()
        with alice.start("computeai", "connect", "router") as process:
            assert f"another user, bob, holds its usual port {port}" in process.stderr.readline()
            process.terminate()
    alice("deployments", "stop", "router")
    assert alice.json("routes", "serve", "--no-tls", "--wait")["url"].startswith("http://")
    assert show(alice, "router")["keys"] == 1


def test_a_deployment_of_the_first_format_gets_tls_when_it_starts_again(alice):
    alice("routes", "serve", "--no-tls", "--mem", "3G")
    key = new_key(alice, name="router")
    alice("deployments", "stop", "router")
    for path in (*alice.home.rglob("deployments/2*/deployment.json"), *alice.home.rglob("2*/revisions/1.json")):
        stored = json.loads(path.read_text())
        alice.write(path, json.dumps({name: value for name, value in stored.items() if name not in ("no_tls", "job")}))
    now = alice.json("deployments", "start", "router", "--replicas", 2, "--wait")
    assert alice.status("router")["resources"]["memory_mb"] == 3072
    verified = ("--cacert", now["ca_certificate"], "-H", f"Authorization: Bearer {key}")
    assert now["url"].startswith("https://") and alice.shell("curl", "-sf", *verified, f"{now['url']}/v1/models").stdout


def test_a_job_that_waits_outlives_the_idle_one_and_is_no_version_to_go_back_to(alice, lab):
    add_linear(with_triton(alice))
    serve(alice, "net", "--idle-timeout", "20s")
    update = ("deployments", "update", "vision")
    alice(*update, "--max-batch-size", 4, "--sbatch=--begin=now+3600")
    (held,) = alice.json(*update, "--max-batch-size", 8, "--idle-timeout", "never")["slurm_ids"]
    alice.wait("serve-vision")
    lab.admin("scontrol", "update", f"JobId={held}", "StartTime=now")
    assert alice.json("deployments", "show", "vision", "--wait")["max_batch_size"] == 8
    assert alice.json("deployments", "rollback", "vision", "--wait")["max_batch_size"] == 32
