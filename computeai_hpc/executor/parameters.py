"""From submitit's parameters to a JobSpec."""

import math
import shlex
from typing import Any

import msgspec
from submitit.slurm.slurm import SlurmExecutor

from computeai_hpc.common.units import parse_duration, parse_gpus
from computeai_hpc.errors import InputError, nearest
from computeai_hpc.spec.job import JobSpec, options, overlay, split_gres

_ALIASES = {"name": "job_name", "timeout_min": "time", "tasks_per_node": "ntasks_per_node", "num_gpus": "gpus_per_node"}
_SBATCH_FLAGS = ("comment", "exclude", "mail_type", "mail_user", "nodelist", "dependency", "exclusive", "wckey")
_SLURM = SlurmExecutor._valid_parameters()
# The options of `computeai run` that make sense here, and that submitit has no name for.
_ONLY_FOR_SCRIPTS = {"sweep", "sweep_file", "encoding", "array", "launcher", "ntasks", "resume_args", "python"}
OWN = options().keys() - _SLURM - _ONLY_FOR_SCRIPTS - {"name"}
_KNOWN = {*_SLURM, *OWN, "mem_gb", *_ALIASES}


def normalised(given: dict[str, Any]) -> dict[str, Any]:
    """Under SlurmExecutor's names. As in AutoExecutor, a prefixed name wins, and other executors' are passed over."""
    found = {}
    for key in sorted(given, key=lambda key: (key.startswith("computeai_"), key.startswith("slurm_"))):
        name, value = key.removeprefix("slurm_").removeprefix("computeai_"), given[key]
        if value is None or value == "" or key.startswith(("local_", "debug_")):
            continue
        if name not in _KNOWN:
            meant = nearest(name, _KNOWN)
            raise ValueError(f"Unknown parameter {key!r}." + (f" Did you mean {meant!r}?" if meant else ""))
        found["mem" if name == "mem_gb" else _ALIASES.get(name, name)] = (
            f"{int(value * 1024)}M" if name == "mem_gb" else value
        )
    return found


def _typed(name: str, value: Any) -> Any:
    kind = options()[name][0]
    text_wanted = kind == str | None and not isinstance(value, str)
    listed = [value] if isinstance(value, str) and kind == list[str] | None else value
    try:
        return msgspec.convert(str(value) if text_wanted else listed, kind, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"the parameter {name}={value!r} has the wrong kind of value", f"{error}.") from None


def to_spec(parameters: dict[str, Any], slices: int) -> JobSpec:
    """`slices` is how many time limits the function may run through."""
    extra = {name.replace("-", "_"): value for name, value in parameters.get("additional_parameters", {}).items()}
    if extra.get("export") == "ALL":  # as it is anyway
        del extra["export"]
    values: dict[str, Any] = {"time": 5, "ntasks_per_node": 1, "in_place": True} | parameters | extra
    if isinstance(values["time"], float):
        values["time"] = math.ceil(values["time"])
    if "setup" in values:  # submitit runs these lines once, before srun.
        values["setup_once"] = values.pop("setup")
    ranks = int(values["ntasks_per_node"])
    if per_task := values.pop("gpus_per_task", None):
        gpus = parse_gpus(str(per_task), "gpus_per_task")
        values["gpus_per_node"] = gpus._replace(number=gpus.number * ranks)
        values["env"] = {"COMPUTEAI_GPUS_PER_TASK": str(gpus.number)} | values.get("env", {})
    if per_gpu := values.pop("cpus_per_gpu", None):
        on_node = values.get("gpus_per_node") or split_gres(values.get("gres", ""))[0]
        count = parse_gpus(str(on_node or values.get("gpus", 1)), "gpus_per_node").number
        sharing = ranks * (int(values.get("nodes", 1)) if "gpus" in values and not on_node else 1)
        values.setdefault("cpus_per_task", max(1, int(per_gpu) * count // sharing))
    seconds = parse_duration(str(values["time"]), "timeout_min")
    if 0 < values.get("signal_delay_s", 0) < seconds:
        values.setdefault("save_time", f"{values['signal_delay_s']}s")
    if slices > 1 and values.get("requeue") is not False:
        values.setdefault("total_time", f"{slices * seconds}s")
    flags = {name: values[name] for name in (*_SBATCH_FLAGS, *extra) if name in values and name not in options()}
    passed = JobSpec(
        sbatch=[
            f"--{n.replace('_', '-')}{'' if v is True else f'={v}'}"
            for n, v in flags.items()
            if v is not False and n != "job_name"
        ]
        or None,
        srun=_joined([word for text in values.get("srun_args", []) for word in shlex.split(text)]) or None,
    )
    return overlay(
        passed, JobSpec(**{name: _typed(name, value) for name, value in values.items() if name in options()})
    )


def _joined(words: list[str]) -> list[str]:
    """["--cpu-bind", "none"] is one flag."""
    flags: list[str] = []
    for word in words:
        if flags and not word.startswith("-"):
            flags[-1] += f"={word}"
        else:
            flags.append(word)
    return flags
