"""Change a waiting job with `scontrol update`, which keeps the job's id and its age in the queue."""

import re
from collections.abc import Collection, Mapping
from itertools import groupby

from computeai_hpc.cluster.schedulers.slurm import commands
from computeai_hpc.cluster.schedulers.slurm.directives import find_value
from computeai_hpc.spec.tasks import TaskSet

Flags = dict[str, str]  # These are sbatch's flags, by their long names.
Fields = dict[str, str]  # These are a job's fields, by the names that `scontrol update` takes.

# sbatch copies other flags, such as --gpus-per-node, into the job's variables, where srun would find the old value.
# After a change of --gres, Slurm 22.05 looks for a node with both the old and the new type of GPU.
_FIELD_OF_FLAG = {
    "partition": "Partition",
    "account": "Account",
    "qos": "QOS",
    "constraint": "Features",
    "exclude": "ExcNodeList",
    "time": "TimeLimit",
    "time-min": "TimeMin",
    "cpus-per-task": "CPUsPerTask",
    "mem": "MinMemoryNode",
    "mem-per-cpu": "MinMemoryCPU",
}
_MEMORY_FIELDS = {"MinMemoryNode", "MinMemoryCPU"}
_CLEARED = {"Features": "", "ExcNodeList": "", "TimeMin": "0"}  # Only these fields can be taken back.
_SHOWN_AS = {"CPUsPerTask": "CPUs/Task"}
_NOT_WAITING = r"no longer pending|already finished|Invalid job id"


def split_components(directives: list[str]) -> list[Flags]:
    """Return the flags of each component of a heterogeneous job, or else those of the whole job."""
    components = []
    for is_separator, group in groupby(directives, key=lambda line: line == "hetjob"):
        if not is_separator:
            lines = list(group)
            names = [line.removeprefix("--").partition("=")[0] for line in lines]
            components.append({name: find_value(lines, name) for name in names})
    return components


def list_changed(before: Flags, after: Flags) -> list[str]:
    """Return the names of the flags that differ."""
    return [name for name in before | after if before.get(name) != after.get(name)]


def find_fixed(before: Flags, after: Flags) -> str | None:
    """Return a flag that differs in a way that Slurm cannot apply to a job that it already has."""
    has_memory = "mem" in after or "mem-per-cpu" in after
    for name in list_changed(before, after):
        field = _FIELD_OF_FLAG.get(name)
        can_go = field in _CLEARED or (field in _MEMORY_FIELDS and has_memory)
        if field is None or (name not in after and not can_go):
            return name
    return None


def make_fields(before: Flags, after: Flags, also: Collection[str] = ()) -> Fields:
    """Return the fields that turn the flags `before` into those `after`. Flags in `also` count as changed."""
    fields = {}
    for name in [*list_changed(before, after), *(name for name in also if name in _FIELD_OF_FLAG and name in after)]:
        field = _FIELD_OF_FLAG[name]
        if name in after:
            fields[field] = _spell_value(field, after[name])
        elif field in _CLEARED:
            fields[field] = _CLEARED[field]
    if "time-min" in after and fields.keys() & {"TimeLimit", "TimeMin"}:
        # Between its slices, a job has other limits than its sbatch file says.
        fields |= {"TimeLimit": after["time"], "TimeMin": after["time-min"]}
    if "CPUsPerTask" in fields:
        # Slurm worked these out at the submit, and does not do so again.
        cpus = int(fields["CPUsPerTask"])
        ranks_per_node = int(after.get("ntasks-per-node", 1))
        ranks = int(after.get("ntasks", 0)) or ranks_per_node * int(after.get("nodes", 1))
        fields |= {"MinCPUsNode": str(cpus * ranks_per_node), "NumCPUs": str(cpus * ranks)}
    return fields


def _spell_value(field: str, value: str) -> str:
    """Return a value as scontrol reads it. In some releases it takes memory only as a number of megabytes."""
    size = re.fullmatch(r"([\d.]+)([MGT])", value)
    if field not in _MEMORY_FIELDS or size is None:
        return value
    return str(round(float(size[1]) * 1024 ** "MGT".index(size[2])))


def read_fields(slurm_id: str, environ: Mapping[str, str]) -> Fields:
    """Return the fields that a job has now, which the site's filter may have made different from its flags."""
    return parse_fields(commands.run(["scontrol", "--oneliner", "show", "job", slurm_id], environ))


def parse_fields(output: str) -> Fields:
    """Return those fields of the first job in the output of `scontrol show job` that an update may change."""
    line = output.strip().partition("\n")[0]
    fields = {}
    for field in (*_FIELD_OF_FLAG.values(), "MinCPUsNode", "NumCPUs"):
        shown = re.search(rf" {_SHOWN_AS.get(field, field)}=(\S+)", line)
        if shown and shown[1] not in ("(null)", "N/A"):
            fields[field] = _spell_value(field, shown[1])
    return _CLEARED | fields


def choose_undoing(present: Fields, changes: Fields) -> Fields:
    """Return the fields that put a job back as it is at present, once these changes have been made."""
    names = set(changes)
    if names & _MEMORY_FIELDS:
        names |= _MEMORY_FIELDS
    return {name: value for name, value in present.items() if name in names}


def change(slurm_ids: list[str], present: Fields, changes: Fields, environ: Mapping[str, str]) -> list[str]:
    """Change one job, or some elements of one array. Return those that were left alone because they no longer wait.

    Slurm applies the fields one by one, so a job may be partly changed after a SlurmRefusal.
    """
    # Slurm would cut the limit of a job that has just started. It first refuses this field for such a job.
    guard = {"CPUsPerTask": present.get("CPUsPerTask", "1")}
    words = [f"{name}={value}" for name, value in (guard | changes).items()]
    try:
        commands.run(["scontrol", "update", f"JobId={_join_ids(slurm_ids)}", *words], environ)
    except commands.SlurmRefusal as refusal:
        started = list_not_waiting(slurm_ids, refusal.detail)
        if started is None:
            raise
        return started
    return []


def _join_ids(slurm_ids: list[str]) -> str:
    """Return one id, or an array's elements as ranges. scontrol takes no steps."""
    if len(slurm_ids) == 1:
        return slurm_ids[0]
    array_id = slurm_ids[0].partition("_")[0]
    ranges = []
    for start, stop, step in TaskSet.from_numbers(int(slurm_id.partition("_")[2]) for slurm_id in slurm_ids).runs:
        if step == 1:
            ranges.append(f"{start}-{stop - 1}")
        else:
            ranges += map(str, range(start, stop, step))
    return f"{array_id}_[{','.join(ranges)}]"


def list_not_waiting(slurm_ids: list[str], complaint: str) -> list[str] | None:
    """Return the jobs of which scontrol says that they no longer wait, or None if it has any other complaint."""
    found: list[str] = []
    # For an array, scontrol also lists the elements that it has changed.
    lines = [line for line in complaint.splitlines() if not re.search(r": (No error|Success)$|^scontrol: ", line)]
    for line in lines:
        if not re.search(_NOT_WAITING, line):
            return None
        elements = re.match(r"(\d+)_\[?([\d,:-]+)\]?: ", line)
        if elements is None:
            return slurm_ids
        found += [f"{elements[1]}_{element}" for element in TaskSet.parse(elements[2])]
    return found if lines else None
