"""How two jobs differ. Secrets are compared as they are, and hidden only in what is returned."""

import shlex
import tarfile
from collections.abc import Callable
from typing import NamedTuple

import msgspec

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import files, log
from computeai_hpc.common.units import format_duration
from computeai_hpc.errors import printable
from computeai_hpc.jobs.planning import environment
from computeai_hpc.jobs.results import code_changes, redaction
from computeai_hpc.jobs.results.code_changes import CodeChange, TextDiffs
from computeai_hpc.jobs.status import reports, results
from computeai_hpc.jobs.status.job_refs import JobRef
from computeai_hpc.jobs.status.results import TaskMetrics
from computeai_hpc.runtime.supervisor import packages
from computeai_hpc.spec import goals, script_arguments
from computeai_hpc.spec import job as job_spec
from computeai_hpc.storage.snapshots import frozen_code
from computeai_hpc.storage.workspace import whole_job
from computeai_hpc.storage.workspace.history import JobRecords

Value = str | int | float | None
_MOST_LINKS_SHOWN = 5


class ValuePair(msgspec.Struct, frozen=True):
    """What the two jobs have under one name. None means that a job has nothing."""

    name: str
    a: Value
    b: Value


class JobDiff(msgspec.Struct, frozen=True, kw_only=True):
    a: str
    b: str
    options: list[ValuePair]
    arguments: list[ValuePair]
    variables: list[str]  # These differed in the submitting shells. Their values are never shown.
    inputs: list[ValuePair]
    packages: list[ValuePair] | None  # None means that they could not be compared.
    git: list[ValuePair]
    code: list[CodeChange] | None
    results: list[ValuePair]  # This list also has the results that are equal.
    notes: list[str]


class _Shown(NamedTuple):
    """A setting's real value, and the text that may be shown of it."""

    value: object
    text: str


Settings = dict[str, _Shown]


def _show(value: object) -> _Shown:
    return _Shown(value, redaction.show_text(str(value)))


def _show_named(name: str, value: str) -> _Shown:
    return _Shown(value, redaction.show_setting(name, value))


