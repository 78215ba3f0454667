import gzip
import os
import random
import subprocess
import tarfile
import unicodedata
from tarfile import CHRTYPE, LNKTYPE, SYMTYPE

import pytest

from computeai_hpc.client import Client
from computeai_hpc.errors import InputError
from tests.registry.conftest import tar_of, tree, zip_of

CLEAN = {"set/a.txt": b"a", "set/café/b.bin": random.Random(0).randbytes(3_000_000), "set/empty": b""}


def add(user, name, content, **options):
    return Client(user.environ).datasets.add(str(user.write(name, content)), "set", **options)


def leftovers(user):
    return list(user.home.glob(".local/share/computeai/local/store/datasets/*"))


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("a.tar", "w"),
        ("a.tar.gz", "w:gz"),
        ("A.TGZ", "w:gz"),
        ("a.tar.xz", "w:xz"),
        ("a.tar.bz2", "w:bz2"),
        ("unpacked.tar.gz", "w"),
    ],
)
def test_tar_archives(user, name, mode):
    assert tree(add(user, name, tar_of(CLEAN, mode)).path) == CLEAN


def test_an_incremental_backup(user):
    expected = {"set/a.txt": b"a", f"set/{'folder/' * 20}deep.txt": b"deep"}
    for name, content in expected.items():
        user.write(name, content)
    subprocess.run(["tar", "--listed-incremental=state", "-cf", "backup.tar", "set"], cwd=user.project, check=True)
    added = add(user, "a.tar", (user.project / "backup.tar").read_bytes())
    assert tree(added.path) == expected
    assert os.listdir(added.path) == ["set"]


@pytest.mark.parametrize("dialect", ["gnu", "posix", "ustar", "oldgnu"])
def test_what_tar_itself_writes(user, dialect):
    source = user.write(f"source/{'folder/' * 20}deep.txt", "deep").parents[20]
    user.write("source/run.sh", "true").chmod(0o755)
    user.write(b"source/latin-\xe9".decode(errors="surrogateescape"), "bytes")
    (source / "hard").hardlink_to(source / "run.sh")
    (source / "soft").symlink_to("run.sh")
    (source / "hollow").mkdir()
    os.utime(source / "run.sh", (0, 0))
    subprocess.run(["tar", f"--format={dialect}", "-cf", "../a.tar", "."], cwd=source, check=True)
    item = Client(user.environ).datasets.add(str(user.project / "a.tar"))
    assert tree(item.path) == tree(source) and os.path.isdir(f"{item.path}/hollow")
    status = os.stat(f"{item.path}/run.sh")
    assert status.st_mode & 0o777 == 0o555 and status.st_mtime > item.added - 60  # an old date invites a purge


def test_archives_of_windows_and_macos(user):
    decomposed = {unicodedata.normalize("NFD", name): content for name, content in CLEAN.items()}
    litter = {"__MACOSX/set/._a.txt": b"x", "set/.DS_Store": b"x", "set/._a.txt": b"x", "set/Thumbs.db": b"x"}
    ascii_names = {name.replace("é", "~"): content for name, content in CLEAN.items()}
    archives = {
        "clean.zip": zip_of(CLEAN),
        "powershell.zip": zip_of({name.replace("/", "\\"): c for name, c in CLEAN.items()} | {"set\\": b""}, system=0),
        "explorer.zip": zip_of(ascii_names, system=0).replace(b"caf~", "café".encode("cp437")),
        "finder.zip": zip_of({name.replace("~", "~~~"): c for name, c in ascii_names.items()} | litter).replace(
            b"caf~~~", "cafe\u0301".encode()
        ),
        "bsdtar.tgz": tar_of(decomposed | litter, "w:gz", format=tarfile.PAX_FORMAT),
    }
    for name, content in archives.items():
        assert tree(add(user, name, content).path) == CLEAN, name


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"../out": b"x"}, "path that leaves"),
        ({"a/../../out": b"x"}, "path that leaves"),
        ({"/absolute": b"x"}, "path that leaves"),
        ({"..\\out": b"x"}, "path that leaves"),
        ({"C:/out": b"x"}, "path that leaves"),
        ({"link": (SYMTYPE, "/etc")}, "link that leaves"),
        ({"a/link": (SYMTYPE, "../..")}, "link that leaves"),
        ({"a/b/up": (SYMTYPE, ".."), "a/b/out": (SYMTYPE, "up/../..")}, "link that leaves"),
        ({"link": (SYMTYPE, "."), "link/file": b"x"}, "both a folder and"),
        ({"a": b"x", "a/b": b"x"}, "both a folder and"),
        ({"caf\u00e9": b"x", "cafe\u0301": b"y"}, "accent"),
        ({"x" * 300: b"x"}, "no file system"),
    ],
)
@pytest.mark.parametrize(("name", "pack"), [("a.tar", tar_of), ("a.zip", zip_of)])
def test_paths_and_links_that_leave_are_refused(user, members, message, name, pack):
    with pytest.raises(InputError, match=message):
        add(user, name, pack({"fine": b"x"} | members))
    assert leftovers(user) == []


