"""Between the form's fields and a JobSpec."""

import shlex
from typing import NamedTuple

import msgspec

from computeai_hpc.common.units import parse_gpus
from computeai_hpc.errors import InputError
from computeai_hpc.spec import command_line
from computeai_hpc.spec.job import JobSpec, flag, overlay


class Field(NamedTuple):
    label: str
    hint: str = ""


FIELDS = {
    "script": Field("Script", "^O picks one"),
    "arguments": Field("Arguments", "e.g. --epochs 90"),
    "name": Field("Name", "(made up)"),
    "partition": Field("Partition"),
    "gpu_type": Field("GPU type"),
    "gpus": Field("GPUs/node", "(none)"),
    "nodes": Field("Nodes", "(1)"),
    "time": Field("Time", "e.g. 4h"),
    "sweep": Field("Sweep", "e.g. lr=0.1,0.3 seed=1..3"),
    "max_parallel": Field("At once", "(all)"),
    "more": Field("Options", "e.g. --retries 2"),
}
_AS_TYPED = ("name", "partition", "nodes", "time", "max_parallel")


def _words(values: dict[str, str], field: str) -> list[str]:
    try:
        return shlex.split(values[field])
    except ValueError as error:
        raise InputError(f"{FIELDS[field].label}: {error}") from None


def to_spec(values: dict[str, str]) -> JobSpec:
    words = [f"{flag(name)}={values[name].strip()}" for name in _AS_TYPED if values[name].strip()]
    if count := values["gpus"].strip() or "1" * bool(values["gpu_type"]):
        words.append(f"--gpus-per-node={values['gpu_type']}{':' * bool(values['gpu_type'])}{count}")
    words += [f"--sweep={axis}" for axis in _words(values, "sweep")]
    spec = overlay(command_line.parse(words), command_line.parse(_words(values, "more")))
    return msgspec.structs.replace(spec, command=_words(values, "script") + _words(values, "arguments"))


def from_spec(spec: JobSpec) -> dict[str, str]:
    gpus, command = parse_gpus(spec.gpus_per_node, "") if spec.gpus_per_node else None, spec.command or []
    cleared = dict.fromkeys((*_AS_TYPED, "gpus_per_node", "sweep", "command"))
    return {name: str(getattr(spec, name) or "") for name in _AS_TYPED} | {
        "script": shlex.join(command[:1]),
        "arguments": shlex.join(command[1:]),
        "gpu_type": gpus.type or "" if gpus else "",
        "gpus": str(gpus.number) if gpus else "",
        "sweep": shlex.join(spec.sweep or []),
        "more": shlex.join(command_line.spell(msgspec.structs.replace(spec, **cleared))),
    }
