"""What we write is read back; and any other text gets a value or a refusal, never a traceback."""

import json
import math
import shlex
from contextlib import suppress

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st

from computeai_hpc.cluster.schedulers.slurm import accounting, directives, discovery, queue, tres
from computeai_hpc.cluster.teams.period import Period
from computeai_hpc.common import units
from computeai_hpc.errors import InputError
from computeai_hpc.executor.parameters import to_spec
from computeai_hpc.runtime.checkpoints import names
from computeai_hpc.runtime.metrics.lines import LineReader
from computeai_hpc.runtime.rank.exec_step import tasks_per_node
from computeai_hpc.serving.gateway.http.errors import HttpError
from computeai_hpc.serving.gateway.triton.schema import Schema
from computeai_hpc.spec import batch_script
from computeai_hpc.spec.arrays import Array
from computeai_hpc.spec.job import split_gres
from computeai_hpc.spec.tasks import TaskSet
from computeai_hpc.spec.tensors import TRITON_TYPES, Tensor, parse_tensors

PIECES = [
    *"0123456789:-,.%=()[]_+/ \t\n\"'#$\\xdhmsKMGTPe",
    "²",
    "٣",
    "\u0130",
    "9" * 5000,
    "nan",
    "inf",
    "1e999",
    "|~",
]
PIECES += ["gpu", "gres/", "mem", "a100", "epoch", "step", "loss", "rank", "ckpt", ".pt", "#SBATCH ", "--", "float32"]
JUNK = st.lists(st.sampled_from(PIECES), max_size=14).map("".join) | st.text(max_size=30)
COUNTS = st.integers(1, 10**6)
TYPES = st.from_regex(r"[a-z0-9][a-z0-9_.-]{0,8}[a-z]", fullmatch=True).filter(lambda name: name != "gpu")
PARSERS = {
    "time": lambda text: units.parse_duration(text, "--time"),
    "Slurm's time": units.slurm_seconds,
    "size": lambda text: units.parse_size(text, "--mem"),
    "GPUs": lambda text: units.parse_gpus(text, "--gpus"),
    "GRES": split_gres,
    "a node's GRES": lambda text: discovery.parse_gres(text, "gpu"),
    "TRES": tres.parse,
    "array": TaskSet.parse,
    "squeue": queue.parse,
    "sacct": lambda text: list(accounting.parse(text)),
    "#SBATCH": lambda text: batch_script.read_header(f"#!/bin/sh\n#SBATCH {text}"),
    "sbatch's options": lambda text: batch_script.read_options(text.split(" ")),
    "--sbatch": directives.parse_user_flag,
    "checkpoint": lambda text: [
        (names.guess_file_shape(name, dedicated), names.guess_folder_shape(name), names.guess_marked_folder_shape(name))
        for name in [names.template(text.replace("/", ""))]
        for dedicated in (False, True)
    ],
    "metric": lambda text: LineReader().read(text),
    "tensor": lambda text: parse_tensors([text], "--input"),
    "date": lambda text: Period.parse(text, None),
}


@pytest.mark.parametrize("parser", PARSERS)
@given(text=JUNK)
def test_any_text_is_read_or_refused(parser, text):
    try:
        PARSERS[parser](text)
    except InputError as error:
        assert error.title and (error.fix or error.detail)


@given(st.integers(1, 10**9))
def test_times(seconds):
    assert units.parse_duration(units.slurm_time(seconds), "") == units.parse_duration(f"{seconds} S ", "") == seconds
    assert seconds * 0.95 <= units.parse_duration(units.format_duration(seconds), "") <= seconds


@given(COUNTS, st.sampled_from(["", "m", "MB", " MiB"]))
def test_sizes(megabytes, unit):
    assert units.parse_size(units.slurm_size(megabytes), "") == units.parse_size(f"{megabytes}{unit}", "")
    assert tres.parse(f"cpu=1,mem={units.slurm_size(megabytes)}")["mem"] == megabytes


@given(st.dictionaries(TYPES, COUNTS, min_size=1, max_size=3), st.sampled_from(["", "(S:0-1)", "(IDX:0,2-3)"]))
def test_gres(counts, where):
    listed = ",".join([*(f"gpu:{name}:{count}{where}" for name, count in counts.items()), "mps:400"])
    assert discovery.parse_gres(listed, "gpu") == list(counts.items())
    for name, count in counts.items():
        typed, others = split_gres(f"tmp:9G,gpu:{name}:{count}")
        assert (units.parse_gpus(typed, ""), list(others)) == ((count, name), ["tmp:9G"])


