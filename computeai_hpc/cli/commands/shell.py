"""Open a terminal on a compute node, or inside a job.

computeai shell --gpus 1
computeai shell resnet -- nvidia-smi
computeai shell --gpus 1 --ssh-config >> ~/.ssh/config
"""

import os
import signal
import sys
from typing import Any

import click

from computeai_hpc.cli.context import get_client, get_environ
from computeai_hpc.cli.output import print_result, print_status
from computeai_hpc.cli.sessions import session_options, start_session, wait_until_ready
from computeai_hpc.client import Client
from computeai_hpc.client.connect import terminal
from computeai_hpc.errors import InputError, UnreachableError
from computeai_hpc.spec.command_line import WithArguments, make_spec
from computeai_hpc.spec.job import given_fields


@click.command(cls=WithArguments)
@click.argument("job", required=False, metavar="[JOB] [-- COMMAND...]")
@click.option("--node", metavar="NAME", help="The node to enter, in a job on several nodes. Default: the first.")
@click.option("--ssh-config", is_flag=True, help="Print a host entry for ssh and editors, in place of a terminal.")
@click.option("--stdio", is_flag=True, hidden=True)  # The host entry's ProxyCommand gives this.
@session_options
def shell(
    job: str | None,
    arguments: list[str],
    node: str | None,
    ssh_config: bool,
    stdio: bool,
    folder: str | None,
    idle_timeout: str | None,
    **job_values: Any,
) -> None:
    """Open a terminal inside a running job, with the job's variables.

    Without JOB, the terminal opens in a new allocation, which ends when the terminal closes.
    """
    client = get_client()
    spec = make_spec(job_values)
    if not job:
        if node:
            raise InputError("--node picks among a running job's nodes", fix=f"--sbatch=--nodelist={node}")
        name = start_session(client, "shell", spec, folder, idle_timeout)
    elif given_fields(spec) or folder or idle_timeout:
        raise InputError(f"{job} has its resources already", fix="leave out JOB, for a new allocation")
    elif stdio:
        sys.exit(terminal.run(client, client.sessions.sshd_command(job, node), False))
    else:
        name = job
    has_terminal = os.isatty(0) and os.isatty(1) and not stdio
    _enter(client, name, node, arguments, has_terminal, ssh_config, is_new=not job)


def _enter(
    client: Client,
    name: str,
    node: str | None,
    arguments: list[str],
    has_terminal: bool,
    ssh_config: bool,
    is_new: bool,
) -> None:
    """Run the terminal, or print the host entry. A new allocation is cancelled, unless the user can come back to it."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    must_cancel = is_new
    try:
        if is_new:
            wait_until_ready(client, name)
        # This refuses a job that cannot be entered, so it comes before the host entry too.
        command = client.sessions.shell_command(name, node, arguments, has_terminal)
        if not ssh_config:
            sys.exit(terminal.run(client, command, has_terminal))
        _print_host_entry(client, name, node, is_new)
        must_cancel = False
    except UnreachableError as error:
        must_cancel = False
        raise UnreachableError(error.title, f"{name} goes on.", f"computeai shell {name}") from None
    finally:
        if must_cancel:
            client.jobs.cancel(name)


def _print_host_entry(client: Client, name: str, node: str | None, is_new: bool) -> None:
    from computeai_hpc.client.connect.ssh_config import make_host_entry

    print_result(make_host_entry(client, get_environ(), os.path.abspath(sys.argv[0]), name, node))
    advice = f"Add that to ~/.ssh/config. It works while {name} runs"
    if is_new:
        advice += f"; `computeai cancel {name}` ends it"
    print_status(advice)
