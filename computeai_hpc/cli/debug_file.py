"""Give the terminal UI a file for --debug, since messages on stderr would be written over its screen."""

import os
import tempfile
from pathlib import Path

from computeai_hpc.cli.output import print_notes
from computeai_hpc.common import log


def create_debug_file() -> Path | None:
    """Create a private file for the log and print its path. Return None unless --debug is on."""
    if not log.is_verbose():
        return None
    descriptor, path = tempfile.mkstemp(prefix="computeai-debug-", suffix=".log")
    os.close(descriptor)
    print_notes(f"the terminal UI writes its debug log to {path}")
    return Path(path)
