"""Run a router in this process, for clusters whose compute nodes cannot reach the providers."""

from collections.abc import Callable

from computeai_hpc.client import Client
from computeai_hpc.client.arguments import new_job_id
from computeai_hpc.errors import InputError
from computeai_hpc.serving.deployments.options import ServeOptions
from computeai_hpc.spec.job import JobSpec


def run_in_foreground(
    client: Client, spec: JobSpec, options: ServeOptions, all_interfaces: bool, on_start: Callable[[], object]
) -> int:
    """Record a new router, serve its requests until it is stopped, and return its exit status."""
    if client.is_remote:
        raise InputError("a router in the foreground runs on the login node", fix="the same command there")
    from computeai_hpc.serving.gateway.main import serve_in_foreground

    arguments = client.deployments.route_here(spec, options, new_job_id(), all_interfaces)
    on_start()
    return serve_in_foreground(arguments, spec.env or {})