class _ComparedJob:
    """One of the two: a job, a task of a sweep, or a whole sweep as all of its tasks were last submitted."""

    def __init__(self, ref: JobRef) -> None:
        self.ref = ref
        records = JobRecords(ref.job)
        self.tasks = list(ref.task_records(records))
        self.task = whole_job.find_common(self.tasks)
        self.plan = self.task.plan
        self.is_whole_sweep = records.sweep is not None and ref.task is None
        self.name = records.job.name if self.is_whole_sweep else self.task.name

    def list_options(self) -> Settings:
        spec = self.task.submission.spec
        given = job_spec.given_fields(spec)
        found = {}
        for field in job_spec.options():
            if field in given and field not in ("name", "env", "sweep"):
                found[job_spec.flag(field)] = _show_option(given[field])
        for name, value in (spec.env or {}).items():
            found[f"--env {name}"] = _Shown(value, redaction.show_variable(name, value))
        for name, _, values in (text.partition("=") for text in spec.sweep or []):
            found[f"--sweep {name}"] = _show_named(name, values)
        if self.is_whole_sweep and spec.sweep_file and files.exists(self.ref.job.rows):
            found["digest of the sweep file"] = _show(files.hash_file(self.ref.job.rows)[:12])
        found |= self._list_roles()
        if self.plan.wrapped:
            found["sbatch"] = _show(shlex.join(word.decode(errors="replace") for word in self.plan.wrapped.options))
        return found

    def _list_roles(self) -> Settings:
        found = {}
        for role in self.task.submission.spec.roles or []:
            for field, value in msgspec.structs.asdict(role).items():
                if field not in ("name", "fields"):
                    found[f"role {role.name}: {field}"] = _show(shlex.join(value) if field == "command" else value)
        return found

    def _list_words(self) -> list[str]:
        """Return the command, with placeholders for the folders that differ between any two jobs."""
        if self.is_whole_sweep:
            return self.plan.program.argv
        folder = self.task.task
        own = {
            folder.output: "{job.output}",
            folder.checkpoints: "{job.checkpoints}",
            self.task.inputs[0]: "{job.data}",
        }
        words = self.task.argv
        for path, placeholder in own.items():
            words = [word.replace(str(path), placeholder) for word in words]
        return words

    def list_arguments(self) -> Settings:
        words = self._list_words()
        start = script_arguments.find_arguments(words)
        found = {"program": _show(" ".join(words[:start]))}
        grouped: dict[str, list[list[str]]] = {}
        for name, values in script_arguments.list_settings(words[start:]):
            grouped.setdefault(name or "positional", []).append(values)
        for name, uses in grouped.items():
            texts = [" ".join(_show_word(name, value) for value in values) or "given" for values in uses]
            found[name] = _Shown(uses, ", ".join(texts))
        return found

    def list_parameters(self) -> Settings:
        """Return those of a task's parameters that reach it otherwise than as arguments, as through --env."""
        sweep = self.task.records.sweep
        if self.is_whole_sweep:
            return {}
        parameters = self.task.records.parameters(self.task.index)
        if sweep is None or self.task.job.labels:
            return {name: _show(value) for name, value in parameters.items()}
        command = " ".join(self.plan.program.argv)
        names = (name for name in parameters if name not in sweep.appended and f"{{{name}}}" not in command)
        return {f"{{{name}}}": _show_named(name, parameters[name]) for name in names}

    def list_inputs(self) -> Settings:
        inputs = self.plan.inputs
        found = {}
        for kind, pins in {"dataset": inputs.datasets, "shared code": inputs.code, "model": inputs.models}.items():
            for pin in pins:
                # A name and a number can be used again after a removal, which the folder cannot.
                found[f"{kind} {pin.name}"] = _Shown((str(pin), pin.path), str(pin))
        for container in self.plan.containers:
            found[f"image {redaction.show_line(container.reference)}"] = _show(container.path.rpartition("/")[2])
        return found

    def list_git_state(self) -> Settings:
        code = self.plan.code
        if not code.commit:
            return {}
        return {"commit": _Shown(code.commit, code.commit[:12]), "uncommitted changes": _show_option(code.dirty)}

    def read_seen_packages(self) -> list[str]:
        """Return the packages that the probe last saw in the job's Python."""
        listings = map(packages.read_probe_listing, reversed(self.task.attempts))
        return next(filter(None, listings), [])

    def read_submitted_packages(self) -> list[str]:
        listing = packages.read_listing_at_submit(self.task) or {}
        return [name for names in listing.values() for name in names]

    def list_results(self, site: Site) -> dict[str, Value]:
        status = reports.report_job(site, self.ref, brief=True)
        found: dict[str, Value] = {"state": status.state.value, "attempts": status.attempts_in_all}
        found["run time"] = format_duration(status.seconds_in_all)
        found["model"] = status.model if self.ref.task is None else None
        score = self._find_best_score()
        if score is None:
            return found
        found |= {"best task": score.name if self.is_whole_sweep else None, "epoch": score.epoch, "step": score.step}
        for name, value in score.score.values.items():
            found[f"metric {name}" if name in found else name] = "NaN" if value is None else value
        return found

    def _find_best_score(self) -> TaskMetrics | None:
        scores = [results.score_task(task) for task in self.tasks if task.attempts]
        if not self.is_whole_sweep:
            return next(iter(scores), None)
        goal = goals.goal_among([one.score for one in scores])
        return min(scores, key=lambda one: one.score.place(goal)) if goal and scores else None


def _show_option(value: object) -> _Shown:
    if isinstance(value, bool):
        return _Shown(value, "yes" if value else "no")
    if isinstance(value, list):
        return _Shown(value, ", ".join(_show(item).text for item in value))
    return _show(value)


def _show_word(name: str, word: str) -> str:
    text = redaction.show_setting(name, word)
    return shlex.quote(text) if not text or " " in text else text


def _pair_up(a: Settings, b: Settings) -> list[ValuePair]:
    """Return the settings that differ."""
    pairs = []
    for name in a | b:
        first = a.get(name)
        second = b.get(name)
        if (first and first.value) != (second and second.value):
            texts = [printable(one.text) if one else None for one in (first, second)]
            pairs.append(ValuePair(printable(name), *texts))
    return pairs


def _compare_resources(a: _ComparedJob, b: _ComparedJob) -> list[ValuePair]:
    """Return the parts of the two requests that differ. A site's defaults may differ where no option does."""
    if a.plan.wrapped or b.plan.wrapped:
        return []
    first, second = (job.plan.allocation.describe().split(", ") for job in (a, b))
    if first == second:
        return []
    only_first = ", ".join(part for part in first if part not in second)
    only_second = ", ".join(part for part in second if part not in first)
    return [ValuePair("resources", only_first or None, only_second or None)]


def _compare_arguments(a: _ComparedJob, b: _ComparedJob) -> list[ValuePair]:
    first = a.list_arguments()
    second = b.list_arguments()
    pairs = _pair_up(first, second)
    if not pairs and list(first) != list(second):
        pairs.append(ValuePair("order", *(printable(" ".join(list(names)[1:])) for names in (first, second))))
    return pairs + _pair_up(a.list_parameters(), b.list_parameters())


