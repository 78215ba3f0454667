"""JobSpec: what a user asks for. Its fields are the options of `run` and the keys of job.toml."""

import re
from typing import Annotated, Any, NamedTuple

import msgspec

from computeai_hpc.errors import InputError
from computeai_hpc.spec import launchers
from computeai_hpc.spec.roles import Role


class Flag(NamedTuple):
    """How a field of JobSpec appears on the command line."""

    metavar: str
    help: str
    short: str | None = None
    least: int = 1  # This is the smallest value of a whole number.


Text = str | None
Count = int | None
Switch = bool | None
Texts = list[str] | None


class JobSpec(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Values are kept as typed. None means "not set", so that specs can be laid over one another."""

    command: Texts = None
    roles: list[Role] | None = None
    name: Annotated[Text, Flag("NAME", "Unique in your workspace. Default: a made-up one.", "-J")] = None

    project: Annotated[Text, Flag("NAME", "Project to charge. Default: that of `projects use`.")] = None
    flavor: Annotated[Text, Flag("NAME", "A preset of resources for each node: see `computeai flavors`.")] = None
    nodes: Annotated[Count, Flag("N", "Number of nodes.", "-N")] = None
    gpus: Annotated[Text, Flag("[TYPE:]N", "GPUs in total.", "-G")] = None
    gpus_per_node: Annotated[Text, Flag("[TYPE:]N", "GPUs on each node.")] = None
    gpu_types: Annotated[Text, Flag("A,B", "Start on whichever of these types of GPU is free first.")] = None
    gres: Annotated[Text, Flag("LIST", "Generic resources on each node, as in sbatch.")] = None
    ntasks: Annotated[Count, Flag("N", "Ranks in total.", "-n")] = None
    ntasks_per_node: Annotated[Count, Flag("N", "Ranks on each node. Default: one per GPU.")] = None
    cpus_per_task: Annotated[Count, Flag("N", "CPUs for each rank. Default: the GPUs' share.", "-c")] = None
    mem: Annotated[Text, Flag("SIZE", "Memory on each node. Default: the GPUs' share.")] = None
    mem_per_cpu: Annotated[Text, Flag("SIZE", "Memory for each CPU.")] = None
    mem_per_gpu: Annotated[Text, Flag("SIZE", "Memory for each GPU.")] = None
    time: Annotated[Text, Flag("TIME", "Limit of one attempt: 90m, 2h, 3d or [D-]HH:MM:SS.", "-t")] = None
    time_min: Annotated[Text, Flag("TIME", "Start in a gap this short, and go on in slices up to --time.")] = None
    clusters: Annotated[Text, Flag("NAME", "Cluster behind this login, or several with commas.", "-M")] = None
    partition: Annotated[Text, Flag("NAME", "Partition, or several with commas for the first free.", "-p")] = None
    account: Annotated[Text, Flag("NAME", "Account to charge.", "-A")] = None
    qos: Annotated[Text, Flag("NAME", "Quality of service.", "-q")] = None
    constraint: Annotated[Text, Flag("FEATURES", "Features that the nodes must have.", "-C")] = None
    sbatch: Annotated[Texts, Flag("--FLAG=VALUE", "Any other sbatch flag. Repeatable.")] = None
    srun: Annotated[Texts, Flag("--FLAG=VALUE", "A flag for the srun that starts the ranks. Repeatable.")] = None
    launcher: Annotated[Text, Flag("NAME", launchers.describe_choices())] = None
    end_after: Annotated[Text, Flag("N|ROLE", "Complete once so many ranks, or this role's, have succeeded.")] = None

    sweep: Annotated[Texts, Flag("NAME=A,B|1..5", "A task for each value. Several make a grid.")] = None
    sweep_file: Annotated[Text, Flag("FILE", "A task for each row of a CSV or JSON lines file.")] = None
    encoding: Annotated[Text, Flag("NAME", "Encoding of a sweep file that is not UTF-8, such as cp1252.")] = None
    array: Annotated[Text, Flag("INDEXES", "A task for each index, as in sbatch: 0-9%2.", "-a")] = None
    max_parallel: Annotated[Count, Flag("N", "Run at most this many tasks at once.")] = None
    pack: Annotated[Count, Flag("N", "Run this many tasks in turn in each Slurm job.")] = None
    tasks_per_gpu: Annotated[Count, Flag("N", "Run this many tasks side by side on each GPU.")] = None
    after: Annotated[Texts, Flag("JOB", "Start once this job or task has completed. Repeatable.")] = None

    trials: Annotated[Count, Flag("N", "Draw N tasks from each --sweep, which may be log:A..B or uniform:A..B.")] = None
    sweep_seed: Annotated[Count, Flag("N", "The seed of those draws. Default: 0.", least=0)] = None
    sampler: Annotated[Text, Flag("NAME", "random, or Optuna's tpe or gp, which learn. Default: random.")] = None
    goal: Annotated[Text, Flag("METRIC[:min|:max]", "The metric that says which task and checkpoint is best.")] = None
    stop_early: Annotated[Switch, Flag("", "Stop the tasks that fall behind on the goal.")] = None
    stop_after: Annotated[Count, Flag("N", "Stop early, but only after N measurements of the goal.")] = None
    budget: Annotated[Text, Flag("HOURS", "Stop the sweep before it has used so many GPU hours.")] = None

    python: Annotated[Text, Flag("PATH", "Python to run. Default: the one active now.")] = None
    conda: Annotated[Text, Flag("ENV", "Conda environment to activate, by name or path.")] = None
    module: Annotated[Texts, Flag("NAME", "Module to load. Repeatable.")] = None
    setup: Annotated[Texts, Flag("LINE", "Shell line to run before the command. Repeatable.")] = None
    setup_once: Annotated[Texts, Flag("LINE", "Shell line to run once, before all ranks. Repeatable.")] = None
    teardown: Annotated[Texts, Flag("LINE", "Shell line to run once, after all ranks. Repeatable.")] = None
    env: Annotated[dict[str, str] | None, Flag("K=V", "Variable to set. Repeatable.")] = None
    image: Annotated[Text, Flag("IMAGE", "Run in a container: a Docker reference, a SIF or a folder.")] = None
    registry_auth: Annotated[Text, Flag("FILE", "The login for a private registry.")] = None
    map_path: Annotated[Texts, Flag("URI=PATH", "Folder that stands for a URI, such as hdfs://. Repeatable.")] = None
    pai_variables: Annotated[Switch, Flag("", "Set OpenPAI's PAI_* variables.")] = None
    link: Annotated[Texts, Flag("PATH", "Link this, rather than copy it or leave it out. Repeatable.")] = None
    in_place: Annotated[Switch, Flag("", "Run in this folder, not in a frozen copy.")] = None
    check: Annotated[Switch, Flag("", "Refuse a script that cannot compile or import. Default: on.")] = None

    data: Annotated[Texts, Flag("NAME[@VERSION]", "A dataset, pinned for every attempt. Repeatable.")] = None
    model: Annotated[Texts, Flag("NAME[@VERSION]", "A model to start from, pinned; it is in $MODEL_PATH.")] = None
    local_copy: Annotated[Switch, Flag("", "Copy the datasets of --data to each node's own disk first.")] = None
    register: Annotated[Switch, Flag("", "Register the model when the job completes. Default: on.")] = None

    requeue: Annotated[Switch, Flag("", "Go on after an interruption. Default: on.")] = None
    retries: Annotated[Count, Flag("N", "Go on after this many failures. Default: 0.", least=0)] = None
    total_time: Annotated[Text, Flag("TIME", "Go on past --time, in slices, up to this total.")] = None
    save_time: Annotated[Text, Flag("TIME", "Send SIGTERM this long before the time limit.")] = None
    stall_timeout: Annotated[Text, Flag("TIME", "Fail after this long with no sign of progress.")] = None
    max_attempts: Annotated[Count, Flag("N", "Cap on attempts of any kind. Default: 100.")] = None
    probe: Annotated[Switch, Flag("", "Observe the script's saves and loads, and resume it. Default: on.")] = None
    save_every: Annotated[Text, Flag("TIME", "Save Lightning, the Trainer or Keras this often. Default: 15m.")] = None
    drill: Annotated[Switch, Flag("", "Interrupt the job after its first save, to prove that it resumes.")] = None
    resume_args: Annotated[
        Text, Flag("ARGS", "Appended on resuming; may use {checkpoint}, {epoch} and {next_epoch}.")
    ] = None
    checkpoint_dir: Annotated[Text, Flag("PATH", "Another folder that holds checkpoints.")] = None
    checkpoint_pattern: Annotated[
        Text, Flag("PATTERN", "Checkpoint names, with {epoch}, {step} and *: 'net-{epoch}.bin'.")
    ] = None
    from_: Annotated[Text, Flag("JOB[@EPOCH]", "Start from a copy of this job's checkpoint.")] = None
    overwrite: Annotated[Switch, Flag("", "Let a rerun or a fork save where the first job did.")] = None
    keep_last: Annotated[Count, Flag("N", "Delete all but the newest N checkpoints.")] = None
    keep_best: Annotated[Text, Flag("METRIC[:min|:max]", "Delete all but the best and the newest.")] = None

    @property
    def submit_retries(self) -> int:
        """Return how often to repeat a submit that Slurm does not answer.

        Only an OpenPAI job is submitted again, because its retryCount covers the submit too.
        """
        if not self.is_from_openpai:
            return 0
        return self.retries or 0

    @property
    def is_from_openpai(self) -> bool:
        """Return whether the job follows OpenPAI's rules. --pai-variables marks such a job, also in a saved file."""
        return bool(self.pai_variables)


def options() -> dict[str, tuple[Any, Flag]]:
    """Return each option's type and description, by field name."""
    return {
        name: (hint.__origin__, hint.__metadata__[0])
        for name, hint in JobSpec.__annotations__.items()
        if hasattr(hint, "__metadata__")
    }


def shell_lines(spec: JobSpec) -> list[str]:
    """Return the lines of --setup, --setup-once and --teardown."""
    return [*(spec.setup or []), *(spec.setup_once or []), *(spec.teardown or [])]


def texts_with_placeholders(spec: JobSpec) -> list[str]:
    """Return the texts in which {job.output} and its kind are filled in."""
    texts = [*(spec.command or []), *shell_lines(spec), *(spec.env or {}).values()]
    for role in spec.roles or []:
        texts += [*role.command, role.shell]
    return [*texts, spec.checkpoint_dir or "", spec.resume_args or ""]


def flag(field: str) -> str:
    """Return the option that sets a field, such as --gpus-per-node for gpus_per_node, and --from for from_."""
    return "--" + field.removesuffix("_").replace("_", "-")


def given_fields(spec: JobSpec) -> dict[str, Any]:
    """Return the fields that are set, by name."""
    return {name: value for name, value in msgspec.structs.asdict(spec).items() if value is not None}


# Each group has several ways to say one thing. A later layer that uses any of them replaces them all.
ALTERNATIVES = (
    ("gpus", "gpus_per_node"),
    ("mem", "mem_per_cpu", "mem_per_gpu"),
    ("ntasks", "ntasks_per_node"),
    ("account", "project"),
)
_SET_BY_A_FLAVOR = ("gpus", "gpus_per_node", "gpu_types", "gres", "cpus_per_task", "mem", "mem_per_cpu", "mem_per_gpu")
_TYPE_BEFORE_COUNT = r"^(?:gpu:)?(?!gpu:)[\w.+-]+:(?=\d+$)"
_TYPE_IN_GRES = r"(?<![^,\s])gpu:(?!\d+(?:,|$))[\w.+-]+"
COMMA_LISTS = ("gpu_types", "partition")  # A file or a program may give these as lists.
_ACCUMULATING = ("module", "setup", "setup_once", "teardown", "sbatch", "srun", "link", "data", "map_path")


def overlay(base: JobSpec, top: JobSpec, same_flavor: bool = False) -> JobSpec:
    """Return `base` with what `top` sets. Lists and variables add up.

    A flavor in `top` replaces the resources of `base`, unless `same_flavor` says that they came from that flavor.
    """
    if top.flavor and not same_flavor:
        base = msgspec.structs.replace(base, **dict.fromkeys(_SET_BY_A_FLAVOR))
    base = _drop_replaced_types(base, top)
    values = given_fields(base)
    changes = given_fields(top)
    for group in ALTERNATIVES:
        if not changes.keys().isdisjoint(group):
            values |= dict.fromkeys(group)
    values |= _drop_replaced_gpus(base, top)
    return JobSpec(**values | changes | _add_up(base, top))


def _drop_replaced_types(base: JobSpec, top: JobSpec) -> JobSpec:
    """Return `base` without its type of GPU if `top` has --gpu-types, and the other way round."""
    if top.gpu_types:
        return _without_gpu_type(base)
    if base.gpu_types and _without_gpu_type(top) != top:
        return msgspec.structs.replace(base, gpu_types=None)
    return base


def _without_gpu_type(spec: JobSpec) -> JobSpec:
    return msgspec.structs.replace(
        spec,
        gpus=spec.gpus and re.sub(_TYPE_BEFORE_COUNT, "", spec.gpus),
        gpus_per_node=spec.gpus_per_node and re.sub(_TYPE_BEFORE_COUNT, "", spec.gpus_per_node),
        gres=spec.gres and re.sub(_TYPE_IN_GRES, "gpu", spec.gres),
    )


def _drop_replaced_gpus(base: JobSpec, top: JobSpec) -> dict[str, str | None]:
    """Return the changes by which --gres and the options for GPUs replace one another."""
    changes: dict[str, str | None] = {}
    sets_gpus = top.gpus is not None or top.gpus_per_node is not None
    if sets_gpus and base.gres:
        _, others = split_gres(base.gres)
        changes["gres"] = ",".join(item for item in others if not is_share(item)) or None
    if top.gres and _asks_for_gpu(top.gres):
        changes["gpus"] = None
        changes["gpus_per_node"] = None
    return changes


def _asks_for_gpu(gres: str) -> bool:
    gpus, others = split_gres(gres)
    return bool(gpus) or any(map(is_share, others))


def _add_up(base: JobSpec, top: JobSpec) -> dict[str, Any]:
    """Return the lists and the variables that `top` adds to."""
    sums: dict[str, Any] = {}
    if top.sweep and base.sweep:
        sums["sweep"] = _merge_sweeps(base.sweep, top.sweep)
    for name in _ACCUMULATING:
        later = getattr(top, name)
        if later is not None:
            sums[name] = _merge_lists(getattr(base, name) or [], later)
    if top.env:
        sums["env"] = (base.env or {}) | top.env
    return sums


def _merge_lists(earlier: list[str], later: list[str]) -> list[str]:
    return earlier + [item for item in later if item not in earlier]


def _merge_sweeps(earlier: list[str], later: list[str]) -> list[str]:
    replaced = {text.partition("=")[0] for text in later}
    kept = [text for text in earlier if text.partition("=")[0] not in replaced]
    return kept + later


def is_share(gres: str) -> bool:
    """Return whether an item of --gres asks for a part of a GPU."""
    return gres.split(":")[0] in ("shard", "mps")


def split_gres(gres: str) -> tuple[str | None, list[str]]:
    """Return the GPUs of a --gres list, as --gpus-per-node would say them, and the list's other items."""
    gpus = []
    others = []
    for item in filter(None, map(str.strip, gres.split(","))):
        if item.split(":")[0] == "gpu":
            gpus.append(item)
        else:
            others.append(item)
    if len(gpus) > 1:
        raise InputError(f'--gres "{gres}" asks for GPUs twice', fix=f"--gres {gpus[0]}")
    if not gpus:
        return None, others
    parts = gpus[0].split(":")[1:]
    has_count = bool(parts) and parts[-1].isdigit()
    if not has_count:
        parts.append("1")
    return ":".join(parts), others


def parse_variables(assignments: list[str]) -> dict[str, str]:
    """Read the NAME=VALUE texts of --env."""
    variables = {}
    for assignment in assignments:
        name, equals, value = assignment.partition("=")
        if not equals:
            raise InputError(f'--env "{name}" has no value', fix=f"--env {name}=VALUE")
        variables[name] = value
    return variables


def check(spec: JobSpec) -> None:
    """Refuse what is wrong on any cluster."""
    for name, (_, option) in options().items():
        _check_value(name, option, getattr(spec, name))
    if spec.project and spec.account and spec.project.lower() != spec.account.lower():
        raise InputError("--project and --account both say what to charge", fix="keep one of them")
    for name in spec.env or {}:
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise InputError(f'--env "{name}" is not a variable name', fix="--env NAME=VALUE")
    if spec.name is not None:
        _check_name(spec.name)


def _check_value(name: str, option: Flag, value: object) -> None:
    if type(value) is int and not option.least <= value <= 1_000_000:
        limits = f"It must be from {option.least} to 1,000,000."
        raise InputError(f"{flag(name)} {value} is out of range", limits, f"{flag(name)} 1")
    if value == "":
        raise InputError(f"{flag(name)} is empty", "If the value comes from a shell variable, that may be unset.")


def _check_name(name: str) -> None:
    if name.isdigit() or not re.fullmatch(r"\w[\w.+=@-]{0,63}", name):
        raise InputError(
            f"{name!r} cannot be a job's name",
            "A name has up to 64 letters, digits and . _ + = @ -, and starts with a letter or digit.\n"
            "Digits alone would read as a Slurm id.",
            f"--name {slug(name)}",
        )


def slug(text: str, keep: str = "") -> str:
    """Return a valid name that resembles the text. The characters of `keep` are allowed inside the name."""
    name = re.sub(rf"[^A-Za-z0-9_{keep}]+", "-", text).strip(f"-{keep}")[:48] or "job"
    return f"job-{name}" if name.isdigit() else name
