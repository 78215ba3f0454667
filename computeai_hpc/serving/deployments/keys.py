"""API keys."""

import base64
import secrets
import time
from itertools import count

import msgspec

from computeai_hpc.cluster.site import projects
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import files
from computeai_hpc.common.rpc import remote
from computeai_hpc.common.units import parse_duration
from computeai_hpc.errors import InputError, nearest
from computeai_hpc.serving.deployments import folders, limits, spending
from computeai_hpc.serving.gateway.admission import hash_key
from computeai_hpc.serving.gateway.kinds import get_kind
from computeai_hpc.storage.deployments.folder import DeploymentFolder
from computeai_hpc.storage.deployments.records import Key, Use

_PREFIX = "cai_"
_SHOWN_LETTERS = 10


class KeyStatus(msgspec.Struct, frozen=True, kw_only=True):
    """A key as it may be shown, which is without the key itself."""

    deployment: str
    name: str
    holder: str
    project: str | None
    start: str
    created: float
    expires: float | None
    expired: bool
    rate: str | None
    tokens: str | None
    spend: str | None
    requests: int
    last_used: float | None


class NewKey(KeyStatus, frozen=True, kw_only=True):
    """A key that has just been made. Only its hash is stored, so it cannot be shown again."""

    key: str


def _choose_name(given: str | None, taken: set[str]) -> str:
    if given is not None:
        return given.strip()
    return next(f"key-{number}" for number in count(1) if f"key-{number}" not in taken)


def _parse_expiry(text: str | None) -> float | None:
    if text is None or text == "never":
        return None
    return time.time() + parse_duration(text, "--expires")


def _parse_rate(text: str | None) -> tuple[int | None, int]:
    if text is None or text == "any":
        return None, 1
    return limits.parse_rate(text)


def _make_secret() -> str:
    return _PREFIX + base64.b32encode(secrets.token_bytes(32)).decode().rstrip("=").lower()


def _check_labels(name: str, holder: str) -> None:
    if not 0 < len(name) <= 64 or not name.isprintable():
        raise InputError(
            f"{name!r} cannot be a key's name", "A name is a line of up to 64 characters.", "--name laptop"
        )
    if not 0 < len(holder) <= 64 or not holder.isprintable():
        raise InputError(f"{holder!r} cannot be a key's holder", "That is a line of up to 64 characters.")


def _report_key(deployment: str, key: Key, uses: list[Use]) -> KeyStatus:
    return KeyStatus(
        deployment=deployment,
        name=key.name,
        holder=key.holder,
        project=key.project,
        start=key.start,
        created=key.time,
        expires=key.expires,
        expired=key.expires is not None and key.expires <= time.time(),
        rate=limits.format_rate(key.requests, key.per_seconds) if key.requests else None,
        tokens=str(key.tokens) if key.tokens else None,
        spend=str(key.spend) if key.spend else None,
        requests=sum(use.requests for use in uses),
        last_used=max((use.last for use in uses), default=None),
    )


def _report_keys(deployment: str, folder: DeploymentFolder, keys: dict[str, Key]) -> list[KeyStatus]:
    """Return the status of these keys, oldest first, with their use on all of the deployment's servers."""
    tallies = [server.tally for server in folder.read_servers(recent=False)]
    statuses = []
    for digest, key in sorted(keys.items(), key=lambda item: item[1].time):
        uses = [tally.keys[digest] for tally in tallies if digest in tally.keys]
        statuses.append(_report_key(deployment, key, uses))
    return statuses


class Keys:
    """Makes, lists and revokes the keys of the user's deployments."""

    def __init__(self, site: Site) -> None:
        self._site = site

    @remote(returns_secret=True)
    def create(
        self,
        deployment: str,
        name: str | None = None,
        expires: str | None = None,
        rate: str | None = None,
        *,
        holder: str | None = None,
        project: str | None = None,
        tokens: str | None = None,
        spend: str | None = None,
    ) -> NewKey:
        """Make a key for a deployment. The limits are given as a user types them."""
        folder = folders.find(self._site.workspace, deployment)
        taken = {key.name for key in folder.read_keys().values()}
        holder = (holder or name or self._site.user).strip()
        name = _choose_name(name, taken)
        _check_labels(name, holder)
        project = projects.checked_name(project) if project else folder.settings().project
        if name in taken:
            raise InputError(f'{deployment} has a key "{name}"', fix="another --name, or revoke that key")
        if (tokens or spend) and not get_kind(folder.read().kind).counts_tokens:
            raise InputError(f"{deployment} counts no tokens", fix="--rate")
        requests, per_seconds = _parse_rate(rate)
        secret = _make_secret()
        key = Key(
            name=name,
            start=secret[:_SHOWN_LETTERS],
            time=time.time(),
            expires=_parse_expiry(expires),
            requests=requests,
            per_seconds=per_seconds,
            holder=holder,
            project=project,
            tokens=limits.parse_allowance(tokens, "--tokens"),
            spend=limits.parse_allowance(spend, "--spend"),
        )
        if key.spend:
            spending.require_prices(folder)
        files.create(folder.keys / f"{hash_key(secret.encode())}.json", key)
        return NewKey(**msgspec.structs.asdict(_report_key(deployment, key, uses=[])), key=secret)

    @remote()
    def all(self, deployment: str | None = None) -> list[KeyStatus]:
        """Return the keys of one deployment, or of all."""
        workspace = self._site.workspace
        names = [deployment] if deployment else folders.names(workspace)
        statuses = []
        for name in names:
            folder = folders.find(workspace, name)
            statuses += _report_keys(name, folder, folder.read_keys())
        return statuses

    @remote(once=True)
    def revoke(self, deployment: str, name: str) -> list[KeyStatus]:
        """Revoke a key, given its name or its first letters, and return what was revoked."""
        folder = folders.find(self._site.workspace, deployment)
        keys = folder.read_keys()
        matching = {digest: key for digest, key in keys.items() if name == key.name or name.startswith(key.start)}
        if not matching:
            meant = nearest(name, (key.name for key in keys.values()))
            shown = name[:_SHOWN_LETTERS] if name.startswith(_PREFIX) else name  # The user may have typed a whole key.
            raise InputError(f'{deployment} has no key "{shown}"', fix=meant or f"computeai keys list {deployment}")
        statuses = _report_keys(deployment, folder, matching)
        for digest in matching:
            (folder.keys / f"{digest}.json").unlink(missing_ok=True)
        return statuses
