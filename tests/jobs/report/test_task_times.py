"""The times of real jobs, beside what their scripts recorded."""

import json
import time

import pytest

from tests.formats.test_stored import workspace  # noqa: F401
from tests.jobs.report.planted import report_of, run_planted
from tests.support import CHECKOUT, until

HEAVY = ("--python", CHECKOUT / ".venv-heavy/bin/python")
TWO_RANKS = ("--ntasks-per-node", 2)
ALL_THREE = ("--epochs", 3, "--stall", 0.02, "--save", 0.4, "--slow", 0.03)

PRELUDE = """\
import contextlib, json, os, pickle, threading, time, torch
from torch.utils.data import DataLoader
CK = os.environ["CHECKPOINT_DIR"]
spent = {"data": 0, "checkpoint": 0}

@contextlib.contextmanager
def spending(kind):
    began = time.monotonic()
    yield
    spent[kind] += time.monotonic() - began

class SlowToSave:
    def __reduce__(self):
        time.sleep(0.3)
        return dict, ()

first, second = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)
optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in (first, second)]
"""
# It has two optimizers, accumulates gradients, validates, reads a loader within a dataset, and saves in two ways.
INTRICATE = """
class Nested(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(DataLoader(range(10), collate_fn=lambda samples: time.sleep(0.02) or 1.0))

def batches():
    source = iter(DataLoader(Nested()))
    for _ in range(10):
        with spending("data"):
            batch = next(source)
        yield batch.float()

for optimizer in optimizers:
    optimizer.step()
for epoch in range(2):
    for number, batch in enumerate(batches()):
        second(first(batch)).backward()
        for optimizer in optimizers if number % 2 else ():
            optimizer.step()
    background = threading.Thread(target=torch.save, args=(SlowToSave(), f"{CK}/background.pt"))
    background.start()
    list(batches())
    background.join()
    with spending("checkpoint"), open(f"{CK}/epoch_{epoch}.pkl", "wb") as file:
        pickle.dump(SlowToSave(), file)
print(json.dumps(spent))
"""
# Its loader only validates, and it fails long after its one save.
NO_LOADER = """
for step in range(40):
    time.sleep(0.02)
    optimizers[0].step()
    if step == 19:
        list(DataLoader(range(3)))
        torch.save(first.state_dict(), f"{CK}/model.pt")
raise RuntimeError
"""
KERAS = """
import os, time
os.environ["KERAS_BACKEND"] = "jax"
import keras, numpy
model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
slow = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: time.sleep(0.5))
saving = keras.callbacks.ModelCheckpoint(os.environ["CHECKPOINT_DIR"] + "/{epoch}.keras")
model.fit(numpy.ones((20, 2)), numpy.ones(20), batch_size=2, epochs=3, callbacks=[slow, saving], verbose=0)
"""
# The collective is in a whole graph, and the backward pass breaks one.
COMPILED = """
import time, torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

@torch.compile(backend="aot_eager", fullgraph=True)
def reduced(value):
    value = value + 1
    dist.all_reduce(value)
    return value

@torch.compile(backend="aot_eager")
def train(batch):
    model(batch).sum().backward()

for batch in torch.utils.data.DataLoader(torch.ones(40, 4)):
    time.sleep(0.05 * dist.get_rank())
    train(batch)
    optimizer.step()
    assert reduced(torch.ones(1)).item() == 4
print("graphs", torch._dynamo.utils.counters["stats"]["unique_graphs"])
dist.destroy_process_group()
"""


def assert_all_three_are_found(report, truth):
    assert min(truth.share("data"), truth.share("checkpoint"), truth.slow_share) > 0.1
    assert report.time.data / truth.seconds == pytest.approx(truth.share("data"), abs=0.05)
    assert report.time.checkpoint / truth.seconds == pytest.approx(truth.share("checkpoint"), abs=0.05)
    assert {slow.rank: slow.share for slow in report.slow_ranks} == pytest.approx({1: truth.slow_share}, abs=0.05)
    assert (report.steps, report.loader_workers, report.time.repeated, report.unknown) == (60, 0, 0, [])


