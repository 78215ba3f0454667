"""The examples of --help and of the manual are ones that the product takes."""

import re
import shlex
import tomllib

import click
import pytest

from computeai_hpc.cli.main import computeai, read_summary_and_examples
from tests.guides import blocks
from tests.support import CHECKOUT

PAGES = [*CHECKOUT.glob("*.md"), *(page for page in (CHECKOUT / "docs").glob("*.md") if page.name != "commands.md")]
GLOBAL_OPTIONS = {"--cluster": 2, "--debug": 1}  # Each has so many words.


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def parse(line):
    unquoted = re.sub(r'"select [^"]*"', "SQL", line)  # A statement's < and > are not the shell's.
    words = shlex.split(re.split(r" [|<>]| -- ", unquoted)[0], comments=True)[1:]
    context = computeai.make_context("computeai", [], resilient_parsing=True)
    command = computeai
    while words and words[0] in GLOBAL_OPTIONS:
        del words[: GLOBAL_OPTIONS[words[0]]]
    while isinstance(command, click.Group) and words and not words[0].startswith("-"):
        command = command.get_command(context, words.pop(0))
    # Only the parser, since the files that examples name do not exist.
    found, surplus, _ = command.make_parser(click.Context(command, **command.context_settings)).parse_args(words)
    assert not surplus or command.name == "sbatch", line
    assert all(found[one.name] for one in command.params if one.required), line


def every_command(group, path=""):
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        yield f"{path}{name}", command
        if isinstance(command, click.Group):
            yield from every_command(command, f"{path}{name} ")


def test_every_command_has_an_example():
    for path, command in every_command(computeai):
        assert command.hidden or f"  computeai {path}" in command.get_help(click.Context(command)), path
    for name in computeai.list_commands(click.Context(computeai)):
        for line in read_summary_and_examples(name)[1]:
            parse(line)


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_a_page(page):
    for block in (*blocks(page, "sh"), *blocks(page, "console")):
        for line in re.findall(r"^(?:\$ )?(computeai (?!run \[).*)", block.replace("\\\n", ""), re.M):
            parse(line)
    for block in blocks(page, "toml"):
        assert tomllib.loads(block)
    for block in blocks(page, "python"):
        compile(block, page, "exec")
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        assert not anchor or anchor in list_anchors(file), f"{target}#{anchor}"


def test_the_architecture_names_files_that_exist():
    paths = [str(path) for path in CHECKOUT.glob("computeai_hpc/**/*.py")]
    named = re.findall(r"`([\w/]+\.py)`", (CHECKOUT / "docs/architecture.md").read_text())
    assert named
    for name in named:
        assert "NAME" in name or any(path.endswith(f"/{name}") for path in paths), name


@pytest.mark.parametrize(
    "topic", ["jobs", "data", "code", "models", "images", "deployments", "keys", "routes", "providers", "catalogue"]
)
def test_every_topic_is_listed_alike(user, topic):
    assert user.json(topic) == user.json(topic, "list") == []
    if topic != "jobs":  # which has no commands under it
        assert user(topic, "--json", "list").stdout.strip() == "[]"


@pytest.mark.parametrize("topic", ["data", "images", "deployments", "routes", "providers", "clusters"])
def test_every_rm_takes_yes(user, topic):
    assert '"nothing"' in user(topic, "rm", "nothing", "-y", status=2).stderr
