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
_USUAL_SPELLINGS = dict.fromkeys(("validate", "validating", "vali", "vld"), "val")
_USUAL_SPELLINGS |= {
    "testing": "test",
    "train_inner": "train",
}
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
_PUNCTUATION = re.compile(r"[^\w\s.-]")
_ENVIRONMENT = re.compile(r"[A-Z]+(_[A-Z]+)+")
_COMMON_TO_ALL_SPLITS = re.compile(r"lr|learning_rate")


class Pair(NamedTuple):
    """A name and its number."""

    name: str
    value: float | None
    mean: float | None  # The running mean in brackets after it.
    span: tuple[int, int]
    is_labelled: bool  # Its own name, or a word before it, says which data it is of.


def _split_name(word: str) -> str:
    word = word.lower()
    return "eval" if word.startswith("eval") else _USUAL_SPELLINGS.get(word, word)


def last_split(text: str) -> str | None:
    """Return the last word of a text that names a split, in its usual spelling."""
    words = _SPLIT.findall(text)
    return _split_name(words[-1]) if words else None


def _read_number(match: re.Match[str], number: str) -> float | None:
    """Return a number of a match, as a share if it is written as 950/1000 or as 95%."""
    if match["total"]:
        return finite(round(float(number) / int(match["total"]), 12))
    if match["percent"]:
        return finite(round(float(number) / 100, 12))
    return finite(float(number))


def _is_metric(match: re.Match[str], name: str) -> bool:
    if _NOT_METRICS.fullmatch(name):
        return False
    is_whole = match["number"].lstrip("-+").isdecimal()
    if match["total"]:
        return is_whole and "acc" in name and _is_share(int(match["number"]), int(match["total"]))
    if is_whole and not match["percent"] and _names_code_or_count(match["name"]):
        return False
    # With only a space before the number, the name must be one that we know.
    return bool(match["separator"].strip()) or goals.is_quality(name) or name == "lr"


def _is_share(count: int, total: int) -> bool:
    return total > 0 and 0 <= count <= total


def _names_code_or_count(name: str) -> bool:
    """Return whether a whole number after this name is an error's code, a variable's value or a split's size."""
    return name.lower() in ("error", "err") or bool(_ENVIRONMENT.fullmatch(name) or _SPLIT.fullmatch(name))


class _SplitScope:
    """Follows the words such as "val" along a line. Each holds until the next."""

    def __init__(self, line: str) -> None:
        named = _NAMED_SPLIT.search(line)
        self.split = _split_name(named[1]) if named else None
        self._is_for_all = True
        self._quality = "loss"
        self._has_quality = False

    def name(self, before: str, word: str) -> tuple[str, bool, bool]:
        """Name the number that follows `before` and `word`. Also return whether it is a mean, and is labelled."""
        words = _last_words(before)
        is_mean = not _MEANS.isdisjoint(words[-2:])
        words = [one for one in words if one not in _FILLERS]
        if _SPLIT.fullmatch(word):
            return self._name_bare_split(word, words), is_mean, True
        if words and _is_qualifier(words[-1], word):
            word = f"{words.pop()}_{word}"
        self._has_quality = False
        split = last_split(before)
        if split:
            self.split = split
            # In "val loss", the split is a part of one name. In "val: loss", it is for all that follow.
            self._is_for_all = not (words and _SPLIT.fullmatch(words[-1]))
            if not self._is_for_all:
                best = "best_" if _BEST.search(before) else ""
                return f"{best}{split}_{word}", is_mean, True
        name, is_labelled = self._apply_split(word)
        return name, is_mean, is_labelled

    def _apply_split(self, word: str) -> tuple[str, bool]:
        """Return a name with the split that holds at this point of the line, and whether any split is named."""
        if goals.names_a_split(word):
            return word, True
        if self.split is None:
            return word, False
        applies = goals.is_quality(word) or (self._is_for_all and not _COMMON_TO_ALL_SPLITS.fullmatch(word))
        return goals.on_split(word, goals.split_in(self.split) if applies else None), True

    def _name_bare_split(self, word: str, words: list[str]) -> str:
        """Name a number that has only a split before it, as in "loss train: 1.2, val: 1.3"."""
        if words and goals.is_quality(words[-1]):
            self._quality = words[-1]
            self._has_quality = True
        return f"{word}_{self._quality}" if self._has_quality else word


def _last_words(before: str) -> list[str]:
    """Return the words that lead up to a name, back to the last punctuation."""
    if not before.endswith(" "):
        return []
    return _PUNCTUATION.split(before)[-1].lower().split()


def _is_qualifier(previous: str, word: str) -> bool:
    """Return whether a word belongs to the name after it, as "grad" does in "grad norm"."""
    if previous == "loss" and goals.is_quality(word):
        return False
    return _QUALIFIERS.fullmatch(previous) is not None


def _is_a_part(before: str) -> bool:
    """Return whether the text before a name makes it one of several, as "style" does in "style loss"."""
    word = _WORD_BEFORE.search(before)
    return word is not None and word[1].lower() not in {"total", *_FILLERS} and not _SPLIT.fullmatch(word[1])


class _PairsByName:
    """Chooses among the numbers of a line that have one name. A mean or a whole replaces a batch's value or a part."""

    def __init__(self) -> None:
        self.found: dict[str, Pair] = {}
        self._means: set[str] = set()
        self._parts: set[str] = set()
        self._repeated_parts: set[str] = set()

    def add(self, pair: Pair, is_mean: bool, is_part: bool) -> None:
        name = pair.name
        if is_part and name in self._parts:
            self._repeated_parts.add(name)
            return
        is_better = name not in self._means and (is_mean or name in self._parts)
        if name in self.found and not is_better:
            return
        self.found[name] = pair
        if is_part:
            self._parts.add(name)
        else:
            self._parts.discard(name)
        if is_mean:
            self._means.add(name)

    def list_certain(self) -> list[Pair]:
        """Return the pairs, without a name that several parts had while no number was the whole."""
        doubtful = self._parts & self._repeated_parts
        return [pair for name, pair in self.found.items() if name not in doubtful]


def find_pairs(line: str) -> list[Pair]:
    """Return the metrics that a line names, each once."""
    by_name = _PairsByName()
    scope = _SplitScope(line)
    end = 0
    last_held_out = None
    for match in _PAIR.finditer(line):
        word = match["name"].lower()
        if not _is_metric(match, word):
            continue
        before = line[end : match.start()]
        end = match.end()
        if _OF_AVERAGED_WEIGHTS.search(line, 0, match.start()) and not before.endswith("EMA "):
            word = f"ema_{word}"
        name, is_mean, is_labelled = scope.name(before, word)
        if name in by_name.found and not is_mean:
            # In "loss=.. acc=.. val_loss=.. acc=..", the second accuracy is the validation's.
            name = goals.on_split(name, last_held_out)
        last_held_out = goals.split_in(name) or last_held_out
        mean = _read_number(match, match["mean"]) if match["mean"] and not match["total"] else None
        pair = Pair(name, _read_number(match, match["number"]), mean, match.span(), is_labelled)
        by_name.add(pair, is_mean, _is_a_part(before))
    return by_name.list_certain()
