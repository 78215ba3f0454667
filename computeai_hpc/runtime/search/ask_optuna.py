"""Ask one of Optuna's samplers for a trial's values. sampling.py runs this, in the Python that has Optuna.

The question comes as JSON on standard input. The study is built anew from it, so Optuna needs no database.
"""

import json
import sys
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState, create_trial

_SAMPLERS = {"tpe": optuna.samplers.TPESampler, "gp": optuna.samplers.GPSampler}


def make_distribution(described: dict[str, Any]) -> BaseDistribution:
    if described["kind"] == "float":
        return FloatDistribution(described["low"], described["high"], log=described["log"])
    if described["kind"] == "int":
        return IntDistribution(0, described["size"] - 1)
    return CategoricalDistribution(range(described["size"]))


def make_trial(
    described: dict[str, Any], space: dict[str, BaseDistribution], sampler: str, worst: float
) -> FrozenTrial:
    """Return a trial as Optuna would have recorded it."""
    common = {"params": described["numbers"], "distributions": space}
    if described["outcome"] is None:
        return create_trial(state=TrialState.RUNNING, **common)
    # Optuna passes over failed trials, and would keep trying the values that run out of memory.
    if described["best"] is None or described["outcome"] == "failed":
        return create_trial(value=worst, **common)
    # Of the two samplers, only TPE learns from a pruned trial.
    if described["outcome"] == "stopped" and sampler == "tpe":
        reached = {described["measurements"]: described["best"]}
        return create_trial(state=TrialState.PRUNED, intermediate_values=reached, **common)
    return create_trial(value=described["best"], **common)


def ask(question: dict[str, Any]) -> dict[str, Any]:
    """Return a number for each parameter."""
    space = {name: make_distribution(described) for name, described in question["space"].items()}
    sampler = _SAMPLERS[question["sampler"]](seed=question["seed"], n_startup_trials=0)
    study = optuna.create_study(direction=question["direction"], sampler=sampler)
    results = [trial["best"] for trial in question["trials"] if trial["best"] is not None]
    worst = max(results) if question["direction"] == "minimize" else min(results)
    study.add_trials([make_trial(trial, space, question["sampler"], worst) for trial in question["trials"]])
    return study.ask(space).params


if __name__ == "__main__":
    print(json.dumps(ask(json.load(sys.stdin))))
