"""Record which questions a model was trained on, so that an evaluation can say when it asks one of them."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.cluster.store_resolver import StoreResolver
from computeai_hpc.common import log
from computeai_hpc.common.extras import MissingExtraError
from computeai_hpc.errors import InputError
from computeai_hpc.recipes import conversations
from computeai_hpc.recipes.conversations import Row
from computeai_hpc.registry import resolve_model
from computeai_hpc.storage.versions.records import Version

# A fine-tune leaves this in its result, since its datasets may be renamed or removed.
FILE = "trained-on.txt"


def digests(row: Row) -> list[str]:
    """Return a digest for each of a row's questions, with all that precedes it. Case and spacing do not count."""
    so_far = hashlib.blake2b(digest_size=8)
    found = []
    texts = [row.get("system", ""), *(turn["value"] for turn in row.get("conversations", []))]
    for position, text in enumerate(texts):
        so_far.update(json.dumps(text.casefold().split()).encode())
        if position % 2:  # The system prompt comes first, so the questions are at odd positions.
            found.append(so_far.hexdigest())
    return found


def write(folder: Path, questions: Iterable[str]) -> None:
    with (folder / FILE).open("w", encoding="ascii") as file:
        file.writelines(f"{digest}\n" for digest in sorted(questions))


def _digest_datasets(site: Site, references: list[str]) -> Iterator[str]:
    for reference in references:
        try:
            version = StoreResolver(site, "datasets").find(reference)
            for _, row in conversations.read_checked_rows(site, version, "", "eval", None, to_train=True):
                yield from digests(row)
        except MissingExtraError:
            raise  # To go on would count none of this dataset's questions as trained on.
        except InputError as error:
            log.warning("%s is gone, or holds no conversations", reference, error=error)


def read_questions(site: Site, model: Version) -> set[str]:
    """Return the digests of what a model and those before it were trained on, as far as that is known."""
    found: set[str] = set()
    version: Version | None = model
    while version:
        path = StoreResolver(site, "models").for_project(version.project).path(version) / FILE
        if path.is_file():
            found.update(path.read_text("ascii", "replace").split())
        elif version.lineage:
            found.update(_digest_datasets(site, version.lineage.datasets))
        version = resolve_model.find_base(site, version)
    return found
