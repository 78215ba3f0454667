"""Send the laptop's files that a call names, and say where they are on the cluster."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from computeai_hpc.client.remote.rpc.link import Link, read_result
from computeai_hpc.client.remote.rpc.messages import DropMirrorRequest, MirrorRequest, OriginRequest
from computeai_hpc.client.remote.sync import transfer, uploads
from computeai_hpc.client.remote.sync.uploads import ProjectChoice, Upload
from computeai_hpc.common.progress import Progress, ProgressMeter, Watcher
from computeai_hpc.common.units import format_size
from computeai_hpc.errors import InputError
from computeai_hpc.jobs.planning import arguments
from computeai_hpc.jobs.planning.code import find_project, not_code
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.storage.snapshots import git
from computeai_hpc.storage.versions import folders, model_files

_REPORT_EVERY = 5


class SentProject(NamedTuple):
    """A working folder and a job as they are on the cluster, with notes on what was not sent."""

    folder: str
    spec: JobSpec
    notes: list[str]


class _LocalProject:
    """The project around a working folder on this machine, and the paths in it that a job names."""

    def __init__(self, folder: str, spec: JobSpec) -> None:
        self.folder = Path(folder).resolve()
        self._home = Path.home().resolve()
        self.root = find_project(self.folder, self._home)
        self._spec = spec
        named = [*_list_scripts(spec), *filter(None, [spec.sweep_file])]
        self._scripts = [word for word in named if os.path.isfile(self.folder / word)]

    def find_inside(self, word: str) -> str | None:
        """Return the path within the project that a word names, or None if the word names nothing there."""
        if "\0" in word:
            return None
        typed = self.folder / word
        path = Path(os.path.realpath(typed)).parent / typed.name
        if os.path.lexists(path) and path.is_relative_to(self.root):
            return str(path.relative_to(self.root))
        return None

    def choose_files(self, in_place: bool) -> ProjectChoice:
        """Return what the job needs of the project. Refuse a --link to a path outside it."""
        linked = set()
        for typed in self._spec.link or []:
            path = self.find_inside(typed)
            if path is None:
                detail = f"It must be a file or folder in {self.root}."
                raise InputError(f'cannot link "{typed}"', detail, "check the path")
            linked.add(path)
        needed = {str(self.folder.relative_to(self.root)), *filter(None, map(self.find_inside, self._scripts))}
        named = arguments.inputs(self._spec, self.folder, self.root)
        skipped = not_code(self._spec, self.folder)
        if self.root == self._home:
            skipped = skipped | {self.root / name for name in os.listdir(self.root) if name.startswith(".")}
        return ProjectChoice(needed=needed, named=named, linked=linked, skipped=skipped, in_place=in_place)

    def is_outside_script(self, word: str) -> bool:
        """Return whether a word names a script or a sweep file that must be sent apart from the project."""
        if word not in self._scripts or self.find_inside(word) is not None:
            return False
        return word == self._spec.sweep_file or word.endswith((".py", ".sh"))

    def make_relative(self, word: str) -> str:
        """Return the word with any full path into the project made relative, also after an option's "="."""
        path = word if os.path.isabs(word) else word.partition("=")[2]
        inside = self.find_inside(path) if os.path.isabs(path) else None
        if not inside:
            return word
        return word.removesuffix(path) + os.path.relpath(self.root / inside, self.folder)


def _list_scripts(spec: JobSpec) -> list[str]:
    """Return the words of the job's commands that may name its scripts."""
    scripts = []
    for role in spec.roles or []:
        scripts += [word for word in role.command[:2] if word.endswith((".py", ".sh"))]
    command = spec.command or []
    scripts += command[:1]
    scripts += [word for word in command[1:6] if word.endswith((".py", ".sh", ".sbatch", ".slurm"))]
    return scripts


class Sender:
    """Sends this machine's files to their copies on one cluster."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._reported_at = 0.0

    @cached_property
    def _machine_id(self) -> str:
        return uploads.identify_machine(self._link.config)

    def _send(self, upload: Upload, watcher: Watcher | None) -> str:
        """Send the upload, and return its folder on the cluster."""

        def try_once() -> str:
            with self._link.open(MirrorRequest(upload.key, upload.name, upload.origin)) as stream:
                transfer.send(stream, upload.items, upload.sources, ProgressMeter(watcher))
                return str(read_result(stream, str))

        return self._link.persist(try_once)

    @contextmanager
    def send_path(
        self,
        source: str,
        watcher: Watcher | None,
        *,
        keeps: Callable[[str], bool] = lambda _: True,
        skips: Callable[[str], bool] = folders.is_litter,
        stays: bool = False,
    ) -> Iterator[str]:
        """Send a file or a folder, and yield its path on the cluster. A path that this machine lacks is the cluster's.

        `keeps` chooses by a file's path within the folder, and `skips` by its name. The copy is deleted afterwards,
        unless it `stays`. After a failure the copy is kept for the next try.
        """
        if not os.path.isabs(source) or not os.path.exists(source):
            yield source
            return
        path = Path(source)
        found = [
            file
            for file in folders.walk(path, path.name, skips)
            if keeps(file.path.partition("/")[2]) or file.path == path.name
        ]
        if path.suffix == ".onnx" and path.is_file():  # Its weights may be in other files.
            found = list(model_files.parts(path, path.name))
        upload = uploads.list_files(self._machine_id, path, found, stays)
        with uploads.lock(self._link.config, upload.key):
            yield f"{self._send(upload, watcher)}/{os.path.basename(source)}"
            if not stays:
                self._link.persist(partial(self._link.ask, DropMirrorRequest(upload.key), None))

    @contextmanager
    def project(self, folder: str, spec: JobSpec, in_place: bool) -> Iterator[SentProject]:
        """Send the project around a folder. No other command changes its copy until the block ends."""
        project = _LocalProject(folder, spec)
        upload = uploads.list_project(self._machine_id, project.root, project.choose_files(in_place))
        translate = partial(self._translate, project)
        moved = replace(
            spec,
            command=list(map(translate, spec.command or [])) or None,
            sweep_file=spec.sweep_file and translate(spec.sweep_file),
            link=spec.link and list(map(translate, spec.link)),
        )
        with uploads.lock(self._link.config, upload.key):
            root = self._send(upload, self._report_progress)
            on_cluster = os.path.normpath(f"{root}/{project.folder.relative_to(project.root)}")
            yield SentProject(on_cluster, moved, list(upload.notes))

    def _translate(self, project: _LocalProject, word: str) -> str:
        """Return a word of the job as the cluster needs it. A script from outside the project is sent now."""
        if not project.is_outside_script(word):
            return project.make_relative(word)
        with self.send_path(os.path.abspath(project.folder / word), None, stays=True) as on_cluster:
            return on_cluster

    def _report_progress(self, progress: Progress) -> None:
        if time.monotonic() - self._reported_at > _REPORT_EVERY:
            self._reported_at = time.monotonic()
            total = format_size(progress.total or 0)
            self._link.notify(f"sending the project: {format_size(progress.done)} of {total}")

    def find_own_folder(self, folder: str) -> str | None:
        """Return the folder on this machine that a folder on the cluster is a copy of, if there is one."""
        found = self._link.persist(partial(self._link.ask, OriginRequest(folder), tuple[git.Origin, str] | None))
        if found is None:
            return None
        origin, inside = found
        if origin.machine != self._machine_id:
            return None
        return os.path.normpath(f"{origin.project}/{inside}")
