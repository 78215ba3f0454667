"""API keys."""

import base64
import re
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
from computeai_hpc.serving.deployments import folders, spending
from computeai_hpc.serving.gateway.admission import hash_key
from computeai_hpc.storage.deployments.folder import DeploymentFolder
from computeai_hpc.storage.deployments.records import Allowance, Key

_PERIODS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


class KeyStatus(msgspec.Struct, frozen=True, kw_only=True):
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
    key: str


def _rate(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"([1-9][0-9]{0,8})\s*/\s*(s|sec|second|m|min|minute|h|hour|d|day)", text.strip().lower())
    if found is None:
        raise InputError(
            f'--rate "{text}" is not a rate',
            "It is a number of requests in a second, minute, hour or day.",
            "--rate 100/min",
        )
    return int(found[1]), _PERIODS[found[2][0]]


def _allowance(text: str | None, option: str) -> Allowance | None:
    if text is None:
        return None
    found = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]{1,9})?)\s*([km]?)(?:\s*/\s*(\w+))?", text.strip().lower())
    periods = {
        "": "",
        "s": "s",
        "sec": "s",
        "second": "s",
        "m": "min",
        "min": "min",
        "minute": "min",
        "h": "h",
        "hour": "h",
        "d": "day",
        "day": "day",
        "month": "month",
    }
    if found is None or (found[3] or "") not in periods:
        detail = "It is an amount in all, or in a minute, hour, day or month, with no separator of thousands."
        raise InputError(
            f'{option} "{text}" is not a limit', detail, f"{option} {'2M/day' if option == '--tokens' else '20/month'}"
        )
    return msgspec.convert(
        {"amount": float(found[1]) * {"k": 1e3, "m": 1e6}.get(found[2], 1), "per": periods[found[3] or ""]}, Allowance
    )


def _check_labels(name: str, holder: str) -> None:
    if not 0 < len(name) <= 64 or not name.isprintable():
        raise InputError(
            f"{name!r} cannot be a key's name", "A name is a line of up to 64 characters.", "--name laptop"
        )
    if not 0 < len(holder) <= 64 or not holder.isprintable():
        raise InputError(f"{holder!r} cannot be a key's holder", "That is a line of up to 64 characters.")


def _report(deployment: str, folder: DeploymentFolder, keys: dict[str, Key]) -> list[KeyStatus]:
    tallies = [server.tally for server in folder.read_servers(recent=False)]
    units = {n: u for u, n in _PERIODS.items()}
    found = []
    for digest, key in sorted(keys.items(), key=lambda item: item[1].time):
        uses = [tally.keys[digest] for tally in tallies if digest in tally.keys]
        found.append(
            KeyStatus(
                deployment=deployment,
                name=key.name,
                holder=key.holder,
                project=key.project,
                start=key.start,
                created=key.time,
                expires=key.expires,
                expired=key.expires is not None and key.expires <= time.time(),
                rate=f"{key.requests}/{units[key.per_seconds]}" if key.requests else None,
                tokens=str(key.tokens) if key.tokens else None,
                spend=str(key.spend) if key.spend else None,
                requests=sum(use.requests for use in uses),
                last_used=max((use.last for use in uses), default=None),
            )
        )
    return found


class Keys:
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
        folder = folders.find(self._site.workspace, deployment)
        taken = {key.name for key in folder.read_keys().values()}
        holder = (holder or name or self._site.user).strip()
        name = next(f"key-{n}" for n in count(1) if f"key-{n}" not in taken) if name is None else name.strip()
        _check_labels(name, holder)
        project = projects.checked_name(project) if project else folder.settings().project
        if name in taken:
            raise InputError(f'{deployment} has a key "{name}"', fix="another --name, or revoke that one")
        if (tokens or spend) and folder.read().kind not in ("language", "router"):
            raise InputError(f"{deployment} counts no tokens", fix="--rate")
        requests, period = (None, 1) if rate is None or rate == "any" else _rate(rate)
        ends = None if expires is None or expires == "never" else time.time() + parse_duration(expires, "--expires")
        secret = "cai_" + base64.b32encode(secrets.token_bytes(32)).decode().rstrip("=").lower()
        key = Key(
            name=name,
            start=secret[:10],
            time=time.time(),
            expires=ends,
            requests=requests,
            per_seconds=period,
            holder=holder,
            project=project,
            tokens=_allowance(tokens, "--tokens"),
            spend=_allowance(spend, "--spend"),
        )
        if key.spend:
            spending.require_prices(folder)
        files.create(folder.keys / f"{(digest := hash_key(secret.encode()))}.json", key)
        return NewKey(**msgspec.structs.asdict(_report(deployment, folder, {digest: key})[0]), key=secret)

    @remote()
    def all(self, deployment: str | None = None) -> list[KeyStatus]:
        workspace = self._site.workspace
        chosen = {
            name: folders.find(workspace, name) for name in ([deployment] if deployment else folders.names(workspace))
        }
        return [key for name, folder in chosen.items() for key in _report(name, folder, folder.read_keys())]

    @remote(once=True)
    def revoke(self, deployment: str, name: str) -> list[KeyStatus]:
        """By its name, or by its start."""
        folder = folders.find(self._site.workspace, deployment)
        keys = folder.read_keys()
        if not (doomed := {d: key for d, key in keys.items() if name == key.name or name.startswith(key.start)}):
            meant = nearest(name, (key.name for key in keys.values()))
            shown = name[:10] if name.startswith("cai_") else name
            raise InputError(f'{deployment} has no key "{shown}"', fix=meant or f"computeai keys list {deployment}")
        report = _report(deployment, folder, doomed)
        for digest in doomed:
            (folder.keys / f"{digest}.json").unlink(missing_ok=True)
        return report
