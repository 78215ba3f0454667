"""A JobSpec as the options of `computeai run`, and back."""

from collections.abc import Callable, Collection
from typing import Any, TypeVar

import click

from computeai_hpc.errors import InputError
from computeai_hpc.spec.job import Count, Flag, JobSpec, Switch, Text, flag, given_fields, options, parse_variables

F = TypeVar("F", bound=Callable[..., Any])

# Each section of the help begins at this field of JobSpec, and ends where the next begins.
_SECTIONS = {
    "project": "Resources",
    "sweep": "Sweeps and chains",
    "trials": "Search",
    "python": "Environment",
    "data": "Data and models",
    "requeue": "Recovery and checkpoints",
}


class _JobOption(click.Option):
    """An option from JobSpec, as opposed to a command's own option of the same name."""


def _assign_sections() -> dict[str, str]:
    """Return the title of each option's section, by field name."""
    titles = {}
    title = "Options"
    for name in options():
        title = _SECTIONS.get(name, title)
        titles[name] = title
    return titles


class InSections(click.Command):
    """A command whose help has its own options first, and then the job's options by topic."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        titles = _assign_sections()
        sections: dict[str, list[tuple[str, str]]] = {title: [] for title in titles.values()}
        for parameter in self.get_params(ctx):
            row = parameter.get_help_record(ctx)
            if row is None or not isinstance(parameter, click.Option):
                continue
            if isinstance(parameter, _JobOption):
                sections[titles[str(parameter.name)]].append(row)
            else:
                sections["Options"].append(row)
        for title, rows in sections.items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)


class WithArguments(InSections):
    """A command whose function gets the words after -- as `arguments`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        cut = args.index("--") if "--" in args else len(args)
        rest = super().parse_args(ctx, args[:cut])
        ctx.params["arguments"] = args[cut + 1 :]
        return rest


def job_options(only: Collection[str] | None = None, without: Collection[str] = ()) -> Callable[[F], F]:
    """Return a decorator that gives a click command the options of JobSpec, chosen by field name."""

    def decorate(function: F) -> F:
        for name, (kind, option) in reversed(options().items()):
            is_chosen = only is None or name in only
            if is_chosen and name not in without:
                function = _add_option(function, name, kind, option)
        return function

    return decorate


def _add_option(function: F, name: str, kind: object, option: Flag) -> F:
    names = [flag(name)]
    settings: dict[str, Any] = {"metavar": option.metavar}
    if kind == Switch:
        names = [f"{flag(name)}/{flag(f'no_{name}')}"]
        settings = {"default": None}
    elif kind == Count:
        settings["type"] = int
    elif kind != Text:
        settings["multiple"] = True
    if option.short:
        names.append(option.short)
    return click.option(*names, name, cls=_JobOption, help=option.help, **settings)(function)


def make_spec(values: dict[str, Any], command: tuple[str, ...] = ()) -> JobSpec:
    """Return the JobSpec for the values that click has parsed."""
    fields = dict(values)
    for name, value in values.items():
        if isinstance(value, tuple):  # A repeatable option is an empty tuple when it was not given.
            fields[name] = list(value) or None
    if fields.get("env"):
        fields["env"] = parse_variables(fields["env"])
    return JobSpec(command=list(command) or None, **fields)


def parse(words: list[str]) -> JobSpec:
    """Return the JobSpec for some options of `computeai run`, which no command follows."""

    @click.command("run", add_help_option=False)
    @job_options()
    def run(**_: object) -> None:
        """Do nothing, since only the parser is used."""

    try:
        return make_spec(run.make_context("run", list(words)).params)
    except click.ClickException as error:
        raise InputError(error.format_message()) from None


def _spell_option(name: str, value: object) -> list[str]:
    if value is True:
        return [flag(name)]
    if value is False:
        return [flag(f"no_{name}")]
    if isinstance(value, dict):
        value = [f"{key}={item}" for key, item in value.items()]
    items = value if isinstance(value, list) else [value]
    words = []
    for item in items:
        words += [flag(name), str(item)]
    return words


def spell(spec: JobSpec) -> list[str]:
    """Return the words after `computeai run` that give this JobSpec. Roles have no options, and are left out."""
    words = []
    for name, value in given_fields(spec).items():
        if name not in ("command", "roles"):
            words += _spell_option(name, value)
    return words + (spec.command or [])
