"""Pin the datasets, models and shared code that a job is submitted with.

The registry's modules are imported where they are needed, because the usual submit needs none of them.
"""

from computeai_hpc.cluster.site import projects
from computeai_hpc.cluster.site.profile import Profile
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import files
from computeai_hpc.common.units import parse_size
from computeai_hpc.errors import InputError
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.spec.plan import GIVES_UP, Inputs, Pin, Registry
from computeai_hpc.storage.workspace.layout import Workspace

_LOCAL_DISKS = ["$SLURM_TMPDIR", "$LOCAL_SCRATCH", "$LSCRATCH", "$L_SCRATCH", "$TMPDIR", "/tmp"]
_FILES_TO_SAMPLE = 300  # So many files of a dataset are looked for, to see whether scratch has been purged.


def registry(spec: JobSpec, profile: Profile, workspace: Workspace) -> Registry | None:
    """Return where the job's model goes, or None with --no-register."""
    limit = parse_size(profile.model_copy_max, "model_copy_max")
    if spec.register is False:
        return None
    return Registry(durable=str(workspace.durable), copy_limit=limit)


def shared_code(site: Site, project: str | None) -> list[Pin]:
    """Pin the latest shared code of the user, and of the project that the job names. The user's own wins."""
    if project and not projects.readable(site, projects.checked_name(project)):
        project = None
    if not project and not files.names_in(site.workspace.durable / "catalogue" / "code"):
        return []
    from computeai_hpc.cluster.store_resolver import StoreResolver

    stores = StoreResolver(site, "code")
    pins = {}
    for store in (stores.for_project(project), stores.own):
        for version in store.all_latest():
            pins[version.name] = store.pin(version)
    return list(pins.values())


def pin(spec: JobSpec, profile: Profile, site: Site, kept_code: list[Pin] | None) -> tuple[Inputs, list[str]]:
    """Return the job's inputs, and notes on them. A resumed job may have `kept_code`."""
    code = shared_code(site, spec.project) if kept_code is None else kept_code
    models, model_notes = _pin_models(site, spec.model) if spec.model else ([], [])
    if GIVES_UP in (spec.env or {}):  # A recipe has chosen these versions, and explains what its user has typed.
        model_notes = []
    if not spec.data:
        if spec.local_copy:
            raise InputError("--local-copy copies the datasets that --data names", fix="add --data NAME")
        return Inputs(code=code, models=models), model_notes
    datasets, size, notes = _pin_datasets(site, spec.data, profile)
    disks = _list_local_disks(profile) if spec.local_copy else []
    return Inputs(datasets=datasets, code=code, models=models, local_disks=disks, size=size), model_notes + notes


def _list_local_disks(profile: Profile) -> list[str]:
    return [profile.local_disk] if profile.local_disk else _LOCAL_DISKS


def _pin_models(site: Site, references: list[str]) -> tuple[list[Pin], list[str]]:
    from computeai_hpc.cluster.store_resolver import StoreResolver
    from computeai_hpc.jobs.status import job_models
    from computeai_hpc.jobs.submission import registration
    from computeai_hpc.storage.versions import purge

    stores = StoreResolver(site, "models")
    if not all(map(stores.has, references)):  # A job that has just ended may still be waiting for its model.
        registration.catch_up(site)
    versions = [job_models.find(site, stores, reference) for reference in references]
    notes = []
    for reference, version in zip(references, versions, strict=True):
        purge.refuse_if_purged(stores.for_project(version.project), version)
        notes += job_models.explain(site, reference, version)
    return [stores.for_project(version.project).pin(version) for version in versions], notes


def _keep_last_of_each_name(references: list[str]) -> list[str]:
    """Drop the earlier references to a name, so that an option replaces a file's, and `resume` replaces the job's."""
    by_name = {}
    for reference in references:
        without_project = reference.strip().rpartition(":")[2]
        by_name[without_project.partition("@")[0]] = reference
    return list(by_name.values())


def _pin_datasets(site: Site, references: list[str], profile: Profile) -> tuple[list[Pin], int, list[str]]:
    """Return the datasets, their total size, and notes on their health."""
    from computeai_hpc.cluster.store_resolver import StoreResolver
    from computeai_hpc.storage.versions import purge

    stores = StoreResolver(site, "datasets")
    versions = [stores.find(reference) for reference in _keep_last_of_each_name(references)]
    notes = []
    for version in versions:
        state = purge.examine(stores.for_project(version.project), version, profile.purge_days, _FILES_TO_SAMPLE)
        # The files of a linked dataset are the user's own, and may change as long as none is missing.
        if state.damage and (state.health.missing or not version.linked):
            raise InputError(f"{version} is not whole", state.damage, state.fix)
        notes += [f"{version}: {text}" for text in (state.damage, state.warning) if text]
    pins = [stores.for_project(version.project).pin(version) for version in versions]
    return pins, sum(version.size for version in versions), notes
