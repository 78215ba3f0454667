"""Prints docs/commands.md: `make docs`."""

import click

from computeai_hpc.cli.main import computeai

INTRODUCTION = """\
# Commands

Made by `make docs` from the commands' own help.

| Exit status | Meaning |
|---|---|
| 0 | Done. |
| 1 | The job or the operation failed. |
| 2 | The input was refused, and nothing was changed. |
| 3 | The cluster cannot be reached. |
| 130 | Ctrl-C detached from a job, which goes on. |

Results go to stdout and progress to stderr. JOB is a job's name or its Slurm id.
"""


def text():
    root = click.Context(computeai, info_name="computeai", terminal_width=110, max_content_width=110)
    sections, seen = [INTRODUCTION], set()
    for name in computeai.list_commands(root):
        command = computeai.get_command(root, name)
        context = click.Context(command, root, name)
        sections.append(f"## {name}\n\n```\n{command.get_help(context)}\n```\n")
        for word, inner in sorted(getattr(command, "commands", {}).items()):
            if not inner.hidden and inner.help not in seen:  # data, code and models share most of theirs
                seen.add(inner.help)
                sections.append(f"```\n{inner.get_help(click.Context(inner, context, word))}\n```\n")
    return "\n".join(sections)


if __name__ == "__main__":
    print(text(), end="")
