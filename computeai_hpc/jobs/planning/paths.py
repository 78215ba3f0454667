"""hdfs:// and its kind, as paths on this cluster."""

import os
import pwd
import re
from collections.abc import Mapping

import msgspec

from computeai_hpc.cluster.site.profile import Profile
from computeai_hpc.cluster.site.settings import expand
from computeai_hpc.common.problems import Problems
from computeai_hpc.errors import InputError
from computeai_hpc.spec.job import JobSpec

_FIELDS = {"PAI_DATA_DIR": "dataDir", "PAI_OUTPUT_DIR": "outputDir", "PAI_CODE_DIR": "codeDir"}


def mapping(spec: JobSpec, profile: Profile, environ: Mapping[str, str]) -> dict[str, str]:
    """The longest prefix first."""
    found = {}
    for prefix, text in [*profile.path_map.items(), *(typed.partition("=")[::2] for typed in spec.map_path or [])]:
        if "://" not in prefix or (path := expand(text, environ)) is None or not path.is_absolute():
            raise InputError(
                f'"{prefix}={text}" does not map a URI to a full path', fix="--map-path hdfs://=/scratch/me"
            )
        found[prefix if prefix.endswith("://") else prefix.rstrip("/")] = str(path)
    return dict(sorted(found.items(), key=lambda pair: -len(pair[0])))


def _mapped(text: str, prefixes: dict[str, str]) -> str:
    for prefix, path in prefixes.items():
        # With no host in the prefix, any host will do.
        pattern = re.escape(prefix).replace(":///", r"://[\w.:-]*/") + (
            r"[\w.:-]*" if prefix.endswith("://") else r"(?![\w.-])"
        )
        text = re.sub(pattern, path.replace("\\", r"\\"), text)
    return text


def translate(spec: JobSpec, prefixes: dict[str, str]) -> JobSpec:
    if not prefixes and not spec.pai_variables:
        return spec
    user, problems = pwd.getpwuid(os.getuid()).pw_name, Problems("the job names paths that this cluster does not have")

    def path(text: str, field: str | None) -> str:
        for variable, value in (("PAI_USER_?NAME", user), ("PAI_JOB_NAME", spec.name or "")) if field else ():
            text = re.sub(rf"\$\{{?{variable}\}}?", value.replace("\\", r"\\"), text)
        text = _mapped(text, prefixes)
        if field and "://" in text:
            problems.add(field, f"{text} is not mapped. Try: --map-path {text.partition('://')[0]}://=/a/folder")
        return text

    env = {name: path(value, _FIELDS.get(name)) for name, value in (spec.env or {}).items()}
    if spec.pai_variables:
        env = {"PAI_USER_NAME": user, "PAI_USERNAME": user, "PAI_JOB_NAME": spec.name or ""} | env
        env = ({"PAI_DEFAULT_FS_URI": prefixes["hdfs://"]} if "hdfs://" in prefixes else {}) | env
    roles = [
        msgspec.structs.replace(r, shell=path(r.shell, None), command=[path(w, None) for w in r.command])
        for r in spec.roles or []
    ]
    auth = spec.registry_auth and path(spec.registry_auth, "authFile" if spec.pai_variables else "--registry-auth")
    problems.check()
    command = spec.command and [path(word, None) for word in spec.command]
    return msgspec.structs.replace(spec, env=env or None, roles=roles or None, registry_auth=auth, command=command)
