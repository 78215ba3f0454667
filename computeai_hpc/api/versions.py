"""Datasets and models, by name and version."""

from __future__ import annotations

import builtins
import os
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Unpack

from computeai_hpc.api import conversion
from computeai_hpc.api.connection import open_client
from computeai_hpc.api.jobs import JobHandle
from computeai_hpc.api.options import ModelOptions, PathText, Several
from computeai_hpc.client import Client, arguments, types
from computeai_hpc.common.text import resolve_path

if TYPE_CHECKING:
    from computeai_hpc.client.types import CallingOptions, Collection, VersionInfo


class VersionRegistry:
    """What datasets and models have in common. A version is NAME, NAME@3, NAME@ALIAS, or what a method has returned."""

    _TOPIC: ClassVar[str]

    def __init__(self, cluster: str) -> None:
        self._cluster = cluster

    def _get_collection(self, client: Client) -> Collection:
        collection: Collection = getattr(client, self._TOPIC)
        return collection

    def list(self, name: str | None = None, *, all: bool = False) -> builtins.list[VersionInfo]:
        """Return the latest version of each name, or every version of one name, or with `all` of every name."""
        with open_client(self._cluster) as client:
            return self._get_collection(client).all(name, all)

    def show(self, version: str | VersionInfo) -> VersionInfo:
        """Return one version. Its `path` is on the cluster."""
        with open_client(self._cluster) as client:
            return self._get_collection(client).item(conversion.to_text(version, "version"))

    def get(
        self,
        version: str | VersionInfo,
        folder: PathText | None = None,
        *,
        only: Several | None = None,
        force: bool = False,
    ) -> Path:
        """Copy a version's files to a folder on this machine, and return the folder. The default is its name."""
        item = self.show(version)
        target = conversion.to_folder(item.name if folder is None else folder, "folder")
        with open_client(self._cluster) as client:
            self._get_collection(client).get(item.reference, target, conversion.to_texts(only, "only"), force)
        return Path(target)

    def alias(self, version: str | VersionInfo, alias: str) -> VersionInfo:
        """Point NAME@ALIAS at a version."""
        alias = conversion.to_text(alias, "alias").removeprefix("@")
        with open_client(self._cluster) as client:
            return self._get_collection(client).alias(conversion.to_text(version, "version"), alias)

    def remove(self, version: str | VersionInfo) -> None:
        """Remove a version, or for a bare name all of its versions. Nobody is asked."""
        with open_client(self._cluster) as client:
            self._get_collection(client).remove(conversion.to_text(version, "version"))


class DatasetRegistry(VersionRegistry):
    """The datasets of `computeai data`."""

    _TOPIC = "datasets"

    def add(
        self,
        source: PathText,
        name: str | None = None,
        *,
        extract: bool = True,
        link: bool = False,
        only: Several | None = None,
        description: str = "",
        project: str | None = None,
    ) -> VersionInfo:
        """Add a file, a folder, an archive or a download. A name that exists gets its next version."""
        with open_client(self._cluster) as client:
            return client.datasets.add(
                resolve_path(conversion.to_text(source, "source"), os.getcwd()),
                conversion.to_text_or_none(name, "name"),
                extract=extract,
                link=link,
                only=conversion.to_texts(only, "only"),
                description=description,
                project=project,
            )


class ModelRegistry(VersionRegistry):
    """The models of `computeai models`."""

    _TOPIC = "models"

    def add(
        self,
        source: PathText | JobHandle,
        name: str | None = None,
        *,
        only: Several | None = None,
        description: str = "",
        project: str | None = None,
        **options: Unpack[ModelOptions],
    ) -> VersionInfo:
        """Add a model of your own, or the model of a job or a task. A name that exists gets its next version."""
        conversion.check_names(options, ModelOptions.__annotations__)
        name = conversion.to_text_or_none(name, "name")
        patterns = conversion.to_texts(only, "only")
        with open_client(self._cluster) as client:
            calling = make_calling(options)
            if isinstance(source, JobHandle) and not patterns:  # A folder here may have the job's name.
                return client.models.add_of_job(
                    source.id, name, calling=calling, description=description, project=project
                )
            typed = source.name if isinstance(source, JobHandle) else conversion.to_text(source, "source")
            return arguments.add_model(client, typed, name, calling, patterns, description, project)


def make_calling(options: ModelOptions) -> CallingOptions:
    """Return how a model is called. A loader's module is looked for in the current folder."""
    return types.CallingOptions(
        inputs=conversion.to_texts(options.get("input_tensor"), "input_tensor"),
        outputs=conversion.to_texts(options.get("output_tensor"), "output_tensor"),
        loader=conversion.to_text_or_none(options.get("loader"), "loader"),
        folder=os.getcwd(),
    )
