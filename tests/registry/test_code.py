import json


def test_every_job_can_import_shared_code(user):
    user.write("lib/tools/__init__.py", "from .inner import VALUE")
    user.write("lib/tools/inner.py", "VALUE = 7")
    user.write("lib/tools/__pycache__/old.pyc")
    user.write("lib/my-helper.py", "VALUE = 8")
    user("code", "add", "lib/tools/")
    assert "--name my_helper" in user("code", "add", "lib/my-helper.py", status=2).stderr
    user("code", "add", "lib/my-helper.py", "--name", "my_helper")
    assert [(item["name"], item["files"]) for item in json.loads(user("code", "list", "--json").stdout)] == [
        ("my_helper", 1),
        ("tools", 2),
    ]
    user.run("--wait", "python", "-c", "import tools, my_helper; print(tools.VALUE + my_helper.VALUE)")
    assert user.log() == "15\n" and user.status()["shared_code"] == ["my_helper@1", "tools@1"]
    user("code", "get", "my_helper.py")
    assert (user.project / "my_helper.py").read_text() == "VALUE = 8"
    user("code", "rm", "my_helper", "-y")
    assert "--fresh-code" in user("resume", "job", status=2).stderr


def test_what_would_break_imports_is_refused(user):
    user.write("random.py")
    user.write("lib/pyproject.toml")
    user.write("lib/src/inner/__init__.py")
    assert "would hide the module" in user("code", "add", "random.py", status=2).stderr
    assert "lib/src/inner" in user("code", "add", "lib", status=2).stderr
