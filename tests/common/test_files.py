import pytest

from computeai_hpc.common import files, log


@pytest.fixture
def log_file(tmp_path, monkeypatch):
    monkeypatch.setattr(log, "_settings", None)
    log.start(tmp_path / "log", is_verbose=False)
    return tmp_path / "log"


def test_a_missing_record_is_no_fault(tmp_path, log_file):
    assert files.read(tmp_path / "record.json", dict) is None
    assert files.read_if_whole(tmp_path / "record.json", dict) is None
    assert not log_file.exists()


def test_a_damaged_record_is_raised_or_else_logged(tmp_path, log_file):
    path = tmp_path / "record.json"
    path.write_text('{"cut": ')
    with pytest.raises(files.DamagedRecordError):
        files.read(path, dict)
    damaged = set()
    assert files.read_if_whole(path, dict, damaged) is None
    assert damaged == {path}
    assert f"the record {path} is damaged" in log_file.read_text()
