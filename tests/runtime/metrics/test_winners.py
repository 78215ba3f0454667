"""Which save a job's model is, with which metrics, and which task wins a sweep."""

import textwrap
from pathlib import Path

import pytest
import safetensors.torch
import torch

from computeai_hpc.storage.file_formats import nan
from tests.runtime.resuming.support import PRELUDE, interrupt, load_model, names_in


def run(user, script, *options, words=()):
    user.write("script.py", PRELUDE + textwrap.dedent(script))
    user.run(*options, "script.py", *words)


def catalogued(user):
    user.wait()
    model = user.json("models", "show", "job")
    return load_model(model["path"]), model["metrics"]


def test_the_best_file_of_all_attempts_and_their_dated_folders(user):
    script = """
        folder, best = f"output/2026010{ATTEMPT}-100000-net", 0
        path, _ = given()
        for epoch in range(load(path) + 1 if path else 0, 6):
            accuracy = 0.9 if epoch == 1 else 0.5 + epoch / 100
            print(f"epoch {epoch} val_acc={accuracy}")
            if accuracy > best:
                best = accuracy
                save(epoch, f"{folder}/model_best.pth")
            save(epoch, f"{folder}/last.pth")
            time.sleep(1.5)
            pause(epoch == 2)
        """
    run(user, script)
    interrupt(user)
    assert catalogued(user) == (1, {"val_acc": 0.9})


HISTORY = """
    import shutil
    log, best = open("history.csv", "w", buffering=1), 0
    log.write("epoch,eval_loss,eval_f1\\n")
    for epoch, (loss, score) in enumerate([(2.0, 0.5), (1.0, 0.6), (1.2, 0.8), (1.5, 0.7)]):
        log.write(f"{epoch},{loss},{score}\\n")
        save(epoch, name := sys.argv[1].format(epoch))
        if epoch < 2:  # The script goes by the loss.
            shutil.copyfile(name, "model_best.pth")
    """


@pytest.mark.parametrize(("name", "metrics"), [("last.pth", {}), ("epoch_{}.pth", {"eval_loss": 1, "eval_f1": 0.6})])
def test_a_best_file_has_its_own_metrics_or_none(user, name, metrics):
    run(user, HISTORY, words=[name])
    assert catalogued(user) == (1, metrics)


def test_an_export_gets_no_metrics_that_may_be_of_other_weights(user):
    run(user, "print('epoch 1 val_acc=0.9\\nepoch 2 val_acc=0.6'); save('restored', f'{OUT}/model.pt')")
    assert catalogued(user) == ("restored", {})


def test_the_trainers_own_choice_is_honoured(user):
    script = """
        import json
        log = []
        for step, loss, accuracy in [(100, 0.4, 0.80), (200, 0.9, 0.81), (300, 1.5, 0.79)]:
            log.append({"epoch": step / 100, "step": step, "eval_loss": loss, "eval_accuracy": accuracy})
            save(step, f"res/checkpoint-{step}/pytorch_model.bin")
            state = {"best_model_checkpoint": "res/checkpoint-100", "log_history": log}
            with open(f"res/checkpoint-{step}/trainer_state.json", "w") as file:
                json.dump(state, file)
        """
    run(user, script, "--wait")
    model = user.json("models", "show", "job")
    assert (model["lineage"]["step"], model["metrics"]) == (100, {"eval_loss": 0.4, "eval_accuracy": 0.8})


@pytest.mark.parametrize(("metric", "kept"), [("acc1", ["1", "3"]), ("loss", ["1", "3"]), ("train_loss", ["3"])])
def test_keep_best_goes_by_the_whole_test_and_not_by_one_batch(user, metric, kept):
    script = """
        for epoch, (batch, whole) in enumerate([(95, 40), (10, 70), (85, 60), (82, 55)]):
            print(f"Epoch: [{epoch}] [50/50] loss: 9.0 ({4 - epoch}.0) acc1: 41.0 (40.0)")
            print(f"Test: [ 0/10] loss: {100 - batch}.0 ({100 - batch}.0) acc1: {batch}.0 ({batch}.0)")
            print(f"Test: [10/10] loss: {100 - batch}.0 ({100 - whole}.0)\\nTest: Acc@1 {whole}.0")
            save(epoch, f"{CK}/epoch_{epoch}.pt")
        """
    run(user, script, "--keep-best", metric)
    assert catalogued(user)[0] == int(kept[0])
    assert names_in(user.folder("checkpoints")) == [f"epoch_{epoch}.pt" for epoch in kept]


