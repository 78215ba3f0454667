"""What a file's name says about it. Names that differ only in their digits are read once, as a template."""

import re
from enum import IntEnum
from typing import Literal, NamedTuple

Kind = Literal["epoch", "step", "counter", "none"]
DIGITS = re.compile(r"([0-9]+)")
NUMBER = "/"  # stands for a run of digits in a template: no name can hold it
COPY_SUFFIX = ".intact"


class Tier(IntEnum):
    """A lower tier is tried only when the higher ones have nothing intact."""

    SURE = 0  # numbered, or called `last` or `checkpoint`
    LIKELY = 1  # numbered, with an unknown name or format
    PLAIN = 2  # model.pt
    BEST = 3
    COMPANION = 4  # optimizer.pt: looked after, but never the one to resume from


class Shape(NamedTuple):
    """Positions are into DIGITS.split(name)."""

    tier: Tier
    kind: Kind
    series: str
    order: tuple[int, ...] = ()
    epoch: int | None = None
    step: int | None = None
    rank: int | None = None
    total: int | None = None
    role: str = "model"
    bare: bool = False  # nothing says that its number is an epoch
    stage: str = ""  # fold_2, finetune: each stage numbers its own
    stage_numbers: tuple[int, ...] = ()


WEIGHTS = re.compile(
    r"(\.weights)?\.(pth?\.tar|pth?|ckpt|keras|h/|hdf/|npz|safetensors|pkl|pickle|msgpack|pdparams|bin|tar)$"
    r"|(\.ckpt)?\.index$"
)
_ONLY_MODELS = (".ckpt", ".keras", ".weights.h/", ".pth.tar", ".ckpt.index")
_OFTEN_RESULTS = (".pkl", ".pickle", ".npz", ".bin", ".tar")
_NEVER = re.compile(
    r"(?<![a-z])(tmp|temp|partial|incomplete|buffer)(?![a-z])|\.(part|lock|intact|png|jpe?g|gif|svg|pdf|mp/|wav|log|csv"
    r"|out|err|html|py|ya?ml|onnx)$|\.data-/-of-/"
)
_NOT_A_MODEL = re.compile(
    r"(?<![a-z])(pred(?!ictor)|sample|embed|feat|logit|cache|result|metric|stats|histor|config|args)|^(loss|output|attention)"
)
_STAGE = re.compile(r"(?<![a-z])(?:(?:fold|seed|trial|stage|phase|task|round)[-_=]?(/)|pretrain|finetun|warmup)")
# A folder that a script makes anew each time that it starts.
_PER_START = re.compile(r"\d{4}-?\d\d-?\d\d|\d\d[-_:]\d\d[-_:]\d\d|\d{9}|^(version|run|exp|train|attempt)[-_]?\d*$")
_DATA = re.compile(r"(?<![a-z])(data|batch|chunk|shard|part|token|train|test|val|split|graph|img|image|label)")
_CHECKPOINT = r"checkpoint|ckpt|chkpt|snapshot|last|latest|resume"
_MODEL = rf"(?<![a-z])({_CHECKPOINT}|model|weights|params|state|save|net[a-z]?|cp)(?![a-z])"
_COMPANION = re.compile(r"(?<![a-z])(opt(?:im[a-z]*)?|sched[a-z]*|scaler|rng|ema)(?![a-z])")
_GAP = r"[-_=. ]?"
_EPOCH = rf"(?:epoch|(?<![a-z/.])ep?){_GAP}(/)|(/)[-_]?epochs?(?![a-z]|{_GAP}/)"
_STEP = rf"(?:steps?|(?<![a-z])(?:iter(?:ation)?|it|update|ba)s?){_GAP}(/)|(/)[-_]?steps(?![a-z])"
_RANK = rf"(?<![a-z])(?:rank|shard|part|proc){_GAP}(/)"
_SETTING = r"(?<![a-z])(?:seed|fold|lr|bs|v|run|trial|layers?|version|size|dim|loss|acc|rank|shard|part|of"
_SETTING += r"|stage|phase|task|round|(?:res|dense|efficient|mobile)net|vgg|vit|gpt|bert|[bslh])"
_FOLDER = re.compile(
    rf"((checkpoint|ckpt|model|global){_GAP})?(epoch|step|iter){_GAP}/([-_](global_)?step{_GAP}/)?"
    rf"|(checkpoint|ckpt){_GAP}/"
)


def template(parts: list[str]) -> str:
    return NUMBER.join(parts[::2])


def _position(stem: str, match: re.Match[str] | None) -> int | None:
    if match is None:
        return None
    return 2 * stem.count(NUMBER, 0, match.start(match.lastindex or 0)) + 1


def _bare_number(stem: str) -> int | None:
    """The first number that stands alone: not part of resnet50, 0.41, a date, or seed_3."""
    for match in re.finditer(rf"(?:^|(?<!/)[-_. =]|{_CHECKPOINT}|model|weights)(/)(?![a-z]|\./|-/-/)", stem):
        if not re.search(rf"{_SETTING}{_GAP}$", stem[: match.start(1)]):
            return _position(stem, match)
    return None


