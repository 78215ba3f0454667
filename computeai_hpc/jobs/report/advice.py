"""What to do otherwise next time. Advice needs a clear gain, and leaves wide margins. Pure."""

import math

from computeai_hpc.common.units import format_duration, format_size, plural
from computeai_hpc.jobs.report import loader_advice
from computeai_hpc.jobs.report.evidence import Evidence, Room
from computeai_hpc.jobs.report.options import GIGABYTE, Advice, format_memory, size_memory

_MOST_PIECES = 3
_SHORTEST_RUN = 10
_SHORTEST_RUN_BY_DEFAULT = 300  # A trial that leaves the limit to its default has not asked for too much.
_MEMORY_MARGIN = 1.5
_LEAST_MEMORY_GAIN = 4 * GIGABYTE
_CPU_MARGIN = 2
_TIME_MARGIN = 1.5
_TIME_MARGIN_FOR_ANY_GPU = 4
_SLOW_START = 300
_LEAST_TIME_GAIN = 3600
_TIME_STEPS = ((3600, 300), (4 * 3600, 1800), (math.inf, 3600))  # Up to each time, a limit is a multiple of this.
_LEAST_REPEATED = 0.15
_MORE_SAVES = 3
_MOST_SAVING = 0.02  # The probe would put off saves that took a larger share of the time.


def advise(evidence: Evidence, room: Room) -> list[Advice]:
    """Return the pieces of advice that are safe to take together, with the most valuable first."""
    gpus = _advise_on_gpus(evidence, room)
    # Each of these two names its own CPUs and memory, and idle GPUs cost more.
    workers = None if gpus else loader_advice.advise(evidence, room)
    pieces = [gpus, workers, _advise_on_saves(evidence, room)]
    # The advice on GPUs names its memory, and may lead to nodes that are slower.
    if not gpus:
        wanted = workers.workers if workers else None
        pieces += [_advise_on_memory(evidence, room, wanted), _advise_on_time(evidence, room)]
    return [piece for piece in pieces if piece][:_MOST_PIECES]


def _has_run_for(evidence: Evidence, seconds: float) -> bool:
    return evidence.whole_seconds is not None and evidence.whole_seconds >= seconds


def _choose_memory(evidence: Evidence, room: Room, workers: int | None = None) -> int | None:
    """Return the bytes that are ample for a node, also with another number of loader workers."""
    needed = evidence.needed_memory
    if needed is None:
        return None
    if workers:
        needed = loader_advice.project_memory(needed, evidence.times.loader_workers or 0, workers)
    return size_memory(needed * _MEMORY_MARGIN + GIGABYTE / 2, room)


def _advise_on_gpus(evidence: Evidence, room: Room) -> Advice | None:
    asked = evidence.asked
    used = evidence.used_gpus
    per_node = asked.gpus_per_node
    if used is None or not per_node or len(used) >= per_node or not _has_run_for(evidence, _SHORTEST_RUN):
        return None
    kept = _keep_the_rest(evidence, room, len(used))
    if kept is None or not room.has_queue or room.policy.lock_on("gpus"):
        return None
    unused = per_node - len(used)
    where = " on each node" if asked.nodes != 1 else ""
    finding = f"{unused} of its {plural(per_node, 'GPU')}{where} did no work and held no data in any sample."
    if not used:
        return Advice(
            kind="gpus",
            title="Ask for no GPU, or make the script use one.",
            evidence=finding,
            options=" ".join(["--gpus 0", *kept]),
        )
    count = f"{asked.gpu_type}:{len(used)}" if asked.gpu_type else len(used)
    option = f"--gpus {count}" if asked.nodes == 1 else f"--nodes {asked.nodes} --gpus-per-node {count}"
    shares_gpus = (asked.ranks_per_node or 0) > len(used)
    return Advice(
        kind="gpus",
        title="Ask for fewer GPUs, or have each rank use cuda:$LOCAL_RANK." if shares_gpus else "Ask for fewer GPUs.",
        evidence=finding,
        options=" ".join([option, *kept]),
        script=None if used[-1] < len(used) else "GPUs that the script numbers from 0",
    )


