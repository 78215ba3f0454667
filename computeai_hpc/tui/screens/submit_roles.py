"""Convert between a role and the answers of the dialog that edits it."""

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


def make_answers(role: Role) -> Answers:
    answers = {}
    for key, value in roles.as_table(role).items():
        answers[key] = shlex.join(value) if isinstance(value, list | dict) else str(value)
    return answers


def apply_answers(all_roles: list[Role], index: int, answers: Answers) -> list[Role]:
    """Return the roles with one changed, removed, or added at the end. What the dialog does not ask about is kept."""
    before = all_roles[:index]
    after = all_roles[index + 1 :]
    if not answers["name"]:
        return before + after
    old_table = roles.as_table(all_roles[index]) if index < len(all_roles) else {}
    old_port_counts = old_table.get("ports", {})
    ports = {name: old_port_counts.get(name, 1) for name in answers["ports"].replace(",", " ").split()}
    merged = old_table | answers | {"ports": ports}
    table = {key: value for key, value in merged.items() if value != ""}
    problems = Problems("that role cannot be used")
    changed = [*before, roles.parse_role(table, f"roles[{index}].", problems), *after]
    roles.check(changed, None, problems)
    problems.check()
    return changed
