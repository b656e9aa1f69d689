"""What one cell can mean: a gap, a number, a date or a label.

Numbers and dates have two conventions each, so a cell has two readings, and NaN for one that is impossible.
"""

import math
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, date, datetime
from typing import Literal

import numpy as np
from dateutil.parser import parser, parserinfo

from schuss.ir.primitives import Array

DecimalMark = Literal["point", "comma"]
DateOrder = Literal["month-first", "day-first"]
Readings = tuple[float, float]
NEITHER = (math.nan, math.nan)

_GAPS = {"", "na", "n/a", "n.a", "nan", "-nan", "nat", "null", "<na>", "\\n", "?", "-", "--", "---"}
_SPREADSHEET_ERRORS = {"#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"}
GAPS = frozenset(_GAPS | _SPREADSHEET_ERRORS)
# Among labels these words say something. Among numbers and dates they can only mean a gap.
MARKS = frozenset(mark * count for mark in "*-?_:" for count in range(1, 13))
GAPS_AMONG_VALUES = GAPS | MARKS | {"none", "nil", "missing", "unknown", "not available"}

FLAGS = {"true": 1, "false": 0, "yes": 1, "no": 0, "1": 1, "0": 0}

_TYPOGRAPHY = str.maketrans("‘’“”‐‑–—−", "''\"\"-----")


def folded(text: str) -> str:
    """The same for texts that differ only in letter case, spacing, typography or a final full stop."""
    plain = text if text.isascii() else unicodedata.normalize("NFKC", text).translate(_TYPOGRAPHY)
    return " ".join(plain.casefold().split()).rstrip(".")


def label(text: str) -> str:
    """As `folded`, and the same for `2`, `2.0` and `2,0`."""
    key = folded(text)
    if re.fullmatch(r"-?\d+[.,]\d+(e[+-]?\d+)?", key) and not is_ambiguous(number_readings(key)):
        return repr(float(key.replace(",", "."))).removesuffix(".0")
    return key


def is_read(readings: Readings) -> bool:
    return not (math.isnan(readings[0]) and math.isnan(readings[1]))


def is_ambiguous(readings: Readings) -> bool:
    return abs(readings[0] - readings[1]) > 0


# Numbers

LARGEST = 1e150  # beyond it squares overflow; in a table, such a number is a placeholder
CURRENCY = "[$€£¥₹₽₩]"
_CURRENCY = re.compile(f" ?{CURRENCY} ?")
_NEGATIVE = re.compile(r"\((.+)\)|(.+)-")  # as accountants write it


