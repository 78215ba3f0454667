"""Locks, bounds and switched-off features. A layer's policy binds every later layer."""

from typing import Any, NamedTuple

from computeai_hpc.cluster.schedulers.factory import make_scheduler
from computeai_hpc.cluster.site.profile import Profile
from computeai_hpc.common.units import MEGABYTE, parse_duration, parse_size
from computeai_hpc.errors import InputError
from computeai_hpc.spec.job import ALTERNATIVES, JobSpec, flag, given_fields, options
from computeai_hpc.spec.plan import Plan, Resources
from computeai_hpc.spec.toml import TomlFile

_TIMES = ("time", "time_min", "total_time", "save_time")
_TIMES_OR_NEVER = ("gpu_idle_warning", "gpu_idle_timeout")
_SIZES = ("mem", "snapshot_max_size", "link_over", "checkpoint_copy_max", "model_copy_max", "archive_max_size")
_COUNTS = ("nodes", "gpus", "cpus_per_task", "retries", "max_attempts", "query_interval")
_FEATURES = ("local", "resubmit", "partition_lists", "estimates", "update")


class Bound(NamedTuple):
    """A maximum or minimum for one setting or option."""

    key: str
    is_max: bool
    typed: str  # The limit as the file has it, such as 2h.
    source: str

    def allows(self, amount: float) -> bool:
        """Return whether an amount, as `measure` gives it, is within the bound."""
        limit = measure(self.key, self.typed)
        return amount <= limit if self.is_max else amount >= limit

    def __str__(self) -> str:
        return f"{self.key} is at {'most' if self.is_max else 'least'} {self.typed}"


def measure(key: str, value: Any) -> float:
    """Return the value of a setting or option as a number: seconds, bytes, or a count."""
    if key in _TIMES_OR_NEVER and str(value).strip().lower() == "never":
        return float("inf")
    if key in _TIMES or key in _TIMES_OR_NEVER:
        return parse_duration(str(value), key)
    if key in _SIZES:
        return parse_size(str(value), key)
    return float(value)


