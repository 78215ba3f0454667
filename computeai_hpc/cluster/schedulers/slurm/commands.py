"""Run and log Slurm's commands, and tell a refusal from a cluster that does not answer."""

import re
import shlex
import subprocess
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from computeai_hpc.common import log
from computeai_hpc.errors import ComputeAIError, UnreachableError

# These say how to reach the cluster; other SLURM_* variables describe some job, or change a command's output.
_CONNECTION_VARIABLES = {"SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS"}
_SLURM_PREFIXES = (
    "SLURM_",
    "SLURMD_",
    "SBATCH_",
    "SRUN_",
    "SALLOC_",
    "SQUEUE_",
    "SINFO_",
    "SACCT_",
    "SCANCEL_",
    "SCONTROL_",
)
# With these errors, the request has certainly not reached Slurm.
_NEVER_SENT = r"connect failure|Could not establish a configuration|Connection refused|Unable to resolve"
# With these errors, Slurm may have carried out the request.
_NO_ANSWER = (
    r"Unable to contact slurm controller|timed out|Zero Bytes were transmitted|Connection reset"
    r"|Communication (connection|shutdown) failure|Message (send|receive) failure|Unexpected message received"
    r"|Protocol authentication error|in standby mode|Transport endpoint is not connected"
)
# At some sites every command complains of the configuration, and yet answers in full.
_ABOUT_THE_CONFIGURATION = r"(?i)\.conf\b|ignor(ed|ing)|deprecated|defunct|unrecognized key|specified more than once"
_RESUME_VARIABLES = r"COMPUTEAI_RESUME_|resume_epoch$"
# These describe the devices and ranks of one job.
_JOB_VARIABLES = (
    r"(CUDA|ROCR|HIP)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK|PMIX?_|PET_|TORCHELASTIC_"
    r"|COMPUTEAI_(ATTEMPT|PROJECT|FROZEN|TASK|JOB_ID|RANK|LOOK|RAY_)|JAX_(COORDINATOR_ADDRESS|LOCAL_DEVICE_IDS)"
    r"|RAY_(ADDRESS|AUTH_TOKEN_PATH)$|MASTER_(ADDR|PORT)$|((LOCAL|NODE|GROUP)_)?(RANK|WORLD_SIZE)$"
)
# The values of these options of sbatch and srun may hold variables or shell code.
_PRIVATE_OPTIONS = ("--export", "--wrap")
_PLAIN_OUTPUT = {"SLURM_TIME_FORMAT": "%s", "SLURM_BITSTR_LEN": "0"}
TIMEOUT = 60


class SlurmRefusal(ComputeAIError):
    """Slurm answered, and said no."""


class NoAnswer(UnreachableError):
    """The request may or may not have reached Slurm."""


class Estimate(NamedTuple):
    """The answer of `sbatch --test-only`, which counts running jobs and roughly those that wait, but no backfill."""

    start: int
    preempts: bool


def without_slurm_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables without Slurm's own, except for those that say how to reach the cluster."""
    return {
        name: value
        for name, value in environ.items()
        if name in _CONNECTION_VARIABLES or not name.startswith(_SLURM_PREFIXES)
    }


