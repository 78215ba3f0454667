"""A key's limits on tokens and spend. They hold across replicas and restarts, through each server's tally."""

import calendar
import math
import time

from computeai_hpc.serving.gateway.http.errors import HttpError
from computeai_hpc.storage.deployments.records import PERIOD_SECONDS, Allowance, Key, Server, Spent, Use


def _find_end_of_period(allowance: Allowance) -> float:
    """Return when the present period ends, by UTC, or 0 for a limit that holds for all time."""
    if not allowance.per:
        return 0
    if allowance.per == "month":
        now = time.gmtime()
        return calendar.timegm((now.tm_year + now.tm_mon // 12, now.tm_mon % 12 + 1, 1, 0, 0, 0))
    seconds = PERIOD_SECONDS[allowance.per]
    return (time.time() // seconds + 1) * seconds


def _get_limits(key: Key) -> dict[str, Allowance]:
    return {name: limit for name, limit in (("tokens", key.tokens), ("spend", key.spend)) if limit}


def _get_spent(use: Use, name: str, period_end: float) -> float:
    spent = use.spent.get(name)
    return spent.amount if spent and spent.until == period_end else 0


def check(caller: str, key: Key, servers: list[Server]) -> None:
    """Raise HttpError if a key has used up one of its limits, counted over all servers."""
    for name, limit in _get_limits(key).items():
        end = _find_end_of_period(limit)
        uses = [server.tally.keys[caller] for server in servers if caller in server.tally.keys]
        if sum(_get_spent(use, name, end) for use in uses) >= limit.amount:
            retry_after = math.ceil(end - time.time()) if end else None
            raise HttpError(429, f"this key has used its {name}: {limit}", retry_after)


def charge(use: Use, key: Key, tokens: int, spend: float) -> None:
    """Add a request to what its key has used of each limit."""
    amounts = {"tokens": tokens, "spend": spend}
    for name, limit in _get_limits(key).items():
        end = _find_end_of_period(limit)
        use.spent[name] = Spent(end, _get_spent(use, name, end) + amounts[name])
