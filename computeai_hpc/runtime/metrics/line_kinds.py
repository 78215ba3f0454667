"""The words that show what kind of line a script has printed, apart from its numbers."""

import re

from computeai_hpc.runtime.metrics.wordings import SPLIT_WORD

COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\x08+")
# This is tried first, on the line in lower case, to spare other lines the slower patterns.
WORTH_READING = re.compile(
    r"ep|step|iter|loss|acc|top|val|test|train|ppl|perplexity|err|mae|mse|auc|f1|bleu|iou|map|reward|prec|recall|dice"
)
# A line such as "resumed from step 100" names a place that the training is not at.
ABOUT_THE_PAST = re.compile(r"\b(?:resum(?:e|ed|ing)|load(?:ed|ing)|restor(?:ed|ing)|best|config\w*|args)\b", re.I)
# A line such as "best loss: 0.4" is a remark, and no new measurement.
REMARK = re.compile(r"\b(?:best|improved?|sav(?:ed|ing)|every|max(?:imum)?|initial|load(?:ed|ing))\b", re.I)
TRAINING_IS_OVER = re.compile(
    r"(?:restor|load)\w* .{0,40}best|end of training|finished training|training (?:complete|finished|done)"
    r"|\bfinal (?:eval|val)",
    re.I,
)
EPOCH_IS_OVER = re.compile(r"\b(?:finished|done|completed?|end|took|time)\b", re.I)
LOADS_WEIGHTS = re.compile(r"\b(?:restor|(?:re)?load)\w* .{0,20}(?:checkpoint|weights)", re.I)
SUMS_UP = re.compile(r"\b(?:average\w*|avg|mean|total|summary|finished|done|completed?|end)\b", re.I)
ONLY_AN_EPOCH = re.compile(r"\s*epoch\s+: \d+\s*")
ENDS_WITH_SPLIT = re.compile(rf"\b(?:{SPLIT_WORD}) \Z", re.I)
TRAINER_DICTIONARY = re.compile(r"""\{['"](?:loss|eval_\w+|train_runtime)['"]: .*['"]epoch['"]""")
_MESSAGE = re.compile(
    r"\w(?:Error|Exception|Warning)\b[:(]|\b(?:ERROR|FATAL|CRITICAL)\b(?![:=]? ?\d*\.\d)|^Traceback |Namespace\("
    r"|(?i:\b(?:nan|inf)\b.*\bskip)"
    r"|^(?:computeai|srun|slurmstepd)\b|/micro_step="  # DeepSpeed's timer counts epochs of its own.
)


class MessageFilter:
    """Recognises errors and warnings, and the source code that Python prints below them."""

    def __init__(self) -> None:
        self._expects_source = False

    def is_message(self, line: str) -> bool:
        """Return whether a line is a part of a message. Call this for each line in turn."""
        if self._expects_source and line.startswith("  ") and not re.search(r"\d/\d", line):
            return True
        is_message = _MESSAGE.search(line) is not None
        self._expects_source = is_message and (line.startswith("Traceback") or "Warning: " in line)
        return is_message
