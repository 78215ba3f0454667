"""The programs of a job. Each imports only its own part, since a launcher runs once per rank."""

from importlib import import_module
from pathlib import Path

import msgspec

from computeai_hpc.spec.plan import Inputs
from computeai_hpc.storage.workspace.layout import AttemptFolder, JobFolder


def main(arguments: list[str]) -> int:
    """Run the program that the first argument names, and return its exit status."""
    match arguments:
        case ["supervise", job, *request_and_part]:
            from computeai_hpc.runtime.supervisor.main import supervise

            return supervise(JobFolder(Path(job)), *map(int, request_and_part))
        case ["launch", attempt]:
            from computeai_hpc.runtime.rank.main import launch

            return launch(AttemptFolder(Path(attempt)))
        case ["fan-out", count, *argv]:
            from computeai_hpc.runtime.supervisor import batch_shell

            return batch_shell.fan_out(int(count), argv)
        case ["copy", inputs, *argv]:
            from computeai_hpc.runtime.rank import local_copy

            local_copy.copy_and_exec(msgspec.json.decode(inputs, type=Inputs), argv)
        case ["enter", attempt, *argv]:
            from computeai_hpc.runtime.rank import attach

            return attach.exec_shell(attempt, argv)
        case ["sshd", attempt, keys]:
            from computeai_hpc.runtime.rank import attach

            attach.exec_sshd(attempt, keys)
        case ["service", module, *words]:
            status: int = import_module(module).main(*words)
            return status
    raise SystemExit("This program is started by computeai, inside a job.")
