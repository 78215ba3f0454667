"""What the tokens came to, from the gateways' ledgers."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Literal

import msgspec

from computeai_hpc.cluster.site import projects
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.cluster.store_resolver import within_reach
from computeai_hpc.cluster.teams.period import Period
from computeai_hpc.cluster.teams.projects import accounts_under
from computeai_hpc.common import files
from computeai_hpc.storage.deployments import ledger
from computeai_hpc.storage.deployments.ledger import LedgerEntry

By = Literal["model", "project", "key", "user", "month", "provider"]


class TokenLine(msgspec.Struct, kw_only=True):
    key: str
    requests: int = 0
    unfinished: int = 0  # abandoned, failed or cut off
    estimated: int = 0
    tokens_in: int = 0
    tokens_out: int = 0
    owed: float = 0
    cost: float = 0
    cache_read: int = 0  # These two are parts of tokens_in.
    cache_write: int = 0


class TokenReport(msgspec.Struct, frozen=True, kw_only=True):
    since: float
    until: float
    currency: str
    lines: list[TokenLine]
    notes: list[str]


def _rescue(site: Site) -> None:
    """From scratch, where a node wrote them for want of the durable folder."""
    workspace = site.workspace
    for path in workspace.root.glob("tokens/[!.]*") if workspace.root != workspace.durable else ():
        with suppress(OSError):
            if files.size(kept := workspace.durable / "tokens" / path.name) < path.stat().st_size:
                kept.parent.mkdir(exist_ok=True)
                with files.draft(kept) as draft:
                    shutil.copyfile(path, draft).replace(kept)


def _entries(site: Site, period: Period) -> Iterator[tuple[LedgerEntry, bool]]:
    """Each with whether it is of the user's own deployments. Of several copies of a ledger, the longest counts."""
    _rescue(site)
    own = {path.name for top in (site.workspace.root, site.workspace.durable) for path in top.glob("tokens/*.jsonl")}
    tops = [site.workspace.root, site.workspace.durable, *(projects.folder(site, name) for name in within_reach(site))]
    logs: dict[str, Path] = {}
    for path in (path for top in tops for path in top.glob("tokens/*.jsonl")):
        if path.name not in logs or files.size(path) > files.size(logs[path.name]):
            logs[path.name] = path
    for name, log in logs.items():
        with suppress(PermissionError):
            if log.stat().st_mtime >= period.since - 3600 or log.with_suffix(".open").exists():
                yield from ((e, name in own) for e in ledger.read(log) if period.since <= e.time < period.until)


def _projects_under(site: Site, typed: str) -> list[str]:
    return accounts_under(site, typed) if site.cluster().accounting else [projects.checked_name(typed)]


def report(
    site: Site, by: By, since: str | None, until: str | None, project: str | None, user: str | None
) -> TokenReport:
    period = Period.parse(since, until)
    lines = dict[str, TokenLine]()
    wanted = None if project is None else _projects_under(site, project)
    for entry, is_own in _entries(site, period):
        if (wanted is not None and entry.project not in wanted) or user not in (None, entry.holder):
            continue
        if by == "provider" and not (entry.provider and is_own):
            continue
        key = {
            "model": entry.model,
            "project": entry.project or "none",
            "key": f"{entry.deployment}/{entry.key}",
            "user": entry.holder,
            "provider": f"{entry.provider}/{entry.upstream}",
        }.get(by) or datetime.fromtimestamp(entry.time).strftime("%Y-%m")
        line = lines.get(key) or lines.setdefault(key, TokenLine(key=key))
        line.requests += 1
        line.unfinished += entry.outcome != "answered"
        line.estimated += entry.estimated
        line.tokens_in += entry.tokens_in
        line.tokens_out += entry.tokens_out
        line.cache_read += entry.cache_read
        line.cache_write += entry.cache_write
        line.owed += entry.owed
        line.cost += entry.cost
    guessed = sum(line.estimated for line in lines.values())
    return TokenReport(
        since=period.since,
        until=period.until,
        currency=site.profile.currency,
        lines=sorted(lines.values(), key=lambda line: line.key),
        notes=[f"For {guessed:,} of these the model gave no count, so the tokens are estimates."] * bool(guessed),
    )
