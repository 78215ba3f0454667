"""The command of each rank of an Executor's job: it puts the files where submitit expects them, and calls submitit."""

import argparse
import os
import subprocess
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from submitit import helpers
from submitit.core import submission, utils

from computeai_hpc.common import files, log
from computeai_hpc.executor import bundle
from computeai_hpc.executor.environment import ComputeaiJobEnvironment, FailedWithResult, locate_saved_state
from computeai_hpc.runtime.rank.variables import DISTRIBUTED_RUN_VARIABLES, for_own_gpus


@contextmanager
def _copy_stream(stream: int, path: Path) -> Iterator[None]:
    """Send a stream to submitit's log file as well as to the rank's log."""
    original = os.dup(stream)
    # The copier must outlive Slurm's SIGTERM, since the save comes after that.
    tee = ["sh", "-c", 'trap "" TERM USR1 USR2; exec tee -a "$0"', str(path)]
    copier = subprocess.Popen(tee, stdin=subprocess.PIPE, stdout=original)
    if copier.stdin:
        os.dup2(copier.stdin.fileno(), stream)
    try:
        yield
    finally:
        os.dup2(original, stream)
        with suppress(subprocess.TimeoutExpired):  # A process that the function left behind holds the pipe.
            copier.communicate(timeout=2)


def _prepare_files(paths: utils.JobPaths, pickles: Path) -> None:
    """Delete an earlier attempt's result, and put the function to call where submitit reads it."""
    paths.folder.mkdir(parents=True, exist_ok=True)
    for suffix in ("", ".save_tmp"):
        Path(f"{paths.result_pickle}{suffix}").unlink(missing_ok=True)
    with files.draft(paths.submitted_pickle) as draft:
        if locate_saved_state().exists():
            draft.symlink_to(locate_saved_state())
        else:
            draft.write_bytes(bundle.read(pickles, int(os.environ.get("COMPUTEAI_TASK", 0))))
        draft.replace(paths.submitted_pickle)


def _keep_master_address() -> None:
    """Make submitit's TorchDistributedEnvironment use the job's MASTER_ADDR.

    That helper refuses to run where RANK is set, and takes the node's name, which need not resolve.
    """
    export = helpers.TorchDistributedEnvironment.export

    def export_with_master_address(
        self: helpers.TorchDistributedEnvironment, set_cuda_visible_devices: bool = True, overwrite: bool = False
    ) -> helpers.TorchDistributedEnvironment:
        self.master_addr = os.environ["MASTER_ADDR"]
        return export(self, set_cuda_visible_devices, overwrite=True)

    helpers.TorchDistributedEnvironment.export = export_with_master_address  # type: ignore[method-assign]


def _bind_gpus() -> None:
    """Show the task only its own GPUs, if gpus_per_task was given."""
    count = int(os.environ.get("COMPUTEAI_GPUS_PER_TASK", 0))
    if count:
        os.environ |= for_own_gpus(count, int(os.environ.get("LOCAL_RANK", 0)), os.environ)
        os.environ["JAX_LOCAL_DEVICE_IDS"] = ",".join(map(str, range(count)))


def _unset_rank_of_single_task() -> None:
    """Unset RANK and its kind for a single task, so that its framework may use all its GPUs, as under submitit."""
    if os.environ.get("WORLD_SIZE") == "1":
        for name in DISTRIBUTED_RUN_VARIABLES:
            os.environ.pop(name, None)


def _locate_in_frozen_code(folder: Path) -> Path:
    """Return the frozen copy of a folder of the project, or the folder itself if it has none."""
    project = os.environ.get("COMPUTEAI_PROJECT")
    if project and folder.is_relative_to(project):
        return os.environ["COMPUTEAI_FROZEN"] / folder.relative_to(project)
    return folder


def _keep_result(paths: utils.JobPaths, failure: FailedWithResult) -> None:
    """Print the function's error, and put its result in place of the traceback that submitit has stored."""
    traceback.print_exception(failure.__cause__)
    # A result that cannot be pickled leaves the caller with that traceback.
    with log.on_error("The result could not be stored.", Exception), files.draft(paths.result_pickle) as draft:
        utils.cloudpickle_dump(("success", failure.result), draft)
        draft.replace(paths.result_pickle)


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("folder")
    parser.add_argument("pickles", type=Path)
    parser.add_argument("--merge", action="store_true")
    parser.add_argument("--imports", type=Path)
    parser.add_argument("--teardown", action="append", default=[])
    return parser.parse_args()


def main() -> int:
    """Call the submitted function, and return the rank's exit status."""
    arguments = _parse_arguments()
    os.environ |= {"SUBMITIT_EXECUTOR": ComputeaiJobEnvironment.name(), "SUBMITIT_FOLDER": arguments.folder}
    paths = ComputeaiJobEnvironment().paths
    _prepare_files(paths, arguments.pickles)
    _keep_master_address()
    _bind_gpus()
    rank = os.environ.get("RANK", "0")
    _unset_rank_of_single_task()
    if arguments.imports:
        sys.path.insert(0, str(_locate_in_frozen_code(arguments.imports)))
    stderr = paths.stdout if arguments.merge else paths.stderr
    with _copy_stream(2, stderr):
        try:
            # The copy of stdout ends first, so that the error is the last thing in the rank's log.
            with _copy_stream(1, paths.stdout):
                submission.process_job(arguments.folder)
        except FailedWithResult as failure:
            _keep_result(paths, failure)
            return 1
        except Exception:
            # The traceback is printed here, while stderr is still being copied.
            sys.excepthook(*sys.exc_info())
            return 1
        finally:
            # The stored commands of format 1 have these lines, and such a job can still be resumed.
            if arguments.teardown and rank == "0":
                with _copy_stream(1, paths.stdout):
                    subprocess.run(["bash", "-c", "\n".join(arguments.teardown)], check=False)
    return 0


if __name__ == "__main__":
    sys.exit(main())
