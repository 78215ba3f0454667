"""Under srun: run a command with the rank and resume variables.

computeai exec python train.py  # after srun
"""

import os
import sys

import click

from computeai_hpc.cli.output import print_status
from computeai_hpc.client import Client

# A shell gives these exit statuses.
_NOT_FOUND = 127
_CANNOT_RUN = 126


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--checkpoint-dir", metavar="PATH", help="Look for checkpoints here, of any age. Default: $CHECKPOINT_DIR."
)
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def exec(command: tuple[str, ...], checkpoint_dir: str | None) -> None:
    """Run a command with the rank and resume variables, inside any allocation."""
    if checkpoint_dir:
        checkpoint_dir = os.path.abspath(checkpoint_dir)
    # An allocation is always on this machine's own cluster, whichever cluster other commands act on.
    environ = Client(os.environ).scripts.step_environment(checkpoint_dir)
    try:
        os.execvpe(command[0], command, environ)
    except OSError as error:
        print_status(f"error: cannot run {command[0]}: {error.strerror}")
        sys.exit(_NOT_FOUND if isinstance(error, FileNotFoundError) else _CANNOT_RUN)
