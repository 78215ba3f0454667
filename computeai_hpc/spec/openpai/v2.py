"""The second version, in YAML, with its templates."""

import re
from typing import Any

from computeai_hpc.common.problems import Problems
from computeai_hpc.spec.openpai import common
from computeai_hpc.spec.openpai.common import Converted
from computeai_hpc.spec.roles import Role, as_variable

_TEMPLATE = re.compile(r"<%([^%<]*)%>")
_KINDS = ("data", "output", "script")
_DESCRIPTIVE = ("protocolVersion", "type", "version", "contributor", "description")
_LONGEST_COMMAND = 100_000  # Linux allows an argument 128 KB
_FIELDS = {
    "ranks": "instances", "cpus": "resourcePerInstance.cpu", "mem": "resourcePerInstance.memoryMB",
    "gpus": "resourcePerInstance.gpu", "ports": "resourcePerInstance.ports", "command": "commands",
    "image": "dockerImage", "min_succeeded": "completion.minSucceededInstances",
    "min_failed": "completion.minFailedInstances",
}  # fmt: skip


class _ProtocolReader:
    def __init__(self, table: dict[str, Any], problems: Problems) -> None:
        self._problems, self._take = problems, problems.take
        self.notes: list[str] = []
        self.env: dict[str, str] = {}
        self.credentials: dict[str, tuple[str, str]] = {}
        self.most_retries = 0
        self._values = {name: self._take(table, "", name, dict, {}) for name in ("parameters", "secrets")}
        self._prerequisites: dict[tuple[str, str], dict[str, Any]] = {}
        for at, given in enumerate(self._take(table, "", "prerequisites", list, [])):
            item = self._take({"": given}, f"prerequisites[{at}]", "", dict)
            kind, name = (self._take(dict(item), f"prerequisites[{at}].", key, str) for key in ("type", "name"))
            if (kind, name) in self._prerequisites:
                problems.add(f"prerequisites[{at}].name", f'another {kind} is called "{name}" too')
            self._prerequisites[kind, name] = item
            if "plugin" in item or kind not in (*_KINDS, "dockerimage"):
                self.notes += common.unused({f"prerequisites[{at}].{'plugin' if 'plugin' in item else 'type'}": 0}, "")

    def _fill(self, text: str, path: str, own: dict[str, Any]) -> str:
        room = _LONGEST_COMMAND - len(text)

        def value(found: re.Match[str]) -> str:
            nonlocal room
            at: Any = self._values | own
            for step in re.findall(r"[^.\[\]]+", found[1].strip().removeprefix("$")):
                is_index = isinstance(at, list) and step.isdecimal() and len(step) < 9 and int(step) < len(at)
                at = at[int(step)] if is_index else at.get(step) if isinstance(at, dict) else None
            if at is None or isinstance(at, dict | list):
                self._problems.add(path, f"{found[1].strip()[:80]} is not defined as a single value")
            elif (room := room - len(str(at))) >= 0:
                return str(at)
            return ""

        filled = _TEMPLATE.sub(value, text)
        if room < 0:
            self._problems.add(path, f"it expands past {_LONGEST_COMMAND:,} characters")
        return filled

    def _prerequisite(self, table: dict[str, Any], prefix: str, key: str) -> dict[str, Any]:
        name = self._take(table, prefix, key, str, None if key == "dockerImage" else "")
        if name and (key.lower(), name) not in self._prerequisites:
            self._problems.add(prefix + key, f'no prerequisite of type {key.lower()} is called "{name}"')
        return self._prerequisites.get((key.lower(), name), {})

    def _image(self, table: dict[str, Any], prefix: str) -> str:
        if not (item := dict(self._prerequisite(table, prefix, "dockerImage"))):
            return ""
        inner = f"prerequisites.{item['name']}."
        image = self._fill(self._take(item, inner, "uri", str), f"{inner}uri", {}).strip()
        if auth := self._take(item, inner, "auth", dict, {}):
            auth = dict(auth)
            user, password = (
                self._fill(self._take(auth, f"{inner}auth.", key, str), f"{inner}auth.{key}", {})
                for key in ("username", "password")
            )
            self.credentials[image] = user, password
        return image

    def _lines(self, table: dict[str, Any], prefix: str, key: str, default: list[Any] | None) -> list[str]:
        listed = self._take(table, prefix, key, list, default)
        return [self._take({"": line}, f"{prefix}{key}[{at}]", "", str).strip() for at, line in enumerate(listed)]

    def role(self, name: str, given: Any, around: dict[str, Any]) -> Role:
        take, prefix = self._take, f"taskRoles.{name}."
        table = dict(take({"": given}, prefix[:-1], "", dict))
        each, completion = (
            dict(take(table, prefix, "resourcePerInstance", dict)),
            dict(take(table, prefix, "completion", dict, {})),
        )
        inner, outer = f"{prefix}resourcePerInstance.", f"deployments.taskRoles.{name}."
        ports, own = (
            dict(take(each, inner, "ports", dict, {})),
            {kind: self._prerequisite(table, prefix, kind) for kind in _KINDS},
        )
        lines = self._lines(table, prefix, "commands", None)
        if "".join(lines):
            lines = [
                "set -e",
                *self._lines(around, outer, "preCommands", []),
                *lines,
                *self._lines(around, outer, "postCommands", []),
            ]
        shell = self._fill(text := "\n".join(lines), f"{prefix}commands", own)
        if "$secrets" in text:  # a variable, unlike an argument, is hidden from other users
            self.env[variable := f"PAI_SECRET_COMMANDS_{as_variable(name)}"] = shell
            shell = f'eval "${variable}"'
        if retries := take(table, prefix, "taskRetryCount", int, 0):
            self.most_retries = -1 if -1 in (retries, self.most_retries) else max(retries, self.most_retries)
            self.notes.append(f"{prefix}taskRetryCount retries the whole job, since its ranks start together.")
        role = Role(
            name=name,
            ranks=take(table, prefix, "instances", int, 1),
            cpus=take(each, inner, "cpu", int),
            mem=f"{take(each, inner, 'memoryMB', int)}M",
            gpus=take(each, inner, "gpu", int, 0),
            shell=shell,
            image=self._image(table, prefix),
            ports={"http": 1, "ssh": 1} | {label: take(ports, f"{inner}ports.", label, int) for label in list(ports)},
            min_succeeded=max(0, take(completion, f"{prefix}completion.", "minSucceededInstances", int, 0)),
            min_failed=max(0, take(completion, f"{prefix}completion.", "minFailedInstances", int, 1)),
            fields={ours: prefix + theirs for ours, theirs in _FIELDS.items()} | {"name": prefix[:-1]},
        )
        for rest, path in ((table, prefix), (each, inner), (completion, f"{prefix}completion."), (around, outer)):
            self.notes += common.unused(rest, path)
        return role

    def deployment(self, table: dict[str, Any], wanted: str) -> dict[str, Any]:
        listed = [one for one in self._take(table, "", "deployments", list, []) if isinstance(one, dict)]
        chosen = next((one for one in listed if wanted and one.get("name") == wanted), None)
        if wanted and chosen is None:
            self._problems.add("defaults.deployment", f'no deployment is called "{wanted}"')
        self.notes += [
            f"deployments.{one.get('name')} is not used: defaults.deployment does not name it."
            for one in listed
            if one is not chosen
        ]
        return dict(self._take(dict(chosen or {}), "deployments.", "taskRoles", dict, {}))


