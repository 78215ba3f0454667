"""`computeai tensorboard`, with the real TensorBoard."""

import http.client
import json
import re
import shutil
import signal
import subprocess
from contextlib import contextmanager
from urllib.parse import urlencode, urlsplit

import pytest

from computeai_hpc.client import Client
from computeai_hpc.client.tensorboard import following
from computeai_hpc.errors import InputError
from tests.support import until


@contextmanager
def tensorboard(user, *argv, **options):
    server = user.start("computeai", "tensorboard", *argv, **options)
    try:
        address = next(filter(None, (re.search(r"http://\S+", line) for line in server.stdout)), None)
        assert address, server.stderr.read()
        yield urlsplit(address[0]), server
    finally:
        server.send_signal(signal.SIGINT)
        _, errors = server.communicate(timeout=60)
    assert server.returncode == 0 and address[0].split("/")[3] not in errors and "Traceback" not in errors, errors


def ask(address, path, **headers):
    connection = http.client.HTTPConnection(address.hostname, address.port, timeout=60)
    connection.request("GET", path, headers=headers)
    response = connection.getresponse()
    answer = response.status, response.read()
    connection.close()
    return answer


def read_curve(address, run, tag):
    status, body = ask(address, f"{address.path}data/plugin/scalars/scalars?{urlencode({'run': run, 'tag': tag})}")
    return [(step, value) for _, step, value in json.loads(body)] if status == 200 else []


def test_one_curve_across_attempts_for_a_script_that_only_prints(user, tmp_path):
    user.write(
        "print.py",
        """
        import os, time
        is_first = os.environ["COMPUTEAI_ATTEMPT"] == "1"
        for step in range(0, 50, 10) if is_first else range(30, 70, 10):
            print(f"step {step} loss {1 if is_first else 2}.5", flush=True)
        while is_first:
            time.sleep(1)
        """,
    )
    user.run("print.py")
    user.until_logged("step 40")
    temporary = tmp_path / "tmp"
    temporary.mkdir()
    with tensorboard(user, "job", env={"TMPDIR": str(temporary)}) as (address, server):
        until(lambda: read_curve(address, "job", "loss") == [(step, 1.5) for step in range(0, 50, 10)])
        user("cancel", "job")
        user.wait(state="CANCELLED")
        user("resume", "job")
        joined = [(0, 1.5), (10, 1.5), (20, 1.5), (30, 2.5), (40, 2.5), (50, 2.5), (60, 2.5)]
        until(lambda: read_curve(address, "job", "loss") == joined)

        token = address.path
        for path in ("/", "/data/runs", f"{token[:-2]}/data/runs", f"/?{token}", f"/x/..{token}", "/%ff/"):
            assert ask(address, path) == (403, b"")
        for headers in ({"Host": "example.org"}, {"Origin": "http://example.org"}, {"Origin": "null"}):
            assert ask(address, f"{token}data/runs", **headers) == (403, b"")
        assert ask(address, f"{token}data/runs", Origin=f"http://{address.netloc}") == (200, b'["job"]')

        sockets = subprocess.check_output(["ss", "-Hltnp"], text=True).splitlines()
        assert [line.split()[3] for line in sockets if f"pid={server.pid}," in line] == [address.netloc]
        assert subprocess.run(["pgrep", "-P", str(server.pid)], capture_output=True).stdout == b""
        assert list(temporary.iterdir()) == []


def read_axes(user, lines, by=None, most_points=1000):
    user.write("lines.txt", "\n".join(lines) + "\n")
    user.run("--wait", "cat", "lines.txt")
    (run,) = Client(user.environ).results.series("job", by, None, most_points, {})
    return {name: (curve.axis, [point.place for point in curve.points]) for name, curve in run.curves.items()}


def test_steps_that_begin_anew_in_each_epoch_are_not_the_axis(user):
    lines = [f"epoch {epoch} step {step} loss 0.5" for epoch in (1, 2, 3) for step in (10, 20, 30)]
    assert read_axes(user, lines) == {"loss": ("epoch", [1, 2, 3])}


def test_a_long_curve_keeps_its_ends(user):
    lines = [f"step {step} loss 0.5" for step in range(101)]
    assert read_axes(user, lines, most_points=3) == {"loss": ("step", [0, 50, 100])}


def test_a_sweep_has_a_run_for_each_task_and_ended_tasks_are_read_once(user, monkeypatch):
    user.run("--wait", "--sweep", "lr=1,2", "train.py", name="lr")
    client = Client(user.environ)
    warnings = []
    monkeypatch.setattr(following, "_SHORTEST_PAUSE", 0)
    monkeypatch.setattr(following, "_PAUSE_PER_READING", 0)
    followed = following.FollowedJobs(client, ["lr", "lr/1"], None, None, warnings.append)
    runs = followed.read()
    assert {name: run.curves["loss"].points[0].value for name, run in runs.items()} == {"lr/0": 1, "lr/1": 2}
    assert runs["lr/1"].parameters == {"lr": "2"}
    assert followed.read()["lr/0"] is runs["lr/0"] and warnings == []

    monkeypatch.setattr(following, "MOST_RUNS", 1)
    with pytest.raises(InputError, match="these jobs have 2 tasks"):
        following.FollowedJobs(client, ["lr"], None, None, warnings.append)
    user("rm", "lr", "--yes")
    assert followed.read() == runs and "not up to date" in warnings[0]


@pytest.mark.heavy
def test_in_chromium(user):
    from playwright.sync_api import expect, sync_playwright

    chromium = shutil.which("chromium") or pytest.skip("needs chromium")
    user.run("--wait", "--sweep", "lr=1,2", "train.py", name="lr")
    answers = []
    with tensorboard(user, "lr") as (address, _), sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        page.on("response", lambda response: answers.append((response.url, response.status)))
        page.goto(address.geturl())
        expect(page.locator("scalar-card").first).to_contain_text("lr/1", timeout=120_000)
        with page.expect_response(re.compile("/data/runs"), timeout=90_000):
            pass  # Nobody asks the page to reload.
        page.goto(address.geturl() + "#hparams")
        expect(page.locator("tf-hparams-table-view").get_by_text("lr/1")).to_be_visible(timeout=120_000)
    assert [answer for answer in answers if answer[1] >= 400] == []
    assert all(url.startswith((address.geturl(), "blob:", "data:")) for url, _ in answers)
