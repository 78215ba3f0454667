"""Run a file through a deployment.

computeai predict vision --input batch.npy
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import msgspec

from computeai_hpc.cli.context import get_client
from computeai_hpc.cli.options import deployment_argument, encoding_option, json_option
from computeai_hpc.cli.output import print_notes, print_result, print_status
from computeai_hpc.common import files
from computeai_hpc.errors import InputError

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Outputs = dict[str, NDArray[Any]]


@click.command()
@deployment_argument
@click.option(
    "--input",
    "-i",
    "inputs",
    multiple=True,
    required=True,
    metavar="[NAME=]FILE",
    help="A .npy, .npz, JSON or CSV file. Repeatable.",
)
@click.option(
    "--output",
    "-o",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Save the outputs to a .npy, .npz or .json file.",
)
@click.option("--model", metavar="NAME", help="The model to call, in a Triton repository of several models.")
@encoding_option
@json_option
def predict(
    deployment: str,
    inputs: tuple[str, ...],
    output: Path | None,
    model: str | None,
    encoding: str | None,
    as_json: bool,
) -> None:
    """Run a file through your deployment. No key is needed, and a large file goes in batches."""
    from computeai_hpc.client.connect import predict as prediction

    if output:
        _check_output_path(output)
    input_files = list(map(_parse_input, inputs))
    outputs = prediction.call_deployment(get_client(), deployment, model, input_files, encoding)
    if output:
        _save(outputs, output)
    if as_json:
        click.echo(_encode_json(outputs))
    elif not output:
        _print_outputs(outputs)


def _check_output_path(path: Path) -> None:
    if path.suffix not in (".npy", ".npz", ".json") or not path.parent.is_dir():
        raise InputError(f"{path} cannot be written", "It must be a .npy, .npz or .json file, in a folder that exists.")


def _parse_input(typed: str) -> tuple[str | None, Path]:
    """Split [NAME=]FILE. A file that exists keeps an "=" in its name."""
    name, equals, path = typed.partition("=")
    if equals and not os.path.exists(typed):
        return name, Path(path).expanduser()
    return None, Path(typed).expanduser()


def _encode_json(outputs: Outputs) -> bytes:
    return msgspec.json.encode({name: array.tolist() for name, array in outputs.items()})


def _print_outputs(outputs: Outputs) -> None:
    import numpy

    for name, array in outputs.items():
        print_result(f"{name}: {array.dtype} {list(array.shape)}")
        print_result(numpy.array2string(array, precision=5, suppress_small=True))


def _save(outputs: Outputs, path: Path) -> None:
    import numpy

    if path.suffix == ".npy" and len(outputs) > 1:
        path = path.with_suffix(".npz")
        print_notes(f"there are {len(outputs)} outputs, which a .npy file cannot hold")
    with files.draft(path) as draft, draft.open("wb") as file:
        if path.suffix == ".json":
            file.write(_encode_json(outputs))
        elif path.suffix == ".npy":
            (array,) = outputs.values()
            numpy.save(file, array)
        else:
            arrays: dict[str, Any] = outputs
            numpy.savez(file, **arrays)
        file.flush()
        draft.replace(path)
    shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in outputs.items())
    print_status(f"Saved {shapes} to {path}")
