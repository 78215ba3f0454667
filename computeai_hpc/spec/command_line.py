"""A JobSpec as the options of `computeai run`, and back."""

from collections.abc import Callable, Collection
from typing import Any, TypeVar

import click

from computeai_hpc.errors import InputError
from computeai_hpc.spec.job import Count, JobSpec, Switch, Text, flag, options, parse_variables, said

F = TypeVar("F", bound=Callable[..., Any])

# Each runs from this field of JobSpec up to the next section's.
_SECTIONS = {
    "project": "Resources",
    "sweep": "Sweeps and chains",
    "python": "Environment",
    "data": "Data and models",
    "requeue": "Recovery and checkpoints",
}


class _JobOption(click.Option):
    """Told apart from a command's own option of the same name."""


class InSections(click.Command):
    """Its help has its own options first, and then the job's by topic."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        titles, title = {}, "Options"
        for name in options():
            titles[name] = title = _SECTIONS.get(name, title)
        sections: dict[str, list[tuple[str, str]]] = {title: [] for title in titles.values()}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (row := parameter.get_help_record(ctx)):
                sections[titles[parameter.name or ""] if isinstance(parameter, _JobOption) else "Options"].append(row)
        for title, rows in sections.items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)


class WithArguments(InSections):
    """The words after -- reach the command's function as `arguments`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        cut = args.index("--") if "--" in args else len(args)
        rest = super().parse_args(ctx, args[:cut])
        ctx.params["arguments"] = args[cut + 1 :]
        return rest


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
            function = click.option(*names, cls=_JobOption, help=option.help, **settings)(function)
        return function

    return decorate


def spec_from(values: dict[str, Any], command: tuple[str, ...] = ()) -> JobSpec:
    fields: dict[str, Any] = {
        name: (list(value) or None) if isinstance(value, tuple) else value for name, value in values.items()
    }
    if fields.get("env"):
        fields["env"] = parse_variables(fields["env"])
    return JobSpec(command=list(command) or None, **fields)


def parse(words: list[str]) -> JobSpec:
    """Options alone, with no command."""
    command = click.command("run", add_help_option=False)(job_options()(lambda **_: None))
    try:
        return spec_from(command.make_context("run", list(words)).params)
    except click.ClickException as error:
        raise InputError(error.format_message()) from None


def _items(value: object) -> list[Any]:
    """Return a value for each time that its option is typed."""
    if isinstance(value, dict):
        return [f"{key}={item}" for key, item in value.items()]
    return value if isinstance(value, list) else [value]


def spell(spec: JobSpec) -> list[str]:
    """The words after `computeai run`."""
    words = []
    for name, value in said(spec).items():
        if isinstance(value, bool):
            words.append(flag(name) if value else flag(f"no_{name}"))
        elif name not in ("command", "roles"):
            words += [word for item in _items(value) for word in (flag(name), str(item))]
    return words + (spec.command or [])
