"""The deployment that a caller means: one of their own, or that of another member of a project."""

import os
import re
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from computeai_hpc.errors import ComputeAIError, InputError
from computeai_hpc.storage.deployments.records import Directory

if TYPE_CHECKING:
    from computeai_hpc.client import Client
    from computeai_hpc.serving.deployments.members import SharedDeployment

KEY_VARIABLE = "COMPUTEAI_API_KEY"


class CallTarget(NamedTuple):
    """A deployment to call."""

    name: str  # Requests use this name for its model.
    find_servers: Callable[[], Directory]
    shared: "SharedDeployment | None" = None  # It is None for the caller's own.

    def read_when_ready(self) -> Directory:
        """Return the servers of another member's deployment, or raise an error if none is ready."""
        directory = self.find_servers()
        if self.shared and not directory.servers:
            detail = f"It is starting, waits for nodes, or has ended. {self.shared.owner} can see which."
            fix = f"computeai deployments --project {self.shared.project}"
            raise ComputeAIError(f"{self.shared} has no server that is ready", detail, fix)
        return directory


def _choose_key(shared: "SharedDeployment", given: str | None) -> str:
    key = (given or os.environ.get(KEY_VARIABLE, "")).strip()
    if not key:
        detail = f"{shared.owner} makes one with: computeai keys create {shared.name} --holder YOU"
        raise InputError(f"{shared} needs a key", detail, f"read -rs {KEY_VARIABLE} && export {KEY_VARIABLE}")
    if not re.fullmatch(r"[!-~]+", key):
        raise InputError("the key has spaces or other letters that no key has", fix="the key alone, as it was printed")
    return key


def _refuse_without_tls(shared: "SharedDeployment", directory: Directory) -> None:
    if directory.deployment.no_tls:
        detail = "Its servers cannot be told from whatever takes their ports, which would then get your key."
        fix = f"ask {shared.owner} to run: computeai deployments update {shared.name} --tls"
        raise InputError(f"{shared} has no TLS", detail, fix)


def find_target(client: "Client", typed: str, key: str | None = None, needs_key: bool = True) -> CallTarget:
    """Find a deployment by [PROJECT:]NAME[@OWNER]. For another member's, the key is `key` or the variable's."""
    shared = client.deployments.find_shared(typed)
    if shared is None or client.deployments.is_own(shared):
        name = shared.name if shared else typed
        return CallTarget(name, partial(client.deployments.directory, name))
    _refuse_without_tls(shared, client.deployments.shared_directory(shared))
    secret = _choose_key(shared, key) if needs_key else ""

    def find_servers() -> Directory:
        # The key is added on the caller's side, so from a laptop it travels only inside TLS to the server.
        directory = client.deployments.shared_directory(shared)
        return replace(directory, deployment=replace(directory.deployment, secret=secret))

    return CallTarget(shared.name, find_servers, shared)
