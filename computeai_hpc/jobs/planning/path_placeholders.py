"""Refuse a {job.…} that the job could not fill in. A submit imports this only for a job that has one."""

from computeai_hpc.errors import InputError, nearest
from computeai_hpc.spec import job_paths, shell_words, sweep
from computeai_hpc.spec.job import JobSpec, shell_lines, texts_with_placeholders
from computeai_hpc.spec.plan import Plan
from computeai_hpc.storage.workspace.layout import JobFolder

_ALWAYS = (job_paths.OUTPUT, job_paths.CHECKPOINTS, job_paths.MODEL, job_paths.DATA)


def check(spec: JobSpec, plan: Plan, job: JobFolder) -> None:
    """Raise InputError for a placeholder that stands for nothing, or whose path a shell would take apart."""
    # The paths of other tasks and requests differ only in a number.
    task = job.task()
    datasets = job.inputs(1) / "datasets"
    paths = job_paths.list_paths(task.output, task.checkpoints, datasets, plan.inputs)
    parameters = plan.sweep.names if plan.sweep else []
    used = {name for name in sweep.placeholders(*texts_with_placeholders(spec)) if name.startswith(sweep.JOB)}
    unknown = used - {*paths, *parameters}
    if unknown:
        raise _make_unknown_error(min(unknown), list(paths), plan)
    odd = {name for name in used & paths.keys() if not shell_words.is_plain(paths[name])}
    at_risk = odd & _list_unfit_for_any_text(spec) if odd else set()
    if at_risk:
        name = min(at_risk)
        detail = f"A shell would run {paths[name]!r} as code, or would not fill it in."
        fix = f"--env VALUE={{{name}}}, and let the program read that variable"
        raise InputError(f"{{{name}}} would not stay text there", detail, fix)


def _list_unfit_for_any_text(spec: JobSpec) -> set[str]:
    unfit = sweep.unfit_for_any_text(spec.command or [], ["\n".join(shell_lines(spec))], [])
    for role in spec.roles or []:
        unfit |= sweep.unfit_for_any_text(role.command, [role.shell], [])
    return unfit


def _make_unknown_error(name: str, known: list[str], plan: Plan) -> InputError:
    of_datasets = " or ".join(f"{{{job_paths.DATA}.{pin.name}}}" for pin in plan.inputs.datasets)
    if name == job_paths.MODEL:
        return InputError(f"{{{name}}} stands for the job's model, and the job has none", fix="add --model NAME")
    if f"{name}.".startswith(f"{job_paths.DATA}."):
        if not of_datasets:
            return InputError(f"{{{name}}} stands for a dataset, and the job has none", fix="add --data NAME")
        return InputError(f"{{{name}}} does not say which of the job's datasets it stands for", fix=of_datasets)
    fix = "{{" + name + "}} for the braces themselves"
    # All names share their start, which would make any of them seem near.
    meant = nearest(name.removeprefix(sweep.JOB), [other.removeprefix(sweep.JOB) for other in (*_ALWAYS, *known)])
    if meant:
        fix = f"{{{sweep.JOB}{meant}}}, or {fix}"
    detail = f"There are {', '.join(f'{{{other}}}' for other in _ALWAYS)}."
    return InputError(f"there is no placeholder {{{name}}}", detail, fix)
