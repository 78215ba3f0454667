"""On the laptop: stands in for Client. Calls are forwarded, after the local files that they name."""

import inspect
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from importlib import import_module
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from computeai_hpc.errors import InputError, UnreachableError
from computeai_hpc.remote import transfer, tunnels, uploads
from computeai_hpc.remote.agent import Call
from computeai_hpc.remote.link import Link, tell
from computeai_hpc.remote.streams import LostError
from computeai_hpc.remote.uploads import Upload
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.store import folders
from computeai_hpc.store.progress import Meter, Progress, Watcher

_TOPICS = {
    "jobs": "client.Jobs", "cluster": "client.Cluster", "board": "jobs.board.Board",
    "datasets": "library.datasets.Datasets", "code": "library.code.SharedCode", "models": "library.models.Models",
    "deployments": "serving.deployments.Deployments", "keys": "serving.keys.Keys",
    "sessions": "sessions.sessions.Sessions", "images": "jobs.images.Images",
}  # fmt: skip
# Those that a second run would not leave as the first did.
_ONCE = {
    "add", "add_of_job", "alias", "clean", "edit", "remove", "requeue", "resume", "revoke", "roll_back", "serve",
    "start", "submit", "submit_proof", "update",
}  # fmt: skip
Arguments = dict[str, Any]


class _Topic:
    def __init__(self, client: "RemoteClient", name: str) -> None:
        self._client, self._name = client, name

    def __getattr__(self, method: str) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            special = getattr(self._client, f"_{self._name}_{method}", None) or getattr(
                self._client, f"_any_{method}", None
            )
            if special is None and not any(map(callable, (*arguments, *keywords.values()))):
                return self._client.call(f"{self._name}.{method}", *arguments, **keywords)
            module, _, kind = _TOPICS[self._name].rpartition(".")
            real = getattr(getattr(import_module(f"computeai_hpc.{module}"), kind), method)
            named = inspect.signature(real).bind(None, *arguments, **keywords).arguments
            del named["self"]
            return (
                special(f"{self._name}.{method}", named)
                if special
                else self._client.call(f"{self._name}.{method}", **named)
            )

        return call


