import ast
import subprocess
import sys

from computeai_hpc.storage.workspace import runtime_bundle

PROGRAMS = [
    "computeai_hpc.recipes.inference.shard.main",
    "computeai_hpc.runtime.entry",
    "computeai_hpc.runtime.supervisor.main",
    "computeai_hpc.runtime.rank.main",
    "computeai_hpc.serving.gateway.main",
    "computeai_hpc.serving.gateway.llm.judge",
    "computeai_hpc.serving.sessions.server",
]


def imports_at_run_time(node):
    if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("computeai_hpc"):
        yield ast.unparse(node)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imports_at_run_time(child)


def test_the_copy_holds_every_program_of_a_job_and_all_that_its_functions_import(tmp_path):
    bundle = tmp_path / "bundle"
    runtime_bundle.install(bundle)
    statements = {f"import {program}" for program in PROGRAMS}
    for path in (bundle / "computeai_hpc").rglob("*.py"):
        statements.update(imports_at_run_time(ast.parse(path.read_text())))
    start = (bundle / "start.py").read_text().partition("os._exit")[0]
    check = bundle / "check.py"
    check.write_text(start + "\n".join(sorted(statements)) + "\nprint(sys.modules['computeai_hpc'].__file__)")
    printed = subprocess.check_output([sys.executable, "-I", "-S", check], text=True)
    assert printed.startswith(str(bundle))
    assert not (bundle / "computeai_hpc/cli").exists()
