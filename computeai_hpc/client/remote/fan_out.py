"""Ask every cluster at once."""

import shutil
import threading
from collections.abc import Callable, Iterator, Mapping
from queue import SimpleQueue
from typing import TypeVar

from computeai_hpc.client import Client
from computeai_hpc.client.remote.choice import client_for
from computeai_hpc.client.remote.clusters import HERE, VARIABLE, KnownClusters
from computeai_hpc.errors import ComputeAIError, UnreachableError

T = TypeVar("T")


def names(environ: Mapping[str, str]) -> list[str]:
    """With this machine, if it runs jobs."""
    known = [cluster.name for cluster in KnownClusters(environ).all()]
    is_used = not known or shutil.which("sbatch", path=environ.get("PATH")) or client_of(environ, HERE).jobs.names()
    return [HERE] * bool(is_used) + known


def client_of(environ: Mapping[str, str], name: str) -> Client:
    return client_for({**environ, VARIABLE: name})


def ask(environ: Mapping[str, str], question: Callable[[Client], T]) -> Iterator[tuple[str, T | ComputeAIError]]:
    """Each answer as it comes."""
    answers, waiting = SimpleQueue[tuple[str, T | ComputeAIError]](), names(environ)

    def work(name: str) -> None:
        answer: T | ComputeAIError = UnreachableError(f"{name} gave no answer")
        try:
            answer = question(client_of(environ, name))
        except ComputeAIError as error:
            answer = error
        finally:
            answers.put((name, answer))

    for name in waiting:
        threading.Thread(target=work, args=(name,), daemon=True).start()
    return (answers.get() for _ in waiting)
