"""The options of a job, made from the fields of JobSpec."""

from collections.abc import Callable, Collection
from typing import Any

import click

from computeai_hpc.cli.common import F
from computeai_hpc.spec.job import Count, JobSpec, Switch, Text, flag, options, parse_variables


def job_options(only: Collection[str] | None = None, without: Collection[str] = ()) -> Callable[[F], F]:
    def decorate(function: F) -> F:
        for name, (kind, option) in reversed(options().items()):
            if name in without or (only is not None and name not in only):
                continue
            names = [
                f"{flag(name)}/--no-{flag(name)[2:]}" if kind == Switch else flag(name),
                *filter(None, [option.short]),
            ]
            settings: dict[str, Any] = {"default": None} if kind == Switch else {"metavar": option.metavar}
            if kind == Count:
                settings["type"] = int
            elif kind not in (Switch, Text):
                settings["multiple"] = True
            function = click.option(*names, help=option.help, **settings)(function)
        return function

    return decorate


def spec_from(values: dict[str, Any], command: tuple[str, ...] = ()) -> JobSpec:
    fields: dict[str, Any] = {
        name: (list(value) or None) if isinstance(value, tuple) else value for name, value in values.items()
    }
    if fields.get("env"):
        fields["env"] = parse_variables(fields["env"])
    return JobSpec(command=list(command) or None, **fields)
