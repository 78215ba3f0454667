"""Real Apptainer, and a real registry that wants a password."""

import base64
import gzip
import hashlib
import json
import re
import shutil
import subprocess
from pathlib import Path

import bcrypt
import pytest

from tests.guides import enter, lines, newest
from tests.models import WEIGHTS
from tests.serving.support import X, add_linear, serve
from tests.support import CHECKOUT, causes, until

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(600)]
REGISTRY, SECRET = "localhost:5000", "s3cret-word"
TOOLS = ("sh", "cat", "sleep", "tar", "ls", "id")
TRAIN = """
trap 'echo saving; sleep 1; echo x > $CHECKPOINT_DIR/epoch_1.txt; exit' TERM
echo "$(cat /version) $RANK/$WORLD_SIZE $WORD $1 $(cat $DATASET_DIR/pets/a.txt) from=$COMPUTEAI_RESUME_EPOCH"
test -e /usr/bin/python3 && exit 9
test $COMPUTEAI_ATTEMPT = 3 || while :; do sleep 0.2; done
"""


@pytest.fixture(scope="module")
def apptainer(shared_lab):
    micromamba, place = shutil.which("micromamba") or pytest.skip("needs micromamba"), shared_lab.root / "apptainer"
    subprocess.run([micromamba, "create", "-yq", "-c", "conda-forge", "--copy", "-p", place, "apptainer"], check=True)
    (shared_lab.root / "htpasswd").write_bytes(b"ann:" + bcrypt.hashpw(SECRET.encode(), bcrypt.gensalt(4)))
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=lab -addext subjectAltName=DNS:localhost"
    subprocess.run([*make.split(), "-keyout", "a.key", "-out", "a.pem"], cwd=place, check=True, capture_output=True)
    settings = {
        "version": 0.1,
        "storage": {"filesystem": {"rootdirectory": str(shared_lab.root / "registry")}},
        "http": {"addr": "127.0.0.1:5000", "tls": {"certificate": f"{place}/a.pem", "key": f"{place}/a.key"}},
        "log": {"level": "error", "accesslog": {"disabled": True}},
        "auth": {"htpasswd": {"realm": "lab", "path": str(shared_lab.root / "htpasswd")}},
    }
    (shared_lab.root / "registry.yml").write_text(json.dumps(settings))
    shared_lab.start_daemon("docker-registry", "serve", str(shared_lab.root / "registry.yml"))
    until(lambda: shared_lab.admin("curl", "-sk", f"https://{REGISTRY}/v2/", check=False))
    return place


@pytest.fixture
def ann(alice, apptainer):
    alice.environ["SSL_CERT_FILE"] = f"{apptainer}/a.pem"
    alice.environ["PATH"] += f":{apptainer}/bin"
    alice.write(
        "auth.json", json.dumps({"auths": {REGISTRY: {"auth": base64.b64encode(f"ann:{SECRET}".encode()).decode()}}})
    )
    return alice


def push(user, version):
    def send(method, url, data, kind="application/octet-stream"):
        words = ("-fsS", "-u", f"ann:{SECRET}", "-X", method, "-H", f"Content-Type: {kind}", "-w", "%header{location}")
        return user.shell("curl", *words, "--data-binary", f"@{user.write('../blob', data)}", url).stdout

    def blob(data, kind):
        digest, place = f"sha256:{hashlib.sha256(data).hexdigest()}", send("POST", f"{base}/blobs/uploads/", b"")
        send("PUT", f"{place}&digest={digest}", data)
        return {"mediaType": f"application/vnd.oci.image.{kind}", "digest": digest, "size": len(data)}

    base, root = f"https://{REGISTRY}/v2/tiny", user.home / f"root-{version}"
    user.write(root / "version", version)
    user.write(root / "bin/busybox", Path("/bin/busybox").read_bytes()).chmod(0o755)
    for tool in TOOLS:
        (root / "bin" / tool).symlink_to("busybox")
    layer = subprocess.check_output(["tar", "-cC", root, "bin", "version"])
    rootfs = {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]}
    config = {"architecture": "amd64", "os": "linux", "rootfs": rootfs, "config": {"Env": ["WORD=image", "RANK=7"]}}
    kind = "application/vnd.oci.image.manifest.v1+json"
    parts = {
        "config": blob(json.dumps(config).encode(), "config.v1+json"),
        "layers": [blob(gzip.compress(layer), "layer.v1.tar+gzip")],
    }
    send("PUT", f"{base}/manifests/latest", json.dumps({"schemaVersion": 2, "mediaType": kind, **parts}).encode(), kind)
    return root


