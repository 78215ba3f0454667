"""Give a call that is repeated after a dropped connection the first call's answer. This runs on the cluster."""

import threading
import time
from collections.abc import Callable
from pathlib import Path

from computeai_hpc.client.remote.rpc import values
from computeai_hpc.client.remote.rpc.messages import FinalReply
from computeai_hpc.client.remote.rpc.values import RemoteFailure
from computeai_hpc.common import files, log
from computeai_hpc.errors import ComputeAIError

_TOUCH_EVERY = 2
_DEAD_AFTER = 90  # NFS may show a file's old time for a minute.
_KEPT_FOR = 3600


def run_once(folder: Path, token: str, work: Callable[[], object]) -> object:
    """Return the result of `work`, or the stored result of an earlier call with this token.

    A full disk must not keep anybody from cancelling or removing, so then the work runs without a record.
    """
    claim = folder / token
    answer = folder / f"{token}.answer"
    with log.on_error("the records of old calls cannot be deleted", OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        _delete_old_records(folder)
    try:
        claim.touch(exist_ok=False)
    except FileExistsError:
        if _wait_for_answer(claim, answer):
            return _replay(answer)
    except OSError as error:
        log.warning("this call cannot be recorded", error=error)
        return work()
    return _run_and_record(claim, answer, work)


def _delete_old_records(folder: Path) -> None:
    for path in folder.iterdir():
        if time.time() - path.stat().st_mtime > _KEPT_FOR:
            path.unlink()


def _wait_for_answer(claim: Path, answer: Path) -> bool:
    """Wait for the agent that has the claim, perhaps on another login host. Return False if that agent has died."""
    last_touch = 0.0
    seen_at = time.monotonic()
    while answer.name not in files.names_in(answer.parent):
        touch = claim.stat().st_mtime
        if touch != last_touch:
            last_touch = touch
            seen_at = time.monotonic()
        if time.monotonic() - seen_at > _DEAD_AFTER:
            return False
        time.sleep(0.2)
    return True


def _replay(answer: Path) -> object:
    outcome = values.unpack(answer.read_bytes(), FinalReply | RemoteFailure)
    if isinstance(outcome, RemoteFailure):
        raise outcome.to_error() from None
    return outcome.value


def _keep_claim(claim: Path, ended: threading.Event) -> None:
    while not ended.wait(_TOUCH_EVERY):
        with log.on_error("the claim on this call cannot be renewed", OSError):
            claim.touch()


def _run_and_record(claim: Path, answer: Path, work: Callable[[], object]) -> object:
    ended = threading.Event()
    threading.Thread(target=_keep_claim, args=(claim, ended), daemon=True).start()
    outcome: FinalReply | RemoteFailure = RemoteFailure(1, "the first try failed")
    try:
        outcome = FinalReply(work())
        return outcome.value
    except (ComputeAIError, OSError) as error:
        outcome = values.describe_failure(error, "the cluster")
        raise
    finally:
        ended.set()
        with log.on_error("the answer to this call cannot be stored", OSError), files.draft(answer) as draft:
            draft.write_bytes(values.pack(outcome))
            draft.replace(answer)
