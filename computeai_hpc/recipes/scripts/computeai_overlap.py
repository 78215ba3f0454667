"""Measure how far an answer agrees with a reference."""

import re
import unicodedata
from collections import Counter


def _split_words(text: str) -> list[str]:
    """Split a text into words. Chinese and Japanese have no spaces, so each of their characters is a word."""
    spaced = re.sub(r"([\u3040-\u30ff\u4e00-\u9fff])", r" \1 ", unicodedata.normalize("NFKC", text).casefold())
    words = (
        word.strip(".,;:!?\"'`*()\u3001\u3002\u201c\u201d") or word.strip(".,\u3001\u3002") for word in spaced.split()
    )
    return list(filter(None, words))


def overlap(answer: str, reference: str) -> float:
    """Return the F1 score of the answer's words."""
    ours = Counter(_split_words(answer))
    theirs = Counter(_split_words(reference))
    return 2 * (ours & theirs).total() / (ours.total() + theirs.total() or 1)


def is_same(answer: str, reference: str) -> bool:
    """Return whether two texts have the same words, whatever their case and punctuation."""
    return _split_words(answer) == _split_words(reference)
