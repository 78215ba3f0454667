"""The options that a job was given, as a report shows them."""

from computeai_hpc.jobs.results import redaction
from computeai_hpc.spec.job import JobSpec, flag, given_fields

Shown = str | int | bool | list[str] | dict[str, str]


def show(spec: JobSpec) -> dict[str, Shown]:
    """Return the options under their keys in job.toml, without whatever looks like a secret."""
    given = given_fields(spec)
    shown = {name: _show_value(value) for name, value in given.items() if name not in ("name", "command", "roles")}
    return {flag(name).removeprefix("--"): value for name, value in shown.items()}


def _show_value(value: Shown) -> Shown:
    if isinstance(value, dict):
        return {name: redaction.show_variable(name, text) for name, text in value.items()}
    if isinstance(value, list):
        return list(map(redaction.show_text, value))
    return redaction.show_text(value) if isinstance(value, str) else value
