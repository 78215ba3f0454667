"""A user at a shell, for tests of the command line."""

import json
import os
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from pathlib import Path

CHECKOUT = Path(__file__).parent.parent
SCRIPTS = CHECKOUT / "tests" / "scripts"


def until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while True:
        # A folder that is being searched may be renamed meanwhile.
        with suppress(FileNotFoundError):
            if result := condition():
                return result
        assert time.monotonic() < deadline, f"not true after {timeout} s: {condition}"
        time.sleep(0.1)


def all_bytes(folder):
    """Return the contents of all files under a folder, in which a running job may be replacing some."""
    contents = []
    for top, _, names in os.walk(folder):
        for path in filter(Path.is_file, (Path(top, name) for name in names)):
            with suppress(FileNotFoundError):
                contents.append(path.read_bytes())
    assert contents
    return b"".join(contents)


class User:
    """With a home, a scratch folder and a project. Without a lab, jobs run as local processes."""

    def __init__(self, root, lab=None, uid=None, host="login"):
        self.lab, self.uid, self.host = lab, uid, host
        self.home, self.scratch, self.project = root / "home", root / "scratch", root / "home" / "project"
        self.environ = {"HOME": str(self.home), "SCRATCH": str(self.scratch), "LANG": "C.UTF-8"}
        # An export takes seconds, so only the tests that need one ask for it.
        self.environ["COMPUTEAI_EXPORT_SECONDS"] = "0"
        if lab:
            self.environ |= lab.environ | {"PATH": f"/usr/bin:/bin:{lab.tool}/bin"}
        else:
            self.environ |= {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin", "COMPUTEAI_SITE": "local"}
        self.scratch.mkdir(parents=True)
        self.configure("")
        self.write("train.py", (SCRIPTS / "train.py").read_text())

    def own(self):
        if self.uid:
            subprocess.run(["chown", "-hR", f"{self.uid}:{self.uid}", self.home.parent], capture_output=True)

    def write(self, name, text=""):
        path = self.project / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).encode())
        self.own()
        return path

    def configure(self, text):
        self.write(self.home / ".config/computeai/config.toml", "query_interval = 1\n" + textwrap.dedent(text))

    def command(self, *argv):
        argv = [word if isinstance(word, bytes) else str(word) for word in argv]
        become = ["setpriv", f"--reuid={self.uid}", f"--regid={self.uid}", "--init-groups"]
        return self.lab.command(*become, *argv, host=self.host) if self.lab else argv

    def start(self, *argv, env=None, cwd=None, **options):
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        environ = self.environ | (env or {})
        return subprocess.Popen(
            self.command(*argv), env=environ, cwd=cwd or self.project, encoding="utf-8", **streams | options
        )

    def shell(self, *argv, status=0, typed="", **options):
        process = self.start(*argv, **options)
        result = subprocess.CompletedProcess(argv, None, *process.communicate(typed))
        result.returncode = process.returncode
        assert status is None or result.returncode == status, f"{argv}\n{result.stdout}\n{result.stderr}"
        return result

    def __call__(self, *argv, **options):
        result = self.shell("computeai", *argv, **options)
        assert "computeai_hpc/cli" not in result.stderr, result.stderr  # a traceback of ours
        return result

    def json(self, command, *argv, **options):
        is_first = command in ("run", "resume", "serve", "shell")  # where what follows may be a program's
        words = [command, "--json", *argv] if is_first else [command, *argv, "--json"]
        return json.loads(self(*words, **options).stdout)

    def peak_megabytes(self, *argv):
        script = "import resource as r, subprocess, sys; subprocess.check_call(sys.argv[1:]); print(r.getrusage(-1)[2])"
        return int(self.shell(sys.executable, "-c", script, "computeai", *argv).stdout.split()[-1]) // 1024

    def run(self, *argv, name="job", **options):
        return self.json("run", "--name", name, *argv, **options)

    def status(self, name="job"):
        return self.json("status", name)

    def wait(self, name="job", state="COMPLETED"):
        job = self.json("wait", name, "--timeout", "200s", status=None)
        assert job["state"] == state, self("why", name).stdout + self("logs", name).stdout
        return job

    def log(self, *argv, name="job"):
        return self("logs", name, *argv).stdout

    def folder(self, which, name="job"):
        return Path(self.status(name)["folders"][which])

    def until_logged(self, text, attempt=1, rank=0, name="job", timeout=120):
        log = self.folder("job", name) / f"tasks/{name.partition('/')[2] or 0}/attempts/{attempt}/rank-{rank}.log"
        until(lambda: log.exists() and text in log.read_text(errors="replace"), timeout)


def causes(job):
    return [attempt["cause"] for attempt in job["attempts"]]


def resumed_at(job):
    return [attempt["resume_epoch"] for attempt in job["attempts"]]