def test_a_private_image_is_pinned_through_interruptions(ann, lab):
    push(ann, "one")
    ann.write("job.sh", TRAIN)
    ann("data", "add", "--link", ann.write("../pets/a.txt", "cat").parent)
    image = ("--image", f"{REGISTRY}/tiny")
    assert "--registry-auth" in ann("run", *image, "true", status=2).stderr and ann.json("jobs") == []
    options = ("--nodes", 2, "--env", "WORD=a $b", "--data", "pets", "--checkpoint-pattern", "epoch_{epoch}.txt")
    ann.run(*image, "--registry-auth", "auth.json", *options, "sh", "job.sh", "'$x'")
    ann.until_logged("one 1/2 a $b '$x' cat from=\n", rank=1), ann.until_logged("one 0/2")
    assert "in use by job" in ann("images", "rm", image[1], status=2).stderr
    push(ann, "two")
    ann("images", "pull", image[1], "--registry-auth", "auth.json")
    lab.preempt("n[1-4]")
    ann.until_logged("from=1", attempt=2)
    ann("requeue", "job")
    assert causes(ann.wait()) == ["preempted", "requeued", "completed"]
    assert ann.log("--attempt", 3).startswith("one 0/2") and "saving" in ann.log("--attempt", 1)
    assert ann("run", "-f", *image, "--link", "auth.json", "cat", "/version").stdout == "two"
    places = (
        path for folder in (ann.scratch, ann.home / ".local", ann.home / ".apptainer") for path in folder.rglob("*")
    )
    secrets = (SECRET.encode(), base64.b64encode(f"ann:{SECRET}".encode()))
    assert not [
        path
        for path in places
        if path.is_file() and not path.is_symlink() and any(s in path.read_bytes() for s in secrets)
    ]
    ann("images", "rm", image[1])
    assert ann.json("images") == []


def test_the_guide(ann):
    """The image has no Python, so its script is the shell's."""
    push(ann, "guide")
    ann.write("../.docker/config.json", (ann.project / "auth.json").read_text())
    ann.write("train.sh", "cat /version")
    _public, private = lines("containers")
    enter(ann, private.replace("registry.example.org/lab/net", f"{REGISTRY}/tiny").replace("train.py", "sh train.sh"))
    assert ann.log(name=ann.wait(newest(ann))["name"]) == "guide"


def test_a_folder_a_sif_and_our_own_sigterm(ann):
    root = push(ann, "own")
    ann.shell("apptainer", "build", "tiny.sif", root)
    assert ann("run", "-f", "--image", root, "cat", "/version").stdout == "own"
    ann.write("job.sh", "trap 'echo saving; exit' TERM; echo up; while :; do sleep 0.2; done")
    ann.run("--image", "tiny.sif", "--time", "20s", "--save-time", "10s", "sh", "-c", "sh job.sh; true")
    assert causes(ann.wait(state="FAILED")) == ["time-limit"] and ann.log().count("saving") == 1


def test_a_member_runs_a_projects_image(ann, bob, lab):
    folder = lab.root / "shared-images"
    subprocess.run(["install", "-d", "-m", "2770", "-g", "61100", folder / "vision"], check=True)
    for user in (ann, bob):
        user.configure(f'project_folder = "{folder}/{{project}}"')
    bob.environ["PATH"] = ann.environ["PATH"]
    ann.shell("apptainer", "build", "tiny.sif", push(ann, "shared"))
    ann.shell("sh", "-c", "umask 077; computeai images publish tiny.sif --project vision")
    assert bob("run", "-f", "--image", "project://vision/tiny", "cat", "/version").stdout == "shared"


def borrowing_image(user):
    """An image that has this machine's programs, once /usr is bound into it."""
    root = user.home / "image"
    root.mkdir()
    for name in ("bin", "lib", "lib64"):
        (root / name).symlink_to(f"usr/{name}")
    user.own()
    return root


@pytest.mark.parametrize(
    ("own", "expected"), [("export PYTHONPATH=/opt/own", r"/inject:/opt/own$"), ("", r"/inject:/opt/given:.*/code$")]
)
def test_the_probe_resumes_a_script_whether_or_not_the_image_sets_pythonpath(ann, lab, own, expected):
    root = ann.home / "built"
    ann.shell("apptainer", "build", "--sandbox", root, borrowing_image(ann))
    ann.write(root / ".singularity.d/env/90-environment.sh", own)
    ann.environ["APPTAINER_BIND"] = f"/usr,{lab.checkout}"
    source = (CHECKOUT / "examples/plain_torch.py").read_text()
    ann.write("plain.py", source + "import os; print(os.environ['PYTHONPATH'])")
    variables = ["--env", "OMP_NUM_THREADS=1", "--env", "PYTHONPATH=/opt/given"]
    ann.run("--image", root, "--python", lab.python, *variables, "--drill", "plain.py")
    job = ann.wait()
    assert job["drill"].startswith("passed"), ann.log()
    assert job["attempts"][1]["added"][0] == "--resume"
    assert re.search(expected, ann.log().rstrip())


