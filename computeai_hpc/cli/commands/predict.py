"""Run files or text through a deployment.

computeai predict vision -i cat.jpg
computeai predict vision -i photos/ --json
computeai predict sentiment --text "what a great film"
computeai predict net --input batch.npy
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
    from computeai_hpc.client.connect.predict import Prediction


@click.command()
@deployment_argument
@click.argument("more_inputs", nargs=-1, metavar="[FILE]...")
@click.option(
    "--input",
    "-i",
    "inputs",
    multiple=True,
    metavar="[NAME=]FILE",
    help="A picture, a sound, a folder of them, or a .npy, .npz, JSON, CSV or text file. Repeatable.",
)
@click.option("--text", "texts", multiple=True, metavar="TEXT", help="A text for a model that takes text. Repeatable.")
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
    more_inputs: tuple[str, ...],
    inputs: tuple[str, ...],
    texts: tuple[str, ...],
    output: Path | None,
    model: str | None,
    encoding: str | None,
    as_json: bool,
) -> None:
    """Run files or text through your deployment. No key is needed, and a large file goes in batches."""
    from computeai_hpc.client.connect import predict as prediction

    if not (inputs or more_inputs or texts):
        raise InputError("there is nothing to send", fix='--input FILE, or --text "some words"')
    if output:
        _check_output_path(output)
    input_files = list(map(_parse_input, (*inputs, *more_inputs)))
    answers = prediction.call_deployment(get_client(), deployment, model, input_files, encoding, texts)
    print_notes(*answers.notes)
    if output:  # With a row missing, the file's rows could not be matched with the inputs.
        answers.require_all()
        _save(answers, output)
    if as_json:
        click.echo(_encode_json(answers))
    elif not output:
        _print_outputs(answers)
    answers.require_all()


def _check_output_path(path: Path) -> None:
    if path.suffix not in (".npy", ".npz", ".json") or not path.parent.is_dir():
        raise InputError(f"{path} cannot be written", "It must be a .npy, .npz or .json file, in a folder that exists.")


def _parse_input(typed: str) -> tuple[str | None, Path]:
    """Split [NAME=]FILE. A file that exists keeps an "=" in its name."""
    name, equals, path = typed.partition("=")
    if equals and not os.path.exists(typed):
        return name, Path(path).expanduser()
    return None, Path(typed).expanduser()


def _encode_json(answers: Prediction) -> bytes:
    fields = {name: array.tolist() for name, array in answers.outputs.items()}
    if answers.sources or answers.refused:
        fields["sources"] = list(map(_as_unicode, answers.sources))
        fields["refused"] = [{"source": _as_unicode(source), "reason": reason} for source, reason in answers.refused]
    return msgspec.json.encode(fields)


def _as_unicode(name: str) -> str:
    """Spell out the bytes of a file's name that are not UTF-8, which JSON cannot hold."""
    return name.encode(errors="backslashreplace").decode()


def _print_outputs(answers: Prediction) -> None:
    import numpy

    from computeai_hpc.client.text.predictions import format_answers

    if answers.sources:
        print_result(format_answers(answers.sources, answers.outputs))
        return
    for name, array in answers.outputs.items():
        print_result(f"{name}: {array.dtype} {list(array.shape)}")
        print_result(numpy.array2string(array, precision=5, suppress_small=True))


def _save(answers: Prediction, path: Path) -> None:
    import numpy

    outputs = answers.outputs
    if path.suffix == ".npy" and answers.sources and outputs.keys() == {"embedding", "tokens"}:
        outputs = {"embedding": outputs["embedding"]}
    if path.suffix == ".npy" and len(outputs) > 1:
        path = path.with_suffix(".npz")
        print_notes(f"there are {len(outputs)} outputs, which a .npy file cannot hold")
    with files.draft(path) as draft, draft.open("wb") as file:
        if path.suffix == ".json":
            file.write(_encode_json(answers))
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
