"""Plan a search: the random values of --trials, the goal, and what stops its trials."""

import math
import re
import sys
from importlib.util import find_spec

import msgspec
from msgspec.structs import replace

from computeai_hpc.common import extras
from computeai_hpc.common.units import format_duration, parse_duration
from computeai_hpc.errors import InputError, nearest
from computeai_hpc.spec import goals
from computeai_hpc.spec import sweep as parameters
from computeai_hpc.spec.arrays import Sweep
from computeai_hpc.spec.goals import Goal
from computeai_hpc.spec.job import JobSpec, flag
from computeai_hpc.spec.plan import Resources
from computeai_hpc.spec.search import RANDOM, SAMPLERS, Draws, StopRules
from computeai_hpc.spec.tasks import TaskSet
from computeai_hpc.storage.workspace.history import JobRecords
from computeai_hpc.storage.workspace.layout import JobFolder

MOST_TRIALS = 10_000  # Each trial lists what the others have recorded.
_ROUNDS = 5  # A sampler's trials run in at least so many rounds, or all would start before any had a result.
_SMALLEST_BUDGET = 10  # This is in seconds for each GPU of one task.
FOR_TRIALS = ("trials", "sampler", "sweep_seed")
FOR_SWEEPS = ("max_parallel", "pack", "tasks_per_gpu", "stop_early", "stop_after", "budget")


def drop_needless_defaults(spec: JobSpec, typed: JobSpec) -> JobSpec:
    """Leave out the defaults for sweeps or for trials, if the job has none. What the user has typed stays."""
    needless: list[str] = []
    if not spec.trials or not spec.sweep:
        needless += FOR_TRIALS
    if not (spec.sweep or spec.sweep_file or spec.array):
        needless += FOR_SWEEPS
    return replace(spec, **{name: getattr(typed, name) for name in needless})


def refuse_without_trials(spec: JobSpec) -> None:
    """Refuse what only a sweep with --trials can have."""
    for name in ("sampler", "sweep_seed"):
        if getattr(spec, name) is not None:
            raise InputError(f"{flag(name)} is for sweeps with --trials", fix="add --trials 20")
    for text in spec.sweep or []:
        if ":" not in text:
            continue
        from computeai_hpc.spec import distributions

        if distributions.is_interval(text):
            raise InputError(f'--sweep "{text}" needs a number of trials to draw', fix="add --trials 20")


def draw_trials(spec: JobSpec) -> tuple[Sweep, bytes]:
    """Return the tasks of a sweep with --trials, and their random values as they are stored."""
    from computeai_hpc.spec import distributions

    trials = spec.trials or 1
    if spec.sweep_file or spec.array or not spec.sweep:
        detail = "It draws the values of each --sweep. A sweep file or an --array has its tasks already."
        raise InputError("--trials needs --sweep, and only that", detail, "--sweep lr=log:1e-5..1e-2")
    _refuse_too_many(trials, "--trials")
    space = list(map(distributions.parse, spec.sweep))
    sampler = _choose_sampler(spec)
    python = None if sampler == RANDOM else sys.executable
    draws = Draws(parameters=spec.sweep, seed=spec.sweep_seed or 0, sampler=sampler, python=python)
    rows = distributions.draw_rows(space, trials, draws.seed)
    sweep = Sweep(tasks=[(0, trials, 1)], columns=[one.name for one in space], draws=draws)
    return sweep, msgspec.json.Encoder().encode_lines(rows)


def _refuse_too_many(tasks: int, option: str) -> None:
    if tasks > MOST_TRIALS:
        raise InputError(f"{tasks:,} tasks are too many for {option}", f"The limit is {MOST_TRIALS:,}.", "fewer tasks")