def test_a_tool_in_an_image_fetches_its_tasks_on_the_login_node(ann, lab):
    root = borrowing_image(ann)
    tools = f"{lab.checkout}/.venv-tools"
    ann.environ |= {"APPTAINER_BIND": f"/usr,{lab.checkout}", "APPTAINERENV_PREPEND_PATH": f"{tools}/transformers/bin"}
    ann("models", "add", f"{tools}/smol")
    assert "no task brids" in ann("eval", "smol", "--tasks", "brids", "--image", root, status=2).stderr


def test_openpai_files_run(ann):
    push(ann, "pai")
    ann.write(
        "../hdfs/alice/code/work.sh",
        'echo "$PAI_CURRENT_TASK_ROLE_NAME $PAI_TASK_ROLE_ps_HOST_LIST $(cat $PAI_DATA_DIR/a)"'
        " > $PAI_OUTPUT_DIR/$PAI_TASK_INDEX",
    )
    ann.write("../hdfs/data/a", "rows")
    ann.write("../hdfs/auth", f"{REGISTRY}\nann\n{SECRET}\n")
    roles = [
        {"name": "ps", "taskNumber": 1, "cpuNumber": 1, "memoryMB": 200, "command": "sleep 600"},
        {
            "name": "worker",
            "taskNumber": 2,
            "cpuNumber": 2,
            "memoryMB": 500,
            "gpuNumber": 4,
            "command": "sh code/work.sh",
        },
    ]
    folders = {
        "dataDir": "hdfs://10.0.0.1:9000/data",
        "outputDir": "$PAI_DEFAULT_FS_URI/out",
        "codeDir": "$PAI_DEFAULT_FS_URI/$PAI_USERNAME/code",
    }
    job = {
        "jobName": "first",
        "image": f"{REGISTRY}/tiny",
        "authFile": "hdfs:///auth",
        "taskRoles": roles,
        "killAllOnCompletedTaskNumber": 2,
    }
    first, second, convert = lines("openpai")
    ann.write("job.json", json.dumps(job | folders))
    enter(ann, first.replace("/scratch/me", "~"))
    ann.wait("first")
    assert all(
        path.read_text().startswith("worker 10.214.0.") and "rows" in path.read_text()
        for path in (ann.home / "hdfs/out" / name for name in "01")
    )
    ann("images", "rm", f"{REGISTRY}/tiny")
    text = f"""
        protocolVersion: 2
        name: second
        secrets: {{password: {SECRET}, word: hidden}}
        prerequisites:
          - {{type: dockerimage, name: a, uri: "{REGISTRY}/tiny",
             auth: {{username: ann, password: <% $secrets.password %>}}}}
        taskRoles:
          main:
            dockerImage: a
            resourcePerInstance: {{cpu: 1, memoryMB: 200}}
            commands: [echo '<% $secrets.word %>' $(cat /version), 'false', echo never]
        """
    ann.write("job.yaml", text)
    enter(ann, second)
    ann.wait("second", "FAILED")
    assert ann.log(name="second") == "hidden pai\n"
    enter(ann, convert)
    assert (
        "[roles.main]" in (ann.project / "job.toml").read_text()
        or 'name = "main"' in (ann.project / "job.toml").read_text()
    )


def test_triton_in_an_image(ann, lab):
    """The image holds the wheel's server, and borrows this machine's libraries. It has no native backends."""
    triton, root = f"{lab.checkout}/.venv/triton", ann.home / "image"
    home = f"{triton}/lib/python3*/site-packages/pytriton/tritonserver"
    start = f"#!/bin/sh\nPATH={triton}/bin:$PATH exec {home}/bin/tritonserver"
    start += f' --backend-directory=$(echo {home})/backends "$@"'
    ann.write(root / "opt/tritonserver", start).chmod(0o755)
    for name in ("bin", "lib", "lib64"):
        (root / name).symlink_to(f"usr/{name}")
    # The worker's Python is not among these. SingularityCE has the same commands under another name.
    ann.configure(f'triton = "{root}"\ncontainer_mounts = ["/usr", "{triton}"]')
    ann.write("../bin/singularity", f'#!/bin/sh\nPATH={ann.environ["PATH"]} exec apptainer "$@"').chmod(0o755)
    ann.environ["PATH"] = f"{ann.environ['PATH'].rpartition(':')[0]}:{ann.home}/bin"
    ann.environ["APPTAINERENV_PREPEND_PATH"] = "/opt"
    add_linear(ann)
    assert serve(ann, "net", "--python", lab.python, "--max-request-size", "100M")["warnings"] == []
    assert "onnxruntime backend fails" in ann.log(name="vision")
    assert ann.json("predict", "vision", "-i", ann.write("x.json", str(X.tolist()))) == {"y": (X @ WEIGHTS).tolist()}
