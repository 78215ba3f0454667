"""Run Slurm's commands, and tell a refusal from a cluster that does not answer."""

import re
import shlex
import subprocess
from collections.abc import Mapping
from pathlib import Path

from computeai_hpc.errors import ComputeAIError, UnreachableError

# These say how to reach the cluster; other SLURM_* variables describe some job, or change a command's output.
_CONNECTION = {"SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS"}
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
_NEVER_SENT = r"connect failure|Could not establish a configuration|Connection refused|Unable to resolve"
_NO_ANSWER = (
    r"Unable to contact slurm controller|timed out|Zero Bytes were transmitted|Connection reset"
    r"|Communication (connection|shutdown) failure|Message (send|receive) failure|Unexpected message received"
    r"|Protocol authentication error|in standby mode|Transport endpoint is not connected"
)
# At some sites every command says this, and answers in full.
_ABOUT_THE_CONFIGURATION = r"(?i)\.conf\b|ignor(ed|ing)|deprecated|defunct|unrecognized key|specified more than once"
_RESUME = r"COMPUTEAI_RESUME_|resume_epoch$"
_OF_A_JOB = (
    r"(CUDA|ROCR|HIP)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK|PMIX?_|PET_|TORCHELASTIC_"
    r"|COMPUTEAI_(ATTEMPT|PROJECT|FROZEN|TASK|JOB_ID|RANK|LOOK|RAY_)|JAX_(COORDINATOR_ADDRESS|LOCAL_DEVICE_IDS)"
    r"|RAY_(ADDRESS|AUTH_TOKEN_PATH)$|MASTER_(ADDR|PORT)$|((LOCAL|NODE|GROUP)_)?(RANK|WORLD_SIZE)$"
)
PLAIN_OUTPUT = {"SLURM_TIME_FORMAT": "%s", "SLURM_BITSTR_LEN": "0"}
TIMEOUT = 60


class SlurmRefusal(ComputeAIError):
    """Slurm answered, and said no."""


class NoAnswer(UnreachableError):
    """The request may or may not have reached Slurm."""


def without_slurm_variables(environ: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value for name, value in environ.items() if name in _CONNECTION or not name.startswith(_SLURM_PREFIXES)
    }


def on_cluster(environ: Mapping[str, str], name: str | None) -> dict[str, str]:
    """Return the variables with which Slurm's commands go to this cluster, or with None to the machine's own."""
    others = {key: value for key, value in environ.items() if key not in ("SLURM_CLUSTERS", "SBATCH_CLUSTERS")}
    return others | {"SLURM_CLUSTERS": name} if name else others


def cluster_flags(environ: Mapping[str, str]) -> list[str]:
    """Return the same as a flag, for the commands that do not read the variable."""
    return [f"--clusters={environ['SLURM_CLUSTERS']}"] if environ.get("SLURM_CLUSTERS") else []


def without_job_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """For a submit from inside a job, whose ranks, GPUs and resume point are not the new job's."""
    if not environ.keys() & {"SLURM_JOB_ID", "COMPUTEAI_ATTEMPT"}:
        return {name: value for name, value in environ.items() if not re.match(_RESUME, name)}
    job_id = environ.get("WANDB_RUN_ID", "").rpartition("-")[0]
    ours = f"/jobs/{job_id}/" in environ.get("COMPUTEAI_ATTEMPT_DIR", "")
    inherited = re.compile(f"{_RESUME}|{_OF_A_JOB}" + "|WANDB_RUN_ID" * ours)
    return {name: value for name, value in without_slurm_variables(environ).items() if not inherited.match(name)}


def run(command: list[str], environ: Mapping[str, str], timeout: float = TIMEOUT) -> str:
    return _run(command, without_slurm_variables(environ) | PLAIN_OUTPUT, timeout).stdout


