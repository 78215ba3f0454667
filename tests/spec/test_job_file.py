import pytest

from computeai_hpc.errors import InputError
from computeai_hpc.spec.job import JobSpec, overlay
from computeai_hpc.spec.toml import read_job_file

CLEAN = 'script = "train.py"\nargs = ["--epochs", "90"]\ngpus-per-node = "4"\ntime = "04:00:00"\nenv = {A = "1"}\n'
EXPECTED = JobSpec(command=["train.py", "--epochs", "90"], gpus_per_node="4", time="04:00:00", env={"A": "1"})


def read(tmp_path, content):
    (tmp_path / "job.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_job_file(tmp_path / "job.toml")


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        'command = "train.py --epochs 90"\ngpus_per_node = 4\ntime = 04:00:00\nenv = ["A=1"]',
        'format = 1\ncommand = ["train.py", "--epochs", 90]\ngpus-per-node = 4\ntime = "04:00:00"\n[env]\nA = 1',
    ],
)
def test_files_as_people_write_them(tmp_path, text):
    assert read(tmp_path, text) == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + '# partiton\n\npartiton = "gpu"', r'line 8: unknown key "partiton"\s+Try: partition'),
        (CLEAN + 'nodes = "two"', 'line 6: "nodes" has the wrong kind'),
        (CLEAN + "gpus_per_node = 2", "given twice"),
        (CLEAN.replace('"04:00:00"', "\u201c4h\u201d"), r"line 4(.|\n)*straight quotes"),
        (f"{CLEAN}# é".encode("cp1252"), "not UTF-8"),
        ("nodes = 2", 'either "script" or "command"'),
        ("format = 2\n" + CLEAN, "only format 1"),
        pytest.param("#" * 2**20 + "\n", "over 1 MB", id="huge"),
    ],
)
def test_mistakes_are_named(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content)


def test_a_later_layer_replaces_other_ways_to_say_the_same():
    base = JobSpec(gres="gpu:4,nvme:1", mem="8G", module=["cuda"], env={"A": "1"})
    top = JobSpec(gpus="2", mem_per_cpu="1G", module=["gcc"], env={"B": "2"})
    both = JobSpec(gres="nvme:1", gpus="2", mem_per_cpu="1G", module=["cuda", "gcc"], env={"A": "1", "B": "2"})
    assert overlay(base, top) == both


def test_numbers_stay_as_they_are_typed(tmp_path):
    spec = read(tmp_path, 'command = ["echo", 1.10, 1e-5]\nenv = {V = 3.10}\nmodule = "a"\nconstraint = 2.50')
    assert (spec.command, spec.env, spec.constraint) == (["echo", "1.10", "1e-5"], {"V": "3.10"}, "2.50")
    assert read(tmp_path, '[[roles]]\nname = "a"\ncommand = ["echo", 1.10]').roles[0].command == ["echo", "1.10"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{count} = "two"', "it must be a whole number, not 'two'"),
        ("imgae = 1", r'unknown key "imgae"\.?\s+Try: image'),
        ("{pair}-{tail} = 1\n{pair}_{tail} = 1", "is given twice"),
    ],
)
def test_options_and_roles_are_checked_by_the_same_rules(tmp_path, line, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, 'script = "a.py"\n' + line.format(count="nodes", pair="keep", tail="last"))
    with pytest.raises(InputError, match=message):
        read(tmp_path, '[[roles]]\nname = "a"\nshell = "b"\n' + line.format(count="ranks", pair="min", tail="failed"))
