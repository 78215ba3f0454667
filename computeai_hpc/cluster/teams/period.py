"""The stretch of time that a report covers, in the cluster's own time zone."""

import re
import time
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import NamedTuple

from computeai_hpc.common.units import parse_duration
from computeai_hpc.errors import InputError

# No period begins before the second day of 1970, so that its start is a valid time in every zone.
_EARLIEST = 86400


def _start_of_next_month(moment: datetime) -> datetime:
    in_next_month = moment.replace(day=28) + timedelta(days=4)
    return in_next_month.replace(day=1, hour=0, minute=0, second=0, microsecond=0)


def _parse_moment(typed: str, option: str, is_end: bool) -> float:
    """Return the time that an option names. A day or a month that ends a period is part of the period."""
    text = typed.strip().replace("/", "-")
    try:
        if re.fullmatch(r"\d{4}-\d\d?", text):
            month = datetime.strptime(text, "%Y-%m")
            return (_start_of_next_month(month) if is_end else month).timestamp()
        if re.fullmatch(r"\d{4}-\d\d?-\d\d?", text):
            day = datetime.strptime(text, "%Y-%m-%d")
            return (day + timedelta(days=1) if is_end else day).timestamp()
        if re.fullmatch(r"[\d.]+ ?(d|days?|h|hours?)", text):
            return max(0, time.time() - parse_duration(text, option))
        return datetime.fromisoformat(text).timestamp()
    except (ValueError, OverflowError):
        detail = "Give a month, a day with its year first, a day and a time, or how long ago."
        raise InputError(f'{option} "{typed}" is not a date', detail, f"{option} 2026-03, 2026-03-15 or 30d") from None


class Period(NamedTuple):
    """A stretch of time, in seconds since 1970."""

    since: float
    until: float

    @classmethod
    def parse(cls, since: str | None, until: str | None) -> "Period":
        """Return the period that --since and --until name. With no --since, it begins with its last month."""
        end = _parse_moment(until, "--until", is_end=True) if until else time.time()
        last_second = max(1, min(end, time.time()) - 1)
        last_month = datetime.fromtimestamp(last_second).strftime("%Y-%m")
        start = max(_EARLIEST, _parse_moment(since or last_month, "--since", is_end=False))
        if start >= end:
            raise InputError("the period ends before it begins", fix="an earlier --since")
        return cls(start, end)

    def months(self) -> Iterator[tuple[str, "Period"]]:
        """Yield each month that has begun, such as 2026-03, with its part of the period."""
        start = self.since
        while start < min(self.until, time.time()):
            moment = datetime.fromtimestamp(start)
            end = min(self.until, _start_of_next_month(moment).timestamp())
            yield moment.strftime("%Y-%m"), Period(start, end)
            start = end
