"""Train on the job's ranks, with DDP under torch.compile or with FSDP."""

import sys

import numpy
import torch
from torch import distributed, nn

distributed.init_process_group("gloo")
net = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Linear(5, 3))
compilations = []


def count(graph, inputs):
    compilations.append(graph)
    return graph


if sys.argv[1] == "sharded":
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(net, mesh=init_device_mesh("cpu", (2,)))
else:
    model = torch.compile(nn.parallel.DistributedDataParallel(net), backend=count)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(220):
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
assert len(compilations) <= 1 and nn.Module._compiled_call_impl is None
state = {name: getattr(value, "full_tensor", value.detach)() for name, value in model.state_dict().items()}
if distributed.get_rank() == 0:
    torch.save(state, "model.pt")
    if sys.argv[1] != "sharded":
        rows = torch.randn(6, 4)
        numpy.savez("model.npz", rows, answer=net.eval()(rows).detach())
distributed.barrier()
distributed.destroy_process_group()
