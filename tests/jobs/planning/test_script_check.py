"""The check before the queue, which refuses only what is certain."""

import subprocess
import sys

import pytest

from computeai_hpc.client import Client
from computeai_hpc.client.arguments import new_job_id
from computeai_hpc.errors import InputError
from computeai_hpc.spec.job import JobSpec
from tests.recipes.test_recipes import write_model

MISSING = "import no_such_module\n"
REFUSED = {
    "plain": ({"a.py": "import os\n" + MISSING}, "a.py, line 2,"),
    "from": ({"a.py": "from no_such_module.nn import Linear\n"}, "a.py, line 1,"),
    "after installed packages": ({"a.py": "import numpy, click\n" + MISSING}, "a.py, line 2,"),
    "after harmless lines": (
        {"a.py": "import os, warnings\nos.environ['A'] = '1'\nwarnings.simplefilter('ignore')\n" + MISSING},
        "a.py, line 4,",
    ),
    "after an optional import": ({"a.py": "try: import apex\nexcept ImportError: pass\n" + MISSING}, "a.py, line 3,"),
    "after an own module": ({"a.py": "import b\n" + MISSING, "b.py": "def f(): open('x')\n"}, "a.py, line 2,"),
    "in an own module": ({"a.py": "import b\n", "b.py": "import a\n" + MISSING}, "b.py, line 2,"),
    "in a package": (
        {"a.py": "from p import Net\n", "p/__init__.py": "from .q.net import Net\n", "p/q/net.py": MISSING},
        "p/q/net.py, line 1,",
    ),
    "as Windows saves it": ({"a.py": b"\xef\xbb\xbfimport os\r\nimport no_such_module\r\n"}, "a.py, line 2,"),
}
# Each of these scripts really runs, although it names a module that a plain search does not find.
WORKING = {
    "optional": {"a.py": "try:\n    import no_such_module\nexcept ImportError:\n    pass\n"},
    "conditional": {"a.py": "import typing\nif typing.TYPE_CHECKING:\n    import no_such_module\n"},
    "in a function": {"a.py": "def plot():\n    import no_such_module\n"},
    "after an exit": {"a.py": "raise SystemExit\n" + MISSING},
    "path insert": {"a.py": "import sys\nsys.path.insert(0, 'lib')\nimport b\n", "lib/b.py": ""},
    "path addition": {"a.py": "import sys as s\ns.path += ['lib']\nimport b\n", "lib/b.py": ""},
    "path by name": {"a.py": "from sys import path\npath += ['lib']\nimport b\n", "lib/b.py": ""},
    "path from a module": {
        "a.py": "import _init_paths\nimport b\n",
        "_init_paths.py": "import sys\nsys.path.append('lib')\n",
        "lib/b.py": "",
    },
    "path from a submodule": {
        "a.py": "from tools import paths\nimport b\n",
        "tools/paths.py": "import site\nsite.addsitedir('lib')\n",
        "lib/b.py": "",
    },
    "made by the script": {"a.py": "import os\nos.system('touch b.py')\nimport b\n"},
    "a made-up submodule": {"a.py": "import os.path\nimport xml.etree.ElementTree\n"},
    "an optional module that is broken": {"a.py": "try: import b\nexcept Exception: pass\n", "b.py": "print 1\n"},
    "a name that hides a file": {"a.py": "from p import b\n", "p/__init__.py": "b = 1\n", "p/b.py": MISSING},
    "another encoding": {"a.py": b"# coding: latin-1\nname = '\xe9'\n"},
}


def write_all(user, texts):
    for name, text in texts.items():
        user.write(name, text)


def refusal(user, *argv, **options):
    error = user("run", *argv, status=2, **options).stderr
    assert user.json("jobs", "--all") == []
    return error


def make_environment(user, **modules):
    folder = user.home / "environment"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    for name, text in modules.items():
        user.write(next(folder.glob("lib/*/site-packages")) / f"{name}.py", text)
    return folder


