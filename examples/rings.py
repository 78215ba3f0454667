"""Learns whether a point lies inside a ring. It resumes after an interruption, and leaves a model to serve."""

import os

import torch

torch.manual_seed(0)
torch.set_num_threads(1)  # the model is too small for more
points = torch.randn(16384, 2)
inside = (points.norm(dim=1) < 1).long()
model = torch.nn.Sequential(torch.nn.Linear(2, 32), torch.nn.ReLU(), torch.nn.Linear(32, 2))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
if path := os.environ.get("COMPUTEAI_RESUME_CHECKPOINT"):
    model.load_state_dict(torch.load(path))

for epoch in range(int(os.environ.get("COMPUTEAI_RESUME_EPOCH", -1)) + 1, 40):
    for x, y in zip(points.split(8), inside.split(8), strict=True):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    print(f"epoch {epoch} loss={torch.nn.functional.cross_entropy(model(points), inside):.4f}")
    torch.save(model.state_dict(), f"{os.environ['CHECKPOINT_DIR']}/epoch_{epoch}.pt")

exported = torch.export.export(model, (points[:4],), dynamic_shapes=({0: torch.export.Dim("batch")},))
torch.export.save(exported, f"{os.environ['JOB_OUTPUT_DIR']}/rings.pt2")
