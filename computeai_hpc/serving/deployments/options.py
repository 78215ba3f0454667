"""What `serve` and `deployments update` are told, beside a job's resources."""

import re

import msgspec

from computeai_hpc.common.units import parse_size
from computeai_hpc.errors import InputError
from computeai_hpc.spec.job import flag
from computeai_hpc.storage.deployments.records import Batching
from computeai_hpc.storage.versions.records import Repricing

LARGEST_EXAMPLE = 2**23
_RANGES = {"replicas": (1, 64), "max_batch_size": (0, 65_536), "instances": (1, 64)}
_MICROSECONDS_IN = {"s": 10**6, "ms": 10**3, "us": 1, "µs": 1}
_LONGEST_DELAY = 10 * _MICROSECONDS_IN["s"]
_LARGEST_REQUEST = 2**30  # gRPC carries no more than 2 GB


class ServeOptions(msgspec.Struct, frozen=True, kw_only=True):
    """The options as the user typed them. None means that an option was not given."""

    replicas: int | None = None
    max_batch_size: int | None = None
    queue_delay: str | None = None
    instances: int | None = None
    idle_timeout: str | None = None
    max_request_size: str | None = None
    tls: bool | None = None
    example: tuple[str, bytes] | None = None
    engine: str | None = None
    arguments: list[str] = []  # for the engine; or, with `health`, the command
    health: str | None = None
    host_network: bool = False
    price: Repricing = Repricing()

    def without_job_options(self) -> "ServeOptions":
        """Return only the options that are about the model, and not about its job or its gateway."""
        return msgspec.structs.replace(self, replicas=None, idle_timeout=None, max_request_size=None, tls=None)

    def check(self) -> None:
        """Raise InputError if a price, the example or a count is out of range."""
        self.price.over()
        if self.example and len(self.example[1]) > LARGEST_EXAMPLE:
            raise InputError("--example is over 8 MB", fix="a file with one example")
        for name, (least, most) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and not least <= value <= most:
                raise InputError(f"{flag(name)} {value} is out of range", f"It must be from {least} to {most:,}.")

    def batching(self, before: Batching) -> Batching:
        """Return the earlier batching, changed by whichever of its options are given."""
        self.check()
        delay = before.queue_delay_microseconds if self.queue_delay is None else _parse_microseconds(self.queue_delay)
        size = before.max_batch_size if self.max_batch_size is None else self.max_batch_size
        return Batching(
            max_batch_size=size, queue_delay_microseconds=delay, instances=self.instances or before.instances
        )

    def request_limit(self) -> int:
        """Return the size of the largest request, in bytes."""
        size = parse_size("64M" if self.max_request_size is None else self.max_request_size, "--max-request-size")
        if not 2**10 <= size <= _LARGEST_REQUEST:
            raise InputError(f"--max-request-size {self.max_request_size} is out of range", "It must be from 1K to 1G.")
        return size


def _parse_microseconds(text: str) -> int:
    typed = text.strip().lower()
    if typed == "0":
        return 0
    if found := re.fullmatch(r"(\d{1,8}(?:\.\d{1,6})?)\s*([uµm]?s)", typed):
        delay = round(float(found[1]) * _MICROSECONDS_IN[found[2]])
        if delay <= _LONGEST_DELAY:
            return delay
    detail = "A delay needs a unit (us, ms or s), and is at most 10s."
    raise InputError(f'--queue-delay "{text}" cannot be used', detail, "--queue-delay 2ms")
