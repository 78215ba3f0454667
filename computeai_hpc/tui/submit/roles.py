"""The dialog that edits one role."""

import shlex

from computeai_hpc.common.problems import Problems
from computeai_hpc.spec import roles
from computeai_hpc.spec.roles import Role
from computeai_hpc.tui.widgets.form import Answers, Question

QUESTIONS = (
    Question("name", "empty removes it"),
    Question("command"),
    Question("shell", "a line for bash, in place of a command"),
    Question("ranks", "1"),
    Question("cpus", "1, for each rank"),
    Question("mem", "2G"),
    Question("gpus", "0"),
    Question("gpu-type", "any"),
    Question("flavor", "in place of those four"),
    Question("ports", "names, such as grpc"),
)


def answers_of(role: Role | None) -> Answers:
    table = roles.as_table(role) if role else {}
    return {key: shlex.join(value) if isinstance(value, list | dict) else str(value) for key, value in table.items()}


def edited(every: list[Role], at: int, answers: Answers) -> list[Role]:
    """What the dialog does not ask about is kept."""
    if not answers["name"]:
        return every[:at] + every[at + 1 :]
    table, problems = roles.as_table(every[at]) if at < len(every) else {}, Problems("that role cannot be used")
    ports = {name: table.get("ports", {}).get(name, 1) for name in answers["ports"].replace(",", " ").split()}
    table = {key: value for key, value in (table | answers | {"ports": ports}).items() if value != ""}
    changed = [*every[:at], roles.parse_role(table, f"roles[{at}].", problems), *every[at + 1 :]]
    roles.check(changed, None, problems)
    problems.check()
    return changed
