"""Which checkpoint is chosen, from names, times and bytes. No job is started."""

import os

import pytest

from computeai_hpc.runtime.probe_events.events import ProbedProcess, RoundName, Save
from tests.runtime.task import Task


@pytest.mark.parametrize(
    ("pattern", "epoch", "step"),
    [
        ("epoch_{}.pt", 10, None),
        ("model-epoch{:02}.pth", 10, None),
        ("checkpoint_{}.pth", 10, None),
        ("save_at_{}.keras", 10, None),
        ("weights.{:02}-0.41.keras", 10, None),
        ("resnet50_seed3_lr0.1_ep{}.pt", 10, None),
        ("lightning_logs/version_0/checkpoints/epoch={}-step=400.ckpt", 10, 400),
        ("hpc_ckpt_{}.ckpt", None, None),
        ("checkpoint-{}.pth.tar", 10, None),
        ("work_dirs/20260101_101112/iter_{}.pth", None, 10),
        ("checkpoint{}.pt", 10, None),
        ("checkpoint_3_{}.pt", None, 10),
        ("unet_{}.pth", 10, None),
        ("model_epoch_{}.npz", 10, None),
        ("opt-125m_epoch_{}.pt", 10, None),
        ("model_and_optimizer_epoch_{}.pt", 10, None),
        ("resnet_opt_adam_epoch_{}.pt", 10, None),
        ("model_sched_cosine_epoch_{}.pt", 10, None),
        ("simclr_temp_0.5_epoch_{}.pt", 10, None),
        ("simclr_temp0.1_epoch_{}.pt", 10, None),
        ("attention_unet_epoch_{}.pt", 10, None),
        ("embedding_epoch_{}.pt", 10, None),
        ("feature_extractor_epoch_{}.pt", 10, None),
        ("partial_conv_epoch_{}.pt", 10, None),
        ("ema_epoch_{}.pt", 10, None),
        ("epoch_{}_of_10.pt", 10, None),
        ("epoch_{0}_metric_0.{0}.pt", 10, None),
        ("epoch_{0}_9{0}.5.pt", 10, None),
        ("model_epoch_{}_lora_rank8.pt", 10, None),
        ("model_epoch_{}_rank8.pt", 10, None),
        ("model_20260101_1011{0:02}_epoch{0}.pt", 10, None),
        ("model_{:07}.pth", None, 10),
        ("rl_model_{}_steps.zip", None, 10),
        ("recovery-2-{}.pth.tar", None, None),
        ("embedding_model_epoch_{}.pt", 10, None),
        ("predictor_epoch_{}.pt", 10, None),
        ("model_epoch_{}_metric_0.9.pt", 10, None),
    ],
)
def test_by_number_and_not_by_spelling_or_time(task, pattern, epoch, step):
    task.put(*(pattern.format(number) for number in (10, 9, 2)))
    assert task.resumes_from() == (pattern.format(10), epoch, step)


