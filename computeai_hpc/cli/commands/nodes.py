"""The bad nodes that your jobs avoid, and a report for the admin.

computeai nodes list
computeai nodes report
computeai nodes clear gpu017
"""

import time

import click

from computeai_hpc.cli.context import get_client
from computeai_hpc.cli.options import json_option, listing_group
from computeai_hpc.cli.output import print_json, print_list, print_result, print_status
from computeai_hpc.common.units import format_moment


@listing_group
def nodes(as_json: bool) -> None:
    """List the nodes on which your jobs have met a fault. Your new jobs avoid each of these nodes for a day."""
    faults = get_client().cluster.bad_nodes()
    rows = [
        (fault.node, fault.problem, fault.job, format_moment(fault.time), format_moment(fault.until))
        for fault in faults
    ]
    print_list(faults, ("NODE", "FAULT", "JOB", "SEEN", "AVOIDED UNTIL"), rows, as_json, if_empty="No node is avoided.")
    if faults and not as_json:
        print_status("For a text to send to the admin: computeai nodes report")


@nodes.command()
@json_option
def report(as_json: bool) -> None:
    """Print the fault that was seen on each node, as a text to send to the cluster's admin."""
    faults = get_client().cluster.bad_nodes()
    if as_json:
        print_json(faults)
        return
    if not faults:
        print_status("No node is avoided, so there is nothing to report.")
        return
    print_result("My jobs have met these faults, which seem to be the nodes'. Could you have a look?")
    for fault in sorted(faults, key=lambda fault: (fault.node, fault.time)):
        cluster = f" of cluster {fault.cluster}" if fault.cluster else ""
        moment = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(fault.time))
        print_result(f"\nNode {fault.node}{cluster}: {fault.problem}")
        print_result(f"  Slurm job {fault.slurm_id}, at {moment}")
        print_result(f"  {fault.evidence}")


@nodes.command()
@click.argument("names", nargs=-1, metavar="[NODE]...")
@json_option
def clear(names: tuple[str, ...], as_json: bool) -> None:
    """Let new jobs use these nodes again. With no names, all nodes are cleared."""
    cleared = get_client().cluster.clear_bad_nodes(list(names))
    if as_json:
        print_json(cleared)
    elif cleared:
        print_result(f"New jobs may use {', '.join(cleared)} again")
    else:
        print_status("No node is avoided.")
