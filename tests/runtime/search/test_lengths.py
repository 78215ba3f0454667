"""The probe sees how long a library's training loop will be, wherever the script has that number from."""

import pytest

from computeai_hpc.runtime.search.length import guess_length
from computeai_hpc.runtime.search.measurements import read_measurements
from computeai_hpc.storage.workspace.history import TaskRecords
from computeai_hpc.storage.workspace.layout import JobFolder
from tests.support import CHECKOUT

pytestmark = pytest.mark.heavy

LIGHTNING = """
    import lightning, torch
    class Net(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)
        def training_step(self, x):
            return self.layer(x).square().mean()
        def validation_step(self, x):
            self.log("val_loss", self.training_step(x))
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)
    batches = torch.utils.data.DataLoader(torch.ones(4, 1))
    lightning.Trainer(max_epochs=12, check_val_every_n_epoch=2).fit(Net(), batches, batches)
    """
TRAINER = """
    import torch, transformers
    class Net(torch.nn.Linear):
        def forward(self, x, labels):
            return {"loss": super().forward(x).square().mean()}
    rows = [{"x": torch.ones(1), "labels": torch.ones(1)}] * 15
    settings = {"eval_strategy": "steps", "eval_steps": 5, "per_device_train_batch_size": 1, "report_to": []}
    arguments = transformers.TrainingArguments("out", num_train_epochs=2, **settings)
    transformers.Trainer(Net(1, 1), arguments, train_dataset=rows, eval_dataset=rows[:1]).train()
    """
KERAS = """
    import keras, numpy
    x = numpy.ones((4, 1))
    model = keras.Sequential([keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    model.fit(x, x, validation_data=(x, x), epochs=6)
    """


@pytest.mark.parametrize("script", [LIGHTNING, TRAINER, KERAS], ids=["lightning", "trainer", "keras"])
def test_the_length_is_known_after_two_measurements(user, script):
    user.write("fit.py", script)
    user.run("--python", CHECKOUT / ".venv-heavy/bin/python", "--goal", "val_loss", "--wait", "fit.py")
    history = TaskRecords(JobFolder(user.folder("job")))
    rows = read_measurements(history, history.plan.goal, is_running=False).rows
    assert guess_length({}, rows[:2]) == len(rows) == 6
