"""Read a parameter's text as the number that it spells."""

import math
import re

Value = bool | int | float | str | None

# A whole number with a leading zero is a label, such as 007. One with more digits would not fit SQLite's integers.
_WHOLE = re.compile(r"[-+]?(0|[1-9][0-9]{0,17})")
_FRACTION = re.compile(r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]{1,2})?")


def parse_value(text: str) -> Value:
    """Return a number, True or False where the text spells one as Python does, and otherwise the text."""
    if _WHOLE.fullmatch(text):
        return int(text)
    if _FRACTION.fullmatch(text) and math.isfinite(float(text)):
        return float(text)
    return {"True": True, "False": False}.get(text, text)
