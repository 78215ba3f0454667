import pytest

from computeai_hpc.runtime import usage
from computeai_hpc.runtime.metrics import table
from computeai_hpc.runtime.metrics.lines import LineReader, Row


def read(text):
    reader = LineReader()
    return [row for line in text.split("\n") if (row := reader.read(line))]


@pytest.mark.parametrize(
    ("text", "row"),
    [
        ("Epoch 3/10 loss: 0.41 acc=88%", Row(3, None, {"loss": 0.41, "acc": 0.88})),
        ("Epoch [2/5], Step [100/600], Loss: 1e-3", Row(2, 100, {"loss": 0.001})),
        ("epoch 4 | train loss 0.5 | val loss 0.7.", Row(4, None, {"train_loss": 0.5, "val_loss": 0.7})),
        ("Epoch: [7][10/391]\tTime 0.1 (0.2)\tLoss 0.9 (1.1)\tAcc@1 71.0", Row(7, None, {"loss": 0.9, "acc@1": 71.0})),
        (
            "Epoch 2/3\n\x1b[1m32/32\x1b[0m ━━━━ 0s 2ms/step - accuracy: 0.5 - loss: 0.7 - val_loss: 0.8",
            Row(2, None, {"accuracy": 0.5, "loss": 0.7, "val_loss": 0.8}),
        ),
        ("Epoch 1:  45%|████▌   | 45/100 [00:01<00:01, 44.2it/s, v_num=0, loss=0.3]", Row(1, None, {"loss": 0.3})),
        ("{'loss': '2.5', 'learning_rate': 5e-05, 'epoch': 0.5}", Row(1, None, {"loss": 2.5, "learning_rate": 5e-5})),
        ("2026-01-02 10:11:12 INFO iter 500: loss 1.25, time 30.1ms", Row(None, 500, {"loss": 1.25})),
        ("epoch=1 loss=nan", Row(1, None, {"loss": None})),
        ("epoch 1 loss tensor(0.25, grad_fn=<Mean>)", Row(1, None, {"loss": 0.25})),
        ("Epoch 1\nTest set: Accuracy: 9800/10000, Loss: 0.05", Row(1, None, {"loss": 0.05})),
        ("step 1,000: loss=0.5", Row(None, 1000, {"loss": 0.5})),
    ],
)
def test_lines(text, row):
    assert read(text) == [row]


@pytest.mark.parametrize(
    "text", ["Namespace(epochs=10, lr=0.1, start_epoch=0)", "resuming from epoch 3", "saved epoch_3.pt", "port: 8080"]
)
def test_lines_with_no_metrics(text):
    assert read(text) == []


def test_a_repeated_epoch_appears_once_with_its_later_values():
    runs = [read("epoch 1 loss=3\nepoch 2 loss=2"), read("epoch 2 loss=1.9\nepoch 3 loss=1")]
    assert [(row.epoch, row.values["loss"]) for row in table.merge(runs, None)] == [(1, 3), (2, 1.9), (3, 1)]


@pytest.mark.parametrize(
    "content",
    [
        b"epoch,loss,note\n0,0.5,a\n1,0.25,b\n",
        b'\xef\xbb\xbf"Epoch", Loss\r\n0, 0.5\r\n\r\n1, 0.25\r\n',
        b"epoch;loss\n0;0.5\nepoch;loss\n1;0.25\n2;0.",
    ],
)
def test_csv_logs(tmp_path, content):
    (tmp_path / "log.csv").write_bytes(content)
    rows = table.merge([table.of_file(str(tmp_path / "log.csv"))], None)
    assert rows == [Row(0, None, {"loss": 0.5}), Row(1, None, {"loss": 0.25})]


def test_gpu_use_counts_only_the_jobs_own_gpus():
    listed = "0, GPU-a, 10, 100\n1, GPU-b, 90, 300\n2, GPU-c, [N/A], 500\n"
    assert usage.parse_gpus(listed, "1,2") == (90, 800 * 2**20)
    assert usage.parse_gpus(listed, "GPU-a") == (10, 100 * 2**20)
    assert usage.parse_gpus(listed, "4,5,6") == (50, 900 * 2**20)
