"""The options of a rerun: those that the earlier job has now, with the user's changes."""

from functools import partial
from pathlib import Path

from msgspec.structs import replace

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.cluster.store_resolver import StoreResolver
from computeai_hpc.errors import InputError, nearest
from computeai_hpc.jobs.planning import plan, revision, search, stored_options
from computeai_hpc.runtime.supervisor import prerequisites
from computeai_hpc.spec import script_arguments, sweep
from computeai_hpc.spec.job import JobSpec, flag, given_fields, options, overlay, texts_with_placeholders
from computeai_hpc.spec.plan import Pin, qualified
from computeai_hpc.storage.versions.records import Kind
from computeai_hpc.storage.workspace.history import DamagedJobError, TaskRecords

# A task that is rerun alone goes without these.
_OF_A_SWEEP = ("sweep", "sweep_file", "encoding", "array", *search.FOR_TRIALS, *search.FOR_SWEEPS)


def recall(site: Site, task: TaskRecords, is_one_task: bool, changes: JobSpec) -> tuple[JobSpec, list[str]]:
    """Return the options that would make the same job today, and notes on them. No default is among them."""
    after = None if changes.after else _list_open_prerequisites(task)
    spec = replace(stored_options.read(task), after=after, overwrite=None)
    if is_one_task:
        spec = _as_plain_job(spec, task)
    if not spec.clusters and task.plan.cluster != site.cluster_name:
        spec = replace(spec, clusters=task.plan.cluster)
    datasets, notes = _keep_versions(site, "datasets", spec.data, task.plan.inputs.datasets, changes.data)
    models = None
    if not changes.model:
        models, model_notes = _keep_versions(site, "models", spec.model, task.plan.inputs.models, None)
        notes += model_notes
    return _keep_account(site, replace(spec, data=datasets, model=models), task), notes


def change(spec: JobSpec, changes: JobSpec, unset: list[str], replace_args: bool, columns: list[str]) -> JobSpec:
    """Return the options without those in `unset`, and with the changes.

    `changes.command` holds arguments, and `columns` has the parameters of the job's sweep file.
    """
    changed = overlay(replace(spec, **dict.fromkeys(map(find_field, unset))), replace(changes, command=None))
    if (spec.sweep or spec.sweep_file) and not (changed.sweep or changed.sweep_file):
        raise InputError("without its sweep, the job has no values for its parameters", fix="rerun one task, as JOB/0")
    arguments = changes.command or []
    if arguments or replace_args:
        changed = _change_arguments(changed, arguments, replace_args, columns)
    return _place_parameters(changed, changes.sweep or [])


def _place_parameters(spec: JobSpec, new_sweeps: list[str]) -> JobSpec:
    """Let each newly swept parameter replace the script's argument of its name, where it would else be appended."""
    command = spec.command or []
    for name in (text.partition("=")[0].strip().removeprefix("--") for text in new_sweeps):
        keys = script_arguments.list_keys(command[script_arguments.find_arguments(command) :])
        if script_arguments.as_key(name) in keys and name not in sweep.placeholders(*texts_with_placeholders(spec)):
            command = script_arguments.merge(command, [f"--{name}={{{name}}}"])
    return replace(spec, command=command or None)


def _change_arguments(spec: JobSpec, arguments: list[str], replace_args: bool, columns: list[str]) -> JobSpec:
    if spec.roles:
        detail = "Each role has its own command."
        raise InputError("it is not clear which role should get the arguments", detail, "computeai run job.toml")
    _refuse_swept(spec, arguments, columns)
    if replace_args:
        return replace(spec, command=script_arguments.replace_all(spec.command or [], arguments))
    return replace(spec, command=script_arguments.merge(spec.command or [], arguments))


def find_field(typed: str) -> str:
    """Return the field of JobSpec that --unset names."""
    fields = {flag(name).removeprefix("--"): name for name in options()}
    option = typed.removeprefix("--").rstrip("_").replace("_", "-")
    if option not in fields:
        meant = nearest(option, fields)
        raise InputError(f'--unset "{typed}" is no option of a job', fix=f"--unset {meant or 'after'}")
    return fields[option]


