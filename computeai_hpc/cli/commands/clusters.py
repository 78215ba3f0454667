"""Use clusters from your own machine, over SSH.

computeai clusters list
computeai clusters add lumi me@login.example.org
computeai clusters use lumi
computeai clusters rm lumi
"""

import os
import shutil
from typing import Literal

import click
import msgspec

from computeai_hpc.cli.options import ignored_yes_option, json_option, listing_group
from computeai_hpc.cli.output import print_list, print_outcome, print_result, print_status
from computeai_hpc.client.doctor import Examination
from computeai_hpc.client.remote import install
from computeai_hpc.client.remote.clusters import HERE, KnownCluster, KnownClusters, check_name, parse_host
from computeai_hpc.client.remote.ssh import transports
from computeai_hpc.errors import InputError
from computeai_hpc.spec.job import parse_variables

SshProgram = Literal["paramiko", "system"]


def _make_json(cluster: KnownCluster, default_name: str) -> dict[str, object]:
    return {
        "name": cluster.name,
        "host": cluster.host,
        "port": cluster.port,
        "ssh": cluster.ssh,
        "python": cluster.python and cluster.python.path,
        "default": cluster.name == default_name,
    }


@listing_group
def clusters(as_json: bool) -> None:
    """List the clusters that you use from this machine, over SSH. A * marks the default.

    `computeai --cluster NAME ...` picks another cluster for one command.
    """
    known = KnownClusters(os.environ)
    records = [_make_json(cluster, known.default) for cluster in known.all()]
    rows = []
    for record in records:
        name = f"{record['name']}*" if record["default"] else record["name"]
        rows.append((name, record["host"], record["ssh"], record["python"]))
    hint = "None yet, so commands act on this machine. Try: computeai clusters add NAME me@login.example.org"
    print_list(records, ("NAME", "HOST", "SSH", "PYTHON"), rows, as_json, if_empty=hint)


@clusters.command()
@click.argument("name")
@click.argument("host", metavar="[USER@]HOST[:PORT]|ALIAS")
@click.option(
    "--ssh",
    type=click.Choice(["paramiko", "system"]),
    help="The SSH client to use. Default: paramiko, unless your SSH settings need the system's ssh.",
)
@click.option(
    "--host-key", multiple=True, metavar="SHA256:…", help="A fingerprint that the site publishes. Repeatable."
)
@click.option(
    "--python", metavar="PATH", help="The Python, 3.11 or newer, that runs computeai there. Default: one is looked for."
)
@click.option(
    "--env", multiple=True, metavar="K=V", help="A variable for computeai there, such as COMPUTEAI_SITE. Repeatable."
)
@json_option
def add(
    name: str,
    host: str,
    ssh: SshProgram | None,
    host_key: tuple[str, ...],
    python: str | None,
    env: tuple[str, ...],
    as_json: bool,
) -> None:
    """Connect to a cluster, and install computeai in your home there. That needs neither root nor internet there."""
    known = KnownClusters(os.environ)
    cluster = _describe_cluster(known, name, host, ssh, list(env))
    if cluster.ssh == "system" and host_key:
        raise InputError("the system's ssh checks host keys itself", fix="leave out --host-key")
    fingerprints = [f"SHA256:{key.removeprefix('SHA256:')}" for key in host_key]
    cluster, examination, login_asked = _install_and_examine(cluster, fingerprints, python)
    is_first = not known.all() and not shutil.which("sbatch")
    known.save(cluster)
    if is_first:
        known.use(name)
    _report_added(cluster, examination, known.default, as_json)
    if login_asked and cluster.ssh != "system" and shutil.which("ssh"):
        print_status(
            "If commands keep asking, add it with `--ssh system`: one login then lasts, where the site allows."
        )


def _describe_cluster(
    known: KnownClusters, name: str, typed_host: str, ssh: SshProgram | None, env: list[str]
) -> KnownCluster:
    """Return the cluster to add. A cluster that is added again keeps its SSH client and its variables."""
    check_name(name)
    host, port = parse_host(typed_host)
    variables = parse_variables(env)
    before = next((cluster for cluster in known.all() if cluster.name == name), None)
    if before:
        if before.host != host:
            raise InputError(f"{name} is {before.host} already", fix=f"another name, or computeai clusters rm {name}")
        ssh = ssh or before.ssh
        variables = before.variables | variables
    if ssh is None:
        needs_system = transports.needs_system_ssh(transports.read_ssh_settings(host, port, os.environ))
        ssh = "system" if needs_system else "paramiko"
    return KnownCluster(name=name, host=host, port=port, ssh=ssh, variables=variables)


def _install_and_examine(
    cluster: KnownCluster, fingerprints: list[str], python: str | None
) -> tuple[KnownCluster, Examination, bool]:
    """Return the cluster with its Python, what `doctor` finds there, and whether the login asked the user anything."""
    from computeai_hpc.client.remote.rpc.link import Link, open_transport
    from computeai_hpc.client.remote.rpc.proxy import RemoteClient

    transport = open_transport(cluster, os.environ, fingerprints)
    cluster = msgspec.structs.replace(cluster, python=install.find_python(transport, python))
    examination = RemoteClient(Link(cluster, os.environ, transport)).cluster.examine(".")
    return cluster, examination, getattr(transport, "has_asked", False)


def _report_added(cluster: KnownCluster, examination: Examination, default_name: str, as_json: bool) -> None:
    name = cluster.name
    slurm = "no Slurm, so jobs run as processes on that host"
    if examination.cluster:
        slurm = f"Slurm {examination.cluster.version}"
    text = f"Added {name}: {slurm}; workspace {examination.workspace.value}"
    print_outcome(_make_json(cluster, default_name), text, as_json)
    if name == default_name:
        print_status(f"Commands now act on it. `--cluster {HERE}` is this machine.")
    else:
        print_status(f"Try: computeai --cluster {name} jobs, or computeai clusters use {name}")


@clusters.command()
@click.argument("name")
def use(name: str) -> None:
    """Make a cluster the default. The name "here" stands for this machine."""
    KnownClusters(os.environ).use(name)
    print_result(f"Commands now act on {'this machine' if name == HERE else name}")


@clusters.command()
@click.argument("name")
@ignored_yes_option
def rm(name: str) -> None:
    """Forget a cluster, and any password that was kept for it. Your jobs and files on the cluster stay."""
    from computeai_hpc.client.remote.ssh import credentials

    cluster = KnownClusters(os.environ).remove(name)
    settings = transports.read_ssh_settings(cluster.host, cluster.port, os.environ)
    credentials.forget_password(credentials.name_account(settings))
    print_result(f"Removed {name}. What was installed there is in ~/{install.HOME}.")