class RemoteClient:
    """A method called _TOPIC_METHOD or _any_METHOD takes the place of plain forwarding."""

    def __init__(self, link: Link) -> None:
        self.link, self._id = link, os.urandom(6).hex()
        self._idle: bool | None = None
        self._ports: dict[tuple[str, int], int] = {}

    def __getattr__(self, name: str) -> _Topic:
        if name not in _TOPICS:
            raise AttributeError(name)
        return _Topic(self, name)

    def watch(self, idle: bool) -> None:
        self._idle = idle

    def locate(self, host: str, port: int) -> tuple[str, int]:
        if (host, port) not in self._ports:
            self._ports[host, port] = tunnels.listen(partial(self.link.open, "tunnel", host, port))
        return "127.0.0.1", self._ports[host, port]

    def _ask(self, *request: object, watcher: Watcher | None = None) -> Any:
        with self.link.open(*request) as stream:
            while isinstance(answer := stream.get(), Progress) and watcher:
                watcher(answer)
            return answer

    def call(self, method: str, /, *arguments: Any, **keywords: Any) -> Any:
        watcher = keywords.pop("watcher", None)
        token = os.urandom(12).hex() if method.partition(".")[2] in _ONCE and not keywords.get("dry_run") else None
        call = Call(self._id, self._idle, method, arguments, keywords, token, watcher is not None)
        try:
            return self.link.persist(partial(self._ask, "call", call, watcher=watcher))
        except KeyboardInterrupt:
            if token:
                tell(
                    f"\nnote: {self.link.cluster.name} has the request, and sees it through. Look before you repeat it."
                )
            raise

    def _keys_create(self, method: str, named: Arguments) -> Any:
        """Never repeated, since its answer may not be stored."""
        try:
            return self._ask("call", Call(self._id, None, method, (), named, None, False))
        except LostError as error:
            raise UnreachableError(
                error.title, "A key may have been made that nobody has seen.", "computeai keys list"
            ) from None

    @cached_property
    def _machine(self) -> str:
        return uploads.machine(self.link.config)

    def send(self, upload: Upload, watcher: Watcher | None = None) -> str:
        def once() -> str:
            with self.link.open("mirror", upload.key, upload.name, upload.origin) as stream:
                transfer.send(stream, upload.items, upload.sources, Meter(watcher))
                return str(stream.get())

        return self.link.persist(once)

    def _upload_of(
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
            from computeai_hpc.store import model_files

            found = list(model_files.parts(path, path.name))
        return uploads.of_files(self._machine, path, found, stays)

    @contextmanager
    def _sent(
        self, source: str, upload: Callable[[], Upload], watcher: Watcher | None, stays: bool = False
    ) -> Iterator[str]:
        """A path that this machine lacks is the cluster's. After a failure the copy stays, for the next try."""
        if not os.path.isabs(source) or not os.path.exists(source):
            yield source
            return
        with uploads.held(self.link.config, (made := upload()).key):
            yield f"{self.send(made, watcher)}/{os.path.basename(source)}"
            if not stays:
                self.link.persist(partial(self._ask, "drop", made.key))

    def _calling(self, named: Arguments) -> None:
        if calling := named.get("calling"):
            named["calling"] = calling.collected()

    def _any_add(self, method: str, named: Arguments) -> Any:
        from computeai_hpc.library import code, sources

        self._calling(named)
        typed, topic, only = named["source"], method.partition(".")[0], named.get("only")
        if named.get("link"):
            return self.call(method, **named)
        if topic == "models" and os.path.basename(typed) in ("saved_model.pb", "config.json"):
            typed = os.path.dirname(typed)
        skips = code.is_not_code if topic == "code" else folders.is_litter
        upload = partial(self._upload_of, typed, lambda path: not only or sources.matches(path, only), skips)
        with self._sent(typed, upload, named.get("watcher")) as source:
            item = self.call(method, **named | {"source": source})
        return item if source == typed else self.call(f"{topic}.set_source", item.reference, typed)

    def _datasets_edit(self, method: str, named: Arguments) -> Any:
        from contextlib import ExitStack

        with ExitStack() as sent:
            sources = sorted({source for source, _ in named["put"]})  # each is locked once, and in one order
            there = {
                s: sent.enter_context(self._sent(s, partial(self._upload_of, s), named.get("watcher"))) for s in sources
            }
            put = [(there[source], inner) for source, inner in named["put"]]
            return self.call(method, **named | {"put": put})

    def _any_get(self, method: str, named: Arguments) -> list[str]:
        from computeai_hpc.library import export

        folder = Path(named["folder"])

        def once() -> list[str]:
            with self.link.open("get", method.partition(".")[0], named["reference"], named.get("only")) as stream:
                entries, items = stream.get(), transfer.checked(stream.get())
                wanted = {entry.path for entry in export.lacking(folder, entries, folder, named.get("force", False))}
                lacking = [at for at, item in enumerate(items) if item.path in wanted]
                transfer.receive(stream, folder, items, lacking, Meter(named.get("watcher")))
                return [item.path for item in items if item.kind != "folder"]

        return self.link.persist(once)

    def _with_calling(self, method: str, named: Arguments) -> Any:
        self._calling(named)
        source = named.get("source") or ""
        # A Triton repository is served from where it lies.
        upload = partial(self._upload_of, source, stays=(stays := os.path.isdir(source)))
        with self._sent(source, upload, named.get("watcher"), stays) as there:
            return self.call(method, **named | ({"source": there} if source else {}))

    _models_set_calling = _models_add_of_job = _deployments_serve = _deployments_update = _with_calling

    def _cluster_examine(self, method: str, named: Arguments) -> Any:
        return self.call(method, ".")

    @contextmanager
    def project_sent(self, folder: str, spec: JobSpec, in_place: bool) -> Iterator[tuple[str, JobSpec, list[str]]]:
        """The folder and the job as they are on the cluster, and notes. No other command changes them meanwhile."""
        from computeai_hpc.jobs.code import not_code, project_of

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
            set(filter(None, map(inner, spec.link or []))),
            home,
            in_place,
            not_code(spec, here),
        )

        def there(word: str) -> str:
            if word in own and inner(word) is None and (word == spec.sweep_file or word.endswith((".py", ".sh"))):
                outside = os.path.abspath(here / word)
                with self._sent(outside, partial(self._upload_of, outside, stays=True), None, stays=True) as sent:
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
        with uploads.held(self.link.config, upload.key):
            root = self.send(upload, self.link.watch_sending)
            yield os.path.normpath(f"{root}/{here.relative_to(project)}"), moved, list(upload.notes)

    def _jobs_submit(self, method: str, named: Arguments) -> Any:
        if not os.path.isdir(named["folder"]):  # of a job that was submitted on the cluster itself
            return self.call(method, **named)
        is_real = not named.get("dry_run")
        with self.project_sent(named["folder"], named["spec"], bool(named["spec"].in_place and is_real)) as (
            folder,
            spec,
            notes,
        ):
            if spec.registry_auth and (auth := Path(named["folder"], os.path.expanduser(spec.registry_auth))).is_file():
                from computeai_hpc.jobs.images import credentials_in

                # Its secret goes with the call, and so into no file there.
                images = {role.image or spec.image for role in spec.roles} if spec.roles else {spec.image}
                for image in filter(None, images if is_real else ()):
                    self.call("images.pull", image, credentials_in(auth, image))
                spec = replace(spec, registry_auth=None)
            done = self.call(method, **named | {"folder": folder, "spec": spec})
        return replace(done, plan=replace(done.plan, notes=[*notes, *done.plan.notes]))

    def _own_folder(self, folder: str) -> str | None:
        found = self.link.persist(partial(self._ask, "origin", folder))
        return (
            os.path.normpath(f"{found[0].project}/{found[1]}") if found and found[0].machine == self._machine else None
        )

    def _jobs_original(self, method: str, named: Arguments) -> Any:
        spec, folder, script = self.call(method, **named)
        return spec, self._own_folder(folder) or folder, script

    def _jobs_resume(self, method: str, named: Arguments) -> Any:
        if named.get("fresh_code"):
            spec, folder, _ = self.call("jobs.original", named["job"])
            if own := self._own_folder(folder):
                if not os.path.isdir(own):
                    raise InputError(f"{own}, from which it was submitted, is gone", fix="put it back")
                if outside := next(
                    (word for word in spec.command or [] if re.search(r"/uploads/\w+/files/", word)), None
                ):
                    raise InputError(
                        f"{os.path.basename(outside)} is outside the project, so it cannot be sent anew",
                        fix="computeai run",
                    )
                linking = replace(spec, link=[*(spec.link or []), *(named["changes"].link or [])])
                with self.project_sent(own, linking, bool(spec.in_place) or (not spec.command and not spec.roles)):
                    return self.call(method, **named)
        return self.call(method, **named)
