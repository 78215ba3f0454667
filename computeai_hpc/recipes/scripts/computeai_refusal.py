"""Refuse a recipe's input, on the login node and in a job."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

NOT_WORTH_A_RETRY = 78  # The supervisor starts no further attempt after this exit status.


class Refusal(Exception):
    """What happened, why, and what to type. Another try would end the same way."""

    def __init__(self, title: str, detail: str = "", fix: str = "") -> None:
        super().__init__(title)
        self.title = title
        self.detail = detail
        self.fix = fix


@contextmanager
def ending_the_job() -> Iterator[None]:
    """End the job for good on a refusal."""
    try:
        yield
    except Refusal as refusal:
        lines = [f"error: {refusal.title}", *refusal.detail.splitlines()]
        if refusal.fix:
            lines.append(f"Try: {refusal.fix}")
        print("\n  ".join(lines), file=sys.stderr, flush=True)
        sys.exit(NOT_WORTH_A_RETRY)


def report(check: Callable[[], dict[str, Any]]) -> None:
    """Leave what a check on the login node found in a file, since the libraries fill both streams."""
    path = Path("checked.json").absolute()  # The check may change the working folder.
    try:
        found = check()
    except Refusal as refusal:
        found = {"refusal": [refusal.title, refusal.detail, refusal.fix]}
    path.write_text(json.dumps(found))
