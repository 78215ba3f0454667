"""Tell by their names which of a project's files are code, data, weights or earlier outputs.

Git has the last word: the project scan never takes a tracked path for an output. Git cannot have the only word, because
what it ignores is as often data, a built library or a local configuration that the job needs.
"""

import re

from computeai_hpc.storage import model_suffixes
from computeai_hpc.storage.model_suffixes import make_pattern
from computeai_hpc.storage.snapshots.git import ORIGIN

GET_RECORD = ".computeai-get.jsonl"  # `get` records here what it has copied to a folder.
GET_MARK = ".computeai-outputs"  # `get` has made the folder that holds this file.
CLUTTER = {
    ".git", ORIGIN, ".hg", ".svn", "__pycache__", ".ipynb_checkpoints", ".mypy_cache", ".pytest_cache", ".ruff_cache",
    ".tox", ".DS_Store", "node_modules", GET_RECORD, GET_MARK,
}  # fmt: skip
PROGRAM_SUFFIXES = (".py", ".sh", ".so", ".c", ".cc", ".cpp", ".cu", ".jl", ".R")
SOURCE_SUFFIXES = (*PROGRAM_SUFFIXES, ".yaml", ".yml")

# The patterns are compiled when they are first used, since most submits need only some of them.
# Source files are told by their suffix first, for the same reason.
_DATA_FOLDER = r"(.*[-_])?(data|datasets?|pretrained)([-_].*)?"
_NUMBERED = r"([-_.]?\d[\d_.-]*)?"
_OUTPUT_WORD = r"(out|outputs?|runs|results|logs?|wandb|mlruns|multirun|work_dirs|tensorboard|saved_models)"
_OUTPUT_FOLDER = rf"({_OUTPUT_WORD}|(lightning|tb)_logs|(.*[-_.])?(checkpoints?|ckpts?)){_NUMBERED}|global_step\d+"
# A folder such as exp1_out or server_logs is an output only if there are saves in it, and held_out never is.
_MAYBE_OUTPUT_FOLDER = rf"(?!(.*[-_.])?(held|hold|left|leave|drop|opt|roll)[-_.]out).*[-_.]{_OUTPUT_WORD}{_NUMBERED}"
_CHECKPOINT_STEM = r"(.*[-_.])?(ckpt|checkpoint|epoch|last|latest|best|snapshot)([-_.=\d].*)?"
_OUTPUT_FILE = "|".join(
    [
        r"slurm-[\d_]+\.out",
        r"events\.out\.tfevents\..*",
        _CHECKPOINT_STEM + make_pattern(model_suffixes.TORCH + model_suffixes.KERAS),
    ]
)
_WEIGHTS = "|".join(
    [
        ".*" + make_pattern(model_suffixes.ALWAYS_WEIGHTS),
        r".*\D\.pt",  # A file such as 000123.pt is data.
        ".*(model|weights|net).*" + make_pattern(model_suffixes.WEIGHTS_OR_DATA),
    ]
)
_SAVE = "|".join(
    [
        _OUTPUT_FILE,
        _WEIGHTS,
        ".*(ckpt|checkpoint|epoch|step|iter|state|last|latest).*" + make_pattern(model_suffixes.TRAINING_STATE),
        r"(checkpoint|ckpt|epoch|(global_)?step)[-_]?\d+",
    ]
)


def _matches(pattern: str, name: str) -> bool:
    return re.fullmatch(pattern, name, re.IGNORECASE.value) is not None


def names_data_folder(name: str) -> bool:
    return _matches(_DATA_FOLDER, name)


def names_output_folder(name: str) -> bool:
    return _matches(_OUTPUT_FOLDER, name)


def names_output_file(name: str) -> bool:
    return not name.endswith(SOURCE_SUFFIXES) and _matches(_OUTPUT_FILE, name)


def names_weights(name: str) -> bool:
    return not name.endswith(SOURCE_SUFFIXES) and _matches(_WEIGHTS, name)


def may_name_output_folder(name: str) -> bool:
    return _matches(_MAYBE_OUTPUT_FOLDER, name)


def names_save(name: str) -> bool:
    return _matches(_SAVE, name)
