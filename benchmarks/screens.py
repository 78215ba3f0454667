"""The terminal UI on a real pseudo-terminal, with 10,000 jobs of history. Needs root."""

import fcntl
import os
import pty
import select
import shutil
import statistics
import struct
import sys
import tempfile
import termios
import time
from pathlib import Path

from tests.cluster.fixtures import log_in
from tests.cluster.lab import Lab
from tests.support import User

ALL_READ = "10,004 jobs, 1 running\x1b"  # with no ellipsis after it
EMPTY_APP = """
from textual.app import App
from textual.widgets import Static
class Empty(App):
    def compose(self): yield Static("nothing here")
Empty().run()
"""


class Window:
    def __init__(self, user, *argv):
        self._terminal, child = pty.openpty()
        fcntl.ioctl(child, termios.TIOCSWINSZ, struct.pack("HHHH", 40, 120, 0, 0))
        self.began = time.perf_counter()
        environ = {"TERM": "xterm-256color", "XDG_RUNTIME_DIR": str(user.scratch)}
        self.process = user.start(*argv, env=environ, stdin=child, stdout=child, stderr=child)
        os.close(child)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._terminal)

    def press(self, keys):
        os.write(self._terminal, keys.encode())

    def drain(self, seconds):
        deadline = time.perf_counter() + seconds
        while select.select([self._terminal], [], [], max(0, deadline - time.perf_counter()))[0]:
            os.read(self._terminal, 1 << 16)

    def seconds_until(self, text, keys=""):
        """From the keys, or with none from the start."""
        start, seen = time.perf_counter() if keys else self.began, b""
        self.press(keys)
        while text.encode() not in seen:
            assert time.perf_counter() - start < 90 and select.select([self._terminal], [], [], 30)[0], (text, seen)
            seen = seen[-200:] + os.read(self._terminal, 1 << 16)
        return time.perf_counter() - start

    def cpu_seconds(self):
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()
        return sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")

    def peak_megabytes(self):
        return int(Path(f"/proc/{self.process.pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def row(what, measured):
    print(f"| {what} | {measured} |", flush=True)


def with_history(root):
    """Copies of one real job."""
    user = User(root)
    user.run("--wait", "--in-place", "train.py", "--epochs", 20, name="old")
    user("jobs")
    original = user.folder("job", "old")
    for number in range(10_000):
        copy = shutil.copytree(original, original.with_name(f"20200101-000000-{number:07}"), copy_function=os.link)
        spec = (copy / "spec.json").read_text().replace('"name":"old"', f'"name":"old-{number}"')
        (copy / "spec.json").unlink()
        (copy / "spec.json").write_text(spec)
    for name, size in (("huge", 5 * 2**30), ("small", 0)):
        user.run("--wait", "true", name=name)
        with (user.folder("job", name) / "tasks/0/attempts/1/rank-0.log").open("wb") as log:
            log.seek(size)  # the start is a hole, and the end is ordinary lines
            log.write(
                b"epoch 1 step 20 loss=0.4100 lr=0.0003 tokens=123456\n" * (50_000 if size else 50) + b"last-line\n"
            )
    user.run("train.py", "--epochs", 9999, "--seconds", 2, name="live")
    return user


def speed(user):
    with Window(user, "computeai") as window:
        row(
            "Reading the history for the first time, in the background",
            f"{window.seconds_until(ALL_READ):.0f} s",
        )
    paints, lists, empties = [], [], []
    for _ in range(11):
        with Window(user, sys.executable, "-c", EMPTY_APP) as window:
            empties.append(window.seconds_until("nothing here"))
        with Window(user, "computeai") as window:
            paints.append(window.seconds_until("STATE"))
            lists.append(window.seconds_until("old-99"))
    empty = statistics.median(empties)
    for what, times in (("First paint", paints), ("The jobs listed", lists)):
        taken = statistics.median(times)
        row(
            f"{what}, beside an empty app's first paint",
            f"{taken * 1000:.0f} ms / {empty * 1000:.0f} ms: {taken / empty:.1f} times",
        )
    with Window(user, "computeai") as window:
        window.seconds_until(ALL_READ)
        presses = (
            ("down", "▌", "j" * 60),
            ("sort", "1 running", "s" * 20),
            ("filter", "match", "/o" + "ld-12\b\b\b\b\b" * 2),
        )
        for what, text, keys in presses:
            times = [window.drain(0.2) or window.seconds_until("Filter" if key == "/" else text, key) for key in keys]
            row(
                f"A key press: {what}",
                f"median {statistics.median(times) * 1000:.0f} ms, slowest {max(times) * 1000:.0f} ms",
            )
        window.seconds_until("▌", "\x1b")
        window.drain(12)
        before = window.cpu_seconds()
        window.drain(60)
        row("CPU while idle, with one job running", f"{(window.cpu_seconds() - before) / 60:.1%} of a core")
        window.seconds_until("live", "g")
        opened = {"small": [], "huge": []}
        for name in [*opened] * 7:
            window.press("g" + "j" * (1 + (name == "huge")))
            window.drain(0.5)
            opened[name].append(window.seconds_until("last-line", "\r"))
            window.drain(0.3)
            window.seconds_until("STATE", "\x1b")
        row("A key press: opening a job for the first time", f"{opened['small'][0] * 1000:.0f} ms")
        small, huge = map(statistics.median, opened.values())
        row(
            "Opening a 5 GB log, beside a small one",
            f"{huge * 1000:.0f} ms / {small * 1000:.0f} ms: {huge / small:.2f} times",
        )
        row("Peak memory", f"{window.peak_megabytes():.0f} MB")
    user("cancel", "live")


def queries():
    with Lab(accounting=False) as lab:
        user = log_in(lab)
        user.write(user.home / ".config/computeai/config.toml")
        user.run("--sbatch", "--hold", "train.py")
        windows = [Window(user, "computeai") for _ in range(3)]

        def asked():
            counts = lab.admin("sdiag").splitlines()
            kinds = ("REQUEST_JOB_USER_INFO ", "REQUEST_JOB_INFO ", "REQUEST_NODE_INFO ")  # squeue's two, and sinfo's
            return sum(int(line.split("count:")[1].split()[0]) for line in counts if line.strip().startswith(kinds))

        def over(seconds, keys):
            before, deadline = asked(), time.monotonic() + seconds
            while time.monotonic() < deadline:
                for window, key in zip(windows, keys, strict=True):
                    window.press(key)
                    window.drain(0.5)
            return asked() - before

        over(10, "144")
        row(
            "Slurm queries from three windows in use, two on the cluster screen",
            f"{over(240, '144')} in 4 minutes",
        )
        over(125, ("",) * 3)
        row("The same, untouched", f"{over(300, ('',) * 3)} in 5 minutes")
        for window in windows:
            window.__exit__()


if __name__ == "__main__":
    print("| What | Measured |\n|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        speed(with_history(Path(folder)))
    queries()
