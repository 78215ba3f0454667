import json
import os
import time
from pathlib import Path

import pytest

from computeai_hpc.client import Client
from computeai_hpc.common import progress
from computeai_hpc.errors import ComputeAIError
from tests.registry.conftest import tar_of, tree
from tests.support import until


def data(user, *argv, **options):
    return json.loads(user("data", *argv, "--json", **options).stdout)


def workspace(user):
    return user.home / ".local/share/computeai/local"


def inode(item, name):
    return os.stat(f"{item['path']}/{name}").st_ino


@pytest.fixture
def first(user):
    for name in ("a.txt", "b.txt", "sub/c.txt"):
        user.write(f"set/{name}", name)
    user.write("set/large.bin", bytes(range(256)) * 8192)
    return data(user, "add", "set")


def test_a_new_version_stores_only_what_changed(user, first):
    before = tree(first["path"])
    user.write("set/a.txt", "A.txt")
    (user.project / "set/b.txt").rename(user.project / "set/moved.txt")
    os.utime(user.project / "set/large.bin")
    second = data(user, "add", "set/")
    assert (second["version"], second["files"], second["new_files"], second["new_size"]) == (2, 4, 1, 5)
    assert inode(first, "large.bin") == inode(second, "large.bin")
    assert tree(first["path"]) == before and tree(workspace(user) / "datasets/set") == tree(user.project / "set")
    changes = {change["path"]: change["change"] for change in data(user, "diff", "set@1", "set@2")}
    assert changes == {"a.txt": "changed", "b.txt": "removed", "moved.txt": "added"}
    user("data", "rm", "set@2", "--yes")
    assert tree(workspace(user) / "datasets/set") == before
    assert data(user, "add", "set")["version"] == 3  # a number means one thing for ever
    user("data", "rm", "set", typed="y\n")
    assert data(user, "list") == [] == os.listdir(workspace(user) / "datasets")
    assert os.listdir(workspace(user) / "store/datasets") == []


def test_edit(user, first):
    user.write("new=1.txt", "new")
    second = data(user, "edit", "set", "--add", "new=1.txt=sub/", "--add", "new=1.txt=a.txt", "--remove", "*.bin")
    assert tree(second["path"]) == {
        "a.txt": b"new",
        "b.txt": b"b.txt",
        "sub/c.txt": b"sub/c.txt",
        "sub/new=1.txt": b"new",
    }
    third = data(user, "edit", "set", "sub/c.txt", env={"EDITOR": "sed -i s/sub/top/"})
    assert (third["version"], third["new_files"], tree(third["path"])["sub/c.txt"]) == (3, 1, b"top/c.txt")
    assert tree(first["path"]) == tree(user.project / "set")
    assert "no new version" in user("data", "edit", "set", "a.txt", env={"EDITOR": "true"}).stderr
    for mistake, message in (
        ("--remove=nothing", "matches"),
        ("--add=train.py=../x", "not a path inside"),
        ("a.tx", "a.txt"),
    ):
        assert message in user("data", "edit", "set", mistake, status=2).stderr


def test_get_checks_and_overwrites_nothing(user, first):
    user("data", "get", "set", "out")
    assert (
        tree(user.project / "out") == tree(first["path"])
        and inode(first, "a.txt") != os.stat(user.project / "out/a.txt").st_ino
    )
    user.write("out/a.txt", "mine")
    assert "exists, and differs" in user("data", "get", "set", "out", status=2).stderr
    assert data(user, "get", "set", "out", "--force", "--only", "a.*")["files"] == 1
    stored = Path(first["path"], "b.txt")
    before = stored.stat()
    stored.chmod(0o644)
    stored.write_text("B.txt")
    os.utime(stored, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "altered" in user("data", "get", "set", "other", status=1).stderr
    assert not data(user, "check", "set", "--checksums", status=1)["whole"]


def test_a_link_copies_nothing_and_removes_nothing(user, first):
    linked = data(user, "add", "set", "--link", "--name", "big")
    assert inode(linked, "a.txt") == os.stat(user.project / "set/a.txt").st_ino and linked["new_size"] == 0
    assert data(user, "diff", "set", "big") == []
    user.write("set/a.txt", "grown since")
    assert "1 changed, such as a.txt" in user("data", "show", "big").stderr
    assert "not ours to change" in user("data", "edit", "big", "--remove", "a.txt", status=2).stderr
    single = data(user, "add", "set/b.txt", "--link")
    assert Path(single["path"], "b.txt").read_text() == "b.txt"
    mode = os.stat(user.project / "set").st_mode
    for name in ("big", "b"):
        user("data", "rm", name, "-y")
    assert len(tree(user.project / "set")) == 4 and os.stat(user.project / "set").st_mode == mode


def test_a_purge_is_announced_noticed_and_never_dodged(user, first, monkeypatch):
    user.configure("purge_days = 30")
    shown = data(user, "show", "set")
    assert shown["warnings"] == [] and shown["purge_date"] == pytest.approx(time.time() + 30 * 86400, abs=300)
    stored = Path(first["path"], "a.txt")
    before, later = stored.stat(), time.time() + 25 * 86400
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: later)
        datasets = Client(user.environ).datasets
        assert "may purge its files from" in datasets.all()[0].warnings[0]
        assert datasets.check("set").whole and datasets.add(str(user.project / "set")).new_files == 4
    after = stored.stat()
    assert (after.st_atime_ns, after.st_mtime_ns, after.st_ctime_ns) == (
        before.st_atime_ns,
        before.st_mtime_ns,
        before.st_ctime_ns,
    )
    purge = ["sh", "-c", 'chmod -R u+w "$0" && rm -r "$0"/$1']
    user.shell(*purge, first["path"], "sub")
    assert "1 missing, such as sub/c.txt" in user("run", "--data", "set@1", "true", status=2).stderr
    user.shell(*purge, workspace(user) / "store", "*")
    (gone,) = data(user, "list")
    assert not gone["whole"] and f"data add {user.project}/set --name set" in gone["warnings"][0]
    assert tree(data(user, "add", "set")["path"]) == tree(user.project / "set")


