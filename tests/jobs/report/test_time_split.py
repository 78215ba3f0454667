"""The split of a task's time and the search for slow ranks, as functions of the probe's laps."""

import math

import msgspec
import pytest

from computeai_hpc.jobs.report.slow_ranks import find_slow_ranks
from computeai_hpc.jobs.report.time_split import AttemptTimes, split_time
from computeai_hpc.jobs.report.training import TimedTraining
from computeai_hpc.runtime.probe_events.timings import Lap, Pace, TimedProcess, read_timelines
from computeai_hpc.storage.workspace.layout import AttemptFolder

FILE_CLOCK = 5000  # The file server's clock is so far ahead of the supervisor's.


def process(began, epochs, rank=0, data=20, saving=10, skew=0, fed=True):
    """Each epoch has 100 steps in 100 s, and then a save."""
    laps = [Lap(time=began + skew, seconds=0, steps=1, fed_steps=fed)]
    for epoch in range(1, epochs + 1):
        seconds = epoch * (100 + saving)
        steps = 1 + 100 * epoch
        totals = {"steps": steps, "fed_steps": steps if fed else epoch, "data": data * epoch, "saving": saving * epoch}
        modified = began + seconds + FILE_CLOCK
        laps.append(Lap(time=began + seconds + skew, seconds=seconds, is_save=True, modified=modified, **totals))
    return TimedProcess(rank, "node", laps)


def attempt(started, epochs, went_on_from=0.0, **options):
    """It starts for 30 s, and takes 5 s to end."""
    training = TimedTraining([process(started + 30, epochs, **options)])
    return AttemptTimes(35 + training.seconds, started, started + FILE_CLOCK, training, True, went_on_from)


def saved(started, epoch):
    return started + 30 + 110 * epoch + FILE_CLOCK


def split(*attempts, **options):
    report = split_time(60, list(attempts), **options)
    known = [seconds for seconds in msgspec.structs.astuple(report.time) if seconds is not None]
    assert min(known) >= 0
    assert sum(known) + report.unsplit == pytest.approx(report.wall)
    assert report.wall == 60 + sum(one.seconds for one in attempts)
    return report


def test_one_attempt():
    report = split(attempt(0, 3))
    parts = {"queue": 60, "startup": 35, "data": 60, "compute": 240, "checkpoint": 30, "repeated": 0}
    assert msgspec.structs.asdict(report.time) == pytest.approx(parts)
    assert (report.goodput, report.shutdown, report.steps) == pytest.approx((240 / 365, 5, 301))


@pytest.mark.parametrize("skew", [0, -3600, 3600])
@pytest.mark.parametrize(("went_on_from", "repeated"), [(saved(0, 3), 0), (saved(0, 2), 100), (0, 300)])
def test_the_work_after_the_loaded_checkpoint_is_repeated_whatever_the_nodes_clock(went_on_from, repeated, skew):
    report = split(attempt(0, 3, skew=skew), attempt(1000, 2, went_on_from))
    assert report.time.repeated == pytest.approx(repeated)
    assert (report.time.startup, report.time.checkpoint) == pytest.approx((70, 50))
    assert report.goodput == pytest.approx(0.8 * (500 - repeated) / 620)


def test_a_checkpoint_that_the_probe_did_not_see_is_placed_by_its_time():
    report = split(attempt(0, 3), attempt(1000, 1, saved(0, 2) + 55))
    assert report.time.repeated == pytest.approx(50)


def test_going_back_past_an_attempt_loses_all_of_it():
    report = split(attempt(0, 3), attempt(1000, 2, saved(0, 3)), attempt(2000, 1, saved(0, 1)))
    assert report.time.repeated == pytest.approx(200 + 200)


def test_an_attempt_that_never_steps_is_startup_and_repeats_nothing():
    crashed = AttemptTimes(40, 1000, 1000 + FILE_CLOCK, None, True, math.inf)
    report = split(attempt(0, 3), crashed)
    assert (report.time.startup, report.time.repeated) == pytest.approx((75, 0))
    assert split(attempt(0, 3), crashed, attempt(2000, 1, saved(0, 2))).time.repeated == pytest.approx(100)


def test_an_unseen_way_back_leaves_repeated_work_and_goodput_unknown():
    report = split(attempt(0, 3), attempt(1000, 1, None))
    assert (report.time.repeated, report.goodput) == (None, None)
    assert report.time.compute == pytest.approx(320)


def test_a_loader_that_only_validates_leaves_data_unknown():
    report = split(attempt(0, 3, fed=False))
    assert (report.time.data, report.loader_workers) == (None, None)
    assert report.time.compute == pytest.approx(300)


