"""An answer other than the model's."""

from http import HTTPStatus

import msgspec


def response(status: int, body: bytes = b"", more: str = "") -> bytes:
    head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nContent-Type: application/json\r\n{more}"
    return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body


class Refusal(Exception):
    def __init__(self, status: int, message: str, retry_after: int | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.retry_after = status, message[:1000], retry_after

    def as_http(self, closing: bool = False) -> bytes:
        more = f"Retry-After: {self.retry_after}\r\n" * bool(self.retry_after) + "Connection: close\r\n" * closing
        more += "WWW-Authenticate: Bearer\r\n" * (self.status == 401)
        return response(self.status, msgspec.json.encode({"error": self.message}), more)


def too_large(limit: int) -> Refusal:
    return Refusal(413, f"the request is over the limit of {limit:,} bytes")


def not_ready(why: str) -> Refusal:
    """The model has not run, so the request can be sent again."""
    return Refusal(503, why, retry_after=2)
