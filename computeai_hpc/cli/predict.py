"""predict and connect."""

import json
import os
import signal
import sys
import time
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import click

from computeai_hpc.cli import common
from computeai_hpc.cli.common import json_option, print_result, print_status
from computeai_hpc.cli.serving import deployment_argument
from computeai_hpc.common import files
from computeai_hpc.errors import ComputeAIError, InputError


def _named(typed: str) -> tuple[str | None, Path]:
    name, equals, path = typed.partition("=")
    return (name, Path(path).expanduser()) if equals and not os.path.exists(typed) else (None, Path(typed).expanduser())


def _as_json(results: dict[str, Any]) -> bytes:
    import msgspec

    return msgspec.json.encode({name: array.tolist() for name, array in results.items()})


def _save(results: dict[str, Any], path: Path) -> None:
    import numpy

    if path.suffix == ".npy" and len(results) > 1:
        path = path.with_suffix(".npz")
        print_status(f"note: there are {len(results)} outputs, which a .npy file cannot hold")
    with files.draft(path) as draft, draft.open("wb") as file:
        if path.suffix == ".json":
            file.write(_as_json(results))
        else:
            numpy.save(file, *results.values()) if path.suffix == ".npy" else numpy.savez(file, **results)
        file.flush()
        draft.replace(path)
    print_status(f"Saved {', '.join(f'{name} {list(array.shape)}' for name, array in results.items())} to {path}")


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
    help="Save to a .npy, .npz or .json file.",
)
@click.option("--model", metavar="NAME", help="One of a Triton repository's models.")
@common.encoding_option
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
    import numpy

    from computeai_hpc.client.connect import predict

    if output and (output.suffix not in (".npy", ".npz", ".json") or not output.parent.is_dir()):
        raise InputError(
            f"{output} cannot be written", "It must be a .npy, .npz or .json file, in a folder that exists."
        )
    client = common.connect()
    if (now := client.deployments.status(deployment)).state != "READY":
        fix = f"computeai deployments {'start' if now.is_over else 'show'} {deployment} --wait"
        raise ComputeAIError(f"{deployment} is {now.state}", now.summary, fix)
    if not now.takes_tensors:
        raise InputError(
            f"{deployment} takes no tensors",
            fix=f"computeai {now.use_command} {deployment}",
        )
    look = partial(client.deployments.directory, deployment)
    results = predict.predict(look, client.locate, model or deployment, list(map(_named, inputs)), encoding)
    if output:
        _save(results, output)
    if as_json:
        click.echo(_as_json(results))
    for name, array in () if as_json or output else results.items():
        print_result(
            f"{name}: {array.dtype} {list(array.shape)}\n{numpy.array2string(array, precision=5, suppress_small=True)}"
        )


@click.command()
@deployment_argument
@click.option("--port", type=click.IntRange(0, 65535), metavar="N", help="Default: the same each time, if it is free.")
@click.option(
    "--socket",
    "path",
    type=click.Path(path_type=Path),
    metavar="PATH",
    help="Listen on a Unix socket, which nobody else can open or take over.",
)
@json_option
def connect(deployment: str, port: int | None, path: Path | None, as_json: bool) -> None:
    """Offer one local URL that follows a deployment from node to node, until Ctrl-C. Callers need a key."""
    from computeai_hpc.client.connect.local import Relay, listen, listen_at

    if path and port is not None:
        raise InputError("it listens on a --port or on a --socket", fix="leave one out")
    client = common.connect()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with ExitStack() as held, suppress(KeyboardInterrupt):
        if path:
            listener = listen_at(path := path.expanduser().absolute())
            held.callback(path.unlink, missing_ok=True)
        else:
            listener = listen(port, f"{Path.home()} {deployment}", common.warn)
        relay = Relay(partial(client.deployments.directory, deployment), client.locate, listener)
        held.callback(relay.close)
        url = relay.address if path else f"http://{relay.address}"
        print_result(json.dumps({"name": deployment, "url": url}) if as_json else url)
        print_status(
            f"HTTP and gRPC there reach {deployment}, with a key. Ctrl-C ends this, and leaves the deployment running."
        )
        shown = ""
        while True:
            now = relay.directory
            news = ", ".join(server.url for server in now.servers) or (
                "it has ended" if now.is_over else "no server is ready"
            )
            if news != shown:
                print_status(f"{time.strftime('%H:%M:%S')} {(shown := news)}")
            time.sleep(0.5)
