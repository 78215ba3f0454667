"""The declarations of the client's methods, and calls to the real agent through a pipe. These need no SSH."""

import inspect
import os
import subprocess
import sys
from pathlib import Path
from typing import TYPE_CHECKING, get_args

import msgspec
import pytest

from computeai_hpc.client import Client
from computeai_hpc.client.remote import install
from computeai_hpc.client.remote.clusters import KnownCluster, RemotePython
from computeai_hpc.client.remote.rpc import methods, values
from computeai_hpc.client.remote.rpc.link import Link
from computeai_hpc.client.remote.rpc.messages import CallRequest
from computeai_hpc.client.remote.rpc.proxy import RemoteClient
from computeai_hpc.client.remote.ssh.transports import Pipe
from computeai_hpc.client.remote.sync import parameters
from computeai_hpc.common import log
from computeai_hpc.common.rpc import UploadKind, find_declaration
from computeai_hpc.errors import InputError, UnreachableError
from computeai_hpc.spec.job import JobSpec

if TYPE_CHECKING:
    from computeai_hpc.common.progress import Progress

PYTHON = RemotePython(path=sys.executable, version="3.11", machine="x86_64", glibc="2.28")


@pytest.fixture
def public_methods(user):
    client = Client(user.environ)
    return {
        f"{topic}.{name}": method
        for topic in methods.TOPICS
        for name, method in methods.list_public_methods(type(getattr(client, topic))).items()
    }


@pytest.fixture
def remote_methods(public_methods):
    return {name: method for name, method in public_methods.items() if find_declaration(method)}


def test_every_public_method_is_declared(public_methods):
    assert "jobs.submit" in public_methods
    assert [name for name, method in public_methods.items() if not hasattr(method, "declaration")] == []


def test_declarations_name_real_parameters(remote_methods):
    assert set(parameters.UPLOADERS) == set(get_args(UploadKind))
    for name, method in remote_methods.items():
        declaration = find_declaration(method)
        named = set(declaration.uploads)
        for kind in declaration.uploads.values():
            named.update(parameters.UPLOADERS[kind].reads)
        if declaration.downloads:
            named.update(parameters.DOWNLOADERS[declaration.downloads].reads)
        assert named <= inspect.signature(method).parameters.keys(), name
        if declaration.returns_folder:
            assert declaration.returns_folder in methods.read_types(method)["return"]._fields, name
        assert not (declaration.once and declaration.returns_secret), name


def find_custom_types(described, seen):
    """Yield the classes within a type that msgspec cannot decode."""
    if id(described) in seen:
        return
    seen.add(id(described))
    if isinstance(described, msgspec.inspect.CustomType) and described.cls is not object:
        yield described.cls
    elif isinstance(described, msgspec.Struct):
        for name in described.__struct_fields__:
            yield from find_custom_types(getattr(described, name), seen)
    elif isinstance(described, tuple):
        for part in described:
            yield from find_custom_types(part, seen)


def test_every_argument_and_result_is_plain_data(remote_methods):
    for name, method in remote_methods.items():
        for parameter, kind in methods.read_types(method).items():
            if parameter != methods.WATCHER:
                assert list(find_custom_types(msgspec.inspect.type_info(kind), set())) == [], (name, parameter)


class RecordWithDeferredType(msgspec.Struct):
    steps: "list[Progress]"


def test_a_type_that_is_imported_only_for_checking_is_decoded():
    def method() -> RecordWithDeferredType | None: ...

    decoded = values.convert(
        {"steps": [{"doing": "a", "done": 1, "total": None}]}, methods.read_types(method)["return"]
    )
    assert decoded.steps[0].done == 1


class AgentProcess:
    """A Transport that starts the agent as a child of the test."""

    def __init__(self, user):
        start = "from computeai_hpc.client.remote.rpc.agent import main; main()"
        self.process = subprocess.Popen(
            [sys.executable, "-c", start], env=user.environ, cwd=user.home, stdin=-1, stdout=-1, bufsize=0
        )

    def start(self, command):
        return Pipe(self.process.stdout.read, self.process.stdin.write, self.close, lambda: UnreachableError("ended"))

    def close(self):
        self.process.stdin.close()


