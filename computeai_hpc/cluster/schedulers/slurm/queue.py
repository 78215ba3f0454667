"""Ask squeue and sacct about jobs, always for explicit fields."""

import os
import pwd
import re
from collections.abc import Iterator, Mapping

import msgspec

from computeai_hpc.cluster.schedulers.slurm import commands, tres
from computeai_hpc.common.units import slurm_seconds
from computeai_hpc.spec.tasks import Runs, TaskSet

# The name is last, because it is the likeliest to hold the separator.
_FIELDS = (
    "JobArrayID", "JobID", "State", "RestartCnt", "SubmitTime", "StartTime", "EndTime", "PreemptTime", "TimeUsed",
    "TimeLeft", "TimeLimit", "tres-alloc", "BatchHost", "Reason", "Command", "STDOUT", "Name",
)  # fmt: skip
_SEPARATOR = "|~"


def _format(fields: tuple[str, ...]) -> str:
    return "--Format=" + ",".join(f"{name}:{_SEPARATOR}" for name in fields)


def _rows(output: str, fields: tuple[str, ...]) -> Iterator[dict[str, str]]:
    lines = (line.removesuffix(_SEPARATOR).split(_SEPARATOR, len(fields) - 1) for line in output.split("\n"))
    return (dict(zip(fields, values, strict=True)) for values in lines if len(values) == len(fields))


_SQUEUE = ["squeue", "--noheader", "--all", "--states=all", _format(_FIELDS)]