@pytest.mark.parametrize(("texts", "place"), REFUSED.values(), ids=REFUSED)
def test_a_missing_import_is_refused(user, texts, place):
    write_all(user, texts)
    assert f'{place} needs the module "no_such_module"' in refusal(user, "a.py")


@pytest.mark.parametrize("texts", WORKING.values(), ids=WORKING)
def test_a_script_that_works_is_accepted(user, texts):
    write_all(user, texts)
    user("run", "--dry-run", "a.py")
    user.shell("python", "a.py")


@pytest.mark.parametrize("text", ["print 'a'\n", "if 1:\n\tpass\n        pass\n", "return\n", "a = 1\0\n"])
def test_a_script_that_does_not_compile_is_refused(user, text):
    user.write("a.py", text.encode())
    assert "does not compile" in refusal(user, "python", "-u", "a.py")


def test_nothing_of_the_project_is_run_or_written(user):
    for name in ("a.py", "p/__init__.py", "p/b.py", "json.py", "re.py"):
        user.write(name, "open('ran', 'w')\n")
    user.write("c.py", MISSING)
    before = set(user.project.rglob("*"))
    user("run", "--dry-run", "a.py")
    user("run", "--dry-run", "python", "-m", "p.b")
    refusal(user, "c.py")
    assert set(user.project.rglob("*")) == before


def test_the_jobs_python_decides(user):
    environment = make_environment(user, only_there="", vendoring="import sys\nsys.path.insert(0, 'lib')\n")
    user.write("a.py", "import only_there\n")
    user.write("b.py", "import numpy\n")
    user.write("c.py", "import vendoring\nimport vendored\n")
    user("run", "--dry-run", "--python", environment, "a.py")
    user("run", "--dry-run", "--python", environment, "c.py")
    assert '"only_there"' in refusal(user, "a.py")
    assert f"{environment}/bin/python" in refusal(user, "--python", environment, "b.py")


def test_modules_and_launchers_are_checked(user):
    user.write("p/__main__.py", MISSING)
    user.write("a.py", MISSING)
    assert "p/__main__.py, line 1," in refusal(user, "python", "-m", "p")
    assert 'the command needs the module "q"' in refusal(user, "python", "-m", "q.train")
    assert "a.py, line 1," in refusal(user, "torchrun", "--nproc-per-node", 1, "a.py")


def test_what_the_job_gets_later_is_not_refused(user):
    user.write("a.py", "import computeai\nimport later\n")
    user.write("lib/later.py")
    refusal(user, "a.py")
    user("run", "--dry-run", "--env", "PYTHONPATH=lib", "a.py")
    user("run", "--dry-run", "--env", "PYTHONPATH=/only/on/the/nodes", "a.py")
    user("run", "--dry-run", "--setup", "touch ran", "a.py")
    assert not (user.project / "ran").exists()
    user.run("python", "-c", "", name="first")
    user("run", "--dry-run", "--after", "first", "a.py")
    user("code", "add", "lib/later.py")
    user.run("--wait", "a.py")


def test_an_unknown_python_gets_a_note(user):
    user.write("a.py", "type Vector[T] = (\n")
    result = user("run", "--dry-run", "--setup", "source env.sh", "a.py")
    assert "cannot compile a.py, line 1" in result.stdout + result.stderr


@pytest.mark.parametrize("settings", ["[defaults]\ncheck = false", '[policy]\ndisabled = ["check"]'])
def test_the_check_can_be_turned_off(user, settings):
    user.write("a.py", MISSING)
    user("run", "--dry-run", "--no-check", "a.py")
    user.configure(settings)
    user("run", "--dry-run", "a.py")


