"""Guess from its name what a file is. Names that differ only in their digits are read once, as a template.

A guess only ranks files. Nothing is moved because of it.
"""

import re
from enum import IntEnum
from functools import lru_cache
from typing import Literal, NamedTuple

Kind = Literal["epoch", "step", "counter", "none"]
DIGITS = re.compile(r"([0-9]+)")
NUMBER = "/"  # This stands for a run of digits in a template, since no name can hold it.
COPY_SUFFIX = ".intact"


class Tier(IntEnum):
    """A later tier is tried only when the earlier ones have nothing whole."""

    SURE = 0  # It is numbered, or called `last` or `checkpoint`.
    LIKELY = 1  # It is numbered, and has an unknown name or format.
    PLAIN = 2  # model.pt
    BEST = 3
    UNLIKELY = 4  # Its name suggests results, averaged weights or a draft.
    COMPANION = 5  # optimizer.pt is looked after, but is never the one to resume from.


class Shape(NamedTuple):
    """What a template says. Positions are into DIGITS.split(name)."""

    tier: Tier
    kind: Kind
    template: str
    order: tuple[int, ...] = ()
    epoch: int | None = None
    step: int | None = None
    rank: int | None = None
    total: int | None = None
    role: str = "model"  # Otherwise the word that suggests another part of a save, such as "optim".
    is_bare: bool = False  # Nothing says that its number is an epoch.
    identity: tuple[int, ...] = ()  # The numbers that tell one model from another, as in resnet50 or lr0.1.


WEIGHTS = re.compile(
    r"(\.weights)?\.(pth?\.tar|pth?|ckpt|keras|h/|hdf/|npz|safetensors|pkl|pickle|msgpack|pdparams|bin|tar|zip)$"
    r"|(\.ckpt)?\.index$"
)
_ONLY_MODELS = (".ckpt", ".keras", ".weights.h/", ".pth.tar", ".ckpt.index")
_OFTEN_RESULTS = (".pkl", ".pickle", ".npz", ".bin", ".tar", ".zip")
_DRAFT = r"(temp|partial|incomplete)"
_NEVER = re.compile(
    rf"(?<![a-z])tmp(?![a-z])|(?<![a-z]){_DRAFT}[a-z/]{{0,5}}$|\.data-/-of-/"
    r"|\.(part|lock|intact|png|jpe?g|gif|svg|pdf|mp/|wav|log|csv|out|err|html|py|ya?ml|onnx)$"
)
_RESULT = re.compile(
    r"pred(?!ictor).*|samples?|embs?|embed.*|feat.*|logits?|cached?|results?|metrics?|stats|histor.*|config|args"
    rf"|loss(es)?|outputs?|attentions?|activations?|probs?|hidden|buffer|vocab.*|{_DRAFT}"
)
_STAGE = re.compile(r"(?<![a-z])(?:fold|seed|trial|stage|phase|task|round|split|cv)[-_=]?([0-9]+)")
# A script makes a folder of such a name anew each time that it starts.
_PER_START = re.compile(r"\d{4}-?\d\d-?\d\d|\d\d[-_:]\d\d[-_:]\d\d|\d{9}|^(version|run|exp|train|attempt)[-_]?\d*$")
_DATE = re.compile(r"20\d\d[-_.]?[01]\d[-_.]?[0-3]\d([-_T ]?\d\d[-_:.]?\d\d([-_:.]?\d\d)?)?|(?<!\d)1\d{9}(?!\d)")
_DATA = re.compile(r"(?<![a-z])(data|batch|chunk|shard|part|token|train|test|val|split|graph|img|image|label)")
_CHECKPOINT = r"checkpoint|ckpt|chkpt|snapshot|last|latest|resume"
_MODEL = rf"(?<![a-z])({_CHECKPOINT}|model|weights|params|state|save|net[a-z]?|cp)(?![a-z])"
# opt-125m is a model.
_COMPANION = re.compile(r"(?<![a-z])(opt(?:im(?:i[sz]ers?)?)?|sched(?:uler)?|scaler|rng|ema)(?![a-z]|-/(\./)?[mb])")
_FILLER = re.compile(rf"{_CHECKPOINT}|best|final|states?|dict|lr|grad|rank|of|epochs?|ep|steps?|iter|val|test|[a-z]")
_GAP = r"[-_=. ]?"
_EPOCH = rf"(?:epoch|(?<![a-z/.])ep?){_GAP}(/)|(/)[-_]?epochs?(?![a-z]|{_GAP}/)"
_STEP = rf"(?:steps?|(?<![a-z])(?:iter(?:ation)?|it|update|ba)s?){_GAP}(/)|(/)[-_]?steps(?![a-z])"
_RANK = rf"(?<![a-z])(?<!lora[-_])(?<!low[-_])(?:rank|shard|part|proc){_GAP}(/)"
_SETTING = r"(?<![a-z])(?:seed|fold|lr|bs|v|cv|run|trial|layers?|version|size|dim|loss|acc|rank|shard|part|of"
_SETTING += r"|stage|phase|task|round|(?:res|dense|efficient|mobile)net|vgg|vit|gpt|bert|[bslh])"
_SCORE = re.compile(
    r"(?:loss|acc(?:uracy)?|score|metric|error|top/|(?<![a-z])(?:f/|auc|map|dice|m?iou|ppl|bleu|[wc]er|psnr|ssim|fid"
    r"|r?mse|mae|reward|samples|tokens|val))[-_=:]{0,2}/(?:\./)?"
)
_FOLDER = re.compile(
    rf"((checkpoint|ckpt|model|global){_GAP})?(epoch|step|iter){_GAP}/([-_](global_)?step{_GAP}/)?"
    rf"|(checkpoint|ckpt){_GAP}/"
)