def _keep_the_rest(evidence: Evidence, room: Room, gpus: int) -> list[str] | None:
    """Return the options that keep enough ranks, CPUs and memory, which would follow the GPUs, or else None."""
    asked = evidence.asked
    if evidence.memory_bound is None:
        return None  # The work ran out of the sampler's sight.
    memory = _choose_memory(evidence, room)
    if evidence.memory_limit:
        memory = size_memory(min(memory or evidence.memory_limit, evidence.memory_limit), room) or memory
    if not asked.ranks_per_node or (memory is None and (evidence.memory_limit or not room.takes_memory)):
        return None
    options = []
    if asked.ranks_per_node != max(gpus, 1):
        options.append(f"--ntasks-per-node {asked.ranks_per_node}")
    if evidence.cpus_per_rank and not room.policy.lock_on("cpus_per_task"):
        share = evidence.cpus_per_rank * gpus // (asked.gpus_per_node or 1)
        needed = math.ceil(_CPU_MARGIN * evidence.peak_cpus / asked.ranks_per_node)
        options.append(f"--cpus-per-task {min(max(share, needed, 1), evidence.cpus_per_rank)}")
    if memory:
        options.append(format_memory(memory))
    return options


def _advise_on_memory(evidence: Evidence, room: Room, workers: int | None) -> Advice | None:
    spec = evidence.spec
    limit = evidence.memory_limit
    # The default is the share that goes with the job's GPUs, so nobody waits for it.
    is_chosen = evidence.asked.memory_mb and (spec.mem or spec.mem_per_cpu or spec.mem_per_gpu)
    size = _choose_memory(evidence, room, workers)
    if not is_chosen or not limit or not size or not _has_run_for(evidence, _SHORTEST_RUN):
        return None
    # A node may get more ranks next time if Slurm spreads them, and more workers if the CPUs follow the node.
    is_repeatable = evidence.asked.ranks_per_node and not evidence.asked.cpus_follow_node
    if not is_repeatable or size > min(limit / 2, limit - _LEAST_MEMORY_GAIN):
        return None
    finding = f"It had {format_size(limit)} on a node, and used at most {format_size(evidence.peak_memory or 0)}."
    if workers:
        finding += " The new size leaves room for the added workers."
    return Advice(kind="memory", title="Ask for less memory.", evidence=finding, options=format_memory(size))


def _may_get_other_gpus(evidence: Evidence, room: Room) -> bool:
    if not evidence.asked.has_gpu or evidence.asked.gpu_type:
        return False
    types = {name for kind in room.nodes for name, _ in kind.gpus}
    # Where Slurm knows no types, only nodes that are all alike are sure to have one.
    return len(types) != 1 or ("" in types and len(room.nodes) > 1)


def _advise_on_time(evidence: Evidence, room: Room) -> Advice | None:
    limit = evidence.time_limit
    seconds = evidence.whole_seconds
    shortest = _SHORTEST_RUN if evidence.spec.time else _SHORTEST_RUN_BY_DEFAULT
    if not limit or not seconds or seconds < shortest or not room.has_queue or room.policy.lock_on("time"):
        return None
    is_any_gpu = _may_get_other_gpus(evidence, room)
    margin = _TIME_MARGIN_FOR_ANY_GPU if is_any_gpu else _TIME_MARGIN
    # The ranks are stopped --save-time before the limit.
    needed = seconds * margin + _SLOW_START + evidence.recovery.save_seconds
    shorter = room.policy.within("time", _round_up_time(max(needed, evidence.asked.min_seconds or 0)))
    if not needed <= shorter <= min(limit / 2, limit - _LEAST_TIME_GAIN):
        return None
    subject = "Its longest task" if evidence.tasks > 1 else "It"
    finding = f"{subject} took {format_duration(seconds)} of its {format_duration(limit)}."
    finding += " A shorter limit fits more gaps in the queue."
    if is_any_gpu:
        finding += " The new one leaves room for a slower type of GPU."
    return Advice(
        kind="time", title="Ask for less time.", evidence=finding, options=f"--time {format_duration(shorter)}"
    )


def _round_up_time(seconds: float) -> int:
    step = next(step for longest, step in _TIME_STEPS if seconds <= longest)
    return math.ceil(seconds / step) * step


def _advise_on_saves(evidence: Evidence, room: Room) -> Advice | None:
    """Advise on --save-every, which governs only the saves that the probe makes of a library's training loop."""
    times = evidence.times
    repeated = times.time.repeated or 0.0
    interval = evidence.checkpoints.save_every
    shorter = interval // _MORE_SAVES // 60 * 60
    if not evidence.is_saved_by_probe or not shorter or room.policy.lock_on("save_every"):
        return None
    # Work of less than the new interval would be lost just the same.
    if repeated < max(_LEAST_REPEATED * times.allocated, shorter * evidence.tasks):
        return None
    if _MORE_SAVES * (times.time.checkpoint or 0.0) > _MOST_SAVING * times.allocated:
        return None
    share = repeated / times.allocated
    return Advice(
        kind="repeated",
        title="Save more often.",
        evidence=f"With a save every {format_duration(interval)}, it repeated work for {share:.0%} of its time.",
        options=f"--save-every {format_duration(shorter)}",
    )
