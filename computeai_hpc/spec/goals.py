"""What a metric's name tells: what it measures, on which data, and whether it should be low or high."""

import re
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import NamedTuple

from computeai_hpc.errors import InputError

Metrics = dict[str, float | None]  # None stands for NaN and infinity, which JSON cannot hold.
FINAL = "final_"  # This marks what was measured after training, perhaps on the weights of an earlier epoch.

# Every command imports this file, so these are compiled only when they are used.
_LOWER = r"\w*loss\d*|err(or)?|ppl|perplexity|r?mse|mae|s?mape|[wc]er|fid|nll|lpips"
_HIGHER = (
    r"(b?acc(uracy)?|top|prec(ision)?|recall|m?ap|f)\d*|(ro|pr)?auc|auroc|(sacre)?bleu\d*|rouge\w*|m?iou"
    r"|rew|rewards?|returns?|dice|psnr|ssim|ndcg\d*|mrr|r2|kappa|mcc|hits?\d+|jaccard|pearsonr?|spearmanr?"
)
_REWARD = {"rew", "reward", "rewards", "return", "returns"}
_STATISTIC = (
    r"scale|scaler|weight|coef\w*|factor|lambda|std|stderr|var|steps|threshold|time|count|type|neg|gap|drop|delta"
)
_BOOKKEEPING = r"\w*time|elapsed|took|seconds?|samples|size|steps?|batch(es)?|epochs?|num|n|lr|mem\w*"
_SUMMARY = {"best", "final", "max", "min"}
_TRAINING = {"train", "training", "trn"}
_VALIDATION = {"val", "valid", "validation", "eval", "evaluation", "dev"}
_TEST = {"test"}


@lru_cache(maxsize=4096)
def _words(metric: str) -> frozenset[str]:
    return frozenset(re.findall(r"[a-z]+\d*", re.sub(r"(?<=[a-z])[-@](?=\d)", "", metric.lower())))


def _has(words: Collection[str], pattern: str) -> bool:
    return any(re.fullmatch(pattern, word) for word in words)


@lru_cache(maxsize=4096)
def lower_is_better(metric: str) -> bool | None:
    """Return None where the name does not tell."""
    words = _words(metric)
    is_dice = re.search(r"(dice|iou|jaccard).coef", metric) is not None
    if _has(words, _STATISTIC) and not is_dice:
        return None
    # These come first for the sake of dice_loss and top1_error.
    if _has(words, _LOWER):
        return True
    if _has(words - {"top", "f", "prec"}, _HIGHER):
        return False
    return None


def is_quality(metric: str) -> bool:
    """Say whether this tells how good a model is, unlike a speed or a learning rate."""
    return lower_is_better(metric) is not None


def is_summary(metric: str) -> bool:
    """Say whether this is no value of the epoch that it stands in, as best_acc is not."""
    return bool(_words(metric) & _SUMMARY)


def is_loss(metric: str) -> bool:
    return "loss" in metric and lower_is_better(metric) is True and not is_summary(metric)


def is_whole_loss(metric: str) -> bool:
    """Say whether this is the loss that is trained on, and not one of its terms."""
    return _words(metric) - _TRAINING - {"total", "epoch", "step"} == {"loss"}


def is_held_out(metric: str) -> bool:
    is_of_yolo = metric.startswith("metrics/map")
    return is_of_yolo or bool(_words(metric) & (_VALIDATION | _TEST))


def names_a_split(metric: str) -> bool:
    return is_held_out(metric) or bool(_words(metric) & _TRAINING)


def split_in(text: str) -> str | None:
    """Return the one word in a file's or a phase's name that says validation or test."""
    words = _words(text)
    held_out = sorted(words & (_VALIDATION | _TEST))
    return held_out[0] if len(held_out) == 1 and not words & _TRAINING else None


def on_split(metric: str, split: str | None) -> str:
    return metric if split is None or names_a_split(metric) else f"{split}_{metric}"


