"""Open TensorBoard on the metrics of jobs.

computeai tensorboard resnet resnet-2
computeai tensorboard lr --port 6006
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from computeai_hpc.cli.context import get_client
from computeai_hpc.cli.options import jobs_argument
from computeai_hpc.cli.output import print_notes, print_result, print_warnings
from computeai_hpc.client.tensorboard.following import FollowedJobs
from computeai_hpc.common import extras, loopback

if TYPE_CHECKING:
    from computeai_hpc.client.types import MetricsGrouping, MetricsSource

_SOURCES = ("logged", "probe", "tensorboard", "csv", "trainer-state", "printed")


@click.command()
@jobs_argument
@click.option("--by", type=click.Choice(["epoch", "step"]), help="The horizontal axis. Default: the finer of the two.")
@click.option("--source", type=click.Choice(_SOURCES), help="Where to take the numbers from. Default: the best source.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=0, metavar="N", help="The port to listen on. Default: a free port."
)
def tensorboard(jobs: tuple[str, ...], by: MetricsGrouping | None, source: MetricsSource | None, port: int) -> None:
    """Serve TensorBoard on this machine's loopback, behind a random token, until Ctrl-C.

    It shows what `computeai metrics` reads, with one run for each job or task, and follows running jobs.
    This needs the extra `tensorboard`: pip install 'computeai-hpc[tensorboard]'.
    """
    extras.require("tensorboard", "tensorboard", "`computeai tensorboard`")
    client = get_client()
    with loopback.listen(port) as listener:
        followed = FollowedJobs(client, list(jobs), by, source, print_warnings)
        if not any(run.curves for run in followed.read().values()):
            print_notes("There are no metrics yet. TensorBoard shows them as they come.")
        from computeai_hpc.client.tensorboard.server import make_server

        token = loopback.make_token()
        server = make_server(followed, " ".join(jobs), listener, token)
        for line in loopback.describe_way_in(listener, token, needs_tunnel=not client.is_remote):
            print_result(line)
        server.serve_forever()
