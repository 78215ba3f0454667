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
def _split_name(metric: str) -> frozenset[str]:
    """Return the words of a name. A number stays with the word before it, so top-1 and mAP@50 are one word each."""
    joined = re.sub(r"(?<=[a-z])[-@](?=\d)", "", metric.lower())
    return frozenset(re.findall(r"[a-z]+\d*", joined))


def _has_word(words: Collection[str], pattern: str) -> bool:
    return any(re.fullmatch(pattern, word) for word in words)


@lru_cache(maxsize=4096)
def lower_is_better(metric: str) -> bool | None:
    """Return whether a lower value is better, or None where the name does not tell."""
    words = _split_name(metric)
    is_dice = re.search(r"(dice|iou|jaccard).coef", metric) is not None
    if _has_word(words, _STATISTIC) and not is_dice:
        return None
    # The words for lower come first for the sake of dice_loss and top1_error.
    if _has_word(words, _LOWER):
        return True
    if _has_word(words - {"top", "f", "prec"}, _HIGHER):
        return False
    return None


def is_quality(metric: str) -> bool:
    """Return whether a metric tells how good a model is, unlike a speed or a learning rate."""
    return lower_is_better(metric) is not None


def is_summary(metric: str) -> bool:
    """Return whether a metric sums up many epochs, as best_acc does."""
    return bool(_split_name(metric) & _SUMMARY)


def is_loss(metric: str) -> bool:
    """Return whether a metric is a loss of one epoch or step, unlike loss_scale or best_loss."""
    return "loss" in metric and lower_is_better(metric) is True and not is_summary(metric)


def is_whole_loss(metric: str) -> bool:
    """Return whether a metric is the loss that is trained on, and not one of its terms."""
    return _split_name(metric) - _TRAINING - {"total", "epoch", "step"} == {"loss"}


def is_held_out(metric: str) -> bool:
    """Return whether a metric was measured on validation or test data."""
    is_from_yolo = metric.startswith("metrics/map")
    return is_from_yolo or bool(_split_name(metric) & (_VALIDATION | _TEST))


def _is_on_test_data(metric: str) -> bool:
    return bool(_split_name(metric) & _TEST)


def names_a_split(metric: str) -> bool:
    """Return whether a metric's name says training, validation or test."""
    return is_held_out(metric) or bool(_split_name(metric) & _TRAINING)


def split_in(text: str) -> str | None:
    """Return the one word in a file's or a phase's name that says validation or test."""
    words = _split_name(text)
    held_out = sorted(words & (_VALIDATION | _TEST))
    if len(held_out) != 1 or words & _TRAINING:
        return None
    return held_out[0]


def on_split(metric: str, split: str | None) -> str:
    """Return a metric's name with the split before it, unless the name has a split already."""
    if split is None or names_a_split(metric):
        return metric
    return f"{split}_{metric}"


class Goal(NamedTuple):
    """A metric to rank by, and whether its lowest value is the best."""

    metric: str
    lowest: bool
    is_exact: bool = False  # A metric of this very name is meant, even if a held-out one has a name like it.

    def find_in(self, names: Collection[str]) -> str | None:
        """Return the one among a job's metrics that the goal means."""
        if self.is_exact and self.metric in names:
            return self.metric
        return next(iter(match_metric(self.metric, names)), None)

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


def match_metric(metric: str, names: Collection[str]) -> list[str]:
    """Return the columns that a typed name may mean, the likeliest first.

    A script may print "loss" for its training and for its test. The best model is the one with the best test loss.
    """
    if metric not in names and f"{metric}_epoch" in names:  # Lightning names the mean of an epoch so.
        metric += "_epoch"
    exact = [metric] if metric in names else []
    if is_held_out(metric):
        return exact or _find_other_spellings(metric, names)[:1]
    on_any_split = _find_on_any_split(metric, names)
    if names_a_split(metric):
        return exact or [name for name in on_any_split if not is_held_out(name)]
    held_out = sorted(filter(is_held_out, on_any_split), key=_is_on_test_data)
    return held_out[:1] + exact


def _find_on_any_split(metric: str, names: Collection[str]) -> list[str]:
    """Return the names that differ from a training metric only in their split."""
    words = _split_name(metric) - _TRAINING
    return sorted(name for name in names if _split_name(name) - _VALIDATION - _TEST == words)


def _find_other_spellings(metric: str, names: Collection[str]) -> list[str]:
    """Return the names for the same held-out metric, such as valid/loss for val_loss, with summaries last."""
    words = _normalize(metric)
    same = sorted(name for name in names if _normalize(name) == words)
    return sorted(same, key=is_summary)


def _normalize(metric: str) -> set[str]:
    words = _split_name(metric) - {"final", "epoch"}
    return {"val" if word in _VALIDATION else word for word in words}


def choose_goal(names: Collection[str], told: Goal | None = None) -> Goal | None:
    """Choose what to rank by: the user's goal, or else a metric of the validation, the test or the training."""
    if told and (meant := told.find_in(names)):
        return Goal(meant, told.lowest)
    goals = [Goal(name, bool(lower_is_better(name))) for name in names if is_quality(name)]
    if any(map(_is_held_out_score, names)):
        # The training loss is no stand-in for a held-out score whose direction is unknown.
        goals = [goal for goal in goals if is_held_out(goal.metric)]
    return min(goals, key=_rank_goal, default=None)


def _is_held_out_score(metric: str) -> bool:
    return is_held_out(metric) and not _has_word(_split_name(metric), _BOOKKEEPING)


def _rank_goal(goal: Goal) -> tuple[object, ...]:
    """Return a key that sorts first the metric which best tells models apart."""
    metric = goal.metric
    words = _split_name(metric)
    is_minor = _has_word(words, r"(precision|recall)\d*")
    # On the training data, scores soon reach their top, and the loss still tells runs apart.
    kind = (is_minor, goal.lowest) if is_held_out(metric) else (not is_loss(metric), is_minor)
    # XGBoost and LightGBM number the sets that they are given, and the first is most often the training's.
    is_first_of_several = "_0-" in metric
    return (
        not is_held_out(metric),
        is_summary(metric),
        _is_on_test_data(metric),
        not words & _REWARD,  # An agent's loss says little, so its reward goes first.
        kind,
        len(words - {"total"}),
        is_first_of_several,
        metric,
    )


class TaskScore(NamedTuple):
    """What a task is ranked by: the metrics of the model that it leaves."""

    values: Metrics
    has_failed: bool = False  # The task failed, was cancelled, or saved only NaN.
    told: Goal | None = None  # This is the task's --goal, or else its --keep-best.

    def place(self, goal: Goal) -> tuple[bool, bool, float]:
        """Return a key that sorts a sweep's winner first. A task that leaves no model for the registry comes later."""
        lacks_metric = self.values.get(goal.metric) is None
        return lacks_metric, self.has_failed, goal.rank(self.values)


def goal_among(scores: Collection[TaskScore]) -> Goal | None:
    """Choose what to rank the tasks of a sweep by."""
    names = {name for score in scores for name in score.values}
    told = next((score.told for score in scores if score.told), None)
    return choose_goal(names, told)


def plottable(value: float) -> float:
    """Return a value that a plot can scale. A diverged loss is drawn at the edge, since it would overflow."""
    if abs(value) < 1e-100:
        return 0.0
    return max(-1e15, min(value, 1e15))
