"""Fill in the template of a job's sbatch file: sbatch_templates/job.sbatch.j2, or a site's own copy."""

import re
from collections.abc import Mapping
from pathlib import Path

from computeai_hpc.common.bundled import bundled
from computeai_hpc.common.encoding import SAVE_AS_UTF8, decode
from computeai_hpc.errors import InputError

_COMMENT_OR_VARIABLE = re.compile(r"\{#.*?#\}\n|\{\{ (?P<name>\w+) \}\}", re.DOTALL)


def fill_shipped(variables: Mapping[str, object]) -> str:
    """Fill in the shipped template as Jinja would. Importing Jinja would take a fifth of a submit's time."""

    def replace(match: re.Match[str]) -> str:
        name = match["name"]
        return str(variables[name]) if name else ""

    text = (bundled("sbatch_templates") / "job.sbatch.j2").read_text(encoding="utf-8")
    return _COMMENT_OR_VARIABLE.sub(replace, text)


def fill_with_jinja(path: Path, variables: Mapping[str, object]) -> str:
    """Fill in a site's own template, and refuse one that would not start the job."""
    import jinja2

    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
    try:
        source = decode(path.read_bytes(), str(path), fix=SAVE_AS_UTF8)
        text = environment.from_string(source).render(variables)
    except (OSError, ValueError, jinja2.TemplateError) as error:
        fix = "correct the template, or unset `template`"
        raise InputError(f"the template {path} cannot be used", f"{error}.", fix) from None
    if f"exec {variables['supervisor']}" not in text:
        raise InputError(f"the template {path} does not start the job", fix="end it with: exec {{ supervisor }}")
    return text
