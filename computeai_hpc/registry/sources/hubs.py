"""Fetch hf:// and modelscope:// through the hubs' own clients, which resume and know the user's token."""

import glob
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path

from computeai_hpc.common import extras, files
from computeai_hpc.errors import ComputeAIError, InputError, printable
from computeai_hpc.registry.sources import hub_choice, room
from computeai_hpc.storage.versions import folders
from computeai_hpc.storage.versions.draft import Draft

_CLIENTS = {"hf": "huggingface_hub", "modelscope": "modelscope_hub"}  # Each key is also the name of an extra.
_CLIENTS_OWN_FILES = (".cache", ".gitattributes", ".download_state", "._____temp", ".msc", ".mv", ".mdl", ".lock")
_SOURCE = re.compile(
    r"\w+://(?:(?:dataset|model)s/(?=.+/))?(?P<name>[\w.-]+(?:/[\w.-]+)?)/?(?:@(?P<revision>[\w./-]+))?"
)
_REFUSALS = re.compile("NotFound|NotExist|Gated|Authentication|PermissionDenied|Validation")


def is_hub(source: str) -> bool:
    return source.partition("://")[0] in _CLIENTS and "://" in source


class _HuggingFaceRepository:
    def __init__(self, name: str, kind: str, revision: str | None, environ: Mapping[str, str]) -> None:
        from huggingface_hub import HfApi

        self._api = HfApi(endpoint=environ.get("HF_ENDPOINT"), token=environ.get("HF_TOKEN"))
        self._name = name
        self._kind = kind
        describe = self._api.model_info if kind == "model" else self._api.dataset_info
        info = describe(name, revision=revision)
        self._files = [sibling.rfilename for sibling in info.siblings or []]
        self.revision = str(info.sha)
        self.source = f"hf://{name}@{self.revision}"

    def sizes(self) -> dict[str, int]:
        tree = self._api.list_repo_tree(self._name, recursive=True, revision=self.revision, repo_type=self._kind)
        return {entry.path: entry.size for entry in tree if hasattr(entry, "size")}

    def download(self, patterns: list[str], into: Path) -> None:
        self._api.snapshot_download(
            self._name,
            repo_type=self._kind,
            revision=self.revision,
            local_dir=into,
            cache_dir=into.with_name("cache"),
            allow_patterns=patterns or None,
        )
        # When the hub fails in the middle, the client returns whatever the folder holds.
        for name in self._files:
            if (not patterns or _matches(name, patterns)) and not (into / name).exists():
                raise ConnectionError(f"{name} has not arrived")


class _ModelScopeRepository:
    def __init__(self, name: str, kind: str, revision: str | None, environ: Mapping[str, str]) -> None:
        from modelscope_hub import HubApi

        self._api = HubApi(endpoint=environ.get("MODELSCOPE_ENDPOINT"), token=environ.get("MODELSCOPE_API_TOKEN"))
        self._name = name
        self._kind = kind
        self.revision = revision or "master"
        self.source = f"modelscope://{name}@{self.revision}"

    def sizes(self) -> dict[str, int]:
        listed = self._api.list_repo_files(self._name, self._kind, revision=self.revision)
        return {entry.path: entry.size for entry in listed if not entry.is_dir}

    def download(self, patterns: list[str], into: Path) -> None:
        self._api.download_repo(
            self._name,
            self._kind,
            revision=self.revision,
            local_dir=into,
            cache_dir=into.with_name("cache"),
            allow_patterns=patterns or None,
        )


_HubRepository = _HuggingFaceRepository | _ModelScopeRepository


def _matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


@contextmanager
def _open_repository(source: str, kind: str, environ: Mapping[str, str]) -> Iterator[_HubRepository]:
    """Yield the repository, and turn whatever its client raises into an error of ours."""
    hub = source.partition("://")[0]
    found = _SOURCE.fullmatch(source)
    if not found:
        fix = f"{hub}://ORG/NAME, or {hub}://ORG/NAME@REVISION"
        raise InputError(f'"{source}" does not name a {kind} on a hub', fix=fix)
    extras.require(_CLIENTS[hub], hub, f"{hub}://")
    client = _HuggingFaceRepository if hub == "hf" else _ModelScopeRepository
    try:
        yield client(found["name"], kind, found["revision"], environ)
    except ComputeAIError:
        raise
    except Exception as error:  # Each client has errors of its own, and its HTTP library's.
        if isinstance(error, OSError) and error.errno in files.FULL:
            raise
        reason = f"{type(error).__name__}: {str(error).strip()[:600]}"
        # LocalEntryNotFoundError is a FileNotFoundError, and means that the hub did not answer.
        if not isinstance(error, FileNotFoundError) and _REFUSALS.search(type(error).__name__):
            fix = "check the name, or log in to the hub"
            raise InputError(f"the hub does not give out {source}", reason, fix) from None
        raise ComputeAIError(f"cannot download {source}", reason, "again: it goes on from here") from None


def _prepare_download_folder(draft: Draft, repository: _HubRepository) -> Path:
    """Return the folder to download to. What an earlier try left of another revision is deleted."""
    into = draft.incoming / "repository"
    mark = draft.incoming / "revision.json"
    if files.read_if_whole(mark, str) != repository.revision:
        files.delete_tree(into)
    into.mkdir(parents=True, exist_ok=True)
    files.replace(mark, repository.revision)
    return into


def _download_exactly(repository: _HubRepository, sizes: dict[str, int], into: Path) -> None:
    # An interrupted download has left whole files, and parts of files under the client's own names.
    arrived = sum(path.stat().st_size for path in into.rglob("*") if path.is_file())
    room.check(into, repository.source, max(0, sum(sizes.values()) - arrived), len(sizes))
    if sizes:
        repository.download([glob.escape(name) for name in sizes], into)


def _choose_model_files(draft: Draft, repository: _HubRepository, patterns: list[str]) -> dict[str, int]:
    sizes = repository.sizes()
    if patterns:
        return {name: size for name, size in sizes.items() if _matches(name, patterns)}
    chosen = hub_choice.needed(sizes)
    taken = [name for name in chosen if name.endswith(".gguf")]
    if taken and len(chosen) < len(sizes):
        draft.meter.announce(printable(f"taking {taken[0]}; `computeai models add --only` picks another"))
    return {name: sizes[name] for name in chosen}


def fetch(draft: Draft, source: str, only: list[str], environ: Mapping[str, str]) -> str:
    """Fill the draft, and return the source with the revision that was taken."""
    # What was typed may be a folder.
    patterns = [pattern for typed in map(os.path.normpath, only) for pattern in (typed, f"{typed}/*")]
    with _open_repository(source, draft.store.noun, environ) as repository:
        into = _prepare_download_folder(draft, repository)
        if draft.store.kind == "models":
            _download_exactly(repository, _choose_model_files(draft, repository, patterns), into)
        else:
            repository.download(patterns, into)
    for item in list(folders.walk(into, "", lambda name: name in _CLIENTS_OWN_FILES or folders.is_litter(name))):
        if not item.is_folder:
            draft.take(item.path, Path(item.source))
    return repository.source


def fetch_files(draft: Draft, source: str, sizes: dict[str, int], environ: Mapping[str, str]) -> Path:
    """Download the named files alone, and return the folder that has them."""
    with _open_repository(source, draft.store.noun, environ) as repository:
        into = _prepare_download_folder(draft, repository)
        _download_exactly(repository, sizes, into)
    return into
