"""Ask squeue and sacct about jobs, always for explicit fields."""

import os
import pwd
import re
from collections.abc import Iterator, Mapping

import msgspec

from computeai_hpc.cluster.schedulers.slurm import commands, states, tres
from computeai_hpc.common.units import slurm_seconds
from computeai_hpc.spec.tasks import Runs, TaskSet

# The name is last, because it is the likeliest to hold the separator.
_FIELDS = (
    "JobArrayID", "JobID", "State", "RestartCnt", "SubmitTime", "StartTime", "EndTime", "PreemptTime", "TimeUsed",
    "TimeLeft", "TimeLimit", "tres-alloc", "BatchHost", "Reason", "Command", "STDOUT", "Name",
)  # fmt: skip
_SEPARATOR = "|~"
_SQUEUE = ["squeue", "--noheader", "--all"]
_IDS_IN_ONE_CALL = 10_000  # One argument of a command holds 128 KB.


class QueueEntry(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One line of squeue: a job, an element of an array, or the elements that wait together."""

    id: str  # It is ARRAY_N for an element, and ARRAY_* for the elements that Slurm keeps as one record.
    state: str
    elements: Runs | None = None  # Those of ARRAY_*.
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
    def array_id(self) -> str:
        """Return the id of the whole array, or the job's id if it is in no array."""
        return self.id.partition("_")[0]

    @property
    def is_live(self) -> bool:
        """Return whether the job has not ended."""
        return not states.has_ended(self.state)

    @property
    def count(self) -> int:
        """Return the number of jobs or elements that the entry stands for."""
        return len(TaskSet(self.elements)) if self.elements else 1

    @property
    def ids(self) -> Iterator[str]:
        """Return the id of each job or element that the entry stands for."""
        if not self.elements:
            return iter([self.id])
        array_id = self.array_id
        return (f"{array_id}_{element}" for element in TaskSet(self.elements))


class TeamJob(msgspec.Struct, frozen=True, kw_only=True):
    """A job of any member of a project, with the fields that every report of a job has."""

    name: str
    state: str
    slurm_ids: list[str]
    attempts: tuple[()] = ()  # Only the job's owner can read its attempts.
    user: str
    project: str
    gpus: int
    seconds: int
    reason: str


def my_jobs(environ: Mapping[str, str]) -> list[QueueEntry]:
    """Return all of the user's jobs that the controller still remembers."""
    command = [*_SQUEUE, "--states=all", _format_flag(_FIELDS), f"--user={os.getuid()}"]
    return parse(commands.run_listing(command, environ))


def one_job(slurm_id: str, environ: Mapping[str, str], timeout: float) -> QueueEntry | None:
    """Return the entry of one job or element."""
    command = [*_SQUEUE, "--states=all", _format_flag(_FIELDS), "--array", f"--jobs={slurm_id}"]
    entries = parse(commands.run(command, environ, timeout))
    return next((entry for entry in entries if entry.id == slurm_id), None)


def accounted_states(slurm_ids: list[str], environ: Mapping[str, str]) -> dict[str, str]:
    """Return the state of each job's latest run. Asking for an array gives the state of each of its elements."""
    command = ["sacct", "--noheader", "--parsable2", "--allocations", "--format=JobID,State"]
    command += commands.cluster_flags(environ)
    output = ""
    for start in range(0, len(slurm_ids), _IDS_IN_ONE_CALL):
        batch = ",".join(slurm_ids[start : start + _IDS_IN_ONE_CALL])
        output += commands.run([*command, f"--jobs={batch}"], environ, timeout=20)
    found: dict[str, str] = {}
    for line in output.splitlines():
        # A heterogeneous job goes by its first component, which is ID+0.
        printed_id, _, state = line.replace("+0|", "|", 1).partition("|")
        if "+" in printed_id:
            continue
        slurm_id, elements = _parse_id(printed_id)
        found |= dict.fromkeys(QueueEntry(id=slurm_id, elements=elements, state=state).ids, state)
    return found


def dependents(slurm_id: str, environ: Mapping[str, str]) -> dict[str, str]:
    """Return the user's waiting jobs that depend on this one, each with its --dependency."""
    command = [*_SQUEUE, "--states=PD", f"--user={os.getuid()}", "--Format=ArrayJobID:|,Dependency:"]
    found = {}
    for line in commands.run_listing(command, environ).splitlines():
        # squeue adds "(unfulfilled)" to a condition, and "_*" to an array's id.
        waiting_id, _, dependency = re.sub(r"\(\w+\)|_\*", "", line).strip().partition("|")
        if slurm_id in re.split("[:,?+]", dependency):
            found[waiting_id] = dependency
    return found


def query_account_jobs(accounts: list[str], environ: Mapping[str, str]) -> list[TeamJob]:
    """Return everybody's jobs that wait or run in these accounts."""
    fields = ("JobArrayID", "UserName", "Account", "State", "TimeUsed", "tres-alloc", "Reason", "Name")
    command = [*_SQUEUE, f"--account={','.join(accounts)}", _format_flag(fields)]
    return [_make_team_job(row) for row in _parse_rows(commands.run(command, environ), fields)]


def excluded_nodes(slurm_id: str, environ: Mapping[str, str], timeout: float) -> str:
    """Return the nodes that a job excludes, by its own options or by the site's filter."""
    command = [*_SQUEUE, "--states=all", f"--jobs={slurm_id}", "--format=%x"]
    node_lists = commands.run(command, environ, timeout).split()
    if not node_lists or node_lists[0] == "(null)":
        return ""
    return node_lists[0]


def parse(output: str) -> list[QueueEntry]:
    """Parse the output of squeue. A heterogeneous job goes by its first component, and the others are left out."""
    entries = []
    for row in _parse_rows(output, _FIELDS):
        printed_id, _, component = row["JobArrayID"].partition("+")
        if not component.strip("0"):
            entry = _make_entry(printed_id, row)
            entries.append(msgspec.structs.replace(entry, output=_locate_log(entry)))
    return entries


def strip_arguments(command: str) -> str:
    """Return the path of one of our sbatch files without its arguments, which some releases of Slurm add."""
    return re.sub(r"(/requests/\d+\.sbatch) .*", r"\1", command, count=1, flags=re.S)


def _format_flag(fields: tuple[str, ...]) -> str:
    return "--Format=" + ",".join(f"{name}:{_SEPARATOR}" for name in fields)


def _parse_rows(output: str, fields: tuple[str, ...]) -> Iterator[dict[str, str]]:
    for line in output.split("\n"):
        values = line.removesuffix(_SEPARATOR).split(_SEPARATOR, len(fields) - 1)
        if len(values) == len(fields):
            yield dict(zip(fields, values, strict=True))


def _parse_id(text: str) -> tuple[str, Runs | None]:
    """Turn an id such as 7_[1-9%2] into 7_* and its elements. Any other id has no elements."""
    several = re.fullmatch(r"(\d+)_\[([\d,:-]+)(%\d+)?\]", text)
    if several is None:
        return text, None
    return f"{several[1]}_*", TaskSet.parse(several[2]).runs


def _parse_number(text: str) -> int | None:
    return int(text) if text.isdecimal() else None


def _make_entry(printed_id: str, row: dict[str, str]) -> QueueEntry:
    slurm_id, elements = _parse_id(printed_id)
    gpus = re.search(r"gres/gpu=(\d+)", row["tres-alloc"])
    reason = row["Reason"]
    if elements:
        # squeue takes requeued elements back into their array's record, and adds their reasons to its own.
        reason = re.sub(r"(,[A-Z][A-Za-z]+)+$", "", reason)
    return QueueEntry(
        id=slurm_id,
        elements=elements,
        own_id=row["JobID"],
        name=row["Name"],
        state=row["State"],
        restarts=_parse_number(row["RestartCnt"]) or 0,
        submit_time=_parse_number(row["SubmitTime"]),
        start_time=_parse_number(row["StartTime"]),
        end_time=_parse_number(row["EndTime"]),
        preempt_time=_parse_number(row["PreemptTime"]),
        seconds_used=slurm_seconds(row["TimeUsed"]) or 0,
        seconds_left=slurm_seconds(row["TimeLeft"]),
        limit=slurm_seconds(row["TimeLimit"]),
        gpus=int(gpus[1]) if gpus else 0,
        batch_host="" if row["BatchHost"] == "n/a" else row["BatchHost"],
        reason="" if reason == "None" else reason,
        script=strip_arguments(row["Command"]),
        output=row["STDOUT"],
    )


def _locate_log(entry: QueueEntry) -> str:
    """Fill in the pattern of a job's output, such as slurm-%j.out. A job that has not started has no log yet."""
    if not entry.batch_host or not entry.output.startswith("/"):
        return ""
    array_id, _, element = entry.id.partition("_")
    numbers = {"j": entry.own_id, "A": array_id, "a": element}
    texts = {"%": "%", "x": entry.name, "N": entry.batch_host}

    def fill(match: re.Match[str]) -> str:
        width, letter = match.groups()
        if letter == "u":
            return pwd.getpwuid(os.getuid()).pw_name
        if letter in numbers:
            return numbers[letter].zfill(int(width or 0))
        return texts[letter]

    return re.sub(r"%(\d?)([%jAaxuN])", fill, entry.output)


def _make_team_job(row: dict[str, str]) -> TeamJob:
    return TeamJob(
        name=row["Name"],
        state="PENDING" if row["State"] == "PENDING" else "RUNNING",
        slurm_ids=[row["JobArrayID"]],
        user=row["UserName"],
        project=row["Account"],
        gpus=int(tres.parse(row["tres-alloc"]).get("gpu", 0)),
        seconds=slurm_seconds(row["TimeUsed"]) or 0,
        reason="" if row["Reason"] == "None" else row["Reason"],
    )
