from pathlib import Path

import pytest

from computeai_hpc.common import log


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
