"""Plan --time-min, with which Slurm may start a job in a gap that is shorter than its --time."""

from msgspec.structs import replace

from computeai_hpc.cluster.schedulers.slurm.directives import parse_flag
from computeai_hpc.common.units import format_duration, parse_duration, round_up_to_minutes
from computeai_hpc.errors import InputError
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.spec.plan import Recovery, Resources


def adopt_sbatch_flag(spec: JobSpec) -> JobSpec:
    """Return the spec with `--sbatch=--time-min` as the option itself, so that the job goes on after a short slice."""
    flags = [text for text in spec.sbatch or [] if "--time-min" in text and parse_flag(text)[0] == "time-min"]
    if not flags:
        return spec
    _, value = parse_flag(flags[-1])
    others = [text for text in spec.sbatch or [] if text not in flags]
    return replace(spec, sbatch=others or None, time_min=spec.time_min or value or "")


def choose_minimum(spec: JobSpec, parts: list[Resources], is_typed: bool) -> int | None:
    """Return the seconds of the shortest slice, or None if the job is to run in one piece.

    A minimum that does not suit the job is refused if it `is_typed`. One that comes from the defaults is left out.
    """
    if not spec.time_min:
        return None
    minimum = parse_duration(spec.time_min, "--time-min")
    refusal = _find_refusal(spec, minimum, parts)
    limit = parts[0].seconds
    needs_slices = limit is not None and read_whole_time(spec, limit) > limit
    if refusal and (is_typed or needs_slices):
        raise refusal
    if refusal or limit is None:
        return None
    minimum = min(round_up_to_minutes(minimum), limit)
    return minimum if minimum < read_whole_time(spec, limit) else None


def read_whole_time(spec: JobSpec, limit: int) -> int:
    """Return the job's --time, which is longer than the `limit` of one slice if no partition allows so much."""
    return parse_duration(spec.time, "--time") if spec.time else limit


def _find_refusal(spec: JobSpec, minimum: int, parts: list[Resources]) -> InputError | None:
    if len(parts) > 1:
        return InputError(
            "--time-min cannot be used for roles with different resources",
            "Slurm gives each part of a heterogeneous job a time limit of its own.",
            "leave out --time-min, or go on in fixed slices with --time and --total-time",
        )
    limit = parts[0].seconds
    if limit is None:
        return InputError("--time-min needs a time limit to shorten", fix="add --time")
    if minimum <= limit:
        return None
    is_cut_by_partition = read_whole_time(spec, limit) > limit
    whose = "the partition's" if is_cut_by_partition else "the job's"
    return InputError(
        f"--time-min {spec.time_min} is over {whose} time limit of {format_duration(limit)}",
        "It is the shortest slice of --time that the job will take. As in sbatch, a bare number is minutes.",
        f"--time-min {format_duration(round_up_to_minutes(limit // 4 or 1))}",
    )


def list_notes(spec: JobSpec, allocation: Resources, recovery: Recovery) -> list[str]:
    """Return a note if the job's slices will not be what its options suggest."""
    limit = allocation.seconds
    if not limit or not allocation.min_seconds:
        return []
    if not recovery.enabled:
        return [f"Recovery is off, so the job ends with its first slice, which may be {spec.time_min}."]
    if read_whole_time(spec, limit) > limit:
        return [f"The partition allows {format_duration(limit)} at a time, so the job gets its {spec.time} in slices."]
    return []
