"""Whether a checkpoint of several files is whole, by the mark that its writer leaves last."""

import os
import re
from pathlib import Path

from computeai_hpc.runtime.checkpoints import integrity, names
from computeai_hpc.workspace import files

_MARKS = {"trainer_state.json", ".metadata", "_CHECKPOINT_METADATA", "commit_success.txt", "default"}


def contents(folder: str) -> list[str]:
    return [os.path.relpath(f"{top}/{name}", folder) for top, _, leaves in os.walk(folder) for name in leaves]


def weights_among(inside: list[str]) -> dict[str, list[str]]:
    """By template."""
    weights: dict[str, list[str]] = {}
    for name in inside:
        template = names.template(names.DIGITS.split(os.path.basename(name)))
        if names.WEIGHTS.search(template.lower()) or name.endswith(".distcp"):
            weights.setdefault(template, []).append(name)
    return weights


def is_checkpoint(folder: str, inside: list[str]) -> bool:
    """A folder called epoch_3 may as well hold sample images."""
    named_so = re.match(r"checkpoint|ckpt|global_step", os.path.basename(folder))
    return bool(named_so or not inside or weights_among(inside) or _MARKS & set(os.listdir(folder)))


def _named_in(mark: Path, pattern: str, number: int, is_newest: bool) -> str | None:
    """The mark names only the latest; those before it were finished earlier."""
    named = [int(found) for found in re.findall(pattern, files.read_text(mark), re.M)]
    unfinished = number > max(named) if named else is_newest
    return f'not named in "{mark.name}"' if unfinished else None


def tensorflow_problem(index: str, number: int | None, is_newest: bool) -> str | None:
    folder, prefix = os.path.split(index.removesuffix(".index"))
    shard = re.compile(rf"{re.escape(prefix)}\.data-\d+-of-(\d+)")
    totals = [int(match[1]) for name in os.listdir(folder) if (match := shard.fullmatch(name))]
    if not totals or len(totals) < totals[0] or not os.path.getsize(index):
        return "lacks some of its data"
    pattern = r'_paths?: ".*?(\d+)\D*"$'
    return None if number is None else _named_in(Path(folder, "checkpoint"), pattern, number, is_newest)


def problem(folder: str, inside: list[str], earlier: list[str], number: int | None, is_newest: bool) -> str | None:
    """`earlier` are the folders of the checkpoints just before it, which show what a whole one holds."""
    name = os.path.basename(folder)
    if not inside:
        return "empty"
    if any(".orbax-checkpoint-tmp" in path for path in inside):
        return "not finalised"
    if any(path.endswith(".distcp") for path in inside) and not any(path.endswith(".metadata") for path in inside):
        return 'has no ".metadata"'
    weights = weights_among(inside)
    for path in [
        *(path for paths in weights.values() for path in paths),
        *{"trainer_state.json"} & set(inside),
    ]:
        if not path.endswith((".distcp", ".index")) and (torn := integrity.check(f"{folder}/{path}").problem):
            return f"{path} is {torn}" if torn.startswith(("cut", "empty")) else f"{path} {torn}"
    if _MARKS & set(os.listdir(folder)):
        return None
    if name.startswith("global_step") and number is not None:
        return _named_in(Path(folder).with_name("latest"), r"^global_step(\d+)", number, is_newest)
    # accelerate, which diffusers' scripts use under the Trainer's names, writes its random states last.
    named_as_the_trainers = re.fullmatch(r"checkpoint-\d+", name) and "random_states_/.pkl" not in weights
    # Scripts of their own use these names too, and then no folder has the mark.
    marked = [os.path.exists(f"{other}/trainer_state.json") for other in earlier]
    if named_as_the_trainers and (any(marked) if marked else is_newest):
        return 'has no "trainer_state.json"'
    usual = [weights_among(contents(other)) for other in earlier]
    for template, paths in usual[0].items() if usual else ():
        if template not in weights and all(template in other for other in usual):
            return f"lacks {paths[0]}"
    return None
