"""notebook and shell."""

import json
import os
import shlex
import signal
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import click
import msgspec

from computeai_hpc.cli.common import connect, current_folder, json_option, print_result, print_status, say_fields, warn
from computeai_hpc.client import Client
from computeai_hpc.client.connect import terminal
from computeai_hpc.client.remote.clusters import HERE, KnownClusters
from computeai_hpc.common.units import format_duration
from computeai_hpc.errors import ComputeAIError, InputError, UnreachableError
from computeai_hpc.jobs.submission.naming import new_id
from computeai_hpc.serving.sessions.api import SessionStatus
from computeai_hpc.serving.sessions.kinds import Kind
from computeai_hpc.spec.command_line import F, InSections, WithArguments, job_options, spec_from
from computeai_hpc.spec.job import JobSpec, flag, said, slug

_OPTIONS = (
    "name", "project", "flavor", "gpus", "gres", "cpus_per_task", "mem", "mem_per_cpu", "mem_per_gpu", "time",
    "clusters", "partition", "account", "qos", "constraint", "sbatch", "python", "conda", "module", "setup", "env",
    "data",
)  # fmt: skip


def _session_options(function: F) -> F:
    for option in (
        click.option("--idle-timeout", metavar="TIME|never", help="End after this long unused. Default: the site's."),
        click.option(
            "--folder", metavar="PATH", help="On the cluster. Default: this one; from a laptop, your home there."
        ),
        job_options(only=_OPTIONS),
    ):
        function = option(function)
    return function


def _start(
    client: Client, kind: Kind, spec: JobSpec, folder: str | None, idle_timeout: str | None, tls: bool = True
) -> str:
    if KnownClusters(os.environ).chosen() is None:
        folder = os.path.join(current_folder(), os.path.expanduser(folder or ""))
    submitted = client.sessions.start(kind, spec, folder, idle_timeout, new_id(), tls)
    print_status(
        f"Submitted {submitted.name}{' as Slurm job ' * bool(submitted.slurm_ids)}{''.join(submitted.slurm_ids)}"
    )
    say_fields([("asks for", submitted.plan.allocation.describe())], print_status)
    return submitted.name


def _when_ready(client: Client, name: str) -> SessionStatus:
    began, shown = time.monotonic(), ""
    while (now := client.sessions.status(name)).state != "READY":
        if now.state == "ENDED":
            attempts = client.jobs.status(name).attempts
            tail = attempts[-1].failure.tail if attempts and attempts[-1].failure else ""
            raise ComputeAIError(f"{name} has ended", f"{now.summary}\n{tail}".strip(), f"computeai logs {name}")
        if now.summary != shown:
            print_status(shown := now.summary)
        time.sleep(min(0.1 + (time.monotonic() - began) / 100, 2))
    return now


@click.command(cls=InSections)
@click.option("--kind", type=click.Choice(["jupyter", "vscode"]), help="JupyterLab, the default, or code-server.")
@_session_options
@click.option("--new", is_flag=True, help="Start another, though one is running.")
@click.option(
    "--port", type=click.IntRange(0, 65535), metavar="N", help="On this machine. Default: the same each time."
)
@click.option("--tls/--no-tls", default=True, help="Between its node and this command. Default: on.")
@json_option
def notebook(
    kind: Kind | None,
    folder: str | None,
    idle_timeout: str | None,
    new: bool,
    port: int | None,
    tls: bool,
    as_json: bool,
    **values: Any,
) -> None:
    """Start JupyterLab or VS Code as a job, or go back to one, and offer its URL until Ctrl-C."""
    from computeai_hpc.client.connect import browser
    from computeai_hpc.client.connect.local import listen

    client, spec = connect(), spec_from(values)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    fitting = (
        one
        for one in client.sessions.all()
        if one.opens_in_browser and kind in (None, one.kind) and spec.name in (None, one.name)
    )
    if (name := None if new else next((one.name for one in fitting), None)) is None:
        name = _start(client, kind or "jupyter", spec, folder, idle_timeout, tls)
    elif unused := [
        flag(key)
        for key, value in (said(spec) | {"folder": folder, "idle_timeout": idle_timeout}).items()
        if value and key != "name"
    ]:
        print_status(f"note: {name} is there already, so {', '.join(unused)} is not used. --new starts another.")
    try:
        now, listener = _when_ready(client, name), listen(port, f"{Path.home()} {name}", warn)
        url, port = (
            browser.offer(partial(client.sessions.door, now.id), client.locate, listener),
            listener.getsockname()[1],
        )
        print_result(json.dumps(msgspec.to_builtins(now) | {"url": url}) if as_json else url)
        left = f" for {format_duration(now.seconds_left)} more" if now.seconds_left else ""
        print_status(
            f"{name} runs on {now.node}{left}. The URL works until Ctrl-C, and lets anybody who has it act as you."
        )
        if "SSH_CONNECTION" in os.environ:
            print_status(f"On your own machine, first: ssh -N -L {port}:127.0.0.1:{port} {os.uname().nodename}")
        while (later := client.sessions.status(now.id)).state != "ENDED":
            if later.state != now.state:
                print_status(f"{name}: {later.state}. {later.summary}")
            now = later
            time.sleep(2)
        print_status(f"{name} has ended. {later.summary}")
    except KeyboardInterrupt:
        print_status(f"\nDetached. `computeai notebook` goes back to {name}, and `computeai cancel {name}` ends it.")


