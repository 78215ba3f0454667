"""Guess from its name what a file is. A guess only ranks files: nothing is moved because of it.

name_patterns.py has the patterns, and says what a template is. A stem is a template without its suffix.
"""

import re
from enum import IntEnum
from functools import lru_cache
from typing import Literal, NamedTuple

from computeai_hpc.runtime.checkpoints import name_patterns as patterns
from computeai_hpc.runtime.checkpoints.name_patterns import DIGITS, NUMBER, template
from computeai_hpc.storage.model_suffixes import INTACT_COPY

_DATE_DIGITS = 8
_PATTERN_FIELDS = {
    "{epoch}": "(?P<epoch>[0-9]+)",
    "{step}": "(?P<step>[0-9]+)",
    "{rank}": "(?P<rank>[0-9]+)",
    "*": ".*?",
}
# These are positions in DIGITS.split(name), which has text at the even places and numbers at the odd ones.
_FIRST_NUMBER = 1
_SECOND_NUMBER = 3

_BareMeaning = Literal["epoch", "step", "counter"]  # What a number with no word beside it is taken for.


class Tier(IntEnum):
    """How likely a file is to be the one to resume from. A later tier is tried only if no earlier one is whole."""

    SURE = 0  # It is numbered, or called `last` or `checkpoint`.
    LIKELY = 1  # It is numbered, and has an unknown name or format.
    PLAIN = 2  # It has a name such as model.pt.
    BEST = 3
    UNLIKELY = 4  # Its name suggests results, averaged weights or a draft.
    COMPANION = 5  # optimizer.pt is looked after, but is never the one to resume from.


class Shape(NamedTuple):
    """What a template says of a file. Each integer is the position of a number in DIGITS.split(name)."""

    tier: Tier
    template: str
    order: tuple[int, ...] = ()  # The numbers that put a model's saves in order.
    epoch: int | None = None
    step: int | None = None
    rank: int | None = None
    total: int | None = None  # The count of ranks, as in epoch3-1-of-4.pt.
    role: str = "model"  # Otherwise the word that suggests another part of a save, such as "optim".
    is_bare: bool = False  # Nothing says that its number is an epoch.
    identity: tuple[int, ...] = ()  # The numbers that tell one model from another, as in resnet50 or lr0.1.


@lru_cache(maxsize=4096)
def guess_file_shape(name: str, is_dedicated: bool) -> Shape | None:
    """Read a template, or return None if it is no checkpoint's. A dedicated folder is there for checkpoints alone."""
    name = name.lower()
    if patterns.NEVER_A_CHECKPOINT.search(name):
        return None
    suffix = patterns.WEIGHTS_SUFFIX.search(name)
    if suffix is None:
        return _guess_unknown_format(name) if is_dedicated else None
    stem = name.removesuffix(suffix[0]).removesuffix(patterns.LIGHTNING_VERSION)
    shape = _read_stem(stem, suffix[0], is_dedicated)
    if shape and is_best(stem):  # The numbers of best_epoch_9.pt do not say which save is the latest.
        return shape._replace(order=(), identity=(*shape.identity, *shape.order))
    return shape


def _guess_unknown_format(name: str) -> Shape | None:
    """Read a template with a suffix that we do not know. Only a name that is plainly numbered counts."""
    stem = re.sub(r"\.[a-z]+$", "", name).removesuffix(patterns.LIGHTNING_VERSION)
    shape = _read_stem(stem, "", is_dedicated=True)
    if shape is None or shape.tier is not Tier.SURE or not shape.order:
        return None
    if shape.is_bare and not says_model(stem):
        return None
    return shape._replace(tier=Tier.LIKELY)


def _read_stem(stem: str, suffix: str, is_dedicated: bool) -> Shape | None:
    # TensorFlow and Lightning's Slurm support count their saves, and not epochs.
    counts_saves = suffix.endswith(".index") or stem.startswith("hpc_ckpt")
    shape = _read_numbers(stem, suffix, "counter" if counts_saves else "epoch")
    tier = _guess_tier(shape, stem, suffix, is_dedicated)
    return None if tier is None else shape._replace(tier=tier)


