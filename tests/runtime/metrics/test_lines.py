from pathlib import Path

import pytest

from computeai_hpc.runtime.metrics import merging
from computeai_hpc.runtime.metrics.log_reader import LogReader
from computeai_hpc.runtime.metrics.rows import MetricsRow, MetricsRun
from computeai_hpc.spec import goals

FORMS = dict(form.split("\n", 1) for form in Path(__file__).with_name("forms.txt").read_text().split("\n== ")[1:])


def read(text):
    reader = LogReader()
    return [MetricsRow(row.epoch, row.step, row.values) for row in (*reader.feed(text.encode()), *reader.finish())]


def table(*logs, by=None):
    runs = [MetricsRun(list(LogReader().feed(f"{log}\n".encode())), number) for number, log in enumerate(logs, 1)]
    return merging.table(merging.surviving(runs), by)


@pytest.mark.parametrize("name", FORMS)
def test_what_projects_print(name):
    form, _, expected = FORMS[name].rpartition("\n= ")
    rows = table("\n".join(form.format(e=epoch, d=epoch - 1) for epoch in (1, 2, 3)))
    last = {"epoch": rows[-1].epoch, "step": rows[-1].step} | rows[-1].values
    found = {
        name: x for name, x in last.items() if x is not None and (name in ("epoch", "step") or goals.is_quality(name))
    }
    assert found == {name: float(number) for name, number in (word.split("=") for word in expected.split())}
    assert len(rows) == 3


@pytest.mark.parametrize(
    ("text", "row"),
    [
        ("Epoch 3/10 loss: 0.41 acc=88%", MetricsRow(3, None, {"loss": 0.41, "acc": 0.88})),
        ("Epoch [2/5], Step [100/600], Loss: 1e-3", MetricsRow(2, 100, {"loss": 0.001})),
        ("epoch 4 | train loss 0.5 | val loss 0.7.", MetricsRow(4, None, {"train_loss": 0.5, "val_loss": 0.7})),
        (
            "Epoch: [7][10/391]\tTime 0.1 (0.2)\tLoss 0.9 (1.1)\tAcc@1 71.0",
            MetricsRow(7, None, {"loss": 1.1, "acc@1": 71.0}),
        ),
        (
            "Epoch 2/3\n\x1b[1m32/32\x1b[0m ━━━━ 0s 2ms/step - accuracy: 0.5 - loss: 0.7 - val_loss: 0.8",
            MetricsRow(2, None, {"accuracy": 0.5, "loss": 0.7, "val_loss": 0.8}),
        ),
        (
            "Epoch 1:  45%|████▌   | 45/100 [00:01<00:01, 44.2it/s, v_num=0, loss=0.3]",
            MetricsRow(1, None, {"loss": 0.3}),
        ),
        (
            "{'loss': '2.5', 'learning_rate': 5e-05, 'epoch': 0.5}",
            MetricsRow(1, None, {"loss": 2.5, "learning_rate": 5e-5}),
        ),
        ("2026-01-02 10:11:12 INFO iter 500: loss 1.25, time 30.1ms", MetricsRow(None, 500, {"loss": 1.25})),
        ("epoch=1 loss=nan", MetricsRow(1, None, {"loss": None})),
        ("epoch=1 loss=-nan", MetricsRow(1, None, {"loss": None})),
        ("epoch=1 loss=tensor(2., device='cuda:0') acc: 9/" + "9" * 400, MetricsRow(1, None, {"loss": 2})),
        ("epoch 1 loss tensor(0.25, grad_fn=<Mean>)", MetricsRow(1, None, {"loss": 0.25})),
        (
            "Epoch 1\nTest set: Accuracy: 9800/10000, Loss: 0.05",
            MetricsRow(1, None, {"test_accuracy": 0.98, "test_loss": 0.05}),
        ),
        (
            "I0101 10:01:00 1400 train.py:140] (main:7) epoch: 1, brier_score: 0.2",
            MetricsRow(1, None, {"brier_score": 0.2}),
        ),
        ("step 1,000: loss=0.5", MetricsRow(None, 1000, {"loss": 0.5})),
    ],
)
def test_lines(text, row):
    assert read(text) == [row]


@pytest.mark.parametrize(
    "text", ["Namespace(epochs=10, lr=0.1, start_epoch=0)", "resuming from epoch 3", "saved epoch_3.pt", "port: 8080"]
)
def test_lines_with_no_metrics(text):
    assert read(text) == []


def losses(rows):
    return [(row.epoch if row.step is None else row.step, row.values.get("loss")) for row in rows]


def lines(word, places, loss):
    return "\n".join(f"{word} {place} loss={loss}" for place in places)


