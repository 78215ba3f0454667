"""Move the files that a call's parameters name, with one function for each kind of upload in common/rpc.py.

The registry's modules are imported where they are used, because most calls do not need them.
"""

import os
import re
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec.structs import replace

from computeai_hpc.client import Client
from computeai_hpc.client.remote.rpc.link import Link
from computeai_hpc.client.remote.rpc.messages import DownloadRequest, OutputsRequest
from computeai_hpc.client.remote.sync import transfer
from computeai_hpc.client.remote.sync.sender import Sender
from computeai_hpc.client.remote.sync.transfer import TransferItem
from computeai_hpc.common.progress import ProgressMeter
from computeai_hpc.common.rpc import DownloadKind, UploadKind
from computeai_hpc.errors import InputError
from computeai_hpc.spec.job import JobSpec, overlay
from computeai_hpc.storage.versions import folders, model_files
from computeai_hpc.storage.versions.manifest import ManifestEntry

if TYPE_CHECKING:
    from computeai_hpc.client.remote.sync.outputs import CopiedOutputs
    from computeai_hpc.jobs.submission.dispatch import Submitted
    from computeai_hpc.registry.collection import Collection


class PendingCall(NamedTuple):
    """A call that waits for the files of one of its parameters."""

    cluster: Client  # This client sends no files.
    sender: Sender
    parameter: str
    arguments: dict[str, Any]
    proceed: Callable[[dict[str, Any]], Any]  # This makes the call with some arguments changed, and returns its result.

    @property
    def value(self) -> Any:
        return self.arguments[self.parameter]


def _send_nothing(call: PendingCall) -> Any:
    return call.proceed({call.parameter: "."})


def _send_loader(call: PendingCall) -> Any:
    if call.value is None:
        return call.proceed({})
    return call.proceed({call.parameter: call.value.collected()})


def _send_model(call: PendingCall) -> Any:
    source = call.value
    if not source:
        return call.proceed({})
    # A Triton repository is served from where it lies, so its copy must stay.
    stays = os.path.isabs(source) and model_files.is_repository(Path(source))
    with call.sender.send_path(source, call.arguments["watcher"], stays=stays) as on_cluster:
        return call.proceed({call.parameter: on_cluster})


def _send_model_or_project(call: PendingCall) -> Any:
    options = call.arguments["options"]
    calling = call.arguments["calling"]
    if options.health is None:
        with_loader = {"calling": calling.collected()}
        return _send_model(call._replace(proceed=lambda changes: call.proceed(with_loader | changes)))
    job = replace(call.arguments["spec"], command=options.arguments)
    with call.sender.project(calling.folder, job, in_place=not call.arguments["dry_run"]) as sent:
        options = replace(options, arguments=sent.spec.command or [])
        return call.proceed({"options": options, "calling": replace(calling, folder=sent.folder)})


def _send_new_version(
    call: PendingCall, collection: "Collection", source: str, only: list[str] | None, skips: Callable[[str], bool]
) -> Any:
    """Add a version from a copy on the cluster, and then record the laptop's path as the version's source."""
    from computeai_hpc.registry.sources import fetch

    def keeps(path: str) -> bool:
        return not only or fetch.matches(path, only)

    with call.sender.send_path(source, call.arguments["watcher"], keeps=keeps, skips=skips) as on_cluster:
        version = call.proceed({call.parameter: on_cluster})
    if on_cluster == source:
        return version
    return collection.set_source(version.reference, source)


def _send_new_dataset(call: PendingCall) -> Any:
    if call.arguments["link"]:  # A linked path is always the cluster's.
        return call.proceed({})
    return _send_new_version(call, call.cluster.datasets, call.value, call.arguments["only"], folders.is_litter)


def _send_new_code(call: PendingCall) -> Any:
    from computeai_hpc.registry.code import is_not_code

    return _send_new_version(call, call.cluster.code, call.value, None, is_not_code)


def _send_new_model(call: PendingCall) -> Any:
    from computeai_hpc.registry.models import FOLDER_MARKERS

    source = call.value
    if os.path.basename(source) in FOLDER_MARKERS:
        source = os.path.dirname(source)
    return _send_new_version(call, call.cluster.models, source, call.arguments["only"], folders.is_litter)


def _send_dataset_edits(call: PendingCall) -> Any:
    on_cluster = {}
    with ExitStack() as stack:
        # Each source is locked once, and all commands lock theirs in the same order.
        for source in sorted({source for source, _ in call.value}):
            on_cluster[source] = stack.enter_context(call.sender.send_path(source, call.arguments["watcher"]))
        return call.proceed({call.parameter: [(on_cluster[source], target) for source, target in call.value]})


def _pull_with_credentials(call: PendingCall, spec: JobSpec) -> JobSpec:
    """Pull the job's images if the registry's credentials are on this machine, and return the job without them.

    The secret goes with the call, and so into no file on the cluster.
    """
    if not spec.registry_auth:
        return spec
    auth_file = Path(call.value, os.path.expanduser(spec.registry_auth))
    if not auth_file.is_file():
        return spec
    from computeai_hpc.jobs.images import credentials_in

    images = {role.image or spec.image for role in spec.roles} if spec.roles else {spec.image}
    if not call.arguments["dry_run"]:
        for image in filter(None, images):
            call.cluster.images.pull(image, credentials_in(auth_file, image))
    return replace(spec, registry_auth=None)


def _send_project(call: PendingCall) -> Any:
    if not os.path.isdir(call.value):  # This is the folder of a job that was submitted on the cluster itself.
        return call.proceed({})
    spec = call.arguments["spec"]
    in_place = bool(spec.in_place) and not call.arguments["dry_run"]
    with call.sender.project(call.value, spec, in_place) as sent:
        submitted = call.proceed({call.parameter: sent.folder, "spec": _pull_with_credentials(call, sent.spec)})
    return _add_notes(submitted, sent.notes)


