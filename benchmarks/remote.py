"""A laptop on a slow link, beside scp. Prints docs/benchmarks.md's table."""

import os
import statistics
import time

from tests.client.world import World

ROUND_TRIP = 0.04
_STATUS = """
import os, statistics, time
from computeai_hpc.client.remote.choice import client_for
client, times = client_for(os.environ), []
for _ in range(31):
    began = time.perf_counter()
    client.jobs.status("job")
    times.append(time.perf_counter() - began)
print(statistics.median(times))
"""


def timed(work, *argv):
    began = time.perf_counter()
    work(*argv)
    return time.perf_counter() - began


def main():
    with World(accounting=False) as world:
        laptop = world.newcomer()
        laptop.far.write("../.bashrc")
        with laptop.start(
            world.python, world.checkout / "benchmarks/delay.py", 2200, "cluster:22", ROUND_TRIP / 2
        ) as link:
            link.stdout.readline()
            laptop.add(host="127.0.0.1:2200")
            laptop.run("--wait", "true")
            took = float(laptop.shell(world.tool / "bin/python", "-c", _STATUS).stdout)
            print("| What | Measured |\n|---|---|")
            print(f"| `status` on an open connection | {1000 * took:.0f} ms: {took / ROUND_TRIP:.2f} round trips |")
            laptop.write("large.bin", os.urandom(2**24) * 64)
            for number in range(10_000):
                (folder := laptop.project / f"small/{number % 100}").mkdir(parents=True, exist_ok=True)
                (folder / f"{number}.txt").write_bytes(os.urandom(2048))
            laptop.own()

            def add(name):
                took = timed(laptop, "data", "add", name, "--name", "sent")
                laptop("data", "rm", "sent", "-y")
                return took

            def scp(name):
                return timed(laptop.shell, "scp", "-r", "-P", 2200, name, "127.0.0.1:")

            pairs = [(add("large.bin"), scp("large.bin")) for _ in range(3)]
            ours, theirs = map(statistics.median, zip(*pairs, strict=True))
            measured = f"{ours:.1f} s / {theirs:.1f} s: {theirs / ours:.2f} of its speed"
            print(f"| `data add` of 1 GB, beside `scp` | {measured} |")
            ours, theirs = add("small"), scp("small/0")
            measured = f"{ours:.1f} s for 10,000 / {theirs:.1f} s for 100: {100 * theirs / ours:.0f} times as fast"
            print(f"| `data add` of small files, beside `scp -r` | {measured} |")
            link.terminate()


if __name__ == "__main__":
    main()
