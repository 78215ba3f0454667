"""The first version, in JSON."""

import posixpath
import re
import shlex
from typing import Any

from computeai_hpc.common.problems import Problems
from computeai_hpc.spec.openpai import common
from computeai_hpc.spec.openpai.common import Converted
from computeai_hpc.spec.roles import Role

FOLDERS = {"dataDir": "PAI_DATA_DIR", "outputDir": "PAI_OUTPUT_DIR", "codeDir": "PAI_CODE_DIR"}
_FIELDS = {
    "name": "name", "ranks": "taskNumber", "cpus": "cpuNumber", "mem": "memoryMB", "gpus": "gpuNumber",
    "command": "command", "ports": "portList", "min_succeeded": "minSucceededTaskCount",
    "min_failed": "minFailedTaskCount",
}  # fmt: skip


def _uri(text: str) -> str:
    return re.sub(r"^\$\{?PAI_DEFAULT_FS_URI\}?", "hdfs://", text.strip())


def _role(given: Any, at: int, gpu_type: str, notes: list[str], problems: Problems) -> Role:
    table, ports = problems.take({"": given}, f"taskRoles[{at}]", "", dict), {"http": 1, "ssh": 1}
    prefix = f"taskRoles[{at}]."
    for number, entry in enumerate(problems.take(table, prefix, "portList", list, [])):
        port, inner = (
            problems.take({"": entry}, f"{prefix}portList[{number}]", "", dict),
            f"{prefix}portList[{number}].",
        )
        ports[problems.take(port, inner, "label", str)] = problems.take(port, inner, "portNumber", int, 1)
        if problems.take(port, inner, "beginAt", int, 0):
            notes.append(f"{inner}beginAt is not used: nodes are shared, so free ports are chosen.")
        notes += common.unused(port, inner)
    role = Role(
        name=problems.take(table, prefix, "name", str),
        ranks=problems.take(table, prefix, "taskNumber", int, 1),
        cpus=problems.take(table, prefix, "cpuNumber", int, 1),
        mem=f"{problems.take(table, prefix, 'memoryMB', int)}M",
        gpus=(gpus := problems.take(table, prefix, "gpuNumber", int, 0)),
        gpu_type=gpu_type if gpus else "",
        shell=problems.take(table, prefix, "command", str),
        ports=ports,
        min_succeeded=problems.take(table, prefix, "minSucceededTaskCount", int, 0),
        min_failed=problems.take(table, prefix, "minFailedTaskCount", int, 1),
        fields={ours: prefix + theirs for ours, theirs in _FIELDS.items()} | {"gpu_type": "gpuType", "image": "image"},
    )
    notes += common.unused(table, prefix)
    return role


def convert(table: dict[str, Any], problems: Problems) -> Converted:
    notes: list[str] = []
    name, image = problems.take(table, "", "jobName", str), problems.take(table, "", "image", str).strip()
    if not image:
        problems.add("image", "it is empty")
    gpu_type, listed = problems.take(table, "", "gpuType", str, ""), problems.take(table, "", "taskRoles", list)
    roles = [_role(given, at, gpu_type, notes, problems) for at, given in enumerate(listed)]
    if not roles:
        problems.add("taskRoles", "there must be at least one")
    own = problems.take(table, "", "jobEnvs", dict, {})
    env = {key: problems.take(own, "jobEnvs.", key, str, "") for key in list(own)}
    env |= {variable: _uri(uri) for key, variable in FOLDERS.items() if (uri := problems.take(table, "", key, str, ""))}
    setup = ['mkdir -p "$PAI_OUTPUT_DIR"'] * ("PAI_OUTPUT_DIR" in env)
    if code := env.get("PAI_CODE_DIR"):  # every rank tries, and one is first
        link = shlex.quote(f"./{posixpath.basename(code.rstrip('/'))}")
        setup.append(f'ln -sT "$PAI_CODE_DIR" {link} 2>/dev/null || test -d {link}')
    enough = problems.take(table, "", "killAllOnCompletedTaskNumber", int, 0)
    if not 0 <= enough <= max(1, sum(role.ranks for role in roles)):
        problems.add("killAllOnCompletedTaskNumber", f"it must be from 0 to the number of tasks, not {enough}")
    spec = common.job(
        name,
        roles,
        ("retryCount", problems.take(table, "", "retryCount", int, 0)),
        problems.take(table, "", "virtualCluster", str, "default"),
        notes,
        problems,
        image=image,
        registry_auth=_uri(problems.take(table, "", "authFile", str, "")) or None,
        end_after=str(enough) if enough else None,
        env=env or None,
        setup=setup or None,
    )
    return Converted(spec, notes + common.unused(table, ""))
