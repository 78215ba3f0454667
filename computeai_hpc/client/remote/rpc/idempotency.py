"""On the cluster: a call that is repeated after a dropped connection gets the first one's answer."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from computeai_hpc.client.remote.rpc import values
from computeai_hpc.client.remote.rpc.values import Failure
from computeai_hpc.common import files
from computeai_hpc.errors import ComputeAIError

_BEAT_EVERY, _DEAD_AFTER, _KEPT_FOR = 2, 90, 3600  # NFS may show a file's old time for a minute


def _is_answered(claim: Path, answer: Path) -> bool:
    """Waits for whoever has the claim, perhaps on another login host. False once that one is dead."""
    seen, since = 0.0, time.monotonic()
    while answer.name not in files.names_in(answer.parent):
        if (beat := claim.stat().st_mtime) != seen:
            seen, since = beat, time.monotonic()
        if time.monotonic() - since > _DEAD_AFTER:
            return False
        time.sleep(0.2)
    return True


def _keep_claim(claim: Path, ended: threading.Event) -> None:
    while not ended.wait(_BEAT_EVERY):
        with suppress(OSError):
            claim.touch()


def run(folder: Path, token: str, work: Callable[[], object]) -> object:
    claim, answer, ended = folder / token, folder / f"{token}.answer", threading.Event()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for path in (path for path in folder.iterdir() if time.time() - path.stat().st_mtime > _KEPT_FOR):
            path.unlink()
    except OSError:  # a full disk must not keep anybody from cancelling or removing
        pass
    try:
        claim.touch(exist_ok=False)
    except FileExistsError:
        if _is_answered(claim, answer):
            if isinstance(earlier := values.unpack(answer.read_bytes()), Failure):
                raise earlier.error from None
            return earlier
    except OSError:
        return work()
    threading.Thread(target=_keep_claim, args=(claim, ended), daemon=True).start()
    outcome: object = Failure(1, "the first try failed")
    try:
        return (outcome := work())
    except (ComputeAIError, OSError) as error:
        outcome = values.failure_of(error, "the cluster")
        raise
    finally:
        ended.set()
        with suppress(OSError), files.draft(answer) as draft:
            draft.write_bytes(values.pack(outcome))
            draft.replace(answer)
