"""Times, sizes and GPU counts, as sbatch reads them and as people type them."""

import math
import re
import time
from functools import lru_cache
from typing import NamedTuple

from computeai_hpc.errors import InputError

MEGABYTE = 2**20
_BYTES = {"K": 2**10, "M": MEGABYTE, "G": 2**30, "T": 2**40}
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_NUMBER = r"\d{1,12}(?:\.\d{1,6})?"
_TIME_PART = rf"({_NUMBER})\s*(d(?:ays?)?|h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)\s*"


@lru_cache(256)  # The elements of an array repeat the same times.
def slurm_seconds(text: str) -> int | None:
    """Parse M, M:S, H:M:S, D-H, D-H:M or D-H:M:S. Return None for anything else, such as UNLIMITED."""
    match = re.fullmatch(r"(?:(\d{1,9})-)?(\d{1,9})(?::(\d{1,9}))?(?::(\d{1,9}))?", text)
    if not match:
        return None
    days, first, second, third = (int(part or 0) for part in match.groups())
    begins_with_minutes = match[1] is None and match[4] is None
    if begins_with_minutes:
        return first * 60 + second
    return days * 86400 + first * 3600 + second * 60 + third


def parse_duration(text: str, option: str) -> int:
    """Return the seconds of a time that was typed for an option. As in sbatch, a bare number is minutes."""
    typed = text.strip().lower()
    seconds = slurm_seconds(typed)
    if seconds is None and re.fullmatch(f"(?:{_TIME_PART})+", typed):
        parts = re.findall(_TIME_PART, typed)
        seconds = math.ceil(sum(float(number) * _SECONDS[unit[0]] for number, unit in parts))
    if not seconds:
        raise InputError(
            f'{option} "{text}" is not a length of time',
            "It must be above zero: 45s, 90m, 2h, 3d, 1h30m, or Slurm's [D-]HH:MM:SS.",
            f"{option} 2h",
        )
    return seconds


def round_up_to_minutes(seconds: float) -> int:
    """Return the seconds of the time limit that Slurm would make of this time."""
    return math.ceil(seconds / 60) * 60


def slurm_time(seconds: int) -> str:
    """Return a time as sbatch's --time reads it."""
    days, rest = divmod(seconds, 86400)
    clock = f"{rest // 3600:02}:{rest // 60 % 60:02}:{rest % 60:02}"
    return f"{days}-{clock}" if days else clock


def format_duration(seconds: float) -> str:
    """Return a time in its largest unit and the next, such as 2h5m, which parse_duration reads back."""
    rest = round(seconds)
    parts: list[str] = []
    for unit, size in _SECONDS.items():
        count, rest = divmod(rest, size)
        if count:
            parts.append(f"{count}{unit}")
        elif parts:
            break
    return "".join(parts[:2]) or "0s"


def format_day(moment: float) -> str:
    return time.strftime("%Y-%m-%d", time.localtime(moment))


def format_moment(moment: float | None) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(moment)) if moment else "-"


def parse_size(text: str, option: str) -> int:
    """Return the bytes of a typed size. As in sbatch, a bare number is megabytes, and units are powers of 1024."""
    match = re.fullmatch(rf"({_NUMBER})\s*(?:([KMGT])(?:I?B)?)?", text.strip().upper())
    if not match:
        raise InputError(f'{option} "{text}" is not a size', "Sizes look like 500M or 64G.", f"{option} 16G")
    return math.ceil(float(match[1]) * _BYTES[match[2] or "M"])


def slurm_size(megabytes: int) -> str:
    """Return a size as sbatch's --mem reads it."""
    if megabytes and megabytes % 1024 == 0:
        return f"{megabytes // 1024}G"
    return f"{megabytes}M"


def format_size(size: float) -> str:
    for unit in ("B", "KB", "MB", "GB"):
        if size < 1024:
            decimals = 0 if unit == "B" or size >= 100 else 1
            return f"{size:.{decimals}f} {unit}"
        size /= 1024
    return f"{size:.1f} TB"


def money(amount: float | None, currency: str) -> str:
    """Return an amount with its currency. A small amount gets more decimals, so that it does not show as zero."""
    if amount is None:
        return "-"
    if amount >= 0.1 or amount == 0:
        decimals = 2
    elif amount >= 0.001:
        decimals = 4
    else:
        decimals = 6
    return f"{amount:,.{decimals}f} {currency}".strip()


def plural(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 file" or "2,000 files"."""
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}s"


class Gpus(NamedTuple):
    number: int
    type: str | None = None

    def __str__(self) -> str:
        return f"{self.type}:{self.number}" if self.type else str(self.number)


def parse_gpus(text: str, option: str) -> Gpus:
    """Parse 4, a100:4 or gpu:a100:4."""
    match = re.fullmatch(r"(?:gpu:)?(?:(\w[\w.+-]*):)?(\d{1,7})", text.strip(), re.ASCII)
    if not match:
        raise InputError(
            f'{option} "{text}" is not a number of GPUs',
            "Give a count, or a type and a count.",
            f"{option} 4, or {option} a100:4",
        )
    return Gpus(int(match[2]), match[1])
