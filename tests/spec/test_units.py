import pytest

from grouphead.spec.units import format_duration, format_size, parse_duration, parse_size


def test_lengths_of_time():
    spellings = ["1h30m", " 1H 30 min ", "90m", "1.5h", "1.5 hours", "01:30:00", "0-1:30:00", 5400]
    assert [*map(parse_duration, spellings)] == [5400] * len(spellings)
    assert parse_duration("2-00:00:01") == parse_duration("2d1s") == 172801
    assert [*map(format_duration, (0, 0.25, 59.7, 5400, 172801))] == [
        "0s",
        "0.25s",
        "1m",
        "1h30m",
        "2d1s",
    ]


@pytest.mark.parametrize(
    "text", ["", 0, "-1h", "1:30", "1h30", "4x", "h", "5ms", True, "inf", "9999d"]
)
def test_what_is_no_length_of_time_or_could_be_two_is_refused(text):
    with pytest.raises(ValueError, match="not a length of time"):
        parse_duration(text)


def test_sizes():
    assert {*map(parse_size, ("1.5G", "1.5 gb", "1.5GiB", "1536M", 1610612736))} == {3 << 29}
    assert [*map(format_size, (0, 1023, 1024, 3 << 29))] == ["0B", "1023B", "1K", "1.5G"]
    for text in "", "-1G", "G", "1X", "1,5G", "9999999P":
        with pytest.raises(ValueError, match="not a size"):
            parse_size(text)
