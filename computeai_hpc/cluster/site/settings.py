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
_ALL_KEYS = (*Profile.__struct_fields__, "defaults", "policy")
# A project cannot move the workspace: `status` must find a job from any folder.
_PROJECT_KEYS = ("defaults", "snapshot_max_size", "link_over", "checkpoint_copy_max")
# Each of these settings holds named tables of one type.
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
    """Return a path with ~ and $VARIABLES filled in, or None if one of the variables is not set."""
    pattern = r"\$(\w+)|\$\{(\w+)\}"
    text = re.sub(r"^~(?=/|$)", "${HOME}", text)
    if not all(environ.get(plain or braced) for plain, braced in re.findall(pattern, text)):
        return None
    return Path(re.sub(pattern, lambda match: environ[match[1] or match[2]], text))


def home(environ: Mapping[str, str]) -> Path:
    """Return the user's home folder."""
    return Path(environ.get("HOME") or Path.home())


def user_file(environ: Mapping[str, str]) -> Path:
    """Return the path of the user's own settings."""
    return Path(environ.get("XDG_CONFIG_HOME") or home(environ) / ".config") / "computeai" / "config.toml"


def bundled_profiles() -> dict[str, Path]:
    """Return the file of each site profile that comes with the package, by name."""
    return {path.stem: path for path in sorted(bundled("site-config").glob("*.toml"))}


def _find_profile(name: str) -> Path:
    if "/" in name or name.endswith(".toml"):
        return Path(name)
    profiles = bundled_profiles()
    if name.lower() not in profiles:
        fix = nearest(name, profiles) or "one of those, or the path of a .toml file"
        raise InputError(f'there is no site profile "{name}"', f"There are: {', '.join(profiles)}.", fix)
    return profiles[name.lower()]


def _open_if_present(path: Path) -> TomlFile | None:
    return TomlFile(path) if path.exists() else None


class Settings:
    """The profile, the default options and the policy that result from all layers."""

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
        self.sources: dict[str, str] = {}  # For each setting, the file or variable that has set it.
        self.files: list[Path] = []
        self.ignored: list[str] = []  # The settings that a policy forbids, each with the reason.

        admin = _open_if_present(admin_file)
        user = _open_if_present(user_file(environ))
        self._add_site_profile(*self._choose_site(environ, admin, user))
        for file in filter(None, (admin, user)):
            self._add_file(file)
        if project:
            self._add_defaults({"project": project}, "computeai projects use")
        for folder in dict.fromkeys(project_folders):
            project_file = _open_if_present(folder / PROJECT_FILE)
            if project_file:
                self._add_file(project_file, _PROJECT_KEYS)
        self._add_sbatch_variables(environ)

    def _choose_site(
        self, environ: Mapping[str, str], admin: TomlFile | None, user: TomlFile | None
    ) -> tuple[str, str]:
        """Return the name of the site's profile, and where that name comes from."""
        admins_choice = _read_site(admin) or ("generic", "built-in")
        site, source = _read_site(user) or admins_choice
        if environ.get("COMPUTEAI_SITE"):
            site = environ["COMPUTEAI_SITE"]
            source = "$COMPUTEAI_SITE"
        if admin is None or not _locks_site(admin):
            return site, source
        locked_site, _ = admins_choice
        if site != locked_site:
            self.ignored.append(f"{source}: site is locked to {locked_site} by {admin.path}")
        return admins_choice

    def _add_site_profile(self, site: str, source: str) -> None:
        if site != "generic":
            self._add_file(TomlFile(_find_profile(site)))
        self.profile = msgspec.structs.replace(self.profile, site=site)
        self.sources["site"] = source

    def _add_sbatch_variables(self, environ: Mapping[str, str]) -> None:
        for variable, key in _SBATCH_VARIABLES.items():
            if environ.get(variable):
                self._add_defaults({key: environ[variable]}, f"${variable}")
        reservation = environ.get("SBATCH_RESERVATION")
        if reservation:
            self._add_defaults({"sbatch": [f"--reservation={reservation}"]}, "$SBATCH_RESERVATION")

    def _add_file(self, file: TomlFile, keys: tuple[str, ...] = _ALL_KEYS) -> None:
        """Add one layer, which may have these keys. Its policy binds only the layers after it."""
        self.files.append(file.path)
        source = str(file.path)
        values = file.known(file.table, keys)
        values.pop("site", None)
        policy = values.pop("policy", {})
        defaults = file.job_options(values.pop("defaults", {}))
        for name in defaults.keys() & {"from_", "overwrite"}:
            key = name.removesuffix("_")
            raise file.error(key, f'"{key}" is for one job, and cannot be a default', "that key in the job's job.toml")
        self._add_defaults(defaults, source)
        allowed = self._keep_allowed(_convert_settings(file, values), self.profile, source)
        self.profile = msgspec.structs.replace(self.profile, **allowed)
        self._add_policy(file, policy)

    def _add_policy(self, file: TomlFile, table: Any) -> None:
        """Add a layer's policy, and bring the settings so far within its bounds."""
        earlier = copy.deepcopy(self.policy)
        self.policy.add(file, table)
        for bound, value in self.policy.list_broken_bounds(self.profile):
            # A later layer's bound is no way round an earlier layer's rules.
            if not earlier.objection(bound.key, value, getattr(self.profile, bound.key)):
                self.profile = msgspec.structs.replace(self.profile, **{bound.key: value})
                self.sources[bound.key] = bound.source

    def _add_defaults(self, values: dict[str, Any], source: str) -> None:
        self.defaults = overlay(self.defaults, JobSpec(**self._keep_allowed(values, self.defaults, source)))

    def _keep_allowed(self, values: dict[str, Any], current: Profile | JobSpec, source: str) -> dict[str, Any]:
        """Return the values that the policy allows. Others are ignored, so that a new lock cannot break `status`."""
        allowed = {}
        for key, value in values.items():
            objection = self.policy.objection(key, value, getattr(current, key))
            if objection:
                self.ignored.append(f"{source}: {objection}")
            else:
                allowed[key] = value
                self.sources[key] = source
        return allowed


def _read_site(file: TomlFile | None) -> tuple[str, str] | None:
    """Return the site that a file names, with the file's path."""
    if file and "site" in file.table:
        return str(file.table["site"]), str(file.path)
    return None


def _locks_site(file: TomlFile) -> bool:
    policy = Policy()
    policy.add(file, file.table.get("policy", {}))
    return "site" in policy.locked


def _convert_settings(file: TomlFile, values: dict[str, Any]) -> dict[str, Any]:
    """Check a file's settings, and return them with the types that Profile has."""
    values = dict(values)
    for key in values.keys() & _TABLES.keys():
        fields = _TABLES[key].__struct_fields__
        tables = file.convert(key, values[key], dict[str, Any])
        values[key] = {name: file.known(table, fields, name) for name, table in tables.items()}
    return {key: file.convert(key, value, Profile.__annotations__[key]) for key, value in values.items()}