class Policy:
    """The rules of all the layers so far. No rule is ever taken back."""

    def __init__(self) -> None:
        # These two have each name with the file that first locked or disabled it.
        self.locked: dict[str, str] = {}
        self.disabled: dict[str, str] = {}
        self.bounds: list[Bound] = []

    def add(self, file: TomlFile, table: Any) -> None:
        """Add the rules of a file's [policy] table."""
        values = file.known(table, ("locked", "disabled", "max", "min"), "policy")
        for name in _read_names(file, values, "locked", [*Profile.__struct_fields__, *options()]):
            self.locked.setdefault(name, str(file.path))
        for name in _read_names(file, values, "disabled", [*_FEATURES, *options()]):
            self.disabled.setdefault(name, str(file.path))
        for side in ("max", "min"):
            limits = file.known(values.get(side, {}), (*_TIMES, *_TIMES_OR_NEVER, *_SIZES, *_COUNTS), side)
            for key, value in limits.items():
                self.bounds.append(Bound(key, side == "max", _read_limit(file, key, value), str(file.path)))

    def lock_on(self, key: str) -> str | None:
        """Return the file that locks this key or an alternative to it. A lock on `mem` must hold `mem_per_cpu` too."""
        for name in _list_alternatives(key):
            if name in self.locked:
                return self.locked[name]
        return None

    def objection(self, key: str, value: Any, current: Any) -> str | None:
        """Return why a later layer may not change this setting or option, or None if it may."""
        if value == current:
            return None
        source = self.lock_on(key)
        if source:
            locked = "locked" if current is None else f"locked to {current}"
            return f"{key} is {locked} by {source}"
        if key in self.disabled and value is not False:
            return f"{key} is turned off by {self.disabled[key]}"
        if key == "partition" and "," in str(value) and "partition_lists" in self.disabled:
            return f"lists of partitions are turned off by {self.disabled['partition_lists']}"
        # The bounds on a job's options are checked on its plan.
        if key in Profile.__struct_fields__:
            for bound in self._bounds_on(key):
                if not bound.allows(measure(key, value)):
                    return f"{bound}, by {bound.source}"
        return None

    def check_options(self, spec: JobSpec, defaults: JobSpec) -> None:
        """Refuse an option that is locked or turned off."""
        for key, value in given_fields(spec).items():
            objection = self.objection(key, value, getattr(defaults, key))
            if objection and key == "partition" and not self.objection(key, first := value.split(",")[0], None):
                raise InputError("--partition takes only one name here", f"{objection}.", f"--partition {first}")
            if objection:
                raise InputError(f"{flag(key)} is not allowed here", f"{objection}.", f"leave out {flag(key)}")

    def ceiling(self, key: str) -> int | None:
        """Return the lowest maximum for this key, so that a value which we choose ourselves is never refused."""
        limits = [measure(key, bound.typed) for bound in self._bounds_on(key) if bound.is_max]
        return int(min(limits)) if limits else None

    def within(self, key: str, amount: int) -> int:
        """Return the allowed amount that is nearest to one that we have chosen."""
        for bound in self._bounds_on(key):
            if not bound.allows(amount):
                amount = int(measure(key, bound.typed))
        return amount

    def list_broken_bounds(self, profile: Profile) -> list[tuple[Bound, str | float]]:
        """Return each bound that a setting breaks, with the nearest allowed value.

        Such a setting was made before the bound, as a built-in one is.
        """
        broken: list[tuple[Bound, str | float]] = []
        for bound in self.bounds:
            value = getattr(profile, bound.key, None)
            if value is not None and not bound.allows(measure(bound.key, value)):
                broken.append((bound, float(bound.typed) if bound.key in _COUNTS else bound.typed))
        return broken

    def check_plan(self, plan: Plan) -> None:
        """Refuse a plan that is out of bounds, whichever options have led to its amounts."""
        if not make_scheduler(plan.scheduler).has_compute_nodes and "local" in self.disabled:
            detail = f"Local jobs are turned off by {self.disabled['local']}."
            raise InputError("jobs may not run without Slurm here", detail, "unset COMPUTEAI_SITE")
        amounts = _measure_plan(plan)
        for bound in self.bounds:
            amount = amounts.get(bound.key)
            if amount is not None and not bound.allows(amount):
                raise InputError(
                    f"{flag(bound.key)} is outside this site's bounds",
                    f"{bound}, by {bound.source}.",
                    f"{flag(bound.key)} {bound.typed}",
                )

    def describe(self) -> list[str]:
        """Return a line for each rule, with the file that it comes from."""
        return [
            *(f"{key} is locked ({source})" for key, source in self.locked.items()),
            *(f"{key} is turned off ({source})" for key, source in self.disabled.items()),
            *(f"{bound} ({bound.source})" for bound in self.bounds),
        ]

    def _bounds_on(self, key: str) -> list[Bound]:
        return [bound for bound in self.bounds if bound.key == key]


def _read_names(file: TomlFile, values: dict[str, Any], key: str, known: list[str]) -> list[str]:
    names = file.convert(key, values.get(key, []), list[str])
    return list(file.known(dict.fromkeys(names), known))


def _read_limit(file: TomlFile, key: str, value: Any) -> str:
    typed = f"{file.convert(key, value, float):g}" if key in _COUNTS else str(value)
    try:
        measure(key, typed)
    except InputError as error:
        raise file.error(key, error.title) from None
    return typed


def _list_alternatives(key: str) -> list[str]:
    """Return all the options that say the same thing as this one, itself included."""
    if key == "gpu_types":  # It replaces the type of the others.
        return [key, *_list_alternatives("gpus")]
    for group in ALTERNATIVES:
        names = list(group)
        if "gpus" in names:
            names.append("gres")
        if key in names:
            return names
    return [key]


def _measure_plan(plan: Plan) -> dict[str, float | None]:
    asked = plan.allocation
    recovery = plan.recovery
    return {
        "time": asked.seconds,
        "time_min": asked.min_seconds,
        "total_time": recovery.total_seconds,
        "save_time": recovery.save_seconds,
        "mem": _measure_memory_per_node(asked),
        "nodes": asked.nodes or asked.ranks,
        "gpus": asked.gpus,
        "cpus_per_task": asked.cpus_per_task,
        "retries": recovery.retries,
        "max_attempts": recovery.max_attempts,
    }


def _measure_memory_per_node(asked: Resources) -> float | None:
    if asked.memory_mb is None:
        return None
    cpus_per_rank = asked.cpus_per_task or 1
    ranks_per_node = asked.ranks_per_node or asked.ranks
    units_per_node = {"node": 1, "gpu": asked.gpus_per_node or asked.gpus, "cpu": cpus_per_rank * ranks_per_node}
    megabytes = asked.memory_mb * units_per_node[asked.memory_per]
    # --mem 0 asks for all that a node has.
    return megabytes * MEGABYTE if megabytes else float("inf")