def _compare_variables(a: _ComparedJob, b: _ComparedJob) -> list[str]:
    first = a.task.job
    second = b.task.job
    names = {name for name, _ in first.environ.items() ^ second.environ.items()}
    names |= set(first.secrets) ^ set(second.secrets)
    return sorted(printable(name) for name in names if not environment.is_of_the_terminal(name))


def _compare_packages(a: _ComparedJob, b: _ComparedJob, notes: list[str]) -> list[ValuePair] | None:
    """Compare listings of one kind, since the probe and a submit do not look in quite the same folders."""
    readers: list[Callable[[_ComparedJob], list[str]]] = [
        _ComparedJob.read_seen_packages,
        _ComparedJob.read_submitted_packages,
    ]
    for read in readers:
        first, second = (packages.parse_versions(read(job)) for job in (a, b))
        if first and second:
            changed = sorted({name for name, _ in first.items() ^ second.items()})
            return [ValuePair(printable(name), first.get(name), second.get(name)) for name in changed]
    notes.append("Packages are not compared, since they were not recorded for both jobs.")
    return None


def _compare_code(a: _ComparedJob, b: _ComparedJob, notes: list[str]) -> list[CodeChange] | None:
    for job in (a, b):
        if len({one.plan.code.snapshot for one in job.task.submissions.values()}) > 1:
            notes.append(f"{job.name} was resumed with fresh code. Its last code is compared.")
    first = a.plan.code.snapshot
    second = b.plan.code.snapshot
    if first is None or second is None:
        in_place = [job.name for job in (a, b) if job.plan.code.snapshot is None]
        notes.append(f"Code is not compared: {' and '.join(in_place)} ran in place, and no copy was kept.")
        return _compare_sbatch_scripts(a, b) or None
    if linked := sorted({*a.plan.code.linked, *b.plan.code.linked}):
        more = " and others" if len(linked) > _MOST_LINKS_SHOWN else ""
        notes.append(f"What was linked and not frozen is not compared: {', '.join(linked[:_MOST_LINKS_SHOWN])}{more}.")
    if first == second:
        return []
    archives = (frozen_code.archive(a.ref.job, first), frozen_code.archive(b.ref.job, second))
    with log.on_error("cannot read the frozen code", OSError, tarfile.TarError):
        return code_changes.compare_archives(*archives, TextDiffs())
    gone = [job.name for job, archive in zip((a, b), archives, strict=True) if not archive.exists()]
    reason = f"the frozen copy of {' and '.join(gone)} is gone" if gone else "a frozen copy is damaged"
    notes.append(f"The code differs, but it is not known how, since {reason}. A scratch purge may be the cause.")
    return None


def _compare_sbatch_scripts(a: _ComparedJob, b: _ComparedJob) -> list[CodeChange]:
    """Compare the users' own sbatch scripts, which are kept although such jobs run in place."""
    paths = [job.ref.job.script for job in (a, b)]
    if not all(map(files.exists, paths)):
        return []
    first, second = map(files.read_bytes, paths)
    if first == second:
        return []
    return [TextDiffs().add_to(CodeChange(path="sbatch-script", change="changed"), first, second)]


def _compare_results(site: Site, a: _ComparedJob, b: _ComparedJob) -> list[ValuePair]:
    first = a.list_results(site)
    second = b.list_results(site)
    pairs = [ValuePair(name, first.get(name), second.get(name)) for name in first | second]
    return [pair for pair in pairs if pair.a is not None or pair.b is not None]


def compare(site: Site, first: JobRef, second: JobRef) -> JobDiff:
    """Say how two jobs differ, each as it was last submitted."""
    a = _ComparedJob(first)
    b = _ComparedJob(second)
    notes = [note for job in (a, b) for note in whole_job.note_changed_tasks(job.tasks, job.task)]
    code = _compare_code(a, b, notes)
    changed_packages = _compare_packages(a, b, notes)
    return JobDiff(
        a=a.name,
        b=b.name,
        options=_pair_up(a.list_options(), b.list_options()) + _compare_resources(a, b),
        arguments=_compare_arguments(a, b),
        variables=_compare_variables(a, b),
        inputs=_pair_up(a.list_inputs(), b.list_inputs()),
        packages=changed_packages,
        git=_pair_up(a.list_git_state(), b.list_git_state()),
        code=code,
        results=_compare_results(site, a, b),
        notes=notes,
    )
