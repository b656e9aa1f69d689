"""Numbers that come with a unit: `74.5 bhp`, `2h 50m`, `07:45`. All texts here are folded."""

import math
import re
from collections import Counter

from schuss.ir.primitives import Array
from schuss.tabular.spellings import GAPS_AMONG_VALUES, MONTH, Readings, is_read, number_readings

# The values of both are seconds. They differ in what `12:30` means.
CLOCK, STOPWATCH = "h:m:s", "m:s"

SECONDS_IN = {
    name: seconds
    for names, seconds in {
        "ms": 0.001,
        f"s sec second {CLOCK} {STOPWATCH}": 1,
        "m min minute": 60,
        "h hr hour": 3600,
        "d day": 86_400,
        "w wk week": 604_800,
    }.items()
    for name in names.split()
}
_WORD = r"(?:[^\W\d_]|°){1,12}"
_WITH_UNIT = re.compile(rf"(.{{0,30}}?[\d )]|)((?:{_WORD}(?:[/^]|\.? ))?{_WORD}[23]?)")
_NO_UNIT = re.compile(rf"st|nd|rd|th|[ap]m|{MONTH}")
_PART = re.compile(
    r"(\d+(?:\.\d+)?) ?([a-su-z]+|minutes?)(?![a-su-z]|te)(?:,? |t(?=\d))?"
)  # ISO's `t` ends days
_DURATION = re.compile(
    rf"(?P<minus>-?)(?:pt|p(?=\d+[dw]))?(?P<parts>(?:{_PART.pattern})*)"
    r"(?:\+?(?P<clock>\d+(?::[0-5]\d){1,2}(?:\.\d+)?)(?: ?(?P<half>[ap])\.?m)?)?"
)
_PAST_A_DAY = re.compile(r"(2[5-9]|[3-5]\d):\d\d(\.\d+)?")


def _singular(word: str) -> str:
    return word.removesuffix("s") if len(word) > 2 else word


def _split(text: str) -> tuple[str, str]:
    """The number or gap, and the unit."""
    match = _WITH_UNIT.fullmatch(text)
    if not match or _NO_UNIT.fullmatch(match[2]):
        return text, ""
    return match[1].strip(), _singular(match[2])


def _seconds(text: str, unit: str) -> float:
    """Of a time of day, or of a duration as people, Python, pandas, SQL and ISO 8601 write it."""
    match = _DURATION.fullmatch(text)
    if not match or not (match["parts"] or match["clock"]):
        return math.nan
    parts = _PART.findall(match["parts"])
    named = sum(float(count) * SECONDS_IN.get(_singular(name), math.nan) for count, name in parts)
    fields = list(map(float, match["clock"].split(":"))) if match["clock"] else []
    if match["half"]:
        fields[0] = fields[0] % 12 + 12 * (match["half"] == "p")
    elif len(fields) == 2 and (unit == STOPWATCH or "." in match["clock"]):
        fields.insert(0, 0)
    clock = sum(field * seconds for field, seconds in zip(fields, (3600, 60, 1), strict=False))
    if match["minus"]:
        return clock - named if parts else -clock  # `-1 day, 23:00:00` is an hour ago
    return named + clock


def shared_unit(texts: list[str], counts: Array) -> str:
    """The commonest unit of a column in which each text stands `counts` times, or none."""
    votes: Counter[str] = Counter()
    times: Counter[str] = Counter()
    for text, count in zip(texts, counts.tolist(), strict=True):
        number, unit = _split(text)
        is_number = is_read(number_readings(number))
        if not math.isnan(_seconds(text, CLOCK)):
            times[unit if is_number else CLOCK] += count
        elif is_number:
            votes[unit] += count
    if times.total() <= max(votes.values(), default=0):
        return max(votes, key=votes.__getitem__, default="")
    if len(times) == 1 and CLOCK not in times:
        return times.popitem()[0]
    has_hours = any(text.count(":") == 2 for text in texts)
    return STOPWATCH if has_hours and any(map(_PAST_A_DAY.fullmatch, texts)) else CLOCK


def readings_in(unit: str, text: str) -> Readings:
    """As `number_readings`, for a cell in `unit` or in another unit of time. Only zero needs none."""
    number, own = _split(text)
    if own == unit and is_read(readings := number_readings(number)):
        return readings
    if text == "0":
        return 0.0, 0.0
    value = _seconds(text, unit) / SECONDS_IN.get(unit, math.nan)
    return value, value


def is_gap_in(unit: str, text: str) -> bool:
    """`null bhp` is one too, and so is the unit alone."""
    return text in GAPS_AMONG_VALUES or text.removesuffix(unit).strip() in GAPS_AMONG_VALUES
