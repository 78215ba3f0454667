"""Metrics and best models, from the real frameworks and loggers."""

import json
import textwrap

import pytest

from tests.support import CHECKOUT

pytestmark = pytest.mark.heavy


def run(user, script, *options, environment=".venv-heavy"):
    user.write("main.py", textwrap.dedent(script))
    job = user.run("--wait", "--python", CHECKOUT / environment, *options, "main.py")
    assert "the probe leaves" not in user.log()
    return job, json.loads((user.folder("work") / "truth.json").read_text())


def column(user, name, *options):
    return [row[name] for row in user.json("metrics", "job", *options) if row.get(name) is not None]


LIGHTNING = """
    import json, torch, pytorch_lightning as L
    truth = {{"train": [], "val": []}}

    class Net(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, x, index):
            loss = self.layer(x).pow(2).mean()
            self.log("loss", loss)
            truth["train"] += [loss.item()] * (index == 7)
            return loss

        def validation_step(self, x):
            self.log("loss", [3.0, 1.0, 2.0, 4.0, 5.0][min(self.current_epoch, 4)])
            self.log("val_acc", self.current_epoch / 10)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    data = torch.utils.data.DataLoader(torch.randn(64, 4), 8)
    L.Trainer(max_epochs=5, {settings}).fit(Net(), data, data)
    json.dump(truth, open("truth.json", "w"))
    """


@pytest.mark.parametrize("environment", [".venv-heavy", ".venv-old"])
@pytest.mark.parametrize("settings", ["", "logger=False, enable_progress_bar=False"])
def test_lightning_gives_a_row_for_each_epoch(user, settings, environment):
    _, truth = run(user, LIGHTNING.format(settings=settings), environment=environment)
    assert column(user, "epoch") == [0, 1, 2, 3, 4]
    assert column(user, "loss") == pytest.approx(truth["train"])
    assert column(user, "val_loss") == [3, 1, 2, 4, 5]
    assert "From Lightning, through the probe." in user("metrics", "job").stderr
    assert user.json("models", "show", "job")["metrics"]["val_loss"] == 5


def test_lightnings_own_best_is_catalogued(user):
    chooser = "L.callbacks.ModelCheckpoint(monitor='loss', save_top_k=-1, save_on_train_epoch_end=False)"
    run(user, LIGHTNING.format(settings=f"callbacks=[{chooser}]"))
    model = user.json("models", "show", "job")
    assert model["path"].endswith("epoch=1-step=16.ckpt") and model["metrics"]["val_acc"] == pytest.approx(0.1)


def test_a_validation_after_the_fit_does_not_replace_the_last_epochs(user):
    script = LIGHTNING.format(settings="").replace("L.Trainer(max_epochs=5, )", "(trainer := L.Trainer(max_epochs=4))")
    run(user, f"{script}trainer.validate(Net(), data)")
    assert (column(user, "val_loss"), column(user, "final_val_loss")) == ([3, 1, 2, 4], [5])


def test_lightnings_event_files_are_read_without_the_probe(user):
    run(user, LIGHTNING.format(settings=""), "--no-probe")
    assert (column(user, "epoch"), column(user, "val_acc")) == ([0, 1, 2, 3, 4], pytest.approx([0, 0.1, 0.2, 0.3, 0.4]))
    assert "From TensorBoard's files" in user("metrics", "job").stderr


@pytest.mark.parametrize("environment", [".venv-heavy", ".venv-old"])
def test_the_trainer_gives_a_curve_by_step_and_its_best_model(user, environment):
    script = """
        import json, os, torch, transformers as T
        model = T.BertForSequenceClassification(T.BertConfig(
            vocab_size=9, hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8))
        data = [{"input_ids": torch.randint(9, (4,)), "labels": number % 2} for number in range(48)]
        scores = iter([(0.1, 0.9), (0.8, 0.1), (0.2, 0.2), (0.8, 0.1)])
        arguments = T.TrainingArguments(
            "out", num_train_epochs=1, logging_steps=1, eval_strategy="steps", eval_steps=2, save_steps=2, report_to=[],
            load_best_model_at_end=True, metric_for_best_model="own", use_cpu=True)
        trainer = T.Trainer(model, arguments, train_dataset=data, eval_dataset=data,
                            compute_metrics=lambda _: dict(zip(("own", "accuracy"), next(scores))))
        trainer.train()
        json.dump([row["loss"] for row in trainer.state.log_history if "loss" in row], open("truth.json", "w"))
        trainer.evaluate()
        trainer.save_model(os.environ["JOB_OUTPUT_DIR"])
        """
    _, truth = run(user, script, environment=environment)
    assert (column(user, "step"), column(user, "loss")) == ([1, 2, 3, 4, 5, 6], pytest.approx(truth, abs=1e-3))
    assert (column(user, "eval_own"), column(user, "final_eval_own")) == ([0.1, 0.8, 0.2], [0.8])
    model = user.json("models", "show", "job")
    assert (model["lineage"]["step"], model["metrics"]["eval_own"]) == (4, 0.8)


