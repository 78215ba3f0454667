"""A key's limits on tokens and spend. They hold across replicas and restarts, through each server's tally."""

import calendar
import math
import time

from computeai_hpc.serving.gateway.http.errors import HttpError
from computeai_hpc.storage.deployments.records import Allowance, Key, Server, Spent, Use

_SECONDS = {"s": 1, "min": 60, "h": 3600, "day": 86400}


def _end_of_period(allowance: Allowance) -> float:
    """Periods follow UTC. 0 is for ever."""
    now = time.gmtime()
    if allowance.per == "month":
        return calendar.timegm((now.tm_year + now.tm_mon // 12, now.tm_mon % 12 + 1, 1, 0, 0, 0))
    return (time.time() // _SECONDS[allowance.per] + 1) * _SECONDS[allowance.per] if allowance.per else 0


def _limits(key: Key) -> dict[str, Allowance]:
    return {name: limit for name, limit in (("tokens", key.tokens), ("spend", key.spend)) if limit}


def check(caller: str, key: Key, servers: list[Server]) -> None:
    for name, limit in _limits(key).items():
        end = _end_of_period(limit)
        every = (use.spent.get(name) for server in servers if (use := server.tally.keys.get(caller)))
        if sum(spent.amount for spent in every if spent and spent.until == end) >= limit.amount:
            raise HttpError(
                429, f"this key has used its {name}: {limit}", math.ceil(end - time.time()) if end else None
            )


def charge(use: Use, key: Key, tokens: int, spend: float) -> None:
    for name, limit in _limits(key).items():
        end = _end_of_period(limit)
        before = use.spent.get(name)
        so_far = before.amount if before and before.until == end else 0
        use.spent[name] = Spent(end, so_far + (tokens if name == "tokens" else spend))
