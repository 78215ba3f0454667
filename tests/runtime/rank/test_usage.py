import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from computeai_hpc.runtime.rank import gpus, memory, processes, sampler
from computeai_hpc.storage.workspace.samples import GpuSample

MB = 2**20
TABLE = """\
0, GPU-aa11, 10, 100, 8000, NVIDIA A100
1, GPU-bb22, 90, 300, 8000, NVIDIA A100
WARNING: infoROM is corrupted at gpu 0000:07:00.0
2, GPU-bb33, [N/A], [Insufficient Permissions], [N/A], [Unknown Error]
"""
FORKS = """\
import mmap, os, sys
private = b"x" * (200 << 20)
with open(sys.argv[1] + "/mapped", "w+b") as file:
    file.write(b"x" * (40 << 20))
    file.flush()
    mapped = mmap.mmap(file.fileno(), 0)
mapped.find(b"y")
with open(sys.argv[1] + "/plain", "wb") as file:
    file.write(b"x" * (30 << 20))
is_parent = all(os.fork() for _ in range(4))
if is_parent:
    print(flush=True)
sys.stdin.read()
"""
SPIKES = 'import sys; spike = b"x" * (300 << 20); del spike; print(flush=True); sys.stdin.read()'


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["2", "1"], ["GPU-bb33", "GPU-bb22"]),
        (["4", "5", "6"], ["GPU-aa11", "GPU-bb22", "GPU-bb33"]),  # The node hides its other GPUs.
        (["GPU-aa11", "0"], ["GPU-aa11"]),
        (["GPU-bb2"], ["GPU-bb22"]),
        (["GPU-bb"], []),
        (["GPU-aa11", "GPU-x", "GPU-y"], ["GPU-aa11"]),
        (["MIG-12ab"], ["MIG-12ab"]),
        (["-1"], []),
        (None, ["GPU-aa11", "GPU-bb22", "GPU-bb33"]),
    ],
)
def test_only_the_jobs_own_gpus_count_and_each_once(names, expected):
    chosen = gpus.select(gpus.parse_nvidia_cards(TABLE), names)
    assert [(gpu.index, gpu.id) for gpu in chosen] == list(enumerate(expected))


def test_a_number_that_the_driver_withholds_is_unknown():
    known, unknown, sliced = gpus.select(gpus.parse_nvidia_cards(TABLE), ["1", "2", "MIG-1"])
    assert (known.name, known.percent, known.memory, known.capacity) == ("NVIDIA A100", 90, 300 * MB, 8000 * MB)
    assert {unknown.percent, unknown.memory, unknown.capacity, sliced.percent, sliced.memory} == {None}


@pytest.mark.parametrize(
    ("lists", "told", "is_in_slurm", "expected"),
    [
        (["0,1", "0,1"], None, True, ["0", "1"]),
        (["2", "3"], None, True, ["2", "3"]),
        (["0,1"], "0", True, ["0", "1"]),
        ([None], "0,1", True, ["0", "1"]),  # The site's Slurm knows nothing of GPUs.
        ([None], None, True, []),
        (["0,1"], "1", False, ["1"]),
        ([""], None, False, []),
        ([None], None, False, None),
    ],
)
def test_a_nodes_gpus_are_those_of_all_its_launchers(lists, told, is_in_slurm, expected):
    def make_environ(text):
        return {} if text is None else {"CUDA_VISIBLE_DEVICES": text}

    slurm = {"SLURM_JOB_ID": "1"} if is_in_slurm else {}
    reader = gpus.GpuReader([slurm | make_environ(text) for text in lists], make_environ(told))
    assert reader._list_names(["CUDA_VISIBLE_DEVICES"]) == expected


