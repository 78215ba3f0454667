"""Give a trial its values when it starts, from what the other trials have found."""

import subprocess
from pathlib import Path

import msgspec

from computeai_hpc.common import log
from computeai_hpc.errors import ComputeAIError, printable
from computeai_hpc.spec import distributions
from computeai_hpc.spec.distributions import Distribution, Interval
from computeai_hpc.spec.search import Draws
from computeai_hpc.storage.workspace.history import TaskRecords
from computeai_hpc.storage.workspace.records import Outcome
from computeai_hpc.storage.workspace.search import SampledTrial

_SCRIPT = Path(__file__).with_name("ask_optuna.py")
_TIMEOUT = 300
_RANDOM_TRIALS = 10  # Optuna's samplers too begin with so many random trials.
_RANDOM_SHARE = 4  # A small search draws only one trial in so many at random.


def choose_values(history: TaskRecords) -> None:
    """Record a trial's values, if a sampler has yet to choose them."""
    records = history.records
    draws = records.sweep.draws if records.sweep else None
    if draws is None or records.values.read_trial(history.index):
        return
    trial = SampledTrial(values=records.values.read_row(history.index))
    others = list(filter(None, map(records.values.read_trial, history.folder.search.list_trials())))
    results = sum(other.best is not None for other in others)
    if results >= max(min(_RANDOM_TRIALS, len(records.tasks) // _RANDOM_SHARE), 2):
        try:
            trial = SampledTrial(values=_ask_optuna(history, draws, others))
        except (OSError, subprocess.TimeoutExpired, ComputeAIError) as error:
            # The trial has waited for its GPUs, and random values are still worth trying.
            log.warning("The sampler has failed.", error=error)
            problem = error.title if isinstance(error, ComputeAIError) else str(error)
            trial = SampledTrial(values=trial.values, problem=printable(problem))
    records.values.write_trial(history.index, trial)


def _ask_optuna(history: TaskRecords, draws: Draws, others: list[SampledTrial]) -> dict[str, str]:
    space = list(map(distributions.parse, draws.parameters))
    goal = history.plan.goal
    question = {
        "sampler": draws.sampler,
        "seed": (draws.seed * 1_000_003 + history.index) % 2**32,
        "direction": "minimize" if goal and goal.lowest else "maximize",
        "space": {one.name: _describe_distribution(one) for one in space},
        "trials": [_describe_trial(other, space) for other in others if other.outcome != Outcome.CANCELLED],
    }
    # -E and -P keep the job's PYTHONPATH and this folder away from Optuna.
    command = [str(draws.python), "-E", "-P", str(_SCRIPT)]
    answer = subprocess.run(command, input=msgspec.json.encode(question), capture_output=True, timeout=_TIMEOUT)
    if answer.returncode:
        last_line = answer.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ComputeAIError(last_line or f"it exited with status {answer.returncode}")
    numbers = msgspec.json.decode(answer.stdout.splitlines()[-1], type=dict[str, float])
    return {one.name: one.spell(numbers[one.name]) for one in space}


def _describe_distribution(distribution: Distribution) -> dict[str, object]:
    if isinstance(distribution, Interval):
        return {"kind": "float", "low": distribution.low, "high": distribution.high, "log": distribution.is_log}
    return {"kind": "int" if distribution.is_ordered else "category", "size": distribution.size}


def _describe_trial(trial: SampledTrial, space: list[Distribution]) -> dict[str, object]:
    return {
        "numbers": {one.name: one.read(trial.values[one.name]) for one in space},
        "outcome": trial.outcome,
        "measurements": trial.measurements,
        "best": trial.best,
    }