def guess_seen_model_shape(name: str) -> Shape | None:
    """Read the template of a file that was seen to hold weights or an optimizer, whatever it is called."""
    if patterns.NEVER_A_CHECKPOINT.search(name.lower()):
        return None
    return guess_file_shape(name, True) or guess_file_shape(f"{name}.pt", True)


@lru_cache(maxsize=4096)
def guess_folder_shape(name: str) -> Shape | None:
    """Read the template of a folder whose name says that it is one checkpoint."""
    name = name.lower()
    if name.endswith(".ckpt"):
        return guess_file_shape(name, False)
    if not patterns.CHECKPOINT_FOLDER.fullmatch(name):
        return None
    return _read_numbers(name, "", "step" if name == patterns.TRAINER_FOLDER else "counter")


def guess_marked_folder_shape(name: str) -> Shape:
    """Read the template of a folder that is known to be one checkpoint."""
    shape = guess_folder_shape(name) or _read_numbers(name.lower(), "", "step" if name == NUMBER else "counter")
    if is_best(name):
        return Shape(Tier.BEST, shape.template, identity=tuple(_positions_within(name, 0, len(name))))
    is_only_optimizer = shape.role.startswith("opt") and len(_content_words(shape.template)) == 1
    tier = Tier.COMPANION if is_only_optimizer else Tier.SURE
    return shape._replace(tier=tier, rank=None, total=None)


def match_pattern(pattern: str, name: str) -> Shape | None:
    """Match --checkpoint-pattern. `name` is the name itself, since the pattern may hold digits."""
    pieces = re.split(r"(\{epoch\}|\{step\}|\{rank\}|\*)", pattern)
    match = re.fullmatch("".join(_PATTERN_FIELDS.get(piece, re.escape(piece)) for piece in pieces), name)
    if match is None or name.endswith(INTACT_COPY):
        return None
    at = {field: 2 * len(DIGITS.findall(name[: match.end(field)])) - 1 for field in match.groupdict()}
    shape = Shape(Tier.SURE, pattern, epoch=at.get("epoch"), step=at.get("step"), rank=at.get("rank"))
    return shape._replace(order=_named_order(shape))


def _positions_within(stem: str, start: int, end: int) -> range:
    """Return the positions of the numbers in a part of a stem."""
    return range(2 * stem.count(NUMBER, 0, start) + 1, 2 * stem.count(NUMBER, 0, end), 2)


def _position(stem: str, match: re.Match[str] | None) -> int | None:
    """Return the position of the number that is the last group of a match."""
    if match is None:
        return None
    return 2 * stem.count(NUMBER, 0, match.start(match.lastindex or 0)) + 1


def _read_numbers(stem: str, suffix: str, bare_meaning: _BareMeaning) -> Shape:
    """Work out what each number in a stem means, and which part of a save the file is."""
    epoch = _position(stem, patterns.EPOCH.search(stem))
    step = _position(stem, patterns.STEP.search(stem))
    rank = _position(stem, patterns.RANK.search(stem))
    shape = Shape(Tier.SURE, stem + suffix, epoch=epoch, step=step, rank=rank, role=_guess_role(stem))
    total = _position(stem, patterns.TOTAL.search(stem))
    # In epoch_8_of_10, the number before the total is no rank.
    if total and total - 2 not in (epoch, step):
        shape = shape._replace(rank=total - 2, total=total)
    if epoch or step:
        shape = shape._replace(order=_named_order(shape))
    else:
        shape = _order_by_bare_number(shape, stem, bare_meaning)
    return shape._replace(identity=_find_identity(shape, stem))


def _guess_role(stem: str) -> str:
    companion = patterns.COMPANION_WORD.search(stem)
    # model_and_optimizer.pt holds the model.
    if companion is None or re.search(r"(and|with)[-_]?$", stem[: companion.start()]):
        return "model"
    return companion[1]


def _named_order(shape: Shape) -> tuple[int, ...]:
    return tuple(filter(None, (shape.epoch, shape.step)))


