"""The sbatch file comes from sbatch_templates/job.sbatch.j2, or from a site's own copy."""

import sys

import pytest
from msgspec.structs import replace

from computeai_hpc.common.bundled import bundled
from computeai_hpc.errors import InputError
from computeai_hpc.jobs.planning import batch_file
from computeai_hpc.spec.arrays import Array
from computeai_hpc.spec.plan import CheckpointRules, Code, Plan, Program, Recovery, Resources

SUPERVISOR = ["python", "start.py", "supervise", "/a job"]
PLAN = Plan(
    name="pets",
    scheduler="slurm",
    allocation=Resources(ranks=1, nodes=1, ranks_per_node=1),
    # No value may be read as a template again.
    program=Program(command=[b"echo", "{{ summary }} {# é #} \\1".encode()], launcher="torch"),
    code=Code(project="/project"),
    recovery=Recovery(),
    checkpoints=CheckpointRules(),
    directives=["--job-name=pets", "--comment={{ command }}"],
)
EXPECTED = """\
#!/bin/bash
#SBATCH --job-name=pets
#SBATCH --comment={{ command }}

# pets: 1 rank on 1 node
#   echo '{{ summary }} {# é #} \\1'
# The supervisor picks the checkpoint, starts the ranks with srun, and goes on after an interruption.
exec python start.py supervise '/a job'
"""
# Sites have copied this from the first release.
RELEASED = """\
#!/bin/bash
{# The usual file, for a site to copy and change: see "template" in site-config/generic.toml. #}
{% for directive in directives %}
#SBATCH {{ directive }}
{% endfor %}

# {{ summary }}
#   {{ command }}
# The supervisor picks the checkpoint, starts the ranks with srun, and goes on after an interruption.
exec {{ supervisor }}
"""


def test_the_shipped_template_needs_no_jinja(monkeypatch):
    monkeypatch.setitem(sys.modules, "jinja2", None)
    assert batch_file.render(PLAN, SUPERVISOR, None) == EXPECTED


@pytest.mark.parametrize("plan", [PLAN, replace(PLAN, array=Array(runs=[(0, 4, 1)], part_size=2))])
def test_jinja_makes_the_same_file_of_the_shipped_template(plan):
    shipped = bundled("sbatch_templates") / "job.sbatch.j2"
    assert batch_file.render(plan, SUPERVISOR, shipped) == batch_file.render(plan, SUPERVISOR, None)


def test_a_copy_of_the_released_template_gets_all_its_variables(tmp_path):
    (tmp_path / "own.j2").write_text(RELEASED)
    assert batch_file.render(PLAN, SUPERVISOR, tmp_path / "own.j2") == EXPECTED


@pytest.mark.parametrize(
    ("text", "message"),
    [("#!/bin/bash", "does not start the job"), ("{{ nothing }}", "cannot be used"), ("{% if", "cannot be used")],
)
def test_a_broken_template_is_refused(tmp_path, text, message):
    (tmp_path / "own.j2").write_text(text)
    with pytest.raises(InputError, match=message):
        batch_file.render(PLAN, SUPERVISOR, tmp_path / "own.j2")
