"""Decide what of the project a job gets."""

import os
from pathlib import Path
from typing import NamedTuple

from computeai_hpc.errors import InputError, printable
from computeai_hpc.sites.profile import Profile
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.spec.plan import Code
from computeai_hpc.spec.units import parse_size
from computeai_hpc.workspace import git, snapshots
from computeai_hpc.workspace.layout import Workspace
from computeai_hpc.workspace.survey import Entry, Survey


class Frozen(NamedTuple):
    code: Code
    entries: list[Entry] | None = None  # None where there is nothing to store
    diff: bytes = b""


def project_of(folder: Path, home: Path) -> Path:
    root = git.find_root(folder)
    # A repository of dotfiles does not make a whole home one project.
    return folder if root is None or root == home else root


def _relative(path: Path, project: Path) -> str | None:
    path = Path(os.path.realpath(path.parent), path.name) if path.name != ".." else Path(os.path.realpath(path))
    return str(path.relative_to(project)) if path.is_relative_to(project) else None


def not_code(spec: JobSpec, folder: Path) -> set[Path]:
    """A registry's secret, and images."""
    named = (spec.registry_auth, spec.image, *(role.image for role in spec.roles or []))
    return {Path(os.path.abspath(folder / os.path.expanduser(text))) for text in named if text}


def freeze(
    spec: JobSpec,
    folder: Path,
    project: Path,
    scripts: list[Path],
    profile: Profile,
    workspace: Workspace,
    home: Path,
) -> Frozen:
    repository = git.Repository(project)
    commit = repository.commit()
    diff = repository.diff() if commit else b""
    subfolder = str(folder.relative_to(project))
    if spec.in_place:
        return Frozen(Code(project=str(project), subfolder=subfolder, commit=commit, dirty=bool(diff)), None, diff)
    link = set()
    for text in spec.link or []:
        relative = _relative(folder / text, project)
        if relative in (None, ".") or not os.path.lexists(folder / text):
            detail = f"It must be a file or folder in {project}."
            raise InputError(f'cannot link "{text}"', detail, "--in-place" if relative == "." else "check the path")
        link.add(str(relative))
    # A home's hidden entries are keys and caches, not code.
    hidden = {project / name for name in os.listdir(project) if name.startswith(".")} if project == home else set()
    survey = Survey(
        project,
        link=link,
        needed={subfolder, *(str(script.relative_to(project)) for script in scripts)},
        skip={workspace.root, workspace.durable, *hidden, *not_code(spec, folder)},
        is_tracked=repository.is_tracked,
        link_over=parse_size(profile.link_over, "link_over"),
        max_size=parse_size(profile.snapshot_max_size, "snapshot_max_size"),
    )
    code = Code(
        project=str(project),
        subfolder=subfolder,
        snapshot=snapshots.digest(project, survey.entries),
        files=survey.files,
        size=survey.size,
        linked=list(map(printable, survey.linked)),
        left_out=list(map(printable, survey.left_out)),
        commit=commit,
        dirty=bool(diff),
    )
    return Frozen(code, survey.entries, diff)


def notes_on_arguments(words: list[str], folder: Path, code: Code) -> list[str]:
    """Paths that work where the user stands, and will not in the job's own folder."""
    notes = []
    for value in (word.rpartition("=")[2] for word in words[1:] if code.snapshot):
        if not value or os.path.isabs(value) or not os.path.exists(folder / value):
            continue
        relative = _relative(folder / value, Path(code.project))
        if relative is None:
            notes.append(f"{value} is outside the project, so the job will not find it. Give its full path.")
        elif any(f"{relative}/".startswith(path.rstrip("/") + "/") for path in code.left_out):
            notes.append(f"{value} is left out as an earlier output. If the script reads it, add --link {value}.")
    return notes
