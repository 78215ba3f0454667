import argparse
import math
import statistics

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from computeai_hpc.errors import InputError
from computeai_hpc.spec import distributions


def draw(*texts, trials=1000, seed=0):
    return distributions.draw_rows(list(map(distributions.parse, texts)), trials, seed)


def column(rows, position=0):
    return [row[position] for row in rows]


def test_each_kind_fills_its_range_evenly():
    rows = draw("lr=log:1e-5..1e-2", "wd=uniform:-1..1", "layers=2..8..2", "opt=adam,sgd", trials=9000)
    decades = [math.floor(math.log10(float(value))) for value in column(rows, 0)]
    assert all(2850 < decades.count(decade) < 3150 for decade in (-5, -4, -3))
    assert abs(statistics.mean(map(float, column(rows, 1)))) < 0.03
    assert set(column(rows, 2)) == {"2", "4", "6", "8"}
    assert 4350 < column(rows, 3).count("adam") < 4650


def test_a_seed_gives_the_same_trials_whatever_is_added():
    few = draw("lr=log:1e-5..1e-2", trials=5)
    more = draw("wd=uniform:0..1", "lr=log:1e-5..1e-2", trials=50)
    assert column(few) == column(more, 1)[:5]
    assert set(column(few)).isdisjoint(column(draw("lr=log:1e-5..1e-2", trials=5, seed=1)))


def test_choices_alone_are_never_repeated():
    assert len(set(map(tuple, draw("a=1..4", "b=x,y,z", trials=12)))) == 12
    with pytest.raises(InputError, match="would repeat"):
        draw("a=1..4", "b=x,y,z", trials=13)


@given(st.floats(1e-12, 1e12), st.floats(1.0001, 1e6), st.floats(0, 1), st.booleans(), st.booleans())
def test_a_value_is_in_range_and_is_a_float_to_every_parser(low, factor, share, is_log, is_negative):
    bounds = (low, low * factor)
    if is_negative and not is_log:
        bounds = (-low * factor, -low)
    interval = distributions.Interval("x", *bounds, is_log)
    text = interval.spell(interval.at(share))
    parser = argparse.ArgumentParser()
    parser.add_argument("--x", type=float)
    assert bounds[0] <= parser.parse_args(["--x", text]).x <= bounds[1]
    assert isinstance(yaml.safe_load(text), float)


def test_a_narrow_range_keeps_its_values_apart():
    assert len(set(column(draw("beta=uniform:0.999..0.9999", trials=100)))) > 95


@pytest.mark.parametrize("text", ["lr=LOG:1E-5..1E-2", " --lr = log: 1e-5 .. 0.01 ", "lr=log:.00001..1e-2"])
def test_a_range_is_read_as_people_type_it(text):
    assert distributions.parse(text) == distributions.Interval("lr", 1e-5, 1e-2, is_log=True)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("lr=log:0..1", "cannot reach 0"),
        ("lr=uniform:1..0", "not a range"),
        ("lr=uniform:0..1e999", "not a range"),
        ("lr=log:1e-5,1e-2", "not a range that"),
        ("lr=log:1e-5-1e-2", "not a range that"),
        ("lr=loguniform:1e-5..1e-2", "not a range that"),
        ("lr=interval(0,1)", "not a range that"),
        ("n=int:2..8", "not a range that"),
        ("lr=0.1..0.5", "only whole numbers"),
    ],
)
def test_a_mistyped_range_never_reaches_the_script(text, cause):
    with pytest.raises(InputError, match=cause):
        distributions.parse(text)


def test_a_choice_is_found_again_by_its_text():
    choices = distributions.parse("n=none,008..012..2,7..5")
    texts = [choices.spell(position) for position in range(choices.size)]
    assert texts == ["none", "008", "010", "012", "7", "6", "5"]
    assert list(map(choices.read, texts)) == list(range(7))
