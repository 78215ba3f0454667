"""Write small files. For many, a second process does it, while the first unpacks and hashes.

That process runs this file alone, so it imports nothing of ours.
"""

import marshal
import os
import subprocess
import sys
from contextlib import suppress

_ALONE_UP_TO = 2000
_BATCH_BYTES = 2**15


def _write(folder: int, path: str, mode: int, data: bytes) -> None:
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=folder)
    try:
        while data := data[os.write(fd, data) :]:
            pass
    finally:
        os.close(fd)


class SmallFileWriter:
    def __init__(self, folder: int) -> None:
        self._folder = folder
        self._helper: subprocess.Popen[bytes] | None = None
        self._batch: list[tuple[str, int, bytes]] = []
        self._count = self._size = 0

    def write(self, path: str, mode: int, data: bytes) -> None:
        """The file may not exist, nor an error be raised, until `finish`."""
        self._count += 1
        if self._count <= _ALONE_UP_TO:
            return _write(self._folder, path, mode, data)
        self._batch.append((path, mode, data))
        self._size += len(data) + len(path)
        if self._size > _BATCH_BYTES and not self._send():
            self.finish()
        return None

    def _send(self) -> bool:
        self._helper = self._helper or subprocess.Popen(
            [sys.executable, "-I", "-S", __file__, str(self._folder)],
            stdin=subprocess.PIPE, pass_fds=[self._folder], process_group=0,
        )  # fmt: skip
        message, self._batch, self._size = marshal.dumps(self._batch), [], 0
        with suppress(BrokenPipeError):
            return bool(self._helper.stdin and self._helper.stdin.write(len(message).to_bytes(8) + message))
        return False

    def finish(self) -> None:
        if self._batch:
            self._send()
        helper, self._helper, self._count = self._helper, None, 0
        if helper:
            helper.communicate()
            if helper.returncode:
                raise OSError(helper.returncode, os.strerror(helper.returncode))


if __name__ == "__main__":
    try:
        while size := int.from_bytes(sys.stdin.buffer.read(8)):
            for file in marshal.loads(sys.stdin.buffer.read(size)):
                _write(int(sys.argv[1]), *file)
    except (OSError, EOFError) as error:  # the latter where the first process was killed
        sys.exit(getattr(error, "errno", 0))