@given(st.lists(st.tuples(st.integers(1, 99), st.integers(1, 20)), min_size=1))
def test_the_ranks_of_a_list_of_hosts(groups):
    text = ",".join(f"{count}(x{times})" if times > 1 else str(count) for count, times in groups)
    assert tasks_per_node(text) == [count for count, times in groups for _ in range(times)]


@given(st.sets(st.integers(0, 60), min_size=1), st.integers(1, 4), st.integers(1, 9), st.data())
def test_arrays(numbers, pack, part_size, data):
    tasks = TaskSet.parse(str(TaskSet.from_numbers(numbers)))
    assert list(tasks) == [number for number in range(70) if number in tasks] == sorted(numbers)
    array = Array(runs=tasks.runs, pack=pack, part_size=part_size)
    part = data.draw(st.integers(0, array.parts - 1))
    elements = data.draw(st.sets(st.sampled_from(list(TaskSet.parse(array.indexes(part))))))
    expected = {task for task in tasks if array.place(task)[0] == part and array.place(task)[1] in elements}
    assert array.tasks_in(part, TaskSet.from_numbers(elements).runs) == expected
    assert {task for element in elements for task in array.tasks_at(part, element)} == expected


@given(JUNK.filter(str.isprintable))
def test_no_value_escapes_its_directive(value):
    header = batch_script.read_header(f"#!/bin/sh\n#SBATCH {directives.directive('comment', value)}\n#SBATCH -N 2\n")
    assert header.options == {"comment": value, "nodes": "2"}
    assert batch_script.read_options(shlex.split(f"-J {shlex.quote(value)} a.sh")) == ({"job-name": value}, 2)


@given(
    st.sampled_from(["epoch_{}.pt", "model-epoch{}.h5", "checkpoint_{}.pth", "resnet50_epoch={}-step=7.ckpt"]),
    st.sampled_from(["", "seed3_", "lr0.01-"]),
    st.integers(0, 10**6),
    st.integers(1, 8),
)
def test_checkpoint_names(pattern, prefix, epoch, width):
    parts = names.DIGITS.split(prefix + pattern.format(str(epoch).zfill(width)))
    shape = names.guess_file_shape(names.template("".join(parts)), is_dedicated=False)
    assert (shape.order[0], int(parts[shape.epoch])) == (shape.epoch, epoch)


@given(
    st.sampled_from(
        ["Epoch {}/90 - loss: {}", "epoch={} loss={}", "{{'epoch': {}, 'loss': {}}}", "[epoch {}] loss {}"]
    ),
    st.integers(0, 10**6),
    st.floats(),
)
def test_metric_lines(pattern, epoch, loss):
    row = LineReader().read(pattern.format(epoch, loss))
    assert (row.epoch, row.values) == (epoch, {"loss": loss if math.isfinite(loss) else None})


@given(TYPES, st.sampled_from(list(TRITON_TYPES)), st.lists(st.just(-1) | COUNTS, min_size=1, max_size=6))
def test_tensors_as_typed(name, dtype, shape):
    assert parse_tensors([str(tensor := Tensor(f"{name}:0", dtype, shape))], "") == [tensor]


@given(st.lists(st.integers(0, 4), min_size=1, max_size=3), st.integers(0, 70), st.booleans())
def test_a_tensors_header_is_passed_only_with_its_own_number_of_values(shape, count, is_binary):
    schema = Schema({"input": [{"name": "x", "data_type": "TYPE_FP32", "dims": [-1] * len(shape)}]})
    for values in (numpy.ones(count, "float32"), numpy.ones(math.prod(shape), "float32")):
        carried = {"parameters": {"binary_data_size": values.nbytes}} if is_binary else {"data": values.tolist()}
        head = json.dumps({"inputs": [{"name": "x", "datatype": "FP32", "shape": shape, **carried}]}).encode()
        is_passed = False
        with suppress(HttpError):
            schema.check_http([head + values.tobytes() * is_binary], b"%d" % len(head))
            is_passed = True
        assert is_passed == (values.size == math.prod(shape))


@pytest.mark.parametrize("line", ["#SBATCH--array=0-3", "#SBATCH\t-a 0-3 # all", "#SLURM --array 0-3"])
def test_directives_that_sbatch_takes(line):
    assert batch_script.read_header(f"#!/bin/sh\n{line}\n").options == {"array": "0-3"}


@pytest.mark.parametrize("gpus", [{"gpus_per_node": 4}, {"gres": "gpu:a100:4"}, {"gpus": 8, "nodes": 2}])
def test_submitits_cpus_per_gpu(gpus):
    assert to_spec(gpus | {"cpus_per_gpu": "8"}, 1).cpus_per_task == 32


def test_submitits_fraction_of_a_minute_is_rounded_up():
    assert to_spec({"time": 1.5}, 1).time == to_spec({"time": 2}, 1).time
