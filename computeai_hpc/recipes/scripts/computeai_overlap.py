"""How far an answer agrees with a reference."""

import re
import unicodedata
from collections import Counter


def _words(text: str) -> list[str]:
    """Chinese and Japanese have no spaces, so each of their characters is a word."""
    spaced = re.sub(r"([\u3040-\u30ff\u4e00-\u9fff])", r" \1 ", unicodedata.normalize("NFKC", text).casefold())
    words = (
        word.strip(".,;:!?\"'`*()\u3001\u3002\u201c\u201d") or word.strip(".,\u3001\u3002") for word in spaced.split()
    )
    return list(filter(None, words))


def overlap(answer: str, reference: str) -> float:
    ours, theirs = Counter(_words(answer)), Counter(_words(reference))
    return 2 * (ours & theirs).total() / (ours.total() + theirs.total() or 1)


def is_same(answer: str, reference: str) -> bool:
    return _words(answer) == _words(reference)
