"""The rules that hold for scripts whose saves are only files to us, in real jobs.

The cases that need no job are in checkpoints/test_choice.py.
"""

import os
import shutil
import zipfile

import pytest

from tests.runtime.resuming.support import forecast, interrupt, interrupted, names_in, start
from tests.support import until

BY_THE_VARIABLES = """
    path, first = given()
    print("given", path and os.path.basename(path), first)
    for epoch in range(first, 7):
        for name in sys.argv[1:]:
            save(epoch, os.path.expandvars(name).replace("#", str(epoch)))
        if epoch == 4:
            pause()
    """


@pytest.mark.parametrize(
    "names",
    [
        "$CHECKPOINT_DIR/epoch_#.pt $JOB_OUTPUT_DIR/ema_epoch_#.pt $JOB_OUTPUT_DIR/model_epoch_#.pt",
        "$CHECKPOINT_DIR/models/model_#.pt $CHECKPOINT_DIR/optim/optimizer_#.pt",
    ],
)
def test_the_first_name_is_given_and_nothing_is_moved(user, names):
    job = interrupted(user, BY_THE_VARIABLES, words=names.split())
    name = os.path.basename(names.split()[0])
    assert f"given {name.replace('#', '4')} 5\n" in user.log("--attempt", 2)
    assert job["attempts"][1]["set_aside"] == []


def test_a_later_stage_is_not_given_an_earlier_stages_higher_epoch(user):
    script = """
        if ATTEMPT == 1:
            for epoch in range(10):
                save("vae", f"{CK}/vae_epoch_{epoch}.pt")
        path, first = given()
        print("given", path and load(path), first)
        for epoch in range(first, 5):
            save("unet", f"{CK}/unet_epoch_{epoch}.pt")
            if epoch == 2:
                pause()
        """
    assert interrupted(user, script)["warnings"] == []
    assert "given unet 3" in user.log()


@pytest.mark.parametrize(
    "put_away", ['open(f"{OUT}/done0", "w").close()', 'os.rename(f"{CK}/fold0/last.pt", f"{CK}/fold0/last.done")']
)
def test_a_fold_does_not_start_from_a_finished_one(user, put_away):
    script = f"""
        if ATTEMPT == 1:
            save("fold 0", f"{{CK}}/fold0/last.pt")
            {put_away}
            pause()
        print("given", given())
        """
    interrupted(user, script)
    assert "given (None, 0)" in user.log()


@pytest.mark.parametrize("probe", ["--probe", "--no-probe"])
@pytest.mark.parametrize("removal", ["os.unlink(last)", 'os.rename(last, f"{CK}/model_fold1.pt")'])
def test_a_file_that_the_script_removed_stays_removed(user, probe, removal):
    script = f"""
        last = f"{{CK}}/checkpoint.pt"
        if ATTEMPT == 1:
            for epoch in range(2):
                save(epoch, last)
            while "--no-probe" in sys.argv and not os.path.exists(last + ".intact"):
                time.sleep(0.05)
            {removal}
            pause()
        print("is back:", os.path.exists(last), "given:", given()[0])
        """
    interrupted(user, script, probe, words=[probe])
    assert "is back: False" in user.log()
    assert "given: None" in user.log() or (probe == "--no-probe" and "rename" in removal)


@pytest.mark.parametrize(("reads_epoch", "expected"), [(True, ("epoch_5.pt", 5)), (False, ("last.pt", None))])
def test_the_path_and_the_epoch_are_of_one_save(user, reads_epoch, expected):
    script = f"""
        if {reads_epoch}:
            given()
        for epoch in range(9 * (ATTEMPT == 1)):
            save(epoch, f"{{CK}}/last.pt")
            if epoch % 5 == 0:
                save(epoch, f"{{CK}}/epoch_{{epoch}}.pt")
        pause()
        """
    attempt = interrupted(user, script)["attempts"][1]
    assert (os.path.basename(attempt["resume_checkpoint"]), attempt["resume_epoch"]) == expected


def test_a_projects_own_tracker_is_trusted(user):
    script = """
        tracker = "run/latest_checkpointed_iteration.txt"
        if os.path.exists(tracker):
            sys.exit(print("loaded", load(f"run/global_step_{open(tracker).read()}/actor/model_rank_0.pt")))
        for step in (20, 40):
            save(step, f"run/global_step_{step}/actor/model_rank_0.pt")
            open(tracker, "w").write(str(step))
        pause()
        """
    assert interrupted(user, script)["attempts"][1]["origin"] == "from global_step_40"
    assert "loaded 40" in user.log()


def test_another_folder_and_another_pattern(user):
    script = """
        for name in ("v2-a7.10.dat", "v2-b.9.dat", "epoch_99.pt") * (ATTEMPT == 1):
            save(1, f"{sys.argv[1]}/{name}")
        pause()
        """
    folder = user.home / "elsewhere"
    options = ["--checkpoint-dir", folder, "--checkpoint-pattern", "v2-*.{epoch}.dat"]
    attempt = interrupted(user, script, *options, words=[folder])["attempts"][1]
    assert (attempt["resume_checkpoint"], attempt["resume_epoch"]) == (str(folder / "v2-a7.10.dat"), 10)


