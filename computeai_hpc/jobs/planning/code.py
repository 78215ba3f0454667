"""Decide what of the project a job gets."""

import os
from pathlib import Path
from typing import NamedTuple

import msgspec

from computeai_hpc.cluster.site.profile import Profile
from computeai_hpc.common.units import parse_size
from computeai_hpc.errors import InputError, printable
from computeai_hpc.jobs.planning import arguments
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.spec.plan import Code
from computeai_hpc.storage.snapshots import frozen_code, git
from computeai_hpc.storage.snapshots.project_scan import ProjectFile, ProjectScan
from computeai_hpc.storage.workspace.layout import Workspace

_MOST_LINKS_SHOWN = 12


class Frozen(NamedTuple):
    """A job's code, and what a submit must store of it."""

    code: Code
    entries: list[ProjectFile] | None = None  # None means that there is nothing to store.
    diff: bytes = b""


class ProjectSource(NamedTuple):
    """Where a job's code comes from."""

    project: Path
    folder: Path  # The user submitted from this folder of the project.
    home: Path


class CodeNeeds(NamedTuple):
    """What the job's command says about the frozen copy."""

    scripts: list[Path]
    inputs: set[str]  # The arguments name these paths, so they are brought in whatever they are.
    own_environments: set[str]  # The job installs these itself, so they are left out.


def find_project(folder: Path, home: Path) -> Path:
    """Return the root of the folder's git repository, or else the folder itself."""
    root = git.find_root(folder)
    # A repository of dotfiles does not make a whole home one project.
    if root is None or root == home:
        return folder
    return root


def not_code(spec: JobSpec, folder: Path) -> set[Path]:
    """Return the paths that are never frozen: the login for a registry, and images."""
    named = [spec.registry_auth, spec.image, *(role.image for role in spec.roles or [])]
    return {Path(os.path.abspath(folder / os.path.expanduser(text))) for text in named if text}


def leave_in_place(source: ProjectSource) -> Frozen:
    """Return the code of a job that runs in the project itself."""
    return _read_git_state(source, git.Repository(source.project))


def _read_git_state(source: ProjectSource, repository: git.Repository) -> Frozen:
    commit = repository.commit()
    diff = repository.diff() if commit else b""
    subfolder = str(source.folder.relative_to(source.project))
    code = Code(project=str(source.project), subfolder=subfolder, commit=commit, dirty=bool(diff))
    return Frozen(code, diff=diff)


def freeze(spec: JobSpec, source: ProjectSource, needs: CodeNeeds, profile: Profile, workspace: Workspace) -> Frozen:
    """Scan the project, and return what the job's frozen copy will hold. Nothing is stored yet."""
    project = source.project
    repository = git.Repository(project)
    unfrozen = _read_git_state(source, repository)
    scripts = [str(script.relative_to(project)) for script in needs.scripts]
    scan = ProjectScan(
        project,
        link={_locate_link(text, source) for text in spec.link or []},
        needed={unfrozen.code.subfolder, *scripts},
        named=needs.inputs,
        skip={workspace.root, workspace.durable} | _list_skipped(spec, source, needs),
        is_tracked=repository.is_tracked,
        link_over=parse_size(profile.link_over, "link_over"),
        max_size=parse_size(profile.snapshot_max_size, "snapshot_max_size"),
    )
    code = msgspec.structs.replace(
        unfrozen.code,
        snapshot=frozen_code.digest(project, scan.entries),
        files=scan.files,
        size=scan.size,
        linked=list(map(printable, scan.linked)),
        guarded=list(map(printable, scan.guarded)),
        environments=list(map(printable, scan.environments)),
        left_out=list(map(printable, scan.left_out)),
    )
    return Frozen(code, scan.entries, unfrozen.diff)


def _locate_link(text: str, source: ProjectSource) -> str:
    """Return the path of a --link relative to the project."""
    path = source.folder / text
    relative = arguments.locate_in_project(path, source.project)
    if relative is None or relative == "." or not os.path.lexists(path):
        fix = "--in-place" if relative == "." else "check the path"
        raise InputError(f'cannot link "{text}"', f"It must be a file or folder in {source.project}.", fix)
    return relative


def _list_skipped(spec: JobSpec, source: ProjectSource, needs: CodeNeeds) -> set[Path]:
    skipped = not_code(spec, source.folder)
    for name in needs.own_environments:
        skipped |= {source.project / name, source.folder / name}
    if source.project == source.home:
        # A home's hidden entries are keys and caches, not code.
        skipped |= {source.home / name for name in os.listdir(source.home) if name.startswith(".")}
    return skipped


def note_links(code: Code, has_probe: bool) -> list[str]:
    """Return a note on the links that a write may go through, although the user did not ask for them."""
    if not code.guarded:
        return []
    paths = ", ".join(code.guarded[:_MOST_LINKS_SHOWN])
    if len(code.guarded) > _MOST_LINKS_SHOWN:
        paths += f" and {len(code.guarded) - _MOST_LINKS_SHOWN:,} more"
    if has_probe:
        return [f"Python gets its own copy when it writes to {paths}. Other programs write through to your originals."]
    return [f"Without the probe, a write to {paths} changes your originals."]


def _leads_through_link(path: Path, code: Code) -> bool:
    typed = Path(os.path.normpath(path))
    return any(typed.is_relative_to(Path(code.project, link)) for link in code.linked)


def note_missing_arguments(command: list[str], folder: Path, code: Code) -> list[str]:
    """Return a note for each path in the command that works where the user stands, but not in the frozen copy."""
    if not code.snapshot:
        return []
    notes = []
    for word in command[1:]:
        value = word.rpartition("=")[2]
        if not arguments.is_relative_path(value, folder):
            continue
        relative = arguments.locate_in_project(folder / value, Path(code.project))
        if relative is None and _leads_through_link(folder / value, code):
            continue
        if relative is None:
            notes.append(f"{value} is outside the project, so the job will not find it. Give its full path.")
        elif any(f"{relative}/".startswith(path.rstrip("/") + "/") for path in code.left_out):
            notes.append(f"{value} is left out as an earlier output. If the script only reads it, add --link {value}.")
    return notes
