"""What a laptop asks of its agent, and the replies to a call. Each request opens a stream of its own."""

from typing import Any, NamedTuple

import msgspec

from computeai_hpc.client import Pace
from computeai_hpc.common.progress import Progress
from computeai_hpc.storage.snapshots import git


class _Tagged(msgspec.Struct, frozen=True, tag=True):
    """A message that carries the name of its class, so that the reader can tell the members of a union apart."""


class SetUpRequest(_Tagged, frozen=True):
    """Prepare the agent. All other requests wait for this one."""

    variables: dict[str, str]
    is_verbose: bool


class CallRequest(_Tagged, frozen=True, kw_only=True):
    """Call a declared method of the client."""

    client_id: str  # A screen's client keeps what it has read.
    pace: Pace
    topic: str
    method: str
    arguments: dict[str, Any]
    token: str | None  # Calls with the same token happen once.
    wants_progress: bool


class MirrorRequest(_Tagged, frozen=True):
    """Bring the cluster's copy of a laptop's folder up to date."""

    key: str
    name: str
    origin: git.Origin | None


class DropMirrorRequest(_Tagged, frozen=True):
    key: str


class OriginRequest(_Tagged, frozen=True):
    """Say which laptop's project a folder on the cluster is a copy of."""

    folder: str


class DownloadRequest(_Tagged, frozen=True):
    """Send the files of a version to the laptop."""

    topic: str
    reference: str
    only: list[str] | None


class OutputsRequest(_Tagged, frozen=True):
    """Send the outputs of a job to the laptop."""

    job: str
    paths: list[str] | None


class TunnelRequest(_Tagged, frozen=True):
    host: str
    port: int


class TerminalInfo(NamedTuple):
    name: str  # This is the value of $TERM.
    columns: int
    lines: int


class CommandRequest(_Tagged, frozen=True):
    """Run a command on the login node, with a terminal or with pipes."""

    argv: list[str]
    folder: str | None
    terminal: TerminalInfo | None


AgentRequest = (
    SetUpRequest
    | CallRequest
    | MirrorRequest
    | DropMirrorRequest
    | OriginRequest
    | DownloadRequest
    | OutputsRequest
    | TunnelRequest
    | CommandRequest
)


class ProgressReply(_Tagged, frozen=True):
    progress: Progress


class FinalReply(_Tagged, frozen=True):
    """The result of a request. Its value arrives as built-in values, which the caller converts."""

    value: Any
