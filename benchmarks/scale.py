"""A long history, a long queue and many ranks, at the usual size and at ten times it. Needs root."""

import json
import os
import shutil
import statistics

from benchmarks.screens import Window
from benchmarks.speed import medians
from tests.cluster.fixtures import log_in
from tests.cluster.lab import Lab

COMMANDS = (["jobs"], ["status", "one"])


def beginner(lab, name="alice"):
    """With one job that has ended and one that waits, so that there is something to ask Slurm about."""
    user = log_in(lab, name)
    user.run("--wait", "--in-place", "--no-register", "train.py", "--epochs", 20, name="old")
    user.run("--sbatch=--hold", "train.py", name="one")
    user.workspace = user.folder("job", "old").parent.parent
    return user


def uncached(user, *words):
    return ["sh", "-c", f'rm -f {user.workspace}/cache/queue.json; exec computeai "$@"', "-", *words]


def first_paints(*users):
    times = [[] for _ in users]
    for _ in range(7):
        for user, taken in zip(users, times, strict=True):
            with Window(user, "computeai") as window:
                taken.append(window.seconds_until("STATE"))
    return list(map(statistics.median, times))


def compare(what, user, empty, *more):
    rounds = [
        [medians(one, 2, uncached(one, *words))[0] for words in COMMANDS for one in (user, empty)] for _ in range(5)
    ]
    times = [*map(statistics.median, zip(*rounds, strict=True)), *first_paints(user, empty)]
    cells = [f"{ours * 1000:.0f} ms: {ours / base:.2f}" for ours, base in zip(times[::2], times[1::2], strict=True)]
    others = [f"`{' '.join(words)}` {medians(user, 1, uncached(user, *words))[0]:.2f} s" for words in more]
    print(f"| {what} | {' | '.join(cells)} | {', '.join(others)} |", flush=True)


def history(lab, empty):
    user = beginner(lab)
    original = user.folder("job", "old")
    spec = (original / "spec.json").read_text()
    for first, count in ((0, 10_000), (10_000, 100_000)):
        for number in range(first, count):
            if number % 50_000 == 0:  # a file has at most 65,000 links
                source = shutil.copytree(original, user.home / f"original-{number}")
            job = original.with_name(f"20200101-000000-{number:07}")
            job.mkdir()
            for part in ("requests", "tasks"):
                shutil.copytree(
                    source / part, job / part, copy_function=os.link, ignore=shutil.ignore_patterns("output", "*.log")
                )
            (job / "spec.json").write_text(spec.replace('"name":"old"', f'"name":"old-{number}"'))
            (user.workspace / f"names/old-{number}").symlink_to(f"../jobs/{job.name}")
        user.own()
        compare(f"{count:,} ended jobs", user, empty, ["jobs", "--all"])


def queue(lab, empty):
    for count in (5000, 50_000):
        user = beginner(lab)
        user.run("--sbatch=--hold", "--sweep", f"seed=1..{count}", "train.py", name="sweep")
        compare(f"{count:,} waiting tasks", user, empty, ["status", "sweep"], ["status", "sweep", "--json"])
        user("cancel", "sweep")


def ranks(lab, empty):
    """The records of a real job, with one rank's files copied for the others."""
    for count in (100, 1000):
        user = beginner(lab)
        attempt = user.folder("job", "old") / "tasks/0/attempts/1"
        for path in list(attempt.glob("*-0.*")):
            for rank in range(1, count):
                shutil.copy(path, attempt / path.name.replace("-0.", f"-{rank}."))
        events = attempt / "events.jsonl"
        events.write_text(events.read_text().replace('"ranks":1', f'"ranks":{count}'))
        assert json.loads(user("status", "old", "--json").stdout)["attempts"][0]["ranks"] == count
        user.own()
        compare(
            f"{count:,} ranks' logs",
            user,
            empty,
            ["logs", "old", "--rank", str(count - 1)],
            ["why", "old"],
            ["metrics", "old"],
        )


if __name__ == "__main__":
    print("| With | `jobs` | `status` | First paint | Others |\n|---|---|---|---|---|")
    with Lab(accounting=False, extra="MaxJobCount=200000") as lab:
        empty = beginner(lab, "bob")
        ranks(lab, empty)
        queue(lab, empty)
        history(lab, empty)
