import pytest

from computeai_hpc.runtime.metrics.rows import MetricsRow
from computeai_hpc.runtime.search.halving import Halving
from computeai_hpc.runtime.search.length import guess_length
from computeai_hpc.runtime.search.measurements import list_measured
from computeai_hpc.spec.goals import Goal
from computeai_hpc.spec.search import StopRules
from computeai_hpc.spec.tasks import join_elements
from computeai_hpc.storage.workspace.search import Claim, SearchRecords, count_gpu_seconds

LOSS = Goal("val_loss", lowest=True)


@pytest.fixture
def folder(tmp_path):
    return SearchRecords(tmp_path)


def stops(folder, curves, goal=LOSS, stop_after=None):
    """Run the trials one after another, and return the measurement at which each was stopped."""
    found = []
    for task, curve in enumerate(curves):
        halving = Halving(folder, task, goal, StopRules(stop_after=stop_after))
        counts = range(1, len(curve) + 1)
        found.append(next((count for count in counts if halving.enter_rungs(curve[:count])), None))
    return found


def flat(*levels, length=20):
    return [[level] * length for level in levels]


def test_only_the_best_third_go_on_once_there_are_three(folder):
    assert stops(folder, flat(2, 3, 4, 1, 2.5, 1.5)) == [None, None, 2, None, 2, None]


def test_a_later_rung_stops_a_trial_that_started_well(folder):
    slow_starter = [2, 2] + [1] * 18
    assert stops(folder, [slow_starter, *flat(2.1, 1.9)]) == [None, None, 6]


def test_a_higher_goal_turns_the_order_round(folder):
    assert stops(folder, flat(2, 3, 4, 1), Goal("acc", lowest=False)) == [None, None, None, 2]


def test_equal_trials_are_not_stopped(folder):
    assert stops(folder, flat(1, 1, 1, 1, 1)) == [None] * 5


def test_one_noisy_measurement_does_not_stop_a_trial_but_nan_does(folder):
    assert stops(folder, [*flat(2, 3), [1, 9, 1], [0.5, None, None]]) == [None, None, None, 2]


def test_stop_after_moves_the_first_rung(folder):
    assert stops(folder, flat(1, 2, 3), stop_after=5) == [None, None, 5]


def test_a_long_trial_is_not_judged_at_its_very_start(folder):
    folder.add_length(0, 300)
    assert stops(folder, flat(1, 2, 3, length=300)) == [None, None, 18]


def test_a_trial_near_its_end_is_left_to_finish(folder):
    folder.add_length(0, 3)
    assert stops(folder, flat(1, 2, 3, length=3)) == [None] * 3


def test_a_bad_trial_that_gave_up_does_not_set_the_length(folder):
    stops(folder, flat(1, 5, 6, length=2))
    folder.add_length(2, 6)
    assert Halving(folder, 3, LOSS, StopRules()).enter_rungs([7, 7], guessed_length=300) is None


def test_a_good_trial_that_has_completed_overrules_the_guess(folder):
    stops(folder, flat(1, 5, 6, length=2))
    folder.add_length(0, 20)
    assert Halving(folder, 3, LOSS, StopRules()).enter_rungs([7, 7], guessed_length=1000).place == 4


def test_a_trial_is_not_stopped_at_its_last_measurement(folder):
    stops(folder, flat(1, 2, length=2))
    assert Halving(folder, 2, LOSS, StopRules()).enter_rungs([7, 7], guessed_length=2) is None


def test_values_that_come_in_a_burst_are_judged_at_their_last_rung(folder):
    stops(folder, flat(1, 2))
    assert Halving(folder, 2, LOSS, StopRules()).enter_rungs([9, 9, 0.5, 0.4, 0.3, 0.2]) is None
    assert folder.read_rung(2)[2] == 9


def test_a_rung_that_an_earlier_attempt_has_passed_stays_passed(folder):
    stops(folder, flat(9, 1, 2, 3, length=3))
    assert Halving(folder, 0, LOSS, StopRules()).enter_rungs([9, 8, 7]) is None
    assert folder.read_rung(2) == {0: 9, 1: 1, 2: 2, 3: 3}