def test_a_file_of_the_project_is_no_checkpoint_of_the_job(user):
    user.write("model_epoch_99.pt", "frozen with the code")
    job = interrupted(user, 'save(1, "epoch_1.pt"); pause()', "--link", "model_epoch_99.pt")
    assert job["attempts"][1]["resume_epoch"] == 1


@pytest.mark.parametrize("folder", ["/shared/runs", "/shared/runs/{lr}"])
def test_a_sweep_whose_tasks_would_share_a_folder_is_refused(user, folder):
    words = ["--sweep", "lr=1,2", "--sweep", "seed=1,2", "--checkpoint-dir", folder, "train.py"]
    assert "would share the checkpoint folder" in user("run", *words, status=2).stderr


@pytest.mark.parametrize(("folder", "given"), [("shared", [None, None]), ("own{lr}", ["1", "2"])])
def test_no_task_is_given_another_tasks_file(user, folder, given):
    script = """
        path, _ = given()
        print("given", path and load(path))
        save(sys.argv[2], f"{sys.argv[1]}/last.pt")
        sys.exit(ATTEMPT == 1)
        """
    start(user, script, "--wait", "--retries", 1, "--sweep", "lr=1,2", words=[f"{user.home}/{folder}", "{lr}"])
    assert [user.log("--attempt", 2, name=f"job/{task}") for task in range(2)] == [f"given {lr}\n" for lr in given]


@pytest.mark.parametrize(
    "models",
    [
        "teacher_epoch_#.pt student_epoch_#.pt",
        "resnet18_epoch_#.pt resnet50_epoch_#.pt",
        "model_lr0.1_epoch_#.pt model_lr0.01_epoch_#.pt",
        "run0/epoch_#.pt run1/epoch_#.pt",
        "model_cv0_epoch_#.pt model_cv1_epoch_#.pt",
    ],
)
def test_keep_last_counts_each_model_separately(user, models):
    script = """
        for name, epochs in zip(sys.argv[1:], (4, 6)):
            for epoch in range(epochs):
                save(name, f"{CK}/" + name.replace("#", str(epoch)))
        """
    start(user, script, "--wait", "--keep-last", 2, words=models.split())
    first, second = models.split()
    kept = [first.replace("#", epoch) for epoch in "23"] + [second.replace("#", epoch) for epoch in "45"]
    assert names_in(user.folder("checkpoints")) == sorted(kept)


def test_keep_last_deletes_nothing_but_checkpoints(user):
    results = ["$JOB_OUTPUT_DIR/activations_epoch_#.pt", "$JOB_OUTPUT_DIR/hidden/state_#.pkl"]
    beside = ["$CHECKPOINT_DIR/val_probs_epoch_#.pt", "$CHECKPOINT_DIR/saliency_epoch_#.pt"]
    saves = ["$CHECKPOINT_DIR/epoch_#.pt", "$CHECKPOINT_DIR/optimizer_epoch_#.pt"]
    start(user, BY_THE_VARIABLES.replace("pause()", "pass"), "--wait", "--keep-last", 1, words=results + beside + saves)
    left = names_in(user.folder("checkpoints"))
    assert [name for name in left if name.startswith(("epoch", "optim"))] == ["epoch_6.pt", "optimizer_epoch_6.pt"]
    assert len(left) == 16 and len(names_in(user.folder("output"))) == 14


def test_keep_last_keeps_what_a_link_leads_to(user):
    script = """
        for epoch in range(5):
            save(epoch, f"{CK}/epoch_{epoch}.pt")
            if epoch == 1:
                os.symlink("epoch_1.pt", f"{CK}/best.pt")
        """
    start(user, script, "--wait", "--keep-last", 1)
    assert names_in(user.folder("checkpoints")) == ["best.pt", "epoch_1.pt", "epoch_4.pt"]


@pytest.mark.parametrize("last_epoch", [3, 5])
def test_numbers_that_are_used_in_turn_are_no_epochs(user, last_epoch):
    script = f"""
        first = load(given()[0]) + 1 if given()[0] else 0
        print("begins at", first)
        for epoch in range(first, 8):
            print(f"epoch {{epoch}} loss=1.0")
            save(epoch, f"{{CK}}/checkpoint_{{epoch % 3}}.pt")
            if epoch == {last_epoch}:
                pause()
        """
    job = interrupted(user, script)
    attempt = job["attempts"][1]
    assert f"begins at {last_epoch + 1}" in user.log() and job["warnings"] == []
    assert (attempt["origin"], attempt["resume_epoch"]) == (f"from checkpoint_{last_epoch % 3}.pt", None)


def test_keep_last_keeps_the_last_one_whose_loss_was_finite(user):
    script = """
        for epoch in range(8):
            save(epoch, f"{CK}/epoch_{epoch}.pt")
            time.sleep(0.3)
            print(f"epoch {epoch} loss={1 / (epoch + 1) if epoch < 3 else float('nan'):.4f}")
        """
    start(user, script, "--wait", "--keep-last", 1)
    assert names_in(user.folder("checkpoints")) == ["epoch_2.pt", "epoch_7.pt"]


