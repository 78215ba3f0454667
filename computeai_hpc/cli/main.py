"""The `computeai` command. A command's module is imported only when the command is used."""

import atexit
import gc
import os
import sys
from importlib import import_module

import click

from computeai_hpc import __version__
from computeai_hpc.errors import ComputeAIError, nearest, printable

# Every file of cli/commands/, under its heading in --help.
COMMANDS = {
    "Start": ("doctor", "run", "jobs", "logs", "why", "serve"),
    "Jobs": ("status", "wait", "report", "metrics", "checkpoints", "query", "path", "nodes"),
    "Results": (
        "diff",
        "get",
        "tensorboard",
    ),
    "Changing jobs": ("rerun", "update", "resume", "cancel", "requeue", "rm"),
    "Files": ("data", "code", "models", "images", "clean"),
    "Serving": ("deployments", "keys", "predict", "connect", "infer"),
    "Language models": ("finetune", "eval", "chat", "routes", "providers"),
    "Interactive": ("tui", "web", "notebook", "shell"),
    "Your own scripts": ("sbatch", "exec"),
    "Teams": ("projects", "catalogue", "flavors", "usage", "admin"),
    "From a laptop": ("clusters",),
}
_NAMES = [name for names in COMMANDS.values() for name in names]
# These are other tools' words, each with the command that the user probably meant.
_MEANT = {"stop": "cancel", "kill": "cancel", "submit": "run", "list": "jobs", "ls": "jobs", "show": "status"}
_MOST_EXAMPLES = 3


def read_summary_and_examples(name: str) -> tuple[str, list[str]]:
    """Return what the docstring of a command's file says.

    The file is read as text, because importing every command would make --help several times slower.
    """
    path = os.path.join(os.path.dirname(__file__), "commands", f"{name}.py")
    with open(path, encoding="utf-8") as file:
        docstring = file.read().split('"""')[1]
    summary, *lines = docstring.splitlines()
    return summary, [line for line in lines if line.startswith("computeai ")]


def _format_examples(examples: list[str], command_path: str) -> str:
    """Return the end of the help of a command such as "data add". Click leaves text after \\b unwrapped."""
    own = [line for line in examples if f"{line} ".startswith(f"computeai {command_path} ")]
    return "\n  ".join(["\b\nExamples:", *own[:_MOST_EXAMPLES]])


def _load_command(name: str) -> click.Command:
    command: click.Command = getattr(import_module(f"computeai_hpc.cli.commands.{name}"), name)
    command.short_help, examples = read_summary_and_examples(name)
    command.epilog = _format_examples(examples, name)
    if isinstance(command, click.Group):
        for subcommand in command.commands.values():
            subcommand.epilog = _format_examples(examples, f"{name} {subcommand.name}")
    return command


class LazyCommands(click.Group):
    """The group of all commands, which imports only the command that is asked for."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_NAMES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in _NAMES:
            return _load_command(cmd_name)
        if ctx.resilient_parsing:
            return None
        message = f"No such command {cmd_name!r}."
        meant = _MEANT.get(cmd_name) or nearest(cmd_name, _NAMES)
        if meant:
            message += f" Did you mean {meant!r}?"
        raise click.UsageError(message, ctx)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, _NAMES))
        for heading, names in COMMANDS.items():
            described = {name: read_summary_and_examples(name) for name in names}
            with formatter.section(heading):
                formatter.write_dl([(name.ljust(width), summary) for name, (summary, _) in described.items()])
            if heading == "Start":
                with formatter.section("For example"):
                    for _, examples in described.values():
                        formatter.write(f"  {examples[0]}\n")


@click.group(
    cls=LazyCommands,
    invoke_without_command=True,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(__version__, prog_name="computeai")
@click.option(
    "--cluster",
    metavar="NAME",
    help="Act on a cluster from `computeai clusters`. Default: $COMPUTEAI_CLUSTER, or the cluster in use.",
)
@click.option(
    "--debug",
    is_flag=True,
    help="Print every Slurm command, with its time and result, on stderr. COMPUTEAI_DEBUG=1 does the same.",
)
@click.pass_context
def computeai(context: click.Context, cluster: str | None, debug: bool) -> None:
    """Machine learning on Slurm: submit a training script, and get it back after every interruption."""
    # Commands get --cluster through cli/context.py, which reads it from click's context.
    if debug or os.environ.get("COMPUTEAI_DEBUG", "").lower() not in ("", "0", "false", "no", "off"):
        from computeai_hpc.common import log

        log.start()
    if context.invoked_subcommand is not None:
        return
    if sys.stdin.isatty() and sys.stdout.isatty():
        context.invoke(_load_command("tui"))
    else:
        click.echo(context.get_help())


def _report_os_error(error: OSError) -> None:
    from computeai_hpc.common import log

    log.warning("The command failed", error=error)
    message = str(error.strerror or error)
    if isinstance(error.filename, str | bytes | os.PathLike):
        message += f": {os.fsdecode(error.filename)}"
    fix = "check the space and permissions there; COMPUTEAI_WORKSPACE moves the workspace"
    click.echo(f"error: {printable(message)}\n  Try: {fix}", err=True)


def _report_bug() -> None:
    import traceback

    traceback.print_exc()
    bug = ComputeAIError(
        f"computeai {__version__} has failed unexpectedly",
        "This is a bug in computeai. Please report it with the lines above.",
        "the same command with COMPUTEAI_DEBUG=1 before it, which also shows each Slurm command and its result",
    )
    click.echo(f"error: {bug}", err=True)


def main(arguments: list[str] | None = None) -> None:
    """Run the `computeai` program, and turn its errors into messages and exit statuses."""
    # Collecting among objects that imports have just made, and again at exit, is a tenth of a submit's time.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    try:
        computeai(arguments, prog_name="computeai")
    except ComputeAIError as error:
        click.echo(f"error: {printable(str(error))}", err=True)
        sys.exit(error.exit_status)
    except OSError as error:
        _report_os_error(error)
        sys.exit(1)
    except Exception:
        _report_bug()
        sys.exit(1)


def sbatch() -> None:
    """Run the `computeai-sbatch` program."""
    main(["sbatch", *sys.argv[1:]])
