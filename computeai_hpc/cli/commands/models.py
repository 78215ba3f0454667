"""The model registry.

computeai models add resnet.onnx --name resnet
computeai models add best.pt --loader net:load --input-tensor x:float32:-1,784 --output-tensor y:float32:-1,10
computeai models add train@3
computeai models set resnet --input-tensor x:float32:-1,3,224,224
computeai models list resnet
computeai models show resnet@2
computeai models get resnet copy --only '*.json'
computeai models diff resnet@1 resnet@2
computeai models check resnet --checksums
computeai models describe resnet "As in the paper"
computeai models alias resnet@2 stable
computeai models publish resnet --project vision
computeai models rm resnet@1
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from computeai_hpc.cli import versions
from computeai_hpc.cli.context import get_client
from computeai_hpc.cli.model_options import calling_options
from computeai_hpc.cli.options import group_with_own_list, json_option
from computeai_hpc.cli.output import print_fields, print_json, print_result, print_status
from computeai_hpc.cli.progress import show_progress
from computeai_hpc.client.arguments import add_model
from computeai_hpc.client.text.registry import list_interface_fields
from computeai_hpc.errors import InputError

if TYPE_CHECKING:
    from computeai_hpc.client.types import CallingOptions, Interface, VersionInfo


@group_with_own_list
def models() -> None:
    """Keep models in the registry. A completed job's model is added automatically, under the job's name."""


def _read_interface(item: VersionInfo) -> Interface:
    return get_client().models.interface(item.reference)


versions.VersionCommands(models, "models", _read_interface).add_all()


@models.command()
@click.argument("source", metavar="PATH|URL|hf://ORG/NAME|JOB[@EPOCH]", type=click.Path(readable=False))
@versions.name_option
@calling_options
@versions.only_option
@versions.description_option
@versions.project_option
@json_option
def add(
    source: str,
    name: str | None,
    calling: CallingOptions,
    only: tuple[str, ...],
    description: str,
    project: str | None,
    as_json: bool,
) -> None:
    """Add a model of your own, the model of a job or task, or one of its checkpoints."""
    with show_progress() as watcher:
        item = add_model(get_client(), source, name, calling, list(only), description, project, watcher)
    interface = _read_interface(item)
    versions.report_added(item, as_json, interface)
    print_fields(list_interface_fields(item, interface), print_status)


@models.command("set")
@versions.reference_argument("models")
@calling_options
@json_option
def set_calling(reference: str, calling: CallingOptions, as_json: bool) -> None:
    """Set a model's inputs, outputs or loader, where the model's file does not hold them."""
    if not (calling.inputs or calling.outputs or calling.loader):
        raise InputError("there is nothing to set", fix="--input-tensor, --output-tensor or --loader")
    item = get_client().models.set_calling(reference, calling)
    interface = _read_interface(item)
    if as_json:
        print_json(versions.make_version_json(item, interface))
    else:
        print_result(item.reference)
        print_fields(list_interface_fields(item, interface))
