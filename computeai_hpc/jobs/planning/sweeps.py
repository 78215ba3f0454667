"""Plan a sweep: its tasks, and the arrays that run them within the site's limits."""

import math
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import msgspec

from computeai_hpc.cluster.schedulers.slurm import limits
from computeai_hpc.cluster.schedulers.slurm.discovery import ClusterFacts
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import log
from computeai_hpc.common.units import plural
from computeai_hpc.errors import ComputeAIError, InputError
from computeai_hpc.jobs.planning import search, side_by_side
from computeai_hpc.jobs.planning.shares import find_longest_time
from computeai_hpc.spec import sweep as parameters
from computeai_hpc.spec.arrays import Array, Sweep
from computeai_hpc.spec.job import JobSpec, flag, shell_lines
from computeai_hpc.spec.plan import Resources
from computeai_hpc.spec.tasks import TaskSet

_LONGEST_ARRAY = 4000  # Slurm takes 4,096 characters for --array, including the throttle.
MAX_LOCAL_PARALLEL = 64


def read(spec: JobSpec, folder: Path) -> tuple[Sweep | None, bytes]:
    """Return the job's tasks if it has several, and the rows of its sweep file as they are stored."""
    if spec.trials:
        return search.draw_trials(spec)
    search.refuse_without_trials(spec)
    is_sweep = spec.sweep or spec.sweep_file
    if spec.array and is_sweep:
        raise InputError("--array cannot be used with a sweep, which makes its own array", fix="--sweep index=0..9")
    if spec.array:
        indexes = spec.array.partition("%")[0]
        return Sweep(tasks=TaskSet.parse(indexes).runs), b""
    if is_sweep:
        return _read_parameters(spec, folder)
    for name in ("max_parallel", "pack", "tasks_per_gpu"):
        if getattr(spec, name):
            raise InputError(f"{flag(name)} is for sweeps", fix="add --sweep, --sweep-file or --array")
    return None, b""


def _read_parameters(spec: JobSpec, folder: Path) -> tuple[Sweep, bytes]:
    axes = [parameters.parse_axis(text) for text in spec.sweep or []]
    columns: list[str] = []
    rows: list[list[str]] = []
    if spec.sweep_file:
        from computeai_hpc.spec import sweep_file

        columns, rows = sweep_file.read(folder / spec.sweep_file, spec.encoding)
    count = parameters.count(axes, len(rows))
    return Sweep(tasks=[(0, count, 1)], axes=axes, columns=columns), msgspec.json.Encoder().encode_lines(rows)


def list_task_values(sweep: Sweep, stored_rows: bytes, most: int | None = None) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield the number of each task, or of the first `most` tasks, with the task's value for each placeholder."""
    lines = stored_rows.split(b"\n", most or -1)
    for task in islice(TaskSet(sweep.tasks), most):
        row = []
        if sweep.columns:
            row = msgspec.json.decode(lines[parameters.find_row(sweep, task)])
        yield task, {parameters.TASK: str(task)} | parameters.values(sweep, task, row)


def choose_appended(sweep: Sweep, spec: JobSpec) -> Sweep:
    """Return the sweep with those parameters marked that have no placeholder, and so become options."""
    if not sweep.names:
        return sweep
    command = spec.command or []
    texts = [*command, *(spec.env or {}).values()]
    # A placeholder in --checkpoint-dir must have a parameter too, but gives the script nothing.
    parameters.unplaced(sweep.names, [*texts, spec.checkpoint_dir or ""])
    in_setup = parameters.placeholders(*shell_lines(spec))
    appended = [name for name in parameters.unplaced(sweep.names, texts) if name not in in_setup]
    parameters.check_appending(command, appended)
    return msgspec.structs.replace(sweep, appended=appended)


def note_unpassed(spec: JobSpec) -> list[str]:
    """Return a note for each parameter that only names a folder of outputs, and so never reaches the script."""
    if not spec.sweep:
        return []
    from computeai_hpc.spec import script_arguments

    command = spec.command or []
    paths = [value for key, value in script_arguments.list_values(command) if script_arguments.names_an_output(key)]
    others = [word for word in command if not any(word.endswith(path) for path in paths)]
    passed = parameters.placeholders(*others, *(spec.env or {}).values(), *shell_lines(spec))
    swept = {text.partition("=")[0] for text in spec.sweep}
    # An option such as --output {output} does pass its parameter.
    in_paths = parameters.placeholders(*(path for path in paths if path[1:-1] not in swept))
    return [
        f"{{{name}}} is only a part of a path, so the script does not get it. To pass it, add --{name} {{{name}}}."
        for name in sorted((in_paths & swept) - passed)
    ]


def check_values(sweep: Sweep, spec: JobSpec, stored_rows: bytes) -> None:
    """Refuse a value that a shell would run as code, or would not fill in."""
    if not sweep.columns and not parameters.odd_values(sweep, []):
        return
    setup = "\n".join(shell_lines(spec))
    at_risk = parameters.unfit_for_any_text(spec.command or [], [setup], sweep.appended)
    if not at_risk:
        return
    odd = parameters.odd_values(sweep, msgspec.json.Decoder().decode_lines(stored_rows))
    if sweep.draws:
        odd |= search.list_odd_choices(sweep.draws)
    unsafe = at_risk & odd.keys()
    if unsafe:
        name = min(unsafe)
        raise InputError(
            f"the value {odd[name][:60]!r} of {{{name}}} would not stay text there",
            "A shell would run the value as code, or would not fill it in.",
            f"--env VALUE={{{name}}}, and let the program read that variable",
        )


