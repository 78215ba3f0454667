"""What starts a server other than Triton: a language model's engine, or a user's own service."""

import os
import re
import shlex
from pathlib import Path

from msgspec.structs import replace

from computeai_hpc.errors import InputError, nearest
from computeai_hpc.gateway.records import Command, Revision
from computeai_hpc.jobs import program
from computeai_hpc.jobs.images import Images
from computeai_hpc.jobs.shelves import Shelves
from computeai_hpc.library import finding, tools
from computeai_hpc.serving.options import Serving
from computeai_hpc.sites.site import Site
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.store.progress import Meter
from computeai_hpc.store.records import Version


def for_model(
    site: Site, version: Version, kind: str, options: Serving, has_gpu: bool, like: Command | None
) -> tuple[Command, str]:
    """And the base model, if it is an adapter. `like` is what serves now."""
    engines = {name: tool for name, tool in tools.known(site).items() if tool.command}
    usual = "llama.cpp" if kind == "gguf" else "vllm" if has_gpu else "transformers"
    if (name := (options.engine or (like and like.engine) or usual).lower()) not in engines:
        fix = f"--engine {nearest(name, engines) or usual}"
        raise InputError(f'there is no engine "{name}"', f"There are: triton, {', '.join(engines)}.", fix)
    if kind not in (tool := engines[name]).formats:
        raise InputError(
            f"{name} serves {' and '.join(tool.formats)} models, and {version} is {kind}", fix=f"--engine {usual}"
        )
    base = finding.under_adapter(site, version)
    if base and not tool.adapter_command:
        raise InputError(
            f"{version} is an adapter, which {name} cannot serve", fix=f"computeai finetune {version} --merge"
        )
    extra = options.arguments or (like.extra if like and like.engine == name else [])
    command = Command(
        words=[*(tool.adapter_command if base else tool.command), *extra],
        health=tool.health,
        variables=tool.variables,
        engine=name,
        extra=extra,
        model_name=tool.model_name,
        base=str(Shelves(site, "models").of(base.project).path(base)) if base else "",
        host_network=options.host_network or bool(like and like.host_network),
    )
    return command, str(base or "")


def placed(site: Site, revision: Revision, given: JobSpec, folder: Path, meter: Meter | None) -> Revision:
    """In the engine's own environment, unless the user names one. Without a meter, nothing is set up."""
    if (command := revision.command) is None:
        return revision
    image, programs = given.image, None
    if given.python and not image:
        programs = os.path.dirname(program.python_of(given, folder, site.environ)) or None
    elif command.engine and not (image or given.conda or given.module or given.setup):
        programs, image, _ = tools.prepare(site, command.engine, meter) if meter else tools.find(site, command.engine)
    mounts = [path for path in (str(site.workspace.root), revision.path, command.base, command.folder) if path]
    mounts += site.profile.container_mounts
    container = Images(site).for_job(image, folder, given.registry_auth, mounts, not meter)[0] if image else None
    return replace(revision, command=replace(command, programs=programs, container=container))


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
