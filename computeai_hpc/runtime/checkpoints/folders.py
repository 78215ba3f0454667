"""What a folder's files say of whether it is one checkpoint, and a whole one."""

import os
import re
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from computeai_hpc.runtime.checkpoints import names, trackers

# A folder that has one template from each group of a row is one save. The rows are of PyTorch's distributed
# checkpoints, Accelerate, the Trainer, DeepSpeed and Megatron, SpeechBrain and Orbax.
_LAYOUTS = [
    [{"__/_/.distcp"}],
    [{"random_states_/.pkl"}, {"optimizer.bin", "model.safetensors", "pytorch_model.bin", "optimizer_/"}],
    [{"trainer_state.json"}, {"optimizer.pt"}],
    [{"mp_rank_/_model_states.pt", "mp_rank_/", "mp_rank_/_/", "zero_pp_rank_/_mp_rank_/_model_states.pt"}],
    [{"CKPT.yaml"}],
    [{"_CHECKPOINT_METADATA", "commit_success.txt"}],
]
TELLING = {template for layout in _LAYOUTS for group in layout for template in group}
_ORBAX_MARKS = ("_CHECKPOINT_METADATA", "commit_success.txt", "default")
# Their writers leave these last. Each comes with the files that show that it is to be expected.
_MARKERS = {
    "trainer_state.json": ("training_args.bin",),
    "random_states_0.pkl": ("optimizer.bin", "scheduler.bin"),
    "_CHECKPOINT_METADATA": (),
    "commit_success.txt": (),
}
_OF_ONE_RANK = re.compile(r"rng_state|random_states|custom_checkpoint")  # These may follow the marker.
_CLOCK_SKEW = 0.01
_MOST_PARTS = 20_000

Contents = dict[str, tuple[int, float]]  # The size and time of each file, by its path in the folder.


def is_one_save(templates: set[str]) -> bool:
    return any(all(group & templates for group in layout) for layout in _LAYOUTS)


def is_numbered_save(folder: str) -> bool:
    """Say whether a folder whose name is only a number is a checkpoint."""
    marks = [f"{folder}/{name}" for name in _ORBAX_MARKS]
    marks += [f"{os.path.dirname(folder)}/{name}" for name in trackers.NAMES]
    return any(map(os.path.exists, marks))


def contents(folder: str) -> Contents:
    """List a folder's files, without those of the numbered checkpoints that a script keeps in it too."""
    found: Contents = {}
    holds_others = names.guess_folder_shape(names.template(os.path.basename(folder))) is None
    for top, subfolders, leaves in os.walk(folder):
        if top == folder and holds_others:
            others = [name for name in subfolders if names.guess_folder_shape(names.template(name))]
            subfolders[:] = [name for name in subfolders if name not in others or name.startswith("global_step")]
        for leaf in leaves[: _MOST_PARTS - len(found)]:
            status = os.lstat(f"{top}/{leaf}")
            found[f"{top}/{leaf}"[len(folder) + 1 :]] = (status.st_size, status.st_mtime)
        if len(found) >= _MOST_PARTS:
            break
    return found


def weights_among(inside: Collection[str]) -> list[str]:
    return [name for name in inside if name.endswith(".distcp") or names.WEIGHTS.search(names.template(name.lower()))]


def is_checkpoint(folder: str, inside: Contents) -> bool:
    """Say whether a numbered folder is one, since a folder called epoch_3 may as well hold sample images."""
    named_so = re.match(r"checkpoint|ckpt|global_step", os.path.basename(folder))
    return bool(named_so or not inside or weights_among(inside) or is_a_librarys(inside) or is_numbered_save(folder))


def is_a_librarys(inside: Contents) -> bool:
    """Say whether a library made this folder for one save, so that its files are of no use apart."""
    templates = {names.template(name.partition("/")[0]) for name in inside}
    return is_one_save(templates) or not _MARKERS.keys().isdisjoint(inside)


def checkable(inside: Contents) -> list[str]:
    """Return the files whose bytes can be checked."""
    weights = [name for name in weights_among(inside) if not name.endswith((".distcp", ".index"))]
    return weights + [name for name in inside if name == "trainer_state.json" or name.endswith(".metadata")]


