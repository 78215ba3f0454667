"""The program of an `infer` job. It answers one shard's rows, from where the last attempt has left off."""

import argparse
import errno
import os
import shutil
import signal
import sys
import time
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import msgspec
from msgspec.structs import replace

from computeai_hpc.common import files
from computeai_hpc.common.units import format_duration, plural
from computeai_hpc.errors import ComputeAIError, InputError, printable
from computeai_hpc.recipes.inference.shard import examples, first_rows, sources
from computeai_hpc.recipes.inference.shard.answering import Answerer, RowAnswer
from computeai_hpc.recipes.inference.shard.examples import ExampleReader, RowInput
from computeai_hpc.recipes.inference.shard.model_process import ModelFaultError, ModelProcess
from computeai_hpc.serving.gateway.triton.repository import BACKEND
from computeai_hpc.spec.plan import NOT_WORTH_A_RETRY
from computeai_hpc.storage.inference import journal, publish
from computeai_hpc.storage.inference.records import InferenceFolder, InferencePlan, ShardProgress
from computeai_hpc.storage.workspace.history import JobRecords, TaskRecords
from computeai_hpc.storage.workspace.layout import JobFolder

_FIRST_ROWS = 1000  # The model must answer one of so many.
_FEWEST_ROWS_JUDGED = 100
_FEW_ROWS = 64  # So few rows are answered one at a time sooner than a trial of batches is over.
_MOST_PREPARERS = 16
_LONGEST_PAUSE = 15  # These are seconds between two records of progress.
_SECONDS_BETWEEN_LINES = 30
_MOST_BAD_ROWS_LOGGED = 20
_LONGEST_PROBLEM = 500
_READ_ONLY = (errno.EROFS, errno.EACCES)


def _say(text: str) -> None:
    print(printable(text), flush=True)


def _count_cpus() -> int:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(usable, int(os.environ.get("SLURM_CPUS_PER_TASK", usable)))


def _name_fields(plan: InferencePlan) -> list[str]:
    names = [tensor.name for tensor in plan.settings.outputs]
    return [f"output_{name}" if name in ("id", "error") else name for name in names]


def _encode(answer: RowAnswer, fields: list[str]) -> bytes:
    if answer.problem is None:
        return msgspec.json.encode({"id": answer.id, **dict(zip(fields, answer.outputs, strict=True)), "error": None})
    problem = examples.spell(answer.problem)[:_LONGEST_PROBLEM]
    return msgspec.json.encode({"id": answer.id, **dict.fromkeys(fields), "error": problem})


