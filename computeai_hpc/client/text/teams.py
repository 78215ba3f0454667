"""Reports on teams as text, the same on the command line and in the terminal UI."""

from computeai_hpc.cluster.quota import Quota
from computeai_hpc.cluster.teams.projects import Project
from computeai_hpc.cluster.teams.usage import UsageRow
from computeai_hpc.common.units import money
from computeai_hpc.serving.deployments.token_usage import TokenLine

USAGE_COLUMNS: tuple[str, ...] = ("JOBS", "ATTEMPTS", "GPU HOURS", "CPU HOURS", "LOST GPU H", "LOST CPU H", "COST")


def quota_cells(project: Project, quota: Quota) -> tuple[str, ...]:
    whose = "yours" if quota.is_yours_alone else f"shared in {quota.account}" * (quota.account != project.name)
    amounts = map(quota.shown, (quota.used, quota.left, quota.limit))
    return (quota.what + f" ({whose})" * bool(whose), *amounts)


def usage_cells(line: UsageRow, currency: str) -> tuple[str, ...]:
    hours = (line.gpu_hours, line.cpu_hours, line.lost_gpu_hours, line.lost_cpu_hours)
    counts = (f"{line.jobs:,}", f"{line.attempts:,}", *(f"{amount:,.2f}" for amount in hours))
    return (f"{line.key} {line.name}".strip(), *counts, money(line.cost, currency))


def bars(amounts: dict[str, float], width: int) -> list[tuple[str, str, str]]:
    most = max(amounts.values(), default=0) or 1
    return [(key, f"{amount:,.2f}", "█" * round(width * amount / most)) for key, amount in amounts.items()]


def to_plot(lines: list[UsageRow], by: str) -> tuple[str, dict[str, float]]:
    if any(line.gpu_hours for line in lines):
        return f"GPU hours by {by}", {line.key: line.gpu_hours for line in lines}
    return f"CPU hours by {by}", {line.key: line.cpu_hours for line in lines}


def token_columns(of_providers: bool) -> tuple[str, ...]:
    return ("REQUESTS", "UNFINISHED", "TOKENS IN", "CACHED", "TOKENS OUT", "COST" if of_providers else "OWED")


def token_cells(line: TokenLine, currency: str, of_providers: bool) -> tuple[str, ...]:
    numbers = (line.requests, line.unfinished, line.tokens_in, line.cache_read, line.tokens_out)
    counts = (f"{number:,}" for number in numbers)
    return (line.key, *counts, money(line.cost if of_providers else line.owed, currency))
