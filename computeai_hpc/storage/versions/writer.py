"""Write small files. For many, a second process does it, while the first unpacks and hashes.

That process runs this file alone, so it imports nothing of ours.
"""

import marshal
import os
import subprocess
import sys

_FILES_BEFORE_HELPER = 2000
_BATCH_BYTES = 2**15
_LENGTH_BYTES = 8  # Each batch is sent after its length.


def _write_file(folder: int, path: str, mode: int, data: bytes) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=folder)
    try:
        while data:
            written = os.write(descriptor, data)
            data = data[written:]
    finally:
        os.close(descriptor)


class SmallFileWriter:
    """Writes new files under an open folder."""

    def __init__(self, folder: int) -> None:
        self._folder = folder
        self._helper: subprocess.Popen[bytes] | None = None
        self._batch: list[tuple[str, int, bytes]] = []
        self._batch_size = 0
        self._count = 0

    def write(self, path: str, mode: int, data: bytes) -> None:
        """Write a file. Until `finish` is called, the file may not exist and an error may not have been raised."""
        self._count += 1
        if self._count <= _FILES_BEFORE_HELPER:
            _write_file(self._folder, path, mode, data)
            return
        self._batch.append((path, mode, data))
        self._batch_size += len(data) + len(path)
        if self._batch_size > _BATCH_BYTES and not self._send_batch():
            self.finish()  # The helper has ended, and this raises its error.

    def _send_batch(self) -> bool:
        """Send the batch to the helper, which is started if need be. Return whether the helper still listens."""
        if self._helper is None:
            command = [sys.executable, "-I", "-S", __file__, str(self._folder)]
            self._helper = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[self._folder], process_group=0)
        message = marshal.dumps(self._batch)
        self._batch = []
        self._batch_size = 0
        assert self._helper.stdin is not None
        try:
            self._helper.stdin.write(len(message).to_bytes(_LENGTH_BYTES) + message)
        except BrokenPipeError:
            return False
        return True

    def finish(self) -> None:
        """Wait until every file is written. Raises the OSError that the helper met."""
        if self._batch:
            self._send_batch()
        helper = self._helper
        self._helper = None
        self._count = 0
        if helper:
            helper.communicate()
            if helper.returncode:
                raise OSError(helper.returncode, os.strerror(helper.returncode))


def _run_helper(folder: int) -> int | None:
    """Write the batches that arrive on stdin, and return the number of the first error as the exit status."""
    try:
        while size := int.from_bytes(sys.stdin.buffer.read(_LENGTH_BYTES)):
            for path, mode, data in marshal.loads(sys.stdin.buffer.read(size)):
                _write_file(folder, path, mode, data)
    except OSError as error:
        return error.errno
    except EOFError:  # The first process was killed in the middle of a batch.
        return 0
    return 0


if __name__ == "__main__":
    sys.exit(_run_helper(int(sys.argv[1])))
