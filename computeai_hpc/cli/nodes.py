"""nodes."""

import time

import click

from computeai_hpc.cli.common import connect, json_option, print_result, print_status, say_json, say_table, topic
from computeai_hpc.common.units import format_moment


@topic
def nodes(as_json: bool) -> None:
    """List the nodes on which your jobs have met a fault. Your new jobs avoid each for a day."""
    found = connect().cluster.bad_nodes()
    if as_json:
        say_json(found)
    elif found:
        rows = [(one.node, one.problem, one.job, format_moment(one.time), format_moment(one.until)) for one in found]
        say_table(("NODE", "FAULT", "JOB", "SEEN", "AVOIDED UNTIL"), rows)
        print_status("For a text to send to the admin: computeai nodes report")
    else:
        print_status("No node is avoided.")


@nodes.command()
@json_option
def report(as_json: bool) -> None:
    """Print what was seen on each, to send to the cluster's admin."""
    found = connect().cluster.bad_nodes()
    if as_json:
        say_json(found)
        return
    if not found:
        print_status("No node is avoided, so there is nothing to report.")
        return
    print_result("My jobs have met these faults, which seem to be the nodes'. Could you have a look?")
    for one in sorted(found, key=lambda one: (one.node, one.time)):
        cluster = f" of cluster {one.cluster}" if one.cluster else ""
        moment = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(one.time))
        print_result(f"\nNode {one.node}{cluster}: {one.problem}")
        print_result(f"  Slurm job {one.slurm_id}, at {moment}")
        print_result(f"  {one.evidence}")


@nodes.command()
@click.argument("names", nargs=-1, metavar="[NODE]...")
@json_option
def clear(names: tuple[str, ...], as_json: bool) -> None:
    """Let new jobs use these nodes again, or with no names all of them."""
    cleared = connect().cluster.clear_bad_nodes(list(names))
    if as_json:
        say_json(cleared)
    elif cleared:
        print_result(f"New jobs may use {', '.join(cleared)} again")
    else:
        print_status("No node is avoided.")
