"""A script that trains several models must never have one resume from another's checkpoint."""

import textwrap

import pytest

from tests.runtime.resuming.support import PRELUDE, forecast, interrupt, start
from tests.support import causes

TRAIN = """
    import argparse, torch
    parser = argparse.ArgumentParser()
    parser.add_argument("--resume")
    parser.add_argument("--name")
    arguments = parser.parse_args()

    def train(fold, path="last.pt", unfreezes=False):
        torch.manual_seed(fold)
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.Adam(model.parameters())
        state = {"fold": fold, "epoch": -1}
        if arguments.resume:
            state = torch.load(arguments.resume)
            optimizer.load_state_dict(state["optimizer"])
        for epoch in range(state["epoch"] + 1, 4):
            if unfreezes and epoch == 1:
                optimizer = torch.optim.Adam(model.parameters())
            model(torch.ones(2)).backward()
            optimizer.step()
            state.update(model=model.state_dict(), optimizer=optimizer.state_dict(), epoch=epoch)
            torch.save(state, path)
            if f"{fold}/{epoch}" == os.environ["STOP"]:
                pause()
        print(f"fold {fold} ends with the model of fold {state['fold']}")
    """
IN_A_LOOP = "for fold in range(2): train(fold)"
IN_TURN = "train(0, 'first.pt'); train(1, 'second.pt')"


def ends(user):
    return [line for line in user.log().splitlines() if " ends with " in line][-2:]


EACH_ITS_OWN = [f"fold {fold} ends with the model of fold {fold}" for fold in (0, 1)]


@pytest.mark.parametrize("calls", [IN_A_LOOP, IN_TURN])
def test_once_a_second_model_has_saved_nothing_is_filled_in(user, calls):
    start(user, TRAIN + calls, "--env", "STOP=1/1")
    user.until_logged("pausing")
    assert "It trains several models" in forecast(user, "A restart would start over")["warnings"][0]
    interrupt(user)
    assert user.wait()["attempts"][1]["added"] == [] and ends(user) == EACH_ITS_OWN


@pytest.mark.parametrize(("calls", "stop"), [(IN_A_LOOP, "0/1"), (IN_A_LOOP, "0/3"), ("train(0)\n    train(1)", "0/1")])
def test_a_second_model_that_shows_only_later_costs_one_more_run(user, calls, stop):
    start(user, TRAIN + calls, "--env", f"STOP={stop}")
    interrupt(user)
    job = user.wait()
    assert causes(job) == ["requeued", "crashed", "completed"] and ends(user) == EACH_ITS_OWN
    assert "two models from one checkpoint" in job["warnings"][0]


def test_one_model_may_get_a_new_optimizer_and_be_loaded_again_at_the_end(user):
    start(user, TRAIN + "train(0, unfreezes=True); torch.load('last.pt')", "--env", "STOP=0/2")
    interrupt(user)
    job = user.wait()
    assert causes(job) == ["requeued", "completed"] and job["attempts"][1]["origin"] == "from last.pt"


def run_in_shell(user, commands, stop, calls='train(int(os.environ["FOLD"]))'):
    user.write("script.py", PRELUDE + textwrap.dedent(TRAIN + calls))
    user.write("job.sh", commands)
    user.run("--no-register", "--env", f"STOP={stop}", "job.sh")
    interrupt(user)
    return user.wait()


@pytest.mark.parametrize(("stop", "is_filled"), [("0/1", True), ("1/1", False)])
def test_a_command_that_is_repeated_with_other_variables(user, stop, is_filled):
    job = run_in_shell(user, "for fold in 0 1; do FOLD=$fold python script.py; done", stop)
    assert bool(job["attempts"][1]["added"]) == is_filled and ends(user) == EACH_ITS_OWN


def test_a_file_that_an_earlier_command_has_saved_over_is_not_given(user):
    run_in_shell(user, "for fold in 0 1; do FOLD=$fold python script.py --name $fold; done", "1/1")
    assert ends(user) == EACH_ITS_OWN


def test_a_command_with_its_own_argument_and_file_is_resumed(user):
    calls = 'train(int(arguments.name), f"last{arguments.name}x.pt")'
    job = run_in_shell(user, "for fold in 0 1; do python script.py --name $fold; done", "1/1", calls)
    assert job["attempts"][1]["loaded"].endswith("last1x.pt") and ends(user) == EACH_ITS_OWN


def test_a_shell_script_that_goes_on_after_the_stop_is_run_once_more(user):
    job = run_in_shell(user, "python script.py; echo over", "0/1", IN_A_LOOP)
    assert causes(job) == ["requeued", "crashed", "completed"] and ends(user) == EACH_ITS_OWN