KERAS = """
    import json, keras, numpy
    x = numpy.random.rand(64, 4)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    best = keras.callbacks.ModelCheckpoint("model.keras", monitor="val_loss", mode="max", save_best_only=True)
    callbacks = [best, keras.callbacks.TensorBoard("logs")]
    history = model.fit(x, x.sum(1), 8, epochs={epochs}, validation_data=(x, x.sum(1)), verbose=0, callbacks=callbacks)
    json.dump(history.history, open("truth.json", "w"))
    """


@pytest.mark.parametrize("probe", ["--probe", "--no-probe"])
def test_keras_that_prints_nothing(user, probe):
    _, truth = run(user, KERAS.format(epochs=3), probe)
    assert column(user, "epoch") == [1, 2, 3]
    for name in ("loss", "val_loss"):
        assert column(user, name) == pytest.approx(truth[name])
    catalogued = user.json("models", "show", "job")["metrics"].get("val_loss")
    assert catalogued == pytest.approx(truth["val_loss"][0]) or (catalogued, probe) == (None, "--no-probe")


def test_one_epoch_of_keras_gets_a_curve(user):
    _, truth = run(user, KERAS.format(epochs=1))
    assert column(user, "step") == list(range(1, 9))
    assert column(user, "val_loss") == pytest.approx(truth["val_loss"])


@pytest.mark.parametrize("probe", ["--probe", "--no-probe"])
@pytest.mark.parametrize("library", ["torch.utils.tensorboard", "tensorboardX"])
def test_a_writer_for_each_split(user, library, probe):
    script = f"""
        import torch
        from {library} import SummaryWriter
        with SummaryWriter("runs/train") as train, SummaryWriter("runs/val") as val:
            for step in range(1, 4):
                train.add_scalar("loss", torch.tensor(1 / 2**step), step * 100)
                train.add_histogram("weights", torch.randn(9), step)
                val.add_scalar("loss", 0.1 * step, global_step=step * 100)
        open("truth.json", "w").write("0")
        """
    run(user, script, probe)
    assert column(user, "step") == [100, 200, 300]
    assert (column(user, "loss"), column(user, "val_loss")) == ([0.5, 0.25, 0.125], pytest.approx([0.1, 0.2, 0.3]))


@pytest.mark.parametrize("mode", ["offline", "disabled"])
def test_wandb(user, mode):
    script = """
        import wandb, torch
        run = wandb.init(project="test")
        for epoch in range(3):
            wandb.log({"epoch": epoch, "train": {"loss": torch.tensor(epoch / 4)}, "note": "text"})
            run.log({"epoch": epoch, "val/acc": epoch / 10})
        open("truth.json", "w").write("0")
        """
    run(user, script, "--env", f"WANDB_MODE={mode}")
    assert (column(user, "train/loss"), column(user, "val/acc")) == ([0, 0.25, 0.5], [0, 0.1, 0.2])


def test_wandb_keeps_uncommitted_values_for_the_next_row(user):
    script = """
        import wandb
        wandb.init(mode="disabled")
        for epoch in (1, 2):
            wandb.log({"val_loss": epoch / 4}, commit=False)
            wandb.log({"epoch": epoch})
        open("truth.json", "w").write("0")
        """
    run(user, script)
    assert (column(user, "epoch"), column(user, "val_loss")) == ([1, 2], [0.25, 0.5])


def test_a_best_file_gets_no_training_loss_of_a_step_with_its_epochs_number(user):
    script = """
        import time, torch
        from torch.utils.tensorboard import SummaryWriter
        writer, net = SummaryWriter(), torch.nn.Linear(1, 1)
        for epoch, loss in enumerate([3, 1, 2]):
            for step in range(10):
                time.sleep(0.1)  # This is the step's length.
                writer.add_scalar("train/loss", 9, epoch * 10 + step)
            writer.add_scalar("val/loss", loss, epoch)
            if epoch < 2:
                torch.save(net.state_dict(), "best.pt")
        open("truth.json", "w").write("0")
        """
    run(user, script)
    assert user.json("models", "show", "job")["metrics"] == {"val/loss": 1}