def test_a_doubtful_folder_is_passed_over_and_is_no_reason_to_prune(user):
    script = """
        for step, ranks in ((100, 4), (200, 2)) * (ATTEMPT == 1):
            for rank in range(ranks):
                save(step, f"{CK}/iter_{step}/mp_rank_0{rank}/model_optim_rng.pt")
        pause()
        """
    job = interrupted(user, script, "--keep-last", 1)
    assert job["attempts"][1]["resume_checkpoint"].endswith("iter_100")
    assert len(names_in(user.folder("checkpoints"))) == 6


def test_after_a_lost_node_a_file_with_a_hole_is_not_chosen(alice, lab):
    script = """
        import zipfile
        for epoch in range(2 * (ATTEMPT == 1)):
            with zipfile.ZipFile(f"{CK}/epoch_{epoch}.pt", "w") as archive:
                archive.writestr("weights", os.urandom(9000))
        pause()
        """
    start(alice, script, "--sbatch=--nodelist=n1", "--partition", "spot")
    alice.until_logged("pausing")
    with (alice.folder("checkpoints") / "epoch_1.pt").open("r+b") as file:
        file.seek(2000)
        file.write(bytes(4096))
    assert zipfile.is_zipfile(file.name)
    lab.fail_node("n1")
    attempt = alice.wait()["attempts"][1]
    assert attempt["resume_epoch"] == 0 and attempt["set_aside"][0].endswith("epoch_1.pt")


def test_a_torn_file_on_another_file_system_is_renamed_there(alice, lab):
    folder = lab.small_disk / "elsewhere"
    script = """
        for epoch in range(2 * (ATTEMPT == 1)):
            save(epoch, f"{sys.argv[1]}/epoch_{epoch}.pt", whole=epoch == 0)
        pause()
        """
    try:
        attempt = interrupted(alice, script, "--checkpoint-dir", folder, words=[folder])["attempts"][1]
        (moved,) = attempt["set_aside"]
        assert moved.startswith(f"{folder}/.computeai-") and os.path.exists(moved) and attempt["resume_epoch"] == 0
        assert f"set aside {moved}" in alice("status", "job").stdout
    finally:
        shutil.rmtree(folder)


@pytest.mark.parametrize("probe", ["--probe", "--no-probe"])
def test_our_copies_leave_room_for_the_scripts_saves(alice, lab, probe):
    script = """
        for epoch in range(given()[1], 8):
            save(os.urandom(int(sys.argv[1])), f"{CK}/epoch_{epoch}.pt")
            if epoch == 5:
                pause()
        """
    alice.configure(f'durable = "{alice.home}/durable"')
    alice.environ["COMPUTEAI_WORKSPACE"] = str(lab.small_disk / "work")
    try:
        alice.run("--wait", "true", name="first")
        size = shutil.disk_usage(lab.small_disk).free // 10
        assert interrupted(alice, script, probe, words=[size])["warnings"] == []
        assert len(list((lab.small_disk / "work").rglob("epoch_*.pt"))) == 8
    finally:
        shutil.rmtree(lab.small_disk / "work")


UNSEEN_PAIR = """
    if ATTEMPT == 1:
        save(1, f"{CK}/model.pt")
        save(1, f"{CK}/optimizer.pt")
        while not os.path.exists(f"{CK}/optimizer.pt.intact"):
            time.sleep(0.05)
        save(2, f"{CK}/model.pt")
        save(2, f"{CK}/optimizer.pt", whole=False)
        pause()
    print("loaded", load(given()[0]), load(f"{CK}/optimizer.pt"))
    """


def test_without_the_probe_files_are_copied_and_put_back_together(user):
    interrupted(user, UNSEEN_PAIR, "--no-probe")
    assert "loaded 1 1" in user.log()
    assert names_in(user.folder("checkpoints")) == ["model.pt", "optimizer.pt"]


def test_a_file_that_cannot_be_protected_is_reported_at_once(user):
    user.configure('checkpoint_copy_max = "1M"')
    start(user, 'save(bytes(2**21), f"{CK}/last.pt"); pause()', "--no-probe")
    (warning,) = forecast(user, "would be offered last.pt")["warnings"]
    assert "no whole" in warning and "checkpoint_copy_max" in warning


def test_without_the_probe_a_script_that_starts_over_loses_no_checkpoint(user):
    script = """
        for epoch in range(3):
            save(ATTEMPT, f"{CK}/epoch_{epoch}.pt")
        pause(2)
        """
    start(user, script, "--no-probe")
    interrupt(user)
    until(lambda: any("started over" in warning for warning in user.status()["warnings"]))
    kept = user.folder("job") / "tasks/0/kept/before-attempt-2"
    assert names_in(kept) == ["epoch_0.pt", "epoch_1.pt", "epoch_2.pt"]
