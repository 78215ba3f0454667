"""Where a command acts: the cluster, and the current folder."""

import os
from collections.abc import Mapping

import click

from computeai_hpc.client import Client
from computeai_hpc.client.remote.choice import client_for
from computeai_hpc.client.remote.clusters import VARIABLE, KnownCluster, KnownClusters
from computeai_hpc.common.text import resolve_path
from computeai_hpc.errors import InputError


def get_cluster_option() -> str | None:
    """Return the value of the global --cluster option."""
    context = click.get_current_context(silent=True)  # There is no context while the shell completes a word.
    if context is None:
        return None
    cluster: str | None = context.find_root().params.get("cluster")
    if cluster == "":
        return "(empty)"  # An unset shell variable must not choose the default cluster.
    return cluster


def get_environ() -> Mapping[str, str]:
    """Return the variables that a client is made from, with --cluster in place of COMPUTEAI_CLUSTER."""
    cluster = get_cluster_option()
    if cluster is None:
        return os.environ
    return {**os.environ, VARIABLE: cluster}


def find_remote_cluster() -> KnownCluster | None:
    """Return the cluster that this command reaches over SSH, or None if the command acts on this machine."""
    return KnownClusters(get_environ()).chosen()


def get_client() -> Client:
    """Return a client for the cluster that this command acts on."""
    return client_for(get_environ())


def current_folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        raise InputError("the current folder has been deleted", fix="cd to your project") from None


def full_path(text: str) -> str:
    """Return the full path of a file that the user typed. A URL stays as it is."""
    return resolve_path(text, current_folder())
