"""Rewrite the ways in which projects word a number as the usual one, such as "val loss: 0.5"."""

import re

SPLIT_WORD = (
    r"train(?:ing|_inner)?|trn|val(?:i(?:d(?:at(?:e|ion|ing))?)?)?|vld|eval(?:uat(?:e|ion|ing))?|test(?:ing)?|dev"
)
_QUALITY = r"\b(accuracy|acc|loss|error|auc|f1|ppl)"
_NUMBER = r"([-+]?\d*\.\d+(?:e[-+]?\d+)?)"
_THOUSANDS = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(,\d{3})+(?!\d)")

# Each rule has a text that a line must hold, a pattern, and what takes its place.
_RULES = (
    # accuracy on the test set: 0.9
    (
        " ",
        rf"{_QUALITY}\s(?:of the \w+ )?(?:on|for)\s(?:the )?(?:\d+ )?({SPLIT_WORD})(?: \w+)?(?=\s?[:=])",
        r"\2 \1",
    ),
    # loss is 0.5
    (" ", r"\b(loss|accuracy|ppl|perplexity) (?:value|is|was|\(batch\))(?=[:= ]+[-+.\dn])", r"\1"),
    # train/val loss: 0.4/0.5, or loss (train/val): 0.4 / 0.5
    ("train/", rf"\btrain/({SPLIT_WORD}) {_QUALITY}[:= ]+{_NUMBER} ?/ ?{_NUMBER}", r"train \2: \3, \1 \2: \4"),
    ("train/", rf"{_QUALITY} ?\(train/({SPLIT_WORD})\)[:= ]+{_NUMBER} ?/ ?{_NUMBER}", r"train \1: \3, \2 \1: \4"),
    # loss (val): 0.5, or loss: 0.5 [val]
    ("(", rf"{_QUALITY} ?\(({SPLIT_WORD})\)(?=\s?[:=])", r"\2 \1"),
    ("[", rf"{_QUALITY}([:= ]+){_NUMBER} \[({SPLIT_WORD})\]", r"\4 \1\2\3"),
    # LOSS train 0.4 valid 0.5
    ("train ", rf"{_QUALITY} train {_NUMBER} ({SPLIT_WORD}) {_NUMBER}", r"train \1 \2 \3 \1 \4"),
    # valLoss: 0.5
    (" ", r"\b(train|val|valid|test)(?-i:(?=Loss|Acc))", r"\1_"),
    # dice_loss - 0.5
    (" - ", r"(\w+_(?:loss|score)) - (?=\d)", r"\1: "),
    # episodic_return=[21.]
    ("=[", r"=\[([-\d.]+)\]", r"=\1"),
    # LightGBM and CatBoost
    ("'s ", r"\b(training|valid(?:_\d)?)'s (?=\w+:)", r"\1-"),
    ("learn: ", r"^(\d+):\tlearn: (\S+)\ttest: (\S+)\t.*", r"iter \1 train score: \2 test score: \3"),
    # COCO's table, of which the first line is the one that is quoted
    ("IoU=", r".*\(AP\) @\[ IoU=0.50:0.95 \| area= +all .*\] = ", "val AP: "),
    ("IoU=", r".*@\[ IoU=.*", ""),
    # Tags that name the data, as a logger's function does
    ("_", r'(?:(?<=:)|(?<=: "))(train|val|test)_(?:epoch|iter)(?=:\d|")', r" \1 "),
    ("训练集", "训练集上?的?", " train "),
    ("验证集", "验证集上?的?", " val "),
    ("测试集", "测试集上?的?", " test "),
    # A logger's own line number, as in [I 10:00:00 wer:330]
    ("]", r"(\d\d:\d\d:\d\d\S*) [\w.]+:\d+\]", r"\1]"),
)
_COMPILED = [(text.lower(), re.compile(pattern, re.IGNORECASE), usual) for text, pattern, usual in _RULES]


def tidy(line: str) -> str:
    """Return a line without thousands separators, and with its numbers worded in the usual way."""
    line = _THOUSANDS.sub(lambda number: number[0].replace(",", ""), line)
    lower = line.lower()
    for text, pattern, usual in _COMPILED:
        if text in lower:
            line = pattern.sub(usual, line)
    return line
