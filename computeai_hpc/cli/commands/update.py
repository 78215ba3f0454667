"""Change a waiting job, which keeps its place.

computeai update resnet --time 2h --partition gpu,spot
"""

from typing import Any

import click

from computeai_hpc.cli.context import get_client
from computeai_hpc.cli.options import job_argument, json_option
from computeai_hpc.cli.output import print_notes, print_outcome
from computeai_hpc.client.text.sooner import format_update
from computeai_hpc.spec.command_line import job_options, make_spec

_OPTIONS = (
    "time", "time_min", "total_time", "save_time", "partition", "qos", "project", "account", "constraint", "gpus",
    "gpus_per_node", "gpu_types", "cpus_per_task", "mem", "mem_per_cpu",
)  # fmt: skip


@click.command()
@job_argument
@job_options(only=_OPTIONS)
@json_option
def update(job: str, as_json: bool, **job_values: Any) -> None:
    """Change what a waiting job asks for. The job keeps its Slurm id, and the priority that it has gained by waiting.

    In a sweep, the tasks that wait are changed. A change that needs a new Slurm job is refused.
    """
    updated = get_client().jobs.update(job, make_spec(job_values))
    print_outcome(updated, "\n".join(format_update(updated)), as_json)
    print_notes(*updated.notes)