def _find_bare_number(stem: str) -> int | None:
    """Return the position of the first number that stands alone, and is no setting such as that of seed_3."""
    for match in patterns.BARE_NUMBER.finditer(stem):
        if not patterns.ENDS_WITH_SETTING.search(stem[: match.start(1)]):
            return _position(stem, match)
    return None


def _order_by_bare_number(shape: Shape, stem: str, meaning: _BareMeaning) -> Shape:
    """Find the numbers that order a model's saves, in a name that has no word for the epoch or the step."""
    if stem == patterns.FAIRSEQ_MID_EPOCH:
        return shape._replace(order=(_SECOND_NUMBER,), step=_SECOND_NUMBER)
    number = _find_bare_number(stem)
    if number is None or number == shape.rank or re.search("last|latest", stem):
        return shape
    order = (_FIRST_NUMBER, _SECOND_NUMBER) if patterns.ENDS_WITH_TWO_NUMBERS.fullmatch(stem) else (number,)
    if meaning == "step":
        return shape._replace(order=order, step=number)
    # timm's recovery files name the epoch that is under way.
    if meaning == "counter" or "recovery" in stem:
        return shape._replace(order=order)
    return shape._replace(order=order, epoch=number, is_bare=True)


def _find_identity(shape: Shape, stem: str) -> tuple[int, ...]:
    """Find the numbers that stay the same from one save of a model to its next."""
    varying = {*shape.order, shape.rank, shape.total}
    for score in patterns.SCORE.finditer(stem):
        varying.update(_positions_within(stem, *score.span()))
    constant = []
    for number in patterns.NUMBER_WITH_LABEL.finditer(stem):
        positions = _positions_within(stem, *number.span())
        # A number with no word that follows the epoch is a score, as in weights.03-0.41.keras.
        is_score = not number["label"] and shape.order and positions[0] > min(shape.order)
        if not is_score:
            constant += [at for at in positions if at not in varying]
    return tuple(constant)


def _guess_tier(shape: Shape, stem: str, suffix: str, is_dedicated: bool) -> Tier | None:
    """Return how likely a file is to be the checkpoint, or None if it is none at all."""
    words = _content_words(stem)
    # The last word says what the file holds: model_preds is results, and attention_unet is a model.
    if words and patterns.RESULT_WORD.fullmatch(words[-1]) and not suffix.endswith(patterns.SUFFIXES_OF_MODELS_ONLY):
        return _tier_of_result(stem, suffix, is_dedicated)
    if suffix == ".zip" and not (_says_count(stem) or "model" in words or is_dedicated):
        return None
    by_role = _tier_by_role(shape, stem)
    if by_role is not None:
        return by_role
    return _tier_of_model(shape, stem, suffix, is_dedicated)


def _tier_of_result(stem: str, suffix: str, is_dedicated: bool) -> Tier | None:
    if is_dedicated:
        return Tier.UNLIKELY
    if suffix not in patterns.SUFFIXES_OFTEN_OF_RESULTS and (_says_count(stem) or says_model(stem)):
        return Tier.UNLIKELY
    return None


def _tier_by_role(shape: Shape, stem: str) -> Tier | None:
    """Return the tier of a best save, of averaged weights or of an optimizer's file, and None for any other."""
    if is_best(stem):
        return Tier.BEST if shape.role in ("model", "ema") else Tier.COMPANION
    # In resnet_opt_adam_epoch_3.pt, the word is a setting of the model.
    if shape.role == "model" or (shape.order and len(_content_words(stem)) != 1):
        return None
    return Tier.UNLIKELY if shape.role == "ema" else Tier.COMPANION


def _tier_of_model(shape: Shape, stem: str, suffix: str, is_dedicated: bool) -> Tier | None:
    is_model = says_model(stem) or suffix.endswith(patterns.SUFFIXES_OF_MODELS_ONLY)
    if shape.order and is_model:
        return Tier.SURE
    if shape.order:
        return _tier_of_numbered_file(stem, suffix, is_dedicated)
    if patterns.CHECKPOINT_WORD.search(stem):
        return Tier.SURE
    return Tier.PLAIN if is_model or is_dedicated else None


