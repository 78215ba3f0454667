"""What answers behind the gateway: Triton, an engine, a user's service, or a router's upstreams."""

import re

_OUT_OF_MEMORY = re.compile(
    r"(?i)out.?of.?memory|MemoryError|bad_alloc|failed to allocate|(cannot|can't) allocate|ResourceExhausted"
    r"|ended with status -9"
)


class LoadError(Exception):
    """A backend has not come up. The message is for the deployment's owner."""

    @property
    def is_out_of_memory(self) -> bool:
        return _OUT_OF_MEMORY.search(str(self)) is not None


class NoNamespaceError(LoadError):
    """This node allows no network namespace, so a server's own port cannot be kept private."""


class Backend:
    """Serves one revision. During an update, the old backend and the new one run side by side."""

    def __init__(self) -> None:
        self.calls = 0  # So many requests are under way.
        self.is_suspect = False  # A request has failed in a way that calls for a probe.
        self.warnings: list[str] = []
        self.max_batch_size: int | None = None
        self.typed_request: str | None = None

    @property
    def is_running(self) -> bool:
        return True

    async def start(self) -> None:
        """Return once the backend answers, or raise LoadError."""

    async def probe(self) -> str | None:
        """Return what is wrong with the backend, or None if it is healthy."""
        return None

    async def take_counts(self) -> tuple[int, int]:
        """Return the numbers of inferences and batches since the last call."""
        return 0, 0

    async def stop(self) -> None:
        """End the backend's processes, and delete its files."""