def _refuse_swept(spec: JobSpec, arguments: list[str], columns: list[str]) -> None:
    """Refuse a fixed value for a parameter that the sweep gives each task, since one of the two would be ignored."""
    if not (spec.sweep or spec.sweep_file):
        return
    names = [text.partition("=")[0] for text in spec.sweep or []]
    swept = {script_arguments.as_key(name): name for name in (*names, *columns)}
    for key, value in script_arguments.list_values(spec.command or []):
        if _is_parameter(value):
            swept[key] = value[1:-1]
    for key, value in script_arguments.list_values(arguments):
        if key in swept and not sweep.placeholders(value):
            name = swept[key]
            change = f"--sweep {name}={value}" if name in names else "another --sweep-file"
            fix = f"{change}, or rerun one task"
            raise InputError(f'"{name}" is a parameter of the sweep', "Each task has its own value.", fix)


def _is_parameter(value: str) -> bool:
    """Return whether a value is one placeholder of a sweep, and nothing else."""
    return sweep.placeholders(value) == {value[1:-1]} and not value.startswith(("{job.", "{task}"))


def _list_open_prerequisites(task: TaskRecords) -> list[str] | None:
    """Return what the job comes after and has not completed, by id, since a name may be another job's by now."""
    if task.attempts:
        return None
    waited_for = []
    for reference in prerequisites.remaining(task):
        try:
            is_open = bool(prerequisites.incomplete(task.folder.workspace, [reference]))
        except DamagedJobError:
            is_open = True  # Planning then says that the job is gone.
        if is_open:
            waited_for.append(reference)
    return waited_for or None


def _as_plain_job(spec: JobSpec, task: TaskRecords) -> JobSpec:
    """Return the options of a job that does what this one task of a sweep does."""
    plain = replace(spec, **dict.fromkeys(given_fields(spec).keys() & _OF_A_SWEEP))
    if spec.array:  # The script goes by its index.
        return replace(plain, array=str(task.index))
    if task.records.values.has_sampler and not task.records.parameters(task.index):
        detail = "The sampler chooses a task's values when the task starts."
        raise InputError(f"{task.name} has no values yet", detail, f"computeai status {task.job.name}")
    given = {sweep.TASK: str(task.index)} | task.records.parameters(task.index)
    appended = task.plan.sweep.appended if task.plan.sweep else []
    # {{job.x}} keeps its double braces, since the new job fills that kind of placeholder itself.
    escapes = sweep.Escapes.PARAMETERS
    fill = partial(sweep.fill, given=given, escapes=escapes)
    fill_code = partial(fill, shell=True)
    return replace(
        plain,
        command=sweep.fill_command(spec.command or [], given, appended, escapes),
        env=spec.env and {name: fill(value) for name, value in spec.env.items()},
        checkpoint_dir=spec.checkpoint_dir and fill(spec.checkpoint_dir),
        setup=spec.setup and list(map(fill_code, spec.setup)),
        # A here-document may span these lines.
        setup_once=spec.setup_once and [fill_code("\n".join(spec.setup_once))],
        teardown=spec.teardown and [fill_code("\n".join(spec.teardown))],
    )


def _name_of(reference: str) -> str:
    return reference.strip().rpartition(":")[2].partition("@")[0]


def _keep_versions(
    site: Site, kind: Kind, typed: list[str] | None, pins: list[Pin], changed: list[str] | None
) -> tuple[list[str] | None, list[str]]:
    """Return references to the versions that the job had, and a note on each name that means another by now."""
    stores = StoreResolver(site, kind)
    by_name = {_name_of(reference): reference for reference in typed or []}
    option = "--data" if kind == "datasets" else "--model"
    references = []
    notes = []
    for pin in pins:
        if pin.name in map(_name_of, changed or []):
            continue
        reference = by_name.get(pin.name, qualified(pin.project, pin.name))
        if not stores.has(reference) or "@" in reference:
            reference = str(pin)
        elif str(latest := stores.find(reference)) != str(pin):
            notes.append(f"The job keeps {pin}. {option} {reference} takes {latest}.")
            reference = str(pin)
        references.append(reference)
    return references or None, notes


def _keep_account(site: Site, spec: JobSpec, task: TaskRecords) -> JobSpec:
    """Name the job's account, if the defaults would charge another by now."""
    charged = revision.keep_account(site, spec, task.plan)
    defaults = plan.read_settings(site, Path(task.job.folder), dict(site.environ) | task.job.environ).defaults
    if (defaults.project or defaults.account or "").lower() == (charged.account or "").lower():
        return spec
    return charged
