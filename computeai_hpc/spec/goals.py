"""What to make of a metric: whether it should be low or high, and how far it can be drawn."""

import re

from computeai_hpc.errors import InputError

_LOWER = r"loss|err|ppl|perplexity|mae|mse|mape|(?<![a-z])([wc]er|fid)(?![a-z])"
_HIGHER = r"acc|auc|f1|bleu|rouge|iou|map(?!e)|reward|precision|recall|score|dice|psnr"


def lower_is_better(metric: str) -> bool | None:
    """None where the name does not tell."""
    lower, higher = (bool(re.search(words, metric)) for words in (_LOWER, _HIGHER))
    return True if "loss" in metric else None if lower == higher else lower  # as in dice_loss


def parse_goal(text: str, option: str) -> tuple[str, bool]:
    """METRIC[:min|:max] as the metric, and whether the lowest is the best."""
    metric, _, direction = text.lower().partition(":")
    lowest = {"min": True, "max": False, "": lower_is_better(metric)}.get(direction)
    if lowest is None:
        fix = f"{option} {metric}:min, or {option} {metric}:max"
        raise InputError(f'it is not clear whether a lower or a higher "{metric}" is better', fix=fix)
    return metric, lowest


def plottable(value: float) -> float:
    """A diverged loss is drawn at the edge, since scaling it would overflow."""
    return 0.0 if abs(value) < 1e-100 else max(-1e15, min(value, 1e15))
