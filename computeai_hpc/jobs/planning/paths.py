"""Translate URIs such as hdfs:// into paths on this cluster."""

import os
import pwd
import re
from collections.abc import Mapping

from msgspec.structs import replace

from computeai_hpc.cluster.site.profile import Profile
from computeai_hpc.cluster.site.settings import expand
from computeai_hpc.common.problems import Problems
from computeai_hpc.errors import InputError
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.spec.roles import Role

# These variables must end up as paths. Each has this name in an OpenPAI file.
_OPENPAI_FOLDERS = {"PAI_DATA_DIR": "dataDir", "PAI_OUTPUT_DIR": "outputDir", "PAI_CODE_DIR": "codeDir"}
_ANY_HOST = r"[\w.:-]*"


def read_path_map(spec: JobSpec, profile: Profile, environ: Mapping[str, str]) -> dict[str, str]:
    """Return the folder for each URI of the site's path_map and of --map-path, with the longest URI first."""
    pairs = list(profile.path_map.items())
    for typed in spec.map_path or []:
        prefix, _, text = typed.partition("=")
        pairs.append((prefix, text))
    path_map = {}
    for prefix, text in pairs:
        path = expand(text, environ)
        if "://" not in prefix or path is None or not path.is_absolute():
            fix = "--map-path hdfs://=/scratch/me"
            raise InputError(f'"{prefix}={text}" does not map a URI to a full path', fix=fix)
        if not prefix.endswith("://"):
            prefix = prefix.rstrip("/")
        path_map[prefix] = str(path)
    return dict(sorted(path_map.items(), key=lambda pair: -len(pair[0])))


def _substitute(pattern: str, literal: str, text: str) -> str:
    return re.sub(pattern, lambda _: literal, text)


class _PathTranslator:
    """Translates the texts of one job, and collects the fields whose URIs are not mapped."""

    def __init__(self, path_map: dict[str, str], job_name: str) -> None:
        self.problems = Problems("the job names paths that this cluster does not have")
        self._path_map = path_map
        self._job_name = job_name
        self._user = pwd.getpwuid(os.getuid()).pw_name

    def translate_text(self, text: str) -> str:
        """Replace the mapped URIs anywhere in a text."""
        for prefix, path in self._path_map.items():
            # With no host in the prefix, any host will do.
            pattern = re.escape(prefix).replace(":///", f"://{_ANY_HOST}/")
            if prefix.endswith("://"):
                pattern += _ANY_HOST
            else:
                pattern += r"(?![\w.-])"
            text = _substitute(pattern, path, text)
        return text

    def translate_path(self, text: str, field: str) -> str:
        """Translate a text that must become a path, and in which no shell will fill in OpenPAI's variables."""
        text = _substitute(r"\$\{?PAI_USER_?NAME\}?", self._user, text)
        text = _substitute(r"\$\{?PAI_JOB_NAME\}?", self._job_name, text)
        text = self.translate_text(text)
        if "://" in text:
            scheme = text.partition("://")[0]
            self.problems.add(field, f"{text} is not mapped. Try: --map-path {scheme}://=/a/folder")
        return text

    def translate_words(self, words: list[str]) -> list[str]:
        return [self.translate_text(word) for word in words]

    def translate_role(self, role: Role) -> Role:
        return replace(role, shell=self.translate_text(role.shell), command=self.translate_words(role.command))

    def translate_variables(self, variables: dict[str, str]) -> dict[str, str]:
        translated = {}
        for name, value in variables.items():
            if name in _OPENPAI_FOLDERS:
                translated[name] = self.translate_path(value, _OPENPAI_FOLDERS[name])
            else:
                translated[name] = self.translate_text(value)
        return translated

    def make_openpai_variables(self) -> dict[str, str]:
        """Return those of OpenPAI's variables that are known at the submit."""
        variables = {}
        if "hdfs://" in self._path_map:
            variables["PAI_DEFAULT_FS_URI"] = self._path_map["hdfs://"]
        return variables | {"PAI_USER_NAME": self._user, "PAI_USERNAME": self._user, "PAI_JOB_NAME": self._job_name}


def translate(spec: JobSpec, path_map: dict[str, str]) -> JobSpec:
    """Return the job with paths for its URIs, and with OpenPAI's variables if it wants those."""
    if not path_map and not spec.pai_variables:
        return spec
    translator = _PathTranslator(path_map, spec.name or "")
    variables = translator.translate_variables(spec.env or {})
    if spec.pai_variables:
        variables = translator.make_openpai_variables() | variables
    spec = replace(spec, env=variables or None)
    if spec.roles:
        spec = replace(spec, roles=list(map(translator.translate_role, spec.roles)))
    if spec.command:
        spec = replace(spec, command=translator.translate_words(spec.command))
    if spec.registry_auth:
        spec = replace(spec, registry_auth=translator.translate_path(spec.registry_auth, _name_auth_field(spec)))
    translator.problems.check()
    return spec


def _name_auth_field(spec: JobSpec) -> str:
    return "authFile" if spec.is_from_openpai else "--registry-auth"
