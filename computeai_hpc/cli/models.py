"""models."""

import os
from typing import Any

import click
import msgspec

from computeai_hpc.cli import versions
from computeai_hpc.cli.common import (
    connect,
    current_folder,
    full_path,
    json_option,
    print_result,
    print_status,
    say_fields,
    say_json,
    topic_with_list,
)
from computeai_hpc.cli.progress import progress
from computeai_hpc.cli.versions import description_option, name_option, only_option, project_option, report_added
from computeai_hpc.client import Client
from computeai_hpc.client.text import registry
from computeai_hpc.common import text
from computeai_hpc.errors import InputError
from computeai_hpc.registry.collection import VersionInfo
from computeai_hpc.registry.models import Calling
from computeai_hpc.spec.command_line import F


@topic_with_list
def models() -> None:
    """The model registry. A completed job's model is put there by itself, under the job's name."""


def _interface(item: VersionInfo) -> dict[str, Any]:
    return msgspec.structs.asdict(connect().models.interface(item.reference))


_models = versions.VersionCommands(models, "models", _interface)


def calling_options(function: F) -> F:
    for option in (
        click.option("--loader", metavar="MODULE:FUNCTION", help="Builds the model, from the path of its weights."),
        click.option("--output-tensor", multiple=True, metavar="NAME:TYPE:SHAPE", help="An output. Repeatable."),
        click.option(
            "--input-tensor", multiple=True, metavar="NAME:TYPE:SHAPE", help="An input, such as x:float32:-1,3,224,224."
        ),
    ):
        function = option(function)
    return function


def model_source(client: Client, typed: str) -> str:
    return text.model_source(typed, current_folder(), client.models.names(), client.jobs.names())


def calling_from(values: dict[str, Any]) -> Calling:
    inputs, outputs = list(values.pop("input_tensor")), list(values.pop("output_tensor"))
    return Calling(inputs=inputs, outputs=outputs, loader=values.pop("loader"), folder=current_folder())


@models.command()
@click.argument("source", metavar="PATH|URL|hf://ORG/NAME|JOB", type=click.Path(readable=False))
@name_option
@calling_options
@only_option
@description_option
@project_option
@json_option
def add(
    source: str,
    name: str | None,
    only: tuple[str, ...],
    description: str,
    project: str | None,
    as_json: bool,
    **values: Any,
) -> None:
    """Add a model of your own, or that of a job or task."""
    client, calling = connect(), calling_from(values)
    with progress() as watcher:
        if not os.path.lexists(source) and source.partition("/")[0] in client.jobs.names():
            if only:
                raise InputError("--only is not for a job", fix=f"computeai models add $(computeai path {source})/FILE")
            item = client.models.add_of_job(
                source, name, calling=calling, description=description, project=project, watcher=watcher
            )
        else:
            item = client.models.add(
                full_path(source),
                name,
                calling=calling,
                only=list(only),
                description=description,
                project=project,
                watcher=watcher,
            )
    report_added(item, as_json, more := _interface(item))
    say_fields(registry.readiness(item, more), print_status)


@models.command("set")
@_models.argument
@calling_options
@json_option
def set_calling(reference: str, as_json: bool, **values: Any) -> None:
    """Say how a model is called, where its file does not."""
    if not any(values.values()):
        raise InputError("there is nothing to set", fix="--input-tensor, --output-tensor or --loader")
    item = connect().models.set_calling(reference, calling_from(values))
    if as_json:
        return say_json(msgspec.structs.asdict(item) | _interface(item))
    print_result(item.reference)
    return say_fields(registry.readiness(item, _interface(item)))
