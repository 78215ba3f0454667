import pytest

from computeai_hpc.common.units import Gpus, format_duration, parse_duration, parse_gpus, parse_size
from computeai_hpc.errors import InputError


@pytest.mark.parametrize(
    ("text", "seconds"),
    {
        "90": 5400, "1:30": 90, "04:00:00": 14400, "1-0": 86400, "1-2:30": 95400, "2-00:00:05": 172805,
        "90m": 5400, "2h": 7200, "3d": 259200, "1h30m": 5400, "1.5h": 5400, " 2 Hours ": 7200, "45s": 45,
    }.items(),
)  # fmt: skip
def test_times(text, seconds):
    assert parse_duration(text, "--time") == seconds


@pytest.mark.parametrize("text", ["", "0", "-1h", "soon", "1h\n#SBATCH", "1,5h", "1e9", "9" * 5000])
def test_what_is_no_time(text):
    with pytest.raises(InputError, match="not a length of time"):
        parse_duration(text, "--time")


def test_a_formatted_time_reads_back():
    for seconds in (1, 59, 60, 3600, 5400, 86400, 90000):
        assert parse_duration(format_duration(seconds), "") == seconds


def test_sizes_and_gpus():
    assert [parse_size(text, "") >> 20 for text in ("512", "16G", "16 gb", "1.5GiB")] == [512, 16384, 16384, 1536]
    assert [parse_gpus(text, "") for text in ("4", "a100:4", "gpu:1g.5gb:2")] == [
        Gpus(4),
        Gpus(4, "a100"),
        Gpus(2, "1g.5gb"),
    ]