def _host_entry(client: Client, job: str, node: str | None) -> str:
    from computeai_hpc.serving.sessions.attach import new_key

    clusters = KnownClusters(os.environ)
    cluster, folder = chosen.name if (chosen := clusters.chosen()) else HERE, clusters.folder / "ssh"
    user, host_key = client.sessions.allow_ssh(new_key(folder / "id_ed25519"))
    known = folder / f"known-{slug(cluster)}"
    known.write_text(f"computeai {host_key}\n", encoding="ascii")
    proxy = [
        os.path.abspath(sys.argv[0]),
        "--cluster",
        cluster,
        "shell",
        "--stdio",
        *["--node", str(node)] * bool(node),
        job,
    ]
    lines = {
        "User": user,
        "ProxyCommand": shlex.join(proxy),
        "IdentityFile": f'"{folder}/id_ed25519"',
        "IdentitiesOnly": "yes",
        "UserKnownHostsFile": f'"{known}"',
        "HostKeyAlias": "computeai",
        "StrictHostKeyChecking": "yes",
    }
    alias = slug(job if cluster == HERE else f"{cluster}-{job}")
    return "\n".join([f"Host {alias}", *(f"  {name} {value.replace('%', '%%')}" for name, value in lines.items())])


@click.command(cls=WithArguments)
@click.argument("job", required=False, metavar="[JOB] [-- COMMAND...]")
@click.option("--node", metavar="NAME", help="Of a job on several. Default: its first.")
@click.option("--ssh-config", is_flag=True, help="Print a host entry for ssh and editors, in place of a terminal.")
@click.option("--stdio", is_flag=True, hidden=True)
@_session_options
def shell(
    job: str | None,
    arguments: list[str],
    node: str | None,
    ssh_config: bool,
    stdio: bool,
    folder: str | None,
    idle_timeout: str | None,
    **values: Any,
) -> None:
    """Open a terminal inside a running job, with its variables; or in a new allocation, which ends with it."""
    client, spec, has_terminal = connect(), spec_from(values), os.isatty(0) and os.isatty(1) and not stdio
    if job and (said(spec) or folder or idle_timeout):
        raise InputError(f"{job} has its resources already", fix="leave out JOB, for a new allocation")
    if node and not job:
        raise InputError("--node picks among a running job's nodes", fix=f"--sbatch=--nodelist={node}")
    if stdio and job:
        sys.exit(terminal.run(client, client.sessions.sshd_command(job, node), False))
    name, stays = job or _start(client, "shell", spec, folder, idle_timeout), bool(job)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        if not job:
            _when_ready(client, name)
        command = client.sessions.shell_command(name, node, arguments, has_terminal)
        if not ssh_config:
            sys.exit(terminal.run(client, command, has_terminal))
        print_result(_host_entry(client, name, node))
        print_status(
            f"Add that to ~/.ssh/config. It works while {name} runs"
            + f"; `computeai cancel {name}` ends it" * (not job)
        )
        stays = True
    except UnreachableError as error:
        stays = True
        raise UnreachableError(error.title, f"{name} goes on.", f"computeai shell {name}") from None
    finally:
        if not stays:
            client.jobs.cancel(name)
