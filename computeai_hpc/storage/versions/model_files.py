"""Which files are models, and of what format. Only names and the first bytes are read."""

import os
import re
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from computeai_hpc.common import files, log
from computeai_hpc.errors import InputError
from computeai_hpc.storage import model_suffixes
from computeai_hpc.storage.versions import folders
from computeai_hpc.storage.versions.folders import FoundFile

# The formats that can be served with the least help come first.
FORMATS = ("onnx", "savedmodel", "pt2", "keras", "torchscript", "huggingface", "gguf", "safetensors", "weights")
_FORMAT_BY_SUFFIX = {
    ".onnx": "onnx",
    ".pt2": "pt2",
    ".gguf": "gguf",
    **dict.fromkeys((*model_suffixes.KERAS, ".hdf5"), "keras"),
}
_TORCH_SUFFIXES = (*model_suffixes.TORCH, ".torchscript", ".ts")
_TRAINING_STATE = re.compile(
    r"(optimizer|scheduler|scaler|rng_state|training_args).*\.(pth?|bin)|random_states.*|.*optim_states.pt"
    rf"|.*{re.escape(model_suffixes.INTACT_COPY)}"
)
_HUB_WEIGHTS = re.compile(r".*\.safetensors|(pytorch|adapter)_model.*\.bin")
_HUB_CONFIGS = ("config.json", "adapter_config.json")
# llama.cpp must be given the first shard, and not a projector for images.
_SECONDARY_GGUF = re.compile(r"(-(?!00001)\d{5}-of-\d{5}|mmproj.*)\.gguf$")
_RUN_FOLDER = re.compile(r"checkpoints?(-\d+)?|global_step\d+|runs|wandb|(lightning_)?logs|tensorboard|tb")
_LARGEST_SIDE_FILE = 40 * 2**20  # A tokenizer can be that large.
_MOST_SIDE_FILES = 100
_DEEPEST_SEARCH = 4
_MOST_FOLDERS = 2000
_MOST_ALIKE = 1000  # More files of one kind than this are results, and not models.


def detect_format(path: Path) -> str | None:
    """Return which of FORMATS a file or folder has, or None if it is no model."""
    name = path.name.lower()
    if path.is_dir():
        return _detect_folder_format(path)
    if name.endswith(".weights.h5") or re.fullmatch(r".*model.*\.bin", name):
        return "weights"
    if name.endswith(_TORCH_SUFFIXES):
        if exported := _detect_torch_export(path):
            return exported
        return None if name.endswith(".ts") else "weights"  # Most .ts files are TypeScript.
    if name.endswith(".safetensors"):
        return "safetensors"
    return _FORMAT_BY_SUFFIX.get(os.path.splitext(name)[1])


