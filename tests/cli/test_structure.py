"""How commands and screens are registered, and what the front ends may import."""

import ast
from pathlib import Path

import pytest

from computeai_hpc.cli.main import COMMANDS, read_summary_and_examples
from computeai_hpc.client import types
from tests.support import CHECKOUT

PACKAGE = CHECKOUT / "computeai_hpc"


def list_imported_packages(path):
    """Return the packages of computeai_hpc that a file imports anywhere, even for a type checker alone."""
    names = []
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
    return {name.split(".")[1] for name in names if name.startswith("computeai_hpc.")}


@pytest.mark.parametrize(
    ("front_end", "own"), [("cli", {"cli", "tui", "__version__"}), ("tui", {"tui"}), ("api", {"api"})]
)
def test_a_front_end_imports_nothing_below_the_client(front_end, own):
    for path in (PACKAGE / front_end).rglob("*.py"):
        assert list_imported_packages(path) <= {"client", "spec", "common", "errors", *own}, path


def test_every_file_of_a_command_is_registered_once_and_has_a_summary():
    names = [name for section in COMMANDS.values() for name in section]
    assert sorted(names) == sorted(path.stem for path in (PACKAGE / "cli/commands").glob("[!_]*.py"))
    for name in names:
        summary, examples = read_summary_and_examples(name)
        assert summary.endswith(".") and examples, name


def test_the_types_at_run_time_are_those_that_a_type_checker_sees():
    declared = {}
    for node in ast.walk(ast.parse(Path(types.__file__).read_text())):
        if isinstance(node, ast.ImportFrom):
            for alias in node.names:
                declared[alias.asname] = f"{node.module}:{alias.name}"
    for name, place in types._ARGUMENT_MODULES.items():
        assert declared[name] == f"computeai_hpc.{place}"
        assert getattr(types, name)
