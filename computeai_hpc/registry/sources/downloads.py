"""Fetch a URL, going on from where an earlier try stopped."""

import http.client
import os
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

import msgspec

from computeai_hpc import __version__
from computeai_hpc.common import files
from computeai_hpc.errors import ComputeAIError, InputError
from computeai_hpc.storage.versions.draft import CHUNK, Draft

_TIMEOUT = 60
_FRUITLESS_TRIES = 3


class _Begun(msgspec.Struct, frozen=True):
    name: str
    size: int | None
    validator: str | None  # without one, two halves might be of different files


def shown(url: str) -> str:
    """Without the password or the query, which may hold a token."""
    parts = urllib.parse.urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def _open(url: str, headers: dict[str, str]) -> http.client.HTTPResponse:
    parts = urllib.parse.urlsplit(url)
    passwords = urllib.request.HTTPPasswordMgrWithDefaultRealm()
    if parts.username:
        passwords.add_password(None, shown(url), *map(urllib.parse.unquote, (parts.username, parts.password or "")))
    plain = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
    request = urllib.request.Request(urllib.parse.quote(plain, safe="%/:=&?~#+!$,;'@()*[]"), headers=headers)
    opener = urllib.request.build_opener(urllib.request.HTTPBasicAuthHandler(passwords))
    response: http.client.HTTPResponse = opener.open(request, timeout=_TIMEOUT)
    return response


def _try(draft: Draft, url: str, body: Path) -> _Begun:
    note = body.with_name("begun.json")
    begun, have = files.read_if_whole(note, _Begun), files.size(body)
    headers = {"User-Agent": f"computeai/{__version__}"}
    if begun and begun.validator and have:
        have -= 1  # so that a finished download is confirmed rather than refused
        headers |= {"Range": f"bytes={have}-", "If-Range": begun.validator}
    with _open(url, headers) as response:
        if response.status != 206 or begun is None:
            tag = response.headers.get("ETag", "")
            name = response.headers.get_filename() or urllib.parse.unquote(urllib.parse.urlsplit(url).path)
            validator = tag if tag.startswith('"') else response.headers.get("Last-Modified")
            name = os.path.basename(name.replace("\0", "")).lstrip(".")[-80:] or "download"
            begun, have = _Begun(name, response.length, validator), 0
            body.write_bytes(b"")
            files.replace(note, begun)
        os.truncate(body, have)
        draft.check_room((begun.size or 0) - have, shown(url))
        draft.meter.begin("downloading", begun.size)
        draft.meter.advance(have)
        with body.open("ab") as file:
            while data := response.read1(CHUNK):
                draft.meter.advance(file.write(data))
    if begun.size is not None and files.size(body) != begun.size:
        raise ConnectionError("The connection ended early")
    return begun


def fetch(draft: Draft, url: str) -> tuple[Path, str]:
    """The file, and its name."""
    draft.incoming.mkdir(exist_ok=True)
    body, tries = draft.incoming / "body", 0
    while True:
        before = files.size(body)
        try:
            return body, _try(draft, url, body).name
        except (ValueError, http.client.InvalidURL):
            raise InputError("that is not a URL", fix="https://HOST/PATH") from None
        except (OSError, http.client.HTTPException) as error:
            if isinstance(error, urllib.error.HTTPError) and error.code in (400, 401, 403, 404, 410):
                raise InputError(f"{shown(url)} answers {error.code} {error.reason}", fix="check the URL") from None
            if isinstance(error, OSError) and error.errno in files.FULL:
                raise
            if (tries := tries + (files.size(body) <= before)) >= _FRUITLESS_TRIES:
                detail = f"{getattr(error, 'reason', error)}. Downloads need a host that reaches the internet."
                raise ComputeAIError(f"cannot download {shown(url)}", detail, "again: it goes on from here") from None