def test_planted_stalls_saves_and_a_slow_rank_are_found(alice, lab):
    report, truth = run_planted(alice, ["--python", lab.python, "--nodes", 2, "--ntasks-per-node", 1], ALL_THREE)
    assert_all_three_are_found(report, truth)
    printed = alice.json("report", "job")
    assert sum(printed["time"].values()) == pytest.approx(printed["wall"], abs=0.01)
    assert printed["goodput"] == pytest.approx(report.time.compute / report.allocated, abs=0.001)


@pytest.mark.heavy
@pytest.mark.parametrize("loop", ["lightning", "trainer"])
def test_they_are_found_in_a_librarys_loop(user, loop):
    assert_all_three_are_found(*run_planted(user, [*HEAVY, *TWO_RANKS], ["--loop", loop, *ALL_THREE]))


def test_the_work_that_sigkill_loses_is_repeated(user):
    report, truth = run_planted(user, ["--retries", 1], ["--epochs", 2, "--batches", 50, "--killed-after", 90])
    assert truth.share("repeated") > 0.2
    assert report.time.repeated / truth.seconds == pytest.approx(truth.share("repeated"), abs=0.05)


def test_each_wait_is_counted_once_and_a_save_in_the_background_is_none(user):
    user.run("--wait", "--no-register", user.write("intricate.py", PRELUDE + INTRICATE))
    spent = json.loads(user.log().splitlines()[-1])
    report = report_of(user)
    assert report.steps == 11
    assert (report.time.data, report.time.checkpoint) == pytest.approx((spent["data"], spent["checkpoint"]), rel=0.2)


def test_a_failed_job_without_a_loader(user):
    user.run("--wait", user.write("bare.py", PRELUDE + NO_LOADER), status=1)
    report = report_of(user)
    assert (report.time.data, report.steps) == (None, 40)
    assert "DataLoader" in report.unknown[0]
    assert 0.4 <= report.unsaved <= report.time.compute - 0.38
    assert report.goodput == pytest.approx((report.time.compute - report.unsaved) / report.allocated)


def test_a_running_job_without_the_probe_and_the_pause_before_a_resume(user):
    script = user.write("rest.py", "import signal; print('resting'); signal.pause()")
    began = time.time()
    user.run("--no-probe", script)
    user.until_logged("resting")
    report = report_of(user, now=time.time())
    assert (report.time.compute, report.goodput, report.time.repeated) == (None, None, 0)
    assert 0 < report.unsplit == report.allocated < report.wall < time.time() - began
    assert "The probe was off" in report.unknown[0]
    user("cancel", "job")
    until(lambda: user.status()["attempts"][0]["cause"])
    first = report_of(user).wall
    resumed = time.time()
    user("resume", "job")
    user.until_logged("resting", attempt=2)
    now = time.time()
    report = report_of(user, now=now)
    assert first < report.wall <= first + now - resumed
    assert report.time.repeated is None


@pytest.mark.usefixtures("workspace")
def test_a_job_of_format_1_has_its_queue_and_no_split(user):
    report = report_of(user, "preempted")
    assert report.time.queue > 0 and report.unsplit > 0
    assert (report.time.startup, report.time.repeated, report.goodput) == (None, None, None)


@pytest.mark.heavy
def test_keras_has_steps_and_saves(user):
    user.run("--wait", "--no-register", *HEAVY, user.write("fit.py", KERAS))
    report = report_of(user)
    assert (report.steps, report.time.data) == (30, None)
    assert report.time.compute > 1 and report.time.checkpoint > 0


@pytest.mark.heavy
def test_a_compiled_script_gets_the_same_graphs_and_its_slow_rank_is_found(user):
    script = user.write("compiled.py", COMPILED)
    user.run("--wait", *HEAVY, *TWO_RANKS, script)
    user.run("--wait", *HEAVY, *TWO_RANKS, "--no-probe", script, name="bare")
    graphs = [[line for line in user.log(name=name).splitlines() if "graphs" in line] for name in ("job", "bare")]
    assert graphs[0] == graphs[1] != []
    assert [slow.rank for slow in report_of(user).slow_ranks] == [1]
