"""On the laptop: stands in for Client. Calls are forwarded, after the local files that they name."""

import inspect
import os
import re
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from computeai_hpc.client.remote.rpc import tunnels
from computeai_hpc.client.remote.rpc.agent import RemoteCall
from computeai_hpc.client.remote.rpc.link import Link, tell
from computeai_hpc.client.remote.rpc.streams import LostError
from computeai_hpc.client.remote.sync import transfer
from computeai_hpc.client.remote.sync.sender import Sender
from computeai_hpc.common.progress import ProgressMeter
from computeai_hpc.errors import InputError, UnreachableError
from computeai_hpc.storage.versions import folders, model_files

_TOPICS = {
    "jobs": "client.jobs.JobsApi", "cluster": "client.cluster.ClusterApi",
    "board": "jobs.status.job_list.JobList",
    "datasets": "registry.datasets.Datasets", "code": "registry.code.SharedCode",
    "models": "registry.models.Models",
    "deployments": "serving.deployments.api.Deployments",
    "keys": "serving.deployments.keys.Keys",
    "sessions": "serving.sessions.api.Sessions", "images": "jobs.images.Images",
    "projects": "cluster.teams.projects.Projects", "admin": "cluster.teams.admin.Admin",
    "catalogue": "registry.catalogue.Catalogue",
    "providers": "serving.deployments.providers.Providers", "routes": "serving.deployments.routes.Routes",
    "recipes": "recipes.api.Recipes",
}  # fmt: skip
# The methods, of whichever topic, that a second run would not leave as the first did.
_ONCE = {
    "add", "add_of_job", "alias", "apply", "clean", "edit", "remove", "requeue", "resume", "revoke", "roll_back",
    "enter", "publish", "withdraw", "serve", "start", "submit", "submit_proof", "update",
    "evaluate", "finetune", "route", "clear_bad_nodes",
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
        self.sender = Sender(link)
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

    def call(self, method: str, /, *arguments: Any, **keywords: Any) -> Any:
        watcher = keywords.pop("watcher", None)
        token = os.urandom(12).hex() if method.partition(".")[2] in _ONCE and not keywords.get("dry_run") else None
        call = RemoteCall(self._id, self._idle, method, arguments, keywords, token, watcher is not None)
        try:
            return self.link.persist(partial(self.link.ask, "call", call, watcher=watcher))
        except KeyboardInterrupt:
            if token:
                tell(
                    f"\nnote: {self.link.cluster.name} has the request, and sees it through. Look before you repeat it."
                )
            raise

    def _keys_create(self, method: str, named: Arguments) -> Any:
        """Never repeated, since its answer may not be stored."""
        try:
            return self.link.ask("call", RemoteCall(self._id, None, method, (), named, None, False))
        except LostError as error:
            raise UnreachableError(
                error.title, "A key may have been made that nobody has seen.", "computeai keys list"
            ) from None

    def _calling(self, named: Arguments) -> None:
        if calling := named.get("calling"):
            named["calling"] = calling.collected()

    def _any_add(self, method: str, named: Arguments) -> Any:
        from computeai_hpc.registry import code
        from computeai_hpc.registry.sources import fetch

        self._calling(named)
        typed, topic, only = named["source"], method.partition(".")[0], named.get("only")
        if named.get("link"):
            return self.call(method, **named)
        if topic == "models" and os.path.basename(typed) in ("saved_model.pb", "config.json"):
            typed = os.path.dirname(typed)
        skips = code.is_not_code if topic == "code" else folders.is_litter
        upload = partial(self.sender.upload_of, typed, lambda path: not only or fetch.matches(path, only), skips)
        with self.sender.sent(typed, upload, named.get("watcher")) as source:
            item = self.call(method, **named | {"source": source})
        return item if source == typed else self.call(f"{topic}.set_source", item.reference, typed)

    def _datasets_edit(self, method: str, named: Arguments) -> Any:
        from contextlib import ExitStack

        with ExitStack() as sent:
            sources = sorted({source for source, _ in named["put"]})  # each is locked once, and in one order
            there = {
                s: sent.enter_context(self.sender.sent(s, partial(self.sender.upload_of, s), named.get("watcher")))
                for s in sources
            }
            put = [(there[source], inner) for source, inner in named["put"]]
            return self.call(method, **named | {"put": put})

    def _any_get(self, method: str, named: Arguments) -> list[str]:
        from computeai_hpc.registry import export

        folder = Path(named["folder"])

        def once() -> list[str]:
            with self.link.open("get", method.partition(".")[0], named["reference"], named.get("only")) as stream:
                entries, items = stream.get(), transfer.checked(stream.get())
                wanted = {entry.path for entry in export.lacking(folder, entries, folder, named.get("force", False))}
                lacking = [at for at, item in enumerate(items) if item.path in wanted]
                transfer.receive(stream, folder, items, lacking, ProgressMeter(named.get("watcher")))
                return [item.path for item in items if item.kind != "folder"]

        return self.link.persist(once)

    def _with_calling(self, method: str, named: Arguments) -> Any:
        self._calling(named)
        named |= {"folder": "."} if "folder" in named else {}
        source = named.get("source") or ""
        # A Triton repository is served from where it lies.
        upload = partial(
            self.sender.upload_of,
            source,
            stays=(stays := os.path.isabs(source) and model_files.is_repository(Path(source))),
        )
        with self.sender.sent(source, upload, named.get("watcher"), stays) as there:
            return self.call(method, **named | ({"source": there} if source else {}))

    _models_set_calling = _models_add_of_job = _deployments_update = _deployments_route = _with_calling
    _deployments_start = _with_calling
    _recipes_finetune = _recipes_evaluate = _with_calling

    def _deployments_serve(self, method: str, named: Arguments) -> Any:
        if (options := named["options"]).health is None:
            return self._with_calling(method, named)
        asked = replace(named["spec"], command=options.arguments)
        with self.sender.project(named["calling"].folder, asked, not named.get("dry_run")) as (folder, spec, _):
            own = {
                "options": replace(options, arguments=spec.command or []),
                "calling": replace(named["calling"], folder=folder),
            }
            return self.call(method, **named | own)

    def _cluster_examine(self, method: str, named: Arguments) -> Any:
        return self.call(method, ".")

    _cluster_flavors = _cluster_examine

    def _jobs_submit(self, method: str, named: Arguments) -> Any:
        if not os.path.isdir(named["folder"]):  # of a job that was submitted on the cluster itself
            return self.call(method, **named)
        is_real = not named.get("dry_run")
        with self.sender.project(named["folder"], named["spec"], bool(named["spec"].in_place and is_real)) as (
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

    def _jobs_original(self, method: str, named: Arguments) -> Any:
        spec, folder, script = self.call(method, **named)
        return spec, self.sender.own_folder(folder) or folder, script

    def _jobs_resume(self, method: str, named: Arguments) -> Any:
        if named.get("fresh_code"):
            spec, folder, _ = self.call("jobs.original", named["job"])
            if own := self.sender.own_folder(folder):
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
                with self.sender.project(own, linking, bool(spec.in_place) or (not spec.command and not spec.roles)):
                    return self.call(method, **named)
        return self.call(method, **named)
