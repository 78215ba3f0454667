"""Quotas and usage as text."""

from __future__ import annotations

from typing import TYPE_CHECKING

from computeai_hpc.common.text import aligned
from computeai_hpc.common.units import money

if TYPE_CHECKING:
    from computeai_hpc.cluster.quota import Quota
    from computeai_hpc.cluster.teams.projects import Project
    from computeai_hpc.cluster.teams.usage import UsageRow
    from computeai_hpc.serving.deployments.token_usage import TokenLine

USAGE_COLUMNS = ("JOBS", "ATTEMPTS", "GPU HOURS", "IDLE", "UNMEASURED", "CPU HOURS", "LOST GPU H", "LOST CPU H", "COST")
TOKEN_COLUMNS = ("REQUESTS", "UNFINISHED", "TOKENS IN", "CACHED", "TOKENS OUT")


def format_quota_cells(project: Project, quota: Quota) -> tuple[str, ...]:
    """Return a quota's name, and the amounts that are used, left and allowed."""
    name = quota.what
    if quota.is_yours_alone:
        name += " (yours)"
    elif quota.account != project.name:
        name += f" (shared in {quota.account})"
    return (name, *map(quota.format_amount, (quota.used, quota.left, quota.limit)))


def format_usage_cells(row: UsageRow, currency: str) -> tuple[str, ...]:
    """Return a row's name, and then its cells under USAGE_COLUMNS."""
    hours = (
        row.gpu_hours,
        row.idle_gpu_hours,
        row.unmeasured_gpu_hours,
        row.cpu_hours,
        row.lost_gpu_hours,
        row.lost_cpu_hours,
    )
    return (
        f"{row.key} {row.name}".strip(),
        f"{row.jobs:,}",
        f"{row.attempts:,}",
        *("-" if amount is None else f"{amount:,.2f}" for amount in hours),
        money(row.cost, currency),
    )


def format_token_cells(row: TokenLine) -> tuple[str, ...]:
    """Return a row's name, and then its cells under TOKEN_COLUMNS."""
    counts = (row.requests, row.unfinished, row.tokens_in, row.cache_read, row.tokens_out)
    return (row.key, *(f"{count:,}" for count in counts))


def choose_hours_to_plot(rows: list[UsageRow], by: str) -> tuple[str, dict[str, float]]:
    """Return a title and each row's GPU hours, or its CPU hours if no row used a GPU."""
    if any(row.gpu_hours for row in rows):
        return f"GPU hours by {by}", {row.key: row.gpu_hours for row in rows}
    return f"CPU hours by {by}", {row.key: row.cpu_hours for row in rows}


def draw_bars(amounts: dict[str, float], width: int) -> list[str]:
    """Return a line for each amount. The longest bar has `width` characters."""
    largest = max(amounts.values(), default=0) or 1
    return aligned([(key, f"{amount:,.2f}", "█" * round(width * amount / largest)) for key, amount in amounts.items()])
