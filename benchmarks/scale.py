"""A long history, a long queue and many ranks, at the usual size and at ten times it. Needs root.

Name cases to run only those: python -m benchmarks.scale history
"""

import json
import os
import shutil
import statistics
import sys

from benchmarks.screens import Window
from benchmarks.speed import medians
from tests.cluster.fixtures import log_in
from tests.cluster.lab import Lab

COMMANDS = (["jobs"], ["status", "one"])
STATEMENTS = ("select state, count(*) from jobs group by state", "select name, lr, loss from results order by loss")
LINKS_PER_FILE = 50_000  # A file system may allow only 65,000.

# This runs as the user on the login host, and prints a command's wall time and CPU time.
STOPWATCH = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.perf_counter() - start, usage.ru_utime + usage.ru_stime)
"""


def make_user(lab, name="alice"):
    """Return a user with one job that has ended, and one that waits, so that there is something to ask Slurm about."""
    user = log_in(lab, name)
    user.environ["XDG_RUNTIME_DIR"] = str(user.scratch)  # The index goes here, and is deleted with the cluster.
    user.run("--wait", "--in-place", "--no-register", "train.py", "--epochs", 20, name="old")
    user.run("--sbatch=--hold", "train.py", name="one")
    user.workspace = user.folder("job", "old").parent.parent
    return user


def make_uncached_command(user, words):
    """Return a command line that runs computeai with no cached answer from Slurm."""
    return ["sh", "-c", f'rm -f {user.workspace}/cache/queue.json; exec computeai "$@"', "-", *words]


def time_command(user, words, rounds=2):
    return medians(user, rounds, make_uncached_command(user, words))[0]


def time_first_paint(user):
    with Window(user, "computeai") as window:
        return window.seconds_until("STATE")


def compare(user, baseline_user, rounds, measure, *arguments):
    """Measure both users in turn, and return a cell with the first user's median and its ratio to the other's."""
    times = []
    baseline_times = []
    for _ in range(rounds):
        times.append(measure(user, *arguments))
        baseline_times.append(measure(baseline_user, *arguments))
    median = statistics.median(times)
    return f"{median * 1000:.0f} ms: {median / statistics.median(baseline_times):.2f}"


def print_row(what, user, baseline_user, others):
    cells = [compare(user, baseline_user, 5, time_command, words) for words in COMMANDS]
    cells.append(compare(user, baseline_user, 7, time_first_paint))
    print(f"| {what} | {' | '.join(cells)} | {', '.join(others)} |", flush=True)


def describe_times(user, *commands):
    return [f"`{' '.join(words)}` {time_command(user, words, rounds=1):.2f} s" for words in commands]


def time_wall_and_cpu(user, words):
    output = user.shell("python3", "-c", STOPWATCH, *make_uncached_command(user, words)).stdout
    wall, cpu = map(float, output.split())
    return wall, cpu


def describe_indexed_times(user, words):
    """Time a listing once with no index, and then five times with the index that the first listing has made."""
    for index in user.scratch.glob("computeai-*/*.db"):
        index.unlink()
    cold_wall, cold_cpu = time_wall_and_cpu(user, words)
    warm_walls, warm_cpus = zip(*(time_wall_and_cpu(user, words) for _ in range(5)), strict=True)
    warm = f"{statistics.median(warm_walls):.2f} s (CPU {statistics.median(warm_cpus):.2f} s)"
    return f"`{' '.join(words)}` {warm}, and {cold_wall:.1f} s (CPU {cold_cpu:.1f} s) with no index"


def copy_ended_job(user, numbers):
    """Add a copy of the user's ended job for each number. The copies' records are hard links."""
    original = user.folder("job", "old")
    spec = (original / "spec.json").read_text()
    ignore = shutil.ignore_patterns("output", "*.log")
    for count, number in enumerate(numbers):
        if count % LINKS_PER_FILE == 0:
            source = shutil.copytree(original, user.home / f"original-{number}")
        job = original.with_name(f"20200101-000000-{number:07}")
        job.mkdir()
        for part in ("requests", "tasks"):
            shutil.copytree(source / part, job / part, copy_function=os.link, ignore=ignore)
        (job / "spec.json").write_text(spec.replace('"name":"old"', f'"name":"old-{number}"'))
        (user.workspace / f"names/old-{number}").symlink_to(f"../jobs/{job.name}")
    user.own()


def measure_history(lab, baseline_user):
    user = make_user(lab)
    for numbers in (range(10_000), range(10_000, 100_000)):
        copy_ended_job(user, numbers)
        listings = [describe_indexed_times(user, words) for words in (["jobs", "--all"], ["jobs", "--all", "--json"])]
        print_row(f"{numbers.stop:,} ended jobs", user, baseline_user, listings)


def measure_queries(lab, baseline_user):
    user = make_user(lab)
    copy_ended_job(user, range(10_000))
    others = [describe_indexed_times(user, ["query", statement]) for statement in STATEMENTS]
    print_row("10,000 ended jobs, in SQL", user, baseline_user, others)


def measure_queue(lab, baseline_user):
    for count in (5000, 50_000):
        user = make_user(lab)
        user.run("--sbatch=--hold", "--sweep", f"seed=1..{count}", "train.py", name="sweep")
        others = describe_times(user, ["status", "sweep"], ["status", "sweep", "--json"])
        print_row(f"{count:,} waiting tasks", user, baseline_user, others)
        user("cancel", "sweep")


def measure_ranks(lab, baseline_user):
    """Measure the records of a real job, with one rank's files copied for the other ranks."""
    for count in (100, 1000):
        user = make_user(lab)
        attempt = user.folder("job", "old") / "tasks/0/attempts/1"
        for path in list(attempt.glob("*-0.*")):
            for rank in range(1, count):
                shutil.copy(path, attempt / path.name.replace("-0.", f"-{rank}."))
        events = attempt / "events.jsonl"
        events.write_text(events.read_text().replace('"ranks":1', f'"ranks":{count}'))
        assert json.loads(user("status", "old", "--json").stdout)["attempts"][0]["ranks"] == count
        user.own()
        others = describe_times(user, ["logs", "old", "--rank", str(count - 1)], ["why", "old"], ["metrics", "old"])
        print_row(f"{count:,} ranks' logs", user, baseline_user, others)


CASES = {"ranks": measure_ranks, "queue": measure_queue, "history": measure_history, "sql": measure_queries}

if __name__ == "__main__":
    cases = [CASES[name] for name in sys.argv[1:] or CASES]
    print("| With | `jobs` | `status` | First paint | Others |\n|---|---|---|---|---|")
    with Lab(accounting=False, extra="MaxJobCount=200000") as lab:
        baseline_user = make_user(lab, "bob")
        for measure in cases:
            measure(lab, baseline_user)
