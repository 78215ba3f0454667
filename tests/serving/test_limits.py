"""The limits of a key, as a user types them."""

import pytest

from computeai_hpc.errors import InputError
from computeai_hpc.serving.deployments import limits
from computeai_hpc.storage.deployments.records import Allowance


@pytest.mark.parametrize(
    ("text", "shown"), [("5/s", "5/s"), (" 100 / Min ", "100/m"), ("7/hour", "7/h"), ("1/d", "1/d")]
)
def test_a_rate_is_shown_in_a_form_that_can_be_typed(text, shown):
    assert limits.format_rate(*limits.parse_rate(text)) == shown
    assert limits.parse_rate(shown) == limits.parse_rate(text)


@pytest.mark.parametrize("text", ["5", "5/", "0/s", "1.5/s", "5/month", "5/week", "5/s/s"])
def test_a_rate_needs_a_whole_number_and_a_period_of_fixed_length(text):
    with pytest.raises(InputError, match="is not a rate"):
        limits.parse_rate(text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [("20", Allowance(20)), ("2M/day", Allowance(2e6, "day")), ("1.5 k / m", Allowance(1500, "min"))],
)
def test_an_allowance_has_an_optional_multiple_and_period(text, expected):
    assert limits.parse_allowance(text, "--tokens") == expected


@pytest.mark.parametrize("text", ["", "1,000", "5/", "5/week", "-1/day"])
def test_anything_else_is_no_allowance(text):
    with pytest.raises(InputError, match="is not a limit"):
        limits.parse_allowance(text, "--spend")
