"""Which files are models, and of what format. Only names and the first bytes are read."""

import os
import re
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from computeai_hpc.store import folders
from computeai_hpc.store.folders import Found

# Those that serve with the least help come first.
FORMATS = ("onnx", "savedmodel", "pt2", "keras", "torchscript", "huggingface", "gguf", "safetensors", "weights")
_BY_SUFFIX = {".onnx": "onnx", ".pt2": "pt2", ".keras": "keras", ".h5": "keras", ".hdf5": "keras", ".gguf": "gguf"}
_TORCH = (".pt", ".pth", ".ckpt", ".pth.tar", ".torchscript", ".ts")
_TRAINING_STATE = re.compile(r"(optimizer|scheduler|scaler|rng_state|random_states|training_args).*|.*optim_states.pt")
_SIDE_FILE_SIZE, _MOST_SIDE_FILES = 10 * 2**20, 100
_DEPTH, _MOST_FOLDERS = 4, 2000


def format_of(path: Path) -> str | None:
    name = path.name.lower()
    if path.is_dir():
        names = os.listdir(path)
        has_weights = any(re.fullmatch(r".*\.safetensors|(pytorch|adapter)_model.*\.bin", name) for name in names)
        is_described = {"config.json", "adapter_config.json"} & set(names)
        return "savedmodel" if "saved_model.pb" in names else "huggingface" if has_weights and is_described else None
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


def find(folder: Path, passed_over: frozenset[str] = frozenset()) -> list[Path]:
    """The models in a folder, the best to serve first."""
    found, pending = [], [(folder, 0)]
    for path, depth in pending:
        if kind := format_of(path):
            found.append((FORMATS.index(kind), depth, "best" not in path.name, -path.stat().st_mtime, path))
        if path.is_dir() and depth < _DEPTH and (not kind or depth == 0):
            with os.scandir(path) as listing:
                for entry in listing:
                    wanted = entry.name[0] != "." and entry.name.isprintable() and entry.path not in passed_over
                    if not wanted or _TRAINING_STATE.fullmatch(entry.name):
                        continue
                    is_folder = entry.is_dir(follow_symlinks=False) and len(pending) < _MOST_FOLDERS
                    if is_folder or (entry.is_file() and kind != "huggingface" and format_of(Path(entry.path))):
                        pending.append((Path(entry.path), depth + 1))
    return [item[-1] for item in sorted(found)]


def _is_surplus(name: str) -> bool:
    return name[0] == "." or folders.is_litter(name) or bool(_TRAINING_STATE.fullmatch(name))


def parts(model: Path, path: str) -> Iterator[Found]:
    """What makes up one model, to be stored as `path`."""
    if not model.is_dir():
        yield from folders.walk(model, path)
        for name in os.listdir(model.parent) if model.suffix == ".onnx" else ():
            if name in (f"{model.name}.data", f"{model.name}_data", f"{model.stem}.data"):
                yield from folders.walk(model.parent / name, os.path.join(os.path.dirname(path), name))
        return
    earlier = re.compile(r"checkpoint-\d+|global_step\d+|runs|wandb" if format_of(model) == "huggingface" else "")
    yield from folders.walk(model, path, lambda name: _is_surplus(name) or bool(earlier.fullmatch(name)))


def side_files(model: Path, path: str) -> Iterator[Found]:
    """Labels, a vocabulary or a configuration, left beside it."""
    beside = sorted(other for other in model.parent.iterdir() if other.is_file() and not _is_surplus(other.name))
    small = [other for other in beside if other.stat().st_size <= _SIDE_FILE_SIZE and not format_of(other)]
    for other in small if len(small) <= _MOST_SIDE_FILES else ():
        yield from folders.walk(other, os.path.join(os.path.dirname(path), other.name))
