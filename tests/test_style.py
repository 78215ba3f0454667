"""The rules of CONTRIBUTING.md that ruff has no check for."""

import ast
from collections import Counter
from functools import cache
from graphlib import TopologicalSorter

import pytest

from tests.support import CHECKOUT

BRANCHES = (ast.If, ast.IfExp, ast.For, ast.AsyncFor, ast.While, ast.ExceptHandler, ast.match_case)
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


@cache
def read_source():
    files = sorted((CHECKOUT / "computeai_hpc").rglob("*.py"))
    return {file.relative_to(CHECKOUT): ast.parse(file.read_text()) for file in files}


@cache
def all_nodes():
    return [(file, node) for file, tree in read_source().items() for node in ast.walk(tree)]


def count_branches(function):
    count = 1
    for node in ast.walk(function):
        if isinstance(node, BRANCHES):
            count += 1
        elif isinstance(node, ast.BoolOp):
            count += len(node.values) - 1
        elif isinstance(node, ast.comprehension):
            count += 1 + len(node.ifs)
    return count


def is_nested_conditional(node):
    if not isinstance(node, ast.IfExp):
        return False
    return sum(isinstance(part, ast.IfExp) for part in ast.walk(node)) > 1


def is_conditional_statement(node):
    return isinstance(node, ast.Expr) and isinstance(node.value, (ast.IfExp, ast.BoolOp))


def is_joined_assignment(node):
    """A swap is one idea, and is allowed."""
    if not isinstance(node, ast.Assign):
        return False
    names = node.targets[0]
    if not isinstance(names, ast.Tuple) or not isinstance(node.value, ast.Tuple):
        return False
    return set(map(ast.unparse, names.elts)) != set(map(ast.unparse, node.value.elts))


def is_times_flag(node):
    if not isinstance(node, ast.BinOp) or not isinstance(node.op, ast.Mult):
        return False
    name = ast.unparse(node.right).rpartition(".")[2]
    return isinstance(node.right, ast.Compare) or name.startswith(("is_", "has_", "bool(", "not "))


def has_too_many_branches(node):
    return isinstance(node, FUNCTIONS) and count_branches(node) > 20


def has_a_fragment_for_a_docstring(node):
    docstring = ast.get_docstring(node) if isinstance(node, FUNCTIONS) else None
    if docstring is None:
        return False
    first_line = docstring.splitlines()[0]
    return not first_line[0].isupper() or not first_line.rstrip('")`').endswith(".")


@pytest.mark.parametrize(
    ("is_faulty", "example"),
    [
        (is_nested_conditional, "x = 1 if a else 2 if b else 3"),
        (is_conditional_statement, "a() if b else c()"),
        (is_joined_assignment, "a, b = 1, 2"),
        (is_times_flag, "words = ['--quiet'] * plan.is_quiet"),
        (has_too_many_branches, "def f():\n" + "    if a: pass\n" * 20),
        (has_a_fragment_for_a_docstring, "def f():\n    'and all of its variables'"),
    ],
)
def test_one_idea_to_a_line(is_faulty, example):
    assert any(map(is_faulty, ast.walk(ast.parse(example))))
    assert [f"{file}:{node.lineno}" for file, node in all_nodes() if is_faulty(node)] == []


def test_few_functions_have_over_ten_branches():
    counts = [count_branches(node) for _, node in all_nodes() if isinstance(node, FUNCTIONS)]
    assert sum(count > 10 for count in counts) / len(counts) <= 0.04


def test_no_file_has_over_400_lines():
    assert [file for file in read_source() if (CHECKOUT / file).read_text().count("\n") > 400] == []


def test_each_class_has_a_name_of_its_own():
    names = Counter(node.name.lstrip("_") for _, node in all_nodes() if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def find_imports(node, modules):
    """Yield the modules that code imports when it runs, in functions too."""
    if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        return
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    if isinstance(node, ast.ImportFrom):
        for alias in node.names:
            submodule = f"{node.module}.{alias.name}"
            yield submodule if submodule in modules else node.module
    for child in ast.iter_child_nodes(node):
        yield from find_imports(child, modules)


def test_no_imports_go_in_a_circle():
    trees = {}
    for file, tree in read_source().items():
        module = ".".join(file.with_suffix("").parts).removesuffix(".__init__")
        # The probe is imported under its own name, in the user's Python.
        trees[module.removeprefix("computeai_hpc.runtime.inject.")] = tree
    # The top of the package offers the public names, and imports each when it is first used.
    del trees["computeai_hpc"]
    imports = {module: set(find_imports(tree, trees)) & trees.keys() for module, tree in trees.items()}
    assert any(imports.values())
    TopologicalSorter(imports).prepare()  # Raises an error that names a circle.