def add_amd_node(root, node, minor, percent=None, is_in_reach=True):
    """Lay out one node of the topology as the kernel's documentation describes it. With no minor, it is a CPU."""
    folder = root / f"sys/class/kfd/kfd/topology/nodes/{node}"
    folder.mkdir(parents=True)
    (folder / "properties").write_text(f"simd_count {minor and 440}\ndrm_render_minor {minor}\nunique_id {minor}\n")
    device = root / f"sys/devices/0000:{minor:x}:00.0"
    device.mkdir(parents=True)
    (device / "mem_info_vram_used").write_text(f"{minor * MB}\n")
    if percent is not None:
        (device / "gpu_busy_percent").write_text(f"{percent}\n")
    (root / f"sys/class/drm/renderD{minor}").mkdir(parents=True)
    (root / f"sys/class/drm/renderD{minor}/device").symlink_to(device)
    (root / "dev/dri").mkdir(parents=True, exist_ok=True)
    if is_in_reach:
        (root / f"dev/dri/renderD{minor}").touch()


def test_amds_gpus_are_numbered_as_rocm_numbers_them(tmp_path):
    add_amd_node(tmp_path, 0, minor=0)
    add_amd_node(tmp_path, 2, minor=131, percent=20)
    add_amd_node(tmp_path, 3, minor=130, percent=99, is_in_reach=False)
    add_amd_node(tmp_path, 4, minor=129)
    add_amd_node(tmp_path, 10, minor=128, percent=70)
    chosen = gpus.select(gpus.list_amd_cards(tmp_path), ["2", "GPU-0000000000000081"])
    assert [(gpu.id, gpu.percent, gpu.memory) for gpu in chosen] == [
        ("0000:80:00.0", 70, 128 * MB),
        ("0000:81:00.0", None, 129 * MB),
    ]


def test_a_sample_has_the_mean_use_and_the_peak_memory_of_its_looks():
    looks = [GpuSample(id="a", index=0, percent=use, memory=size) for use, size in [(100, 5), (None, 9), (0, None)]]
    assert sampler.merge_looks(looks) == [GpuSample(id="a", index=0, percent=50, memory=9)]


@contextmanager
def running(script, *arguments):
    command = [sys.executable, "-c", script, *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        yield [processes.ProcessInfo(child.pid, 0), *processes.descendants([child.pid])]


@pytest.mark.skipif(not os.path.exists("/proc/self/smaps_rollup"), reason="needs Linux")
def test_pages_that_forked_workers_share_count_once():
    with TemporaryDirectory(dir=memory.SHM) as shm, running(FORKS, shm) as tree:
        use = memory.measure(tree, memory.measure_tmpfs(), shm)
        assert len(tree) == 5 and use.is_proportional
        assert 240 * MB < use.total < 300 * MB
        assert use.shm_files == Path(shm, "plain").stat().st_size


@pytest.mark.skipif(not os.path.exists("/proc/self/smaps_rollup"), reason="needs Linux")
def test_the_bound_covers_memory_that_was_given_back_before_the_look(tmp_path):
    with running(SPIKES) as tree:
        use = memory.measure(tree, memory.measure_tmpfs(), str(tmp_path))
    assert use.total < 50 * MB and use.bound > 290 * MB


@pytest.mark.parametrize(
    ("line", "folder", "peak_file", "prefix"),
    [
        ("0::/slurmstepd.scope/job_7/step_0/user/task_0", "slurmstepd.scope/job_7/step_0", "memory.peak", ""),
        ("4:memory:/slurm/job_7/step_0/task_0", "memory/slurm/job_7/step_0", "memory.max_usage_in_bytes", "total_"),
    ],
)
def test_a_steps_peak_leaves_out_its_cache_of_files(tmp_path, line, folder, peak_file, prefix):
    assert memory.read_step_peak(tmp_path) == 0
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"9:cpu:/other\n{line}\n")
    step = tmp_path / "sys/fs/cgroup" / folder
    step.mkdir(parents=True)
    (step / peak_file).write_text("1000\n")
    (step / "memory.stat").write_text(f"{prefix}shmem 50\n{prefix}active_file 100\n{prefix}inactive_file 200\n")
    assert memory.read_step_peak(tmp_path) == 700