def _tier_of_numbered_file(stem: str, suffix: str, is_dedicated: bool) -> Tier | None:
    """Return the tier of a numbered file whose name does not say that it is a model."""
    if is_dedicated or _says_count(stem):
        may_be_results = suffix in patterns.SUFFIXES_OFTEN_OF_RESULTS and not is_only_a_count(stem)
        return Tier.LIKELY if may_be_results else Tier.SURE
    if suffix in (".pt", ".pth") and not patterns.DATA_WORD.search(stem):
        return Tier.LIKELY
    return None


def _says_count(stem: str) -> bool:
    return bool(patterns.EPOCH.search(stem) or patterns.STEP.search(stem))


def _content_words(stem: str) -> list[str]:
    """Return the words that say what a file holds."""
    words = re.findall(r"[a-z]+", patterns.SCORE.sub(" ", stem))
    return [word for word in words if not patterns.FILLER_WORD.fullmatch(word)]


def _stem(name: str) -> str:
    return patterns.WEIGHTS_SUFFIX.sub("", template(name.lower()))


def name_model(shape: Shape, parts: list[str]) -> str:
    """Return a name that all of one model's checkpoints share. `parts` is DIGITS.split of the file's name."""
    # A date in the name changes from save to save, unless the date itself is what orders the saves.
    if shape.order and patterns.DATE.search("".join(parts)) and len(parts[shape.order[0]]) < _DATE_DIGITS:
        without_order = "".join(NUMBER if at in shape.order else part for at, part in enumerate(parts))
        return patterns.DATE.sub("", without_order)
    return "".join(NUMBER if at % 2 and at not in shape.identity else part for at, part in enumerate(parts))


def lineage(folder: str) -> str:
    """Return a name that the folders of a script's starts share, such as version_0 and version_1."""
    return "/".join("*" if patterns.FOLDER_OF_ONE_START.search(name) else name for name in folder.split("/"))


def stages(path: str) -> set[int]:
    """Return the numbers of the folds, seeds or stages that a file's name and its folder's name mention."""
    folder_and_name = "/".join(path.lower().split("/")[-2:])
    return {int(number) for number in patterns.STAGE.findall(folder_and_name)}


def is_best(name: str) -> bool:
    """Return whether a name has the word "best"."""
    return patterns.BEST_WORD.search(name.lower()) is not None


def says_model(name: str) -> bool:
    """Return whether a name has a word such as "model" or "checkpoint"."""
    return patterns.MODEL_WORD.search(_stem(name)) is not None


def is_only_a_count(name: str) -> bool:
    """Return whether a name is no more than a number and its unit, as epoch_3.pt is."""
    rest = patterns.ANY_COUNT.sub("", patterns.SCORE.sub("", _stem(name)))
    return not re.search("[a-z]", rest)


def is_checkpoint_folder(name: str) -> bool:
    """Return whether a folder's name says that it is one checkpoint."""
    return guess_folder_shape(template(name)) is not None


def is_training_state(name: str) -> bool:
    """Return whether a name is that of an optimizer's or a scheduler's file, and no model's."""
    shape = guess_file_shape(template(name), True)
    if shape is None or shape.role in ("model", "ema"):
        return False
    words = _content_words(patterns.WEIGHTS_SUFFIX.sub("", shape.template))
    if len(words) == 1:  # opt.pt is no more than an optimizer.
        return True
    # model_optimizer.pt may hold both.
    return words[-1:] == [shape.role] and {"model", "and", "with"}.isdisjoint(words)


def is_result(name: str) -> bool:
    """Return whether a name suggests results or data: predictions.pt does, and embedding_model.pt does not."""
    stem = template(name.lower()).partition(".")[0]
    if says_model(stem):
        return False
    return any(map(patterns.RESULT_WORD.fullmatch, _content_words(stem))) or bool(patterns.DATA_WORD.match(stem))
