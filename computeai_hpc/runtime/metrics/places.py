"""Find where in the training one printed line stands: its epoch, its step, and its count of batches."""

import re
from typing import NamedTuple

_COUNT = (
    r"""['"]?\s*[:=#]?\s*[\[('"]?\s*(?P<at>\d{1,12}(?:\.\d+)?)(?![\w%]|\.\d)(?:\s*(?:/|of)\s*(?P<total>\d{1,12}))?"""
)
_EPOCH_FORMS = (
    rf"(?<![\w-])(?:cur(?:rent)?_)?(?:epoch|ep)(?:\((?:train|val|test)\))?{_COUNT}",
    r"(?<![\w./])(?P<at>\d{1,6})epoch\b",  # ESPnet
    r"\bTrain: (?P<at>\d{1,6})(?= \[)",  # timm
    r"\bTrain: \[(?P<at>\d{1,6})(?:/\d+)?\](?=\[)",  # Swin
    r"^(?:Train|Test) (?P<at>\d{1,6})(?=,)",  # DGCNN
    r"^(?:train|valid) \((?P<at>\d{1,6})/\d+\)",  # Catalyst
    r"^\[(?P<at>\d{1,6})(?=: \d+/\d+\])",  # PointNet
    r"^\[(?P<at>\d{1,6})(?=,\s*\d+\])",  # PyTorch's tutorials
    r"^\[(?P<at>\d{1,6})/\d+\](?=\s?\[\s*\d+/\d+\])",
    r"^(?P<at>\d{1,6})(?=\|\s+\|)",  # torchtune, once its step has been taken out
)
_STEP_FORMS = (
    rf"(?<![/\w])(?:global[_ ]step(?:/max_steps)?|num_updates){_COUNT}",
    rf"(?<![/\w])step{_COUNT}",
    rf"(?<![/\w])(?:iter(?:s|ation)?(?:\((?:train|val|test)\))?|steps){_COUNT}",
    r"\b(?:steps|iter\w*):\s+\d+%\|[^|]*\|\s*(?P<at>\d{1,12})/(?P<total>\d{1,12})",  # A progress bar of steps.
    r"^\d{1,6}\|(?P<at>\d{1,12})(?=\|)",
    r"^\[(?P<at>\d{1,9})\]\t",  # XGBoost and LightGBM
)
_COUNTER_FORMS = (
    r"(?<![\w/.])(?P<at>\d{1,12})\s*/\s*(?P<total>\d{1,12})(?![\w/]|\.\d| \d\d:\d\d)(?P<samples>\s*\(\s*\d+%\))?",
    r"^\[\s*,\s*(?P<at>\d{1,12})\]",
    r"\bbatch(?:_idx)?\s*[:=]?\s*(?P<at>\d{1,12})(?![\w.])",
)
_EPOCHS = [re.compile(form, re.IGNORECASE) for form in _EPOCH_FORMS]
_STEPS = [re.compile(form, re.IGNORECASE) for form in _STEP_FORMS]
_COUNTERS = [re.compile(form, re.IGNORECASE) for form in _COUNTER_FORMS]
_OTHER_COUNT = re.compile(
    r"\b(?:fold|seed|run|trial|rank|task|round|stage|patience)\W{1,3}\d+\s?/\s?\d+", re.IGNORECASE
)


class Count(NamedTuple):
    """A number such as that of "epoch 3" or of "120/500"."""

    at: float
    total: int | None
    start: int  # Where in the line it stands.
    is_of_samples: bool = False


class TrainingPosition(NamedTuple):
    epoch: Count | None
    step: Count | None
    counter: Count | None  # This counts the batches or samples of one pass over the data.


def _blank(line: str, span: tuple[int, int]) -> str:
    return line[: span[0]] + " " * (span[1] - span[0]) + line[span[1] :]


def _take(line: str, forms: list[re.Pattern[str]]) -> tuple[Count | None, str]:
    """Return the first count that one of these forms finds, and the line without it."""
    for form in forms:
        match = form.search(line)
        if match:
            parts = match.groupdict()
            total = int(parts["total"]) if parts.get("total") else None
            count = Count(float(parts["at"]), total, match.start(), bool(parts.get("samples")))
            return count, _blank(line, (match.start("at"), match.end()))
    return None, line


def find_position(line: str, values: list[tuple[int, int]]) -> TrainingPosition:
    """Read a line, apart from the spans in `values`, where 950/1000 is an accuracy."""
    for span in values:
        line = _blank(line, span)
    step, rest = _take(line, _STEPS)
    epoch, rest = _take(rest, _EPOCHS)
    counter, _ = _take(_OTHER_COUNT.sub("", rest), _COUNTERS)
    if counter and counter.total is not None and (counter.total == 0 or counter.at > counter.total):
        counter = None
    return TrainingPosition(epoch, step, counter)
