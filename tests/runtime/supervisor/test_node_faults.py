import pytest

from computeai_hpc.runtime.rank import usage
from computeai_hpc.runtime.supervisor import node_faults
from computeai_hpc.runtime.supervisor.node_faults import EndedAttempt
from computeai_hpc.storage.workspace.records import Fault, NodeFault, RankExit

TRACEBACK = 'Traceback (most recent call last):\n  File "train.py", line 9, in <module>\n'
STALE = TRACEBACK + "OSError: [Errno 116] Stale file handle\n"
BECAUSE = "\nThe above exception was the direct cause of the following exception:\n\n"


@pytest.mark.parametrize(
    ("tail", "kind"),
    [
        (TRACEBACK + "RuntimeError: CUDA error: uncorrectable ECC error encountered", "gpu"),
        ("what(): CUDA error: uncorrectable NVLink error detected\n" + "frame #1: libc10.so\n" * 40, "gpu"),
        ("NVRM: Xid (PCI:0000:3b:00): 79, pid=1, GPU has fallen off the bus.", "gpu"),
        ("NVRM: Xid (PCI:0000:3b:00): 48, An uncorrectable double bit error", "gpu"),
        (TRACEBACK + "RuntimeError: No CUDA GPUs are available", "gpu"),
        (TRACEBACK + "OSError: [Errno 116] Stale file handle: 'data/a.jpg'", "files"),
        (TRACEBACK + "OSError: [Errno 5] Input/output error", "files"),
        (STALE + BECAUSE + TRACEBACK + "DatasetGenerationError: An error occurred", "files"),
        (TRACEBACK + "RuntimeError: CUDA driver initialization failed, you might not have a CUDA gpu.", "gpu"),
        (STALE + "trying again\n" + TRACEBACK + "KeyError: 'lr'", None),
        (STALE + "loss 0.5\n" * 500 + "the loss is NaN", None),
        ("saving to /scratch/runs/xid4821/ckpt\n" + TRACEBACK + "KeyError: 'lr'", None),
        ("NVRM: Xid (PCI:0000:3b:00): 31, MMU Fault", None),
        (TRACEBACK + "RuntimeError: CUDA error: device-side assert triggered", None),
        (TRACEBACK + "RuntimeError: CUDA error: an illegal memory access was encountered", None),
        (TRACEBACK + "RuntimeError: CUDA error: invalid device ordinal", None),
        ("warning: Stale file handle, trying again\n" + TRACEBACK + "ValueError: the loss is NaN", None),
        ("no CUDA-capable device is detected\n" + TRACEBACK + "KeyError: 'lr'", None),
    ],
)
def test_whose_fault_it_is(tail, kind):
    fault = node_faults.find_in_output(RankExit(rank=0, host="h", code=1, tail=tail), "n1", has_gpus=True)
    assert (fault and fault.kind) == kind


def test_a_job_with_no_gpus_misses_none():
    failure = RankExit(rank=0, host="h", code=1, tail="RuntimeError: No CUDA GPUs are available")
    assert node_faults.find_in_output(failure, "n1", has_gpus=False) is None


@pytest.mark.parametrize(
    ("runs", "count"),
    [
        ([("gpu", 9, False)] * 3, 3),
        ([("gpu", 9, True)] * 3, 3),
        ([("gpu", 9, False), (None, 9, False), ("files", 9, False), ("gpu", 9, False)], 2),
        ([("gpu", 9, False), ("gpu", 9, False), ("gpu", 4000, True)], 1),
        ([("gpu", 9, False), (None, 4000, True), ("gpu", 9, False)], 1),
        ([("files", 4000, False)] * 3, 3),
        ([("silent", 9, True)] * 3, 1),
        ([("silent", 9, False)] * 3, 3),
    ],
)
def test_which_faults_have_followed_a_job(runs, count):
    runs = [EndedAttempt(kind and NodeFault(kind=Fault(kind), nodes=["n"]), *rest) for kind, *rest in runs]
    assert node_faults.count_in_a_row(runs) == count


@pytest.mark.parametrize(("nodes", "count"), [("n1 n2 n3", 3), ("n1 n1 n2", 2), ("n1 n2 n1 n1", 3)])
def test_it_is_different_nodes_that_count(nodes, count):
    runs = [EndedAttempt(NodeFault(kind=Fault.GPU, nodes=[node]), 9, False) for node in nodes.split()]
    assert node_faults.count_in_a_row(runs) == count


def test_a_script_that_hides_its_own_gpus_blames_no_node():
    failure = RankExit(rank=0, host="h", code=1, tail="RuntimeError: No CUDA GPUs are available", has_its_gpus=True)
    assert node_faults.find_in_output(failure, "n1", has_gpus=True) is None


def test_a_warning_of_a_rank_that_we_stopped_blames_no_node():
    tail = "Failed to initialize NVML: Driver/library version mismatch"
    assert node_faults.find_in_output(RankExit(rank=1, host="h", code=-15, tail=tail, stopped=True), "n1", True) is None


@pytest.mark.parametrize(("seconds", "count"), [(9, 3), (86400, 1)])
def test_a_service_needs_no_checkpoint_to_have_run_soundly(seconds, count):
    runs = [EndedAttempt(NodeFault(kind=Fault.GPU, nodes=[node]), seconds, False) for node in ("n1", "n2", "n3")]
    assert node_faults.count_in_a_row(runs, saves_checkpoints=False) == count


def test_a_build_for_nvidia_on_another_makers_node_blames_no_node(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert usage.misses_gpus_by_mistake("RuntimeError: Found no NVIDIA driver on your system.")
    assert not usage.misses_gpus_by_mistake("RuntimeError: No HIP GPUs are available")