class QueueEntry(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    id: str  # ARRAY_N for an element, and ARRAY_* for those that Slurm keeps as one record
    state: str
    elements: Runs | None = None  # of ARRAY_*
    own_id: str = ""
    name: str = ""
    restarts: int = 0
    submit_time: int | None = None
    start_time: int | None = None
    end_time: int | None = None
    preempt_time: int | None = None
    seconds_used: int = 0
    seconds_left: int | None = None
    limit: int | None = None
    gpus: int = 0
    batch_host: str = ""
    reason: str = ""
    script: str = ""
    output: str = ""

    @property
    def count(self) -> int:
        return len(TaskSet(self.elements)) if self.elements else 1

    @property
    def ids(self) -> Iterator[str]:
        return (f"{self.id[:-1]}{n}" for n in TaskSet(self.elements)) if self.elements else iter([self.id])


def script_of(command: str) -> str:
    """Some releases add the script's arguments."""
    return re.sub(r"(/requests/\d+\.sbatch) .*", r"\1", command, count=1, flags=re.S)


def _identity(text: str) -> tuple[str, Runs | None]:
    several = re.fullmatch(r"(\d+)_\[([\d,:-]+)(%\d+)?\]", text)
    return (f"{several[1]}_*", TaskSet.parse(several[2]).runs) if several else (text, None)


def with_its_log(entry: QueueEntry) -> QueueEntry:
    """From the pattern of its output to the file, once it has one."""
    array, _, element = entry.id.partition("_")
    values = {"%": "%", "j": entry.own_id, "A": array, "a": element, "x": entry.name, "N": entry.batch_host}

    def fill(match: re.Match[str]) -> str:
        value = pwd.getpwuid(os.getuid()).pw_name if match[2] == "u" else values[match[2]]
        return value.zfill(int(match[1] or 0) if match[2] in "jAa" else 0)

    has_one = entry.batch_host and entry.output.startswith("/")
    return msgspec.structs.replace(entry, output=re.sub(r"%(\d?)([%jAaxuN])", fill, entry.output) if has_one else "")


def _number(text: str) -> int | None:
    return int(text) if text.isdecimal() else None


def parse(output: str) -> list[QueueEntry]:
    entries = []
    for field in _rows(output, _FIELDS):
        gpus = re.search(r"gres/gpu=(\d+)", field["tres-alloc"])
        slurm_id, _, part = field["JobArrayID"].partition("+")
        if part.strip("0"):  # a heterogeneous job goes by its first part
            continue
        slurm_id, elements = _identity(slurm_id)
        # squeue takes requeued elements back into their array's record, and adds their reasons to its own.
        reason = re.sub(r"(,[A-Z][A-Za-z]+)+$", "", field["Reason"]) if elements else field["Reason"]
        entry = QueueEntry(
            id=slurm_id,
            elements=elements,
            own_id=field["JobID"],
            name=field["Name"],
            state=field["State"],
            restarts=_number(field["RestartCnt"]) or 0,
            submit_time=_number(field["SubmitTime"]),
            start_time=_number(field["StartTime"]),
            end_time=_number(field["EndTime"]),
            preempt_time=_number(field["PreemptTime"]),
            seconds_used=slurm_seconds(field["TimeUsed"]) or 0,
            seconds_left=slurm_seconds(field["TimeLeft"]),
            limit=slurm_seconds(field["TimeLimit"]),
            gpus=int(gpus[1]) if gpus else 0,
            batch_host="" if field["BatchHost"] == "n/a" else field["BatchHost"],
            reason="" if reason == "None" else reason,
            script=script_of(field["Command"]),
            output=field["STDOUT"],
        )
        entries.append(with_its_log(entry))
    return entries


def my_jobs(environ: Mapping[str, str]) -> list[QueueEntry]:
    return parse(commands.listing([*_SQUEUE, f"--user={os.getuid()}"], environ))


def one_job(slurm_id: str, environ: Mapping[str, str], timeout: float) -> QueueEntry | None:
    entries = parse(commands.run([*_SQUEUE, "--array", f"--jobs={slurm_id}"], environ, timeout))
    return next((entry for entry in entries if entry.id == slurm_id), None)


def accounted_states(slurm_ids: list[str], environ: Mapping[str, str]) -> dict[str, str]:
    """The state of each job's latest run. An array's own id stands for its elements."""
    command = ["sacct", "--noheader", "--parsable2", "--allocations", "--format=JobID,State"]
    command += commands.cluster_flags(environ)
    states: dict[str, str] = {}
    # One argument holds 128 KB.
    batches = (",".join(slurm_ids[at : at + 10_000]) for at in range(0, len(slurm_ids), 10_000))
    for line in "".join(commands.run([*command, f"--jobs={ids}"], environ, timeout=20) for ids in batches).splitlines():
        slurm_id, _, state = line.replace("+0|", "|", 1).partition("|")
        if "+" in slurm_id:  # a heterogeneous job goes by its first part
            continue
        slurm_id, elements = _identity(slurm_id)
        states |= dict.fromkeys(QueueEntry(id=slurm_id, elements=elements, state=state).ids, state)
    return states


def dependents(slurm_id: str, environ: Mapping[str, str]) -> dict[str, str]:
    """The user's waiting jobs that name this one, each with its --dependency."""
    fields = "--Format=ArrayJobID:|,Dependency:"
    lines = commands.listing(["squeue", "--noheader", "--all", "--states=PD", f"--user={os.getuid()}", fields], environ)
    pairs = (re.sub(r"\(\w+\)|_\*", "", line).strip().partition("|")[::2] for line in lines.splitlines())
    return {job: text for job, text in pairs if slurm_id in re.split("[:,?+]", text)}


class TeamJob(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    state: str
    slurm_ids: list[str]
    attempts: list[object] = []  # known only to its owner
    user: str
    project: str
    gpus: int
    seconds: int
    reason: str


def query_account_jobs(accounts: list[str], environ: Mapping[str, str]) -> list[TeamJob]:
    fields = ("JobArrayID", "UserName", "Account", "State", "TimeUsed", "tres-alloc", "Reason", "Name")
    command = ["squeue", "--noheader", "--all", f"--account={','.join(accounts)}", _format(fields)]
    return [
        TeamJob(
            name=row["Name"],
            state="PENDING" if row["State"] == "PENDING" else "RUNNING",
            slurm_ids=[row["JobArrayID"]],
            user=row["UserName"],
            project=row["Account"],
            gpus=int(tres.parse(row["tres-alloc"]).get("gpu", 0)),
            seconds=slurm_seconds(row["TimeUsed"]) or 0,
            reason="" if row["Reason"] == "None" else row["Reason"],
        )
        for row in _rows(commands.run(command, environ), fields)
    ]


def excluded_nodes(slurm_id: str, environ: Mapping[str, str], timeout: float) -> str:
    """Return the nodes that a job excludes, by its own options or by the site's filter."""
    command = ["squeue", "--noheader", "--all", "--states=all", f"--jobs={slurm_id}", "--format=%x"]
    lists = commands.run(command, environ, timeout).split()
    return "" if not lists or lists[0] == "(null)" else lists[0]
