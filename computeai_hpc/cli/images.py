"""images."""

from pathlib import Path

import click

from computeai_hpc.cli.common import (
    connect,
    full_path,
    json_option,
    print_result,
    print_status,
    say_json,
    say_table,
    topic,
)
from computeai_hpc.cli.progress import progress
from computeai_hpc.common.units import format_moment, format_size
from computeai_hpc.jobs.images import credentials_in, is_path


@topic
def images(as_json: bool) -> None:
    """Container images. `run --image` pulls one once, and keeps to it until `images pull` is asked again."""
    found = connect().images.all()
    if as_json:
        say_json(found)
    elif found:
        say_table(
            ("IMAGE", "DIGEST", "SIZE", "PULLED"),
            [(i.reference, i.digest[:19], format_size(i.size), format_moment(i.pulled)) for i in found],
        )
    else:
        print_status("None yet. Try: computeai images pull python:3.12")


@images.command()
@click.argument("image")
@click.option(
    "--registry-auth",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Docker's config.json, or OpenPAI's authFile.",
)
@json_option
def pull(image: str, registry_auth: Path | None, as_json: bool) -> None:
    """Pull an image, or what its tag means now. Jobs that have begun keep theirs."""
    credentials = credentials_in(registry_auth, image) if registry_auth else None
    with progress() as watcher:
        found = connect().images.pull(full_path(image) if is_path(image) else image, credentials, True, watcher)
    say_json(found) if as_json else print_result(f"{found.reference}: {found.digest} ({format_size(found.size)})")


@images.command()
@click.argument("image")
@click.option("--project", required=True, metavar="NAME", help="Whose members may use it.")
@click.option("--name", metavar="NAME", help="Default: the image's own.")
@json_option
def publish(image: str, project: str, name: str | None, as_json: bool) -> None:
    """Copy an image to a project, where it is project://PROJECT/NAME. It is pulled first, if need be."""
    with progress() as watcher:
        found = connect().images.publish(full_path(image) if is_path(image) else image, project, name, watcher)
    say_json(found) if as_json else print_result(f"{found.reference}: {found.digest} ({format_size(found.size)})")


@images.command()
@click.argument("image")
@json_option
def rm(image: str, as_json: bool) -> None:
    """Remove an image that no unfinished job uses."""
    found = connect().images.remove(full_path(image) if is_path(image) else image)
    say_json(found) if as_json else print_result(f"Removed {found.reference}")
