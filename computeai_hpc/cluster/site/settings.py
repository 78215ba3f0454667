"""Lay settings over one another: built-in, the admin's, the user's, the project's."""

import copy
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from computeai_hpc.cluster.site.policy import Policy
from computeai_hpc.cluster.site.profile import Flavor, GpuType, Profile, Tool
from computeai_hpc.common.bundled import bundled
from computeai_hpc.errors import InputError, nearest
from computeai_hpc.spec.job import JobSpec, overlay
from computeai_hpc.spec.toml import TomlFile

ADMIN_FILE = Path("/etc/computeai/site.toml")
PROJECT_FILE = "computeai.toml"
# A project cannot move the workspace: `status` must find a job from any folder.
_PROJECT_KEYS = ("defaults", "snapshot_max_size", "link_over", "checkpoint_copy_max")
_TABLES: dict[str, type[msgspec.Struct]] = {"flavors": Flavor, "gpu_types": GpuType, "engines": Tool}
_SBATCH_VARIABLES = {
    "SBATCH_ACCOUNT": "account",
    "SLURM_CLUSTERS": "clusters",
    "SBATCH_CLUSTERS": "clusters",
    "SBATCH_CONSTRAINT": "constraint",
    "SBATCH_PARTITION": "partition",
    "SBATCH_QOS": "qos",
    "SBATCH_TIMELIMIT": "time",
}


def expand(text: str, environ: Mapping[str, str]) -> Path | None:
    """A path with ~ and $VARIABLES filled in, or None if one of them is not set."""
    pattern = r"\$(\w+)|\$\{(\w+)\}"
    text = re.sub(r"^~(?=/|$)", "${HOME}", text)
    if not all(environ.get(plain or braced) for plain, braced in re.findall(pattern, text)):
        return None
    return Path(re.sub(pattern, lambda match: environ[match[1] or match[2]], text))


def home(environ: Mapping[str, str]) -> Path:
    return Path(environ.get("HOME") or Path.home())


def user_file(environ: Mapping[str, str]) -> Path:
    return Path(environ.get("XDG_CONFIG_HOME") or home(environ) / ".config") / "computeai" / "config.toml"


def bundled_profiles() -> dict[str, Path]:
    return {path.stem: path for path in sorted(bundled("site-config").glob("*.toml"))}


def _profile_file(name: str) -> Path:
    if "/" in name or name.endswith(".toml"):
        return Path(name)
    profiles = bundled_profiles()
    if name.lower() not in profiles:
        fix = nearest(name, profiles) or "one of those, or the path of a .toml file"
        raise InputError(f'there is no site profile "{name}"', f"There are: {', '.join(profiles)}.", fix)
    return profiles[name.lower()]


class Settings:
    def __init__(
        self,
        environ: Mapping[str, str],
        project_folders: tuple[Path, ...] = (),
        admin_file: Path = ADMIN_FILE,
        project: str | None = None,
    ) -> None:
        self.profile = Profile()
        self.defaults = JobSpec()
        self.policy = Policy()
        self.sources: dict[str, str] = {}
        self.files: list[Path] = []
        self.ignored: list[str] = []

        admin, user = (TomlFile(path) if path.exists() else None for path in (admin_file, user_file(environ)))
        site, source = self._choose_site(environ, admin, user)
        if site != "generic":
            self._add_file(TomlFile(_profile_file(site)))
        self.profile = msgspec.structs.replace(self.profile, site=site)
        self.sources["site"] = source
        for file in filter(None, (admin, user)):
            self._add_file(file)
        if project:
            self._add_defaults({"project": project}, "computeai projects use")
        for folder in dict.fromkeys(project_folders):
            if (folder / PROJECT_FILE).exists():
                self._add_file(TomlFile(folder / PROJECT_FILE), _PROJECT_KEYS)
        for variable, key in _SBATCH_VARIABLES.items():
            if environ.get(variable):
                self._add_defaults({key: environ[variable]}, f"${variable}")
        if reservation := environ.get("SBATCH_RESERVATION"):
            self._add_defaults({"sbatch": [f"--reservation={reservation}"]}, "$SBATCH_RESERVATION")

    def _choose_site(
        self, environ: Mapping[str, str], admin: TomlFile | None, user: TomlFile | None
    ) -> tuple[str, str]:
        choices = [("generic", "built-in")]
        choices += [(str(f.table["site"]), str(f.path)) for f in (admin, user) if f and "site" in f.table]
        if environ.get("COMPUTEAI_SITE"):
            choices.append((environ["COMPUTEAI_SITE"], "$COMPUTEAI_SITE"))
        if admin:
            policy = Policy()
            policy.add(admin, admin.table.get("policy", {}))
            if "site" in policy.locked:
                locked = choices["site" in admin.table]
                if choices[-1][0] != locked[0]:
                    self.ignored.append(f"{choices[-1][1]}: site is locked to {locked[0]} by {admin.path}")
                return locked
        return choices[-1]

    def _add_file(self, file: TomlFile, keys: tuple[str, ...] = ()) -> None:
        self.files.append(file.path)
        values = file.known(file.table, keys or (*Profile.__struct_fields__, "defaults", "policy"))
        values.pop("site", None)
        policy = values.pop("policy", {})
        self._add_defaults(file.job_options(values.pop("defaults", {})), str(file.path))
        for key in values.keys() & _TABLES.keys():
            tables = file.convert(key, values[key], dict[str, Any])
            values[key] = {name: file.known(one, _TABLES[key].__struct_fields__, name) for name, one in tables.items()}
        values = {key: file.convert(key, value, Profile.__annotations__[key]) for key, value in values.items()}
        self.profile = msgspec.structs.replace(self.profile, **self._allowed(values, self.profile, str(file.path)))
        earlier = copy.deepcopy(self.policy)
        self.policy.add(file, policy)
        for bound, value in list(self.policy.bounded(self.profile)):
            # A later layer's bound is no way round an earlier layer's rules.
            if not earlier.objection(bound.key, value, getattr(self.profile, bound.key)):
                self.profile = msgspec.structs.replace(self.profile, **{bound.key: value})
                self.sources[bound.key] = bound.source

    def _add_defaults(self, values: dict[str, Any], source: str) -> None:
        self.defaults = overlay(self.defaults, JobSpec(**self._allowed(values, self.defaults, source)))

    def _allowed(self, values: dict[str, Any], current: Profile | JobSpec, source: str) -> dict[str, Any]:
        """A forbidden setting is passed over rather than refused: a new lock must not break `status`."""
        allowed = {}
        for key, value in values.items():
            if objection := self.policy.objection(key, value, getattr(current, key)):
                self.ignored.append(f"{source}: {objection}")
            else:
                allowed[key] = value
                self.sources[key] = source
        return allowed
