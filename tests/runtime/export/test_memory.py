"""An export is refused only where the job's memory is really limited. The files here stand for /proc and /sys."""

import importlib

import pytest

from tests.support import CHECKOUT


@pytest.mark.parametrize(
    ("peak", "cgroup", "file", "is_refused"),
    [
        (500, "0::/job/step", "other/memory.max", True),
        (900, "0::/job/step", "other/memory.max", False),
        (900, "0::/job/step", "job/memory.max", True),
        (900, "4:memory:/job/step", "memory/job/memory.limit_in_bytes", True),
    ],
)
def test_a_script_that_has_passed_its_memory_is_held_only_by_a_cgroup(
    tmp_path, monkeypatch, peak, cgroup, file, is_refused
):
    monkeypatch.syspath_prepend(CHECKOUT / "computeai_hpc/runtime/inject")
    memory = importlib.import_module("computeai_probe.export.memory")
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "512")
    (tmp_path / "status").write_text(f"VmHWM:\t{peak * 1024} kB\nVmRSS:\t500000 kB\nRssAnon:\t{400 * 1024} kB\n")
    (tmp_path / "cgroup").write_text(f"{cgroup}\n")
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text(f"{512 * 2**20}\n")
    try:
        memory.check(2**20, proc=tmp_path, cgroups=tmp_path)
        problem = ""
    except memory.NotExportedError as error:
        problem = str(error)
    assert ("about 702 MB" in problem) == is_refused
