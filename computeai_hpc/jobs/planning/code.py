"""Decide what of the project a job gets."""

import os
from pathlib import Path
from typing import NamedTuple

from computeai_hpc.cluster.site.profile import Profile
from computeai_hpc.common.units import parse_size
from computeai_hpc.errors import InputError, printable
from computeai_hpc.jobs.planning import arguments
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.spec.plan import Code
from computeai_hpc.storage.snapshots import frozen_code, git
from computeai_hpc.storage.snapshots.project_scan import ProjectFile, ProjectScan
from computeai_hpc.storage.workspace.layout import Workspace

_FEW = 12


class Frozen(NamedTuple):
    code: Code
    entries: list[ProjectFile] | None = None  # None where there is nothing to store
    diff: bytes = b""


def project_of(folder: Path, home: Path) -> Path:
    root = git.find_root(folder)
    # A repository of dotfiles does not make a whole home one project.
    return folder if root is None or root == home else root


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
    named: set[str],
    own_environments: set[str],
) -> Frozen:
    """`named` paths are brought in whatever they are. The job installs `own_environments` itself."""
    repository = git.Repository(project)
    commit = repository.commit()
    diff = repository.diff() if commit else b""
    subfolder = str(folder.relative_to(project))
    if spec.in_place:
        return Frozen(Code(project=str(project), subfolder=subfolder, commit=commit, dirty=bool(diff)), None, diff)
    link = set()
    for text in spec.link or []:
        relative = arguments.relative(folder / text, project)
        if relative in (None, ".") or not os.path.lexists(folder / text):
            detail = f"It must be a file or folder in {project}."
            raise InputError(f'cannot link "{text}"', detail, "--in-place" if relative == "." else "check the path")
        link.add(str(relative))
    # A home's hidden entries are keys and caches, not code.
    hidden = {project / name for name in os.listdir(project) if name.startswith(".")} if project == home else set()
    reinstalled = {top / name for top in (project, folder) for name in own_environments}
    survey = ProjectScan(
        project,
        link=link,
        needed={subfolder, *(str(script.relative_to(project)) for script in scripts)},
        named=named,
        skip={workspace.root, workspace.durable, *hidden, *reinstalled, *not_code(spec, folder)},
        is_tracked=repository.is_tracked,
        link_over=parse_size(profile.link_over, "link_over"),
        max_size=parse_size(profile.snapshot_max_size, "snapshot_max_size"),
    )
    code = Code(
        project=str(project),
        subfolder=subfolder,
        snapshot=frozen_code.digest(project, survey.entries),
        files=survey.files,
        size=survey.size,
        linked=list(map(printable, survey.linked)),
        guarded=list(map(printable, survey.guarded)),
        environments=list(map(printable, survey.environments)),
        left_out=list(map(printable, survey.left_out)),
        commit=commit,
        dirty=bool(diff),
    )
    return Frozen(code, survey.entries, diff)


def notes_on_links(code: Code, has_probe: bool) -> list[str]:
    """Say which links a write may go through, although the user did not ask for them."""
    if not code.guarded:
        return []
    paths = ", ".join(code.guarded[:_FEW]) + (f" and {len(code.guarded) - _FEW:,} more" if code.guarded[_FEW:] else "")
    if has_probe:
        return [f"Python gets its own copy when it writes to {paths}. Other programs write through to your originals."]
    return [f"Without the probe, a write to {paths} changes your originals."]


def notes_on_arguments(words: list[str], folder: Path, code: Code) -> list[str]:
    """Paths that work where the user stands, and will not in the job's own folder."""
    notes = []
    for value in (word.rpartition("=")[2] for word in words[1:] if code.snapshot):
        if not value or os.path.isabs(value) or not os.path.exists(folder / value):
            continue
        relative = arguments.relative(folder / value, Path(code.project))
        if relative is None:
            notes.append(f"{value} is outside the project, so the job will not find it. Give its full path.")
        elif any(f"{relative}/".startswith(path.rstrip("/") + "/") for path in code.left_out):
            notes.append(f"{value} is left out as an earlier output. If the script only reads it, add --link {value}.")
    return notes
