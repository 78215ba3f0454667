"""An answer other than the model's."""

from http import HTTPStatus

import msgspec


def response(status: int, body: bytes = b"", more: str = "") -> bytes:
    head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nContent-Type: application/json\r\n{more}"
    return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body


_TYPES = {
    401: "authentication",
    403: "permission",
    404: "not_found",
    429: "rate_limit",
    502: "api",
    503: "api",
    504: "api",
}
UNSENT = "X-Computeai-Unsent"  # tells our own 503 from a service's


def error_body(status: int, message: str) -> bytes:
    """As both OpenAI's clients and Anthropic's read it."""
    error = {"type": f"{_TYPES.get(status, 'invalid_request')}_error", "message": message}
    return msgspec.json.encode({"type": "error", "error": error})


class HttpError(Exception):
    def __init__(self, status: int, message: str, retry_after: int | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.retry_after = status, message[:1000], retry_after
        self.is_unsent = False
        self.is_paid_for = False  # A model has worked on the request, so each retry would be paid for again.

    def as_http(self, kind: str, closing: bool = False) -> bytes:
        headers = []
        if self.retry_after:
            headers.append(f"Retry-After: {self.retry_after}")
        if closing:
            headers.append("Connection: close")
        if self.status == 401:
            headers.append("WWW-Authenticate: Bearer")
        if self.is_unsent:
            headers.append(f"{UNSENT}: 1")
        if self.is_paid_for:
            headers.append("X-Should-Retry: false")  # OpenAI's clients and Anthropic's obey this.
        if kind in ("language", "router"):
            body = error_body(self.status, self.message)
        else:
            body = msgspec.json.encode({"error": self.message})
        return response(self.status, body, "".join(f"{header}\r\n" for header in headers))


def too_large(limit: int) -> HttpError:
    return HttpError(413, f"the request is over the limit of {limit:,} bytes")


def not_ready(why: str) -> HttpError:
    """The model has not run, so the request can be sent again."""
    refusal = HttpError(503, why, retry_after=2)
    refusal.is_unsent = True
    return refusal
