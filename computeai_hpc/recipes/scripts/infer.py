"""Load a model in the user's Python, 3.8 or newer, and answer the batches of an `infer` job."""

import json
import os
import pickle
import signal
import sys
from multiprocessing.connection import Connection
from typing import Any


def _pack(array: Any) -> "tuple[str, Any, Any]":
    if array.dtype == object:
        return "object", array.shape, list(array.flat)
    return array.dtype.str, array.shape, array.tobytes()


def _load(settings: Any) -> Any:
    from computeai_stages import as_stages

    if settings["generation"]:
        os.environ["HF_HUB_OFFLINE"] = "1"  # On a node with no network, a look at the hub would hang.
        import computeai_generation

        return computeai_generation.load(settings)
    import computeai_runners

    return as_stages(computeai_runners.load(settings))


def _finish(stages: Any, message: "dict[str, Any]", settings: Any) -> "dict[str, Any]":
    """Return the reply to a batch, from what its preparer has made of it."""
    from computeai_outputs import convert_outputs
    from computeai_preparers import describe_error

    if "prepared" not in message:
        return message
    try:
        arrays = convert_outputs(stages.finish(message.pop("prepared")), settings)
    except Exception as error:
        return dict(describe_error(error))
    return {**message, "outputs": {tensor["name"]: _pack(array) for tensor, array in zip(settings["outputs"], arrays)}}


def _keep_from_children(links: "list[Any]") -> None:
    """Keep the links that stay in this list from any process that the model starts. It would hide a crash."""

    def close_all() -> None:
        for link in links:
            link.close()

    for link in links:
        os.set_inheritable(link.fileno(), False)
    os.register_at_fork(after_in_child=close_all)


def main(settings: Any, replies: Any, requests: "list[Any]") -> None:
    """Load the model, and answer until the job's own process has gone."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A stop must not look like a crash on the row that is running.
    # The runners' folder comes last, since its model.py would hide the user's.
    sys.path[:] = [settings["loader_folder"], *sys.path, settings["backend"]]
    import computeai_preparers

    def send(reply: "dict[str, Any]") -> None:
        replies.send_bytes(pickle.dumps(reply, 4))

    private = [replies, *requests]
    _keep_from_children(private)
    try:
        stages = _load(settings)
    except Exception as error:
        send(computeai_preparers.describe_error(error))
        return
    del private[1:]  # The preparers need their links.
    prepared = computeai_preparers.start(stages.prepare, requests, replies)
    send({})
    for message in prepared:
        send(_finish(stages, message, settings))


if __name__ == "__main__":
    links = [Connection(int(number)) for number in sys.argv[1:]]
    try:
        main(json.loads(links[0].recv_bytes()), links[0], links[1:])
    except (ConnectionError, EOFError):
        sys.exit(1)
