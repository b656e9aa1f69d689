"""What a column's name says of it, in any spelling: `CustomerID`, `customer_id` and `CUSTOMERID` are one."""

import re

_WORD_BREAK = re.compile(r"[\W\d_]+|(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")

# Subjects name an id on their own. Things need a word such as `no`: `school` is often years of schooling.
_PEOPLE = "patient|subject|subj|participant|respondent|individual|person"
_SUBJECTS = f"{_PEOPLE}|customer|client|user|device|firm"
_THINGS = (
    "pat|cust|member|employee|student|pupil|player|driver|child|family|household|hh|animal|school|hospital"
    "|clinic|company|store|shop|vendor|supplier|account|acct|policy|contract|loan|card|invoice|order|ticket"
    "|transaction|booking|case|record|session|sample|specimen|machine|engine|unit|sensor|vehicle|product|item"
    "|stock|batch|serial"
)
_NUMBERINGS = "no|nr|nbr|num|number|code|key|ref"
_ENDS_LIKE_AN_ID = (
    "aid|oid|wid|uid|cid|kid|bid|lipid|rapid|humid|solid|valid|grid|hybrid|arid|vid|rigid|^[lm]id"
)
_ID = re.compile(
    rf"\b(id|[gu]?uid|identifier|mrn|sku)\b|(?:^| )(?!\w*({_ENDS_LIKE_AN_ID})$)\w+id$|^id[^aeilo ]\w*$"
    rf"|^({_SUBJECTS})( ?name)?$|\b({_SUBJECTS}|{_THINGS}) ?(id|{_NUMBERINGS})( ({_NUMBERINGS}))?$"
)
_SUBJECT = re.compile(rf"^id$|^({_PEOPLE})|^({_SUBJECTS}|animal).")
_ROW_NUMBER = re.compile(r"^(index|idx|obs|row ?(names?|index|num|number)?|serial|sno|unnamed|index level)$")
_NUMBERING = re.compile(rf"\b({_NUMBERINGS})$")
_CLOSED_SET = re.compile(
    r"\b(categor|type|class|status|group|level|brand|region|state|province|countr|county|district|city|town"
    r"|zone|zip|post|iso|birthplace)"
)
_CLOCK = "date|time|datetime|timestamp|year|yr|quarter|month|week|day|hour|period|t"
_TIME = re.compile(rf"^({_CLOCK})( (index|step|{_NUMBERINGS}))?$|\b(timestamp|datetime)\b|^(fiscal|unix) ")
_OCCASION = re.compile(rf"\b({_CLOCK}|minute|second|age|visit|wave|occasion|trial|cycle|step|season)s?\b")
_BIRTH = re.compile(r"birth|\b(born|dob|built)\b")
_MEASURE = re.compile(
    r"\b(size|length|width|height|depth|area|distance|weight|mass|volume|dose|price|cost|amount|income|salary"
    r"|score|speed|temp|temperature|count|total|value|rank)\b"
)
_COUNT = re.compile(
    r"^(n|nb|num|number|no of) |\b(count|cnt|nb|claims|visits|accidents|events|children|kids|goals|defects)$"
    r"|^n(um|b)?claims"
)
_CLASS = re.compile(r"\b(class|label|type|category|status|code|id|group|cluster|stage|grade|level)\b")


def _words(name: str) -> str:
    spaced = re.sub(r"(?<![A-Z])ID(?=[a-z])", "ID ", name).replace("#", " no ")
    return " ".join(word for word in _WORD_BREAK.split(spaced) if word).casefold()


def is_id(name: str) -> bool:
    return bool(_ID.search(_words(name)))


def is_subject(name: str) -> bool:
    """Even a few of these are a sample of many, whereas five stores may be all that there are."""
    return bool(_SUBJECT.search(_words(name)))


def is_row_number(name: str) -> bool:
    return bool(_ROW_NUMBER.search(_words(name)))


def is_numbering(name: str) -> bool:
    """Such as `TrackingNo`, but also `ClaimsNum`: the values must tell."""
    return bool(_NUMBERING.search(_words(name)))


def is_closed_set(name: str) -> bool:
    """New rows will bring the same values, as they do for countries."""
    return bool(_CLOSED_SET.search(_words(name)))


def is_time(name: str) -> bool:
    return bool(_TIME.search(_words(name)))


def is_occasion(name: str) -> bool:
    """It could tell one subject's rows apart."""
    return bool(_OCCASION.search(_words(name)))


def is_birth(name: str) -> bool:
    """Such a date tells the age of a row's subject, and not when the row was made."""
    return bool(_BIRTH.search(_words(name)))


def is_quantity(name: str) -> bool:
    return is_occasion(name) or bool(_MEASURE.search(_words(name)))


def is_count(name: str) -> bool:
    return bool(_COUNT.search(_words(name)))


def is_class(name: str) -> bool:
    return bool(_CLASS.search(_words(name)))
