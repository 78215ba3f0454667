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
    """Return the names of the known clusters, after this machine's own if it runs jobs."""
    known = [cluster.name for cluster in KnownClusters(environ).all()]
    if not known or shutil.which("sbatch", path=environ.get("PATH")) or open_client(environ, HERE).jobs.names():
        return [HERE, *known]
    return known


def open_client(environ: Mapping[str, str], name: str, can_prompt: bool = True) -> Client:
    """Return the client of the cluster that has this name."""
    return client_for({**environ, VARIABLE: name}, can_prompt)


def ask(environ: Mapping[str, str], question: Callable[[Client], T]) -> Iterator[tuple[str, T | ComputeAIError]]:
    """Ask all clusters at once, and yield each one's name with its answer or its error, as they come."""
    answers = SimpleQueue[tuple[str, T | ComputeAIError]]()
    waiting = names(environ)

    def work(name: str) -> None:
        answer: T | ComputeAIError = UnreachableError(f"{name} gave no answer")
        try:
            answer = question(open_client(environ, name))
        except ComputeAIError as error:
            answer = error
        finally:
            answers.put((name, answer))

    for name in waiting:
        threading.Thread(target=work, args=(name,), daemon=True).start()
    return (answers.get() for _ in waiting)