def template(name: str) -> str:
    return DIGITS.sub(NUMBER, name)


def _position(stem: str, match: re.Match[str] | None) -> int | None:
    if match is None:
        return None
    return 2 * stem.count(NUMBER, 0, match.start(match.lastindex or 0)) + 1


def _bare_number(stem: str) -> int | None:
    """Find the first number that stands alone, and is no part of resnet50, 0.41, a date or seed_3."""
    before = rf"^|(?<!/)[-_. =]|(?<=/\./)_|{_CHECKPOINT}|model|weights|opt"
    for match in re.finditer(rf"(?:{before})(/)(?![a-z]|\./|-/-/)", stem):
        if not re.search(rf"{_SETTING}{_GAP}$", stem[: match.start(1)]):
            return _position(stem, match)
    return None


def _with_order(shape: Shape, stem: str, bare: Kind) -> Shape:
    """Find the numbers that order a model's checkpoints. `bare` is what a number with no word is taken for."""
    if shape.epoch or shape.step:
        order = tuple(filter(None, (shape.epoch, shape.step)))
        return shape._replace(kind="epoch" if shape.epoch else "step", order=order)
    if stem == "checkpoint_/_/":  # fairseq saves this in the middle of an epoch.
        return shape._replace(kind="step", order=(3,), step=3)
    number = _bare_number(stem)
    if number is None or number == shape.rank or re.search("last|latest", stem):
        return shape
    is_pair = re.fullmatch(r"[^/]*/[-_]/", stem) is not None
    order = (1, 3) if is_pair else (number,)
    if bare == "step":
        return shape._replace(kind="step", order=order, step=number)
    # timm's recovery files name the epoch that is under way.
    if bare == "counter" or "recovery" in stem:
        return shape._replace(kind="counter", order=order)
    return shape._replace(kind="epoch", order=order, epoch=number, is_bare=True)


def _identity(shape: Shape, stem: str) -> tuple[int, ...]:
    """Find the numbers that stay the same from one save of a model to its next."""
    varying = {*shape.order, shape.rank, shape.total}
    for score in _SCORE.finditer(stem):
        first, last = (stem.count(NUMBER, 0, end) for end in score.span())
        varying.update(range(2 * first + 1, 2 * last, 2))
    found = []
    for number in re.finditer(r"([a-z][-_=]?)?/(?:\./)?", stem):
        first, last = (stem.count(NUMBER, 0, end) for end in number.span())
        # A number with no word that follows the epoch is a score, as in weights.03-0.41.keras.
        is_score = not number[1] and shape.order and 2 * first + 1 > min(shape.order)
        if not is_score:
            found += [at for at in range(2 * first + 1, 2 * last, 2) if at not in varying]
    return tuple(found)


