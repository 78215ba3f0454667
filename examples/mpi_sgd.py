"""Logistic regression over MPI: computeai run --launcher mpi --nodes 2 --ntasks 4 examples/mpi_sgd.py"""

import os
import sys

import numpy
from mpi4py import MPI

world, epochs = MPI.COMM_WORLD, int(sys.argv[1]) if sys.argv[1:] else 20
points = numpy.random.default_rng(world.rank).normal(size=(4096, 16))
labels = points.sum(1) > 0
path = os.environ.get("COMPUTEAI_RESUME_CHECKPOINT")
weights = numpy.load(path)["weights"] if path else numpy.zeros(16)
if path:
    print(f"resuming from {os.path.basename(path)}")

for epoch in range(int(os.environ.get("COMPUTEAI_RESUME_EPOCH", -1)) + 1, epochs):
    for _ in range(50):
        errors = 1 / (1 + numpy.exp(-points @ weights)) - labels
        weights -= 0.1 * world.allreduce(points.T @ errors / len(points)) / world.size
    if world.rank == 0:
        print(f"epoch {epoch} loss={(errors**2).mean():.5f}")
        numpy.savez(f"{os.environ['CHECKPOINT_DIR']}/epoch_{epoch}.npz", weights=weights)
print(f"final sum {weights.sum():.8f} of {world.size} ranks")
