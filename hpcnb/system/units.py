"""Durations as schedulers write them, and durations and sizes as people type them."""

import re

_DURATION = re.compile(r"(?:([0-9]+)-)?([0-9]+(?::[0-9]+){0,2}(?:\.[0-9]+)?)")
_NUMBER = r"([0-9]{1,18}(?:\.[0-9]{0,18})?|\.[0-9]{1,18})"
_DURATION_TERM = re.compile(rf"{_NUMBER} ?([a-z]+),? ?")
_SIZE = re.compile(rf"{_NUMBER} ?([kmgt])(?:i?b?)")
_UNIT_SECONDS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86_400),
    **dict.fromkeys(("w", "week", "weeks"), 7 * 86_400),
}


def parse_duration(text: str, bare_unit_seconds: int | None = None) -> float:
    """Return the seconds in `[H:]M:S[.F]` or `D-H[:M[:S[.F]]]`. Raise `ValueError` otherwise.

    A bare number is valid only with `bare_unit_seconds`, since its unit depends on the source.
    """
    if match := _DURATION.fullmatch(text.strip()):
        fields = [float(field) for field in match[2].split(":")]
        if match[1] or len(fields) > 1:
            hours, minutes, seconds = [*fields, 0, 0][:3] if match[1] else [0, *fields][-3:]
            return int(match[1] or 0) * 86_400 + hours * 3600 + minutes * 60 + seconds
        if bare_unit_seconds is not None:
            return fields[0] * bare_unit_seconds
    raise ValueError(f"{text!r} is not a duration such as 04:00:00")


def parse_typed_duration(text: str) -> float:
    """Return the seconds in `4:30:00`, `2-12`, `90min` or `1h 30m`. Raise `ValueError` otherwise.

    `4:30` is invalid, since it may be hours and minutes, or minutes and seconds.
    """
    text = text.strip().lower()
    if _DURATION.fullmatch(text) and ("-" in text or text.count(":") == 2):
        return parse_duration(text)
    terms = _DURATION_TERM.findall(text)
    if not terms or _DURATION_TERM.sub("", text) or not all(u in _UNIT_SECONDS for _, u in terms):
        raise ValueError(f"{text!r} is not a duration such as 4:30:00 or 90min")
    return sum(float(number) * _UNIT_SECONDS[unit] for number, unit in terms)


def parse_typed_size(text: str) -> float:
    """Return the bytes in `4G`, `512 MB` or `1.5TiB`. As for schedulers, 1 GB is 1024 MB."""
    if not (match := _SIZE.fullmatch(text.strip().lower())):
        raise ValueError(f"{text!r} is not a size such as 4G or 512MB")
    return float(match[1]) * 1024.0 ** ("kmgt".index(match[2]) + 1)
