"""Which files are models, and of what format. Only names and the first bytes are read."""

import os
import re
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from computeai_hpc.common import files
from computeai_hpc.errors import InputError
from computeai_hpc.storage.versions import folders
from computeai_hpc.storage.versions.folders import FoundFile

# Those that serve with the least help come first.
FORMATS = ("onnx", "savedmodel", "pt2", "keras", "torchscript", "huggingface", "gguf", "safetensors", "weights")
_BY_SUFFIX = {".onnx": "onnx", ".pt2": "pt2", ".keras": "keras", ".h5": "keras", ".hdf5": "keras", ".gguf": "gguf"}
_TORCH = (".pt", ".pth", ".ckpt", ".pth.tar", ".torchscript", ".ts")
_TRAINING_STATE = re.compile(
    r"(optimizer|scheduler|scaler|rng_state|training_args).*\.(pth?|bin)|random_states.*|.*optim_states.pt|.*\.intact"
)
_HUB_WEIGHTS = re.compile(r".*\.safetensors|(pytorch|adapter)_model.*\.bin")
# llama.cpp must be given the first shard, and not a projector for images.
_NOT_THE_MAIN_GGUF = re.compile(r"(-(?!00001)\d{5}-of-\d{5}|mmproj.*)\.gguf$")
_OF_THE_RUN = re.compile(r"checkpoints?(-\d+)?|global_step\d+|runs|wandb|(lightning_)?logs|tensorboard|tb")
_SIDE_SIZE, _MOST_SIDE_FILES = 40 * 2**20, 100  # a tokenizer can be that large
_DEPTH, _MOST_FOLDERS = 4, 2000
_MOST_ALIKE = 1000  # More files of one kind than this are results.


def format_of(path: Path) -> str | None:
    name = path.name.lower()
    if path.is_dir():
        return _format_of_folder(path)
    if name.endswith(".weights.h5") or re.fullmatch(r".*model.*\.bin", name):
        return "weights"
    if name.endswith(_TORCH):
        with suppress(zipfile.BadZipFile, OSError), zipfile.ZipFile(path) as archive:
            members = archive.namelist()
            if any(member.endswith("/constants.pkl") for member in members):
                return "torchscript"
            if any(member.endswith("/models/model.json") for member in members):
                return "pt2"
        return None if name.endswith(".ts") else "weights"
    return "safetensors" if name.endswith(".safetensors") else _BY_SUFFIX.get(os.path.splitext(name)[1])


def _format_of_folder(folder: Path) -> str | None:
    if (folder / "model_index.json").exists():  # This marks a diffusers pipeline.
        return "huggingface"
    if (folder / "saved_model.pb").exists():
        return "savedmodel"
    if not any((folder / name).exists() for name in ("config.json", "adapter_config.json")):
        return None
    # The names are not kept, since a job may leave very many results here.
    with os.scandir(folder) as listing:
        has_weights = any(_HUB_WEIGHTS.fullmatch(entry.name) for entry in listing)
    return "huggingface" if has_weights else None


def is_language_model(path: Path) -> bool:
    """One that generates text, and so is served by an engine."""
    if path.suffix.lower() == ".gguf":
        return True
    described = (
        files.read_text(path / "config.json") + files.read_text(path / "adapter_config.json") if path.is_dir() else ""
    )
    return re.search(r'(ForCausalLM|LMHeadModel|CAUSAL_LM)"', described) is not None


def find(folder: Path, passes_over: Callable[[Path], bool] = lambda _: False) -> list[Path]:
    """Return the models in a folder, the best to serve first."""
    found = []
    # Files are grouped by their depth and suffix.
    alike: dict[tuple[int, str], list[Path]] = defaultdict(list)
    pending = [(folder, 0)]
    for path, depth in pending:
        kind = format_of(path)
        if kind:
            found.append(_preference(path, kind, depth))
        if not path.is_dir() or depth >= _DEPTH or (kind and depth > 0) or (path / "model_index.json").exists():
            continue
        for entry in _candidates(path):
            if entry.is_dir(follow_symlinks=False):
                if len(pending) < _MOST_FOLDERS and not passes_over(Path(entry)):
                    pending.append((Path(entry), depth + 1))
                continue
            group = (depth + 1, os.path.splitext(entry.name)[1])
            is_wanted = kind != "huggingface" and len(alike.get(group, ())) <= _MOST_ALIKE and entry.is_file()
            if is_wanted and not passes_over(Path(entry)) and format_of(Path(entry)):
                alike[group].append(Path(entry))
    for (depth, _), paths in alike.items():
        if len(paths) <= _MOST_ALIKE:
            found += [_preference(path, kind, depth) for path in paths if (kind := format_of(path))]
    return [item[-1] for item in sorted(found)]


def _preference(path: Path, kind: str, depth: int) -> tuple[int, int, bool, bool, float, Path]:
    follows_another = bool(_NOT_THE_MAIN_GGUF.search(path.name))
    return FORMATS.index(kind), depth, follows_another, "best" not in path.name, -path.stat().st_mtime, path


def _candidates(folder: Path) -> Iterator[os.DirEntry[str]]:
    with os.scandir(folder) as listing:
        for entry in listing:
            if entry.name[0] != "." and entry.name.isprintable() and not _TRAINING_STATE.fullmatch(entry.name):
                yield entry


def _is_surplus(name: str) -> bool:
    return name[0] == "." or folders.is_litter(name) or bool(_TRAINING_STATE.fullmatch(name))


def parts(model: Path, path: str) -> Iterator[FoundFile]:
    """What makes up one model, to be stored as `path`."""
    if not model.is_dir():
        yield from folders.walk(model, path)
        for inner in _weight_files(model) if format_of(model) == "onnx" else ():
            yield from folders.walk(model.parent / inner, os.path.join(os.path.dirname(path), inner))
        return
    has_runs = format_of(model) == "huggingface"
    yield from folders.walk(
        model, path, lambda name: _is_surplus(name) or bool(has_runs and _OF_THE_RUN.fullmatch(name))
    )


def _weight_files(model: Path) -> Iterator[str]:
    from computeai_hpc.storage.file_formats import signatures

    with suppress(ValueError, IndexError):  # `models show` tells of a broken file
        for inner in map(os.path.normpath, sorted(signatures.onnx_weight_files(model))):
            if inner.split("/")[0] in ("", ".."):
                raise InputError(f"{model} keeps weights outside its folder, in {inner}", fix="export it again")
            yield inner


def side_files(model: Path, path: str) -> Iterator[FoundFile]:
    """Labels, a vocabulary or a configuration, left beside it. What is large, or one of very many, is a result."""
    with os.scandir(model.parent) as listing:
        wanted = (one.name for one in listing if not _is_surplus(one.name) and not _OF_THE_RUN.fullmatch(one.name))
        names = sorted(islice(wanted, _MOST_SIDE_FILES + 1))
    for name in names if len(names) <= _MOST_SIDE_FILES else ():
        with suppress(InputError):
            every = folders.walk(model.parent / name, os.path.join(os.path.dirname(path), name), _is_surplus)
            found = list(islice(every, _MOST_SIDE_FILES + 1))
            is_small = len(found) <= _MOST_SIDE_FILES and sum(item.status.st_size for item in found) <= _SIDE_SIZE
            if is_small and not any(format_of(Path(item.source)) for item in found):
                yield from found


def is_repository(path: Path) -> bool:
    """Triton's."""
    return path.is_dir() and any(next(path.glob(pattern), None) for pattern in ("*/config.pbtxt", "*/[0-9]*/model.*"))
