"""Fetch a URL, going on from where an earlier try stopped."""

import http.client
import os
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

import msgspec

from computeai_hpc import __version__
from computeai_hpc.common import files, log
from computeai_hpc.errors import ComputeAIError, InputError
from computeai_hpc.storage.versions.draft import CHUNK, Draft

_TIMEOUT = 60
_FRUITLESS_TRIES = 3
_PARTIAL_CONTENT = 206
_REFUSALS = (400, 401, 403, 404, 410)


class _StartedDownload(msgspec.Struct, frozen=True):
    name: str
    size: int | None
    validator: str | None  # This is an ETag or a date. Without one, two halves might be of different files.


def hide_secrets(url: str) -> str:
    """Return the URL without its password, and without its query, which may hold a token."""
    parts = urllib.parse.urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def _open(url: str, headers: dict[str, str]) -> http.client.HTTPResponse:
    parts = urllib.parse.urlsplit(url)
    passwords = urllib.request.HTTPPasswordMgrWithDefaultRealm()
    if parts.username:
        user = urllib.parse.unquote(parts.username)
        passwords.add_password(None, hide_secrets(url), user, urllib.parse.unquote(parts.password or ""))
    plain = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
    request = urllib.request.Request(urllib.parse.quote(plain, safe="%/:=&?~#+!$,;'@()*[]"), headers=headers)
    opener = urllib.request.build_opener(urllib.request.HTTPBasicAuthHandler(passwords))
    response: http.client.HTTPResponse = opener.open(request, timeout=_TIMEOUT)
    return response


def _describe_response(url: str, response: http.client.HTTPResponse) -> _StartedDownload:
    name = response.headers.get_filename() or urllib.parse.unquote(urllib.parse.urlsplit(url).path)
    safe_name = os.path.basename(name.replace("\0", "")).lstrip(".")[-80:] or "download"
    tag = response.headers.get("ETag", "")
    is_strong_tag = tag.startswith('"')
    return _StartedDownload(safe_name, response.length, tag if is_strong_tag else response.headers.get("Last-Modified"))


def _download_rest(draft: Draft, url: str, body: Path) -> _StartedDownload:
    """Download what `body` still lacks, or the whole file if the server cannot go on from there."""
    record = body.with_name("begun.json")
    download = files.read_if_whole(record, _StartedDownload)
    offset = files.size(body)
    headers = {"User-Agent": f"computeai/{__version__}"}
    if download and download.validator and offset:
        offset -= 1  # With one byte to send, the server confirms a finished download rather than refusing.
        headers |= {"Range": f"bytes={offset}-", "If-Range": download.validator}
    with _open(url, headers) as response:
        if response.status != _PARTIAL_CONTENT or download is None:
            download = _describe_response(url, response)
            offset = 0
            body.write_bytes(b"")
            files.replace(record, download)
        os.truncate(body, offset)
        draft.check_room((download.size or 0) - offset, hide_secrets(url))
        draft.meter.begin("downloading", download.size)
        draft.meter.advance(offset)
        with body.open("ab") as file:
            while data := response.read1(CHUNK):
                draft.meter.advance(file.write(data))
    if download.size is not None and files.size(body) != download.size:
        raise ConnectionError("The connection ended early")
    return download


def fetch(draft: Draft, url: str) -> tuple[Path, str]:
    """Download a URL beside the draft, and return the file and its name. Tries go on for as long as they gain bytes."""
    draft.incoming.mkdir(exist_ok=True)
    body = draft.incoming / "body"
    fruitless_tries = 0
    while True:
        size_before = files.size(body)
        try:
            return body, _download_rest(draft, url, body).name
        except (ValueError, http.client.InvalidURL):
            raise InputError("that is not a URL", fix="https://HOST/PATH") from None
        except (OSError, http.client.HTTPException) as error:
            if isinstance(error, urllib.error.HTTPError) and error.code in _REFUSALS:
                raise InputError(
                    f"{hide_secrets(url)} answers {error.code} {error.reason}", fix="check the URL"
                ) from None
            if isinstance(error, OSError) and error.errno in files.FULL:
                raise
            log.debug("the download of %s has stopped: %s", hide_secrets(url), type(error).__name__)
            if files.size(body) <= size_before:
                fruitless_tries += 1
            if fruitless_tries >= _FRUITLESS_TRIES:
                detail = f"{getattr(error, 'reason', error)}. Downloads need a host that reaches the internet."
                raise ComputeAIError(
                    f"cannot download {hide_secrets(url)}", detail, "again: it goes on from here"
                ) from None