class Shard:
    """One attempt at one shard."""

    def __init__(self, folder: InferenceFolder, plan: InferencePlan, max_bad: float) -> None:
        self._folder = folder
        self._plan = plan
        self._max_bad = max_bad
        self._index = int(os.environ["COMPUTEAI_TASK"]) if plan.shards > 1 else 0
        self._has_gpus = os.environ["COMPUTEAI_HAS_GPUS"] == "1"
        self._reader = ExampleReader(plan.source, plan.settings)
        self._model = self._make_model()

    def _find_python(self) -> str:
        """Return the Python of the job's present options, which `resume --python` may have changed."""
        folder = TaskRecords(JobRecords(self._folder.job), self._index).plan.program.python_folder
        python = shutil.which(self._plan.python, path=folder) or shutil.which("python3", path=folder)
        if python is None:
            raise InputError(f"this node has no Python in {folder or 'PATH'}", fix="--python, --conda or --module")
        return python

    def _make_model(self) -> ModelProcess:
        plan = self._plan
        cpus = _count_cpus()
        settings = msgspec.to_builtins(plan.settings) | {
            "may_batch": False,  # That is for Triton, which has no scalars.
            "gpus": int(self._has_gpus),
            "device": 0,
            "threads": cpus,
            "backend": str(BACKEND),
            "loader_folder": str(self._folder.loader),
        }
        decodes = not examples.is_numeric(plan.settings) and not plan.settings.generation
        preparers = min(cpus, _MOST_PREPARERS) if decodes else 1
        # A model's threads that spin while they wait would take the CPUs from the preparers.
        variables = {"OMP_WAIT_POLICY": "PASSIVE"} if preparers > 1 else {}
        return ModelProcess(
            [self._find_python(), str(self._folder.job.recipe / "infer.py")], settings, preparers, variables
        )

    def _find_first_row(self, total: int, shard: int) -> int:
        return total * shard // self._plan.shards

    def _take_stock(self) -> ShardProgress:
        """Return how far earlier attempts have come, by the answers that they have left."""
        earlier = self._folder.read_progress(self._index)
        counts = earlier.counts if earlier else self._count_rows()
        total = sum(counts)
        rows = self._find_first_row(total, self._index + 1) - self._find_first_row(total, self._index)
        done = bad = 0
        for line in journal.read(self._folder.path, self._index):
            done += 1
            bad += journal.is_bad(line)
        return ShardProgress(
            counts=counts,
            rows=rows,
            done=done,
            bad=bad,
            attempt=int(os.environ["COMPUTEAI_ATTEMPT"]),
            began_at=done,
            batch_size=earlier.batch_size if earlier else None,
        )

    def _count_rows(self) -> list[int]:
        if self._index and (first := self._folder.read_progress(0)):
            return first.counts
        return sources.count_rows(self._plan.source, examples.is_numeric(self._plan.settings))

    def _record(self, progress: ShardProgress) -> None:
        files.replace(self._folder.progress(self._index), progress)

    def _read_first_rows(self, progress: ShardProgress) -> Iterator[RowInput]:
        """Yield the first rows of the whole dataset, so that all shards judge the model alike."""
        return islice(self._reader.read(progress.counts, 0), None if self._max_bad >= 100 else _FIRST_ROWS)

    def _choose_batch_size(self, progress: ShardProgress, control: RowInput) -> int:
        size = self._plan.batch_size
        if size == 1 or self._plan.settings.generation:  # A language model's process tries its padding itself.
            return size
        if progress.rows <= _FEW_ROWS:
            return 1
        rows = islice(self._read_first_rows(progress), _FIRST_ROWS)
        problem = first_rows.find_batching_problem(
            self._model, self._plan.settings, control, rows, size, self._has_gpus
        )
        if problem:
            _say(f"Rows go through the model one at a time, since {problem}.")
        return 1 if problem else size

    def _check_bad_share(self, progress: ShardProgress, last_problem: str) -> None:
        # A few bad rows at the start say little about the others.
        judged = max(progress.done, min(progress.rows, _FIRST_ROWS), _FEWEST_ROWS_JUDGED)
        if 100 * progress.bad > self._max_bad * judged:
            title = f"{progress.bad:,} of {progress.done:,} rows are bad, which is over --max-bad {self._max_bad:g}"
            fix = f"computeai resume {self._plan.job} -- --max-bad 100, if the rows are to blame"
            raise InputError(title, f"The last is {last_problem}", fix)

    def _write_answers(self, batches: Iterable[list[RowAnswer]], file: BinaryIO, now: ShardProgress) -> ShardProgress:
        fields = _name_fields(self._plan)
        began = next_record = next_line = time.monotonic()
        for answers in batches:
            bad = [f'"{answer.id}": {answer.problem}' for answer in answers if answer.problem is not None]
            for text in bad[: max(0, _MOST_BAD_ROWS_LOGGED - now.bad)]:
                _say(f"bad row {text[:_LONGEST_PROBLEM]}")
            seconds = time.monotonic() - began
            done = now.done + len(answers)
            now = replace(now, done=done, bad=now.bad + len(bad), rate=(done - now.began_at) / seconds)
            if bad:
                self._check_bad_share(now, bad[-1][:_LONGEST_PROBLEM])
            file.write(b"".join(_encode(answer, fields) + b"\n" for answer in answers))
            file.flush()
            if time.monotonic() >= next_record:
                os.fsync(file.fileno())
                self._record(now)
                next_record = time.monotonic() + min(0.5 + seconds / 10, _LONGEST_PAUSE)
            if time.monotonic() >= next_line and now.done < now.rows:
                _say(f"{now.done:,} of {now.rows:,} rows, {format_duration((now.rows - now.done) / now.rate)} left")
                next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
        os.fsync(file.fileno())
        _say(f"Answered {plural(now.done - now.began_at, 'row')} in {time.monotonic() - began:.2f} s.")
        return now

    def _answer_rest(self, progress: ShardProgress) -> ShardProgress:
        if progress.done:
            _say(f"Going on after row {progress.done:,}.")
        self._model.wait_until_loaded()
        control = first_rows.find_control(self._model, self._read_first_rows(progress))
        size = progress.batch_size or self._choose_batch_size(progress, control)
        answerer = Answerer(self._model, self._plan.settings.outputs, control, size)
        if progress.batch_size is None and not self._plan.settings.generation:
            answerer.check_model()  # The trial's random rows may have left a GPU unusable.
        start = self._find_first_row(sum(progress.counts), self._index) + progress.done
        rows = islice(self._reader.read(progress.counts, start), progress.rows - progress.done)
        with journal.begin(self._folder.path, self._index, progress.done) as file:
            return self._write_answers(answerer.answer(rows), file, replace(progress, batch_size=size))

    def run(self) -> None:
        """Answer the rows that have no answer yet, and mark the shard as finished."""
        if files.exists(self._folder.finished(self._index)):
            return
        try:
            self._model.start()  # It loads while the rows are counted.
            progress = self._take_stock()
            self._record(progress)
            if progress.done < progress.rows:
                progress = self._answer_rest(progress)
        finally:
            self._model.stop()
        if progress.done != progress.rows:
            raise InputError("the dataset has fewer rows than when they were counted", fix="computeai infer, again")
        self._record(progress)
        files.replace(self._folder.finished(self._index), progress.rows)


def _publish(folder: InferenceFolder, plan: InferencePlan) -> None:
    try:
        version = publish.publish_if_finished(folder, plan)
    except OSError as error:
        if error.errno not in _READ_ONLY:
            raise
        folder.job.uncatalogued.touch()
        _say(f"This node cannot write to {plan.durable}, so your next `status` or `data` command makes the version.")
        return
    _say(f"The results are in {version}." if version else "The last shard to finish makes the version.")


def main(*words: str) -> int:
    """Run one shard, and make the dataset's version if no other shard has rows left."""
    parser = argparse.ArgumentParser(prog="computeai infer")
    parser.add_argument("--max-bad", type=float, required=True)
    given = parser.parse_args(words)
    # With a handler, this process is the one that a launcher stops. Its answers are on disk at any moment.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    folder = InferenceFolder(JobFolder(Path(os.environ["COMPUTEAI_ATTEMPT_DIR"]).parents[3]))
    try:
        plan = folder.read_plan()
        folder.path.mkdir(exist_ok=True)
        Shard(folder, plan, given.max_bad).run()
        _publish(folder, plan)
    except ModelFaultError as error:
        print(printable(f"{error.detail}error: {error.title}"), file=sys.stderr, flush=True)
        return 1
    except ComputeAIError as error:
        print(printable(f"error: {error}"), file=sys.stderr, flush=True)
        return NOT_WORTH_A_RETRY if isinstance(error, InputError) else 1
    return 0