def is_marked_whole(folder: str, inside: Contents) -> bool:
    has_marker = ".metadata" in inside or not _MARKERS.keys().isdisjoint(inside)
    return has_marker and doubt(folder, inside, []) is None


def doubt(folder: str, inside: Contents, earlier: list[Contents]) -> str | None:
    """Say why a folder does not look whole. `earlier` are the saves just before it, which show what one holds."""
    if not inside:
        return "is empty"
    if any(".orbax-checkpoint-tmp" in name for name in inside):
        return "is not finalised"
    return _of_distributed(folder, inside) or _of_shards(inside) or _of_markers(inside, earlier)


def _of_distributed(folder: str, inside: Contents) -> str | None:
    shards = [name for name in inside if name.endswith(".distcp")]
    for subfolder in sorted({os.path.dirname(name) for name in shards}):
        marker = os.path.join(subfolder, ".metadata")
        if marker not in inside:
            return f'has no "{marker}"'
        own = [name for name in shards if os.path.dirname(name) == subfolder]
        if newer := _newer_than(marker, own, inside):
            return newer
        listed = re.findall(rb"__\d+_\d+\.distcp", Path(folder, marker).read_bytes())
        if missing := {os.path.join(subfolder, name.decode()) for name in set(listed)} - inside.keys():
            return f"lacks {min(missing)}"
    return None


def _newer_than(marker: str, parts: list[str], inside: Contents) -> str | None:
    newer = [name for name in parts if inside[name][1] > inside[marker][1] + _CLOCK_SKEW]
    return f'{min(newer)} is newer than its "{marker}"' if newer else None


def _of_shards(inside: Contents) -> str | None:
    matches = filter(None, (re.fullmatch(r"(.*)-\d{5}-of-(\d{5})(\.\w+)", name) for name in inside))
    for (name, total, _), count in Counter(match.groups() for match in matches).items():
        if count < int(total):
            return f"has {count} of the {int(total)} shards of {name}"
    return None


def _of_markers(inside: Contents, earlier: list[Contents]) -> str | None:
    for marker in ("trainer_state.json", "random_states_0.pkl"):
        if marker in inside:
            parts = [name for name in weights_among(inside) if "/" not in name and not _OF_ONE_RANK.match(name)]
            # Scripts often export the model into the Trainer's folder, once it is whole.
            trained = [name for name in parts if name.startswith(("model", "pytorch_model", "optimizer"))]
            return _newer_than(marker, trained, inside)
    for marker, signs in _MARKERS.items():
        is_usual = all(marker in other for other in earlier) if earlier else any(sign in inside for sign in signs)
        if is_usual and marker not in inside:
            return f'has no "{marker}"'
    # Accelerate writes this file first. A model that is saved for its own sake has a configuration.
    if not earlier and list(inside) == ["model.safetensors"]:
        return "holds only model.safetensors"
    return _lacking(inside, earlier)


def _lacking(inside: Contents, earlier: list[Contents]) -> str | None:
    own, *others = (Counter(map(names.template, weights_among(one))) for one in (inside, *earlier))
    for name in weights_among(earlier[0]) if earlier else ():
        template = names.template(name)
        usual = min(other[template] for other in others)
        if usual and not own[template]:
            return f"lacks {name}"
        # The marker of a distributed checkpoint has listed its shards.
        if own[template] < usual and name not in inside and not name.endswith(".distcp"):
            return f"lacks {name}"
    return None


def tensorflow_doubt(index: str, number: int | None) -> str | None:
    folder, prefix = os.path.split(index.removesuffix(".index"))
    shard = re.compile(rf"{re.escape(prefix)}\.data-\d+-of-(\d+)")
    totals = [int(match[1]) for name in os.listdir(folder) if (match := shard.fullmatch(name))]
    if not totals or len(totals) < totals[0]:
        return "lacks some of its data"
    named = trackers.tensorflow_numbers(folder)
    return 'is not named in "checkpoint"' if named and number is not None and number > max(named) else None
