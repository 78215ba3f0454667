"""What a --sweep means under --trials: a range of numbers or a list of choices, from which values are drawn."""

import math
import re
from decimal import Decimal
from typing import NamedTuple

from computeai_hpc.errors import InputError
from computeai_hpc.spec import sweep
from computeai_hpc.spec.arrays import Axis

_NUMBER = r"[-+]?(?:\d+(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d{1,3})?"
_RANGE = re.compile(rf"(?P<kind>\w+)\s*:\s*(?P<low>{_NUMBER})\s*\.\.\s*(?P<high>{_NUMBER})")
# People also type the forms of Optuna, Ray Tune and Hydra, which must not reach a script as one odd value.
_LIKE_A_RANGE = re.compile(r"(log|uniform|log_?uniform|interval|range|int|float|normal|choice|tag)\s*[:(]", re.I)
_KINDS = ("uniform", "log")
_DIGITS = 4  # A value is given to about one part in 10**_DIGITS of its range, so that it can be read and typed.


class Interval(NamedTuple):
    """The numbers from low to high. On a log scale, each factor of ten is as likely as another."""

    name: str
    low: float
    high: float
    is_log: bool

    def at(self, share: float) -> float:
        """Return the number that lies this share of the way through the interval."""
        if self.is_log:
            return math.exp((1 - share) * math.log(self.low) + share * math.log(self.high))
        return (1 - share) * self.low + share * self.high

    def spell(self, number: float) -> str:
        """Return a number as a script gets it.

        It has a point and no exponent, because YAML takes 1e-05 for a word, and argparse takes -1e-05 for an option.
        """
        scale = self.high - self.low
        if self.is_log:
            scale = min(scale, number)
        rounded = round(number, _DIGITS - 1 - math.floor(math.log10(scale)))
        text = format(Decimal(repr(min(max(rounded, self.low), self.high))), "f")
        return text if "." in text else f"{text}.0"

    def read(self, text: str) -> float:
        return float(text)


class Choices(NamedTuple):
    """Values that are equally likely. The number of a value is its position."""

    name: str
    axis: Axis

    @property
    def size(self) -> int:
        return sweep.count_axis(self.axis)

    @property
    def is_ordered(self) -> bool:
        """Return whether the values are whole numbers of a range, where neighbours give like results."""
        return any(not isinstance(item, str) for item in self.axis.items)

    def at(self, share: float) -> int:
        return int(share * self.size)

    def spell(self, number: float) -> str:
        return sweep.pick_value(self.axis, int(number))

    def read(self, text: str) -> int:
        return sweep.find_position(self.axis, text)


Distribution = Interval | Choices


def is_interval(text: str) -> bool:
    """Return whether a --sweep is a range of numbers to draw from."""
    match = _RANGE.fullmatch(text.partition("=")[2].strip())
    return match is not None and match["kind"].lower() in _KINDS


def parse(text: str) -> Distribution:
    """Read one --sweep of a search, such as lr=log:1e-5..1e-2, wd=uniform:0..0.1 or layers=2..8."""
    typed_name, _, values = text.partition("=")
    name = typed_name.strip().removeprefix("--")
    sweep.check_name(name, "--sweep")
    match = _RANGE.fullmatch(values.strip())
    if match and is_interval(text):
        return _check(Interval(name, float(match["low"]), float(match["high"]), match["kind"].lower() == "log"), text)
    if match or _LIKE_A_RANGE.match(values.strip()):
        raise InputError(
            f'--sweep "{text}" is not a range that trials can be drawn from',
            "A range is log:LOW..HIGH or uniform:LOW..HIGH. Whole numbers are 2..8, and choices are A,B,C.",
            f"--sweep {name}=log:1e-5..1e-2",
        )
    return Choices(name, sweep.parse_axis(text))


def _check(interval: Interval, text: str) -> Interval:
    if not interval.low < interval.high or not math.isfinite(interval.high - interval.low):
        detail = "Its first number must be below its second, and both must be finite."
        raise InputError(f'--sweep "{text}" is not a range', detail, f"--sweep {interval.name}=uniform:0..0.1")
    if interval.is_log and interval.low <= 0:
        fix = f"--sweep {interval.name}=uniform:{interval.low:g}..{interval.high:g}, or begin above 0"
        raise InputError(f'--sweep "{text}": a log scale cannot reach 0', fix=fix)
    return interval


def draw_rows(distributions: list[Distribution], trials: int, seed: int) -> list[list[str]]:
    """Return each trial's values. Where there are only choices, no two trials are the same.

    Each parameter has random numbers of its own, so more trials or another range leave the other values as they were.
    """
    from random import Random

    streams = [Random(f"{seed} {distribution.name}") for distribution in distributions]
    combinations = _count_combinations(distributions)
    if trials > combinations:
        detail = f"The values have only {combinations:,} combinations."
        raise InputError(f"--trials {trials} would repeat trials", detail, "leave out --trials, to run each once")
    rows: list[list[str]] = []
    seen = set()
    while len(rows) < trials:
        numbers = tuple(one.at(stream.random()) for one, stream in zip(distributions, streams, strict=True))
        if numbers not in seen:
            seen.add(numbers)
            rows.append([one.spell(number) for one, number in zip(distributions, numbers, strict=True)])
    return rows


def _count_combinations(distributions: list[Distribution]) -> float:
    return math.prod(one.size if isinstance(one, Choices) else math.inf for one in distributions)
