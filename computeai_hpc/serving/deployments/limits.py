"""Read a key's limits as a user types them, such as 100/min and 2M/day."""

import re

from computeai_hpc.errors import InputError
from computeai_hpc.storage.deployments.records import PERIOD_SECONDS, Allowance, LimitPeriod

_SPELLINGS: dict[LimitPeriod, tuple[str, ...]] = {
    "": ("",),
    "s": ("s", "sec", "second"),
    "min": ("m", "min", "minute"),
    "h": ("h", "hour"),
    "day": ("d", "day"),
    "month": ("month",),
}
_MULTIPLES = {"": 1, "k": 1e3, "m": 1e6}
_EXAMPLES = {"--tokens": "2M/day", "--spend": "20/month"}


def _split_period(text: str) -> tuple[str, LimitPeriod | None]:
    """Return the two parts of AMOUNT/PERIOD. The period is "" if there is none, and None if it is unknown."""
    amount, slash, spelling = text.lower().partition("/")
    period = next((period for period, spellings in _SPELLINGS.items() if spelling.strip() in spellings), None)
    if slash and not period:
        return amount.strip(), None
    return amount.strip(), period


def parse_rate(text: str) -> tuple[int, int]:
    """Return a number of requests, and the seconds in which they may be made."""
    amount, period = _split_period(text)
    if period not in PERIOD_SECONDS or not re.fullmatch(r"[1-9][0-9]{0,8}", amount):
        detail = "A rate is a number of requests in a second, minute, hour or day."
        raise InputError(f'--rate "{text}" is not a rate', detail, "--rate 100/min")
    return int(amount), PERIOD_SECONDS[period]


def format_rate(requests: int, seconds: int) -> str:
    """Return a rate in the short form that `parse_rate` takes, such as 100/m."""
    period = next(period for period, length in PERIOD_SECONDS.items() if length == seconds)
    return f"{requests}/{period[0]}"


def parse_allowance(text: str | None, option: str) -> Allowance | None:
    """Return the limit that was given as --tokens or --spend, if one was."""
    if text is None:
        return None
    amount, period = _split_period(text)
    number = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]{1,9})?)\s*([km]?)", amount)
    if number is None or period is None:
        detail = "A limit is an amount in all, or in a minute, hour, day or month, with no separator of thousands."
        raise InputError(f'{option} "{text}" is not a limit', detail, f"{option} {_EXAMPLES[option]}")
    return Allowance(float(number[1]) * _MULTIPLES[number[2]], period)
