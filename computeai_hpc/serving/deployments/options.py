"""What `serve` and `deployments update` are told, beside a job's resources."""

import re

import msgspec

from computeai_hpc.common.units import parse_size
from computeai_hpc.errors import InputError
from computeai_hpc.spec.job import flag
from computeai_hpc.storage.deployments.records import Batching
from computeai_hpc.storage.versions.records import Repricing

LARGEST_EXAMPLE = 2**23
_MOST = {"replicas": 64, "max_batch_size": 65_536, "instances": 64}
_LARGEST_REQUEST = 2**30  # gRPC carries no more than 2 GB


class Serving(msgspec.Struct, frozen=True, kw_only=True):
    """As typed. None is "not said"."""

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

    def of_the_model(self) -> "Serving":
        """Return it without the options that are about its job and its gateway."""
        return msgspec.structs.replace(self, replicas=None, idle_timeout=None, max_request_size=None, tls=None)

    def check(self) -> None:
        self.price.over()
        if self.example and len(self.example[1]) > LARGEST_EXAMPLE:
            raise InputError("--example is over 8 MB", fix="a file with one example")
        for name, most in _MOST.items():
            least = int(name != "max_batch_size")
            value = getattr(self, name)
            if value is not None and not least <= value <= most:
                raise InputError(f"{flag(name)} {value} is out of range", f"It must be from {least} to {most:,}.")

    def batching(self, before: Batching) -> Batching:
        self.check()
        delay = before.queue_delay_microseconds if self.queue_delay is None else _microseconds(self.queue_delay)
        size = before.max_batch_size if self.max_batch_size is None else self.max_batch_size
        return Batching(
            max_batch_size=size, queue_delay_microseconds=delay, instances=self.instances or before.instances
        )

    def request_limit(self) -> int:
        size = parse_size("64M" if self.max_request_size is None else self.max_request_size, "--max-request-size")
        if not 2**10 <= size <= _LARGEST_REQUEST:
            raise InputError(f"--max-request-size {self.max_request_size} is out of range", "It must be from 1K to 1G.")
        return size


def _microseconds(text: str) -> int:
    found = re.fullmatch(r"0|(\d{1,8}(?:\.\d{1,6})?)\s*([uµm]?)s", text.strip().lower())
    delay = found and round(float(found[1] or 0) * {"": 10**6, "m": 10**3}.get(found[2], 1))
    if delay is None or delay > 10**7:
        raise InputError(
            f'--queue-delay "{text}" cannot be used',
            "It has a unit, us, ms or s, and is at most 10s.",
            "--queue-delay 2ms",
        )
    return delay
