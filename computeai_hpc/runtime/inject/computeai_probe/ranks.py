"""Let the ranks of a training loop agree, through the process group that the script has made."""

from __future__ import annotations

import sys
from typing import Any


class Ranks:
    def __init__(self, device: Any = None) -> None:
        self._device = device
        self._distributed: Any = sys.modules.get("torch.distributed")
        self.count = 1
        self.rank = 0
        if self._distributed and self._distributed.is_available() and self._distributed.is_initialized():
            self.count = self._distributed.get_world_size()
            self.rank = self._distributed.get_rank()

    def largest(self, *numbers: int) -> list[int]:
        """Return the largest value that any rank has for each number."""
        if self.count == 1:
            return list(numbers)
        tensor = sys.modules["torch"].tensor([int(number) for number in numbers], device=self._device)
        self._distributed.all_reduce(tensor, op=self._distributed.ReduceOp.MAX)
        return list(tensor.tolist())

    def any(self, flag: bool) -> bool:
        """Return whether the flag is true on any rank."""
        return bool(self.largest(flag)[0])

    def broadcast(self, value: Any) -> Any:
        """Return rank 0's value."""
        values = [value]
        if self.count > 1:
            self._distributed.broadcast_object_list(values, src=0)
        return values[0]
