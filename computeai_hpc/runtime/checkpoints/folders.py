"""What a folder's files say of whether it is one checkpoint, and a whole one."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection
from pathlib import Path

from computeai_hpc.runtime.checkpoints import names, trackers
from computeai_hpc.runtime.checkpoints.name_patterns import WEIGHTS_SUFFIX, template


def _one_of(*examples: str) -> set[str]:
    """Return the templates of these names, so that the same name with other numbers matches too."""
    return set(map(template, examples))


# A folder is one save if it has a name from each group of a layout.
_LAYOUTS = {
    "PyTorch's distributed checkpoints": [_one_of("__0_0.distcp")],
    "Accelerate": [
        _one_of("random_states_0.pkl"),
        _one_of("optimizer.bin", "model.safetensors", "pytorch_model.bin", "optimizer_0"),
    ],
    "the Trainer": [_one_of("trainer_state.json"), _one_of("optimizer.pt")],
    "DeepSpeed": [_one_of("mp_rank_00_model_states.pt", "zero_pp_rank_0_mp_rank_00_model_states.pt")],
    "Megatron": [_one_of("mp_rank_00", "mp_rank_00_000")],
    "SpeechBrain": [_one_of("CKPT.yaml")],
    "Orbax": [_one_of("_CHECKPOINT_METADATA", "commit_success.txt")],
}
LAYOUT_TEMPLATES = {name for layout in _LAYOUTS.values() for group in layout for name in group}
_ORBAX_MARKS = ("_CHECKPOINT_METADATA", "commit_success.txt", "default")
# A library writes its marker last. Each marker comes with the files that show that it is to be expected.
_MARKERS = {
    "trainer_state.json": ("training_args.bin",),
    "random_states_0.pkl": ("optimizer.bin", "scheduler.bin"),
    "_CHECKPOINT_METADATA": (),
    "commit_success.txt": (),
}
_CLOCK_SKEW = 0.01
_MOST_PARTS = 20_000

Contents = dict[str, tuple[int, float]]  # The size and time of each file, by its path in the folder.


def is_one_save(templates: set[str]) -> bool:
    """Return whether a folder whose entries have these templates has the layout of one library's save."""
    return any(all(group & templates for group in layout) for layout in _LAYOUTS.values())


def is_numbered_save(folder: str) -> bool:
    """Return whether a folder whose name is only a number is a checkpoint."""
    marks = [f"{folder}/{name}" for name in _ORBAX_MARKS]
    marks += [f"{os.path.dirname(folder)}/{name}" for name in trackers.NAMES]
    return any(map(os.path.exists, marks))


def contents(folder: str) -> Contents:
    """List a folder's files, without those of the numbered checkpoints that a script keeps in it too."""
    found: Contents = {}
    may_hold_other_saves = not names.is_checkpoint_folder(os.path.basename(folder))
    for top, subfolders, leaves in os.walk(folder):
        if top == folder and may_hold_other_saves:
            subfolders[:] = [name for name in subfolders if not _is_another_save(name)]
        for leaf in leaves[: _MOST_PARTS - len(found)]:
            path = f"{top}/{leaf}"
            status = os.lstat(path)
            found[path.removeprefix(f"{folder}/")] = (status.st_size, status.st_mtime)
        if len(found) >= _MOST_PARTS:
            break
    return found


def _is_another_save(subfolder: str) -> bool:
    # DeepSpeed puts a folder called global_step500 inside the save that it belongs to.
    return names.is_checkpoint_folder(subfolder) and not subfolder.startswith("global_step")


def weights_among(inside: Collection[str]) -> list[str]:
    """Return the names whose suffix is one of weights."""
    return [name for name in inside if name.endswith(".distcp") or WEIGHTS_SUFFIX.search(template(name.lower()))]


def is_checkpoint(folder: str, inside: Contents) -> bool:
    """Return whether a numbered folder is one, since a folder called epoch_3 may as well hold sample images."""
    if not inside or os.path.basename(folder).startswith(("checkpoint", "ckpt", "global_step")):
        return True
    return bool(weights_among(inside)) or is_made_by_library(inside) or is_numbered_save(folder)


def is_made_by_library(inside: Contents) -> bool:
    """Return whether a library made this folder for one save, so that its files are of no use apart."""
    templates = {template(name.partition("/")[0]) for name in inside}
    return is_one_save(templates) or not _MARKERS.keys().isdisjoint(inside)


def checkable(inside: Contents) -> list[str]:
    """Return the files whose bytes can be checked."""
    weights = [name for name in weights_among(inside) if not name.endswith((".distcp", ".index"))]
    return weights + [name for name in inside if name == "trainer_state.json" or name.endswith(".metadata")]


