"""A job's variables: which of the shell's are stored for `resume`, and which the user may not set."""

import re
from collections.abc import Mapping

from computeai_hpc.cluster.schedulers.slurm import commands
from computeai_hpc.errors import InputError
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.spec.launchers import LAUNCHERS
from computeai_hpc.storage.workspace.records import JobRecord

# These belong to one login, and would mislead a later job.
_OF_ONE_LOGIN = re.compile(r"(SSH|XDG|KRB5|TMUX|DBUS|SLURM|COMPUTEAI).*|DISPLAY|XAUTHORITY|TMPDIR|STY|HOSTNAME", re.I)
_SECRET = re.compile(
    r"secret|passw|passphrase|credential|cookie|auth(?!or(?!i))|jwt|webhook|_(pat|pass|pwd|dsn)$", re.I
)
_SECRET_UNLESS_A_NUMBER = re.compile(r"token(?!i[sz])|key(?!point|word|frame|board|map)", re.I)
_COUNTS_TOKENS = re.compile(r"tokens|token_id", re.I)
_NUMBER = re.compile(r"-?\d{1,5}(\.\d{1,7})?([kmb]|e-?\d{1,2})?|true|false|", re.I)
_URL_WITH_A_LOGIN = re.compile(r"://[^/\s]*@")
_NOT_TEXT = re.compile(r"[\ud800-\udfff]")

_OF_THE_RANK = (
    "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "NODE_RANK", "GROUP_RANK", "GROUP_WORLD_SIZE",
)  # fmt: skip
_OF_THE_JOB = (
    "USER_WORKSPACE", "PWD", "TORCHELASTIC_RUN_ID", "resume_epoch", "COMPUTEAI_ATTEMPT", "COMPUTEAI_ATTEMPT_DIR",
    "COMPUTEAI_JOB_ID", "COMPUTEAI_PROJECT", "COMPUTEAI_FROZEN", "COMPUTEAI_RESUME_CHECKPOINT",
    "COMPUTEAI_RESUME_EPOCH", "COMPUTEAI_HAS_GPUS", "COMPUTEAI_RANK", "COMPUTEAI_RANKS", "COMPUTEAI_LOOK",
)  # fmt: skip
_ANOTHER_NAME = "another name for your variable"
# We set each of these variables. Its value here says what the user can use instead.
_OURS = {
    "CHECKPOINT_DIR": "--checkpoint-dir, with that folder given to the script",
    "JOB_OUTPUT_DIR": _ANOTHER_NAME,
    "DATASET_DIR": f"--data, or {_ANOTHER_NAME}",
    "CODE_DIR": _ANOTHER_NAME,
    "COMPUTEAI_PROBE": "--no-probe",
    **dict.fromkeys(_OF_THE_RANK, "--ntasks and --nodes"),
    **dict.fromkeys(_OF_THE_JOB, _ANOTHER_NAME),
}
# These say where the user stood and which terminal they had, and mean nothing to a script.
_OF_THE_TERMINAL = (
    r"_|(OLD)?PWD|SHLVL|LINES|COLUMNS|PS\d|PROMPT_COMMAND|LS_COLORS|WINDOW(ID|PATH)?|VSCODE.*"
    r"|(.*_)?(COLOR|I|X)?TERM(INFO|CAP|INAL)?(_.*)?|HIST(FILE|FILESIZE|SIZE|CONTROL|IGNORE|TIMEFORMAT)"
)
_OF_A_SWEEP = ("COMPUTEAI_TASK", "SLURM_ARRAY_TASK_ID", "SLURM_ARRAY_TASK_COUNT")


def for_job(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the shell's variables without those of a Slurm job that the shell may be in."""
    # SBATCH_ACCOUNT and the like are settings here, which are read before they are dropped.
    settings = {name: value for name, value in environ.items() if name.startswith("SBATCH_")}
    return commands.without_job_variables(environ) | settings


def is_of_the_terminal(name: str) -> bool:
    """Return whether a variable may differ between any two shells, so that a difference is not worth telling."""
    return re.fullmatch(_OF_THE_TERMINAL, name) is not None


def is_secret(name: str, value: str) -> bool:
    """Return whether a variable looks like a secret, by its name or by a login in its value."""
    if _SECRET.search(name) or _URL_WITH_A_LOGIN.search(value):
        return True
    is_count = value.isdecimal() and len(value) < 15
    if is_count and _COUNTS_TOKENS.search(name):
        return False
    return bool(_SECRET_UNLESS_A_NUMBER.search(name)) and not _NUMBER.fullmatch(value)


def to_store(environ: Mapping[str, str]) -> tuple[dict[str, str], list[str]]:
    """Return the variables to store, and the names of the secrets that are left out."""
    stored = {}
    secrets = []
    for name, value in environ.items():
        if _OF_ONE_LOGIN.fullmatch(name) or _NOT_TEXT.search(name + value):
            continue
        if is_secret(name, value):
            secrets.append(name)
        else:
            stored[name] = value
    return stored, sorted(secrets)


def notes_on_secrets(job: JobRecord, environ: Mapping[str, str]) -> list[str]:
    """Return notes on which secrets a resumed job takes from the present shell, and which it goes without."""
    present = [name for name in job.secrets if name in environ]
    missing = [name for name in job.secrets if name not in environ]
    notes = []
    if present:
        notes.append(f"Secrets are not stored, so these come from this shell: {', '.join(present)}.")
    if missing:
        notes.append(f"Secrets are not stored, and this shell lacks some that the job had: {', '.join(missing)}.")
    return notes


def refuse_our_names(spec: JobSpec) -> None:
    """Refuse an --env for a variable that we set."""
    ours = dict(_OURS)
    if spec.model:
        ours["MODEL_PATH"] = "leave out --model"
    if spec.sweep or spec.sweep_file or spec.array:
        ours |= dict.fromkeys(_OF_A_SWEEP, "--array")
    if spec.launcher in LAUNCHERS:
        ours |= dict.fromkeys(LAUNCHERS[spec.launcher].reserved_variables, "--launcher none")
    clashes = ours.keys() & (spec.env or {})
    if clashes:
        name = min(clashes)
        raise InputError(f"--env cannot set {name}", "Every job gets its own value of that variable.", ours[name])
