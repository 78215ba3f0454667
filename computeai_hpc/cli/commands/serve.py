"""Serve a model or any HTTP service, behind API keys.

computeai serve resnet --name vision --gpus 1 --wait
computeai serve hf://Qwen/Qwen3-8B --gpus 1 -- --max-model-len 8192
computeai serve --name demo --health /health -- python app.py --port {port}
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click
import msgspec

from computeai_hpc.cli.context import current_folder, get_client
from computeai_hpc.cli.model_options import calling_options
from computeai_hpc.cli.options import dry_run_option, json_option
from computeai_hpc.cli.progress import show_progress
from computeai_hpc.cli.serving import RESOURCE_OPTIONS, report_launched, serving_options, wait_option
from computeai_hpc.client.arguments import new_job_id, resolve_model
from computeai_hpc.errors import InputError
from computeai_hpc.spec.command_line import InSections, job_options, make_spec

if TYPE_CHECKING:
    from computeai_hpc.client.types import CallingOptions, ServeOptions

_JOB_OPTIONS = ("gpus", "gpu_types", "gres", *RESOURCE_OPTIONS, "python", "conda", "module", "setup", "env", "image")


@click.command(cls=InSections, no_args_is_help=True)
@click.argument("words", nargs=-1, metavar="MODEL[@VERSION]|JOB|PATH [-- ENGINE ARGS...]")
@click.option(
    "--name", metavar="NAME", help="The deployment's name, which requests use for the model. Default: the model's name."
)
@click.option("--health", metavar="/PATH", help="Serve a command of your own, which answers at this path once ready.")
@serving_options
@calling_options
@job_options(only=_JOB_OPTIONS)
@dry_run_option
@wait_option
@json_option
def serve(
    words: tuple[str, ...],
    health: str | None,
    options: ServeOptions,
    calling: CallingOptions,
    dry_run: bool,
    wait: bool,
    as_json: bool,
    **job_values: Any,
) -> None:
    """Serve a model, what a job trained, a model's file, a Triton repository or any HTTP service, behind API keys.

    A language model gets an endpoint for OpenAI's and Anthropic's clients.
    """
    is_own_command = health is not None
    if not words and not is_own_command:
        raise InputError("there is nothing to serve", fix="computeai serve MODEL")
    arguments = words if is_own_command else words[1:]
    options = msgspec.structs.replace(options, health=health, arguments=list(arguments))
    client = get_client()
    with show_progress() as watcher:
        source = None if is_own_command else resolve_model(client, words[0], current_folder())
        spec = make_spec(job_values)
        launched = client.deployments.serve(source, spec, options, calling, new_job_id(), dry_run, watcher)
    report_launched(client, launched, dry_run, wait, as_json)
