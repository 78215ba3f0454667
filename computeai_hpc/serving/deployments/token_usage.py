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
from computeai_hpc.cluster.store_resolver import list_readable_projects
from computeai_hpc.cluster.teams.period import Period
from computeai_hpc.cluster.teams.projects import accounts_under
from computeai_hpc.common import files, log
from computeai_hpc.storage.deployments import ledger
from computeai_hpc.storage.deployments.ledger import LedgerEntry

By = Literal["model", "project", "key", "user", "month", "provider"]


class TokenLine(msgspec.Struct, kw_only=True):
    """The sum of the requests that share one model, project, key, user, month or provider."""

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
    """What `usage --tokens` shows for a period."""

    since: float
    until: float
    currency: str
    lines: list[TokenLine]
    notes: list[str]


def _copy_from_scratch(site: Site) -> None:
    """Copy ledgers into the durable folder. A node that cannot write there leaves them on scratch."""
    workspace = site.workspace
    if workspace.root == workspace.durable:
        return
    for path in workspace.root.glob("tokens/[!.]*"):
        kept = workspace.durable / "tokens" / path.name
        with log.on_error(f"{path} cannot be copied to the durable folder", OSError):
            if files.size(kept) < path.stat().st_size:
                kept.parent.mkdir(exist_ok=True)
                with files.draft(kept) as draft:
                    shutil.copyfile(path, draft)
                    draft.replace(kept)


def _find_ledgers(tops: list[Path]) -> dict[str, Path]:
    """Return the ledgers under these folders, by name. Of several copies of a ledger, the longest counts."""
    ledgers: dict[str, Path] = {}
    for top in tops:
        for path in top.glob("tokens/*.jsonl"):
            if path.name not in ledgers or files.size(path) > files.size(ledgers[path.name]):
                ledgers[path.name] = path
    return ledgers


def _read_entries(site: Site, period: Period) -> Iterator[tuple[LedgerEntry, bool]]:
    """Yield each entry of the period, with whether it comes from one of the user's own deployments."""
    _copy_from_scratch(site)
    own_tops = [site.workspace.root, site.workspace.durable]
    own = _find_ledgers(own_tops)
    project_tops = [projects.folder(site, name) for name in list_readable_projects(site)]
    for name, path in _find_ledgers([*own_tops, *project_tops]).items():
        with suppress(PermissionError):  # Another member has closed this ledger to others.
            # The hour allows for a file server whose clock differs.
            if path.stat().st_mtime < period.since - 3600 and not path.with_suffix(".open").exists():
                continue
            for entry in ledger.read(path):
                if period.since <= entry.time < period.until:
                    yield entry, name in own


def _list_projects_under(site: Site, typed: str) -> list[str]:
    return accounts_under(site, typed) if site.cluster().accounting else [projects.checked_name(typed)]


def _get_line_key(entry: LedgerEntry, by: By) -> str:
    keys = {
        "model": entry.model,
        "project": entry.project or "none",
        "key": f"{entry.deployment}/{entry.key}",
        "user": entry.holder,
        "provider": f"{entry.provider}/{entry.upstream}",
    }
    return keys.get(by) or datetime.fromtimestamp(entry.time).strftime("%Y-%m")


def _add_entry(line: TokenLine, entry: LedgerEntry) -> None:
    line.requests += 1
    if entry.outcome != "answered":
        line.unfinished += 1
    if entry.estimated:
        line.estimated += 1
    line.tokens_in += entry.tokens_in
    line.tokens_out += entry.tokens_out
    line.cache_read += entry.cache_read
    line.cache_write += entry.cache_write
    line.owed += entry.owed
    line.cost += entry.cost


def _list_notes(lines: list[TokenLine]) -> list[str]:
    estimated = sum(line.estimated for line in lines)
    if not estimated:
        return []
    return [f"For {estimated:,} of these the model gave no count, so the tokens are estimates."]


def report(
    site: Site, by: By, since: str | None, until: str | None, project: str | None, user: str | None
) -> TokenReport:
    """Return the tokens that the user may see, summed by one of their properties."""
    period = Period.parse(since, until)
    wanted_projects = None if project is None else _list_projects_under(site, project)
    by_key: dict[str, TokenLine] = {}
    for entry, is_own in _read_entries(site, period):
        if wanted_projects is not None and entry.project not in wanted_projects:
            continue
        if user not in (None, entry.holder):
            continue
        if by == "provider" and not (entry.provider and is_own):
            continue
        key = _get_line_key(entry, by)
        if key not in by_key:
            by_key[key] = TokenLine(key=key)
        _add_entry(by_key[key], entry)
    lines = sorted(by_key.values(), key=lambda line: line.key)
    return TokenReport(
        since=period.since, until=period.until, currency=site.profile.currency, lines=lines, notes=_list_notes(lines)
    )