@pytest.mark.parametrize("seconds", [0, 0.6])
@pytest.mark.parametrize(
    ("before", "printed", "saves"),
    [
        ("print('epoch 0 val_acc=0.1')", "done", "True"),
        ("save(0, f'{CK}/epoch_0.pt')", "done", "True"),
        ("", "done - 1", "done % 2 == 0"),
    ],
)
def test_keep_best_matches_files_to_rows_however_they_are_counted(user, before, printed, saves, seconds):
    script = f"""
        {before}
        for done, accuracy in enumerate([0.5, 0.9, 0.6, 0.7, 0.8, 0.4], 1):
            time.sleep({seconds})  # This is the epoch's length.
            print("epoch", {printed}, f"loss=1 val_acc={{accuracy}}")
            if {saves}:
                save(done, f"{{CK}}/epoch_{{done}}.pt")
        """
    run(user, script, "--keep-best", "val_acc")
    assert catalogued(user) == (2, {"loss": 1, "val_acc": 0.9})


def test_nothing_is_pruned_by_a_guess_while_a_save_waits_for_its_row(user):
    script = """
        for epoch, accuracy in enumerate([0.5, 0.9, 0.6, 0.7]):
            save(epoch, f"{CK}/epoch_{epoch}.pt")
            pause(epoch == 3)
            print(f"epoch {epoch + 1} loss=1 val_acc={accuracy}")
        """
    run(user, script, "--keep-best", "val_acc")
    user.until_logged("pausing")
    user("cancel", "job")
    user.wait(state="CANCELLED")
    assert "epoch_1.pt" in names_in(user.folder("checkpoints"))


def test_a_term_of_the_loss_that_is_nan_spoils_no_model(user):
    run(user, "print('epoch 1 train_loss=0.3 aux_loss=nan'); save(1, 'epoch_1.pt')")
    assert catalogued(user)[0] == 1


def test_a_task_whose_model_is_nan_wins_nowhere(user):
    script = """
        loss = "nan" if sys.argv[1] == "0.9" else 1
        os.write(1, f"epoch 1 loss=1 val_acc={sys.argv[1]}\\nepoch 2 loss={loss}\\n".encode())  # both at one time
        save(sys.argv[1], "last.pt")
        """
    run(user, script, "--sweep", "accuracy=0.9,0.7", words=["{accuracy}"])
    assert (catalogued(user)[0], user.json("metrics", "job")[0]["job"]) == ("0.7", "job/1")


DIVERGES = """
    for epoch in range(4):
        loss = 1 / (epoch + 1) if epoch < int(sys.argv[2]) else float("nan")
        print(f"epoch {epoch} loss={loss}")
        save(loss, sys.argv[1].format(CK=CK, OUT=OUT, epoch=epoch))
    """


def test_the_last_model_before_the_loss_became_nan_is_taken(user):
    run(user, DIVERGES, words=["{CK}/epoch_{epoch}.pt", 2])
    assert catalogued(user) == (0.5, {"loss": 0.5})


@pytest.mark.parametrize("words", [("{CK}/epoch_{epoch}.pt", 0), ("last.pt", 2), ("{OUT}/model.pt", 2), ("cnn.pt", 2)])
def test_a_nan_model_is_never_catalogued(user, words):
    run(user, DIVERGES, words=words)
    assert "No model was put in the registry: every model that it saved is NaN." in user.wait()["warnings"]
    assert user.json("models", "list") == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("write", [torch.save, safetensors.torch.save_file])
def test_nan_is_found_in_the_weights_themselves(tmp_path, dtype, write):
    path = tmp_path / ("a.pt" if write is torch.save else "a.safetensors")
    weights = {f"layer{at}.weight": torch.randn(9, 9, dtype=dtype) for at in range(200)}
    weights |= {"mask": torch.full((9, 9), -torch.inf, dtype=dtype), "best_loss": torch.tensor(torch.nan)}
    write(weights, path)
    assert not nan.in_model(path)
    write(weights | {"z.weight": torch.full((9, 9), torch.nan, dtype=dtype)}, path)
    assert nan.in_model(path)


@pytest.mark.parametrize("name", ["optimizer.pt", "{OUT}/opt.pt", "{CK}/optim_3.pt", "{CK}/submitit_state.pkl"])
def test_what_is_no_model_is_never_catalogued(user, name):
    run(user, f"save(1, f'{name}')", "--wait")
    assert user.json("models", "list") == []


def test_an_optimizer_is_not_copied_with_its_model(user):
    run(user, "save(1, f'{CK}/model_3.pt'); save(2, f'{CK}/optimizer_3.pt')", "--wait")
    assert names_in(Path(user.json("models", "show", "job")["path"]).parent) == ["model_3.pt"]