def convert(table: dict[str, Any], problems: Problems) -> Converted:
    take, reader = problems.take, _ProtocolReader(table, problems)
    if (version := take(table, "", "protocolVersion", str, "2")) not in ("2", "2.0"):
        problems.add("protocolVersion", f"only 2 is known, not {version}")
    if (kind := take(table, "", "type", str, "job")) != "job":
        problems.add("type", f'it must be "job", not {kind}')
    name, defaults = take(table, "", "name", str), take(table, "", "defaults", dict, {})
    around, listed = (
        reader.deployment(table, take(defaults, "defaults.", "deployment", str, "")),
        take(table, "", "taskRoles", dict),
    )
    roles = [
        reader.role(key, given, dict(take(around, "deployments.taskRoles.", key, dict, {})))
        for key, given in listed.items()
    ]
    if not roles:
        problems.add("taskRoles", "there must be at least one")
    for stray in around:
        problems.add(f"deployments.taskRoles.{stray}", "there is no such role")
    retries = take(table, "", "jobRetryCount", int, 0) or reader.most_retries
    cluster, notes = take(defaults, "defaults.", "virtualCluster", str, "default"), reader.notes
    notes += common.unused(take(table, "", "extras", dict, {}), "extras.") + common.unused(defaults, "defaults.")
    notes += common.unused({key: 0 for key in table if key not in _DESCRIPTIVE}, "")
    if any(f"{role.name}-0" in other.shell for role in roles for other in roles):
        notes.append(
            f"Ranks have no names such as {roles[0].name}-0, and no SSH. Try: $PAI_HOST_IP_ROLE_0, or --launcher mpi"
        )
    spec = common.job(name, roles, ("jobRetryCount", retries), cluster, notes, problems, env=reader.env or None)
    return Converted(spec, notes, reader.credentials)