def _number_pattern(decimal: str, thousands: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?:[{thousands} ']\d{{3}})+|[1-9]\d?(?:[{thousands}]\d\d)+[{thousands}]\d{{3}}"
    return re.compile(rf"([+-]?)(?=[{decimal}]?\d)({grouped}|\d*)(?:[{decimal}](\d*))?(e[+-]?\d+)?( ?%)?")


_LIKE_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")
_WITH_POINT, _WITH_COMMA = _number_pattern(".", ","), _number_pattern(",", ".")


def number_readings(text: str) -> Readings:
    """With a decimal point, and with a decimal comma."""
    text, sign = _CURRENCY.sub("", folded(text), count=1), 1
    if negative := _NEGATIVE.fullmatch(text):
        text, sign = negative[1] or negative[2], -1
    return sign * _number(_WITH_POINT.fullmatch(text)), sign * _number(_WITH_COMMA.fullmatch(text))


def _number(match: re.Match[str] | None) -> float:
    if not match:
        return math.nan
    sign, whole, fraction, exponent, percent = match.groups("")
    digits = re.sub(r"\D", "", whole)
    value = float(f"{sign}{digits}.{fraction}{exponent}") / (100 if percent else 1)
    return value if abs(value) < LARGEST else math.nan


def plain_numbers(texts: Sequence[str], decimal: DecimalMark | None) -> Array | None:
    """A short cut for the usual column, which holds only gaps and numbers with no grouping or unit."""
    joined = "".join(texts)
    if any(sign in joined for sign in {"point": "_,", "comma": "_.", None: "_.,"}[decimal]):
        return None
    if decimal == "comma":
        texts = [text.replace(",", ".") for text in texts]
    without_gaps = ("nan" if text.strip().lower() in GAPS_AMONG_VALUES else text for text in texts)
    for attempt in (texts, without_gaps):
        with suppress(ValueError):
            values = np.fromiter(map(float, attempt), np.float64, len(texts))
            return None if (abs(values) >= LARGEST).any() else values
    return None


def spell(value: object) -> str:
    """Any value as a cell. A number gets a text that has only one reading, and a gap an empty one."""
    if isinstance(value, float | np.floating):
        text = str(value).removesuffix(".0").replace("nan", "")
        return text + "0" if _LIKE_THOUSANDS.fullmatch(text) else text
    text = str(value)
    return "" if not isinstance(value, str) and text in ("None", "<NA>", "NaT") else text


# Dates

MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]{0,6},? )?"
_DAY, _YEAR = r"\d\d?(?:st|nd|rd|th|\.)?", r"(?:\d{4}|\d\d)"
_TIME = r"(?:(?:t|,? )\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[ap]m)?(?: ?(?:z|utc|gmt|[+-]\d\d(?::?\d\d)?))?)?"
# dateutil makes a date of nearly anything, so it sees only what has the shape of one.
_PLAIN_DATE = re.compile(
    rf"(?:\d{{4}}[-/.]\d\d?[-/.]\d\d?|(?:19|20)\d\d[-/]\d\d|{MONTH},?[- ]\d{{4}}"
    rf"|\d{{4}}[-/ ]?{MONTH}(?:[-/ ]{_DAY})?"
    rf"|{_WEEKDAY}(?:{_DAY}[-/ ]?{MONTH},?[-/ ]?|{MONTH}[-/ ]{_DAY},?[-/ ]){_YEAR}){_TIME}"
)
_DAY_AND_MONTH = re.compile(rf"(\d\d?)([-/.])(\d\d?)\2{_YEAR}{_TIME}")
_ISO_DATE = re.compile(
    r"\d{4}-\d\d-\d\d(?:[t ]\d\d:\d\d[\d:.+z-]*)?|(?:19|20)\d{6}(?:[t ]\d\d:?\d\d[\d:.+z-]*)?"
)
# Statistical offices write a quarter as `1981 Q1`, a month as `1981M01` and a week as `1981 W01`.
_PERIODS = (
    re.compile(r"(?P<year>[12]\d{3})[-/:_ ]?(?P<period>[qmw])(?P<number>\d\d?)"),
    re.compile(r"(?P<period>q)(?P<number>\d)[-/ ]?(?P<year>[12]\d{3})"),
)
_SPREADSHEET_DAY_OF_1970 = 25569


class _FixedCentury(parserinfo):
    """A year of two digits lies from 1950 to 2049. dateutil's range moves with today's date."""

    def convertyear(self, year: int, century_specified: bool = False) -> int:
        return year if century_specified or year > 99 else 1950 + (year - 50) % 100


_DATES = parser(_FixedCentury())


def date_readings(text: str) -> Readings:
    """Days since 1970, with the month first and with the day first. Times without a zone count as UTC."""
    text = folded(text)
    if match := _DAY_AND_MONTH.fullmatch(text):
        first, mark, second = int(match[1]), match[2], int(match[3])
        return (
            _days(text) if first <= 12 and (mark != "." or second > 12) else math.nan,
            _days(text, day_first=True) if first <= 31 and second <= 12 else math.nan,
        )
    if _ISO_DATE.fullmatch(text) or _PLAIN_DATE.fullmatch(text):
        return (days := _days(text)), days
    if match := _PERIODS[0].fullmatch(text) or _PERIODS[1].fullmatch(text):
        return (days := _first_day(int(match["year"]), match["period"], int(match["number"]))), days
    if re.fullmatch(r"\d{5}(\.\d+)?", text):  # a spreadsheet's serial number
        return (days := float(text) - _SPREADSHEET_DAY_OF_1970), days
    return NEITHER


def _first_day(year: int, period: str, number: int) -> float:
    if period == "w":
        with suppress(ValueError):
            return _days(date.fromisocalendar(year, number, 1).isoformat())
        return math.nan
    return _days(f"{year}-{3 * number - 2 if period == 'q' else number:02}-01")


def _days(text: str, day_first: bool = False) -> float:
    with suppress(ValueError, OverflowError):
        if _ISO_DATE.fullmatch(text):  # twenty times faster
            moment = datetime.fromisoformat(text.upper())
        else:
            moment = _DATES.parse(text.upper(), default=datetime(2000, 1, 1), dayfirst=day_first)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() / 86400
    return math.nan
