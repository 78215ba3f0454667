"""--debug from a laptop."""

import re


def test_computeai_sbatch_shows_the_clusters_sbatch(laptop):
    result = laptop.shell("computeai-sbatch", "--parsable", "--wrap", "true", env={"COMPUTEAI_DEBUG": "1"})
    assert result.stdout.strip().isdecimal()
    assert re.search(r"DEBUG \S*sbatch .*: status 0", result.stderr)
