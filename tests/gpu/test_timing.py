"""The probe's times on a real GPU, where the script runs ahead of the device."""

import json

import pytest

from tests.jobs.report.planted import report_of
from tests.support import CHECKOUT

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900)]
ON_THE_GPU = ("--wait", "--no-register", "--gpus", 1, "--python", CHECKOUT / ".venv-heavy/bin/python")

# `occupy` gives the GPU work for so many seconds, and returns at once.
PRELUDE = """
import json, os, sys, time, torch

def time_on_the_gpu(cycles):
    torch.cuda.synchronize()
    began = time.monotonic()
    torch.cuda._sleep(cycles)
    torch.cuda.synchronize()
    return time.monotonic() - began

CYCLES_A_SECOND = 2**28 / min(time_on_the_gpu(2**28) for _ in range(5))

def occupy(seconds):
    torch.cuda._sleep(int(seconds * CYCLES_A_SECOND))

def loader(steps, stall):
    def collate(samples):
        time.sleep(stall)
        return torch.stack(samples)
    return torch.utils.data.DataLoader(torch.ones(steps, 8), collate_fn=collate)

model = torch.nn.Linear(8, 1).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

def train(model, batch):
    optimizer.zero_grad(set_to_none=False)
    model(batch).square().mean().backward()
    optimizer.step()
"""
# The copy of each batch waits for the GPU, as in most scripts. The GPU is idle whenever it is not occupied or stepping.
OVERLAPPING = """
steps, busy, stall = int(sys.argv[1]), float(sys.argv[2]), float(sys.argv[3])
work = []
for batch in loader(steps, stall):
    batch = batch.cuda()
    work.append([torch.cuda.Event(enable_timing=True) for _ in range(2)])
    work[-1][0].record()
    train(model, batch)
    occupy(busy)
    work[-1][1].record()
torch.cuda.synchronize()
whole = work[1][0].elapsed_time(work[-1][1])
print(json.dumps(1 - sum(began.elapsed_time(ended) for began, ended in work[1:]) / whole))
"""
# A batch is fetched, and the optimizer steps, while the graph is being captured.
CAPTURED = """
batches = iter(loader(60, 0.02))
given = next(batches).cuda()
warming = torch.cuda.Stream()
warming.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(warming):
    for _ in range(3):
        train(model, given)
        next(batches)
torch.cuda.current_stream().wait_stream(warming)
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    next(batches)
    train(model, given)
before = model.weight.clone()
for batch in batches:
    given.copy_(batch)
    graph.replay()
assert not torch.equal(before, model.weight)
"""
COMPILED = """
compiled = torch.compile(model, backend="cudagraphs")
for batch in loader(60, 0.02):
    torch.compiler.cudagraph_mark_step_begin()
    optimizer.zero_grad()
    compiled(batch.cuda()).square().mean().backward()
    optimizer.step()
"""
# Two ranks share the GPU, which NCCL refuses. The second is slower in its backward pass.
TWO_RANKS = """
import time, torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1).cuda())
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(60):
    time.sleep(0.05)
    output = model(torch.ones(2, 8, device="cuda"))
    output.register_hook(lambda gradient: time.sleep(0.05 * dist.get_rank()))
    output.square().mean().backward()
    optimizer.step()
dist.destroy_process_group()
"""
ON_THE_CPU = """
import torch
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for batch in torch.utils.data.DataLoader(torch.ones(20, 8)):
    model(batch).sum().backward()
    optimizer.step()
print(torch.cuda.is_initialized())
"""


def share_of_data(report):
    return report.time.data / (report.time.data + report.time.compute)


@pytest.mark.parametrize(
    ("steps", "busy", "stall", "least", "most"),
    [(100, 0.05, 0.03, 0, 0.05), (100, 0.03, 0.06, 0.4, 0.6), (1000, 0.003, 0.006, 0.3, 0.6)],
    ids=["hidden behind the GPU's work", "half hidden", "half hidden, and sampled"],
)
def test_a_wait_counts_only_while_the_gpu_is_idle(user, steps, busy, stall, least, most):
    user.run(*ON_THE_GPU, user.write("overlap.py", PRELUDE + OVERLAPPING), steps, busy, stall)
    idle = json.loads(user.log().splitlines()[-1])
    found = share_of_data(report_of(user))
    print(f"The GPU was idle for {idle:.1%}, and the report says {found:.1%}.")
    assert least <= idle <= most
    assert found == pytest.approx(idle, abs=0.05)


@pytest.mark.parametrize("script", [CAPTURED, COMPILED], ids=["captured", "compiled"])
def test_graphs_are_left_whole_and_their_waits_are_timed(user, script):
    user.run(*ON_THE_GPU, user.write("graphs.py", PRELUDE + script))
    assert "the probe leaves" not in user.log()
    assert report_of(user).time.data == pytest.approx(59 * 0.02, rel=0.2)


def test_a_slow_rank_is_found_by_the_gpus_clock(user):
    script = user.write("two.py", TWO_RANKS)
    user.run(*ON_THE_GPU, "python", "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2, script)
    assert "the probe leaves" not in user.log()
    (slow,) = report_of(user).slow_ranks
    assert slow.rank == 1
    assert slow.own_seconds - slow.usual_seconds == pytest.approx(0.05, abs=0.005)


def test_the_probe_does_not_start_cuda(user):
    script = user.write("cpu.py", ON_THE_CPU)
    user.run(*ON_THE_GPU, script)
    started = user.log().splitlines()[-1]
    user.run(*ON_THE_GPU, "--no-probe", script, name="bare")
    assert started == user.log(name="bare").splitlines()[-1]
    assert report_of(user).steps == 20
