"""Declare how a method of the client is called from a laptop. client/remote/rpc/ carries out the calls."""

from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple, TypeVar

Method = TypeVar("Method", bound=Callable[..., object])

# What a parameter names on the laptop. client/remote/sync/parameters.py has a function that sends each kind.
UploadKind = Literal[
    "project",  # A folder from which a job is submitted.
    "project_of_job",  # A job, whose project is sent again for fresh code.
    "project_of_rerun",  # A job, whose project is sent again for a new job.
    "new_dataset",  # A path that becomes a version of a dataset.
    "new_code",
    "new_model",
    "dataset_edits",  # Paths, each with its place in a dataset.
    "model",  # A model to use, which may be a path.
    "model_or_project",  # The same, unless the user's own server is served from its project.
    "loader",  # Options that may name a module, whose code goes with the call.
    "nothing",  # A working folder that is not sent. The home on the cluster stands in for that folder.
]
# What a method copies to the laptop's folder, which its parameter `folder` names.
DownloadKind = Literal["version", "outputs"]


class Declaration(NamedTuple):
    once: bool
    uploads: Mapping[str, UploadKind]
    downloads: DownloadKind | None
    returns_folder: str | None
    returns_secret: bool


def remote(
    *,
    once: bool = False,
    uploads: Mapping[str, UploadKind] | None = None,
    downloads: DownloadKind | None = None,
    returns_folder: str | None = None,
    returns_secret: bool = False,
) -> Callable[[Method], Method]:
    """Declare that a laptop may call this method over SSH.

    msgspec decodes the arguments and the result by the method's annotations, so these must be types of plain data.
    Two parameters are known by name: `watcher` gets reports of progress, and a `dry_run` may always be repeated.

    once: A second run would not leave things as the first did, so a repeated call gets the first call's answer.
    uploads: These parameters name files on the laptop, which are sent first, in this order.
    downloads: The method copies files of this kind to the laptop.
    returns_folder: This field of the result is a project's folder. A laptop gets its own, and not the cluster's copy.
    returns_secret: The answer may not be stored on the cluster, so the call is never repeated.
    """

    def declare(method: Method) -> Method:
        vars(method)["declaration"] = Declaration(once, uploads or {}, downloads, returns_folder, returns_secret)
        return method

    return declare


def cluster_only(method: Method) -> Method:
    """Declare that only code on the cluster may call this public method."""
    vars(method)["declaration"] = None
    return method


def find_declaration(method: object) -> Declaration | None:
    """Return what `remote` has declared about a method, or None if a laptop may not call the method."""
    return getattr(method, "declaration", None)
