"""The patterns that checkpoints' names are matched against.

They are matched against a name's template: the name in lower case, with one mark in the place of each run of digits.
So epoch_3.pt and epoch_12.pt have one template, which is read only once. In a pattern, `{N}` is that mark. Names and
suffixes that hold digits, such as ".h5", are written as they are, and passed through `template`.
"""

import re

from computeai_hpc.storage import model_suffixes

DIGITS = re.compile(r"([0-9]+)")
NUMBER = "/"  # This is the mark, since no file's name can hold it.
N = NUMBER


def template(name: str) -> str:
    """Return a name with the mark in the place of each run of digits."""
    return DIGITS.sub(NUMBER, name)


def _any_of(*texts: str) -> str:
    """Return a pattern that matches the template of any of these texts."""
    return "|".join(re.escape(template(text)) for text in texts)


_START = r"(?<![a-z])"  # A word starts here. Unlike \b, this takes an underscore for a gap.
_END = r"(?![a-z])"
_GAP = r"[-_=. ]?"
_DECIMAL = rf"{N}(?:\.{N})?"
_CHECKPOINT = r"checkpoint|ckpt|chkpt|snapshot|last|latest|resume"
_DRAFT = r"(temp|partial|incomplete)"

# These say what a file's suffix means.
_WEIGHT_SUFFIXES = _any_of(*model_suffixes.CHECKPOINT)
_OTHER_SUFFIXES = _any_of(
    *("part", "lock", "intact", "png", "jpg", "jpeg", "gif", "svg", "pdf", "mp4", "wav"),
    *("log", "csv", "out", "err", "html", "py", "yml", "yaml", "onnx"),
)
WEIGHTS_SUFFIX = re.compile(rf"(\.weights)?({_WEIGHT_SUFFIXES})$|(\.ckpt)?\.index$")
SUFFIXES_OF_MODELS_ONLY = tuple(map(template, (".ckpt", ".keras", ".weights.h5", ".pth.tar", ".ckpt.index")))
SUFFIXES_OFTEN_OF_RESULTS = (".pkl", ".pickle", ".npz", ".bin", ".tar", ".zip")
NEVER_A_CHECKPOINT = re.compile(
    rf"{_START}tmp{_END}"
    rf"|{_START}{_DRAFT}[a-z{N}]{{0,5}}$"
    rf"|\.data-{N}-of-{N}"  # TensorFlow's data files go with their index.
    rf"|\.({_OTHER_SUFFIXES})$"
)

# These say what a file holds.
CHECKPOINT_WORD = re.compile(rf"{_START}({_CHECKPOINT})")
MODEL_WORD = re.compile(rf"{_START}({_CHECKPOINT}|model|weights|params|state|save|net[a-z]?|cp){_END}")
BEST_WORD = re.compile(rf"{_START}best")
RESULT_WORD = re.compile(
    r"pred(?!ictor).*|samples?|embs?|embed.*|feat.*|logits?|cached?|results?|metrics?|stats|histor.*|config|args"
    rf"|loss(es)?|outputs?|attentions?|activations?|probs?|hidden|buffer|vocab.*|{_DRAFT}"
)
DATA_WORD = re.compile(rf"{_START}(data|batch|chunk|shard|part|token|train|test|val|split|graph|img|image|label)")
_MODEL_SIZE = rf"-{_DECIMAL}[mb]"  # opt-125m is a model, and no optimizer.
COMPANION_WORD = re.compile(rf"{_START}(opt(?:im(?:i[sz]ers?)?)?|sched(?:uler)?|scaler|rng|ema)(?![a-z]|{_MODEL_SIZE})")
FILLER_WORD = re.compile(
    rf"{_CHECKPOINT}|best|final|states?|dict|lr|grad|rank|of|epochs?|ep|steps?|iter|val|test|[a-z]"
)

# These say what a number means. The last group that matches is the number.
EPOCH = re.compile(rf"(?:epoch|(?<![a-z{N}.])ep?){_GAP}({N})|({N})[-_]?epochs?(?![a-z]|{_GAP}{N})")
STEP = re.compile(rf"(?:steps?|{_START}(?:iter(?:ation)?|it|update|ba)s?){_GAP}({N})|({N})[-_]?steps{_END}")
RANK = re.compile(rf"{_START}(?<!lora[-_])(?<!low[-_])(?:rank|shard|part|proc){_GAP}({N})")
TOTAL = re.compile(rf"{N}[-_]of[-_]({N})")
ANY_COUNT = re.compile("|".join(count.pattern for count in (EPOCH, STEP, RANK)))
# A bare number stands alone. It is no part of resnet50, of 0.41 or of a date.
_BEFORE_BARE_NUMBER = rf"^|(?<!{N})[-_. =]|(?<={N}\.{N})_|{_CHECKPOINT}|model|weights|opt"
BARE_NUMBER = re.compile(rf"(?:{_BEFORE_BARE_NUMBER})({N})(?![a-z]|\.{N}|-{N}-{N})")
ENDS_WITH_SETTING = re.compile(
    rf"{_START}(?:seed|fold|lr|bs|v|cv|run|trial|layers?|version|size|dim|loss|acc|rank|shard|part|of"
    rf"|stage|phase|task|round|(?:res|dense|efficient|mobile)net|vgg|vit|gpt|bert|[bslh]){_GAP}$"
)
ENDS_WITH_TWO_NUMBERS = re.compile(rf"[^{N}]*{N}[-_]{N}")
NUMBER_WITH_LABEL = re.compile(rf"(?P<label>[a-z][-_=]?)?{_DECIMAL}")
SCORE = re.compile(
    rf"(?:loss|acc(?:uracy)?|score|metric|error|{_any_of('top1')}"
    rf"|{_START}(?:{_any_of('f1')}|auc|map|dice|m?iou|ppl|bleu|[wc]er|psnr|ssim|fid|r?mse|mae|reward|samples|tokens|val))"
    rf"[-_=:]{{0,2}}{_DECIMAL}"
)

# These are the names that particular projects use.
CHECKPOINT_FOLDER = re.compile(
    rf"((checkpoint|ckpt|model|global){_GAP})?(epoch|step|iter){_GAP}{N}([-_](global_)?step{_GAP}{N})?"
    rf"|(checkpoint|ckpt){_GAP}{N}"
)
TRAINER_FOLDER = template("checkpoint-500")
FAIRSEQ_MID_EPOCH = template("checkpoint_3_500")
LIGHTNING_VERSION = template("-v1")  # Lightning adds this to a name that is taken.
ESPNET_EPOCH = template("3epoch")

# These three are matched against the name itself, with its digits.
STAGE = re.compile(rf"{_START}(?:fold|seed|trial|stage|phase|task|round|split|cv)[-_=]?([0-9]+)")
DATE = re.compile(r"20\d\d[-_.]?[01]\d[-_.]?[0-3]\d([-_T ]?\d\d[-_:.]?\d\d([-_:.]?\d\d)?)?|(?<!\d)1\d{9}(?!\d)")
# A script makes a folder of such a name anew each time that it starts.
FOLDER_OF_ONE_START = re.compile(
    r"\d{4}-?\d\d-?\d\d|\d\d[-_:]\d\d[-_:]\d\d|\d{9}|^(version|run|exp|train|attempt)[-_]?\d*$"
)
