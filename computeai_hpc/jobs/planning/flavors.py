"""A flavor, as the options that it stands for."""

from msgspec.structs import replace

from computeai_hpc.cluster.site.profile import Flavor, Profile
from computeai_hpc.cluster.site.settings import Settings
from computeai_hpc.errors import InputError, nearest
from computeai_hpc.spec.job import JobSpec, is_share, overlay, split_gres


def find(name: str, profile: Profile) -> Flavor:
    """Return the flavor of this name, or refuse the name."""
    if name in profile.flavors:
        return profile.flavors[name]
    detail = "This site's profile has none."
    if profile.flavors:
        detail = f"There are: {', '.join(profile.flavors)}."
    raise InputError(f'there is no flavor "{name}"', detail, nearest(name, profile.flavors) or "computeai flavors")


def _convert_to_options(name: str, settings: Settings) -> JobSpec:
    """Return a flavor's options, without its CPUs, which are divided once the ranks are known."""
    flavor = find(name, settings.profile)
    if flavor.gpus and flavor.share:
        raise InputError(f'the flavor "{name}" has both gpus and a share of one', fix="keep one of them")
    return JobSpec(
        flavor=name,
        gpus_per_node=str(flavor.gpus) if flavor.gpus else None,
        gres=flavor.share,
        mem=str(flavor.mem) if flavor.mem and settings.profile.memory_flags else None,
        partition=flavor.partition,
        constraint=flavor.constraint,
        qos=flavor.qos,
    )


def combine_options(settings: Settings, given: JobSpec) -> JobSpec:
    """Return the user's options laid over the flavor, and the flavor laid over the defaults."""
    defaults = settings.defaults
    if given.flavor:
        options = _convert_to_options(given.flavor, settings)
        settings.policy.check_options(options, defaults)
        defaults = overlay(defaults, options)
    elif defaults.flavor:
        # The other defaults were written with the default flavor in mind, so they win over it.
        defaults = overlay(_convert_to_options(defaults.flavor, settings), defaults, same_flavor=True)
    combined = overlay(defaults, given, same_flavor=True)
    if not combined.gpu_types:
        return combined
    from_gres, others = split_gres(combined.gres or "")
    is_shared = any(map(is_share, others))
    if not given.gpu_types:  # The default types are for the jobs that ask for whole GPUs.
        return replace(combined, gpu_types=None) if is_shared else combined
    if is_shared or from_gres or combined.gpus or combined.gpus_per_node or combined.roles:
        return combined
    return replace(combined, gpus_per_node="1")
