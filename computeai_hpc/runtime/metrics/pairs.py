"""Find the named numbers in one printed line, and the data that each was measured on."""

import re
from typing import NamedTuple

from computeai_hpc.runtime.metrics.rows import finite
from computeai_hpc.runtime.metrics.wordings import SPLIT_WORD
from computeai_hpc.spec import goals

_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|-?nan|-?inf"
_PAIR = re.compile(
    rf"""(?<![\w/.@-])(?P<name>[a-z][\w/.@-]{{0,60}})(?:\s?\([a-z%]{{1,3}}\))?['"]?
    (?P<separator>\s*[:=]\s*|\s+)['"]?(?:tensor\(|array\(|np\.float\d+\()?
    (?P<number>{_NUMBER})(?:\s?/\s?(?P<total>\d{{1,12}}))?(?P<percent>\s?%)?
    (?![\w/%-]|[.:,]\d|\.[a-z]|\s?%|(?<=%)\|)
    (?:\s*\(\s*(?:(?P<mean>{_NUMBER})%?|\d+/\d+)\))?""",
    re.IGNORECASE | re.VERBOSE,
)
_SPLIT = re.compile(rf"(?<![\w./-])(?:{SPLIT_WORD})(?![\w/-]|\.\w)", re.IGNORECASE)
_NAMED_SPLIT = re.compile(rf"\b(?:split|phase|mode|stage|subset)\W{{1,4}}({SPLIT_WORD})\b", re.IGNORECASE)
_SHORT = dict.fromkeys(("validate", "validating", "vali", "vld"), "val") | {"testing": "test", "train_inner": "train"}
_MEANS = {"average", "averaged", "avg", "avg.", "mean"}
_FILLERS = {*_MEANS, "set", "epoch", "lm", "running", "current", "the"}
# These words belong to the name that follows them.
_QUALIFIERS = re.compile(
    r"[dg]|gen(erator)?|disc(riminator)?|critic|actor|policy|value|recon\w*|kld?|aux|cls|box|reg|ema|top-?\d+"
    r"|best|max|min|grad|learning|loss|batch"
)
_BEST = re.compile(r"\bbest(?: \w+)? $", re.IGNORECASE)
_NOT_METRICS = re.compile(
    r"((\w+/)?(global_|micro_|cur(rent)?_)?(epochs?|ep|steps?|iters?|iterations?|it))|batch(_idx)?|num_updates"
    r"|.*\.py|v_num|eta|rank|pid|fold|seed|cuda"
)
_OF_AVERAGED_WEIGHTS = re.compile(r"\bEMA\b")
_WORD_BEFORE = re.compile(r"(?<![\w.])([a-z][\w-]*) \Z", re.IGNORECASE)
_ENVIRONMENT = re.compile(r"[A-Z]+(_[A-Z]+)+")
_COMMON_TO_ALL_SPLITS = re.compile(r"lr|learning_rate")


class Pair(NamedTuple):
    name: str
    value: float | None
    mean: float | None  # The running mean in brackets after it.
    span: tuple[int, int]
    is_labelled: bool  # Its own name, or a word before it, says which data it is of.


def _split_name(word: str) -> str:
    word = word.lower()
    return "eval" if word.startswith("eval") else _SHORT.get(word, word)


def last_split(text: str) -> str | None:
    words = _SPLIT.findall(text)
    return _split_name(words[-1]) if words else None


def _value(match: re.Match[str], number: str) -> float | None:
    value = float(number)
    if match["total"]:
        value /= int(match["total"])
    elif match["percent"]:
        value /= 100
    return finite(round(value, 12) if match["total"] or match["percent"] else value)


