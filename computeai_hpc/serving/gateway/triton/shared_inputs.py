"""Hand large binary inputs to Triton in shared memory, since reading them from a socket is most of its work."""

import math
import os
import secrets
from pathlib import Path

import msgspec

from computeai_hpc.common import log
from computeai_hpc.serving.gateway.http.connections import ConnectionPool, HttpResponse
from computeai_hpc.serving.gateway.triton.inputs import InputTensor, JsonInference, read_json_request

_SMALLEST_BYTES = 2**16  # Less data than this passes a socket as quickly.
_LONGEST_JSON = 2**12
_BLOCK_BYTES = 2**17
_BLOCKS = 1024  # Only the blocks that have been used take memory.
_FREE = b"\0"
_TAKEN = b"\1"


class SharedInputs:
    """A region that only the gateway and Triton have open, in which each request under way has blocks of its own.

    The gateway refuses callers who name any region, and this one's name is also a secret.
    """

    def __init__(self, pool: ConnectionPool) -> None:
        self._pool = pool
        self._name = secrets.token_hex(16)
        self._descriptor: int | None = None
        self._blocks = bytearray(_FREE * _BLOCKS)

    async def open(self, shm_folder: Path, file_name: str) -> None:
        """Make the region in Triton's /dev/shm, and register it. If that fails, every request takes the socket."""
        path = shm_folder / file_name
        size = _BLOCKS * _BLOCK_BYTES
        with log.on_error("large inputs cannot be passed in shared memory", OSError):
            self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
            try:
                os.ftruncate(self._descriptor, size)
                region = msgspec.json.encode({"key": f"/{file_name}", "offset": 0, "byte_size": size})
                target = f"/v2/systemsharedmemory/region/{self._name}/register".encode()
                answer = await self._pool.send(b"POST", target, b"", region)
                if answer.status != 200:
                    raise ConnectionError(f"Triton answers {answer.status}")
            except OSError:
                self.close()
                raise
            finally:
                path.unlink()

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    async def send(self, target: bytes, headers: bytes, body: list[bytes], json_length: int) -> HttpResponse | None:
        """Send an inference request that has been checked. Return None if it must take the socket instead."""
        size = sum(map(len, body)) - json_length
        if size < _SMALLEST_BYTES or json_length > min(_LONGEST_JSON, len(body[0])):
            return None
        request, tensors = read_json_request(memoryview(body[0])[:json_length])
        if not all(tensor.size for tensor in tensors):
            return None
        count = math.ceil(size / _BLOCK_BYTES)
        first = self._blocks.find(_FREE * count)
        offset = first * _BLOCK_BYTES
        data: list[bytes | memoryview] = [memoryview(body[0])[json_length:], *body[1:]]
        if first < 0 or self._write(data, offset) < size:
            return None
        self._blocks[first : first + count] = _TAKEN * count
        try:
            return await self._pool.send(b"POST", target, headers, self._point_at(request, tensors, offset))
        finally:
            self._blocks[first : first + count] = _FREE * count

    def _write(self, data: list[bytes | memoryview], offset: int) -> int:
        """Return how much could be written. A write reports a lack of room, where a mapping would kill the process."""
        if self._descriptor is None:
            return 0
        try:
            return os.pwritev(self._descriptor, data, offset)
        except OSError as error:  # There is no room, or the body came in more pieces than one call takes.
            log.debug("an input cannot be put in shared memory: %s", error)
            return 0

    def _point_at(self, request: JsonInference, tensors: list[InputTensor], offset: int) -> bytes:
        """Return a request's JSON with each input's place in the region."""
        placed = []
        for tensor in tensors:
            place = {
                "shared_memory_region": self._name,
                "shared_memory_offset": offset,
                "shared_memory_byte_size": tensor.size,
            }
            placed.append(
                {"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.shape, "parameters": place}
            )
            offset += tensor.size or 0
        return msgspec.json.encode(msgspec.structs.asdict(request) | {"inputs": placed})
