"""On the laptop: sends the files that a call names, and says where they are on the cluster."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path

from msgspec.structs import replace

from computeai_hpc.client.remote.rpc.link import Link
from computeai_hpc.client.remote.sync import transfer, uploads
from computeai_hpc.client.remote.sync.uploads import Upload
from computeai_hpc.common.progress import ProgressMeter, Watcher
from computeai_hpc.errors import InputError
from computeai_hpc.jobs.planning import arguments
from computeai_hpc.jobs.planning.code import not_code, project_of
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.storage.versions import folders


class Sender:
    def __init__(self, link: Link) -> None:
        self._link = link

    @cached_property
    def _machine(self) -> str:
        return uploads.machine(self._link.config)

    def send(self, upload: Upload, watcher: Watcher | None = None) -> str:
        def once() -> str:
            with self._link.open("mirror", upload.key, upload.name, upload.origin) as stream:
                transfer.send(stream, upload.items, upload.sources, ProgressMeter(watcher))
                return str(stream.get())

        return self._link.persist(once)

    def upload_of(
        self,
        source: str,
        keeps: Callable[[str], bool] = lambda _: True,
        skips: Callable[[str], bool] = folders.is_litter,
        stays: bool = False,
    ) -> Upload:
        path = Path(source)
        found = [
            one
            for one in folders.walk(path, path.name, skips)
            if keeps(one.path.partition("/")[2]) or one.path == path.name
        ]
        if path.suffix == ".onnx" and path.is_file():
            from computeai_hpc.storage.versions import model_files

            found = list(model_files.parts(path, path.name))
        return uploads.of_files(self._machine, path, found, stays)

    @contextmanager
    def sent(
        self, source: str, upload: Callable[[], Upload], watcher: Watcher | None, stays: bool = False
    ) -> Iterator[str]:
        """A path that this machine lacks is the cluster's. After a failure the copy stays, for the next try."""
        if not os.path.isabs(source) or not os.path.exists(source):
            yield source
            return
        with uploads.held(self._link.config, (made := upload()).key):
            yield f"{self.send(made, watcher)}/{os.path.basename(source)}"
            if not stays:
                self._link.persist(partial(self._link.ask, "drop", made.key))

    @contextmanager
    def project(self, folder: str, spec: JobSpec, in_place: bool) -> Iterator[tuple[str, JobSpec, list[str]]]:
        """The folder and the job as they are on the cluster, and notes. No other command changes them meanwhile."""
        here, home = Path(folder).resolve(), Path.home().resolve()
        project = project_of(here, home)

        def inner(word: str) -> str | None:
            path = Path(os.path.realpath(here / word)).parent / (here / word).name if "\0" not in word else Path("/")
            return str(path.relative_to(project)) if os.path.lexists(path) and path.is_relative_to(project) else None

        words = spec.command or []
        of_roles = [word for role in spec.roles or [] for word in role.command[:2] if word.endswith((".py", ".sh"))]
        scripts = of_roles + [
            word for at, word in enumerate(words[:6]) if word.endswith((".py", ".sh", ".sbatch", ".slurm")) or not at
        ]
        own = [word for word in (*scripts, *filter(None, [spec.sweep_file])) if os.path.isfile(here / word)]
        if missing := next((text for text in spec.link or [] if inner(text) is None), None):
            raise InputError(f'cannot link "{missing}"', f"It must be a file or folder in {project}.", "check the path")
        needed = {str(here.relative_to(project)), *filter(None, map(inner, own))}
        upload = uploads.of_project(
            self._machine,
            project,
            needed,
            arguments.inputs(spec, here, project),
            set(filter(None, map(inner, spec.link or []))),
            home,
            in_place,
            not_code(spec, here),
        )

        def there(word: str) -> str:
            if word in own and inner(word) is None and (word == spec.sweep_file or word.endswith((".py", ".sh"))):
                outside = os.path.abspath(here / word)
                with self.sent(outside, partial(self.upload_of, outside, stays=True), None, stays=True) as sent:
                    return sent
            flag, equals, value = word.partition("=") if not os.path.isabs(word) else ("", "", word)
            is_ours = os.path.isabs(value) and (path := inner(value))
            return flag + equals + os.path.relpath(project / str(path), here) if is_ours else word

        moved = replace(
            spec,
            command=list(map(there, words)) or None,
            sweep_file=spec.sweep_file and there(spec.sweep_file),
            link=spec.link and list(map(there, spec.link)),
        )
        with uploads.held(self._link.config, upload.key):
            root = self.send(upload, self._link.watch_sending)
            yield os.path.normpath(f"{root}/{here.relative_to(project)}"), moved, list(upload.notes)

    def own_folder(self, folder: str) -> str | None:
        found = self._link.persist(partial(self._link.ask, "origin", folder))
        return (
            os.path.normpath(f"{found[0].project}/{found[1]}") if found and found[0].machine == self._machine else None
        )
