"""Hold SIGTERM back while a training loop runs, so that it can be saved first."""

from __future__ import annotations

import os
import signal
import threading
from typing import Any

is_training = False  # A data loader's forked workers inherit this.


class HeldSignal:
    """A handler of SIGTERM that only notes the signal, until it is passed on."""

    def __init__(self) -> None:
        self.has_come = False
        self._earlier: Any = None
        self._pid = os.getpid()

    def hold(self) -> None:
        """Install the handler, where that can be undone."""
        earlier = signal.getsignal(signal.SIGTERM)
        # Python cannot put back a handler that compiled code has installed.
        if threading.current_thread() is threading.main_thread() and earlier is not None:
            self._earlier = earlier
            signal.signal(signal.SIGTERM, self._note)

    def _note(self, number: int, frame: Any) -> None:
        self.has_come = True
        # A forked child inherits this handler, and its parent must still be able to end it.
        if os.getpid() != self._pid:
            self.pass_on()

    def release(self) -> None:
        """Put the earlier handler back, unless the script has installed another since."""
        if self._earlier is not None and signal.getsignal(signal.SIGTERM) == self._note:
            signal.signal(signal.SIGTERM, self._earlier)

    def pass_on(self) -> None:
        """Let the signal do what it would have done without us."""
        is_still_ours = signal.getsignal(signal.SIGTERM) == self._note
        self.release()
        # A handler that the script has put over ours has had the signal already.
        if is_still_ours or not self.has_come:
            signal.raise_signal(signal.SIGTERM)


def shield_worker() -> None:
    """Let only its parent end this data loader worker with SIGTERM.

    Some sites signal every process of a job, and PyTorch raises an error in the middle of the save when a worker dies.
    """
    import multiprocessing

    parent = multiprocessing.parent_process()
    if not is_training or parent is None or not hasattr(signal, "sigwaitinfo"):
        return

    def wait() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent.pid:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    threading.Thread(target=wait, daemon=True).start()