@pytest.mark.parametrize("word", ["epoch", "step"])
def test_rows_past_the_resume_point_are_dropped(word):
    assert losses(table(lines(word, range(6), 9), lines(word, [2], 1))) == [(0, 9), (1, 9), (2, 1)]
    assert losses(table(lines(word, range(6), 9), lines(word, [0, 1], 1))) == [(0, 1), (1, 1)]


def test_a_line_for_step_0_before_the_script_loads_drops_nothing():
    assert losses(table(lines("step", range(4), 9), lines("step", [0, 3], 1))) == [(0, 9), (1, 9), (2, 9), (3, 1)]


def test_a_repeated_epoch_loses_its_earlier_validation():
    first = "epoch 1 loss=3\nval loss 4\nepoch 2 loss=2\nval loss 3"
    assert table(first, "epoch 2 loss=1.9")[-1].values == {"loss": 1.9}
    assert table(first, "epoch 2 val loss 2.9")[-1].values == {"loss": 2, "val_loss": 2.9}


def test_folds_are_not_mixed():
    assert losses(table(lines("epoch", range(5), 9) + "\n" + lines("epoch", range(2), 1))) == [(0, 1), (1, 1)]


def test_a_run_of_one_epoch_gets_a_curve():
    bar = "\r".join(f"Epoch 1:  {at}0%|#| {at}/10 [00:01<00:01, loss=0.{at}]" for at in (1, 2, 3))
    assert losses(table(f"{bar}\nval loss 0.5")) == [(1, 0.1), (2, 0.2), (3, 0.3), (1, None)]
    trainer = "\n".join(f"{{'loss': 0.{at + 1}, 'epoch': 0.{at}}}" for at in range(3))
    assert [(row.epochs_done, row.values["loss"]) for row in table(trainer)] == [(0, 0.1), (0.1, 0.2), (0.2, 0.3)]


def test_steps_that_begin_again_in_each_epoch_are_all_kept():
    log = "\n".join(f"Epoch {epoch} Step [{step}/20] loss=1" for epoch in (1, 2) for step in (10, 20))
    assert [(row.epoch, row.step) for row in table(log, by="step")] == [(1, 10), (1, 20), (2, 10), (2, 20)]


@pytest.mark.parametrize("words", ["Loading checkpoint epoch_1.pt\nval_acc: 0.9", "Final evaluation\nval_acc=0.9"])
def test_an_evaluation_after_training_does_not_replace_the_last_epochs(words):
    assert table(f"Epoch 1 loss=2 val_acc=0.9\nEpoch 2 loss=1 val_acc=0.7\n{words}")[-1].values == {
        "loss": 1,
        "val_acc": 0.7,
        "final_val_acc": 0.9,
    }


def test_an_evaluation_of_the_untrained_model_shifts_no_other():
    rows = table("Test loss: 9\nEpoch 1 loss=2\nTest loss: 3\nEpoch 2 loss=1\nTest loss: 4")
    assert [(row.epoch, row.values["test_loss"]) for row in rows] == [(1, 3), (2, 4)]


@pytest.mark.parametrize(
    ("names", "goal"),
    [
        ("loss train val test", None),
        ("loss val_time", "loss"),
        ("loss val_r2", "val_r2"),
        ("loss val_dice_coef", "val_dice_coef"),
        ("loss_cls total_loss", "total_loss"),
        ("val/box_loss metrics/map50(b)", "metrics/map50(b)"),
        ("validation_0-logloss validation_1-logloss", "validation_1-logloss"),
        ("val_neg_mean_squared_error", None),
    ],
)
def test_what_a_sweep_is_ranked_by(names, goal):
    assert getattr(goals.choose_goal(names.split()), "metric", None) == goal


def test_what_is_measured_on_restored_weights_is_marked():
    log = "epoch 1 loss=2\nepoch 2 loss=1\nRestoring model weights from the end of the best epoch: 1.\nTest loss: 3"
    assert table(log)[-1].values == {"loss": 1, "final_test_loss": 3}


@pytest.mark.parametrize(
    ("name", "is_lower"),
    [
        *((name, False) for name in ("top1", "eval_top1", "acc1", "acc@5", "val/accuracy", "f1_score", "map50-95")),
        *((name, True) for name in ("dice_loss", "top1_error", "val_wer", "crossentropyloss", "valid_ppl")),
        *((name, None) for name in ("brier_score", "score", "loss_scale", "accumulation", "reward_std", "lr")),
    ],
)
def test_what_a_name_tells(name, is_lower):
    assert goals.lower_is_better(name) is is_lower