def test_adds_at_once_get_a_version_each(user, first):
    adds = [user.start("computeai", "data", "add", "set", "--json") for _ in range(4)]
    items = [json.loads(add.communicate()[0]) for add in adds]
    assert sorted(item["version"] for item in items) == [2, 3, 4, 5]
    assert all(tree(item["path"]) == tree(first["path"]) for item in items)
    assert str((workspace(user) / "datasets/set").readlink()) == data(user, "show", "set@5")["path"]


@pytest.mark.parametrize("packed", [False, True])
def test_an_interrupted_add_goes_on(user, client, monkeypatch, packed):
    files = {"a": b"small", "b": os.urandom(5 * 2**20), "c": b"last"}
    sources = [user.write(f"set/{name}", content).parent for name, content in files.items()]
    source = user.write("set.tgz", tar_of(files, "w:gz")) if packed else sources[0]
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_REPORTS", 0)

    def interrupt(now):
        if now.done > 3 * 2**20:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        client.datasets.add(str(source), watcher=interrupt)
    assert client.datasets.all() == []
    (draft,) = workspace(user).glob("store/datasets/.draft-*")
    with (draft / "files/a").open() as small, (draft / "partial").open() as large:  # held, so no inode is reused
        item = client.datasets.add(str(source))
        assert [os.stat(f"{item.path}/{name}").st_ino for name in "ab"] == [
            os.fstat(f.fileno()).st_ino for f in (small, large)
        ]
    assert tree(item.path) == files and client.datasets.check("set", by_content=True).whole


def test_a_kill_leaves_no_half_version_and_clean_frees_it(user, first):
    files = {f"{number // 100}/{number}": b"%d" % number for number in range(20_000)}
    user.write("many.tar", tar_of(files))

    def kill_midway():
        add = user.start("computeai", "data", "add", "many.tar", "--name", "set")
        until(lambda: list(workspace(user).glob("store/datasets/.draft-*/files/3")))
        add.kill()
        add.communicate()
        assert [(item["version"], item["whole"]) for item in data(user, "list", "set")] == [(1, True)]

    kill_midway()
    report = user.json("clean", "--dry-run")
    assert [part["name"] for part in report["unused"]] == ["an interrupted add"] and report["unused"][0]["inodes"] > 200
    after = user.json("clean")
    assert after["inodes"] == report["inodes"] - report["unused"][0]["inodes"]
    on_disk = int(
        user.shell("du", "-sB1", workspace(user) / "store/datasets", workspace(user) / "datasets", "-c").stdout.split()[
            -2
        ]
    )
    assert after["parts"][0]["size"] == on_disk
    kill_midway()
    assert tree(data(user, "add", "many.tar", "--name", "set")["path"]) == files
    assert user.json("clean")["unused"] == []


def test_memory_does_not_grow_with_a_files_size(user):
    with user.write("large.bin").open("wb") as file:
        file.truncate(400 * 2**20)
    assert user.peak_megabytes("data", "add", "large.bin") < 100
    user("data", "rm", "large", "-y")


def test_mistakes(user, client, first):
    (user.project / "loop").mkdir()
    (user.project / "loop/again").symlink_to(".")
    (user.project / "hollow").mkdir()
    (workspace(user) / "datasets/mine").mkdir()
    for line, message in {
        "add sett": "Try: " + str(user.project / "set"),
        "add set --name a/b": "cannot be a dataset's name",
        "add set --name mine": "put there by hand",
        "add loop": "a link to a folder that holds it",
        "add hollow": "would hold no files",
        "add ..": "holds the workspace itself",
        "add s3://bucket/key": "s3:// is not understood",
        "show sett": "Try: set",
        "show set@9": "It has: 1",
        "show ../..": "no dataset",
        "show set ../../x": "has no file",
        "alias set 3": "cannot be an alias",
        "rm set": "--yes",
    }.items():
        assert message in user("data", *line.split(), status=2).stderr, line
    assert "is empty" in user("data", "add", "", status=2).stderr
    record = workspace(user) / "catalogue/datasets/set/1.json"
    record.with_name("2.json").write_text('{"format": 2}')
    with pytest.raises(ComputeAIError, match="newer computeai"):
        client.datasets.all()


def test_an_edit_says_what_it_has_passed_over(user, client):
    client.datasets.add(str(user.write("pets/cat/a.txt", "a").parent.parent))
    source = str(user.write("b.txt", "b"))
    assert client.datasets.edit("pets@1", [(source, "b.txt")], []).warnings == []
    assert "lacks what pets@2 changed" in client.datasets.edit("pets@1", [(source, "c.txt")], []).warnings[0]
    assert "=cat/" in user("data", "edit", "pets", "--add", "b.txt=cat", status=2).stderr
    assert "inside a file" in user("data", "get", "pets", "b.txt", status=2).stderr


def test_a_files_name_is_no_glob(user):
    for name in ("x[1].csv", "x1.csv"):
        user.write(f"set/{name}", name)
    data(user, "add", "set")
    user("data", "get", "set", "copy", "--only", "x[1].csv")
    assert os.listdir(user.project / "copy") == ["x[1].csv"]
    assert os.listdir(data(user, "edit", "set", "--remove", "x[1].csv")["path"]) == ["x1.csv"]
