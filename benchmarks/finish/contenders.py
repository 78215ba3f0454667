"""How each contender submits the script. All ask for one GPU for six minutes."""

import shlex
from functools import partial

from tests.support import CHECKOUT

MINUTES = 6
LEAST_MINUTES = 2
# The examples of Lightning and submitit have 90 s, which would waste most of a slice. A save takes under a second.
WARNING_SECONDS = 10

# Lightning saves hpc_ckpt_N.ckpt when it requeues, but `ckpt_path="last"` takes the newest checkpoints/last*.ckpt.
# The copy lets the auto-requeue resume as its documents describe.
_COPY_REQUEUE_SAVE = """\
newest=$(ls -t {folder}/hpc_ckpt_*.ckpt 2>/dev/null | head -1)
[ -z "$newest" ] || {{ mkdir -p {folder}/checkpoints && cp -p "$newest" {folder}/checkpoints/last-0.ckpt; }}
"""

_SUBMITIT = """
import runpy, sys, submitit

class Train(submitit.helpers.Checkpointable):
    def __call__(self, argv):
        sys.argv = argv
        runpy.run_path(argv[0], run_name="__main__")

executor = submitit.AutoExecutor("logs", cluster="slurm", slurm_max_num_timeout=100)
executor.update_parameters(
    gpus_per_node=1,
    slurm_partition={partition!r},
    timeout_min={minutes},
    slurm_signal_delay_s={warning},
    slurm_additional_parameters={{"time-min": {least}, "requeue": True}},
)
executor.submit(Train(), sys.argv[1:])
"""


def _python(user):
    return f"{user.lab.checkout}/.venv-heavy/bin/python"


def _resources(partition):
    return [f"--partition={partition}", "--gpus-per-node=1", f"--time={MINUTES}"]


def _sbatch(user, partition, script, options=(), setup=""):
    batch = f"{setup.format(folder=user.scratch)}srun {_python(user)} {shlex.join(script)}"
    user.shell("sbatch", *_resources(partition), "--open-mode=append", *options, "--wrap", batch)


def _submitit(user, partition, script):
    # The environment that has Lightning lacks submitit, so it borrows that of the tests.
    borrowed = user.home / "borrowed"
    borrowed.mkdir(exist_ok=True)
    for package in ("submitit", "cloudpickle"):
        (found,) = CHECKOUT.glob(f".venv/lib/*/site-packages/{package}")
        if not (borrowed / package).is_symlink():
            (borrowed / package).symlink_to(user.lab.checkout / found.relative_to(CHECKOUT))
    launch = _SUBMITIT.format(partition=partition, minutes=MINUTES, least=LEAST_MINUTES, warning=WARNING_SECONDS)
    user.shell(_python(user), "-c", launch, *script, env={"PYTHONPATH": str(borrowed)})


def _computeai(user, partition, script, options=()):
    user("run", *_resources(partition), *options, _python(user), *script)


_TIME_MIN = f"--time-min={LEAST_MINUTES}"
_AUTO_REQUEUE = (f"--signal=USR1@{WARNING_SECONDS}", "--requeue")
PEERS = {
    "sbatch-plain": _sbatch,
    "sbatch": partial(_sbatch, options=(_TIME_MIN, *_AUTO_REQUEUE), setup=_COPY_REQUEUE_SAVE),
    "submitit": _submitit,
}
OURS = {
    "computeai-plain": _computeai,
    "computeai": partial(_computeai, options=(_TIME_MIN, f"--save-time={WARNING_SECONDS}s", "--total-time=1h")),
}
CONTENDERS = PEERS | OURS
