"""Who may call, and how often."""

import hashlib
import math
import time
from collections.abc import Callable

from computeai_hpc.common import log
from computeai_hpc.serving.gateway.http.errors import HttpError
from computeai_hpc.storage.deployments.records import Key

OWNER = "owner"
CHECK_KEYS_EVERY = 0.5  # For so long, a connection may outlast its key.


def hash_key(key: bytes) -> str:
    """Return the hash under which a key is stored."""
    return hashlib.sha256(key).hexdigest()


def read_key(authorization: bytes) -> bytes:
    """Return the key in a header, or raise HttpError."""
    scheme, _, key = authorization.strip().partition(b" ")
    if scheme.lower() != b"bearer":
        raise HttpError(401, "an API key is needed, as the header Authorization: Bearer KEY")
    return key.strip()


class Admission:
    """Checks callers' keys, and keeps each key to its rate."""

    def __init__(self, secret: str) -> None:
        self.keys: dict[str, Key] = {}  # by hash
        self.look_up: Callable[[str], Key | None] = lambda _: None  # This finds a key that is newer than `keys`.
        self._next_lookup = 0.0
        self._owner = hash_key(secret.encode())
        self._buckets: dict[str, tuple[float, float]] = {}  # Each has the requests left, and when that was.

    def identify(self, authorization: bytes) -> str:
        """Return the key's hash, or OWNER, or raise HttpError. Hashes are compared, so timing reveals no key."""
        digest = hash_key(read_key(authorization))
        if digest == self._owner:
            return OWNER
        found = self.keys.get(digest) or self._look_up_new_key(digest)
        if found is None:
            raise HttpError(401, "the API key is not one of this deployment's")
        if found.expires and time.time() >= found.expires:
            raise HttpError(401, "the API key has expired")
        return digest

    def is_valid(self, caller: str) -> bool:
        """Return whether a caller that was admitted still has a key."""
        if caller == OWNER:
            return True
        try:
            key = self.keys.get(caller) or self.look_up(caller)
        except OSError as error:  # A file server that is away has revoked nothing.
            log.warning_once("a key cannot be read, so it stays valid: %s", error.strerror)
            return True
        return key is not None and not (key.expires and time.time() >= key.expires)

    def _look_up_new_key(self, digest: str) -> Key | None:
        """Read a key from its file. After a miss no file is read for a second, so strangers cannot load the disk."""
        if time.monotonic() < self._next_lookup:
            return None
        try:
            key = self.look_up(digest)
        except OSError as error:
            log.warning_once("a key cannot be read, so it is refused: %s", error.strerror)
            key = None
        if key:
            self.keys = self.keys | {digest: key}
        else:
            self._next_lookup = time.monotonic() + 1
        return key

    def charge(self, caller: str) -> None:
        """Count one request against the caller's rate, or raise HttpError if none is left."""
        key = self.keys.get(caller)
        if key is None or key.requests is None:
            return
        now = time.monotonic()
        rate = key.requests / key.per_seconds
        left, since = self._buckets.get(caller, (key.requests, now))
        left = min(key.requests, left + (now - since) * rate)
        if left < 1:
            message = f"this key may make {key.requests:,} requests in {key.per_seconds:,} s"
            raise HttpError(429, message, math.ceil((1 - left) / rate))
        self._buckets[caller] = (left - 1, now)