class Goal(NamedTuple):
    metric: str
    lowest: bool

    def rank(self, metrics: Mapping[str, float | None]) -> float:
        """Return a number that is lower for better metrics, and highest where the value is missing or NaN."""
        value = metrics.get(self.metric)
        if value is None:
            return float("inf")
        return value if self.lowest else -value

    def __str__(self) -> str:
        return f"the {'lowest' if self.lowest else 'highest'} {self.metric}"


def parse_goal(text: str, option: str) -> Goal:
    """Read METRIC[:min|:max]."""
    metric, _, direction = text.lower().partition(":")
    lowest = {"min": True, "max": False, "": lower_is_better(metric)}.get(direction)
    if lowest is None:
        fix = f"{option} {metric}:min, or {option} {metric}:max"
        raise InputError(f'it is not clear whether a lower or a higher "{metric}" is better', fix=fix)
    return Goal(metric, lowest)


def _sense(metric: str) -> set[str]:
    """Return the words that tell a held-out metric from others, so that val_loss is valid/loss too."""
    return {"val" if word in _VALIDATION else word for word in _words(metric) - {"final", "epoch"}}


def meanings(metric: str, names: Collection[str]) -> list[str]:
    """Return the columns that a typed name may mean, the likeliest first.

    A script may print "loss" for its training and for its test. The best model is the one with the best test loss.
    """
    if metric not in names and f"{metric}_epoch" in names:  # Lightning names the mean of an epoch so.
        metric += "_epoch"
    words = _words(metric)
    alike = sorted(name for name in names if _words(name) - _VALIDATION - _TEST == words - _TRAINING)
    own = [metric] if metric in names else []
    if is_held_out(metric):
        return own or sorted((name for name in sorted(names) if _sense(name) == _sense(metric)), key=is_summary)[:1]
    if names_a_split(metric):
        return own or [name for name in alike if not is_held_out(name)]
    held_out = sorted(filter(is_held_out, alike), key=lambda name: bool(_words(name) & _TEST))
    return held_out[:1] + own


def goal_of(names: Collection[str], told: Goal | None = None) -> Goal | None:
    """Choose what to rank by: --keep-best, or else a metric of the validation, the test or the training."""
    if told and (meant := meanings(told.metric, names)):
        return Goal(meant[0], told.lowest)
    goals = [Goal(name, lowest) for name in names if (lowest := lower_is_better(name)) is not None]
    if any(is_held_out(name) and not _has(_words(name), _BOOKKEEPING) for name in names):
        # The training loss is no stand-in for a held-out score whose direction is unknown.
        goals = [goal for goal in goals if is_held_out(goal.metric)]
    return min(goals, key=_preference, default=None)


def _preference(goal: Goal) -> tuple[object, ...]:
    words = _words(goal.metric)
    is_minor = _has(words, r"(precision|recall)\d*")
    split = (not is_held_out(goal.metric), is_summary(goal.metric), bool(words & _TEST))
    # On the training data, scores soon reach their top, and the loss still tells runs apart. An agent's loss does not.
    kind = (is_minor, goal.lowest) if is_held_out(goal.metric) else (not is_loss(goal.metric), is_minor)
    # XGBoost and LightGBM number the sets that they are given, and the first is most often the training's.
    is_first_of_several = "_0-" in goal.metric
    return *split, not words & _REWARD, *kind, len(words - {"total"}), is_first_of_several, goal.metric


class TaskScore(NamedTuple):
    """What a task is ranked by: the metrics of the model that it leaves."""

    values: Metrics
    has_failed: bool = False  # It failed, was cancelled, or saved only NaN.
    told: Goal | None = None  # This is its --keep-best.

    def place(self, goal: Goal) -> tuple[bool, bool, float]:
        """Return a key that sorts a sweep's winner first. One that leaves no model for the registry comes later."""
        return self.values.get(goal.metric) is None, self.has_failed, goal.rank(self.values)


def goal_among(standings: Collection[TaskScore]) -> Goal | None:
    names = {name for standing in standings for name in standing.values}
    return goal_of(names, next((standing.told for standing in standings if standing.told), None))


def plottable(value: float) -> float:
    """A diverged loss is drawn at the edge, since scaling it would overflow."""
    return 0.0 if abs(value) < 1e-100 else max(-1e15, min(value, 1e15))
