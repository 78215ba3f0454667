"""clusters."""

import os
import shutil

import click
import msgspec

from computeai_hpc.cli.common import json_option, print_result, print_status, say_json, say_table, topic
from computeai_hpc.client.remote import install
from computeai_hpc.client.remote.clusters import HERE, KnownCluster, KnownClusters, check_name, parse_host
from computeai_hpc.client.remote.ssh import transports
from computeai_hpc.errors import InputError
from computeai_hpc.spec.job import parse_variables


def _fields(cluster: KnownCluster, default: str) -> dict[str, object]:
    python = cluster.python and cluster.python.path
    return {
        "name": cluster.name,
        "host": cluster.host,
        "port": cluster.port,
        "ssh": cluster.ssh,
        "python": python,
        "default": cluster.name == default,
    }


@topic
def clusters(as_json: bool) -> None:
    """Clusters that you use from this machine, over SSH. `computeai --cluster NAME ...` picks one; * is the default."""
    known = KnownClusters(os.environ)
    rows = [_fields(cluster, known.default) for cluster in known.all()]
    if as_json:
        say_json(rows)
    elif rows:
        say_table(
            ("NAME", "HOST", "SSH", "PYTHON"),
            [(f"{r['name']}{'*' * bool(r['default'])}", r["host"], r["ssh"], r["python"]) for r in rows],
        )
    else:
        print_status("None yet, so commands act on this machine. Try: computeai clusters add NAME me@login.example.org")


@clusters.command()
@click.argument("name")
@click.argument("host", metavar="[USER@]HOST[:PORT]|ALIAS")
@click.option(
    "--ssh", type=click.Choice(["paramiko", "system"]), help="What carries it. Default: paramiko, where it can."
)
@click.option(
    "--host-key", multiple=True, metavar="SHA256:…", help="A fingerprint that the site publishes. Repeatable."
)
@click.option("--python", metavar="PATH", help="For computeai itself there, 3.11 or newer. Default: it is looked for.")
@click.option("--env", multiple=True, metavar="K=V", help="For computeai there, such as COMPUTEAI_SITE. Repeatable.")
@json_option
def add(
    name: str,
    host: str,
    ssh: str | None,
    host_key: tuple[str, ...],
    python: str | None,
    env: tuple[str, ...],
    as_json: bool,
) -> None:
    """Connect, and install computeai in your home there. That needs neither root nor internet on the cluster."""
    from computeai_hpc.client.remote.rpc.link import Link, carrier_for
    from computeai_hpc.client.remote.rpc.proxy import RemoteClient

    check_name(name)
    known, (target, port), variables = KnownClusters(os.environ), parse_host(host), parse_variables(list(env))
    before = next((cluster for cluster in known.all() if cluster.name == name), None)
    if before and before.host != target:
        raise InputError(f"{name} is {before.host} already", fix=f"another name, or computeai clusters rm {name}")
    ssh = ssh or (before.ssh if before else None)
    by_system = ssh == "system" or (
        not ssh and transports.needs_system_ssh(transports.settings_of(target, port, os.environ))
    )
    if by_system and host_key:
        raise InputError("the system's ssh checks host keys itself", fix="leave out --host-key")
    variables = (before.variables if before else {}) | variables
    cluster = KnownCluster(
        name=name, host=target, port=port, ssh="system" if by_system else "paramiko", variables=variables
    )
    carrier = carrier_for(
        cluster, os.environ, [key if key.startswith("SHA256:") else f"SHA256:{key}" for key in host_key]
    )
    cluster = msgspec.structs.replace(cluster, python=install.find_python(carrier, python))
    found = RemoteClient(Link(cluster, os.environ, carrier)).cluster.examine(".")
    is_first = not known.all() and not shutil.which("sbatch")
    known.save(cluster)
    if is_first:
        known.use(name)
    slurm = f"Slurm {found.cluster.version}" if found.cluster else "no Slurm, so jobs run as processes on that host"
    say_json(_fields(cluster, known.default)) if as_json else print_result(
        f"Added {name}: {slurm}; workspace {found.workspace.value}"
    )
    if known.default == name:
        print_status(f"Commands now act on it. `--cluster {HERE}` is this machine.")
    else:
        print_status(f"Try: computeai --cluster {name} jobs, or computeai clusters use {name}")
    if not by_system and shutil.which("ssh") and getattr(carrier, "has_asked", False):
        print_status(
            "If commands keep asking, add it with `--ssh system`: one login then lasts, where the site allows."
        )


@clusters.command()
@click.argument("name")
def use(name: str) -> None:
    """Make a cluster the default. "here" is this machine."""
    KnownClusters(os.environ).use(name)
    print_result(f"Commands now act on {'this machine' if name == HERE else name}")


@clusters.command()
@click.argument("name")
def rm(name: str) -> None:
    """Forget a cluster, and any password kept for it. Its jobs and files stay."""
    from computeai_hpc.client.remote.ssh import credentials

    cluster = KnownClusters(os.environ).remove(name)
    credentials.forget_password(credentials.account_of(transports.settings_of(cluster.host, cluster.port, os.environ)))
    print_result(f"Removed {name}. What was installed there is in ~/{install.HOME}.")
