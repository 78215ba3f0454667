"""An export that was made on one kind of device is served on the other."""

import numpy
import pytest

from tests.runtime.export.support import EXPORTING, find_task
from tests.serving.support import predict, serve, with_triton
from tests.support import CHECKOUT

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900)]
SCRIPT = """
import sys, numpy, torch
DEVICE = sys.argv[1]

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.recurrent = torch.nn.GRU(1, 8, batch_first=True)
        self.layer = torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
        self.register_buffer("shift", torch.ones(8), persistent=False)

    def forward(self, x):
        start = torch.zeros(1, x.shape[0], 8).to(DEVICE)
        return self.layer(self.recurrent(x[..., None], start)[0] + self.shift).mean(1)

net = Net().to(DEVICE)
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
for _ in range(3):
    with torch.autocast(DEVICE):
        net(torch.randn(8, 4, device=DEVICE))[:, 0].mean().backward()
    optimizer.step()
torch.save(net.state_dict(), "model.pt")
numpy.save("answer.npy", net.eval()(torch.arange(8.0, device=DEVICE).reshape(2, 4)).detach().cpu())
"""


@pytest.mark.parametrize(("device", "gpus_to_serve"), [("cuda", 0), ("cuda", 1), ("cpu", 1)])
def test_an_export_is_for_any_device(user, device, gpus_to_serve):
    user.write("script.py", SCRIPT)
    user.run(*EXPORTING, "--gpus", 1, "--python", CHECKOUT / ".venv-heavy/bin/python", "script.py", device)
    user.wait()
    serve(with_triton(user), "job", "--gpus", gpus_to_serve)
    (answer,) = predict(user).values()
    user("deployments", "stop", "vision")
    numpy.testing.assert_allclose(answer, numpy.load(find_task(user).cwd / "answer.npy"), atol=5e-3)