def _choose_sampler(spec: JobSpec) -> str:
    sampler = (spec.sampler or RANDOM).lower()
    if sampler not in SAMPLERS:
        detail = f"The samplers are: {', '.join(SAMPLERS)}."
        raise InputError(f'there is no sampler "{sampler}"', detail, f"--sampler {nearest(sampler, SAMPLERS) or 'tpe'}")
    if sampler == RANDOM:
        return sampler
    if not spec.goal:
        raise InputError(f"--sampler {sampler} needs a metric to learn from", fix="add --goal val_loss")
    extras.require("optuna", "optuna", f"--sampler {sampler}")
    if sampler == "gp" and not (find_spec("scipy") and find_spec("torch")):
        fix = f"{sys.executable} -m pip install scipy torch, or --sampler tpe"
        raise InputError("--sampler gp needs SciPy and PyTorch where computeai is installed", fix=fix)
    return sampler


def choose_throttle(spec: JobSpec) -> int | None:
    """Return how many trials run at once, if the user has not said."""
    if not spec.trials or (spec.sampler or RANDOM).lower() == RANDOM:
        return None
    side_by_side = spec.tasks_per_gpu or 1
    return math.ceil(spec.trials / _ROUNDS / side_by_side) * side_by_side


def list_odd_choices(draws: Draws) -> dict[str, str]:
    """Return a value that is no plain word for each parameter that has one. A sampler may choose any of them."""
    from computeai_hpc.spec import distributions

    space = map(distributions.parse, draws.parameters)
    axes = [one.axis for one in space if isinstance(one, distributions.Choices)]
    return parameters.odd_values(Sweep(tasks=[], axes=axes), [])


def plan_goal(spec: JobSpec) -> Goal | None:
    if not spec.goal:
        return None
    return goals.parse_goal(spec.goal.strip(), "--goal")._replace(is_exact=True)


def plan_stopping(spec: JobSpec, sweep: Sweep | None, asked: Resources, job: JobFolder) -> StopRules:
    """Return what stops the job's tasks."""
    tasks = len(TaskSet(sweep.tasks)) if sweep else 0
    stops_early = bool(spec.stop_after) if spec.stop_early is None else spec.stop_early
    for option, is_given in (("--stop-early", stops_early), ("--budget", spec.budget)):
        if is_given and not tasks:
            raise InputError(f"{option} is for sweeps", fix="add --sweep, --sweep-file or --array")
        if is_given:
            _refuse_too_many(tasks, option)
    if stops_early and not spec.goal:
        raise InputError("--stop-early needs a metric to compare the tasks by", fix="add --goal val_loss")
    rules = StopRules(stop_early=stops_early, stop_after=spec.stop_after)
    if not spec.budget:
        return rules
    unclaimed = _count_unclaimed(job)
    budget = _plan_budget(spec.budget, asked, unclaimed + job.search.count_spent())
    return replace(rules, budget=budget, unclaimed=unclaimed)


def _count_unclaimed(job: JobFolder) -> float:
    """Return the GPU seconds of a resumed sweep's attempts that ran without a budget."""
    if not job.tasks.exists():
        return 0
    seconds = 0.0
    for task in JobRecords(job).task_records():
        for attempt in task.attempts:
            plan = task.submissions[attempt.started.request].plan
            if not plan.stopping.budget:
                seconds += attempt.seconds * plan.allocation.gpus / plan.tasks_per_gpu
    return seconds


def _plan_budget(text: str, asked: Resources, spent: float) -> int:
    """Return the GPU seconds of --budget. A bare number is hours, as an allocation's GPU time is."""
    is_bare = re.fullmatch(r"[\d.]+", text.strip())
    budget = parse_duration(f"{text.strip()}h" if is_bare else text, "--budget")
    if not asked.gpus:
        raise InputError("--budget counts GPU hours, and the tasks have no whole GPU", fix="add --gpus 1")
    if budget - spent >= _SMALLEST_BUDGET * asked.gpus:
        return budget
    detail = "It is the total of all the sweep's submissions."
    if spent:
        detail = f"The sweep has used {format_duration(spent)} of GPU time, which counts towards it."
    fix = f"--budget {format_duration(2 * max(spent, budget, _SMALLEST_BUDGET * asked.gpus))}"
    raise InputError(f"--budget {text} leaves too little to start a task", detail, fix)
