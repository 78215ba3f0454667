"""Pin the datasets and the shared code that a job is submitted with."""

from computeai_hpc.cluster.site import projects
from computeai_hpc.cluster.site.profile import Profile
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import files
from computeai_hpc.common.units import parse_size
from computeai_hpc.errors import InputError
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.spec.plan import Inputs, Pin, Registry
from computeai_hpc.storage.workspace.layout import Workspace

_LOCAL_DISKS = ["$SLURM_TMPDIR", "$LOCAL_SCRATCH", "$LSCRATCH", "$L_SCRATCH", "$TMPDIR", "/tmp"]
_SAMPLE = 300


def registry(spec: JobSpec, profile: Profile, workspace: Workspace) -> Registry | None:
    limit = parse_size(profile.model_copy_max, "model_copy_max")
    return None if spec.register is False else Registry(durable=str(workspace.durable), copy_limit=limit)


def shared_code(site: Site, project: str | None) -> list[Pin]:
    """The user's own, and that of the project that the job is charged to by name."""
    project = project if project and projects.readable(site, projects.checked_name(project)) else None
    if not project and not files.names_in(
        site.workspace.durable / "catalogue" / "code"
    ):  # the usual submit imports no more
        return []
    from computeai_hpc.cluster.store_resolver import StoreResolver

    shelves = StoreResolver(site, "code")
    return list(
        {
            one.name: shelf.pin(one) for shelf in (shelves.of(project), shelves.own) for one in shelf.all_latest()
        }.values()
    )


def _models(site: Site, references: list[str]) -> list[Pin]:
    from computeai_hpc.cluster.store_resolver import StoreResolver
    from computeai_hpc.storage.versions import purge

    shelves = StoreResolver(site, "models")
    versions = list(map(shelves.find, references))
    for version in versions:
        purge.refuse_if_purged(shelves.of(version.project), version)
    return [shelves.of(version.project).pin(version) for version in versions]


def pin(spec: JobSpec, profile: Profile, site: Site, code: list[Pin] | None) -> tuple[Inputs, list[str]]:
    """And notes. `code` is what a resumed job keeps."""
    if code is None:
        code = shared_code(site, spec.project)
    models = _models(site, spec.model) if spec.model else []
    if not spec.data:
        if spec.local_copy:
            raise InputError("--local-copy copies the datasets that --data names", fix="add --data NAME")
        return Inputs(code=code, models=models), []
    from computeai_hpc.cluster.store_resolver import StoreResolver
    from computeai_hpc.storage.versions import purge

    shelves, notes = StoreResolver(site, "datasets"), []
    # Of one name, the last counts: so an option replaces a file's, and `resume` the job's.
    references = {reference.strip().rpartition(":")[2].partition("@")[0]: reference for reference in spec.data}
    versions = list(map(shelves.find, references.values()))
    for version in versions:
        state = purge.examine(shelves.of(version.project), version, profile.purge_days, _SAMPLE)
        if state.damage and (state.health.missing or not version.linked):
            raise InputError(f"{version} is not whole", state.damage, state.fix)
        notes += [f"{version}: {text}" for text in (state.damage, state.warning) if text]
    disks = ([profile.local_disk] if profile.local_disk else _LOCAL_DISKS) if spec.local_copy else []
    size = sum(version.size for version in versions)
    return Inputs(
        datasets=[shelves.of(v.project).pin(v) for v in versions],
        code=code,
        models=models,
        local_disks=disks,
        size=size,
    ), notes
