"""Convert the second version of OpenPAI's job file, which is YAML with <% templates %>."""

import re
from typing import Any

from computeai_hpc.common.problems import Problems
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.spec.openpai import common
from computeai_hpc.spec.openpai.common import Converted
from computeai_hpc.spec.roles import Role, as_variable

_TEMPLATE = re.compile(r"<%([^%<]*)%>")
_KINDS = ("data", "output", "script")  # A role's templates can refer to prerequisites of these types.
_DESCRIPTIVE = ("protocolVersion", "type", "version", "contributor", "description")
_LONGEST_COMMAND = 100_000  # Linux allows 128 KB for one argument.
# Each field of Role has this name in the file.
_FIELDS = {
    "ranks": "instances", "cpus": "resourcePerInstance.cpu", "mem": "resourcePerInstance.memoryMB",
    "gpus": "resourcePerInstance.gpu", "ports": "resourcePerInstance.ports", "command": "commands",
    "image": "dockerImage", "min_succeeded": "completion.minSucceededInstances",
    "min_failed": "completion.minFailedInstances",
}  # fmt: skip


def _look_up(values: Any, expression: str) -> Any:
    """Return the value that a template such as $data.uri[0] names, or None if there is none."""
    for step in re.findall(r"[^.\[\]]+", expression.removeprefix("$")):
        if isinstance(values, dict):
            values = values.get(step)
        elif isinstance(values, list) and _is_index(step, values):
            values = values[int(step)]
        else:
            return None
    return values


def _is_index(text: str, items: list[Any]) -> bool:
    return text.isdecimal() and len(text) < 9 and int(text) < len(items)


