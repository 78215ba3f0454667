"""The `computeai` command. A command's module is imported only when it is used."""

import atexit
import gc
import os
import sys
from copy import copy
from importlib import import_module

import click

from computeai_hpc import __version__
from computeai_hpc.cli import examples
from computeai_hpc.errors import ComputeAIError, printable

# The module of each command, and its line in --help.
COMMANDS = {
    "Start": {
        "doctor": ("doctor", "Show what was found about this cluster, and test it."),
        "run": ("run", "Run a script, a command or a job.toml."),
        "jobs": ("status", "List your jobs."),
        "logs": ("follow", "Print a job's output."),
        "why": ("status", "Explain why a job waits, or why each attempt ended."),
        "serve": ("serving", "Serve a model or any HTTP service, behind API keys."),
    },
    "Jobs": {
        "status": ("status", "Show one job."),
        "wait": ("follow", "Wait for jobs to end."),
        "metrics": ("metrics", "Show the metrics of jobs."),
        "checkpoints": ("checkpoints", "List a job's checkpoints."),
        "path": ("status", "Print the folder that a job works in."),
        "resume": ("run", "Continue an ended job from its checkpoint."),
        "cancel": ("control", "Stop jobs, until you resume them."),
        "requeue": ("control", "Stop a job, and let it go on from its checkpoint."),
        "rm": ("control", "Delete ended jobs and their files."),
        "nodes": ("nodes", "The bad nodes that your jobs avoid, and a report for the admin."),
    },
    "Files": {
        "data": ("data", "Datasets, by name and version."),
        "code": ("data", "Modules that every job can import."),
        "models": ("models", "The model registry."),
        "images": ("images", "Container images."),
        "clean": ("data", "Report the workspace's size, and free what nothing uses."),
    },
    "Serving": {
        "deployments": ("serving", "List, update and stop what is served."),
        "keys": ("keys", "API keys of deployments."),
        "predict": ("predict", "Run a file through a deployment."),
        "connect": ("predict", "Offer one local URL for a deployment."),
    },
    "Language models": {
        "finetune": ("recipes", "Fine-tune a model with LLaMA-Factory."),
        "eval": ("recipes", "Evaluate a model beside its base model."),
        "chat": ("chat", "Talk to a served model."),
        "routes": ("routes", "One endpoint for many models, with fallback."),
        "providers": ("routes", "Outside channels for routes."),
    },
    "Interactive": {
        "tui": ("tui", "Open the terminal UI, as `computeai` alone does."),
        "web": ("tui", "Serve the terminal UI to your browser."),
        "notebook": ("sessions", "Open JupyterLab or VS Code on a compute node."),
        "shell": ("sessions", "Open a terminal on a compute node, or inside a job."),
    },
    "Your own scripts": {
        "sbatch": ("sbatch", "Submit an sbatch script, with recovery and tracking."),
        "exec": ("sbatch", "Under srun: run a command with the rank and resume variables."),
    },
    "Teams": {
        "projects": ("teams", "Your projects and their quotas."),
        "catalogue": ("catalogue", "Models that your projects and the site offer."),
        "flavors": ("teams", "Presets of resources, with their prices."),
        "usage": ("usage", "Where the hours went, and what they cost."),
        "admin": ("teams", "For admins: tenants, projects and pools from a file."),
    },
    "From a laptop": {
        "clusters": ("clusters", "Use clusters from your own machine, over SSH."),
    },
}
_BY_NAME = {name: entry for group in COMMANDS.values() for name, entry in group.items()}
_SYNONYMS = {
    "keys": {"add": "create", "rm": "revoke"},
    "images": {"add": "pull"},
    "deployments": {"status": "show", "cancel": "stop"},
}
_MEANT = {"stop": "cancel", "kill": "cancel", "submit": "run", "list": "jobs", "ls": "jobs", "show": "status"}


def _add_usual_words(name: str, topic: click.Group) -> None:
    """Every topic has `list`, which it also does alone; and takes the other topics' words for its own."""
    if topic.invoke_without_command and "list" not in topic.commands:
        topic.add_command(click.Command("list", callback=topic.callback, params=topic.params, help="List them."))
    for usual, own in _SYNONYMS.get(name, {}).items():
        topic.commands[usual] = synonym = copy(topic.commands[own])
        synonym.hidden = True
    if (rm := topic.commands.get("rm")) and all(option.name != "yes" for option in rm.params):  # one that never asks
        rm.params.append(click.Option(["--yes", "-y"], is_flag=True, hidden=True, expose_value=False))


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_BY_NAME)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _BY_NAME:
            if ctx.resilient_parsing:
                return None
            from computeai_hpc.errors import nearest

            meant = _MEANT.get(cmd_name) or nearest(cmd_name, _BY_NAME)
            raise click.UsageError(
                f"No such command {cmd_name!r}." + (f" Did you mean {meant!r}?" if meant else ""), ctx
            )
        module, summary = _BY_NAME[cmd_name]
        command: click.Command = getattr(import_module(f"computeai_hpc.cli.{module}"), cmd_name)
        command.short_help, command.epilog = summary, examples.epilog(cmd_name)
        if isinstance(command, click.Group):
            _add_usual_words(cmd_name, command)
            for inner in command.commands.values():  # a synonym keeps its original's name
                inner.epilog = examples.epilog(f"{cmd_name} {inner.name}")
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, group in COMMANDS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(11), summary) for name, (_, summary) in group.items()])
            if title == "Start":
                with formatter.section("For example"):
                    formatter.write("".join(f"  {line}\n" for name in group for line in examples.of(name, 1)))


@click.group(
    cls=Commands,
    invoke_without_command=True,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(__version__, prog_name="computeai")
@click.option(
    "--cluster", metavar="NAME", help="One of `computeai clusters`. Default: $COMPUTEAI_CLUSTER, or the one in use."
)
@click.pass_context
def computeai(context: click.Context, cluster: str | None) -> None:
    """Machine learning on Slurm: submit a training script, and get it back after every interruption."""
    if cluster is not None:
        os.environ["COMPUTEAI_CLUSTER"] = cluster or "(empty)"
    if context.invoked_subcommand is None:
        if sys.stdin.isatty() and sys.stdout.isatty():
            context.invoke(import_module("computeai_hpc.cli.tui").tui)
        else:
            click.echo(context.get_help())


def sbatch() -> None:
    main(["sbatch", *sys.argv[1:]])


def main(arguments: list[str] | None = None) -> None:
    # Collecting among objects that imports have just made, and again at exit, is a tenth of a submit's time.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    try:
        computeai(arguments, prog_name="computeai")
    except ComputeAIError as error:
        click.echo(f"error: {printable(str(error))}", err=True)
        sys.exit(error.exit_status)
    except OSError as error:
        where = f": {os.fsdecode(error.filename)}" if isinstance(error.filename, str | bytes | os.PathLike) else ""
        fix = "check the space and permissions there; COMPUTEAI_WORKSPACE moves the workspace"
        click.echo(f"error: {printable(f'{error.strerror or error}{where}')}\n  Try: {fix}", err=True)
        sys.exit(1)
