"""A served model, with its keys."""

from __future__ import annotations

import asyncio
import os
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, Unpack

from computeai_hpc.api import conversion
from computeai_hpc.api.connection import open_client
from computeai_hpc.api.jobs import JobHandle
from computeai_hpc.api.options import ChangeOptions, Duration, PathText, Words
from computeai_hpc.api.versions import make_calling
from computeai_hpc.client import Client, arguments, types, waiting
from computeai_hpc.errors import ComputeAIError, InputError

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from computeai_hpc.client.types import DeploymentStatus, KeyStatus, ServeOptions, VersionInfo

T = TypeVar("T")
_PRICES = {
    "input": "price_in",
    "output": "price_out",
    "requests": "price_requests",
    "cache_read": "price_cache_read",
    "cache_write": "price_cache_write",
}
_KINDS = {"replicas": int, "max_batch_size": int, "instances": int, "tls": bool, "host_network": bool}


def _list_texts(given: object) -> list[str]:
    """Return one text or several as a list. A table's missing value must not pass for the word "nan"."""
    if given is None:
        return []
    texts = list(given) if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [given]
    for number, text in enumerate(texts, 1):
        if not isinstance(text, str):
            raise InputError(f"text {number:,} of {len(texts):,} is no text", f"Its type is {type(text).__name__}.")
    return list(map(str, texts))


class DeploymentHandle:
    """A deployment. Get one from `Cluster.serve` or `Cluster.deployment`. Like a JobHandle, it holds only names."""

    def __init__(self, cluster: str, name: str, notes: list[str] | None = None) -> None:
        self._cluster = cluster
        self.name = name
        self.notes = notes or []  # The command line prints these after a submit.

    def __repr__(self) -> str:
        return f"<Deployment {self.name}>"

    def status(self) -> DeploymentStatus:
        """Return all that `computeai deployments show --json` gives, such as the `url` and the `model`."""
        with open_client(self._cluster) as client:
            return client.deployments.status(self.name)

    @property
    def state(self) -> str:
        """Return the present state: PENDING, STARTING, READY, FAILED or STOPPED."""
        return self.status().state

    def wait(self, timeout: float | str | timedelta | None = None) -> None:
        """Wait until the newest model answers. Raises WaitTimeoutError, or ComputeAIError if it never will."""
        deadline = conversion.to_deadline(timeout)
        with open_client(self._cluster) as client:
            status = deque(waiting.poll_deployment(client, self.name, deadline), maxlen=1)[0]
        fix = f"computeai deployments show {self.name}"
        if not status.is_settled:
            raise waiting.WaitTimeoutError(f"{self.name} is not ready after the timeout, and goes on", status.news, fix)
        if status.is_over:
            raise ComputeAIError(f"{self.name} is {status.state}", status.problem or status.summary, fix)
        if status.problem or status.updating_to:
            raise ComputeAIError(f"{self.name} still serves {status.model}", status.problem or status.summary, fix)

    def predict(
        self,
        inputs: object = None,
        *,
        text: str | Iterable[str] | None = None,
        model: str | None = None,
        encoding: str | None = None,
    ) -> dict[str, NDArray[Any]]:
        """Return the model's outputs by name. No key is needed, and many rows go in batches.

        `inputs` is an array, a list or the path of a file, or for several inputs a dictionary of these by name.
        A model of pictures or sounds also takes a folder, a file's bytes, or a list of paths or of bytes. A model of
        text takes `text`, which is one text or several. An input that the model refuses is named in an InputError.
        """
        from computeai_hpc.client.connect import predict

        named = inputs if isinstance(inputs, Mapping) else {None: inputs}
        texts = _list_texts(text)
        sources = [
            (name, Path(value).expanduser() if isinstance(value, str | os.PathLike) else predict.InMemory(value))
            for name, value in named.items()
            if name is not None or value is not None
        ]
        if not sources and not texts:
            raise InputError("there are no inputs", fix="an array, or a dictionary of arrays by name")
        with open_client(self._cluster) as client:
            call = partial(predict.call_deployment, client, self.name, model, sources, encoding, texts)
            return _outside_event_loop(call).require_all()

    def create_key(
        self,
        name: str | None = None,
        *,
        expires: Duration | None = None,
        rate: str | None = None,
        holder: str | None = None,
        project: str | None = None,
        tokens: int | str | None = None,
        spend: float | str | None = None,
    ) -> str:
        """Make an API key and return it. Only its hash is stored, so it cannot be shown again."""
        with open_client(self._cluster) as client:
            new = client.keys.create(
                self.name,
                conversion.to_text_or_none(name, "name"),
                None if expires is None else conversion.to_quantity(expires, "expires"),
                conversion.to_text_or_none(rate, "rate"),
                holder=conversion.to_text_or_none(holder, "holder"),
                project=project,
                tokens=conversion.to_text_or_none(tokens, "tokens"),
                spend=conversion.to_text_or_none(spend, "spend"),
            )
        return new.key

    def keys(self) -> list[KeyStatus]:
        """Return the keys' names, limits and use, as `computeai keys list --json` gives them."""
        with open_client(self._cluster) as client:
            return client.keys.all(self.name)

    def revoke_key(self, name: str) -> None:
        """Revoke a key, by its name or its first ten characters."""
        with open_client(self._cluster) as client:
            client.keys.revoke(self.name, conversion.to_text(name, "name"))

    def update(
        self,
        model: PathText | JobHandle | VersionInfo | None = None,
        args: Words = (),
        **options: Unpack[ChangeOptions],
    ) -> None:
        """Move to another model or other options, without a gap. With neither, move to the model's latest version."""
        conversion.check_names(options, ChangeOptions.__annotations__)
        spec = conversion.make_spec(options)
        resources = conversion.make_spec({**options, "python": None})
        with open_client(self._cluster) as client:
            source = None if model is None else resolve_model(client, model)
            serving = make_serve_options(options, args)
            calling = make_calling(options)
            status = client.deployments.update(self.name, source, serving, calling, spec.python, None, resources)
        self.notes = status.notes

    def stop(self) -> None:
        """End the deployment's jobs. Its keys are kept, and work again after `start`."""
        with open_client(self._cluster) as client:
            client.deployments.stop(self.name)

    def start(self, args: Words = (), **options: Unpack[ChangeOptions]) -> None:
        """Start the deployment again after it has ended. Options that are left out keep their values."""
        conversion.check_names(options, ChangeOptions.__annotations__)
        spec = conversion.make_spec(options)
        resources = conversion.make_spec({**options, "python": None})
        with open_client(self._cluster) as client:
            serving = make_serve_options(options, args)
            status = client.deployments.start(self.name, resources, serving, make_calling(options), spec.python)
        self.notes = status.notes

    def remove(self) -> None:
        """Delete the ended deployment, with its keys and logs. Its model stays, and nobody is asked."""
        with open_client(self._cluster) as client:
            client.deployments.remove(self.name)