class _ProtocolReader:
    """Converts the roles of one file, and collects what they add to the whole job."""

    def __init__(self, table: dict[str, Any], problems: Problems) -> None:
        self.notes: list[str] = []
        self.variables: dict[str, str] = {}
        self.credentials: dict[str, tuple[str, str]] = {}
        self.most_retries = 0
        self._problems = problems
        self._template_values = {name: self._take_table(table, "", name, {}) for name in ("parameters", "secrets")}
        self._prerequisites: dict[tuple[str, str], dict[str, Any]] = {}
        for position, given in enumerate(problems.take(table, "", "prerequisites", list, [])):
            self._add_prerequisite(given, f"prerequisites[{position}]")

    def _take_table(
        self, table: dict[str, Any], prefix: str, key: str, default: dict[str, Any] | None = None
    ) -> dict[str, Any]:
        """Return a copy of an inner table, because reading empties a table, and a YAML alias may share it."""
        return dict(self._problems.take(table, prefix, key, dict, default))

    def _add_prerequisite(self, given: Any, path: str) -> None:
        item = self._problems.convert(path, given, dict)
        kind = self._problems.convert(f"{path}.type", item.get("type"), str)
        name = self._problems.convert(f"{path}.name", item.get("name"), str)
        if (kind, name) in self._prerequisites:
            self._problems.add(f"{path}.name", f'another {kind} is called "{name}" too')
        self._prerequisites[kind, name] = item
        if "plugin" in item:
            self.notes += common.note_unused(["plugin"], f"{path}.")
        elif kind not in (*_KINDS, "dockerimage"):
            self.notes += common.note_unused(["type"], f"{path}.")

    def _fill(self, text: str, path: str, prerequisites: dict[str, Any]) -> str:
        """Replace the templates in a text, which may refer to a role's `prerequisites` too."""
        values = self._template_values | prerequisites
        room = _LONGEST_COMMAND - len(text)

        def replace(template: re.Match[str]) -> str:
            nonlocal room
            expression = template[1].strip()
            value = _look_up(values, expression)
            if value is None or isinstance(value, dict | list):
                self._problems.add(path, f"{expression[:80]} is not defined as a single value")
                return ""
            room -= len(str(value))
            return str(value) if room >= 0 else ""

        filled = _TEMPLATE.sub(replace, text)
        if room < 0:
            self._problems.add(path, f"it expands past {_LONGEST_COMMAND:,} characters")
        return filled

    def _take_filled(self, table: dict[str, Any], prefix: str, key: str) -> str:
        return self._fill(self._problems.take(table, prefix, key, str), prefix + key, {})

    def _take_prerequisite(self, table: dict[str, Any], prefix: str, key: str, default: str | None) -> dict[str, Any]:
        """Return the prerequisite that a role names under a key. Without a default, the key is required."""
        name = self._problems.take(table, prefix, key, str, default)
        kind = key.lower()
        if name and (kind, name) not in self._prerequisites:
            self._problems.add(prefix + key, f'no prerequisite of type {kind} is called "{name}"')
        return self._prerequisites.get((kind, name), {})

    def _take_image(self, table: dict[str, Any], role_prefix: str) -> str:
        item = dict(self._take_prerequisite(table, role_prefix, "dockerImage", default=None))
        if not item:
            return ""
        prefix = f"prerequisites.{item.get('name')}."
        image = self._take_filled(item, prefix, "uri").strip()
        auth = self._take_table(item, prefix, "auth", {})
        if auth:
            user = self._take_filled(auth, f"{prefix}auth.", "username")
            password = self._take_filled(auth, f"{prefix}auth.", "password")
            self.credentials[image] = (user, password)
        return image

    def _take_lines(self, table: dict[str, Any], prefix: str, key: str, default: list[Any] | None) -> list[str]:
        lines = []
        for position, line in enumerate(self._problems.take(table, prefix, key, list, default)):
            lines.append(self._problems.convert(f"{prefix}{key}[{position}]", line, str).strip())
        return lines

    def _take_shell(self, name: str, table: dict[str, Any], deployed: dict[str, Any]) -> str:
        """Return a role's commands as one script, between the commands that the deployment has for the role."""
        prefix = f"taskRoles.{name}."
        prerequisites = {kind: self._take_prerequisite(table, prefix, kind, default="") for kind in _KINDS}
        lines = self._take_lines(table, prefix, "commands", None)
        if any(lines):
            before = self._take_lines(deployed, f"deployments.{prefix}", "preCommands", [])
            after = self._take_lines(deployed, f"deployments.{prefix}", "postCommands", [])
            lines = ["set -e", *before, *lines, *after]
        text = "\n".join(lines)
        script = self._fill(text, f"{prefix}commands", prerequisites)
        if "$secrets" not in text:
            return script
        # A variable, unlike an argument, is hidden from other users.
        variable = f"PAI_SECRET_COMMANDS_{as_variable(name)}"
        self.variables[variable] = script
        return f'eval "${variable}"'

    def _take_retries(self, table: dict[str, Any], prefix: str) -> None:
        retries = self._problems.take(table, prefix, "taskRetryCount", int, 0)
        if not retries:
            return
        if common.RETRY_FOR_EVER in (retries, self.most_retries):
            self.most_retries = common.RETRY_FOR_EVER
        else:
            self.most_retries = max(retries, self.most_retries)
        self.notes.append(f"{prefix}taskRetryCount retries the whole job, since its ranks start together.")

    def _convert_ports(self, counts: dict[str, Any], prefix: str) -> dict[str, int]:
        ports = {label: self._problems.convert(prefix + label, count, int) for label, count in counts.items()}
        return common.USUAL_PORTS | ports

    def _convert_role(self, name: str, given: Any, deployed: dict[str, Any]) -> Role:
        take = self._problems.take
        path = f"taskRoles.{name}"
        prefix = f"{path}."
        in_resources = f"{prefix}resourcePerInstance."
        in_completion = f"{prefix}completion."
        table = dict(self._problems.convert(path, given, dict))
        resources = self._take_table(table, prefix, "resourcePerInstance")
        completion = self._take_table(table, prefix, "completion", {})
        ports = self._take_table(resources, in_resources, "ports", {})
        shell = self._take_shell(name, table, deployed)
        self._take_retries(table, prefix)
        fields = {ours: prefix + theirs for ours, theirs in _FIELDS.items()}
        role = Role(
            name=name,
            ranks=take(table, prefix, "instances", int, 1),
            cpus=take(resources, in_resources, "cpu", int),
            mem=f"{take(resources, in_resources, 'memoryMB', int)}M",
            gpus=take(resources, in_resources, "gpu", int, 0),
            shell=shell,
            image=self._take_image(table, prefix),
            ports=self._convert_ports(ports, f"{in_resources}ports."),
            min_succeeded=max(0, take(completion, in_completion, "minSucceededInstances", int, 0)),
            min_failed=max(0, take(completion, in_completion, "minFailedInstances", int, 1)),
            fields=fields | {"name": path},
        )
        self.notes += common.note_unused(table, prefix)
        self.notes += common.note_unused(resources, in_resources)
        self.notes += common.note_unused(completion, in_completion)
        self.notes += common.note_unused(deployed, f"deployments.{prefix}")
        return role

    def _take_deployment(self, table: dict[str, Any], wanted: str) -> dict[str, Any]:
        """Return what the deployment called `wanted` adds to each role, by the role's name."""
        chosen = None
        for deployment in self._problems.take(table, "", "deployments", list, []):
            if not isinstance(deployment, dict) or deployment is chosen:
                continue
            name = deployment.get("name")
            if chosen is None and wanted and name == wanted:
                chosen = deployment
            else:
                self.notes.append(f"deployments.{name} is not used: defaults.deployment does not name it.")
        if chosen is not None:
            return self._take_table(dict(chosen), "deployments.", "taskRoles", {})
        if wanted:
            self._problems.add("defaults.deployment", f'no deployment is called "{wanted}"')
        return {}

    def take_roles(self, table: dict[str, Any], deployment_name: str) -> list[Role]:
        """Return the file's roles, with what the chosen deployment adds to them."""
        deployment = self._take_deployment(table, deployment_name)
        roles = []
        for name, given in self._take_table(table, "", "taskRoles").items():
            deployed = self._take_table(deployment, "deployments.taskRoles.", name, {})
            roles.append(self._convert_role(name, given, deployed))
        if not roles:
            self._problems.add("taskRoles", "there must be at least one role")
        for stray in deployment:
            self._problems.add(f"deployments.taskRoles.{stray}", "there is no such role")
        return roles


