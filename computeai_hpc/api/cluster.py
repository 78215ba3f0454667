"""Connect to a cluster, and reach all that a user has there."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Unpack

from computeai_hpc.api import conversion
from computeai_hpc.api.connection import choose_cluster, forget_client, open_client, warn
from computeai_hpc.api.deployments import DeploymentHandle, make_serve_options, resolve_model
from computeai_hpc.api.jobs import JobHandle, list_notes
from computeai_hpc.api.options import DeploymentOptions, InferOptions, PathText, RunOptions, Word, Words
from computeai_hpc.api.versions import DatasetRegistry, ModelRegistry, make_calling
from computeai_hpc.client import arguments, running, types, waiting
from computeai_hpc.client.text.jobs import format_what_would_run
from computeai_hpc.errors import InputError

if TYPE_CHECKING:
    from computeai_hpc.client.types import InferenceOptions, VersionInfo

_INFERENCE_KINDS = {"shards": int, "batch_size": int, "max_tokens": int, "max_bad": float, "trust_remote_code": bool}


def connect(cluster: str | None = None) -> Cluster:
    """Return the cluster that the command line acts on, or one from `computeai clusters` by its name.

    From a laptop this logs in, and raises UnreachableError if it cannot. "here" stands for this machine.
    """
    name = choose_cluster(cluster)
    forget_client(name)
    with open_client(name) as client:
        client.cluster.check_in()
    return Cluster(name)


class Cluster:
    """Your jobs, datasets, models and deployments on one cluster. Get one from `connect`.

    It needs no closing, and can be pickled or shared between threads.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.datasets = DatasetRegistry(name)
        self.models = ModelRegistry(name)

    def __repr__(self) -> str:
        return f"<Cluster {self.name}>"

    def run(self, script: PathText | Sequence[Word], args: Words = (), **options: Unpack[RunOptions]) -> JobHandle:
        """Submit a script, a job file, or a command as a list of words, from the current folder.

        `args` go to the script. The options are those of `computeai run`, with underscores for dashes.
        """
        job = _describe_job(script, args, options)
        with open_client(self.name) as client:
            submitted = running.submit(client, job, os.getcwd(), False, warn)
        return JobHandle(self.name, submitted.id, submitted.name, job.notes + list_notes(submitted))

    def dry_run(self, script: PathText | Sequence[Word], args: Words = (), **options: Unpack[RunOptions]) -> str:
        """Check a job as `run` would, and return its sbatch file, or without Slurm its command. Nothing is changed."""
        job = _describe_job(script, args, options)
        with open_client(self.name) as client:
            return format_what_would_run(running.submit(client, job, os.getcwd(), True, warn))

    def job(self, name: str | int) -> JobHandle:
        """Return a job by its name, its id or its Slurm id, or a task of a sweep as NAME/3."""
        with open_client(self.name) as client:
            status = client.jobs.status(conversion.to_text(name, "job"), brief=True)
        return JobHandle(self.name, status.id, status.name)

    def jobs(self, *, active: bool = False) -> list[JobHandle]:
        """Return all your jobs, newest first, or with `active` only those that wait or run."""
        with open_client(self.name) as client:
            found = client.jobs.all(bool(active), brief=True)
        if active:
            waiting.raise_if_query_failed(found)
        return [JobHandle(self.name, status.id, status.name) for status in found]

    def query(self, sql: str, values: Sequence[object] | Mapping[str, object] = ()) -> list[dict[str, Any]]:
        """Return the rows of one read-only SQL statement, as `computeai query` runs it.

        `values` fill its placeholders: a list for each ?, or a dictionary for each :name.
        """
        with open_client(self.name) as client:
            result = client.queries.select(conversion.to_text(sql, "sql"), conversion.to_bindings(values))
        waiting.raise_if_query_failed([result])
        return result.make_records()

    def serve(
        self,
        model: PathText | JobHandle | VersionInfo | None = None,
        args: Words = (),
        **options: Unpack[DeploymentOptions],
    ) -> DeploymentHandle:
        """Serve a model, what a job trained, or a model's file, behind API keys. `args` go to the engine.

        The options are those of `computeai serve`. With `health` there is no model, and `args` is your own command.
        """
        conversion.check_names(options, DeploymentOptions.__annotations__)
        if (model is None) == (options.get("health") is None):
            raise InputError("give either a model, or `health` with your own command in `args`")
        with open_client(self.name) as client:
            launched = client.deployments.serve(
                None if model is None else resolve_model(client, model),
                conversion.make_spec(options),
                make_serve_options(options, args),
                make_calling(options),
                arguments.new_job_id(),
            )
        return DeploymentHandle(self.name, launched.name, launched.notes)

    def infer(
        self,
        model: PathText | JobHandle | VersionInfo | DeploymentHandle,
        data: str | VersionInfo,
        **options: Unpack[InferOptions],
    ) -> JobHandle:
        """Submit a job that runs a model over a dataset. The job's `dataset` method gives the results.

        The options are those of `computeai infer`.
        """
        conversion.check_names(options, InferOptions.__annotations__)
        asked = _make_inference_options(data, options)
        spec = conversion.make_spec({**options, "encoding": None})
        with open_client(self.name) as client:
            if isinstance(model, DeploymentHandle):
                source = model.name
            elif isinstance(model, str) and model in client.deployments.names():
                source = model
            else:
                source = resolve_model(client, model)
            submitted = client.recipes.infer(source, asked, spec, make_calling(options), arguments.new_job_id())
        return JobHandle(self.name, submitted.id, submitted.name, list_notes(submitted))

    def deployment(self, name: str) -> DeploymentHandle:
        """Return a deployment by its name. That of another member, which is PROJECT:NAME, can only `predict`."""
        with open_client(self.name) as client:
            shared = client.deployments.find_shared(name)
            if shared and not client.deployments.is_own(shared):
                return DeploymentHandle(self.name, str(shared))
            return DeploymentHandle(self.name, client.deployments.status(shared.name if shared else name).name)

    def deployments(self) -> list[DeploymentHandle]:
        """Return all your deployments, also those that have ended."""
        with open_client(self.name) as client:
            return [DeploymentHandle(self.name, name) for name in client.deployments.names()]


def _make_inference_options(data: object, options: Mapping[str, object]) -> InferenceOptions:
    numbers: dict[str, Any] = {
        name: conversion.to_kind(options[name], name, kind)
        for name, kind in _INFERENCE_KINDS.items()
        if options.get(name) is not None
    }
    return types.InferenceOptions(
        data=conversion.to_text(data, "data"),
        columns=conversion.to_texts(options.get("column"), "column"),
        id_column=conversion.to_text_or_none(options.get("id"), "id"),
        encoding=conversion.to_text_or_none(options.get("encoding"), "encoding"),
        system=conversion.to_text_or_none(options.get("system"), "system"),
        **numbers,
    )


def _describe_job(script: object, args: Words, options: Mapping[str, object]) -> running.DescribedJob:
    conversion.check_names(options, RunOptions.__annotations__)
    command = conversion.to_texts(script, "script")
    if not command or not command[0]:
        raise InputError("there is nothing to run", fix='cluster.run("train.py")')
    if isinstance(script, str) and re.match(r"python3? |\S+\.(py|sh|toml) ", script) and not os.path.exists(script):
        fix = f"cluster.run({script.split()}), or the script alone with args="
        raise InputError(f'there is no script "{script}"', "A text is one path, and is not split into words.", fix)
    return running.describe_job(command + conversion.to_words(args, "args"), conversion.make_spec(options))
