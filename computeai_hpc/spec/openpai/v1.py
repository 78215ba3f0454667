"""Convert the first version of OpenPAI's job file, which is JSON."""

import posixpath
import re
import shlex
from typing import Any

from computeai_hpc.common.problems import Problems
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.spec.openpai import common
from computeai_hpc.spec.openpai.common import Converted
from computeai_hpc.spec.roles import Role

FOLDERS = {"dataDir": "PAI_DATA_DIR", "outputDir": "PAI_OUTPUT_DIR", "codeDir": "PAI_CODE_DIR"}
# Each field of Role has this name in the file.
_FIELDS = {
    "name": "name", "ranks": "taskNumber", "cpus": "cpuNumber", "mem": "memoryMB", "gpus": "gpuNumber",
    "command": "command", "ports": "portList", "min_succeeded": "minSucceededTaskCount",
    "min_failed": "minFailedTaskCount",
}  # fmt: skip


def _clean_uri(text: str) -> str:
    return re.sub(r"^\$\{?PAI_DEFAULT_FS_URI\}?", "hdfs://", text.strip())


def _take_ports(table: dict[str, Any], prefix: str, notes: list[str], problems: Problems) -> dict[str, int]:
    ports = dict(common.USUAL_PORTS)
    for position, entry in enumerate(problems.take(table, prefix, "portList", list, [])):
        path = f"{prefix}portList[{position}]"
        port = problems.convert(path, entry, dict)
        count = problems.take(port, f"{path}.", "portNumber", int, 1)
        label = problems.take(port, f"{path}.", "label", str)
        ports[label] = count
        if problems.take(port, f"{path}.", "beginAt", int, 0):
            notes.append(f"{path}.beginAt is not used: nodes are shared, so free ports are chosen.")
        notes += common.note_unused(port, f"{path}.")
    return ports


def _convert_role(given: Any, path: str, gpu_type: str, notes: list[str], problems: Problems) -> Role:
    table = problems.convert(path, given, dict)
    prefix = f"{path}."
    ports = _take_ports(table, prefix, notes, problems)
    name = problems.take(table, prefix, "name", str)
    ranks = problems.take(table, prefix, "taskNumber", int, 1)
    cpus = problems.take(table, prefix, "cpuNumber", int, 1)
    megabytes = problems.take(table, prefix, "memoryMB", int)
    gpus = problems.take(table, prefix, "gpuNumber", int, 0)
    fields = {ours: prefix + theirs for ours, theirs in _FIELDS.items()}
    role = Role(
        name=name,
        ranks=ranks,
        cpus=cpus,
        mem=f"{megabytes}M",
        gpus=gpus,
        gpu_type=gpu_type if gpus else "",
        shell=problems.take(table, prefix, "command", str),
        ports=ports,
        min_succeeded=problems.take(table, prefix, "minSucceededTaskCount", int, 0),
        min_failed=problems.take(table, prefix, "minFailedTaskCount", int, 1),
        fields=fields | {"gpu_type": "gpuType", "image": "image"},
    )
    notes += common.note_unused(table, prefix)
    return role


def _take_roles(table: dict[str, Any], notes: list[str], problems: Problems) -> list[Role]:
    gpu_type = problems.take(table, "", "gpuType", str, "")
    roles = []
    for position, given in enumerate(problems.take(table, "", "taskRoles", list)):
        roles.append(_convert_role(given, f"taskRoles[{position}]", gpu_type, notes, problems))
    if not roles:
        problems.add("taskRoles", "there must be at least one role")
    return roles


def _take_variables(table: dict[str, Any], problems: Problems) -> dict[str, str]:
    given = problems.take(table, "", "jobEnvs", dict, {})
    variables = {name: problems.convert(f"jobEnvs.{name}", value, str, "") for name, value in given.items()}
    for key, variable in FOLDERS.items():
        uri = problems.take(table, "", key, str, "")
        if uri:
            variables[variable] = _clean_uri(uri)
    return variables


def _make_setup_lines(variables: dict[str, str]) -> list[str]:
    """Return the shell lines that prepare the folders which OpenPAI gives a task."""
    lines = []
    if "PAI_OUTPUT_DIR" in variables:
        lines.append('mkdir -p "$PAI_OUTPUT_DIR"')
    code_folder = variables.get("PAI_CODE_DIR")
    if code_folder:
        link = shlex.quote(f"./{posixpath.basename(code_folder.rstrip('/'))}")
        # Every rank tries to make the link, and only the first succeeds.
        lines.append(f'ln -sT "$PAI_CODE_DIR" {link} 2>/dev/null || test -d {link}')
    return lines


def _take_end_after(table: dict[str, Any], roles: list[Role], problems: Problems) -> str | None:
    count = problems.take(table, "", "killAllOnCompletedTaskNumber", int, 0)
    ranks = sum(role.ranks for role in roles)
    if not 0 <= count <= max(1, ranks):
        problems.add("killAllOnCompletedTaskNumber", f"it must be from 0 to the number of tasks, not {count}")
    return str(count) if count else None


def convert(table: dict[str, Any], problems: Problems) -> Converted:
    """Return the job in a parsed file, and add what is wrong with the file to `problems`."""
    notes: list[str] = []
    name = problems.take(table, "", "jobName", str)
    image = problems.take(table, "", "image", str).strip()
    if not image:
        problems.add("image", "it is empty")
    roles = _take_roles(table, notes, problems)
    variables = _take_variables(table, problems)
    end_after = _take_end_after(table, roles, problems)
    retry_count = problems.take(table, "", "retryCount", int, 0)
    virtual_cluster = problems.take(table, "", "virtualCluster", str, "default")
    auth_file = problems.take(table, "", "authFile", str, "")
    spec = JobSpec(
        name=common.make_job_name(name),
        roles=roles,
        partition=common.choose_partition(virtual_cluster),
        image=image,
        registry_auth=_clean_uri(auth_file) or None,
        end_after=end_after,
        env=variables or None,
        setup=_make_setup_lines(variables) or None,
    )
    spec, last_notes = common.finish(spec, "retryCount", retry_count, problems)
    return Converted(spec, notes + last_notes + common.note_unused(table, ""), credentials={})
