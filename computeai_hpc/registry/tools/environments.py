"""Make and find the environments of the tools that we set up, and tell whether a purge has taken any of their files.

An environment cannot be moved. So it is made under a name of its own, and the link NAME-KEY-BUILD is pointed at it
once it is whole.
"""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from computeai_hpc.cluster.site.profile import Tool
from computeai_hpc.common import files
from computeai_hpc.storage.workspace.layout import Workspace

ANY_BUILD = "any"  # This is the build of a tool that has only one.
_INVENTORY = "inventory.json"
_FOLDER_NAME = re.compile(r".+-[0-9a-f]{8}-.+\.[0-9a-f]{8}")


def home(workspace: Workspace) -> Path:
    """Return the folder that has all environments."""
    return workspace.root / "tools"


def is_ours(workspace: Workspace, programs: str) -> bool:
    """Return whether we set up this bin folder. One that a user or a profile names is not ours to replace."""
    return Path(programs).parent.parent in (home(workspace), workspace.durable / "tools")


def _make_stem(name: str, tool: Tool) -> str:
    key = hashlib.sha256(repr((tool.requirements, tool.conda)).encode()).hexdigest()[:8]
    return f"{name}-{key}"


def link_for(workspace: Workspace, name: str, tool: Tool, build: str) -> Path:
    """Return the link by which jobs find this build of a tool."""
    return home(workspace) / f"{_make_stem(name, tool)}-{build}"


def existing(workspace: Workspace, name: str, tool: Tool) -> Iterator[tuple[Path, str]]:
    """Yield each link to an environment of this tool, with its build."""
    prefix = f"{_make_stem(name, tool)}-"
    for entry in sorted(files.names_in(home(workspace))):
        if entry.startswith(prefix) and (home(workspace) / entry).is_symlink():
            yield home(workspace) / entry, entry.removeprefix(prefix)
    # Tools in the durable folder have no build in their names, and some were set up before they had a pin.
    for entry in sorted(files.names_in(workspace.durable / "tools")):
        link = workspace.durable / "tools" / entry
        is_of_tool = re.fullmatch(rf"{re.escape(name)}-[0-9a-f]{{8}}", entry)
        if entry == _make_stem(name, tool) or (is_of_tool and _has_the_pinned_release(link, tool)):
            yield link, build_found_in(link, tool)


def _has_the_pinned_release(link: Path, tool: Tool) -> bool:
    pins = [requirement.replace("==", "-") for requirement in tool.requirements]
    return bool(pins) and all(any(link.glob(f"lib/*/site-packages/{pin}.dist-info")) for pin in pins)


def build_found_in(link: Path, tool: Tool) -> str:
    """Return the build that an environment has, from its PyTorch or from conda's records."""
    for path in link.glob("lib/*/site-packages/torch/version.py"):
        text = files.read_text(path)
        if cuda := re.search(r"^cuda\b.*= .(\d+)\.(\d+)", text, re.MULTILINE):
            return f"cu{cuda[1]}{cuda[2]}"
        if hip := re.search(r"^hip\b.*= .(\d+\.\d+)", text, re.MULTILINE):
            return f"rocm{hip[1]}"
        return "cpu"
    for family, pattern in tool.conda_builds.items():
        if any(link.glob(f"conda-meta/{tool.conda}-*-{pattern}.json")):
            return family
    return ANY_BUILD


@contextmanager
def new_folder(link: Path) -> Iterator[Path]:
    """Yield a path beside the link, at which the block makes an environment and seals it. A failure deletes it."""
    link.parent.mkdir(exist_ok=True)
    folder = link.with_name(f"{link.name}.{os.urandom(4).hex()}")
    try:
        yield folder
    except BaseException:
        files.delete_tree(folder)
        raise


def seal(folder: Path, link: Path) -> None:
    """List the environment's files, and point the link at it."""
    inventory = {}
    for top, subfolders, names in os.walk(folder):
        # Python writes its caches again.
        subfolders[:] = [name for name in subfolders if name != "__pycache__"]
        inventory[os.path.relpath(top, folder)] = names
    files.replace(folder / _INVENTORY, inventory)
    with files.draft(link) as temporary:
        temporary.symlink_to(folder.name)
        temporary.replace(link)


def is_whole(link: Path) -> bool:
    """Return whether an environment has all its files. Only folders are listed, so no file gets a new access time."""
    if not _FOLDER_NAME.fullmatch(link.resolve().name):
        return (link / "bin").is_dir()  # It is in the durable folder, and has no inventory.
    inventory = files.read_if_whole(link / _INVENTORY, dict[str, list[str]])
    if inventory is None:
        return False
    try:
        return all(set(names) <= set(os.listdir(link / folder)) for folder, names in inventory.items() if names)
    except FileNotFoundError:  # A purge has taken a whole folder.
        return False


def unlinked(workspace: Workspace) -> list[Path]:
    """Return the environments that were replaced, or whose set-up was killed."""
    paths = [home(workspace) / name for name in files.names_in(home(workspace))]
    linked = {path.readlink().name for path in paths if path.is_symlink()}
    return [path for path in paths if _FOLDER_NAME.fullmatch(path.name) and path.name not in linked]
