"""A Lightning script with no code to save or load. Its data, its order and its dropout are all random."""

import argparse
import os

import pauses
import torch

try:
    import lightning.pytorch as lightning
except ImportError:
    import pytorch_lightning as lightning

parser = argparse.ArgumentParser()
parser.add_argument("--workers", type=int, default=0)
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--validate", action="store_true")
parser.add_argument("--checkpoints", action="store_true")
parser.add_argument("--save-last", action="store_true")
parser.add_argument("--folds", type=int, default=1)
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--ballast", type=int, default=0, help="megabytes of weights that are not trained")
parser.add_argument("--start-from")
parser.add_argument("--cannot-load", action="store_true")
arguments = parser.parse_args()


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 16 * int(os.environ["WORLD_SIZE"])

    def __getitem__(self, index):
        return torch.full((4,), index / 16) + torch.rand(4)


class Net(lightning.LightningModule):
    def __init__(self, first_step):
        super().__init__()
        self.first_step = first_step
        self.ballast = torch.nn.Parameter(torch.zeros(arguments.ballast * 2**18), requires_grad=False)
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 1))

    def training_step(self, batch):
        return self.net(batch).pow(2).mean()

    def on_before_optimizer_step(self, optimizer):
        pauses.at(self.first_step + self.global_step + 1)

    def validation_step(self, batch, index):
        self.log("val_loss", self.net(batch).pow(2).mean())

    def on_load_checkpoint(self, checkpoint):
        if arguments.cannot_load:
            raise KeyError("a key that was never saved")

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.01)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


for fold in range(arguments.folds):
    lightning.seed_everything(fold)
    model = Net(first_step=100 * fold)
    saver = lightning.callbacks.ModelCheckpoint("saves", save_last=True)
    trainer = lightning.Trainer(
        callbacks=[saver] if arguments.save_last else [],
        max_epochs=arguments.epochs,
        accumulate_grad_batches=arguments.accumulate,
        enable_checkpointing=arguments.checkpoints,
        enable_progress_bar=False,
        devices=int(os.environ["LOCAL_WORLD_SIZE"]),
        num_nodes=int(os.environ["GROUP_WORLD_SIZE"]),
        accelerator="cpu",
    )
    loader = torch.utils.data.DataLoader(Noisy(), 4, shuffle=True, num_workers=arguments.workers)
    held_out = torch.utils.data.DataLoader(Noisy(), 8) if arguments.validate else None
    trainer.fit(model, loader, held_out, ckpt_path=arguments.start_from)
    pauses.print_weights(model.parameters())
