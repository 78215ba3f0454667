"""Plan a sweep: its tasks, and the arrays that run them within the site's limits."""

import math
from contextlib import suppress
from pathlib import Path

import msgspec

from computeai_hpc.cluster.schedulers.slurm import limits
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common.units import plural
from computeai_hpc.errors import ComputeAIError, InputError
from computeai_hpc.spec import sweep
from computeai_hpc.spec.job import JobSpec, flag, shell_lines
from computeai_hpc.spec.plan import Array, Resources, Sweep
from computeai_hpc.spec.tasks import TaskSet

_LONGEST_ARRAY = 4000  # Slurm takes 4,096 characters, with the throttle
MAX_LOCAL_PARALLEL = 64


def read(spec: JobSpec, folder: Path) -> tuple[Sweep | None, bytes]:
    """With the rows of the sweep file, as they are stored."""
    if spec.array and (spec.sweep or spec.sweep_file):
        raise InputError("--array cannot be used with a sweep, which makes its own", fix="--sweep index=0..9")
    if spec.array:
        return Sweep(tasks=TaskSet.parse(spec.array.partition("%")[0]).runs), b""
    if not spec.sweep and not spec.sweep_file:
        if alone := next((name for name in ("max_parallel", "pack") if getattr(spec, name)), None):
            raise InputError(f"{flag(alone)} is for sweeps", fix="add --sweep, --sweep-file or --array")
        return None, b""
    axes = list(map(sweep.parse_axis, spec.sweep or []))
    columns: list[str] = []
    rows: list[list[str]] = []
    if spec.sweep_file:
        from computeai_hpc.spec import sweep_file

        columns, rows = sweep_file.read(folder / spec.sweep_file, spec.encoding)
    every = Sweep(tasks=[(0, sweep.count(axes, len(rows)), 1)], axes=axes, columns=columns)
    return every, msgspec.json.Encoder().encode_lines(rows)


def with_appended(every: Sweep, spec: JobSpec) -> Sweep:
    if not every.names:
        return every
    texts = [*(spec.command or []), *(spec.env or {}).values()]
    sweep.unplaced(every.names, [*texts, spec.checkpoint_dir or ""])
    in_setup = set[str]().union(*map(sweep.placeholders, shell_lines(spec)))
    appended = [name for name in sweep.unplaced(every.names, texts) if name not in in_setup]
    sweep.check_appending(spec.command or [], appended)
    return msgspec.structs.replace(every, appended=appended)


def check_values(every: Sweep, spec: JobSpec, stored_rows: bytes) -> None:
    """Refuse a value that a shell would run as code, or would not fill in."""
    if not every.columns and not sweep.odd_values(every, []):
        return
    at_risk = sweep.unfit_for_any_text(spec.command or [], ["\n".join(shell_lines(spec))], every.appended)
    if not at_risk:
        return
    odd = sweep.odd_values(every, msgspec.json.Decoder().decode_lines(stored_rows))
    for name in sorted(at_risk & odd.keys()):
        raise InputError(
            f"the value {odd[name][:60]!r} of {{{name}}} would not stay text there",
            "A shell would run it as code, or would not fill it in.",
            f"--env VALUE={{{name}}}, and let the program read that variable",
        )


def _throttle(spec: JobSpec) -> int | None:
    _, percent, number = (spec.array or "").partition("%")
    if percent and not (number.strip().isdecimal() and 0 < int(number) < 10**9):
        raise InputError(f'--array "{spec.array}" has no number after its %', fix="--array 0-9%2")
    return spec.max_parallel or (int(number) if percent else None)


def lay_out(site: Site, spec: JobSpec, tasks: TaskSet, asked: Resources) -> Array:
    throttle = _throttle(spec)
    if not site.scheduler.has_queue:  # each process works through its share
        workers = min(throttle or 1, len(tasks), MAX_LOCAL_PARALLEL)
        return Array(runs=tasks.runs, pack=math.ceil(len(tasks) / workers), part_size=1, max_parallel=workers)
    cluster, pack = site.cluster(), min(spec.pack or 1, len(tasks))
    if cluster.max_array_size == 0:
        raise InputError("this cluster has job arrays turned off", "Its MaxArraySize is 0.", "a job for each task")
    elements = math.ceil(len(tasks) / pack)
    check_room(site, asked, len(tasks), elements)
    # Parts of equal size, so that a throttle divides fairly among them.
    part_size = math.ceil(elements / math.ceil(elements / cluster.max_array_size))
    own_numbers = pack == 1 and tasks[len(tasks) - 1] < cluster.max_array_size and len(str(tasks)) < _LONGEST_ARRAY
    partitions = cluster.partitions_for(asked.partition)
    longest = max((partition.max_seconds or math.inf for partition in partitions), default=math.inf)
    seconds = asked.seconds and int(max(asked.seconds, min(asked.seconds * pack, longest)))
    return Array(
        runs=tasks.runs, pack=pack, part_size=None if own_numbers else part_size, max_parallel=throttle, seconds=seconds
    )


def check_room(site: Site, asked: Resources, tasks: int, elements: int, refused: bool = False) -> None:
    """`refused` says that Slurm has hinted at a limit which the cached facts did not."""
    cluster = site.cluster(max_age=0) if refused or elements >= site.cluster().max_job_count else site.cluster()
    room, whose = cluster.max_job_count - 1, "The cluster holds at most {limit:,} jobs (MaxJobCount)."
    limit: int | None = cluster.max_job_count
    if cluster.enforces_limits and not site.is_watching:
        with suppress(ComputeAIError):  # Slurm has the last word
            if (own := limits.submit_limit(cluster, asked, site.environ)) is not None and own <= room:
                from computeai_hpc.cluster.schedulers.slurm import states

                mine = site.queries.my_jobs(site.environ)
                queued = sum(entry.count for entry in mine if states.translate(entry.state)[1] is None)
                room, limit, whose = own - queued, own, f"You may have {{limit:,}} jobs submitted, and have {queued:,}."
    if elements > room:
        fix = (
            f"--pack {math.ceil(tasks / room)}, which runs that many in turn in each job" if room > 0 else "again later"
        )
        title = f"{plural(elements, 'job')} would be past the site's limit on submitted jobs"
        raise InputError(title, whose.format(limit=limit), fix)


def flags_of_part(array: Array, part: int, earlier: list[str]) -> dict[str, str]:
    """One throttle over several arrays: it is divided among them, and where it is too small they take turns."""
    if not array.max_parallel:
        return {"array": array.indexes(part)}
    lanes = min(array.max_parallel, array.parts)
    share = array.max_parallel // lanes + (part % lanes < array.max_parallel % lanes)
    turn = {"dependency": f"afterany:{earlier[part - lanes]}"} if part >= lanes else {}
    return {"array": f"{array.indexes(part)}%{share}"} | turn