def _read_throttle(spec: JobSpec) -> int | None:
    """Return how many tasks may run at once, from --max-parallel or else from the % of --array."""
    _, percent, number = (spec.array or "").partition("%")
    if not percent:
        return spec.max_parallel or search.choose_throttle(spec)
    if not (number.strip().isdecimal() and 0 < int(number) < 10**9):
        raise InputError(f'--array "{spec.array}" has no number after its %', fix="--array 0-9%2")
    return spec.max_parallel or int(number)


def plan_array(site: Site, spec: JobSpec, tasks: TaskSet, asked: Resources) -> Array:
    """Divide the tasks among Slurm arrays, or among local processes."""
    throttle = _read_throttle(spec)
    at_once = side_by_side.choose_tasks_per_gpu(spec, asked, len(tasks), throttle)
    if not site.scheduler.has_queue and at_once > 1:
        # Nothing hands out this machine's GPUs, so all tasks share one.
        return Array(runs=tasks.runs, pack=len(tasks), tasks_per_gpu=at_once, part_size=1, max_parallel=at_once)
    if not site.scheduler.has_queue:
        # Each process is a part of its own, and works through its share of the tasks.
        workers = min(throttle or 1, len(tasks), MAX_LOCAL_PARALLEL)
        return Array(runs=tasks.runs, pack=math.ceil(len(tasks) / workers), part_size=1, max_parallel=workers)
    cluster = site.cluster()
    if cluster.max_array_size == 0:
        raise InputError("this cluster has job arrays turned off", "Its MaxArraySize is 0.", "a job for each task")
    pack = min((spec.pack or 1) * at_once, len(tasks))
    elements = math.ceil(len(tasks) / pack)
    check_room(site, asked, math.ceil(len(tasks) / at_once), elements)
    return Array(
        runs=tasks.runs,
        pack=pack,
        tasks_per_gpu=at_once,
        part_size=_choose_part_size(tasks, pack, cluster.max_array_size),
        max_parallel=side_by_side.round_throttle(throttle, at_once, len(tasks)),
        seconds=choose_element_seconds(cluster, asked, math.ceil(pack / at_once)),
    )


def _choose_part_size(tasks: TaskSet, pack: int, max_array_size: int) -> int | None:
    """Return the elements in each array, or None if one array can have the tasks' own numbers as its indexes."""
    last_task = tasks[len(tasks) - 1]
    if pack == 1 and last_task < max_array_size and len(str(tasks)) < _LONGEST_ARRAY:
        return None
    elements = math.ceil(len(tasks) / pack)
    parts = math.ceil(elements / max_array_size)
    # The parts are of equal size, so that a throttle divides fairly among them.
    return math.ceil(elements / parts)


def choose_element_seconds(cluster: ClusterFacts, asked: Resources, turns: int) -> int | None:
    """Return the time for so many tasks in turn, as far as the partition allows more than one task's time."""
    if not asked.seconds:
        return asked.seconds
    # A longer time would shut the job out of some partitions of its list.
    limits = [find_longest_time([partition]) for partition in cluster.partitions_for(asked.partition)]
    longest = min(limits, default=math.inf)
    return int(max(asked.seconds, min(asked.seconds * turns, longest)))


def check_room(site: Site, asked: Resources, turns: int, elements: int, refused: bool = False) -> None:
    """Refuse more array elements than may be submitted now. `turns` is how many there would be without --pack.

    `refused` says that Slurm has hinted at a limit which the cached facts did not show.
    """
    cluster = site.cluster()
    if refused or elements >= cluster.max_job_count:
        cluster = site.cluster(max_age=0)
    room, reason = _measure_room(site, cluster, asked)
    if elements <= room:
        return
    fix = "again later"
    if room > 0:
        fix = f"--pack {math.ceil(turns / room)}, which runs that many in turn in each job"
    raise InputError(f"{plural(elements, 'job')} would be past the site's limit on submitted jobs", reason, fix)


def _measure_room(site: Site, cluster: ClusterFacts, asked: Resources) -> tuple[int, str]:
    """Return how many more jobs may be submitted, and the limit that says so."""
    if cluster.enforces_limits and not site.is_watching:
        with log.on_error("the user's limit on submitted jobs is unknown, so Slurm decides", ComputeAIError):
            own_limit = limits.submit_limit(cluster, asked, site.environ)
            if own_limit is not None and own_limit < cluster.max_job_count:
                queued = _count_queued(site)
                return own_limit - queued, f"You may have {own_limit:,} jobs submitted, and have {queued:,}."
    return cluster.max_job_count - 1, f"The cluster holds at most {cluster.max_job_count:,} jobs (MaxJobCount)."


def _count_queued(site: Site) -> int:
    from computeai_hpc.cluster.schedulers.slurm import states

    count = 0
    for entry in site.queries.my_jobs(site.environ):
        has_ended = states.translate(entry.state)[1] is not None
        if not has_ended:
            count += entry.count
    return count


def flags_of_part(array: Array, part: int, earlier: list[str]) -> dict[str, str]:
    """Return sbatch's flags for one part, given the Slurm ids of the `earlier` parts.

    One throttle is divided among the parts. Where it is less than their number, a part waits for an earlier part.
    """
    if not array.max_parallel:
        return {"array": array.indexes(part)}
    elements = math.ceil(array.max_parallel / array.tasks_per_gpu)
    lanes = min(elements, array.parts)
    share, left_over = divmod(elements, lanes)
    if part % lanes < left_over:
        share += 1
    flags = {"array": f"{array.indexes(part)}%{share}"}
    if part >= lanes:
        flags["dependency"] = f"afterany:{earlier[part - lanes]}"
    return flags
