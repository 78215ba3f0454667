"""Container images.

computeai images list
computeai images pull docker://pytorch/pytorch
computeai images publish pytorch.sif --project vision
computeai images rm docker://pytorch/pytorch
"""

from pathlib import Path

import click

from computeai_hpc.cli.context import full_path, get_client
from computeai_hpc.cli.options import add_synonyms, ignored_yes_option, json_option, listing_group
from computeai_hpc.cli.output import print_list, print_outcome
from computeai_hpc.cli.progress import show_progress
from computeai_hpc.client.arguments import is_image_path, read_registry_login
from computeai_hpc.common.units import format_moment, format_size


@listing_group
def images(as_json: bool) -> None:
    """List container images. `run --image` pulls an image once, and uses that copy until the next `images pull`."""
    found = get_client().images.all()
    rows = [
        (image.reference, image.digest[:19], format_size(image.size), format_moment(image.pulled)) for image in found
    ]
    hint = "None yet. Try: computeai images pull python:3.12"
    print_list(found, ("IMAGE", "DIGEST", "SIZE", "PULLED"), rows, as_json, if_empty=hint)


def _resolve(image: str) -> str:
    return full_path(image) if is_image_path(image) else image


@images.command()
@click.argument("image")
@click.option(
    "--registry-auth",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="The registry's login: Docker's config.json, or OpenPAI's authFile.",
)
@json_option
def pull(image: str, registry_auth: Path | None, as_json: bool) -> None:
    """Pull an image, or the image that its tag points to now. Jobs that have started keep their image."""
    login = read_registry_login(registry_auth, image) if registry_auth else None
    with show_progress() as watcher:
        pulled = get_client().images.pull(_resolve(image), login, True, watcher)
    print_outcome(pulled, f"{pulled.reference}: {pulled.digest} ({format_size(pulled.size)})", as_json)


@images.command()
@click.argument("image")
@click.option("--project", required=True, metavar="NAME", help="The project whose members may use the image.")
@click.option("--name", metavar="NAME", help="Default: the image's own name.")
@json_option
def publish(image: str, project: str, name: str | None, as_json: bool) -> None:
    """Copy an image to a project, where its name is project://PROJECT/NAME. The image is pulled first, if need be."""
    with show_progress() as watcher:
        copy = get_client().images.publish(_resolve(image), project, name, watcher)
    print_outcome(copy, f"{copy.reference}: {copy.digest} ({format_size(copy.size)})", as_json)


@images.command()
@click.argument("image")
@json_option
@ignored_yes_option
def rm(image: str, as_json: bool) -> None:
    """Remove an image that no unfinished job uses."""
    removed = get_client().images.remove(_resolve(image))
    print_outcome(removed, f"Removed {removed.reference}", as_json)


add_synonyms(images, add="pull")
