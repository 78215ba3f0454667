"""Run a job whose model is exported, and answer with a checkpoint as a server's worker does."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import msgspec
import numpy

from computeai_hpc.registry import readiness
from computeai_hpc.runtime.registration import exports
from computeai_hpc.serving.gateway.triton.repository import BACKEND
from computeai_hpc.storage.versions.exported import SUFFIX
from computeai_hpc.storage.versions.records import ModelUsage
from computeai_hpc.storage.workspace.layout import JobFolder, TaskFolder

EXPORTING = ("--env", "COMPUTEAI_EXPORT_SECONDS=250")
_WORKER = """
import json, sys, numpy, computeai_outputs, computeai_runners
sys.path[0] = "/nowhere"  # A worker has the folder of a loader here.
for settings, file in json.loads(sys.argv[1]):
    saved = numpy.load(file)
    given = {tensor["name"]: saved[f"arr_{at}"] for at, tensor in enumerate(settings["inputs"])}
    outputs = computeai_outputs.convert_outputs(computeai_runners.load(settings)(given), settings)
    numpy.save(file + ".served.npy", outputs[0])
"""


def find_task(user, name="job"):
    return TaskFolder(JobFolder(user.folder("job", name)), 0)


def catalogue(task, checkpoint, folder):
    """Copy a checkpoint with its export, as registration does, and return the copy."""
    copy = Path(shutil.copy(checkpoint, folder))
    Path(f"{copy}{SUFFIX}").write_bytes(msgspec.json.encode(exports.for_checkpoint(task, checkpoint)))
    return copy


def read_interface(checkpoint):
    return readiness.interface(checkpoint, ModelUsage(), "model")


def check_answers(pairs, python=sys.executable):
    """Check that each checkpoint is served with the answers in its .npz file, by a Python that lacks the script."""
    work = []
    for checkpoint, expected in pairs:
        interface = read_interface(checkpoint)
        assert interface.ready, (checkpoint.name, interface.lacks)
        settings = {"path": str(checkpoint), "gpus": 0, "threads": 1, "may_batch": False}
        work.append([msgspec.to_builtins(interface) | settings, str(expected)])
    subprocess.run([python, "-B", "-c", _WORKER, json.dumps(work)], cwd=BACKEND, check=True)
    for checkpoint, expected in pairs:
        served = numpy.load(f"{expected}.served.npy")
        numpy.testing.assert_allclose(served, numpy.load(expected)["answer"], atol=1e-5, err_msg=checkpoint.name)
