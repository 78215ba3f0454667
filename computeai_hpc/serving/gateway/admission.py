"""Who may call, and how often."""

import hashlib
import math
import time
from collections.abc import Callable
from contextlib import suppress

from computeai_hpc.serving.gateway.http.errors import HttpError
from computeai_hpc.storage.deployments.records import Key

OWNER = "owner"
CHECK_KEYS_EVERY = 0.5  # For so long, a connection may outlast its key.


def digest_of(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()


class Admission:
    def __init__(self, secret: str) -> None:
        self.look_up: Callable[[str], Key | None] = lambda _: None  # for a key that is newer than `keys`
        self._next_look = 0.0
        self.keys: dict[str, Key] = {}
        self._owner = digest_of(secret.encode())
        self._buckets: dict[str, tuple[float, float]] = {}  # requests in hand, and since when

    def caller(self, authorization: bytes) -> str:
        """A key's hash, or OWNER. Hashes are compared, so timing tells nothing about a key."""
        scheme, _, key = authorization.strip().partition(b" ")
        if scheme.lower() != b"bearer":
            raise HttpError(401, "an API key is needed, as the header Authorization: Bearer KEY")
        digest = digest_of(key.strip())
        if digest == self._owner:
            return OWNER
        if (found := self.keys.get(digest) or self._just_made(digest)) is None:
            raise HttpError(401, "the API key is not one of this deployment's")
        if found.expires and time.time() >= found.expires:
            raise HttpError(401, "the API key has expired")
        return digest

    def is_valid(self, caller: str) -> bool:
        """Say whether a caller that was admitted still has a key."""
        if caller == OWNER:
            return True
        try:
            key = self.keys.get(caller) or self.look_up(caller)
        except OSError:  # A file server that is away has revoked nothing.
            return True
        return key is not None and not (key.expires and time.time() >= key.expires)

    def _just_made(self, digest: str) -> Key | None:
        """After a miss the file system is left alone for a while, so that strangers cannot load it."""
        if time.monotonic() >= self._next_look:
            with suppress(OSError):
                if key := self.look_up(digest):
                    self.keys = self.keys | {digest: key}
                    return key
            self._next_look = time.monotonic() + 1
        return None

    def charge(self, caller: str) -> None:
        if (key := self.keys.get(caller)) is None or key.requests is None:
            return
        now, rate = time.monotonic(), key.requests / key.per_seconds
        in_hand, since = self._buckets.get(caller, (key.requests, now))
        in_hand = min(key.requests, in_hand + (now - since) * rate)
        if in_hand < 1:
            message = f"this key may make {key.requests:,} requests in {key.per_seconds:,} s"
            raise HttpError(429, message, math.ceil((1 - in_hand) / rate))
        self._buckets[caller] = (in_hand - 1, now)
