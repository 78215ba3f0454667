"""Deployments and keys, as the command line and the terminal UI put them."""

import shlex

from computeai_hpc.common.text import labelled
from computeai_hpc.common.units import format_duration, format_moment, plural
from computeai_hpc.errors import printable
from computeai_hpc.serving.deployments.keys import KeyStatus
from computeai_hpc.serving.deployments.status import DeploymentStatus

COLUMNS = ("NAME", "STATE", "MODEL", "URL", "REQUESTS", "ERRORS", "P50/P90/P99 MS", "BATCH")
KEY_COLUMNS = ("DEPLOYMENT", "NAME", "HOLDER", "KEY", "EXPIRES", "LIMITS", "REQUESTS", "LAST USE")


def row(now: DeploymentStatus) -> list[str]:
    return [
        now.name,
        now.state + f" {now.ready}/{now.replicas}" * (now.replicas > 1 and not now.is_over),
        now.model + f" → {now.updating_to}" * bool(now.updating_to),
        now.url or "-",
        f"{now.requests:,}",
        f"{now.errors:,}",
        "/".join(f"{value:g}" for value in now.latency_ms.values()) or "-",
        f"{now.mean_batch_size:.1f}" if now.mean_batch_size else "-",
    ]


def key_row(key: KeyStatus) -> list[str]:
    expires = "expired" if key.expired else format_moment(key.expires)
    return [
        key.deployment,
        key.name,
        key.holder,
        f"{key.start}…",
        expires,
        ", ".join(filter(None, (key.rate, key.tokens and f"tokens {key.tokens}", key.spend and f"spend {key.spend}")))
        or "-",
        f"{key.requests:,}",
        format_moment(key.last_used),
    ]


def ending(now: DeploymentStatus) -> str:
    limits = [f"after {format_duration(now.total_time)}"] if now.total_time else []
    return ", or ".join(limits + ([f"when idle for {format_duration(now.idle_timeout)}"] if now.idle_timeout else []))


def curl(now: DeploymentStatus) -> str | None:
    """Return a request that works on the cluster as it stands, with the key in $KEY."""
    if not now.url:
        return None
    words = ["--noproxy", "*"]  # Login nodes often have a proxy for the outside, which reaches no compute node.
    if now.ca_certificate:
        words += ["--cacert", now.ca_certificate]
    words.append(now.url + now.example_route)
    if now.example_body:
        words += ["-d", now.example_body]
    return f'curl -H "Authorization: Bearer $KEY" {shlex.join(words)}'


def details(now: DeploymentStatus) -> str:
    servers = [
        f"{s.url}  {s.state}  {s.model or ''}  {'Slurm job ' * bool(s.slurm_id)}{s.slurm_id or ''}".rstrip()
        for s in now.servers
    ]
    batches = "not batched" if now.max_batch_size == 0 else now.max_batch_size and f"up to {now.max_batch_size}"
    fields = [
        ("reason", now.state == "FAILED" and now.problem),
        ("model", row(now)[2]),
        ("engine", now.kind == "language" and now.engine),
        ("url", now.url),
        (
            "chat",
            now.kind == "language" and now.url and f"computeai chat {now.name}; OpenAI's base URL is {now.url}/v1",
        ),
        ("servers", len(servers) > 1 and "\n".join(servers)),
        ("authority", now.ca_certificate),
        ("inputs", "\n".join(map(str, now.inputs))),
        ("outputs", "\n".join(map(str, now.outputs))),
        (
            "batches",
            ", ".join(
                filter(None, (batches or "", f"{now.mean_batch_size:.1f} on average" if now.mean_batch_size else ""))
            ),
        ),
        (
            "requests",
            f"{now.requests:,}, with {plural(now.errors, 'error')}"
            + f"; {now.unauthorised:,} more had no key" * bool(now.unauthorised),
        ),
        ("latency", ", ".join(f"{name} {value:g} ms" for name, value in now.latency_ms.items())),
        ("keys", now.keys or f"none yet: computeai keys create {now.name}"),
        ("ends", not now.is_over and ending(now)),
        ("log", now.job and f"computeai logs {now.job}{'/0' * (now.replicas > 1)}"),
        ("next", now.is_over and now.job and f"computeai deployments start {now.name}"),
    ]
    return printable("\n".join([f"{now.name}: {now.state}. {now.summary}", *labelled(fields)]))
