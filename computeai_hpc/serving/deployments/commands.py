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
from computeai_hpc.registry import model_python, resolve_model
from computeai_hpc.registry.sources import refetch
from computeai_hpc.registry.tools import caches, environments, tools
from computeai_hpc.serving.deployments import arguments, parallel
from computeai_hpc.serving.deployments.options import ServeOptions
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.spec.plan import Resources
from computeai_hpc.storage.deployments.records import Command, Revision
from computeai_hpc.storage.versions import purge
from computeai_hpc.storage.versions.records import Version


def _choose_engine(
    site: Site, version: Version, model_format: str, named: str | None, has_gpu: bool
) -> tuple[str, Tool]:
    engines = {name: tool for name, tool in tools.known(site).items() if tool.command}
    usual = "vllm" if has_gpu else "transformers"
    if model_format == "gguf":
        usual = "llama.cpp"
    name = (named or usual).lower()
    if name not in engines:
        fix = f"--engine {nearest(name, engines) or usual}"
        raise InputError(f'there is no engine "{name}"', f"There are: triton, {', '.join(engines)}.", fix)
    tool = engines[name]
    if model_format not in tool.formats:
        title = f"{name} serves {' and '.join(tool.formats)} models, and {version} is {model_format}"
        raise InputError(title, fix=f"--engine {usual}")
    return name, tool


def _make_gpu_check(tool: Tool) -> list[str]:
    script = (PACKAGE / "registry/tools/scripts/check_torch.py").read_text("utf-8")
    return [word.replace("{check_torch}", script) for word in tool.gpu_check]


def make_engine_command(
    site: Site, version: Version, model_format: str, options: ServeOptions, has_gpu: bool, like: Command | None
) -> tuple[Command, str]:
    """Return the command that serves a language model, and the name of its base model if it is an adapter.

    `like` is the command that serves now, whose choices hold unless the options change them.
    """
    like = like or Command(words=[])
    name, tool = _choose_engine(site, version, model_format, options.engine or like.engine, has_gpu)
    earlier_extra = like.extra if like.engine == name else []
    extra = options.arguments or earlier_extra
    stores = StoreResolver(site, "models")
    base = resolve_model.under_adapter(site, version)
    base_path = None
    model_name = tool.model_name
    if base:
        if not tool.adapter_command:
            title = f"{version} is an adapter, which {name} cannot serve"
            raise InputError(title, fix=f"computeai finetune {version} --merge")
        base_path = stores.for_project(base.project).path(base)
        model_name = tool.adapter_name or tool.model_name
    command = Command(
        words=arguments.make_engine_arguments(
            tool, stores.for_project(version.project).path(version), base_path, extra
        ),
        health=tool.health,
        variables=caches.variables(site) | tool.variables,
        engine=name,
        extra=extra,
        model_name=model_name,
        base=str(base_path or ""),
        host_network=options.host_network or like.host_network,
        gpu_check=_make_gpu_check(tool),
        fills_gpus=tool.fills_gpus,
    )
    return command, str(base or "")


def _find_environment(site: Site, command: Command, given: JobSpec, folder: Path) -> tuple[str | None, str | None]:
    """Return the folder with the command's programs, and its image. Either may be None."""
    if given.image:
        return None, given.image
    if given.python:
        return os.path.dirname(program.find_python(given, folder, site.environ)) or None, None
    if not command.engine or given.conda or given.module or given.setup:
        return None, None
    install = tools.provided(site, command.engine) or tools.unfitted(site, command.engine)
    return install.programs, install.image


def choose_environment(
    site: Site, revision: Revision, given: JobSpec, folder: Path, meter: ProgressMeter | None
) -> Revision:
    """Return the revision with its command in the engine's own environment, unless the user names another.

    Without a meter, no image is pulled. An engine that is ours to set up is left to `fit_to_gpus`.
    """
    command = revision.command
    if command is None:
        return revision
    programs, image = _find_environment(site, command, given, folder)
    container = None
    if image:
        needed = (str(site.workspace.root), revision.path, command.base, command.folder)
        mounts = [*filter(None, needed), *site.profile.container_mounts]
        container = Images(site).for_job(image, folder, given.registry_auth, mounts, not meter)[0]
    variables = {name: value for name, value in command.variables.items() if name not in (given.env or {})}
    return replace(revision, command=replace(command, programs=programs, container=container, variables=variables))


def fit_to_gpus(
    site: Site, revision: Revision, gpus: int, meter: ProgressMeter | None, asked: Resources | None = None
) -> Revision:
    """Return a revision that has its environment, made ready to start on so many GPUs. `asked` tells their type.

    GPUs that cannot work are refused before the engine is set up. Whatever a purge has taken is fetched again.
    Without a meter, nothing is fetched or written.
    """
    command = revision.command
    if command is None:
        python = model_python.prepare(site, revision.python, meter, gpus, asked)
        return revision if python == revision.python else replace(revision, python=python)
    tool = tools.known(site).get(command.engine)
    if tool is None:
        return revision
    _make_model_whole(site, revision, meter)
    command = replace(
        command,
        words=parallel.spread_over_gpus(tool, command, revision, gpus),
        gpu_check=_make_gpu_check(tool),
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
    stores = StoreResolver(site, "models")
    for reference in filter(None, (revision.model, revision.base)):
        version = stores.find(reference)
        if meter:
            refetch.if_purged(site, version, meter)
        purge.refuse_if_purged(stores.for_project(version.project), version)


def _refuse_without_gpus(site: Site, name: str, tool: Tool, gpus: int) -> None:
    # A local process sees the machine's GPUs unasked, and so does a job where the site gives out whole nodes.
    must_ask = site.scheduler.has_compute_nodes and site.profile.gpu_request not in ("none", "srun")
    if tool.cuda and must_ask and not gpus:
        raise InputError(f"{name} needs a GPU, and none was asked for", fix="--gpus 1, or --engine transformers")


def make_service_revision(
    site: Site, words: list[str], options: ServeOptions, given: JobSpec, folder: Path
) -> Revision:
    """Return the revision that runs a user's own command as an HTTP service."""
    health = (options.health or "").strip()
    if not re.fullmatch(r"/[!-~]*", health):
        raise InputError(f'--health "{health}" is not a path', fix="--health /health")
    if not words:
        raise InputError("there is no command to serve", fix=f"--health {health} -- python app.py --port {{port}}")
    spec = replace(given, command=words, launcher="none")
    resolved = program.resolve(spec, folder, folder, site.environ, frozen=False)[0]
    command = Command(words=resolved.argv, health=health, folder=str(folder), host_network=bool(options.host_network))
    return Revision(model=shlex.join(words)[:60], path=str(folder), format="command", command=command)