def test_the_python_of_a_module_is_checked(alice):
    library = alice.write(alice.home / "library/from_module.py").parent
    alice.write(alice.home / "modules/science", f"#%Module\nprepend-path PYTHONPATH {library}\n")
    alice.write("a.py", "import from_module\n")
    alice.write("b.py", "import from_module\n" + MISSING)
    environ = {"MODULEPATH": str(alice.home / "modules")}
    assert "b.py, line 2," in refusal(alice, "--module", "science", "b.py", env=environ)
    alice("run", "--dry-run", "--module", "only-on-nodes", "b.py", env=environ)
    alice.run("--wait", "--module", "science", "a.py", env=environ)


@pytest.mark.parametrize("command", ["finetune", "eval"])
def test_a_recipe_is_not_held_to_the_python_on_the_path(user, command):
    write_model(user)
    user.write("talk.jsonl", '{"instruction": "Does it rain?", "output": "No"}\n')
    user("models", "add", "weights")
    user("data", "add", "talk.jsonl")
    path = f"{make_environment(user)}/bin:{user.environ['PATH']}"
    user(command, "weights", "--data", "talk", "--dry-run", env={"PATH": path})


@pytest.mark.parametrize("way", ["a submodule", "an alias", "an editable install"])
def test_an_installed_package_may_provide_a_later_import(user, way):
    environment = make_environment(user)
    packages = next(environment.glob("lib/*/site-packages"))
    user.write("lib/later.py")
    user.write("a.py", "import tool\nimport later\n")
    adding = "import sys\nsys.path.append('lib')\n"
    if way == "a submodule":
        write_all(user, {packages / "tool/__init__.py": "", packages / "tool/imports.py": adding})
        user.write("a.py", "import tool.imports\nimport later\n")
    elif way == "an alias":
        user.write(packages / "tool.py", "import os, sys\nsys.modules['later'] = os\n")
    else:
        checkout = user.home / "checkout"
        user.write(packages / "tool.pth", f"{checkout}\n")
        write_all(user, {checkout / "tool/__init__.py": "from . import paths\n", checkout / "tool/paths.py": adding})
    user.shell(environment / "bin/python", "a.py")
    user("run", "--dry-run", "--python", environment, "a.py")


def test_the_finder_of_transformers_hides_no_missing_module(user):
    environment = make_environment(user, transformers="import sys\nsys.meta_path\n")
    user.write("a.py", "import transformers\n" + MISSING)
    assert "a.py, line 2," in refusal(user, "--python", environment, "a.py")


def test_a_launcher_that_starts_another_python_is_not_refused(user):
    python = make_environment(user, only_there="") / "bin/python"
    user.write("a.py", "import only_there\n")
    user("run", "--dry-run", "torchrun", "--no-python", python, "a.py")


def test_what_slurm_or_a_template_puts_around_the_job_is_not_refused(user):
    user.write("a.py", MISSING)
    for flag in ("--srun=--container-image=torch.sqsh", "--sbatch=--uenv=pytorch", "--srun=--environment=torch"):
        user("run", "--dry-run", flag, "a.py")
    refusal(user, "--sbatch=--comment=container", "a.py")
    template = user.write("job.j2", "#!/bin/bash\n{{ sbatch_lines }}\nmodule load science\nexec {{ supervisor }}\n")
    user.configure(f'template = "{template}"')
    user("run", "--dry-run", "a.py")


def test_the_submit_form_activates_no_environment_as_the_user_types(user):
    # Bash reads this file whenever it starts, as it must to activate an environment.
    startup = user.write(user.home / "startup", "touch started\n")
    user.write("a.py", MISSING)
    client = Client(user.environ)
    spec = JobSpec(command=["a.py"], conda="half-typed", env={"BASH_ENV": str(startup)})
    form = client.for_screen(lambda: False)
    form.jobs.submit(spec, str(user.project), new_job_id(), dry_run=True)
    assert not (user.project / "started").exists()
    client.jobs.submit(spec, str(user.project), new_job_id(), dry_run=True)
    assert (user.project / "started").exists()
    with pytest.raises(InputError, match="no_such_module"):
        form.jobs.submit(JobSpec(command=["a.py"]), str(user.project), new_job_id(), dry_run=True)