def _detect_torch_export(path: Path) -> str | None:
    """Return the format of a PyTorch file that holds a whole program, and not only weights."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.namelist()
    except zipfile.BadZipFile:  # Old versions of PyTorch write plain pickles.
        return None
    except OSError as error:
        log.debug("cannot look into %s: %s", path, error.strerror)
        return None
    if any(member.endswith("/constants.pkl") for member in members):
        return "torchscript"
    if any(member.endswith("/models/model.json") for member in members):
        return "pt2"
    return None


def _is_diffusers_pipeline(folder: Path) -> bool:
    return (folder / "model_index.json").exists()


def _detect_folder_format(folder: Path) -> str | None:
    if _is_diffusers_pipeline(folder):
        return "huggingface"
    if (folder / "saved_model.pb").exists():
        return "savedmodel"
    if not any((folder / name).exists() for name in _HUB_CONFIGS):
        return None
    # The names are not kept, since a job may leave very many results here.
    with os.scandir(folder) as listing:
        has_weights = any(_HUB_WEIGHTS.fullmatch(entry.name) for entry in listing)
    return "huggingface" if has_weights else None


def is_language_model(path: Path) -> bool:
    """Return whether a model generates text, and so is served by an engine."""
    if path.suffix.lower() == ".gguf":
        return True
    if not path.is_dir():
        return False
    configs = "".join(files.read_text(path / name) for name in _HUB_CONFIGS)
    return re.search(r'(ForCausalLM|LMHeadModel|CAUSAL_LM)"', configs) is not None


class _ModelRank(NamedTuple):
    """A model that was found. The fields are in the order in which they count, and the lowest is best."""

    format_position: int
    depth: int
    is_secondary: bool
    is_not_called_best: bool
    negated_time: float
    path: Path


class _ModelSearch:
    """A breadth-first search, within bounds, since a job may have left millions of files."""

    def __init__(self, passes_over: Callable[[Path], bool]) -> None:
        self._passes_over = passes_over
        self._models: list[_ModelRank] = []
        self._folders: list[tuple[Path, int]] = []
        self._files_by_depth_and_suffix: dict[tuple[int, str], list[Path]] = defaultdict(list)

    def run(self, top: Path) -> list[Path]:
        self._folders.append((top, 0))
        for path, depth in self._folders:  # The list grows as subfolders are found.
            self._visit(path, depth)
        for (depth, _), paths in self._files_by_depth_and_suffix.items():
            if len(paths) <= _MOST_ALIKE:
                for path in paths:
                    self._add_if_model(path, depth)
        return [model.path for model in sorted(self._models)]

    def _add_if_model(self, path: Path, depth: int) -> str | None:
        """Note a file or folder if it is a model, and return its format."""
        model_format = detect_format(path)
        if model_format:
            rank = _ModelRank(
                format_position=FORMATS.index(model_format),
                depth=depth,
                is_secondary=bool(_SECONDARY_GGUF.search(path.name)),
                is_not_called_best="best" not in path.name,
                negated_time=-path.stat().st_mtime,
                path=path,
            )
            self._models.append(rank)
        return model_format

    def _visit(self, path: Path, depth: int) -> None:
        model_format = self._add_if_model(path, depth)
        # The top folder may be a model and hold others too, as the output folder of a Trainer does.
        is_inner_model = model_format is not None and depth > 0
        if not path.is_dir() or depth >= _DEEPEST_SEARCH or is_inner_model or _is_diffusers_pipeline(path):
            return
        for entry in _list_candidates(path):
            if entry.is_dir(follow_symlinks=False):
                self._note_folder(Path(entry), depth + 1)
            elif model_format != "huggingface":  # The files of such a folder are its parts, and not models.
                self._note_file(entry, depth + 1)

    def _note_folder(self, path: Path, depth: int) -> None:
        if len(self._folders) < _MOST_FOLDERS and not self._passes_over(path):
            self._folders.append((path, depth))

    def _note_file(self, entry: os.DirEntry[str], depth: int) -> None:
        group = (depth, os.path.splitext(entry.name)[1])
        if len(self._files_by_depth_and_suffix.get(group, ())) > _MOST_ALIKE or not entry.is_file():
            return
        path = Path(entry)
        if not self._passes_over(path) and detect_format(path):
            self._files_by_depth_and_suffix[group].append(path)


def find(folder: Path, passes_over: Callable[[Path], bool] = lambda _: False) -> list[Path]:
    """Return the models in a folder, the best to serve first."""
    return _ModelSearch(passes_over).run(folder)


def _list_candidates(folder: Path) -> Iterator[os.DirEntry[str]]:
    with os.scandir(folder) as listing:
        for entry in listing:
            name = entry.name
            if not name.startswith(".") and name.isprintable() and not _TRAINING_STATE.fullmatch(name):
                yield entry


def _is_surplus(name: str) -> bool:
    """Return whether a file is of no use in serving a model."""
    return name.startswith(".") or folders.is_litter(name) or bool(_TRAINING_STATE.fullmatch(name))


def _is_surplus_or_run(name: str) -> bool:
    return _is_surplus(name) or bool(_RUN_FOLDER.fullmatch(name))


def parts(model: Path, path: str) -> Iterator[FoundFile]:
    """Yield the files that make up one model, to be stored as `path`."""
    if model.is_dir():
        # A Trainer saves its model into the folder that has its checkpoints and logs.
        skips = _is_surplus_or_run if detect_format(model) == "huggingface" else _is_surplus
        yield from folders.walk(model, path, skips)
        return
    yield from folders.walk(model, path)
    if detect_format(model) == "onnx":
        for name in _list_onnx_weight_files(model):
            yield from folders.walk(model.parent / name, os.path.join(os.path.dirname(path), name))


def _list_onnx_weight_files(model: Path) -> Iterator[str]:
    from computeai_hpc.storage.file_formats import signatures

    # `models show` tells the user of a broken file.
    with log.on_error(f"cannot read the ONNX file {model}", ValueError, IndexError):
        for name in map(os.path.normpath, sorted(signatures.onnx_weight_files(model))):
            if name.split("/")[0] in ("", ".."):
                raise InputError(f"{model} keeps weights outside its folder, in {name}", fix="export it again")
            yield name


def side_files(model: Path, path: str) -> Iterator[FoundFile]:
    """Yield the labels, vocabulary or configuration beside a model. What is large, or one of very many, is a result."""
    with os.scandir(model.parent) as listing:
        wanted = (entry.name for entry in listing if not _is_surplus_or_run(entry.name))
        names = sorted(islice(wanted, _MOST_SIDE_FILES + 1))
    if len(names) > _MOST_SIDE_FILES:
        return
    for name in names:
        with suppress(InputError):  # It is a broken link, a pipe or the like.
            walk = folders.walk(model.parent / name, os.path.join(os.path.dirname(path), name), _is_surplus)
            found = list(islice(walk, _MOST_SIDE_FILES + 1))
            if _are_side_files(found):
                yield from found


def _are_side_files(found: list[FoundFile]) -> bool:
    if len(found) > _MOST_SIDE_FILES or sum(item.status.st_size for item in found) > _LARGEST_SIDE_FILE:
        return False
    return not any(detect_format(Path(item.source)) for item in found)


def is_repository(path: Path) -> bool:
    """Return whether a folder is a model repository of Triton's."""
    return path.is_dir() and any(next(path.glob(pattern), None) for pattern in ("*/config.pbtxt", "*/[0-9]*/model.*"))