@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        ("epoch_3.pt last.ckpt", ("last.ckpt", None, None)),
        ("run0/epoch_9.pt run1/epoch_2.pt", ("run1/epoch_2.pt", 2, None)),
        ("vae_epoch_1.pt vae_epoch_9.pt unet_epoch_0.pt unet_epoch_1.pt", ("unet_epoch_1.pt", 1, None)),
        ("resnet18_epoch_9.pt resnet50_epoch_2.pt", ("resnet50_epoch_2.pt", 2, None)),
        ("model_lr0.1_epoch_9.pt model_lr0.01_epoch_2.pt", ("model_lr0.01_epoch_2.pt", 2, None)),
        ("activations_epoch_8.pt epoch_8.pt ema_epoch_8.pt", ("epoch_8.pt", 8, None)),
        ("saliency_epoch_8.pt epoch_8.pt", ("epoch_8.pt", 8, None)),
        ("models/model_1.pt optim/optimizer_1.pt models/model_2.pt", ("models/model_1.pt", 1, None)),
        ("checkpoint-800/pytorch_model.bin", ("checkpoint-800", None, 800)),
        ("checkpoint-500/model.bin checkpoint-500/training_args.bin", None),
        ("fold0/epoch_2.pt done0", None),
        ("fold0/epoch_2.pt done0 fold1/epoch_0.pt", ("fold1/epoch_0.pt", 0, None)),
        ("optimizer_3.pt scaler_3.pkl", None),
        ("last.ckpt epoch_3.pt", ("epoch_3.pt", 3, None)),
        ("last.ckpt last-v1.ckpt", ("last-v1.ckpt", None, None)),
        ("checkpoint.pth.tar model_best.pth.tar", ("checkpoint.pth.tar", None, None)),
        ("epoch_3.pt best_epoch_9.pt model.pt", ("epoch_3.pt", 3, None)),
        ("snapshot.pt", ("snapshot.pt", None, None)),
        ("model.pt optimizer_last.pt", ("model.pt", None, None)),
        ("model_last.pt optimizer_last.pt", ("model_last.pt", None, None)),
        (
            "losses_epoch_3.pkl model_epoch_3.pt maps_epoch_7.npz latest_replay_buffer.pkl",
            ("model_epoch_3.pt", 3, None),
        ),
        ("epoch_9.pt best/checkpoint.pt", ("epoch_9.pt", 9, None)),
        ("pretrain/epoch_9.pt finetune/epoch_2.pt", ("finetune/epoch_2.pt", 2, None)),
        ("fold1_epoch9.pt fold2_epoch2.pt", ("fold2_epoch2.pt", 2, None)),
        ("vit_b_16_last.pth", ("vit_b_16_last.pth", None, None)),
        ("checkpoint_resnet_50.pt", ("checkpoint_resnet_50.pt", None, None)),
        ("model_0004999.pth", ("model_0004999.pth", None, 4999)),
        ("ckpt_200.pt ckpt_400.pt", ("ckpt_400.pt", None, 400)),
        ("ckpt_1999.pt ckpt_2000.pt", ("ckpt_2000.pt", 2000, None)),
        ("ep1_step50.pt ep2_step75.pt ep2_step99.pt", ("ep2_step99.pt", 1, 99)),
        ("netG_epoch_1.pth netD_epoch_1.pth netG_epoch_2.pth", ("netG_epoch_1.pth", 1, None)),
        ("checkpoint-100/model.bin checkpoint-200/model.bin", ("checkpoint-200", None, 200)),
        ("ckpt-2.index ckpt-2.data-00000-of-00001.tempstate1", None),
        ("best.pt", ("best.pt", None, None)),
        ("epoch_3.pt tmp.pth.tar epoch_4.pt.tmp .epoch_5.pt tmp-checkpoint-9/model.pt", ("epoch_3.pt", 3, None)),
        ("epoch_1.pt epoch_2/sample.png preds_epoch_7.npz", ("epoch_1.pt", 1, None)),
        ("resnet50.pth features.pt batch_3.pt data/train_1.pt", None),
        ("checkpoint-500/trainer_state.json checkpoint-1000/model.pt", ("checkpoint-500", None, 500)),
        ("model_epoch1.pt optim_epoch1.pt model_epoch2.pt", ("model_epoch1.pt", 1, None)),
        ("epoch_1/model.pt epoch_1/optimizer.pt epoch_2/model.pt", ("epoch_1", 1, None)),
        ("epoch1-1-of-2.pt epoch1-2-of-2.pt epoch2-1-of-2.pt", ("epoch1-1-of-2.pt", 1, None)),
    ],
)
def test_choice(task, names, chosen):
    task.put(*names.split())
    assert task.resumes_from() == chosen


def test_torn_ones_are_passed_over(task):
    task.put("G_epoch1.pt", "D_epoch1.pt", "G_epoch2.pt")
    task.put("D_epoch2.pt", "last.pt", torn=True)
    assert task.resumes_from() == ("G_epoch1.pt", 1, None)
    damaged = {os.path.basename(path) for one in task.catalog().flawed() for path in one.flaw.damaged}
    assert damaged == {"D_epoch2.pt", "last.pt"}


def test_deepspeed_folders_count_once_latest_names_them(task):
    task.put("global_step5/mp_rank_00_model_states.pt", "global_step10/mp_rank_00_model_states.pt")
    for step in (5, 10):
        (task.cwd / "latest").write_text(f"global_step{step}")
        assert task.resumes_from() == (f"global_step{step}", None, step)


@pytest.mark.parametrize("pattern", ["ckpt_epoch{}_rank{}.pt", "epoch_{}/rank_{}.pt"])
def test_sharded_ones_need_every_rank(tmp_path, pattern):
    task = Task(tmp_path, ranks=3)
    task.put(pattern.format(1, 0), pattern.format(1, 1))
    assert task.resumes_from() is None
    task.put(pattern.format(1, 2), pattern.format(2, 0), pattern.format(2, 2))
    assert task.resumes_from()[1] == 1
    task.put(pattern.format(2, 1))
    assert task.resumes_from()[1] == 2
    if "/" not in pattern:
        assert task.choice().point.shards[2] == str(task.cwd / pattern.format(2, 2))


def test_a_file_that_predates_the_job_never_counts(task):
    task.put("epoch_1.pt", "epoch_50.pt")
    os.utime(task.cwd / "epoch_50.pt", (0, 0))
    assert task.resumes_from() == ("epoch_1.pt", 1, None)


def test_a_pattern_replaces_the_usual_names(tmp_path):
    task = Task(tmp_path, pattern="v2-*.{epoch}.dat")
    task.put("v2-a7.10.dat", "v2-b.9.dat", "epoch_99.pt")
    assert task.resumes_from() == ("v2-a7.10.dat", 10, None)


