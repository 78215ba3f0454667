"""hf:// and modelscope://, through the hubs' own clients, which resume and know the user's token."""

import os
import re
import sys
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from computeai_hpc.errors import ComputeAIError, InputError
from computeai_hpc.store import folders
from computeai_hpc.store.draft import Draft
from computeai_hpc.workspace import files

_CLIENTS = {"hf": "huggingface_hub", "modelscope": "modelscope_hub"}
_CLIENTS_OWN = (".cache", ".gitattributes", ".download_state", "._____temp", ".msc", ".mv", ".mdl", ".lock")
# Most models on a hub are there several times over.
_OTHER_FRAMEWORKS = (
    ".bin",
    ".h5",
    ".msgpack",
    ".ot",
    ".onnx",
    ".onnx_data",
    ".tflite",
    ".pt",
    ".pth",
    ".mlmodel",
    ".xml",
)


def is_hub(source: str) -> bool:
    return source.partition("://")[0] in _CLIENTS and "://" in source


def _hugging_face(
    repository: str, kind: str, revision: str | None, only: list[str], into: Path, environ: Mapping[str, str]
) -> str:
    from huggingface_hub import HfApi
    from huggingface_hub.utils import filter_repo_objects  # type: ignore[attr-defined]

    api = HfApi(endpoint=environ.get("HF_ENDPOINT"), token=environ.get("HF_TOKEN"))
    info = (api.model_info if kind == "model" else api.dataset_info)(repository, revision=revision)
    names = [sibling.rfilename for sibling in info.siblings or []]
    surplus = kind == "model" and not only and any(name.endswith(".safetensors") for name in names)
    ignored = [f"*{suffix}" for suffix in _OTHER_FRAMEWORKS] if surplus else None
    chosen: dict[str, Any] = {"allow_patterns": only or None, "ignore_patterns": ignored}
    # What an earlier try left of another revision would be taken for part of this one.
    if files.read_if_whole(mark := into.with_name("revision.json"), str) != info.sha:
        files.delete_tree(into)
        into.mkdir(parents=True)
        files.replace(mark, info.sha)
    api.snapshot_download(repository, repo_type=kind, revision=info.sha, local_dir=into, **chosen)
    # When the hub fails in the middle, the client returns whatever the folder holds.
    if missing := [name for name in filter_repo_objects(names, **chosen) if not (into / name).exists()]:
        raise ConnectionError(f"{missing[0]} has not arrived")
    return str(info.sha)


def _modelscope(
    repository: str, kind: str, revision: str | None, only: list[str], into: Path, environ: Mapping[str, str]
) -> str:
    from modelscope_hub import HubApi

    api = HubApi(endpoint=environ.get("MODELSCOPE_ENDPOINT"), token=environ.get("MODELSCOPE_API_TOKEN"))
    cache = into.with_name("cache")
    api.download_repo(repository, kind, revision=revision, local_dir=into, cache_dir=cache, allow_patterns=only or None)
    return revision or "master"


def fetch(draft: Draft, source: str, only: list[str], environ: Mapping[str, str]) -> str:
    """The source, with the revision that was taken."""
    hub, kind = source.partition("://")[0], draft.shelf.noun
    found = re.fullmatch(r"\w+://(?:(?:dataset|model)s/(?=.+/))?([\w.-]+(?:/[\w.-]+)?)/?(?:@([\w./-]+))?", source)
    if not found:
        raise InputError(
            f'"{source}" does not name a {kind} on a hub', fix=f"{hub}://ORG/NAME, or {hub}://ORG/NAME@REVISION"
        )
    if find_spec(_CLIENTS[hub]) is None:
        package = _CLIENTS[hub].replace("_", "-")
        raise ComputeAIError(f"{hub}:// needs the hub's own client", fix=f"{sys.executable} -m pip install {package}")
    download: Callable[..., str] = _hugging_face if hub == "hf" else _modelscope
    into = draft.incoming / "repository"
    only = [glob for typed in map(os.path.normpath, only) for glob in (typed, f"{typed}/*")]  # it may be a folder
    try:
        revision = download(found[1], kind, found[2], only, into, environ)
    except Exception as error:  # each client has errors of its own, and its HTTP library's
        if isinstance(error, OSError) and error.errno in files.FULL:
            raise
        said = f"{type(error).__name__}: {str(error).strip()[:600]}"
        # LocalEntryNotFoundError is a FileNotFoundError, and means that the hub did not answer.
        if not isinstance(error, FileNotFoundError) and re.search(
            "NotFound|NotExist|Gated|Authentication|PermissionDenied|Validation", type(error).__name__
        ):
            raise InputError(
                f"the hub does not give out {source}", said, "check the name, or log in to the hub"
            ) from None
        raise ComputeAIError(f"cannot download {source}", said, "again: it goes on from here") from None
    into.mkdir(parents=True, exist_ok=True)
    for item in list(folders.walk(into, "", lambda name: name in _CLIENTS_OWN or folders.is_litter(name))):
        if not item.is_folder:
            draft.take(item.path, Path(item.source))
    return f"{hub}://{found[1]}@{revision}"
