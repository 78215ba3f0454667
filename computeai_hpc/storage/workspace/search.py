"""What the trials of a search tell one another. docs/files.md describes the folder.

Whatever all trials must read is in the names of empty files, so that a thousand trials cost one listing of a folder.
"""

import os
from pathlib import Path
from typing import NamedTuple

import msgspec

from computeai_hpc.common import files, log


class SampledTrial(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """search/trials/T.json: the values that a sampler gave a trial, and what came of them."""

    values: dict[str, str]
    problem: str | None = None  # The sampler failed for this reason, so the values are random.
    outcome: str | None = None  # It is None until the trial has ended.
    measurements: int = 0
    best: float | None = None


class Claim(NamedTuple):
    """The time for which one attempt has held its Slurm job's GPUs, or may hold them, by that job's own clock."""

    holder: str  # This names one run of one Slurm job.
    attempt: str
    gpus: int
    start: float
    end: float
    is_open: bool  # The attempt has not ended, as far as is known.

    def __str__(self) -> str:
        state = "open" if self.is_open else "ended"
        return f"{self.holder}@{self.attempt}@{self.gpus}@{self.start:.1f}@{self.end:.1f}@{state}"


def _add_name(folder: Path, name: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).touch()


class SearchRecords:
    """The folder search/ of one job. Each name in it has one writer."""

    def __init__(self, job_path: Path) -> None:
        self._path = job_path / "search"
        self._trials = self._path / "trials"
        self._lengths = self._path / "lengths"
        self._claims = self._path / "budget"

    def _read_numbers(self, folder: Path) -> dict[int, float]:
        numbers = {}
        for name in files.names_in(folder):
            task, _, number = name.partition("@")
            with log.on_error(f"{folder / name} is no trial's record", ValueError):
                numbers[int(task)] = float(number)
        return numbers

    def read_rung(self, rung: int) -> dict[int, float]:
        """Return the score of each trial that has come so far. A lower score is better."""
        return self._read_numbers(self._path / f"rung-{rung}")

    def add_to_rung(self, rung: int, task: int, score: float) -> None:
        _add_name(self._path / f"rung-{rung}", f"{task}@{score!r}")

    def read_lengths(self) -> dict[int, float]:
        """Return how many measurements each completed trial has had."""
        return self._read_numbers(self._lengths)

    def add_length(self, task: int, measurements: int) -> None:
        _add_name(self._lengths, f"{task}@{measurements}")

    def list_trials(self) -> list[int]:
        """Return the tasks that a sampler has given values."""
        stems = (name.removesuffix(".json") for name in files.names_in(self._trials))
        return sorted(int(stem) for stem in stems if stem.isdecimal())

    def read_trial(self, task: int, damaged: set[Path] | None = None) -> SampledTrial | None:
        return files.read_if_whole(self._trials / f"{task}.json", SampledTrial, damaged)

    def write_trial(self, task: int, trial: SampledTrial) -> None:
        self._trials.mkdir(parents=True, exist_ok=True)
        files.replace(self._trials / f"{task}.json", trial)

    def read_claims(self) -> list[Claim]:
        claims = []
        for name in files.names_in(self._claims):
            with log.on_error(f"{self._claims / name} is no claim", ValueError):
                holder, attempt, gpus, start, end, state = name.split("@")
                claims.append(Claim(holder, attempt, int(gpus), float(start), float(end), state == "open"))
        return claims

    def count_spent(self) -> float:
        """Return the GPU seconds that the sweep has used, with those that its running attempts have claimed."""
        return count_gpu_seconds(self.read_claims())

    def write_claim(self, claim: Claim, earlier: Claim | None) -> None:
        """Record an attempt's claim, in place of its earlier one."""
        if earlier:
            os.rename(self._claims / str(earlier), self._claims / str(claim))
        else:
            _add_name(self._claims, str(claim))


def count_gpu_seconds(claims: list[Claim]) -> float:
    """Return what these claims add up to. Tasks that share a Slurm job's GPU pay for it once."""
    by_holder: dict[str, list[Claim]] = {}
    for claim in claims:
        by_holder.setdefault(claim.holder, []).append(claim)
    total = 0.0
    for shared in by_holder.values():
        seconds = max(claim.end for claim in shared) - min(claim.start for claim in shared)
        total += shared[0].gpus * seconds
    return total