def _numbered(stem: str, suffix: str, bare: Kind) -> Shape:
    epoch, step, rank = (_position(stem, re.search(pattern, stem)) for pattern in (_EPOCH, _STEP, _RANK))
    shape = Shape(Tier.SURE, "none", stem + suffix, epoch=epoch, step=step, rank=rank)
    total = _position(stem, re.search(r"/[-_]of[-_](/)", stem))
    if total and total - 2 not in (epoch, step):
        shape = shape._replace(rank=total - 2, total=total)
    shape = _with_order(shape, stem, bare)
    companion = _COMPANION.search(stem)
    if companion and not re.search(r"(and|with)[-_]?$", stem[: companion.start()]):
        shape = shape._replace(role=companion[1])
    return shape._replace(identity=_identity(shape, stem))


def _own_words(stem: str) -> list[str]:
    """Return the words that say what a file holds."""
    words = re.findall(r"[a-z]+", _SCORE.sub(" ", stem))
    return [word for word in words if not _FILLER.fullmatch(word)]


def model_of(shape: Shape, parts: list[str]) -> str:
    """Return a name that all of one model's checkpoints share. `parts` is DIGITS.split of the file's name."""
    kept = [NUMBER if at % 2 and at not in shape.identity else part for at, part in enumerate(parts)]
    if not shape.order:
        return "".join(kept)
    dated = _DATE.search("".join(parts))
    if dated and len(parts[shape.order[0]]) < 8:
        return _DATE.sub("", "".join(NUMBER if at in shape.order else part for at, part in enumerate(parts)))
    return "".join(kept)


def lineage(folder: str) -> str:
    """Return a name that the folders of a script's starts share."""
    return "/".join("*" if _PER_START.search(name) else name for name in folder.split("/"))


def stages(path: str) -> set[int]:
    """Return the numbers of the folds, seeds or stages that a file's name and its folder's name mention."""
    return {int(number) for number in _STAGE.findall("/".join(path.lower().split("/")[-2:]))}


def is_best(name: str) -> bool:
    return re.search(r"(?<![a-z])best", name.lower()) is not None


def says_model(name: str) -> bool:
    """Say whether a name has a word such as "model" or "checkpoint"."""
    stem = WEIGHTS.sub("", template(name.lower()))
    return re.search(_MODEL, stem) is not None


def says_nothing(name: str) -> bool:
    """Say whether a name is no more than a number and its unit, as epoch_3.pt is."""
    stem = WEIGHTS.sub("", template(name.lower()))
    return not re.search("[a-z]", re.sub(f"{_EPOCH}|{_STEP}|{_RANK}", "", _SCORE.sub("", stem)))


def is_training_state(name: str) -> bool:
    """Say whether a name is that of an optimizer's or a scheduler's file, and no model's."""
    shape = guess_file_shape(template(name), True)
    if shape is None or shape.role in ("model", "ema"):
        return False
    words = _own_words(WEIGHTS.sub("", shape.template))
    # model_optimizer.pt may hold both, and opt.pt is no more than an optimizer.
    return len(words) == 1 or (words[-1:] == [shape.role] and not {"model", "and", "with"} & set(words))


def is_result(name: str) -> bool:
    """Say whether a name suggests results or data: predictions.pt does, and embedding_model.pt does not."""
    stem = template(name.lower()).partition(".")[0]
    return (any(map(_RESULT.fullmatch, _own_words(stem))) or bool(_DATA.match(stem))) and not says_model(stem)