def _check_protocol(table: dict[str, Any], problems: Problems) -> None:
    version = problems.take(table, "", "protocolVersion", str, "2")
    if version not in ("2", "2.0"):
        problems.add("protocolVersion", f"only 2 is known, not {version}")
    kind = problems.take(table, "", "type", str, "job")
    if kind != "job":
        problems.add("type", f'it must be "job", not {kind}')


def _note_host_names(roles: list[Role]) -> list[str]:
    """Warn of commands that use the host names which OpenPAI gives its tasks."""
    if not any(f"{role.name}-0" in other.shell for role in roles for other in roles):
        return []
    return [f"Ranks have no names such as {roles[0].name}-0, and no SSH. Try: $PAI_HOST_IP_ROLE_0, or --launcher mpi"]


def convert(table: dict[str, Any], problems: Problems) -> Converted:
    """Return the job in a parsed file, and add what is wrong with the file to `problems`."""
    reader = _ProtocolReader(table, problems)
    _check_protocol(table, problems)
    name = problems.take(table, "", "name", str)
    defaults = problems.take(table, "", "defaults", dict, {})
    deployment_name = problems.take(defaults, "defaults.", "deployment", str, "")
    roles = reader.take_roles(table, deployment_name)
    retry_count = problems.take(table, "", "jobRetryCount", int, 0) or reader.most_retries
    virtual_cluster = problems.take(defaults, "defaults.", "virtualCluster", str, "default")
    extras = problems.take(table, "", "extras", dict, {})
    spec = JobSpec(
        name=common.make_job_name(name),
        roles=roles,
        partition=common.choose_partition(virtual_cluster),
        env=reader.variables or None,
    )
    spec, last_notes = common.finish(spec, "jobRetryCount", retry_count, problems)
    notes = [
        *reader.notes,
        *common.note_unused(extras, "extras."),
        *common.note_unused(defaults, "defaults."),
        *common.note_unused((key for key in table if key not in _DESCRIPTIVE), ""),
        *_note_host_names(roles),
        *last_notes,
    ]
    return Converted(spec, notes, reader.credentials)