def _numbered(stem: str, tier: Tier, series: str, bare: Kind) -> Shape:
    epoch, step, rank = (_position(stem, re.search(pattern, stem)) for pattern in (_EPOCH, _STEP, _RANK))
    total = _position(stem, re.search(r"/[-_]of[-_](/)", stem))
    rank = total - 2 if total else rank
    kind: Kind = "epoch" if epoch else "step" if step else "none"
    order = tuple(filter(None, (epoch, step)))
    guessed = False
    if re.fullmatch("checkpoint_/_/", stem):  # fairseq, in the middle of an epoch
        kind, step, order = "step", 3, (3,)
    elif not order and not re.search("last|latest", stem) and (number := _bare_number(stem)) and number != rank:
        kind, order, guessed = bare, (number,), True
        epoch, step = number if bare == "epoch" else None, number if bare == "step" else None
    companion = _COMPANION.search(stem)
    stages = list(_STAGE.finditer(stem))
    numbers = tuple(filter(None, (_position(stem, match) for match in stages if match[1])))
    role, stage = companion[1] if companion else "model", "".join(match[0] for match in stages)
    return Shape(tier, kind, series, order, epoch, step, rank, total, role, guessed, stage, numbers)


def lineage(folder: str) -> str:
    """Checkpoints are one sequence within a folder, and across the folders of a script's starts."""
    return "/".join("*" if _PER_START.search(name) else name for name in folder.split("/")) + "/"


def is_best(name: str) -> bool:
    return re.search(r"(?<![a-z])best", name.lower()) is not None


def says_model(series: str) -> bool:
    return re.search(_MODEL, series) is not None


def is_result(name: str) -> bool:
    """predictions.pt is, and embedding_model.pt is not."""
    stem = name.lower().partition(".")[0]
    return bool(_NOT_A_MODEL.search(stem) or _DATA.match(stem)) and not says_model(stem)


def _holds_results(stem: str) -> bool:
    """model_preds_3 does; embedding_model_3 and model_3_metric_0.9 do not."""
    if (word := _NOT_A_MODEL.search(stem)) is None:
        return False
    rest = stem[word.end() :]
    return not (says_model(rest) or (says_model(stem) and re.match(r"[a-z]*[-_=]?/\./", rest)))


def of_file(name: str, dedicated: bool) -> Shape | None:
    """`name` is a template. A dedicated folder is one that was named as the place for checkpoints."""
    name = name.lower()
    suffix = WEIGHTS.search(name)
    if _NEVER.search(name) or not (suffix or dedicated):
        return None
    stem = re.sub(r"-v/$", "", name[: suffix.start()] if suffix else re.sub(r"\.[a-z]+$", "", name))
    is_model = bool(re.search(_MODEL, stem)) or name.endswith(_ONLY_MODELS)
    if _holds_results(stem) and not re.search(_CHECKPOINT, stem) and not name.endswith(_ONLY_MODELS):
        return None
    counts = name.endswith(".index") or stem.startswith("hpc_ckpt")
    shape = _numbered(stem, Tier.SURE, stem + (suffix[0] if suffix else ""), "counter" if counts else "epoch")
    says_number = re.search(f"{_EPOCH}|{_STEP}", stem) is not None
    if suffix is None:
        return shape._replace(tier=Tier.LIKELY) if shape.order and (says_number or is_model) else None
    if is_best(stem):
        return shape._replace(tier=Tier.BEST, order=())
    if shape.role != "model" and not shape.order:
        return shape._replace(tier=Tier.COMPANION)
    named_otherwise = (
        not is_model and shape.role == "model" and re.search("[a-z]", re.sub(f"{_EPOCH}|{_STEP}|{_RANK}", "", stem))
    )
    if shape.order and named_otherwise and suffix[0] in _OFTEN_RESULTS:
        return shape._replace(tier=Tier.LIKELY) if says_number or dedicated else None
    if shape.order and (says_number or is_model or dedicated or shape.role != "model"):
        return shape
    if shape.order:
        return shape._replace(tier=Tier.LIKELY) if suffix[0] in (".pt", ".pth") and not _DATA.search(stem) else None
    if re.search(rf"(?<![a-z])({_CHECKPOINT})", stem):
        return shape
    return shape._replace(tier=Tier.PLAIN) if is_model or dedicated else None


def of_folder(name: str) -> Shape | None:
    """For a folder that is itself one checkpoint."""
    name = name.lower()
    if name.endswith(".ckpt"):
        return of_file(name, dedicated=False)
    if not _FOLDER.fullmatch(name):
        return None
    return _numbered(name, Tier.SURE, name, "step" if name == "checkpoint-/" else "counter")


ORBAX = Shape(Tier.SURE, "step", NUMBER, order=(1,), step=1)


def of_pattern(pattern: str, name: str) -> Shape | None:
    """For --checkpoint-pattern. `name` is the name itself, since the pattern may hold digits."""
    fields = {"{epoch}": "(?P<epoch>[0-9]+)", "{step}": "(?P<step>[0-9]+)", "{rank}": "(?P<rank>[0-9]+)"}
    pieces = re.split(r"(\{epoch\}|\{step\}|\{rank\}|\*)", pattern)
    regex = "".join(fields.get(piece, ".*?" if piece == "*" else re.escape(piece)) for piece in pieces)
    match = None if name.endswith(COPY_SUFFIX) else re.fullmatch(regex, name)
    if match is None:
        return None
    at = {field: 2 * len(DIGITS.findall(name[: match.end(field)])) - 1 for field in match.groupdict()}
    order = tuple(at[field] for field in ("epoch", "step") if field in at)
    kind: Kind = "epoch" if "epoch" in at else "step" if "step" in at else "none"
    return Shape(Tier.SURE, kind, pattern, order, at.get("epoch"), at.get("step"), at.get("rank"))
