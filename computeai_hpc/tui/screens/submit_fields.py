"""Convert between the fields of the submit screen and a JobSpec."""

import shlex

import msgspec

from computeai_hpc.common.units import parse_gpus
from computeai_hpc.errors import InputError
from computeai_hpc.spec import command_line
from computeai_hpc.spec.job import JobSpec, flag, overlay
from computeai_hpc.tui.widgets.form import Question

FIELDS = {
    "script": Question("Script", "^O picks one"),
    "arguments": Question("Arguments", "e.g. --epochs 90"),
    "name": Question("Name", "(made up)"),
    "partition": Question("Partition", "(the default)"),
    "gpu_type": Question("GPU type", "(any)"),
    "gpus": Question("GPUs/node", "(none)"),
    "nodes": Question("Nodes", "(1)"),
    "time": Question("Time", "e.g. 4h"),
    "sweep": Question("Sweep", "e.g. lr=0.1,0.3 seed=1..3"),
    "max_parallel": Question("At once", "(all)"),
    "more": Question("Options", "e.g. --retries 2"),
}
# Each of these fields is the option of `computeai run` that has the same name.
_PLAIN_OPTIONS = ("name", "partition", "nodes", "time", "max_parallel")


def _split_field(values: dict[str, str], field: str) -> list[str]:
    try:
        return shlex.split(values[field])
    except ValueError as error:
        raise InputError(f"{FIELDS[field].label}: {error}") from None


def make_spec(values: dict[str, str]) -> JobSpec:
    """Return the job that the fields describe. The Options field overrides the other fields."""
    words = [f"{flag(name)}={values[name].strip()}" for name in _PLAIN_OPTIONS if values[name].strip()]
    gpu_count = values["gpus"].strip()
    if values["gpu_type"]:
        words.append(f"--gpus-per-node={values['gpu_type']}:{gpu_count or 1}")
    elif gpu_count:
        words.append(f"--gpus-per-node={gpu_count}")
    words += [f"--sweep={axis}" for axis in _split_field(values, "sweep")]
    spec = overlay(command_line.parse(words), command_line.parse(_split_field(values, "more")))
    return msgspec.structs.replace(spec, command=_split_field(values, "script") + _split_field(values, "arguments"))


def make_values(spec: JobSpec) -> dict[str, str]:
    """Return the text of each field. Whatever has no field of its own goes into Options."""
    command = spec.command or []
    has_own_field = (*_PLAIN_OPTIONS, "gpus_per_node", "sweep", "command")
    rest = msgspec.structs.replace(spec, **dict.fromkeys(has_own_field))
    values = {name: str(getattr(spec, name) or "") for name in _PLAIN_OPTIONS}
    values |= {
        "script": shlex.join(command[:1]),
        "arguments": shlex.join(command[1:]),
        "gpu_type": "",
        "gpus": "",
        "sweep": shlex.join(spec.sweep or []),
        "more": shlex.join(command_line.spell(rest)),
    }
    if spec.gpus_per_node:
        gpus = parse_gpus(spec.gpus_per_node, "")
        values["gpu_type"] = gpus.type or ""
        values["gpus"] = str(gpus.number)
    return values
