"""Times, sizes and GPU counts, as sbatch reads them and as people type them."""

import math
import re
import time
from functools import lru_cache
from typing import NamedTuple

from computeai_hpc.errors import InputError

MEGABYTE = 2**20
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_NUMBER = r"\d{1,12}(?:\.\d{1,6})?"
_TIME_PART = rf"({_NUMBER})\s*(d(?:ays?)?|h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)\s*"


@lru_cache(256)  # the elements of an array repeat theirs
def slurm_seconds(text: str) -> int | None:
    """Slurm's forms: M, M:S, H:M:S, D-H, D-H:M and D-H:M:S. Anything else, such as UNLIMITED, is None."""
    match = re.fullmatch(r"(?:(\d{1,9})-)?(\d{1,9})(?::(\d{1,9}))?(?::(\d{1,9}))?", text)
    if not match:
        return None
    days, first, second, third = (int(part or 0) for part in match.groups())
    if match[1] is None and match[4] is None:
        return first * 60 + second
    return days * 86400 + first * 3600 + second * 60 + third


def parse_duration(text: str, option: str) -> int:
    """Seconds. As in sbatch, a bare number is minutes."""
    typed = text.strip().lower()
    seconds = slurm_seconds(typed)
    if seconds is None and re.fullmatch(f"(?:{_TIME_PART})+", typed):
        seconds = math.ceil(sum(float(n) * _SECONDS[unit[0]] for n, unit in re.findall(_TIME_PART, typed)))
    if not seconds:
        raise InputError(
            f'{option} "{text}" is not a length of time',
            "It must be above zero: 45s, 90m, 2h, 3d, 1h30m, or Slurm's [D-]HH:MM:SS.",
            f"{option} 2h",
        )
    return seconds


def slurm_time(seconds: int) -> str:
    days, rest = divmod(seconds, 86400)
    clock = f"{rest // 3600:02}:{rest // 60 % 60:02}:{rest % 60:02}"
    return f"{days}-{clock}" if days else clock


def format_duration(seconds: float) -> str:
    """The two largest units, in a form that parse_duration reads back."""
    rest = round(seconds)
    parts: list[str] = []
    for unit, size in _SECONDS.items():
        count, rest = divmod(rest, size)
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return "".join(parts[:2]) or "0s"


def format_day(moment: float) -> str:
    return time.strftime("%Y-%m-%d", time.localtime(moment))


def format_moment(moment: float | None) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(moment)) if moment else "-"


def parse_size(text: str, option: str) -> int:
    """Bytes. As in sbatch, a bare number is megabytes, and units are powers of 1024."""
    match = re.fullmatch(rf"({_NUMBER})\s*(?:([KMGT])(?:I?B)?)?", text.strip().upper())
    if not match:
        raise InputError(f'{option} "{text}" is not a size', "Sizes look like 500M or 64G.", f"{option} 16G")
    return math.ceil(float(match[1]) * (1 << 10 * ("KMGT".index(match[2] or "M") + 1)))


def slurm_size(megabytes: int) -> str:
    return f"{megabytes // 1024}G" if megabytes and megabytes % 1024 == 0 else f"{megabytes}M"


def format_size(size: float) -> str:
    for unit in ("B", "KB", "MB", "GB"):
        if size < 1024:
            return f"{size:.0f} {unit}" if unit == "B" or size >= 100 else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TB"


def money(amount: float | None, currency: str) -> str:
    if amount is None:
        return "-"
    return f"{amount:,.{2 if amount >= 0.1 or not amount else 4 if amount >= 0.001 else 6}f} {currency}".strip()


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


class Gpus(NamedTuple):
    number: int
    type: str | None = None

    def __str__(self) -> str:
        return f"{self.type}:{self.number}" if self.type else str(self.number)


def parse_gpus(text: str, option: str) -> Gpus:
    match = re.fullmatch(r"(?:gpu:)?(?:(\w[\w.+-]*):)?(\d{1,7})", text.strip(), re.ASCII)
    if not match:
        raise InputError(
            f'{option} "{text}" is not a number of GPUs',
            "Give a count, or a type and a count.",
            f"{option} 4, or {option} a100:4",
        )
    return Gpus(int(match[2]), match[1])