def environ_for_queries(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables with which a command's output has the form that we parse."""
    return without_slurm_variables(environ) | _PLAIN_OUTPUT


def on_cluster(environ: Mapping[str, str], name: str | None) -> dict[str, str]:
    """Return the variables with which Slurm's commands go to this cluster, or with None to the machine's own."""
    result = {key: value for key, value in environ.items() if key not in ("SLURM_CLUSTERS", "SBATCH_CLUSTERS")}
    if name:
        result["SLURM_CLUSTERS"] = name
    return result


def cluster_flags(environ: Mapping[str, str]) -> list[str]:
    """Return $SLURM_CLUSTERS as a flag, for the commands that do not read the variable."""
    name = environ.get("SLURM_CLUSTERS")
    return [f"--clusters={name}"] if name else []


def without_job_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables for a new job, without the ranks, GPUs and resume point of a job that submits it."""
    is_inside_job = "SLURM_JOB_ID" in environ or "COMPUTEAI_ATTEMPT" in environ
    if not is_inside_job:
        return {name: value for name, value in environ.items() if not re.match(_RESUME_VARIABLES, name)}
    patterns = [_RESUME_VARIABLES, _JOB_VARIABLES]
    # A run id that begins with this job's id was set by us, and not by the user.
    job_id = environ.get("WANDB_RUN_ID", "").rpartition("-")[0]
    if f"/jobs/{job_id}/" in environ.get("COMPUTEAI_ATTEMPT_DIR", ""):
        patterns.append("WANDB_RUN_ID")
    inherited = re.compile("|".join(patterns))
    return {name: value for name, value in without_slurm_variables(environ).items() if not inherited.match(name)}


def run(command: list[str], environ: Mapping[str, str], timeout: float = TIMEOUT) -> str:
    """Run one of Slurm's commands, and return its output. Raise SlurmRefusal or UnreachableError if it fails."""
    return _run(command, environ_for_queries(environ), timeout).stdout


def run_listing(command: list[str], environ: Mapping[str, str], timeout: float = TIMEOUT) -> str:
    """Run a query whose silence about a job means that the job is gone.

    squeue reports a failed look-up of the user as an error, lists no jobs, and exits with 0.
    """
    result = _run(command, environ_for_queries(environ), timeout)
    complaints = [line for line in result.stderr.splitlines() if re.search(r"error:|Invalid user", line)]
    if any(not re.search(_ABOUT_THE_CONFIGURATION, line) for line in complaints):
        raise NoAnswer(f"the answer of {command[0]} may be incomplete", result.stderr.strip())
    return result.stdout


def sbatch(
    script: Path, environ: Mapping[str, str], *flags: str, cwd: str | None = None, part: int = 0
) -> tuple[str, str]:
    """Submit an sbatch file, and return the new job's id and whatever else sbatch said.

    `environ` becomes the job's, unless the site forbids that. A later part of a sweep gets its number as an argument.
    """
    command = ["sbatch", "--parsable", *flags, str(script)]
    if part:
        command.append(str(part))
    result = _run(command, dict(environ), TIMEOUT, cwd)
    slurm_id = parse_submitted_id(result.stdout)
    if slurm_id is None:
        raise NoAnswer("sbatch gave no job id", result.stdout + result.stderr)
    return slurm_id, result.stderr.strip()


def parse_submitted_id(output: str) -> str | None:
    """Return the job id in the output of sbatch. Sites wrap sbatch, and their wrappers print other lines."""
    ids: list[str] = re.findall(r"^(?:Submitted batch job )?(\d+)(?:;\S+| on cluster \S+)?$", output, re.M)
    return ids[-1] if ids else None


def requeues_after_grace(environ: Mapping[str, str]) -> bool:
    """Return whether this release may requeue a preempted job that exits in its grace time."""
    with log.on_error("cannot find Slurm's version, so it is taken to be recent", ComputeAIError):
        return " 22." not in run(["scontrol", "--version"], environ)
    return True


def is_private(complaint: str) -> bool:
    """Return whether Slurm has refused a query because of the site's PrivateData."""
    return "permission denied" in complaint.lower()


def is_in_doubt(status: int, complaint: str) -> bool:
    """Return whether a request that failed may have reached Slurm all the same."""
    if re.search(_NEVER_SENT, complaint):
        return False
    was_killed = status < 0
    return was_killed or re.search(_NO_ANSWER, complaint) is not None


def estimate(script: str, flags: list[str], environ: Mapping[str, str]) -> Estimate | None:
    """Return when Slurm would start this sbatch file, if it says. Raise SlurmRefusal if it would not take the file."""
    answer = _run(["sbatch", "--test-only", *flags], environ_for_queries(environ), 15, stdin=script).stderr
    start = re.search(r"to start at (\d+) ", answer)
    return Estimate(int(start[1]), "Preempts" in answer) if start else None


def estimate_start(flags: list[str], environ: Mapping[str, str]) -> int | None:
    """Return when Slurm would start such a job, or None if it would refuse the job or preempt others for it."""
    try:
        found = estimate("#!/bin/sh\n", flags, environ)
    except SlurmRefusal:
        return None
    return found.start if found and not found.preempts else None


def test_submit(script: str, flags: list[str], environ: Mapping[str, str]) -> None:
    """Raise SlurmRefusal if Slurm would not take this sbatch file. Nothing is submitted."""
    _run(["sbatch", "--test-only", *flags], without_slurm_variables(environ), 15, stdin=script)


def log_command(command: list[str], started: float, outcome: str) -> None:
    """Log a Slurm command that has ended, with how long it took. `started` is from time.monotonic()."""
    if log.is_verbose():
        log.debug("%s: %s after %.3f s", shlex.join(_redact(command)), outcome, time.monotonic() - started)


def _redact(command: list[str]) -> list[str]:
    """Return the command without the values of those options that may hold a secret."""
    words = []
    previous = ""
    for word in command:
        option, equals, _ = word.partition("=")
        if previous in _PRIVATE_OPTIONS:
            words.append("...")
        elif equals and option in _PRIVATE_OPTIONS:
            words.append(f"{option}=...")
        else:
            words.append(word)
        previous = word
    return words


def _run(
    command: list[str], environ: dict[str, str], timeout: float, cwd: str | None = None, stdin: str = ""
) -> "subprocess.CompletedProcess[str]":
    started = time.monotonic()
    try:
        result = subprocess.run(
            command,
            env=environ,
            cwd=cwd,
            input=stdin,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=timeout,
            check=False,
        )
    except (FileNotFoundError, PermissionError) as error:
        log_command(command, started, f"not started ({error.strerror})")
        raise UnreachableError(f"{command[0]} is not on PATH", fix="module load slurm") from None
    except subprocess.TimeoutExpired:
        log_command(command, started, "timed out")
        raise NoAnswer(f"Slurm did not answer {command[0]} within {timeout:.0f} s") from None
    log_command(command, started, f"status {result.returncode}")
    if result.returncode != 0:
        raise _make_error(command, result.returncode, (result.stderr + result.stdout).strip())
    return result


def _make_error(command: list[str], status: int, complaint: str) -> ComputeAIError:
    if re.search(_NEVER_SENT, complaint):
        return UnreachableError("Slurm cannot be reached", complaint, "again in a few minutes")
    if is_in_doubt(status, complaint):
        return NoAnswer(f"Slurm did not answer {command[0]}", complaint)
    # A caller may log this error.
    return SlurmRefusal(f"{shlex.join(_redact(command))} failed with status {status}", complaint)
