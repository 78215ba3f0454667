"""The answers that the gateway gives by itself, which are mostly errors."""

from http import HTTPStatus

import msgspec

from computeai_hpc.serving.gateway.http.rules import HttpRules

UNSENT = "X-Computeai-Unsent"  # This header tells our own 503 from a service's.
_LLM_ERROR_TYPES = {
    401: "authentication",
    403: "permission",
    404: "not_found",
    429: "rate_limit",
    502: "api",
    503: "api",
    504: "api",
}


def encode_response(status: int, body: bytes = b"", header_lines: str = "") -> bytes:
    """Return a whole HTTP response with a JSON body."""
    head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nContent-Type: application/json\r\n{header_lines}"
    return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body


def encode_plain_error(status: int, message: str) -> bytes:
    """Return an error's body as Triton's clients read it."""
    return msgspec.json.encode({"error": message})


def encode_llm_error(status: int, message: str) -> bytes:
    """Return an error's body as both OpenAI's and Anthropic's clients read it."""
    error = {"type": f"{_LLM_ERROR_TYPES.get(status, 'invalid_request')}_error", "message": message}
    return msgspec.json.encode({"type": "error", "error": error})


class HttpError(Exception):
    """An error that is sent to the caller, with this status and message."""

    def __init__(self, status: int, message: str, retry_after: int | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.message = message[:1000]
        self.retry_after = retry_after
        self.is_unsent = False  # No model has seen the request.
        self.is_paid_for = False  # A model has worked on the request, so each retry would be paid for again.
        self.target = b""  # The server sets this to the target of the request that has failed.

    def as_http(self, rules: HttpRules, closing: bool = False) -> bytes:
        """Return the whole response. With `closing`, it announces that the connection will be closed."""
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
        encode = encode_llm_error if self.target.startswith(rules.openai_routes) else rules.encode_error
        body = encode(self.status, self.message)
        return encode_response(self.status, body, "".join(f"{header}\r\n" for header in headers))


def too_large(limit: int) -> HttpError:
    """Return the error for a request that is larger than the deployment allows."""
    return HttpError(413, f"the request is over the limit of {limit:,} bytes")


def not_ready(reason: str) -> HttpError:
    """Return the error for a request that no model has seen, and that may therefore be sent again."""
    error = HttpError(503, reason, retry_after=2)
    error.is_unsent = True
    return error


def server_lost() -> HttpError:
    """Return the error for a request whose deployment's server went away before it had answered."""
    return HttpError(502, "the server went during the request")