def is_marked_whole(folder: str, inside: Contents) -> bool:
    """Return whether a folder has the marker that its library writes last, and nothing speaks against it."""
    has_marker = ".metadata" in inside or not _MARKERS.keys().isdisjoint(inside)
    return has_marker and find_doubt(folder, inside, []) is None


def find_doubt(folder: str, inside: Contents, earlier: list[Contents]) -> str | None:
    """Return why a folder does not look whole. `earlier` are the saves just before it, which show what one holds."""
    if not inside:
        return "is empty"
    if any(".orbax-checkpoint-tmp" in name for name in inside):
        return "is not finalised"
    return _doubt_distributed(folder, inside) or _doubt_shards(inside) or _doubt_markers(inside, earlier)


def _doubt_distributed(folder: str, inside: Contents) -> str | None:
    """Compare the shards of PyTorch's distributed checkpoints with the `.metadata` files beside them."""
    shards = defaultdict(list)
    for name in inside:
        if name.endswith(".distcp"):
            shards[os.path.dirname(name)].append(name)
    for subfolder in sorted(shards):
        marker = os.path.join(subfolder, ".metadata")
        if marker not in inside:
            return f'has no "{marker}"'
        newer = _doubt_times(marker, shards[subfolder], inside)
        if newer:
            return newer
        listed = re.findall(rb"__\d+_\d+\.distcp", Path(folder, marker).read_bytes())
        missing = {os.path.join(subfolder, name.decode()) for name in set(listed)} - inside.keys()
        if missing:
            return f"lacks {min(missing)}"
    return None


def _doubt_times(marker: str, parts: list[str], inside: Contents) -> str | None:
    _, marked_at = inside[marker]
    newer = [name for name in parts if inside[name][1] > marked_at + _CLOCK_SKEW]
    return f'{min(newer)} is newer than its "{marker}"' if newer else None


def _doubt_shards(inside: Contents) -> str | None:
    matches = filter(None, (re.fullmatch(r"(.*)-\d{5}-of-(\d{5})(\.\w+)", name) for name in inside))
    for (name, total, _), count in Counter(match.groups() for match in matches).items():
        if count < int(total):
            return f"has {count} of the {int(total)} shards of {name}"
    return None


def _doubt_markers(inside: Contents, earlier: list[Contents]) -> str | None:
    for marker in ("trainer_state.json", "random_states_0.pkl"):
        if marker in inside:
            return _doubt_times(marker, list(filter(_precedes_marker, weights_among(inside))), inside)
    for marker in _MARKERS:
        if marker not in inside and _is_expected(marker, inside, earlier):
            return f'has no "{marker}"'
    if earlier:
        return _doubt_weights(inside, earlier)
    # Accelerate writes this file first. A model that is saved for its own sake has a configuration.
    if list(inside) == ["model.safetensors"]:
        return "holds only model.safetensors"
    return None


def _precedes_marker(name: str) -> bool:
    """Return whether a library writes this file before its marker. Ranks' random states and exports may come later."""
    return "/" not in name and name.startswith(("model", "pytorch_model", "optimizer"))


def _is_expected(marker: str, inside: Contents, earlier: list[Contents]) -> bool:
    if earlier:
        return all(marker in other for other in earlier)
    return any(sign in inside for sign in _MARKERS[marker])


def _doubt_weights(inside: Contents, earlier: list[Contents]) -> str | None:
    """Name a file of weights that the earlier saves have, and that this one lacks."""
    own_counts = _count_weights(inside)
    earlier_counts = list(map(_count_weights, earlier))
    for name in weights_among(earlier[0]):
        own = own_counts[template(name)]
        usual = min(counts[template(name)] for counts in earlier_counts)
        if usual and not own:
            return f"lacks {name}"
        # The marker of a distributed checkpoint has listed its shards.
        if own < usual and name not in inside and not name.endswith(".distcp"):
            return f"lacks {name}"
    return None


def _count_weights(inside: Contents) -> Counter[str]:
    return Counter(map(template, weights_among(inside)))


def find_tensorflow_doubt(index: str, number: int | None) -> str | None:
    """Return why the TensorFlow checkpoint with this index file does not look whole."""
    folder, prefix = os.path.split(index.removesuffix(".index"))
    shard = re.compile(rf"{re.escape(prefix)}\.data-\d+-of-(\d+)")
    totals = [int(match[1]) for match in map(shard.fullmatch, os.listdir(folder)) if match]
    if not totals or len(totals) < totals[0]:
        return "lacks some of its data"
    named = trackers.tensorflow_numbers(folder)
    if named and number is not None and number > max(named):
        return 'is not named in "checkpoint"'
    return None
