"""Lengths of time and amounts of memory, as people write them: `1h30m` and `16G`."""

import re

_NUMBER = r"(\d{1,18}(?:\.\d*)?|\.\d+)"
_TIME_PART = re.compile(rf"{_NUMBER}\s*([a-z]+)\s*")
_CLOCK = re.compile(r"(?:(\d{1,5})-)?(\d{1,5}):([0-5]\d):([0-5]\d)")
_SECONDS = {
    word: seconds
    for seconds, words in {
        86400: "d day days",
        3600: "h hr hrs hour hours",
        60: "m min mins minute minutes",
        1: "s sec secs second seconds",
    }.items()
    for word in words.split()
}
_LONGEST = 3650 * 86400
_PREFIXES = "KMGTP"


def parse_duration(value: object) -> float:
    """Seconds, from a number of them, `1h30m`, or Slurm's `D-HH:MM:SS`. Raises ValueError."""
    text, seconds = str(value).strip().lower()[:100], 0.0
    if re.fullmatch(rf"{_NUMBER}(e-\d+)?", text):
        seconds = float(text)
    elif clock := _CLOCK.fullmatch(text):
        parts = zip(clock.groups("0"), "dhms", strict=True)
        seconds = sum(int(count) * _SECONDS[unit] for count, unit in parts)
    elif not _TIME_PART.sub("", text):
        words = _TIME_PART.findall(text)
        if all(unit in _SECONDS for _, unit in words):
            seconds = sum(float(count) * _SECONDS[unit] for count, unit in words)
    if not 0 < seconds <= _LONGEST:
        raise ValueError(
            f"{text!r} is not a length of time above 0 and up to ten years; "
            "write it like 90s, 45m, 4h, 1d12h or 04:00:00"
        )
    return float(seconds)


def format_duration(seconds: float) -> str:
    """To the second, in the form that `parse_duration` reads."""
    if seconds < 1:
        return f"{round(seconds, 3):g}s"
    left, parts = round(seconds), []
    for unit in "dhms":
        count, left = divmod(left, _SECONDS[unit])
        parts.append(f"{count}{unit}" if count else "")
    return "".join(parts)


def parse_size(value: object) -> int:
    """Bytes. As in Slurm and Docker, `G`, `GB` and `GiB` are all 2**30. Raises ValueError."""
    text = str(value).strip()[:100]
    if match := re.fullmatch(rf"{_NUMBER}\s*(?:([{_PREFIXES}])I?)?B?", text.upper()):
        power = _PREFIXES.index(match[2]) + 1 if match[2] else 0
        if (size := round(float(match[1]) * (1 << 10 * power))) < 2**63:
            return size
    raise ValueError(f"{text!r} is not a size; write it like 500M, 16G or 1.5T")


def format_size(size: int) -> str:
    """To a tenth of its unit, in the form that `parse_size` reads."""
    power = min(max(size.bit_length() - 1, 0) // 10, len(_PREFIXES))
    return f"{round(size / (1 << 10 * power), 1):g}{('B' + _PREFIXES)[power]}"