def _is_metric(match: re.Match[str], name: str) -> bool:
    if _NOT_METRICS.fullmatch(match["name"].lower()):
        return False
    is_whole = match["number"].lstrip("-+").isdecimal()
    if match["total"]:
        return is_whole and "acc" in name and 0 <= int(match["number"]) <= int(match["total"]) > 0
    if is_whole and not match["percent"]:
        is_message = name in ("error", "err") or _ENVIRONMENT.fullmatch(match["name"])
        if is_message or _SPLIT.fullmatch(name):
            return False
    return bool(match["separator"].strip()) or goals.is_quality(name) or name == "lr"


class _Scope:
    """Follows the words such as "val" along a line. Each holds until the next."""

    def __init__(self, line: str) -> None:
        named = _NAMED_SPLIT.search(line)
        self.split = _split_name(named[1]) if named else None
        self._is_for_all = True
        self._quality = "loss"
        self._has_quality = False

    def name(self, before: str, word: str) -> tuple[str, bool, bool]:
        """Name the number that follows `before` and `word`. Also say whether it is a mean, and is labelled."""
        words = re.split(r"[^\w\s.-]", before)[-1].lower().split() if before.endswith(" ") else []
        is_mean = bool(_MEANS.intersection(words[-2:]))
        words = [one for one in words if one not in _FILLERS]
        if _SPLIT.fullmatch(word):
            return self._bare_split(word, words), is_mean, True
        if words and _QUALIFIERS.fullmatch(words[-1]) and not (words[-1] == "loss" and goals.is_quality(word)):
            word = f"{words.pop()}_{word}"
        self._has_quality = False
        split = last_split(before)
        if split:
            self.split = split
            self._is_for_all = not (words and _SPLIT.fullmatch(words[-1]))
            if not self._is_for_all:
                best = "best_" if _BEST.search(before) else ""
                return f"{best}{split}_{word}", is_mean, True
        if goals.names_a_split(word) or self.split is None:
            return word, is_mean, goals.names_a_split(word)
        applies = goals.is_quality(word) or (self._is_for_all and not _COMMON_TO_ALL_SPLITS.fullmatch(word))
        return goals.on_split(word, goals.split_in(self.split) if applies else None), is_mean, True

    def _bare_split(self, word: str, words: list[str]) -> str:
        """Read "loss train: 1.2, val: 1.3"."""
        if words and goals.is_quality(words[-1]):
            self._quality = words[-1]
            self._has_quality = True
        return f"{word}_{self._quality}" if self._has_quality else word


def _is_a_part(before: str) -> bool:
    """Say whether the text before a name makes it one of several, as "style" does in "style loss"."""
    word = _WORD_BEFORE.search(before)
    return word is not None and word[1].lower() not in {"total", *_FILLERS} and not _SPLIT.fullmatch(word[1])


def find_pairs(line: str) -> list[Pair]:
    found: dict[str, Pair] = {}
    means: set[str] = set()
    parts: set[str] = set()
    doubtful: set[str] = set()  # Several parts had this name, and nothing was the whole.
    scope = _Scope(line)
    end = 0
    last_held_out = None
    for match in _PAIR.finditer(line):
        word = match["name"].lower()
        if not _is_metric(match, word):
            continue
        before = line[end : match.start()]
        if _OF_AVERAGED_WEIGHTS.search(line, 0, match.start()) and not before.endswith("EMA "):
            word = f"ema_{word}"
        name, is_mean, is_labelled = scope.name(before, word)
        end = match.end()
        if name in found and not is_mean:
            # In "loss=.. acc=.. val_loss=.. acc=..", the second accuracy is the validation's.
            name = goals.on_split(name, last_held_out)
        last_held_out = goals.split_in(name) or last_held_out
        is_part = _is_a_part(before)
        if name in parts and is_part:
            doubtful.add(name)
        elif name not in found or (name not in means and (is_mean or name in parts)):
            parts.discard(name)
            if is_part:
                parts.add(name)
            if is_mean:
                means.add(name)
            mean = _value(match, match["mean"]) if match["mean"] and not match["total"] else None
            found[name] = Pair(name, _value(match, match["number"]), mean, match.span(), is_labelled)
    return [pair for name, pair in found.items() if name not in parts & doubtful]