def row(epoch=None, step=None, progress=None, **values):
    return MetricsRow(epoch, step, values, progress=progress)


@pytest.mark.parametrize(
    ("metric", "rows", "while_running", "at_the_end"),
    [
        ("val_loss", [row(1, loss=9), row(1, val_loss=3), row(2, loss=8), row(2, val_loss=2)], [3, 2], [3, 2]),
        ("val_loss", [row(step=0, val_loss=9), row(step=250, val_loss=3)], [3], [3]),
        ("val_loss", [row(1, 0, val_loss=9), row(1, 250, val_loss=3)], [3], [3]),
        ("val_loss", [row(1, 10, 0.1, val_loss=3), row(1, 20, 0.2, val_loss=2)], [3, 2], [3, 2]),
        ("val_loss", [row(1, val_loss=3), row(2, progress=0.5, val_loss=3)], [3], [3, 3]),
        ("val_loss", [row(val_loss=3), row(val_loss=2)], [3, 2], [3, 2]),
        ("loss", [row(1, loss=9), row(1, loss=8), row(2, loss=7)], [8], [8, 7]),
        ("loss", [row(1, 0, loss=9), row(1, 50, loss=8), row(2, 0, loss=7)], [8, 7], [8, 7]),
    ],
)
def test_measurements_are_counted_once_for_each_place(metric, rows, while_running, at_the_end):
    assert [one.values[metric] for one in list_measured(rows, metric, is_running=True)] == while_running
    assert [one.values[metric] for one in list_measured(rows, metric, is_running=False)] == at_the_end


@pytest.mark.parametrize(
    ("options", "rows", "length"),
    [
        ({"epochs": "300", "warmup_epochs": "5"}, [row(0), row(1)], 300),
        ({"trainer.max_epochs": "100"}, [row(5), row(10)], 20),
        ({"max_iters": "600000", "eval_iters": "200"}, [row(step=2000), row(step=4000)], 300),
        ({"num_train_epochs": "3.0", "max_steps": "-1"}, [row(1, 10, 0.125), row(1, 20, 0.25)], 24),
        ({"epochs": "100", "max_steps": "80"}, [row(0, 8), row(1, 16)], 10),
        ({"epochs": None, "steps": "0", "save_steps": "500"}, [row(0, 8), row(1, 16)], None),
        ({"epochs": "100"}, [row(step=1), row(step=2)], 100),
        ({"nepochs": "100"}, [row(1, 100), row(1, 200)], 200),
        ({"epochs": "1"}, [row(1, 100), row(1, 200)], None),
        ({"total_timesteps": "1e5"}, [row(step=1000), row(step=2000)], 100),
        ({"trainer.max_epochs": "300", "scheduler.warmup.epochs": "5"}, [row(0), row(1)], 300),
        ({"epochs": "3"}, [MetricsRow(1, 5, max_steps=3000), MetricsRow(1, 10, max_steps=3000)], 600),
    ],
)
def test_a_length_is_guessed_from_the_options(options, rows, length):
    assert guess_length(options, rows) == length


def test_elements_are_cancelled_in_ranges():
    assert join_elements(["7_10", "7_2", "7_3", "7_4", "7_6", "7_8", "9_0"]) == ["7_[2-4,6,8,10]", "9_[0]"]


def test_tasks_that_share_a_gpu_pay_for_it_once(folder):
    folder.write_claim(Claim("7_0-0", "0-1", 1, 100, 130, False), None)
    folder.write_claim(Claim("7_0-0", "1-1", 1, 101, 160, False), None)
    first = Claim("7_1-0", "2-1", 4, 5000, 5100, True)
    folder.write_claim(first, None)
    assert count_gpu_seconds(folder.read_claims()) == 60 + 400
    folder.write_claim(first._replace(end=5010, is_open=False), first)
    assert count_gpu_seconds(folder.read_claims()) == 60 + 40
