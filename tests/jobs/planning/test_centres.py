"""Each profile asks its centre for what the centre's guide allows."""

import tomllib
from pathlib import Path

import click
import msgspec
import pytest

from computeai_hpc.cluster.schedulers.slurm.directives import directive
from computeai_hpc.cluster.schedulers.slurm.discovery import ClusterFacts
from computeai_hpc.cluster.site.settings import Settings, bundled_profiles
from computeai_hpc.errors import InputError
from computeai_hpc.jobs.planning import batch_file
from computeai_hpc.jobs.planning.resources import resolve
from computeai_hpc.spec.command_line import job_options, make_spec
from computeai_hpc.spec.job import overlay

CENTRES = tomllib.loads(Path(__file__).with_name("centres.toml").read_text())


@click.command()
@job_options()
def options(**values):
    return make_spec(values)


def asked_for(centre, line):
    settings = Settings({"COMPUTEAI_SITE": centre.split()[0], "HOME": "/nowhere"})
    cluster = msgspec.convert(CENTRES[centre] | {"name": centre}, ClusterFacts)
    spec = overlay(settings.defaults, options.main(line.split(), standalone_mode=False))
    try:
        allocation = resolve(spec, spec.launcher or "torch", settings.profile, settings.policy, cluster).allocation
    except InputError as error:
        return f"error: {error.title}"
    return " ".join(directive(*pair) for pair in batch_file.resource_flags(allocation, settings.profile).items())


@pytest.mark.parametrize(("centre", "line"), [(name, line) for name in CENTRES for line in CENTRES[name]["requests"]])
def test_a_typical_request(centre, line):
    assert asked_for(centre, line) == CENTRES[centre]["requests"][line]


def test_every_profile_has_a_description():
    assert {name.split()[0] for name in CENTRES} == bundled_profiles().keys() - {"generic", "local"}
