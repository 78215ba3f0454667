"""Carry the site's settings for pip over to uv, which does not read them."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from computeai_hpc.registry.tools.running import step

# Each of these overrides those before it.
_SECTIONS = ("global", "install", ":env:")
# Addresses may hold a password, so they go in variables, which other users cannot see.
_VARIABLES = {
    "index-url": ("UV_DEFAULT_INDEX", " "),
    "extra-index-url": ("UV_INDEX", " "),
    "find-links": ("UV_FIND_LINKS", ","),
    "constraint": ("UV_CONSTRAINT", " "),
    "trusted-host": ("UV_INSECURE_HOST", " "),
    "cert": ("SSL_CERT_FILE", " "),
    "client-cert": ("SSL_CLIENT_CERT", " "),
    "retries": ("UV_HTTP_RETRIES", " "),
}


class UvSettings(NamedTuple):
    variables: dict[str, str]
    no_index: bool


def _read_pip_settings(python: Path, environ: Mapping[str, str]) -> dict[str, str]:
    listed = step([python, "-m", "pip", "config", "list"], environ)
    found = re.findall(r"""^(\S+)\.([\w-]+)=['"](.*)['"]$""", listed, re.MULTILINE)
    settings = {}
    for wanted in _SECTIONS:
        for section, name, value in found:
            if section == wanted:
                settings[name.removeprefix("default-")] = value.replace("\\n", " ").strip()
    return settings


def for_uv(python: Path, environ: Mapping[str, str]) -> UvSettings:
    """Ask the pip of `python` for its settings. A variable of uv's own that the user has set is kept."""
    settings = _read_pip_settings(python, environ)
    # Like pip, this takes the best version of all the indexes.
    variables = {"UV_INDEX_STRATEGY": "unsafe-best-match", "UV_SYSTEM_CERTS": "1"}
    for name, (variable, separator) in _VARIABLES.items():
        if settings.get(name):
            variables[variable] = separator.join(settings[name].split())
    if timeout := settings.get("timeout"):
        variables["UV_HTTP_TIMEOUT"] = str(max(1, round(float(timeout))))
    variables |= environ
    if proxy := settings.get("proxy"):
        variables |= dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), proxy)
    return UvSettings(variables, settings.get("no-index", "").lower() in ("1", "on", "true", "yes"))
