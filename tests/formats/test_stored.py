"""What a release has stored opens in every later one, and survives damage."""

import json
import os
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from computeai_hpc.client import Client
from computeai_hpc.errors import ComputeAIError
from tests.support import causes, resumed_at

STATES = {"preempted": "COMPLETED", "crashed": "FAILED", "sweep": "COMPLETED", "cancelled": "CANCELLED"}


@pytest.fixture
def workspace(user):
    (folder := user.scratch / "workspace").mkdir()
    subprocess.run(
        ["tar", "xf", Path(__file__).with_name("format-1.tar.xz"), "--no-same-owner"], cwd=folder, check=True
    )
    user.environ |= {"COMPUTEAI_WORKSPACE": str(folder), "XDG_RUNTIME_DIR": str(user.scratch)}
    return folder


def questions(client):
    jobs = client.jobs
    return {
        "jobs": lambda: {job.name: job.state for job in jobs.all()},
        "why": lambda: [jobs.why(name).summary for name in STATES],
        "metrics": lambda: [jobs.metrics(name) for name in ("preempted", "sweep/1")],
        "use": lambda: len(jobs.usage("preempted")),
        "data": lambda: [client.datasets.contents(name).first_files for name in client.datasets.names()],
        "code": lambda: [item.reference for item in client.code.all()],
        "models": lambda: [item.reference for item in client.models.all()],
        "deployments": lambda: [one.name for one in client.deployments.all()],
        "keys": lambda: client.keys.all("router"),
        "routes": lambda: (client.routes.all(), client.providers.all()),
        "tokens": lambda: client.cluster.tokens(since="2020-01").lines,
        "clean": lambda: bool(client.cluster.clean(dry_run=True)),
    }


def test_format_1_opens_whole(user, workspace):
    assert {job["name"]: job["state"] for job in user.json("jobs")} == STATES
    job = user.status("preempted")
    assert (causes(job), resumed_at(job), job["datasets"]) == (["preempted", "completed"], [None, 1], ["birds@1"])
    assert [row["loss"] for row in user.json("metrics", "preempted")] == [1, 0.5, 0.3333, 0.25]
    assert "starting at 2" in user.log(name="preempted")
    assert "the loss is not a number" in user("why", "crashed").stdout
    assert [task["parameters"] for task in user.status("sweep")["tasks"]] == [{"lr": "1"}, {"lr": "2"}]
    assert user.json("models", "show", "preempted")["lineage"]["epoch"] == 3
    assert user.json("models", "show", "net")["ready"]
    user("data", "get", "birds", "copy")
    assert (user.project / "copy/a.csv").read_text() == "name,size\nwren,10\n"
    assert [item["name"] for item in user.json("code", "list")] == ["helpers"]
    assert [key["name"] for key in user.json("keys", "list", "router")] == ["app"]
    assert [(one["name"], one["has_secret"]) for one in user.json("providers")] == [("near", True)]
    assert [route["model"] for route in user.json("routes")] == ["talk"]
    assert [(line["tokens_out"], line["owed"]) for line in user.json("usage", "--tokens", "--since", "2020-01")] == [
        (3, 0.003)
    ]


def test_a_torn_last_line_changes_nothing(user, workspace):
    before = {name: ask() for name, ask in questions(Client(user.environ)).items()}
    for path in workspace.rglob("*.jsonl"):
        whole = path.read_bytes().rstrip(b"\n")
        path.write_bytes(whole + b"\n" + whole.rpartition(b"\n")[2][:-3])
    assert {name: ask() for name, ask in questions(Client(user.environ)).items()} == before


def test_any_one_file_cut_short_gives_no_traceback_and_hides_no_job(user, workspace):
    paths = [path for path in workspace.rglob("*.json*") if path.is_file()]
    assert len(paths) > 50
    for path in paths:
        whole = path.read_bytes()
        path.write_bytes(whole[:-5])
        asked = questions(Client(user.environ))
        assert asked["jobs"]().keys() == STATES.keys(), path
        for ask in asked.values():
            with suppress(ComputeAIError):
                ask()
        path.write_bytes(whole)


@pytest.mark.parametrize("damage", ["deleted", "header", "page", "rows"])
def test_the_index_can_be_lost(user, workspace, damage):
    before = Client(user.environ).board.past(check=True)
    assert {line.name: line.state for line in before.lines} == STATES
    (index,) = user.scratch.glob("computeai-*/*.db")
    data = index.read_bytes()
    damaged = {
        "header": b"x" * len(data),
        "page": data[:4096].ljust(len(data), b"x"),
        "rows": data.replace(b"\xa5state", b"\xc1" * 6),
    }
    index.unlink() if damage == "deleted" else index.write_bytes(damaged[damage])
    assert Client(user.environ).board.past(check=True) == before


@pytest.mark.parametrize("line", ["jobs", "run true", "data list", "clean", "rm crashed --yes"])
def test_a_newer_workspace_is_refused_and_left_alone(user, workspace, line):
    (workspace / "format.json").write_text(json.dumps({"format": 2, "more": []}))
    before = list(os.walk(workspace))
    assert "written by a newer computeai" in user(*line.split(), status=1).stderr
    assert list(os.walk(workspace)) == before
    (workspace / "format.json").unlink()