def test_without_laps_only_the_queue_is_known():
    unwatched = AttemptTimes(40, 0, FILE_CLOCK, None, False, None)
    report = split(unwatched)
    assert msgspec.structs.astuple(report.time) == (60, None, None, None, None, 0)
    assert split(unwatched, unwatched).time.repeated is None
    mixed = split(unwatched, attempt(1000, 1))
    assert (mixed.unsplit, mixed.goodput, mixed.time.startup) == (40, None, 35)


def test_the_steps_after_a_failed_jobs_last_save_are_not_kept():
    trained = process(30, 3)
    trained.laps[-1] = msgspec.structs.replace(trained.laps[-1], is_save=False)
    failed = AttemptTimes(365, 0, FILE_CLOCK, TimedTraining([trained]))
    report = split(failed, is_cut_short=True)
    assert (report.unsaved, report.goodput, report.time.repeated) == pytest.approx((100, 160 / 365, 0))


def test_a_suspension_is_no_work():
    report = split(attempt(0, 3)._replace(seconds=200))
    assert report.time.data + report.time.compute == pytest.approx(170)


def test_the_first_step_counts_as_long_as_the_shortest():
    trained = process(30, 1)
    trained.laps[-1] = msgspec.structs.replace(trained.laps[-1], shortest_step=1)
    report = split(AttemptTimes(145, 0, FILE_CLOCK, TimedTraining([trained])))
    assert (report.time.startup, report.time.data + report.time.compute) == pytest.approx((34, 101))


def test_programs_in_turn_add_up_and_those_side_by_side_do_not():
    assert TimedTraining([process(0, 1), process(200, 2)]).seconds == 330
    assert TimedTraining([process(0, 1), process(50, 2)]).seconds == 220


def test_the_job_waits_as_long_as_its_hungriest_rank():
    assert TimedTraining([process(0, 1), process(0, 1, rank=1, data=70)]).data == 70


def test_laps_are_read_past_a_torn_line_and_from_the_first_step(tmp_path):
    folder = AttemptFolder(tmp_path / "1")
    folder.timings.mkdir(parents=True)
    lines = ['{"time": 9, "seconds": 9}', '{"time": 12, "seconds": 2, "steps": 5}', '{"time": 1', ""]
    lines.append('{"time": 11, "seconds": 1, "steps": 3, "is_save": true}')
    (folder.timings / "3-gpu-01-77.jsonl").write_text("\n".join(lines))
    (found,) = read_timelines(folder)
    assert (found.rank, found.host, [lap.steps for lap in found.laps]) == (3, "gpu-01", [3, 5])


def paced(rank, own, role="", samples=30, data=0.0, first_batch=None):
    pace = Pace(samples=samples, step=1.0, data=data, own=own, first_batch=first_batch)
    return TimedProcess(rank, f"node{rank}", [Lap(time=0, seconds=100, steps=100, role=role, pace=pace)])


USUAL = (0.58, 0.6, 0.62)
SLOW = (0.88, 0.9, 0.92)


@pytest.mark.parametrize(
    ("owns", "slow"),
    [
        ([USUAL, USUAL, USUAL], []),
        ([USUAL, USUAL, SLOW], [2]),
        ([SLOW, USUAL], [0]),
        ([USUAL, USUAL, SLOW, SLOW], [2, 3]),
        ([USUAL, (0.64, 0.65, 0.66)], []),
        ([USUAL, (0.6, 0.9, 0.92)], []),
    ],
    ids=["alike", "one", "of two", "half", "by little", "now and then"],
)
def test_slow_ranks(owns, slow):
    found = find_slow_ranks([paced(rank, own) for rank, own in enumerate(owns)], 1)
    assert [(one.rank, one.host) for one in found] == [(rank, f"node{rank}") for rank in slow]
    assert [one.share for one in found] == pytest.approx([0.3 for _ in slow])


@pytest.mark.parametrize(("first_batch", "extra_data"), [(0.52, []), (0.9, [0.3])])
def test_a_rank_that_waits_for_its_workers_is_slow_only_if_they_are(first_batch, extra_data):
    ranks = [paced(0, USUAL, first_batch=0.5), paced(1, SLOW, data=0.3, first_batch=first_batch)]
    assert [slow.extra_data_seconds for slow in find_slow_ranks(ranks, 1)] == extra_data


def test_ranks_are_compared_only_within_a_role_and_with_enough_steps():
    assert find_slow_ranks([paced(0, USUAL, "actor"), paced(1, SLOW, "learner")], 1) is None
    assert find_slow_ranks([paced(0, USUAL, samples=3), paced(1, SLOW, samples=3)], 1) is None
