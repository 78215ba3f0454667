"""The examples of the Python API and of queries, as they are printed, from a laptop."""

import json
import re

import pytest

from computeai_hpc.jobs.query.tables import COLUMNS
from tests.guides import enter, lines, printed
from tests.models import WEIGHTS, linear_onnx
from tests.serving.support import X, with_triton
from tests.support import CHECKOUT

IN_OTHER_PROCESSES_AND_THREADS = """
import multiprocessing, operator
from concurrent.futures import ThreadPoolExecutor
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert pool.apply(operator.attrgetter("state"), [job]) == "COMPLETED"
with ThreadPoolExecutor(2) as pool:
    made = list(pool.map(lambda number: cluster.run("echo", [number]), range(2)))
    assert list(pool.map(lambda job: (job.wait(), job.logs()), made)) == [("COMPLETED", f"{n}\\n") for n in range(2)]
"""

IN_A_NOTEBOOK = """
import asyncio, json, numpy
async def cell():
    vision.start(replicas=1)
    vision.wait(200)
    return vision.predict({"x": numpy.arange(8).reshape(2, 4)})
answer = asyncio.run(cell())["y"]
assert (answer == outputs["y"]).all() and key.startswith(vision.keys()[0].start)
try:
    vision.predict([1, 2, 3])
    raise SystemExit("a wrong shape was taken")
except computeai_hpc.InputError as error:
    assert "does not fit" in error.title
vision.revoke_key("laptop")
vision.update(pathlib.Path("double.onnx"))
vision.wait(200)
assert (vision.predict(answer[:, :1].repeat(4, 1))["y"] > 0).all() and vision.status().model == "double@1"
vision.stop()
assert vision.keys() == [] and [one.state for one in cluster.deployments()] == ["STOPPED"]
print(json.dumps(answer.tolist()))
"""


def find_example(text):
    (example,) = (block for block in printed("python", "python") if text in block)
    return example


def run_program(user, *parts):
    # The tests' own Python has pandas, which the installed tool lacks.
    program = user.write(user.home / "program.py", "\n".join(parts))
    result = user.shell(f"{user.lab.checkout}/.venv/bin/python", program)
    assert "was lost" not in result.stderr  # A forked process must leave its parent's connection alone.
    return result.stdout


def test_jobs_sweeps_and_queries(laptop):
    laptop.write("flowers/a.txt", "rose")
    laptop.write("net.onnx", linear_onnx().SerializeToString())
    examples = [block for block in printed("python", "python") if "cluster.serve" not in block]
    output = run_program(laptop, *examples, IN_OTHER_PROCESSES_AND_THREADS, *printed("query", "python"), "print(rows)")
    assert re.search(r"^COMPLETED \{'job': 'a', 'epoch': 3, .*'loss': 0.025.*epoch_3.pt$", output, re.M)
    assert "lr/1 0.01 ['COMPLETED', 'COMPLETED']" in output
    assert "[{'name': 'lr/1', 'loss': 0.0025}]" in output
    assert (laptop.project / "copy/net.onnx").exists()

    best, means, failed, highest, listing = (enter(laptop, line) for line in lines("query"))
    assert best.splitlines()[1].split() == ["lr/1", "0.01", "0.0025"]
    assert means == "lr,count(*),avg(loss)\n0.01,1,0.0025\n" and failed == ""
    assert {"job": "a", "highest": 0.3} in json.loads(highest)
    assert "results: name, state, sweep, epoch, step, " in listing
    assert "can only read" in laptop("query", "-", typed="drop table jobs", status=2).stderr


@pytest.mark.heavy
def test_a_deployment(laptop):
    with_triton(laptop.far)
    laptop.write("net.onnx", linear_onnx().SerializeToString())
    laptop.write("double.onnx", linear_onnx(2).SerializeToString())
    start = "import computeai_hpc, pathlib\ncluster = computeai_hpc.connect('lab')\nmodel = 'net.onnx'"
    output = run_program(laptop, start, find_example("cluster.serve"), IN_A_NOTEBOOK)
    assert json.loads(output.splitlines()[-1]) == (X @ WEIGHTS).tolist()


def test_every_column_is_documented():
    page = (CHECKOUT / "docs/query.md").read_text()
    for table, columns in COLUMNS.items():
        section = page.partition(f"### {table}\n")[2].partition("\n#")[0]
        assert [column for column in columns if f"`{column}`" not in section] == []
