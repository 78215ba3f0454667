"""Run computeai-sbatch on a cluster, from a laptop."""

from collections.abc import Callable, Mapping

from computeai_hpc.client.connect import terminal
from computeai_hpc.client.remote.clusters import KnownCluster
from computeai_hpc.client.remote.rpc.link import link_to
from computeai_hpc.client.remote.rpc.proxy import RemoteClient
from computeai_hpc.common import log
from computeai_hpc.errors import UnreachableError
from computeai_hpc.spec.job import JobSpec


def run_on_cluster(
    cluster: KnownCluster,
    environ: Mapping[str, str],
    project: str,
    options: list[str],
    script_and_arguments: list[str],
    reads_stdin: bool,
    on_note: Callable[[str], object],
) -> int:
    """Send the project, run sbatch in the cluster's copy of it, and return sbatch's exit status."""
    client = RemoteClient(link_to(cluster, environ))
    spec = JobSpec(command=script_and_arguments)
    with client.sender.project(project, spec, in_place=True) as (folder, sent_spec, notes):
        for note in (*notes, f"It runs in {folder} on {cluster.name}."):
            on_note(note)
    program = ["computeai", "--debug"] if log.is_verbose() else ["computeai"]
    argv = [*program, "sbatch", *options, *(sent_spec.command or [])]
    try:
        return terminal.run(client, argv, False, folder, reads_stdin=reads_stdin)
    except UnreachableError as error:
        raise UnreachableError(error.title, "The job may have been submitted.", "computeai jobs") from None
