"""A flavor, as the options that it stands for."""

from computeai_hpc.cluster.site.profile import Flavor, Profile
from computeai_hpc.cluster.site.settings import Settings
from computeai_hpc.errors import InputError, nearest
from computeai_hpc.spec.job import JobSpec, overlay


def named(name: str, profile: Profile) -> Flavor:
    if name not in profile.flavors:
        detail = f"There are: {', '.join(profile.flavors)}." if profile.flavors else "This site's profile has none."
        raise InputError(f'there is no flavor "{name}"', detail, nearest(name, profile.flavors) or "computeai flavors")
    return profile.flavors[name]


def _options(name: str, settings: Settings) -> JobSpec:
    """Without its CPUs, which are divided once the ranks are known."""
    flavor = named(name, settings.profile)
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


def combined(settings: Settings, given: JobSpec) -> JobSpec:
    """The defaults, then the flavor, then the options."""
    defaults = settings.defaults
    if given.flavor:
        options = _options(given.flavor, settings)
        settings.policy.check_options(options, defaults)
        defaults = overlay(defaults, options)
    elif defaults.flavor:
        defaults = overlay(_options(defaults.flavor, settings), defaults, same_flavor=True)
    return overlay(defaults, given, same_flavor=True)
