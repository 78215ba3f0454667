"""Presets of resources, with their prices.

computeai flavors
"""

import click

from computeai_hpc.cli.context import current_folder, get_client
from computeai_hpc.cli.options import json_option
from computeai_hpc.cli.output import print_list
from computeai_hpc.common.units import money


@click.command()
@json_option
def flavors(as_json: bool) -> None:
    """List the site's presets of resources. Each preset is for one node."""
    found = get_client().cluster.flavors(current_folder())
    header = ("FLAVOR", "CPUS", "MEMORY", "GPUS", "GPU MEMORY", "ARCH", "PER HOUR", "COULD START", "NOTE")
    rows = [
        (
            flavor.name,
            flavor.cpus,
            flavor.mem,
            flavor.gpus or flavor.share,
            flavor.gpu_memory,
            flavor.architecture,
            money(flavor.price, flavor.currency),
            flavor.could_start,
            flavor.note or flavor.description,
        )
        for flavor in found
    ]
    hint = "This site's profile has no flavors. `computeai doctor` shows what the cluster has."
    print_list(found, header, rows, as_json, if_empty=hint)