@pytest.mark.parametrize(
    ("pattern", "names", "epoch"),
    [
        ("net-{epoch}.dat", "net-3.dat", 3),
        (None, "ckpt-epoch3.data-00000-of-00001 ckpt-epoch3.index", 3),
        (None, "epoch_3.pt", None),  # The probe would have seen this one, so it is another job's.
    ],
)
def test_a_save_that_the_probe_cannot_see_counts_beside_a_file_that_it_saw(tmp_path, pattern, names, epoch):
    task = Task(tmp_path, pattern=pattern)
    task.search.own = (f"{task.cwd}/",)  # The folder of checkpoints is then one that --checkpoint-dir names.
    task.put(*(f"$CHECKPOINT_DIR/{name}" for name in names.split()))
    history = Save(time=0, path=f"{task.checkpoints}/history.pkl", library=None, round=RoundName("train.py", 0, 0))
    task.search.writes.add(ProbedProcess(1, "0-node-1.jsonl"), history)
    point = task.choice().point
    assert (point and point.epoch) == epoch


@pytest.mark.parametrize(
    "names",
    [
        "$CHECKPOINT_DIR/opt-125m_epoch_#.pt",
        "$CHECKPOINT_DIR/embedding_epoch_#.pt",
        "$CHECKPOINT_DIR/epoch_#.pt $JOB_OUTPUT_DIR/ema_epoch_#.pt $JOB_OUTPUT_DIR/model_epoch_#.pt",
        "$CHECKPOINT_DIR/netG_epoch_#.pth $CHECKPOINT_DIR/netD_epoch_#.pth",
        "$CHECKPOINT_DIR/models/model_#.pt $CHECKPOINT_DIR/optim/optimizer_#.pt",
        "$CHECKPOINT_DIR/model.pt $JOB_OUTPUT_DIR/emb_000#.pt $JOB_OUTPUT_DIR/scaler_#.pkl",
    ],
)
def test_the_first_name_is_chosen_and_nothing_is_moved(task, names):
    for epoch in "01234":
        task.put(*names.replace("#", epoch).split())
    first = names.split()[0]
    choice, set_aside = task.restart()
    assert choice.point.path == str(task.path(first.replace("#", "4")))
    assert choice.point.epoch == (4 if "#" in first else None)
    assert set_aside == []


def test_only_a_torn_file_is_set_aside(task):
    task.put("epoch_1.pt", "optimizer_7.pt")
    task.put("epoch_2.pt", torn=True)
    choice, set_aside = task.restart()
    assert choice.point.epoch == 1
    assert list(map(os.path.basename, set_aside)) == ["epoch_2.pt"]
    assert sorted(os.listdir(task.cwd)) == ["epoch_1.pt", "optimizer_7.pt"]


@pytest.mark.parametrize(("needs_epoch", "expected"), [(True, ("epoch_5.pt", 5)), (False, ("last.pt", None))])
def test_the_path_and_the_epoch_are_of_one_save(task, needs_epoch, expected):
    for epoch in range(9):
        task.put("last.pt")
        if epoch % 5 == 0:
            task.put(f"epoch_{epoch}.pt")
    point = task.choice(needs_epoch).point
    assert (os.path.basename(point.path), point.epoch) == expected


def test_numbers_that_are_used_in_turn_are_no_epochs(task):
    task.put(*(f"checkpoint_{epoch % 3}.pt" for epoch in range(4)))
    assert task.resumes_from() == ("checkpoint_0.pt", None, None)


def test_checkpoints_are_found_beside_many_other_files(task):
    for number in range(12_000):
        (task.output / f"sample_{number}.png").touch()
    task.put(*(f"$JOB_OUTPUT_DIR/{folder}epoch_2.pt" for folder in ("", "ckpt/", "models/")))
    assert task.choice().point.epoch == 2
    assert len(task.catalog().all()) == 3


def test_a_model_parallel_save_is_whole_with_fewer_parts_than_ranks(tmp_path):
    task = Task(tmp_path, ranks=4)
    task.put("step_100_rank0.pt", "step_100_rank1.pt")
    assert task.resumes_from() == ("step_100_rank0.pt", None, 100)


def test_a_shard_that_is_newer_than_its_marker_spoils_the_folder(task):
    folder = task.cwd / "checkpoint"
    folder.mkdir()
    for name, content in (("__0_0.distcp", "a"), ("__1_0.distcp", "b"), (".metadata", "__0_0.distcp __1_0.distcp")):
        (folder / name).write_text(content)
        task.make_newest(folder / name)
    assert task.resumes_from() == ("checkpoint", None, None)
    task.make_newest(folder / "__0_0.distcp")
    assert task.resumes_from() is None
    assert task.catalog().flawed()[0].flaw.damaged == ()


def test_formats_that_cannot_be_checked(task):
    for epoch, text in enumerate(["1234567", "1234567", "12"]):
        (task.checkpoints / f"state-epoch{epoch}.txt").write_text(text)
    assert task.choice().point.epoch == 1


def test_a_file_that_is_not_in_the_format_of_the_one_before(task):
    task.put("epoch_1.pt")
    (task.cwd / "epoch_2.pt").write_text("garbage")
    assert task.resumes_from() == ("epoch_1.pt", 1, None)
