"""Read metrics from the lines that training scripts print."""

import math
import re

import msgspec


class Row(msgspec.Struct, frozen=True):
    epoch: int | None = None
    step: int | None = None
    values: dict[str, float | None] = {}  # None for NaN and infinity, which JSON cannot hold


_THOUSANDS = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(,\d{3})+(?!\d)")
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\x08+")
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|-?inf"
_COUNT = r"""['"]?\s*[:=#]?\s*[\[('"]?\s*(\d{1,12}(?:\.\d+)?)"""
_EPOCH = re.compile(rf"\bepoch{_COUNT}", re.I)
_STEP = re.compile(rf"(?<![/\w])(?:global_step|step|iter(?:ation)?){_COUNT}", re.I)
_KNOWN = r"loss|acc|ppl|perplexity|error|mae|mse|auc|f1|bleu|iou|reward|precision|recall"
_PAIR = re.compile(
    rf"""(?<![\w/.@-])(?:(train|training|val|valid|validation|test|eval)\s)?([a-z][\w/.@-]{{0,60}})['"]?"""
    rf"""(\s*[:=]\s*|\s+)['"]?(?:tensor\()?({_NUMBER})(\s?%)?(?![\w/:|%-]|\.\d|\s?%)""",
    re.I,
)
_IS_KNOWN = re.compile(rf"(?<![a-z])(?:{_KNOWN})|^lr$")
_WORTH_READING = re.compile(rf"epoch|step|iter|{_KNOWN}")
_NOT_METRICS = {
    "epoch",
    "epochs",
    "step",
    "global_step",
    "iter",
    "iteration",
    "batch",
    "v_num",
    "eta",
    "rank",
    "pid",
}


def finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


class LineReader:
    """Remembers the epoch, since Keras names it on one line and gives its metrics on the next."""

    def __init__(self) -> None:
        self._epoch: int | None = None

    def read(self, line: str) -> Row | None:
        if not _WORTH_READING.search(line.lower()):
            return None
        line = _THOUSANDS.sub(lambda number: number[0].replace(",", ""), _COLOUR.sub("", line))
        epoch, step = _EPOCH.search(line), _STEP.search(line)
        if epoch:
            self._epoch = math.ceil(float(epoch[1]))  # the Hugging Face Trainer's 0.5 is in the first
        values = {}
        for split, name, separator, number, percent in _PAIR.findall(line):
            name = (f"{split}_{name}" if split else name).lower()
            if name.removeprefix(f"{split}_".lower()) in _NOT_METRICS:
                continue
            if separator.strip() or _IS_KNOWN.search(name):
                values[name] = finite(round(float(number) / 100, 12) if percent else float(number))
        placed = epoch or step or (self._epoch is not None and any(_IS_KNOWN.search(name) for name in values))
        if not values or not placed:
            return None
        return Row(self._epoch, int(float(step[1])) if step else None, values)
