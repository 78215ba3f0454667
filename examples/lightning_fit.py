"""Lightning with Hydra, unchanged. Each attempt writes to a new timestamped folder.

computeai run --nodes 2 --gpus-per-node 4 examples/lightning_fit.py nodes=2 devices=4
"""

import hydra
import lightning
import torch
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig

ConfigStore.instance().store("config", {"epochs": 20, "nodes": 1, "devices": 1, "ckpt_path": None})


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))

    def training_step(self, batch):
        loss = torch.nn.functional.mse_loss(self.net(batch), batch.sum(1, keepdim=True).sin())
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


@hydra.main(config_name="config", version_base=None)
def main(config):
    lightning.seed_everything(0)
    trainer = lightning.Trainer(
        max_epochs=config.epochs,
        num_nodes=config.nodes,
        devices=config.devices,
        default_root_dir=HydraConfig.get().runtime.output_dir,
    )
    trainer.fit(Regression(), torch.utils.data.DataLoader(torch.randn(8192, 16), 32), ckpt_path=config.ckpt_path)


if __name__ == "__main__":
    main()