@pytest.mark.parametrize(
    ("member", "message"),
    [((LNKTYPE, "/etc/passwd"), "leaves"), ((LNKTYPE, "absent"), "does not hold"), ((CHRTYPE, ""), "special file")],
)
def test_other_members_are_refused(user, member, message):
    with pytest.raises(InputError, match=message):
        add(user, "a.tar", tar_of({"odd": member}))


def test_limits(user):
    header = tarfile.TarInfo("huge")
    for size, message in ((2**30, "archive_max_ratio"), (2**43, "free space"), (2**44, "archive_max_size")):
        header.size = size  # refused by the header alone
        with pytest.raises(InputError, match=message):
            add(user, "a.tgz", gzip.compress(header.tobuf(tarfile.GNU_FORMAT)))
    user.configure("archive_max_files = 2\narchive_max_size = '1M'")
    for name, pack in (("a.zip", zip_of), ("a.tar", tar_of)):
        with pytest.raises(InputError, match="too many files"):
            add(user, name, pack(dict.fromkeys("abc", b"")))
        with pytest.raises(InputError, match="archive_max_size is 1M"):
            add(user, name, pack({"a": bytes(2**21)}))
    assert leftovers(user) == []


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz", "a.tar.xz", "a.tar.bz2", "a.zip"])
def test_a_truncated_archive_leaves_no_version(user, client, name):
    files = {"a": b"a" * 512, "b": random.Random(1).randbytes(20_000)}
    whole = zip_of(files) if name == "a.zip" else tar_of(files, f"w:{name[6:]}")
    first = add(user, name, whole)
    for length in (0, 10, 1024, len(whole) // 2, *([len(whole) - 3] if name != "a.tar" else [])):
        with pytest.raises(InputError, match="cut short"):
            add(user, name, whole[:length])
    assert [item.version for item in client.datasets.all("set")] == [1]
    assert tree(first.path) == files and len(leftovers(user)) == 1


@pytest.mark.parametrize(("name", "pack"), [("a.tar", tar_of), ("a.zip", zip_of)])
def test_damage_anywhere_is_a_message_or_a_version(user, name, pack):
    whole, chance, outcomes = pack({"é/a": b"a" * 40, "b" * 120: b"b", "c": (SYMTYPE, "é")}), random.Random(2), set()
    for _ in range(150):
        damaged = bytearray(whole)
        damaged[chance.randrange(min(len(whole), 4500))] = chance.randrange(256)
        try:
            outcomes.add(bool(add(user, name, bytes(damaged))))
        except InputError:
            outcomes.add(False)
    assert outcomes == {True, False}


def test_a_damaged_header_is_not_taken_for_the_end(user):
    damaged = bytearray(tar_of({"a": b"a", "b": b"b"}, format=tarfile.GNU_FORMAT))
    damaged[1024] ^= 1
    with pytest.raises(InputError, match="checksum"):
        add(user, "a.tar", bytes(damaged))


@pytest.mark.parametrize(
    ("kind", "size"), [(tarfile.GNUTYPE_LONGNAME, 2**40), (tarfile.XHDTYPE, 2**40), (tarfile.REGTYPE, -512)]
)
def test_a_header_of_an_impossible_size_is_refused(user, kind, size):
    header = tarfile.TarInfo("a")
    header.type = kind
    header.size = size
    with pytest.raises(InputError, match=r"size is impossible|header cannot be read"):
        add(user, "a.tar", header.tobuf(tarfile.GNU_FORMAT) + bytes(2048))


def test_a_sparse_file_is_refused(user):
    os.truncate(user.write("holes"), 2**24)
    subprocess.run(["tar", "--sparse", "-cf", "a.tar", "holes"], cwd=user.project, check=True)
    with pytest.raises(InputError, match="sparse file"):
        Client(user.environ).datasets.add(str(user.project / "a.tar"))


def test_what_is_not_to_be_unpacked(user):
    assert list(tree(add(user, "a.zip", zip_of(CLEAN), extract=False).path)) == ["a.zip"]
    assert list(tree(add(user, "net.pth.tar", zip_of(CLEAN)).path)) == ["net.pth.tar"]
    with pytest.raises(InputError, match="web page"):
        add(user, "a.zip", b"<!DOCTYPE html>" + b" " * 1000)