def _add_notes(submitted: "Submitted", notes: list[str]) -> "Submitted":
    plan = replace(submitted.plan, notes=[*notes, *submitted.plan.notes])
    return replace(submitted, plan=plan)


def _check_can_send_again(project: str, spec: JobSpec) -> None:
    if not os.path.isdir(project):
        raise InputError(f"{project}, from which the job was submitted, is gone", fix="put that folder back")
    for word in spec.command or []:
        if re.search(r"/uploads/\w+/files/", word):
            title = f"{os.path.basename(word)} is outside the project, so it cannot be sent again"
            raise InputError(title, fix="computeai run")


def _send_project_of_job(call: PendingCall) -> Any:
    if not call.arguments["fresh_code"]:
        return call.proceed({})
    spec, folder, _ = call.cluster.jobs.original(call.value)
    project = call.sender.find_own_folder(folder)
    if not project:
        return call.proceed({})
    _check_can_send_again(project, spec)
    links = [*(spec.link or []), *(call.arguments["changes"].link or [])]
    is_user_script = not spec.command and not spec.roles
    with call.sender.project(project, replace(spec, link=links), in_place=bool(spec.in_place) or is_user_script):
        return call.proceed({})


def _send_project_of_rerun(call: PendingCall) -> Any:
    if call.arguments["same_code"]:
        return call.proceed({})
    spec, folder, _ = call.cluster.jobs.original(call.value)
    project = call.sender.find_own_folder(folder)
    if not project or not (spec.command or spec.roles):
        return call.proceed({})
    _check_can_send_again(project, spec)
    changes = call.arguments["changes"]
    earlier_words = spec.command or []
    # The files that the new job may need are those that the old or the new arguments name.
    both = replace(overlay(spec, changes), command=[*earlier_words, *(changes.command or [])])
    with call.sender.project(project, both, bool(both.in_place) and not call.arguments["dry_run"]) as sent:
        at_home = call._replace(arguments=call.arguments | {call.parameter: project})
        is_pulled = _pull_with_credentials(at_home, sent.spec).registry_auth != both.registry_auth
        changes = replace(
            changes,
            command=(sent.spec.command or [])[len(earlier_words) :] or None,
            sweep_file=changes.sweep_file and sent.spec.sweep_file,
            link=changes.link and sent.spec.link,
            registry_auth=None if is_pulled else changes.registry_auth,
        )
        submitted = call.proceed({"changes": changes})
    return _add_notes(submitted, sent.notes)


class Uploader(NamedTuple):
    send: Callable[[PendingCall], Any]
    reads: tuple[str, ...] = ()  # A method that declares this kind of upload must have these parameters too.


UPLOADERS: dict[UploadKind, Uploader] = {
    "project": Uploader(_send_project, ("spec", "dry_run")),
    "project_of_job": Uploader(_send_project_of_job, ("changes", "fresh_code")),
    "project_of_rerun": Uploader(_send_project_of_rerun, ("changes", "same_code", "dry_run")),
    "new_dataset": Uploader(_send_new_dataset, ("link", "only", "watcher")),
    "new_code": Uploader(_send_new_code, ("watcher",)),
    "new_model": Uploader(_send_new_model, ("only", "watcher")),
    "dataset_edits": Uploader(_send_dataset_edits, ("watcher",)),
    "model": Uploader(_send_model, ("watcher",)),
    "model_or_project": Uploader(_send_model_or_project, ("spec", "options", "calling", "dry_run", "watcher")),
    "loader": Uploader(_send_loader),
    "nothing": Uploader(_send_nothing),
}


def _download_version(link: Link, topic: str, arguments: dict[str, Any]) -> list[str]:
    """Copy a version's files to the folder, and return their paths within that folder."""
    request = DownloadRequest(topic, arguments["reference"], arguments["only"])
    meter = ProgressMeter(arguments["watcher"])
    return link.persist(partial(_download_once, link, request, Path(arguments["folder"]), arguments["force"], meter))


def _download_once(link: Link, request: DownloadRequest, folder: Path, force: bool, meter: ProgressMeter) -> list[str]:
    from computeai_hpc.registry import export

    with link.open(request) as stream:
        entries = stream.get(list[ManifestEntry])
        items = stream.get(list[TransferItem])
        transfer.check_paths(items)
        wanted = {entry.path for entry in export.find_missing(folder, entries, folder, force)}
        missing = [index for index, item in enumerate(items) if item.path in wanted]
        transfer.receive(stream, folder, items, missing, meter)
        return [item.path for item in items if item.kind != "folder"]


def _download_outputs(link: Link, topic: str, arguments: dict[str, Any]) -> "CopiedOutputs":
    from computeai_hpc.client.remote.sync.outputs import OutputsCopy, RemoteOutputs

    copy = OutputsCopy(Path(arguments["folder"]), arguments["force"], ProgressMeter(arguments["watcher"]))

    def take_pass() -> "CopiedOutputs":
        with link.open(OutputsRequest(arguments["job"], arguments["paths"])) as stream:
            return copy.take_from(RemoteOutputs(stream))

    return copy.complete(partial(link.persist, take_pass), is_whole_job=not arguments["paths"])


class Downloader(NamedTuple):
    receive: Callable[[Link, str, dict[str, Any]], Any]
    reads: tuple[str, ...]


DOWNLOADERS: dict[DownloadKind, Downloader] = {
    "version": Downloader(_download_version, ("reference", "folder", "only", "force", "watcher")),
    "outputs": Downloader(_download_outputs, ("job", "folder", "paths", "force", "watcher")),
}