def _tier(shape: Shape, stem: str, suffix: str, is_dedicated: bool) -> Tier | None:
    words = _own_words(stem)
    is_model = says_model(stem) or suffix.endswith(_ONLY_MODELS)
    says_number = re.search(f"{_EPOCH}|{_STEP}", stem) is not None
    is_often_results = suffix in _OFTEN_RESULTS
    # The last word says what the file holds: model_preds is results, and attention_unet is a model.
    if words and _RESULT.fullmatch(words[-1]) and not suffix.endswith(_ONLY_MODELS):
        is_possible = is_dedicated or (not is_often_results and (says_number or is_model))
        return Tier.UNLIKELY if is_possible else None
    if suffix == ".zip" and not (says_number or "model" in words or is_dedicated):
        return None
    if is_best(stem):
        return Tier.BEST if shape.role in ("model", "ema") else Tier.COMPANION
    if shape.role != "model" and (len(words) == 1 or not shape.order):
        return Tier.UNLIKELY if shape.role == "ema" else Tier.COMPANION
    if not shape.order and re.search(rf"(?<![a-z])({_CHECKPOINT})", stem):
        return Tier.SURE
    if not shape.order:
        return Tier.PLAIN if is_model or is_dedicated else None
    if is_often_results and not is_model and not says_nothing(stem):
        return Tier.LIKELY if says_number or is_dedicated else None
    if says_number or is_model or is_dedicated:
        return Tier.SURE
    return Tier.LIKELY if suffix in (".pt", ".pth") and not _DATA.search(stem) else None


@lru_cache(maxsize=4096)
def guess_file_shape(name: str, is_dedicated: bool) -> Shape | None:
    """Read a template, or return None if it is no checkpoint's. A dedicated folder is there for checkpoints alone."""
    name = name.lower()
    found = WEIGHTS.search(name)
    if _NEVER.search(name) or not (found or is_dedicated):
        return None
    suffix = found[0] if found else ""
    stem = name.removesuffix(suffix) if found else re.sub(r"\.[a-z]+$", "", name)
    stem = stem.removesuffix("-v/")  # Lightning adds this to a name that is taken.
    counts = name.endswith(".index") or stem.startswith("hpc_ckpt")
    shape = _numbered(stem, suffix, "counter" if counts else "epoch")
    tier = _tier(shape, stem, suffix, is_dedicated)
    if tier is None:
        return None
    if not found:
        is_likely = tier is Tier.SURE and shape.order and (not shape.is_bare or says_model(stem))
        return shape._replace(tier=Tier.LIKELY) if is_likely else None
    if is_best(stem):
        return shape._replace(tier=tier, kind="none", order=(), identity=(*shape.identity, *shape.order))
    return shape._replace(tier=tier)


def guess_seen_model_shape(name: str) -> Shape | None:
    """Read the template of a file that was seen to hold weights or an optimizer, whatever it is called."""
    if _NEVER.search(name.lower()):
        return None
    return guess_file_shape(name, True) or guess_file_shape(f"{name}.pt", True)


@lru_cache(maxsize=4096)
def guess_folder_shape(name: str) -> Shape | None:
    """Read the template of a folder whose name says that it is one checkpoint."""
    name = name.lower()
    if name.endswith(".ckpt"):
        return guess_file_shape(name, False)
    if not _FOLDER.fullmatch(name):
        return None
    return _numbered(name, "", "step" if name == "checkpoint-/" else "counter")


def guess_marked_folder_shape(name: str) -> Shape:
    """Read the template of a folder that is known to be one checkpoint."""
    shape = guess_folder_shape(name) or _numbered(name.lower(), "", "step" if name == NUMBER else "counter")
    if is_best(name):
        return Shape(Tier.BEST, "none", shape.template, identity=tuple(range(1, 2 * name.count(NUMBER), 2)))
    tier = Tier.COMPANION if shape.role.startswith("opt") and len(_own_words(shape.template)) == 1 else Tier.SURE
    return shape._replace(tier=tier, rank=None, total=None)


def match_pattern(pattern: str, name: str) -> Shape | None:
    """Match --checkpoint-pattern. `name` is the name itself, since the pattern may hold digits."""
    fields = {"{epoch}": "(?P<epoch>[0-9]+)", "{step}": "(?P<step>[0-9]+)", "{rank}": "(?P<rank>[0-9]+)", "*": ".*?"}
    pieces = re.split(r"(\{epoch\}|\{step\}|\{rank\}|\*)", pattern)
    match = re.fullmatch("".join(fields.get(piece, re.escape(piece)) for piece in pieces), name)
    if match is None or name.endswith(COPY_SUFFIX):
        return None
    at = {field: 2 * len(DIGITS.findall(name[: match.end(field)])) - 1 for field in match.groupdict()}
    shape = Shape(Tier.SURE, "none", pattern, epoch=at.get("epoch"), step=at.get("step"), rank=at.get("rank"))
    return _with_order(shape, pattern, "counter") if shape.epoch or shape.step else shape
