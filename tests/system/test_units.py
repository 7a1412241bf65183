import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcnb.system.units import parse_duration


@pytest.mark.parametrize(
    ("text", "expected_seconds"),
    [
        ("04:00:00", 14_400),
        ("100:00:00", 360_000),
        ("10:30", 630),
        ("00:01.5", 1.5),
        ("1-2", 93_600),
        ("1-00:30", 88_200),
        ("2-01:02:03", 176_523),
        (" 1:00\n", 60),
    ],
)
def test_scheduler_formats_are_parsed(text, expected_seconds):
    assert parse_duration(text) == expected_seconds
    assert parse_duration(text, bare_unit_seconds=60) == expected_seconds


def test_a_bare_number_requires_a_unit():
    assert parse_duration("90", bare_unit_seconds=60) == 5400
    assert parse_duration("1.5", bare_unit_seconds=3600) == 5400
    with pytest.raises(ValueError, match="'90' is not a duration"):
        parse_duration("90")


@pytest.mark.parametrize(
    "text", ["", "UNLIMITED", "-1", "1-", "1:", ":1", "1:2:3:4", "1.5:00", "1h", "1e3", "nan", "٣"]
)
def test_an_invalid_duration_is_rejected(text):
    with pytest.raises(ValueError, match="is not a duration"):
        parse_duration(text, bare_unit_seconds=1)


@given(st.integers(0, 999), st.integers(0, 23), st.integers(0, 59), st.integers(0, 59))
def test_every_format_of_a_duration_has_the_same_value(days, hours, minutes, seconds):
    total_hours = 24 * days + hours
    total_minutes = 60 * total_hours + minutes
    total_seconds = 60 * total_minutes + seconds
    assert parse_duration(f"{days}-{hours:02}:{minutes:02}:{seconds:02}") == total_seconds
    assert parse_duration(f"{total_hours}:{minutes:02}:{seconds:02}") == total_seconds
    assert parse_duration(f"{total_minutes}:{seconds:02}") == total_seconds
    assert parse_duration(f"{total_minutes}:{seconds:02}.25") == total_seconds + 0.25
    assert parse_duration(str(total_seconds), bare_unit_seconds=1) == total_seconds
    assert parse_duration(f"{days}-{hours}:{minutes}") == 60 * total_minutes
    assert parse_duration(f"{days}-{hours}") == 3600 * total_hours


@given(st.text("0123456789:-. x", max_size=14))
def test_any_text_is_a_non_negative_duration_or_a_value_error(text):
    try:
        seconds = parse_duration(text, bare_unit_seconds=1)
    except ValueError as error:
        assert repr(text) in str(error)
    else:
        assert seconds >= 0
