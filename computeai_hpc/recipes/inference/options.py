"""What `infer` is told, beside a job's resources."""

import msgspec

from computeai_hpc.errors import InputError
from computeai_hpc.spec.job import flag

_RANGES = {"shards": (1, 1000), "batch_size": (1, 65_536), "max_tokens": (1, 1_000_000), "max_bad": (0, 100)}


class InferenceOptions(msgspec.Struct, frozen=True, kw_only=True):
    """The options as the user typed them. None means that an option was not given."""

    data: str
    columns: list[str] = []
    id_column: str | None = None
    encoding: str | None = None
    shards: int = 1
    batch_size: int | None = None
    max_bad: float = 50
    max_tokens: int | None = None
    system: str | None = None
    trust_remote_code: bool = False

    def check(self) -> None:
        """Raise InputError if a number is out of range."""
        for name, (least, most) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and not least <= value <= most:
                raise InputError(f"{flag(name)} {value} is out of range", f"It must be from {least} to {most:,}.")
