"""A Hydra multirun, as one array. Needs hydra-submitit-launcher, whose settings it takes.

python examples/hydra_app.py --multirun hydra/launcher=computeai hydra.launcher.gpus_per_node=1 lr=0.1,0.01
"""

import hydra
from hydra.core.config_store import ConfigStore

ConfigStore.instance().store("config", {"lr": 0.1, "epochs": 5})


@hydra.main(config_name="config", version_base=None)
def main(config):
    weight = 1.0
    for epoch in range(config.epochs):
        weight -= config.lr * 2 * weight  # gradient descent on a parabola
        print(f"epoch {epoch} loss={weight**2:.5f}")
    return weight**2


if __name__ == "__main__":
    main()