def resolve_model(client: Client, model: object) -> str:
    """Return what the client takes for a model. A Path is always a path, and a JobHandle is always that job."""
    if isinstance(model, JobHandle) and "/" in model.id:
        return model.id
    if isinstance(model, JobHandle):
        # The job's name would stand for the latest model of that name, which may be another job's.
        return client.jobs.status(model.id).model or client.models.add_of_job(model.id).reference
    typed = conversion.to_text(model, "model")
    if isinstance(model, os.PathLike):
        return os.path.abspath(os.path.expanduser(typed))
    return arguments.resolve_model(client, typed, os.getcwd())


def make_serve_options(options: Mapping[str, object], args: Words) -> ServeOptions:
    """Return those of the keywords that are about the engine, the servers, the price and batching."""
    given = {name: value for name, value in options.items() if value is not None}
    fields: dict[str, Any] = {}
    for name, value in given.items():
        if name in _KINDS:
            fields[name] = conversion.to_kind(value, name, _KINDS[name])
        elif name in ("idle_timeout", "queue_delay"):
            fields[name] = conversion.to_quantity(value, name)
        elif name == "max_request_size":
            fields[name] = conversion.to_quantity(value, name, "SIZE")
        elif name in ("engine", "health"):
            fields[name] = conversion.to_text(value, name)
        elif name == "example":
            fields[name] = _read_example(conversion.to_text(value, name))
    prices = {field: conversion.to_kind(given.get(name), name, float | None) for field, name in _PRICES.items()}
    return types.ServeOptions(arguments=conversion.to_words(args, "args"), price=types.Repricing(**prices), **fields)


def _read_example(path: str) -> tuple[str, bytes]:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            return arguments.read_example(file)
    except OSError as error:
        raise InputError(f"cannot read the example {path}", f"{error.strerror}.") from None


def _outside_event_loop(work: Callable[[], T]) -> T:
    """Call a function that runs an event loop. A notebook's thread has one running, so there it gets a new thread."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        is_in_loop = False
    else:
        is_in_loop = True
    if not is_in_loop:
        return work()
    pool = ThreadPoolExecutor(1)
    try:
        return pool.submit(work).result()
    finally:
        pool.shutdown(wait=False)  # An interrupt of the kernel must not wait for the requests.
