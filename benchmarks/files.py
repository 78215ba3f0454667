"""Datasets, beside tar and beside small files: `make bench`."""

import io
import json
import os
import statistics
import subprocess
import tarfile
import tempfile
import time
from pathlib import Path

import h5py
import numpy
import pyarrow.parquet

from computeai_hpc.common.files import delete_tree
from tests.support import User

LARGE = 10 * 2**30


def timed(user, *argv):
    subprocess.run(["sync"], check=True)
    began = time.perf_counter()
    user.shell(*argv)
    return time.perf_counter() - began


def row(what, ours, baseline):
    ours, baseline = statistics.median(ours), statistics.median(baseline)
    print(f"| {what} | {ours:.2f} s / {baseline:.2f} s: {ours / baseline:.2f} times |", flush=True)


def archives(user):
    for name, mode in (("many.tar", "w"), ("many.tgz", "w:gz")):
        with tarfile.open(user.project / name, mode, format=tarfile.GNU_FORMAT) as archive:
            for number in range(100_000):
                member = tarfile.TarInfo(f"train/class-{number // 1000}/{number}.jpg")
                member.size = 2000
                archive.addfile(member, io.BytesIO(os.urandom(member.size)))
        ours, theirs = [], []
        for turn in range(3):
            theirs.append(timed(user, "tar", "-xf", name, f"--one-top-level={name}-{turn}"))
            ours.append(timed(user, "computeai", "data", "add", name, "--name", f"{name}-{turn}"))
        row(f"Adding 100,000 files from a {name[4:]}, beside `tar -x`", ours, theirs)
    user.write("many.tar-0/train/class-0/0.jpg", "changed")
    item = json.loads(user("data", "add", "many.tar-0", "--name", "many.tar-0", "--json").stdout)
    print(f"| Files stored by a version that changes one of 100,000 | {item['new_files']} |")


def memory(user):
    peaks = []
    for size in (2**22, 2**31):
        os.truncate(user.write("one.bin"), size)
        user.shell("tar", "-cf", "one.tar", "one.bin")
        peaks.append(user.peak_megabytes("data", "add", "one.tar"))
    print(f"| Peak memory for an archive of one file of 2 GB, and of 4 MB | {peaks[1]} MB, {peaks[0]} MB |")


def write_tables(folder, size):
    folder.mkdir()
    for name, line in (("a.csv", "1,2,3\n"), ("a.jsonl", '{"a": 1}\n')):
        (folder / name).write_text(line * 100_000)
        os.truncate(folder / name, size)
    numpy.lib.format.open_memmap(folder / "a.npy", "w+", "uint8", (size,))
    with h5py.File(folder / "a.h5", "w") as file:
        file.create_dataset("x", (size,), "uint8")[-1] = 1
    group = pyarrow.table({"x": numpy.random.default_rng(0).random(min(size, 2**27) // 8)})
    with pyarrow.parquet.ParquetWriter(
        folder / "a.parquet", group.schema, compression="none", use_dictionary=False
    ) as writer:
        for _ in range(max(1, size // 2**27)):
            writer.write_table(group, row_group_size=len(group))


def previews(user):
    for name, size in (("large", LARGE), ("small", 2**20)):
        write_tables(user.project / name, size)
        user("data", "add", "--link", name)
    times = [[timed(user, "computeai", "data", "show", name) for name in ("large", "small")] for _ in range(9)]
    row("Previewing five files of 10 GB, beside five of 1 MB", *zip(*times, strict=True))


if __name__ == "__main__":
    print("| What | Measured |\n|---|---|")
    for measure in (archives, memory, previews):
        root = Path(tempfile.mkdtemp())
        try:
            measure(User(root))
        finally:
            delete_tree(root)
