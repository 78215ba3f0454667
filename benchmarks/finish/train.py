"""train.py FOLDER STEPS: the Lightning script that every contender runs. It notes each step that it executes."""

import sys
import time
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader, TensorDataset

STEP_SECONDS = 0.25
STEPS_PER_EPOCH = 120
BATCH = 8


class Regression(lightning.LightningModule):
    def __init__(self, journal):
        super().__init__()
        self.layer = torch.nn.Linear(16, 1)
        self.journal = journal

    def training_step(self, batch, _):
        inputs, targets = batch
        time.sleep(STEP_SECONDS)  # The CPU waits as it would for a GPU.
        with self.journal.open("a") as journal:
            journal.write(f"{self.global_step} {time.time()}\n")
        loss = torch.nn.functional.mse_loss(self.layer(inputs), targets)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    lightning.seed_everything(0)
    inputs = torch.randn(STEPS_PER_EPOCH * BATCH, 16)
    loader = DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), batch_size=BATCH, shuffle=True)
    model = Regression(folder / "steps.log")
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=1,
        max_steps=int(sys.argv[2]),
        default_root_dir=folder,
        callbacks=[ModelCheckpoint(folder / "checkpoints", save_last=True)],
        logger=CSVLogger(folder),
        enable_progress_bar=False,
    )
    trainer.fit(model, loader, ckpt_path="last")
    torch.save(model.state_dict(), folder / "result.pt")
