"""The two programs of a job. Each imports only its own half, since a launcher runs once per rank."""

from pathlib import Path

from computeai_hpc.workspace.layout import AttemptFolder, JobFolder


def main(arguments: list[str]) -> int:
    match arguments:
        case ["supervise", job, request]:
            from computeai_hpc.runtime.supervisor import supervise

            return supervise(JobFolder(Path(job)), int(request))
        case ["launch", attempt]:
            from computeai_hpc.runtime.launcher import launch

            return launch(AttemptFolder(Path(attempt)))
    raise SystemExit("This program is started by computeai, inside a job.")
