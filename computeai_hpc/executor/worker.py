"""The command of each rank of an Executor's job: it puts the files where submitit expects them, and calls submitit."""

import argparse
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from submitit import helpers
from submitit.core import submission, utils

from computeai_hpc.common import files
from computeai_hpc.executor import bundle
from computeai_hpc.executor.environment import ComputeaiJobEnvironment, saved_state
from computeai_hpc.runtime.rank.variables import OF_A_DISTRIBUTED_RUN, own_gpus


@contextmanager
def _copied_to(stream: int, path: Path) -> Iterator[None]:
    """As well as to the rank's log. The copier must outlive Slurm's SIGTERM, since the save comes after it."""
    original = os.dup(stream)
    tee = ["sh", "-c", 'trap "" TERM USR1 USR2; exec tee -a "$0"', str(path)]
    copier = subprocess.Popen(tee, stdin=subprocess.PIPE, stdout=original)
    if copier.stdin:
        os.dup2(copier.stdin.fileno(), stream)
    try:
        yield
    finally:
        os.dup2(original, stream)
        with suppress(subprocess.TimeoutExpired):  # a process that the function left behind holds the pipe
            copier.communicate(timeout=2)


def _lay_out(paths: utils.JobPaths, pickles: Path) -> None:
    paths.folder.mkdir(parents=True, exist_ok=True)
    for suffix in ("", ".save_tmp"):  # of an earlier attempt
        Path(f"{paths.result_pickle}{suffix}").unlink(missing_ok=True)
    with files.draft(paths.submitted_pickle) as draft:
        if saved_state().exists():
            draft.symlink_to(saved_state())
        else:
            draft.write_bytes(bundle.read(pickles, int(os.environ.get("COMPUTEAI_TASK", 0))))
        draft.replace(paths.submitted_pickle)


def _keep_our_rendezvous() -> None:
    """submitit's helper refuses to run where RANK is set, and takes the node's name, which need not resolve."""
    export = helpers.TorchDistributedEnvironment.export

    def over_ours(
        self: helpers.TorchDistributedEnvironment, set_cuda_visible_devices: bool = True, overwrite: bool = False
    ) -> helpers.TorchDistributedEnvironment:
        self.master_addr = os.environ["MASTER_ADDR"]
        return export(self, set_cuda_visible_devices, overwrite=True)

    helpers.TorchDistributedEnvironment.export = over_ours  # type: ignore[method-assign]


def _bind_gpus() -> None:
    if each := int(os.environ.get("COMPUTEAI_GPUS_PER_TASK", 0)):
        os.environ |= own_gpus(each, int(os.environ.get("LOCAL_RANK", 0)), os.environ)
        os.environ["JAX_LOCAL_DEVICE_IDS"] = ",".join(map(str, range(each)))


def _leave_a_single_task_plain() -> None:
    """As under submitit, one task is no distributed run, and its framework may use all of its GPUs."""
    if os.environ.get("WORLD_SIZE") == "1":
        for name in OF_A_DISTRIBUTED_RUN:
            os.environ.pop(name, None)


def _as_frozen(folder: Path) -> Path:
    project = os.environ.get("COMPUTEAI_PROJECT")
    if project and folder.is_relative_to(project):
        return os.environ["COMPUTEAI_FROZEN"] / folder.relative_to(project)
    return folder


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("folder")
    parser.add_argument("pickles", type=Path)
    parser.add_argument("--merge", action="store_true")
    parser.add_argument("--imports", type=Path)
    parser.add_argument("--teardown", action="append", default=[])
    arguments = parser.parse_args()
    os.environ |= {"SUBMITIT_EXECUTOR": ComputeaiJobEnvironment.name(), "SUBMITIT_FOLDER": arguments.folder}
    paths = ComputeaiJobEnvironment().paths
    _lay_out(paths, arguments.pickles)
    _keep_our_rendezvous()
    _bind_gpus()
    rank = os.environ.get("RANK", "0")
    _leave_a_single_task_plain()
    if arguments.imports:
        sys.path.insert(0, str(_as_frozen(arguments.imports)))
    with _copied_to(1, paths.stdout), _copied_to(2, paths.stdout if arguments.merge else paths.stderr):
        try:
            submission.process_job(arguments.folder)
        except Exception:
            sys.excepthook(*sys.exc_info())  # while the copy is still being made
            return 1
        finally:
            # The stored commands of format 1 have these lines, and such a job can still be resumed.
            if arguments.teardown and rank == "0":
                subprocess.run(["bash", "-c", "\n".join(arguments.teardown)], check=False)
    return 0


if __name__ == "__main__":
    sys.exit(main())