@pytest.fixture
def remote(user, tmp_path):
    agent = AgentProcess(user)
    (tmp_path / "laptop/.config/computeai").mkdir(parents=True)
    cluster = KnownCluster(name="lab", host="unused", python=PYTHON, variables={"PATH": user.environ["PATH"]})
    yield RemoteClient(Link(cluster, {"HOME": str(tmp_path / "laptop")}, agent))
    agent.close()
    assert agent.process.wait(30) == 0


def make_request(topic, method, token=None, **arguments):
    return CallRequest(
        client_id="a",
        pace="command",
        topic=topic,
        method=method,
        arguments=arguments,
        token=token,
        wants_progress=False,
    )


def test_each_topic_is_forwarded_under_its_own_name(remote, monkeypatch):
    monkeypatch.setattr(remote, "_open_topic", lambda name, topic: name)
    assert [getattr(remote, topic) for topic in methods.TOPICS] == methods.TOPICS


def test_files_go_there_and_back_and_results_keep_their_types(remote, user):
    user.write("pets/a.txt", "a")
    Path(os.fsdecode(bytes(user.project) + b"/pets/caf\xe9")).write_text("b")
    added = remote.datasets.add(str(user.project / "pets"))
    assert (added.reference, added.source) == ("pets@1", str(user.project / "pets"))
    assert remote.for_screen().datasets.all() == Client(user.environ).datasets.all()
    assert remote.datasets.get("pets", str(user.project / "back")) == ["a.txt", "caf\udce9"]
    assert (user.project / "back/a.txt").read_text() == "a"
    submitted = remote.jobs.submit(JobSpec(command=["true"]), str(user.project), "1" * 20, dry_run=True)
    assert "/uploads/" in submitted.plan.code.project


def test_the_agent_serves_only_declared_methods(remote):
    for topic, method in (("jobs", "_find"), ("_site", "on"), ("scripts", "conclude"), ("jobs", "__init__")):
        with pytest.raises(InputError, match="cannot be called over SSH"):
            remote.link.ask(make_request(topic, method), object)
    with pytest.raises(InputError, match="cannot be called over SSH"):
        remote.scripts.step_environment(None)
    with pytest.raises(InputError, match="cannot take this job"):
        remote.jobs.status(3)


def test_a_repeated_call_gets_the_first_answer(remote, user):
    Client(user.environ).datasets.add(str(user.write("a.txt", "a")))
    request = make_request("datasets", "remove", token="t", reference="a")
    assert remote.link.ask(request, object) == remote.link.ask(request, object)
    with pytest.raises(InputError):
        remote.datasets.remove("a")


def test_the_debug_log_has_the_agents_lines_and_each_call_but_no_arguments(remote, user, tmp_path, monkeypatch):
    user.write(user.home / ".bash_profile", "exit 1")  # The agent logs this fault.
    monkeypatch.setattr(log, "_settings", None)
    log.start(tmp_path / "debug.log")
    remote.jobs.free_name("hunter2")
    text = (tmp_path / "debug.log").read_text()
    assert "WARNING the login shell's variables cannot be read" in text
    assert "lab: jobs.free_name returned after" in text and "hunter2" not in text


def test_a_cluster_gets_the_extras_that_the_laptop_has():
    declared = [
        "numpy>=1",
        "textual>=8",
        "h5py>=3; extra == 'hdf5'",
        "pyarrow>=16; extra == 'parquet'",
        "uvloop>=0.19; (sys_platform != 'win32') and extra == 'serve'",
        "tritonclient[grpc]>=2; extra == 'triton'",
    ]
    assert install.select_requirements(declared, lambda name: name != "pyarrow") == [
        "numpy>=1",
        "h5py>=3",
        "uvloop>=0.19",
    ]


def test_a_new_extra_makes_a_new_installation(monkeypatch):
    before = install.folder_for(PYTHON)
    monkeypatch.setattr(install, "requirements", lambda: ["another"])
    assert install.folder_for(PYTHON) != before


def test_a_missing_extra_is_to_be_installed_on_the_laptop():
    error = InputError("a preview needs the 'hdf5' extra", "It is not installed.", "pip install 'computeai-hpc[hdf5]'")
    install.explain_missing_extra(error, "lab")
    assert "on this machine" in str(error) and "computeai-hpc[hdf5]" in str(error)
