import subprocess
import sys
from pathlib import Path

import pytest

from computeai_hpc.common import log
from tests.support import CHECKOUT


@pytest.fixture(autouse=True)
def no_log_afterwards(monkeypatch):
    monkeypatch.setattr(log, "_settings", None)


def test_a_log_file_is_bounded_and_keeps_its_newest_messages(tmp_path):
    log.start(tmp_path / "a.log")
    for number in range(50):
        log.debug("message %d %s", number, "x" * (log.MOST_BYTES // 10))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.log", "a.log.1"]
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 2.5 * log.MOST_BYTES
    assert "message 49 " in (tmp_path / "a.log").read_text()


def test_a_full_disk_drops_the_message_in_silence(capfd):
    log.start(Path("/dev/full"))
    log.warning("lost", error=OSError("also lost"))
    assert capfd.readouterr() == ("", "")


def test_logging_raises_nothing_when_the_mount_of_the_package_is_broken(tmp_path):
    (tmp_path / "mount").mkdir()
    script = f"""if True:
        import os, pathlib, sys
        sys.path.insert(0, {str(CHECKOUT)!r})
        from computeai_hpc.common import log
        log.start(pathlib.Path("log"))
        sys.path.insert(0, os.path.abspath("mount"))
        import colorsys  # Python now remembers the folder, and will list it again once it has changed.
        os.rmdir("mount")
        os.symlink("mount", "mount")
        log.debug("a step")
        with log.on_error("a fault", OSError):
            raise OSError("Stale file handle")
        print("logging" in sys.modules)
    """
    assert subprocess.check_output([sys.executable, "-I", "-S", "-c", script], cwd=tmp_path) == b"False\n"


def test_a_lasting_fault_is_logged_once(tmp_path, monkeypatch):
    monkeypatch.setattr(log, "_settings", None)
    log.start(tmp_path / "log")
    for folder in ("a", "b", "a"):
        log.warning_once("%s cannot be read", tmp_path / folder)
    assert (tmp_path / "log").read_text().count("cannot be read") == 2
