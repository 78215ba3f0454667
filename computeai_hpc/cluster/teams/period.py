"""The stretch of time that a report covers, in the cluster's own time zone."""

import re
import time
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import NamedTuple

from computeai_hpc.common.units import parse_duration
from computeai_hpc.errors import InputError


def _next_month(moment: datetime) -> datetime:
    return (moment.replace(day=28, hour=0, minute=0, second=0, microsecond=0) + timedelta(days=4)).replace(day=1)


def _moment(typed: str, option: str, is_end: bool) -> float:
    """A day or a month that ends a period is part of it."""
    text = typed.strip().replace("/", "-")
    try:
        if re.fullmatch(r"\d{4}-\d\d?", text):
            month = datetime.strptime(text, "%Y-%m")
            return (_next_month(month) if is_end else month).timestamp()
        if re.fullmatch(r"\d{4}-\d\d?-\d\d?", text):
            return (datetime.strptime(text, "%Y-%m-%d") + timedelta(days=is_end)).timestamp()
        if re.fullmatch(r"[\d.]+ ?(d|days?|h|hours?)", text):
            return max(0, time.time() - parse_duration(text, option))
        return datetime.fromisoformat(text).timestamp()
    except (ValueError, OverflowError):
        detail = "Give a month, a day with its year first, a day and a time, or how long ago."
        raise InputError(f'{option} "{typed}" is not a date', detail, f"{option} 2026-03, 2026-03-15 or 30d") from None


class Period(NamedTuple):
    since: float
    until: float

    @classmethod
    def parse(cls, since: str | None, until: str | None) -> "Period":
        """By default, the month so far."""
        end = _moment(until, "--until", True) if until else time.time()
        month = datetime.fromtimestamp(max(1, min(end, time.time()) - 1)).strftime("%Y-%m")
        start = max(86400, _moment(since or month, "--since", False))
        if start >= end:
            raise InputError("the period ends before it begins", fix="an earlier --since")
        return cls(start, end)

    def months(self) -> Iterator[tuple[str, "Period"]]:
        start = self.since
        while start < min(self.until, time.time()):
            moment = datetime.fromtimestamp(start)
            end = min(self.until, _next_month(moment).timestamp())
            yield moment.strftime("%Y-%m"), Period(start, end)
            start = end
