"""Lets a test interrupt a script at chosen steps. Attempt N waits for a signal at the Nth step in $PAUSES."""

import hashlib
import os
import signal

_STEPS = [int(step) for step in os.environ.get("PAUSES", "").split()]


def at(step):
    attempt = int(os.environ["COMPUTEAI_ATTEMPT"])
    print(f"trained {step}.")
    if _STEPS[attempt - 1 : attempt] == [step]:
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer)
        print("pausing")
        while os.read(reader, 1)[0] != signal.SIGTERM:
            pass


def print_weights(tensors):
    data = b"".join(tensor.detach().numpy().tobytes() for tensor in tensors)
    print(f"weights {hashlib.sha256(data).hexdigest()}")