def listing(command: list[str], environ: Mapping[str, str], timeout: float = TIMEOUT) -> str:
    """Run a query whose silence about a job means that the job is gone.

    squeue reports a failed look-up of the user as an error, lists no jobs, and exits with 0.
    """
    result = _run(command, without_slurm_variables(environ) | PLAIN_OUTPUT, timeout)
    complaints = [line for line in result.stderr.splitlines() if re.search(r"error:|Invalid user", line)]
    if any(not re.search(_ABOUT_THE_CONFIGURATION, line) for line in complaints):
        raise NoAnswer(f"the answer of {command[0]} may be incomplete", result.stderr.strip())
    return result.stdout


def sbatch(
    script: Path, environ: Mapping[str, str], *flags: str, cwd: str | None = None, part: int = 0
) -> tuple[str, str]:
    """The new job's id, and whatever else sbatch said. `environ` becomes the job's, unless the site forbids that."""
    result = _run(["sbatch", "--parsable", *flags, str(script), *[str(part)] * bool(part)], dict(environ), TIMEOUT, cwd)
    if (slurm_id := submitted_id(result.stdout)) is None:
        raise NoAnswer("sbatch gave no job id", result.stdout + result.stderr)
    return slurm_id, result.stderr.strip()


def submitted_id(output: str) -> str | None:
    # Sites wrap sbatch, and their wrappers talk.
    ids: list[str] = re.findall(r"^(?:Submitted batch job )?(\d+)(?:;\S+| on cluster \S+)?$", output, re.M)
    return ids[-1] if ids else None


def requeues_after_grace(environ: Mapping[str, str]) -> bool:
    """Whether this release may requeue a preempted job that exits in its grace time."""
    try:
        return " 22." not in run(["scontrol", "--version"], environ)
    except ComputeAIError:
        return True


def is_private(said: str) -> bool:
    """Whether a refusal is the work of PrivateData."""
    return "permission denied" in said.lower()


def is_in_doubt(status: int, said: str) -> bool:
    """Whether a request that failed may have reached Slurm all the same."""
    return not re.search(_NEVER_SENT, said) and (status < 0 or re.search(_NO_ANSWER, said) is not None)


def estimate_start(flags: list[str], environ: Mapping[str, str]) -> int | None:
    """When Slurm would start such a job. None if it would refuse it, or preempt others for it."""
    environ = without_slurm_variables(environ) | PLAIN_OUTPUT
    try:
        said = _run(["sbatch", "--test-only", *flags, "--wrap=true"], environ, 20).stderr
    except SlurmRefusal:
        return None
    start = re.search(r"to start at (\d+) ", said)
    return int(start[1]) if start and "Preempts" not in said else None


def test_submit(script: str, flags: list[str], environ: Mapping[str, str]) -> None:
    """Raise SlurmRefusal if Slurm would not take this sbatch file. Nothing is submitted."""
    _run(["sbatch", "--test-only", *flags], without_slurm_variables(environ), 15, text=script)


def _run(
    command: list[str], environ: dict[str, str], timeout: float, cwd: str | None = None, text: str = ""
) -> "subprocess.CompletedProcess[str]":
    try:
        result = subprocess.run(
            command,
            env=environ,
            cwd=cwd,
            input=text,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=timeout,
            check=False,
        )
    except (FileNotFoundError, PermissionError):
        raise UnreachableError(f"{command[0]} is not on PATH", fix="module load slurm") from None
    except subprocess.TimeoutExpired:
        raise NoAnswer(f"Slurm did not answer {command[0]} within {timeout:.0f} s") from None
    if result.returncode == 0:
        return result
    said = (result.stderr + result.stdout).strip()
    if re.search(_NEVER_SENT, said):
        raise UnreachableError("Slurm cannot be reached", said, "again in a few minutes")
    if is_in_doubt(result.returncode, said):
        raise NoAnswer(f"Slurm did not answer {command[0]}", said)
    raise SlurmRefusal(f"{shlex.join(command)} failed with status {result.returncode}", said)
