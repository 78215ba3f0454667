"""Locks, bounds and switched-off features. A layer's policy binds every later layer."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from computeai_hpc.cluster.schedulers.factory import make_scheduler
from computeai_hpc.cluster.site.profile import Profile
from computeai_hpc.common.units import MEGABYTE, parse_duration, parse_size
from computeai_hpc.errors import InputError
from computeai_hpc.spec.job import ALTERNATIVES, JobSpec, flag, options, said
from computeai_hpc.spec.plan import Plan
from computeai_hpc.spec.toml import TomlFile

_TIMES = ("time", "total_time", "save_time")
_SIZES = ("mem", "snapshot_max_size", "link_over", "checkpoint_copy_max", "model_copy_max", "archive_max_size")
_COUNTS = ("nodes", "gpus", "cpus_per_task", "retries", "max_attempts", "query_interval")
_FEATURES = ("local", "resubmit")


class Bound(NamedTuple):
    key: str
    is_max: bool
    typed: str
    source: str

    def allows(self, amount: float) -> bool:
        limit = measure(self.key, self.typed)
        return amount <= limit if self.is_max else amount >= limit

    def __str__(self) -> str:
        return f"{self.key} is at {'most' if self.is_max else 'least'} {self.typed}"


def measure(key: str, value: Any) -> float:
    if key in _TIMES:
        return parse_duration(str(value), key)
    return parse_size(str(value), key) if key in _SIZES else float(value)


class Policy:
    def __init__(self) -> None:
        self.locked: dict[str, str] = {}  # each to the file that said so
        self.disabled: dict[str, str] = {}
        self.bounds: list[Bound] = []

    def add(self, file: TomlFile, table: Any) -> None:
        values = file.known(table, ("locked", "disabled", "max", "min"), "policy")
        lockable = [*Profile.__struct_fields__, *options()]
        switchable = [*_FEATURES, *options()]
        for key, known, rules in (("locked", lockable, self.locked), ("disabled", switchable, self.disabled)):
            names = file.convert(key, values.get(key, []), list[str])
            for name in file.known(dict.fromkeys(names), known):
                rules.setdefault(name, str(file.path))
        for side in ("max", "min"):
            for key, value in file.known(values.get(side, {}), (*_TIMES, *_SIZES, *_COUNTS), side).items():
                typed = f"{file.convert(key, value, float):g}" if key in _COUNTS else str(value)
                try:
                    measure(key, typed)
                except InputError as error:
                    raise file.error(key, error.title) from None
                self.bounds.append(Bound(key, side == "max", typed, str(file.path)))

    def lock_on(self, key: str) -> str | None:
        """Locking `mem` must also lock `mem_per_cpu`, or it would lock nothing."""
        groups = [(*group, "gres") if "gpus" in group else group for group in ALTERNATIVES]
        same = next((group for group in groups if key in group), (key,))
        return next((self.locked[name] for name in same if name in self.locked), None)

    def objection(self, key: str, value: Any, current: Any) -> str | None:
        """Why a later layer may not change this setting or option."""
        if value == current:
            return None
        if source := self.lock_on(key):
            return f"{key} is locked{'' if current is None else f' to {current}'} by {source}"
        if key in self.disabled and value is not False:
            return f"{key} is turned off by {self.disabled[key]}"
        if key in Profile.__struct_fields__:
            for bound in self.bounds:
                if bound.key == key and not bound.allows(measure(key, value)):
                    return f"{bound}, by {bound.source}"
        return None

    def check_options(self, spec: JobSpec, defaults: JobSpec) -> None:
        for key, value in said(spec).items():
            if objection := self.objection(key, value, getattr(defaults, key)):
                raise InputError(f"{flag(key)} is not allowed here", f"{objection}.", f"leave out {flag(key)}")

    def ceiling(self, key: str) -> int | None:
        """For values that we choose ourselves, and should not choose so as to be refused."""
        limits = [measure(key, bound.typed) for bound in self.bounds if bound.key == key and bound.is_max]
        return int(min(limits)) if limits else None

    def within(self, key: str, amount: int) -> int:
        """The nearest that is allowed to an amount that we chose."""
        for bound in self.bounds:
            if bound.key == key and not bound.allows(amount):
                amount = int(measure(key, bound.typed))
        return amount

    def bounded(self, profile: Profile) -> Iterator[tuple[Bound, str | float]]:
        """The settings that were out of bounds before the bound was made, as a built-in one may be."""
        for bound in self.bounds:
            now = getattr(profile, bound.key, None)
            if now is not None and not bound.allows(measure(bound.key, now)):
                yield bound, bound.typed if bound.key in _SIZES else float(bound.typed)

    def check_plan(self, plan: Plan) -> None:
        """Bounds apply to what is asked of Slurm, by whichever options it was said."""
        if not make_scheduler(plan.scheduler).has_compute_nodes and "local" in self.disabled:
            detail = f"It is turned off by {self.disabled['local']}."
            raise InputError("jobs may not run without Slurm here", detail, "unset COMPUTEAI_SITE")
        asked, recovery = plan.allocation, plan.recovery
        per_node = {"node": 1, "gpu": asked.gpus_per_node or asked.gpus}
        per_node["cpu"] = (asked.cpus_per_task or 1) * (asked.ranks_per_node or asked.ranks)
        # --mem 0 asks for all that a node has.
        memory = None if asked.memory_mb is None else asked.memory_mb * per_node[asked.memory_per] or float("inf")
        amounts = {
            "time": asked.seconds,
            "total_time": recovery.total_seconds,
            "save_time": recovery.save_seconds,
            "mem": memory and memory * MEGABYTE,
            "nodes": asked.nodes or asked.ranks,
            "gpus": asked.gpus,
            "cpus_per_task": asked.cpus_per_task,
            "retries": recovery.retries,
            "max_attempts": recovery.max_attempts,
        }
        for bound in self.bounds:
            amount = amounts.get(bound.key)
            if amount is not None and not bound.allows(amount):
                raise InputError(
                    f"{flag(bound.key)} is outside this site's bounds",
                    f"{bound}, by {bound.source}.",
                    f"{flag(bound.key)} {bound.typed}",
                )

    def describe(self) -> list[str]:
        return [
            *(f"{key} is locked ({source})" for key, source in self.locked.items()),
            *(f"{key} is turned off ({source})" for key, source in self.disabled.items()),
            *(f"{bound} ({bound.source})" for bound in self.bounds),
        ]
