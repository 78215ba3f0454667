"""Deployments and keys, as the command line and the terminal UI put them."""

import shlex

from computeai_hpc.common.text import labelled
from computeai_hpc.common.units import format_duration, format_moment, plural
from computeai_hpc.errors import printable
from computeai_hpc.serving.deployments.keys import KeyStatus
from computeai_hpc.serving.deployments.status import DeploymentStatus, ServerStatus

COLUMNS = ("NAME", "STATE", "MODEL", "URL", "REQUESTS", "ERRORS", "P50/P90/P99 MS", "BATCH")
KEY_COLUMNS = ("DEPLOYMENT", "NAME", "HOLDER", "KEY", "EXPIRES", "LIMITS", "REQUESTS", "LAST USE")


def _describe_state(status: DeploymentStatus) -> str:
    if status.replicas > 1 and not status.is_over:
        return f"{status.state} {status.ready}/{status.replicas}"
    return status.state


def _describe_model(status: DeploymentStatus) -> str:
    return f"{status.model} → {status.updating_to}" if status.updating_to else status.model


def format_row(status: DeploymentStatus) -> list[str]:
    """Return a deployment's cells, in the order of COLUMNS."""
    return [
        status.name,
        _describe_state(status),
        _describe_model(status),
        status.url or "-",
        f"{status.requests:,}",
        f"{status.errors:,}",
        "/".join(f"{value:g}" for value in status.latency_ms.values()) or "-",
        f"{status.mean_batch_size:.1f}" if status.mean_batch_size else "-",
    ]


def _describe_limits(key: KeyStatus) -> str:
    limits = []
    if key.rate:
        limits.append(key.rate)
    if key.tokens:
        limits.append(f"tokens {key.tokens}")
    if key.spend:
        limits.append(f"spend {key.spend}")
    return ", ".join(limits)


def format_key_row(key: KeyStatus) -> list[str]:
    """Return a key's cells, in the order of KEY_COLUMNS."""
    return [
        key.deployment,
        key.name,
        key.holder,
        f"{key.start}…",
        "expired" if key.expired else format_moment(key.expires),
        _describe_limits(key) or "-",
        f"{key.requests:,}",
        format_moment(key.last_used),
    ]


def ending(status: DeploymentStatus) -> str:
    """Return when a deployment will end by itself, as words that follow "ends"."""
    limits = []
    if status.total_time:
        limits.append(f"after {format_duration(status.total_time)}")
    if status.idle_timeout:
        limits.append(f"when idle for {format_duration(status.idle_timeout)}")
    return ", or ".join(limits)


def format_curl(status: DeploymentStatus) -> str | None:
    """Return a request that works on the cluster as it stands, with the key in $KEY."""
    if not status.url:
        return None
    words = ["--noproxy", "*"]  # Login nodes often have a proxy for the outside, which reaches no compute node.
    if status.ca_certificate:
        words += ["--cacert", status.ca_certificate]
    words.append(status.url + status.example_route)
    if status.example_body:
        words += ["-d", status.example_body]
    return f'curl -H "Authorization: Bearer $KEY" {shlex.join(words)}'


def _describe_server(server: ServerStatus) -> str:
    job = f"Slurm job {server.slurm_id}" if server.slurm_id else ""
    return f"{server.url}  {server.state}  {server.model or ''}  {job}".rstrip()


def _describe_batches(status: DeploymentStatus) -> str:
    parts = []
    if status.max_batch_size == 0:
        parts.append("not batched")
    elif status.max_batch_size:
        parts.append(f"up to {status.max_batch_size}")
    if status.mean_batch_size:
        parts.append(f"{status.mean_batch_size:.1f} on average")
    return ", ".join(parts)


def _describe_requests(status: DeploymentStatus) -> str:
    text = f"{status.requests:,}, with {plural(status.errors, 'error')}"
    if status.unauthorised:
        text += f"; {status.unauthorised:,} more had no key"
    return text


def _list_access_fields(status: DeploymentStatus) -> list[tuple[str, object]]:
    """Return the fields that say what is served, and where."""
    fields: list[tuple[str, object]] = []
    if status.state == "FAILED":
        fields.append(("reason", status.problem))
    fields.append(("model", _describe_model(status)))
    if status.can_chat:
        fields.append(("engine", status.engine))
    fields.append(("url", status.url))
    if status.can_chat and status.url:
        fields.append(("chat", f"computeai chat {status.name}; OpenAI's base URL is {status.url}/v1"))
    if len(status.servers) > 1:
        fields.append(("servers", "\n".join(map(_describe_server, status.servers))))
    fields.append(("authority", status.ca_certificate))
    return fields


def format_details(status: DeploymentStatus) -> str:
    """Return what `deployments show` prints. A field with no value is left out."""
    fields = [
        *_list_access_fields(status),
        ("inputs", "\n".join(map(str, status.inputs))),
        ("outputs", "\n".join(map(str, status.outputs))),
        ("batches", _describe_batches(status)),
        ("requests", _describe_requests(status)),
        ("latency", ", ".join(f"{name} {value:g} ms" for name, value in status.latency_ms.items())),
        ("keys", status.keys or f"none yet: computeai keys create {status.name}"),
    ]
    if not status.is_over:
        fields.append(("ends", ending(status)))
    if status.job:
        first_replica = f"{status.job}/0" if status.replicas > 1 else status.job
        fields.append(("log", f"computeai logs {first_replica}"))
    if status.job and status.is_over:
        fields.append(("next", f"computeai deployments start {status.name}"))
    return printable("\n".join([f"{status.name}: {status.state}. {status.summary}", *labelled(fields)]))
