"""Train the named Lightning modules on two ranks, which Lightning starts itself."""

import sys

import numpy
import pytorch_lightning as lightning
import torch
from torch import nn


class NoForward(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Linear(5, 4))

    def training_step(self, batch, _):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class ForwardByName(NoForward):
    def forward(self, x):
        x = x.flip(1) * 2
        return self.net(x)

    def training_step(self, batch, _):
        return self.forward(batch).square().mean()


class TwoParts(NoForward):
    def __init__(self):
        super().__init__()
        self.decoder = nn.Linear(4, 4)

    def training_step(self, batch, _):
        return self.decoder(self.net(batch)).square().mean()


class ForwardUnused(TwoParts):
    def forward(self, x):
        return self.net(x).relu()


for name in sys.argv[1:]:
    module = globals()[name]()
    first_epoch = lightning.callbacks.ModelCheckpoint(".", name, monitor="step", mode="min")
    options = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "logger": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_epochs=2, callbacks=[first_epoch], **options)
    trainer.fit(module, torch.utils.data.DataLoader(torch.randn(32, 4), batch_size=4))
    if trainer.is_global_zero:
        saved = type(module).load_from_checkpoint(f"{name}.ckpt").eval()
        assert not saved.net[0].weight.equal(module.net[0].weight)
        rows = torch.randn(6, 4)
        numpy.savez(f"{name}.npz", rows, answer=(saved if "forward" in vars(type(saved)) else saved.net)(rows).detach())