CURVES = """
    curve, best = {"peaks": [0.5, 0.95, 0.6], "steady": [0.5, 0.6, 0.7]}[sys.argv[1]], 0
    for epoch, value in enumerate(curve):
        print(f"epoch {epoch} eval_loss={value} {sys.argv[2]}={value}")
        if value > best or sys.argv[3] != "best.pt":
            best = value
            save(value, sys.argv[3].format(epoch))
    """


@pytest.mark.parametrize(
    ("metric", "name", "winner", "value"),
    [
        ("val_acc", "best.pt", "job/1", 0.95),
        ("eval_top1", "epoch_{}.pt", "job/1", 0.95),
        ("val_acc1", "last.pt", "job/0", 0.7),
    ],
)
def test_one_rule_names_the_winner(user, metric, name, winner, value):
    run(user, CURVES, "--sweep", "kind=steady,peaks", words=["{kind}", metric, name])
    assert catalogued(user)[0] == value
    first = user.json("metrics", "job")[0]
    assert (first["job"], first[metric]) == (winner, value)
    assert user.json("models", "show", "job")["lineage"]["job"] == winner


ON_IMPROVEMENT = """
    import torch
    curve, best = {"peaks": [3, 1, 4, 5], "late": [4, 3, 1, 5], "steady": [5, 4, 3, 2]}[sys.argv[1]], 9
    net = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    log = open(sys.argv[3], "a", buffering=1)
    log.write("epoch,valid_loss\\n")
    for epoch, value in enumerate(curve):
        optimizer.step()
        time.sleep(float(sys.argv[4]))  # This is the epoch's length.
        log.write(f"{epoch},{value}\\n" if log.name.endswith(".csv") else f"epoch {epoch} valid_loss={value}\\n")
        if value < best:
            best = value
            torch.save(net.state_dict(), sys.argv[2].format(OUT=OUT))
    """


@pytest.mark.parametrize(
    ("kind", "name", "log", "seconds", "metrics"),
    [
        ("peaks", "model.pt", "/dev/stdout", 1.5, {"valid_loss": 1}),
        ("late", "{OUT}/model.pt", "/dev/stdout", 1.5, {"valid_loss": 1}),
        ("late", "ckpt.pth", "/dev/stdout", 0.2, {}),
        ("peaks", "net.pt", "history.csv", 0, {}),
    ],
)
def test_one_file_that_is_saved_on_improvement_is_ranked_by_its_own_epoch(user, kind, name, log, seconds, metrics):
    words = ["{kind}", name.replace("{OUT}", "{{OUT}}"), log, seconds]
    run(user, ON_IMPROVEMENT, "--sweep", f"kind=steady,{kind}", "--wait", words=words)
    model, first = user.json("models", "show", "job"), user.json("metrics", "job")[0]
    assert (model["lineage"]["job"], first["job"], first["valid_loss"]) == ("job/1", "job/1", 1)
    assert model["metrics"] in (metrics, {"valid_loss": 1})
    assert metrics.items() <= model["metrics"].items()


def test_an_agent_is_ranked_by_its_last_return(user):
    script = """
        import computeai
        computeai.log(step=90, episodic_return=float(sys.argv[1]))
        computeai.log(step=100, td_loss=float(sys.argv[1]))
        save(1, "agent.pt")
        """
    run(user, script, "--sweep", "gain=10,200", "--wait", words=["{gain}"])
    assert [task["episodic_return"] for task in user.json("metrics", "job")] == [200, 10]


@pytest.mark.parametrize(("metric", "count"), [("valid_loss", 2), ("val_loss", 2), ("val_dice", 3)])
def test_keep_best_finds_its_metric_or_warns(user, metric, count):
    script = """
        for epoch, value in enumerate([1, 3, 2]):
            print(f"epoch {epoch} valid_loss_epoch={value}")
            save(epoch, f"{CK}/epoch_{epoch}.pt")
        """
    run(user, script, "--keep-best", metric)
    warning = "--keep-best has deleted nothing, since no checkpoint has a known val_dice. Its metrics are: "
    assert (f"{warning}valid_loss_epoch." in user.wait()["warnings"]) == (count == 3)
    assert len(names_in(user.folder("checkpoints"))) == count


def test_a_name_that_does_not_tell_its_direction_is_not_guessed(user):
    script = "print(f'epoch 1 loss=1 val_brier_score={sys.argv[1]}'); save(1, 'last.pt')"
    run(user, script, "--sweep", "score=0.9,0.1", words=["{score}"])
    assert "lower or a higher val_brier_score" in user.wait()["warnings"][0]
    assert user.json("models", "list") == []
    assert "Not ranked" in user("metrics", "job").stderr
    assert user.json("metrics", "job", "--sort", "val_brier_score:min")[0]["job"] == "job/1"
    assert "not clear" in user("run", "--keep-best", "brier_score", "true", status=2).stderr
