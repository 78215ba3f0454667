"""From submitit's parameters to a JobSpec."""

import math
import shlex
from collections.abc import Iterable
from typing import Any

import msgspec
from submitit.slurm.slurm import SlurmExecutor

from computeai_hpc.common.units import parse_duration, parse_gpus
from computeai_hpc.errors import InputError, nearest
from computeai_hpc.spec.job import COMMA_LISTS, JobSpec, options, overlay, split_gres

Parameters = dict[str, Any]

_ALIASES = {"name": "job_name", "timeout_min": "time", "tasks_per_node": "ntasks_per_node", "num_gpus": "gpus_per_node"}
_DEFAULTS = {"time": 5, "ntasks_per_node": 1, "in_place": True}  # A job then runs as it would under submitit.
_SBATCH_FLAGS = ("comment", "exclude", "mail_type", "mail_user", "nodelist", "dependency", "exclusive", "wckey")
# These options of `computeai run` make no sense for a function. All the others are parameters too.
_ONLY_FOR_SCRIPTS = {"sweep", "sweep_file", "encoding", "array", "launcher", "ntasks", "resume_args", "python"}
_ONLY_FOR_SCRIPTS |= {"from_", "overwrite", "trials", "sweep_seed", "sampler", "stop_early", "stop_after", "budget"}
_KNOWN = {*SlurmExecutor._valid_parameters(), *(options().keys() - _ONLY_FOR_SCRIPTS), *_ALIASES, "mem_gb"}


def normalise(given: Parameters) -> Parameters:
    """Return the parameters under SlurmExecutor's names, without those that are for other executors."""
    found = {}
    # As in AutoExecutor, a prefixed name wins, so those come last.
    for key in sorted(given, key=lambda key: (key.startswith("computeai_"), key.startswith("slurm_"))):
        value = given[key]
        if value is None or value == "" or key.startswith(("local_", "debug_")):
            continue
        name = key.removeprefix("slurm_").removeprefix("computeai_")
        if name not in _KNOWN:
            meant = nearest(name, _KNOWN)
            hint = f" Did you mean {meant!r}?" if meant else ""
            raise ValueError(f"Unknown parameter {key!r}.{hint}")
        if name == "mem_gb":
            found["mem"] = f"{int(value * 1024)}M"
        else:
            found[_ALIASES.get(name, name)] = value
    return found


def to_spec(parameters: Parameters, slices: int) -> JobSpec:
    """Return the spec for normalised parameters. The function may run through `slices` time limits."""
    additional = _read_additional_parameters(parameters)
    values: Parameters = _DEFAULTS | parameters | additional
    if "setup" in values:
        # submitit runs these lines once, before srun.
        values["setup_once"] = values.pop("setup")
    _translate_gpus_per_task(values)
    _translate_cpus_per_gpu(values)
    _translate_times(values, slices)
    sbatch_flags = _make_sbatch_flags(values, [*_SBATCH_FLAGS, *additional])
    srun_flags = _make_srun_flags(values.get("srun_args", []))
    own_options = {name: _convert(name, value) for name, value in values.items() if name in options()}
    return overlay(JobSpec(sbatch=sbatch_flags or None, srun=srun_flags or None), JobSpec(**own_options))


def _read_additional_parameters(parameters: Parameters) -> Parameters:
    given = parameters.get("additional_parameters", {})
    additional = {name.replace("-", "_"): value for name, value in given.items()}
    if additional.get("export") == "ALL":
        del additional["export"]  # Every job exports all variables anyway.
    return additional


def _translate_gpus_per_task(values: Parameters) -> None:
    """Ask for the GPUs by the node instead, and leave it to the worker to give each task its own."""
    per_task = values.pop("gpus_per_task", None)
    if not per_task:
        return
    gpus = parse_gpus(str(per_task), "gpus_per_task")
    values["gpus_per_node"] = gpus._replace(number=gpus.number * int(values["ntasks_per_node"]))
    values["env"] = {"COMPUTEAI_GPUS_PER_TASK": str(gpus.number)} | values.get("env", {})


def _translate_cpus_per_gpu(values: Parameters) -> None:
    """Ask for the CPUs by the task instead."""
    per_gpu = values.pop("cpus_per_gpu", None)
    if not per_gpu:
        return
    tasks = int(values["ntasks_per_node"])
    gpus = values.get("gpus_per_node") or split_gres(values.get("gres", ""))[0]
    if not gpus and "gpus" in values:
        # These GPUs are counted over the whole job.
        gpus = values["gpus"]
        tasks *= int(values.get("nodes", 1))
    elif not gpus:
        gpus = 1
    count = parse_gpus(str(gpus), "gpus_per_node").number
    values.setdefault("cpus_per_task", max(1, int(per_gpu) * count // tasks))


def _translate_times(values: Parameters, slices: int) -> None:
    """Round the time limit up to minutes, and derive the time to save and the total time from it."""
    if isinstance(values["time"], float):
        values["time"] = math.ceil(values["time"])
    seconds = parse_duration(str(values["time"]), "timeout_min")
    shortest = parse_duration(str(values["time_min"]), "time_min") if values.get("time_min") else seconds
    if 0 < values.get("signal_delay_s", 0) < min(seconds, shortest):
        values.setdefault("save_time", f"{values['signal_delay_s']}s")
    if slices > 1 and values.get("requeue") is not False:
        values.setdefault("total_time", f"{slices * seconds}s")


def _make_sbatch_flags(values: Parameters, names: Iterable[str]) -> list[str]:
    """Return flags for those of these parameters that are set, and that `computeai run` has no option for."""
    flags = []
    for name in dict.fromkeys(names):
        value = values.get(name, False)
        if value is False or name in options() or name == "job_name":
            continue
        flag = f"--{name.replace('_', '-')}"
        flags.append(flag if value is True else f"{flag}={value}")
    return flags


def _make_srun_flags(srun_args: list[str]) -> list[str]:
    """Return each flag as one word, so that ["--cpu-bind", "none"] becomes ["--cpu-bind=none"]."""
    flags: list[str] = []
    for text in srun_args:
        for word in shlex.split(text):
            if flags and not word.startswith("-"):
                flags[-1] += f"={word}"
            else:
                flags.append(word)
    return flags


def _convert(name: str, value: Any) -> Any:
    """Return a parameter's value as the type that its option has."""
    kind = options()[name][0]
    plain = value
    if name in COMMA_LISTS and isinstance(value, list | tuple):
        plain = ",".join(map(str, value))
    elif kind == str | None and not isinstance(value, str):
        plain = str(value)
    elif kind == list[str] | None and isinstance(value, str):
        plain = [value]
    try:
        return msgspec.convert(plain, kind, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"the parameter {name}={value!r} has the wrong kind of value", f"{error}.") from None
