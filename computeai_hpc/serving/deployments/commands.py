"""What starts a server other than Triton: a language model's engine, or a user's own service."""

import os
import re
import shlex
from pathlib import Path

from msgspec.structs import replace

from computeai_hpc.cluster.site.profile import Tool
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.cluster.store_resolver import StoreResolver
from computeai_hpc.common.bundled import PACKAGE
from computeai_hpc.common.progress import ProgressMeter
from computeai_hpc.errors import InputError, nearest
from computeai_hpc.jobs.images import Images
from computeai_hpc.jobs.planning import program
from computeai_hpc.registry import resolve_model
from computeai_hpc.registry.sources import refetch
from computeai_hpc.registry.tools import caches, environments, tools
from computeai_hpc.serving.deployments import arguments, parallel
from computeai_hpc.serving.deployments.options import Serving
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.spec.plan import Resources
from computeai_hpc.storage.deployments.records import Command, Revision
from computeai_hpc.storage.versions import purge
from computeai_hpc.storage.versions.records import Version


def _engine_for(site: Site, version: Version, kind: str, named: str | None, has_gpu: bool) -> tuple[str, Tool]:
    engines = {name: tool for name, tool in tools.known(site).items() if tool.command}
    usual = "vllm" if has_gpu else "transformers"
    if kind == "gguf":
        usual = "llama.cpp"
    if (name := (named or usual).lower()) not in engines:
        fix = f"--engine {nearest(name, engines) or usual}"
        raise InputError(f'there is no engine "{name}"', f"There are: triton, {', '.join(engines)}.", fix)
    if kind not in (tool := engines[name]).formats:
        raise InputError(
            f"{name} serves {' and '.join(tool.formats)} models, and {version} is {kind}", fix=f"--engine {usual}"
        )
    return name, tool


def _gpu_check(tool: Tool) -> list[str]:
    script = (PACKAGE / "registry/tools/scripts/check_torch.py").read_text("utf-8")
    return [word.replace("{check_torch}", script) for word in tool.gpu_check]


def for_model(
    site: Site, version: Version, kind: str, options: Serving, has_gpu: bool, like: Command | None
) -> tuple[Command, str]:
    """And the base model, if it is an adapter. `like` is what serves now."""
    name, tool = _engine_for(site, version, kind, options.engine or (like.engine if like else None), has_gpu)
    base = resolve_model.under_adapter(site, version)
    if base and not tool.adapter_command:
        raise InputError(
            f"{version} is an adapter, which {name} cannot serve", fix=f"computeai finetune {version} --merge"
        )
    extra = options.arguments or (like.extra if like and like.engine == name else [])
    shelves = StoreResolver(site, "models")
    path = shelves.of(version.project).path(version)
    base_path = shelves.of(base.project).path(base) if base else None
    command = Command(
        words=arguments.make_engine_arguments(tool, path, base_path, extra),
        health=tool.health,
        variables=caches.variables(site) | tool.variables,
        engine=name,
        extra=extra,
        model_name=(base and tool.adapter_name) or tool.model_name,
        base=str(base_path or ""),
        host_network=options.host_network or bool(like and like.host_network),
        gpu_check=_gpu_check(tool),
        fills_gpus=tool.fills_gpus,
    )
    return command, str(base or "")


def placed(site: Site, revision: Revision, given: JobSpec, folder: Path, meter: ProgressMeter | None) -> Revision:
    """Put the command in the engine's own environment, unless the user names one.

    Without a meter, no image is pulled. An engine that is ours to set up is left for `fitted`, which knows the GPUs.
    """
    if (command := revision.command) is None:
        return revision
    image = given.image
    programs = None
    if given.python and not image:
        programs = os.path.dirname(program.python_of(given, folder, site.environ)) or None
    elif command.engine and not (image or given.conda or given.module or given.setup):
        programs, image, _ = tools.provided(site, command.engine) or tools.unfitted(site, command.engine)
    mounts = [path for path in (str(site.workspace.root), revision.path, command.base, command.folder) if path]
    mounts += site.profile.container_mounts
    container = Images(site).for_job(image, folder, given.registry_auth, mounts, not meter)[0] if image else None
    variables = {name: value for name, value in command.variables.items() if name not in (given.env or {})}
    return replace(revision, command=replace(command, programs=programs, container=container, variables=variables))


def fitted(
    site: Site, revision: Revision, gpus: int, meter: ProgressMeter | None, asked: Resources | None = None
) -> Revision:
    """Make a revision that is `placed` ready to start on that many GPUs. `asked` tells their type.

    It raises InputError for GPUs that cannot work, before it sets up the engine. It fetches whatever a purge has
    taken. Without a meter, nothing is fetched or written.
    """
    if (command := revision.command) is None or (tool := tools.known(site).get(command.engine)) is None:
        return revision
    _make_model_whole(site, revision, meter)
    command = replace(
        command,
        words=parallel.words_for(tool, command, revision, gpus),
        gpu_check=_gpu_check(tool),
        fills_gpus=tool.fills_gpus,
    )
    if command.programs and environments.is_ours(site.workspace, command.programs):
        _refuse_without_gpus(site, command.engine, tool, gpus)
        if meter:
            place = tools.prepare(site, command.engine, meter, gpus, asked)
        else:
            place = tools.find(site, command.engine, gpus, asked)
        # The profile may have come to name an image since, which only a new deployment enters.
        command = replace(command, programs=place.programs or command.programs)
    if meter:
        caches.begin(site)
    return replace(revision, command=replace(command, variables=caches.renewed(site, command.variables)))


def _make_model_whole(site: Site, revision: Revision, meter: ProgressMeter | None) -> None:
    shelves = StoreResolver(site, "models")
    for reference in filter(None, (revision.model, revision.base)):
        version = shelves.find(reference)
        if meter:
            refetch.if_purged(site, version, meter)
        purge.refuse_if_purged(shelves.of(version.project), version)


def _refuse_without_gpus(site: Site, name: str, tool: Tool, gpus: int) -> None:
    # A local process sees the machine's GPUs unasked, and so does a job where the site gives out whole nodes.
    must_ask = site.scheduler.has_compute_nodes and site.profile.gpu_request not in ("none", "srun")
    if tool.cuda and must_ask and not gpus:
        raise InputError(f"{name} needs a GPU, and none was asked for", fix="--gpus 1, or --engine transformers")


def for_service(site: Site, words: list[str], options: Serving, given: JobSpec, folder: Path) -> Revision:
    health = (options.health or "").strip()
    if not re.fullmatch(r"/[!-~]*", health):
        raise InputError(f'--health "{health}" is not a path', fix="--health /health")
    if not words:
        raise InputError("there is no command to serve", fix=f"--health {health} -- python app.py --port {{port}}")
    resolved = program.resolve(
        replace(given, command=words, launcher="none"), folder, folder, site.environ, frozen=False
    )[0]
    command = Command(words=resolved.argv, health=health, folder=str(folder), host_network=bool(options.host_network))
    return Revision(model=shlex.join(words)[:60], path=str(folder), format="command", command=command)
