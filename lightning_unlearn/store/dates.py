"""Dates as people type them."""

import re
import warnings
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta

from lightning_unlearn.errors import UnlearnError

When = date | datetime | str

_DAYS_AGO = {"today": 0, "yesterday": 1}
_YEAR_FIRST = re.compile(r"\d{4}")
# They differ in every part, so a part that the text lacks shows.
_DEFAULTS = (datetime(2000, 1, 1), datetime(2004, 3, 3))
_EARLIEST_YEAR = 1970
_CLOCKS_DIFFER = timedelta(minutes=5)
_MEND = "Write it as 2026-03-02 or as 2 March 2026."


def read_date(value: When, what: str) -> datetime:
    """The moment that ``value`` names. A bare date is its midnight, and the default zone is UTC."""
    if isinstance(value, str):
        value = _parsed(value.strip(), what)
    if not isinstance(value, date) or not value.year >= _EARLIEST_YEAR:
        raise UnlearnError(f"{what} is {value!r}, which is not a date of our time. {_MEND}")
    if not isinstance(value, datetime):
        return datetime.combine(value, time(), UTC)
    return datetime.combine(value.date(), value.time(), value.tzinfo or UTC)


def read_past_date(value: When, what: str) -> datetime:
    moment, now = read_date(value, what), datetime.now(UTC)
    # East of Greenwich, today's date and time are still to come in UTC.
    latest = max(now, datetime.now().replace(tzinfo=UTC)) if moment.tzinfo is UTC else now
    if moment > latest + (_CLOCKS_DIFFER if moment.time() != time() else timedelta()):
        raise UnlearnError(
            f"{what} is {str(value)!r}, which is in the future: today is {date.today()}. Give the "
            "day on which the request arrived."
        )
    return moment


def in_words(moment: date | str) -> str:
    """Such as "2 March 2026", which no reader can take for another day."""
    day = datetime.fromisoformat(moment) if isinstance(moment, str) else moment
    return f"{day.day} {day:%B %Y}"


def _parsed(text: str, what: str) -> date:
    if text.lower() in _DAYS_AGO:
        return date.today() - timedelta(_DAYS_AGO[text.lower()])
    with suppress(ValueError):
        return date.fromisoformat(text)
    # It loads slowly, and recording a request has to be quick.
    from dateutil import parser

    orders = [(0, 1)] if _YEAR_FIRST.match(text) else [(0, 0), (1, 0), (0, 1)]
    try:
        with warnings.catch_warnings(action="ignore", category=parser.UnknownTimezoneWarning):
            readings = [
                {
                    parser.parse(text, default=default, dayfirst=bool(day), yearfirst=bool(year))
                    for day, year in orders
                }
                for default in _DEFAULTS
            ]
    except (ValueError, OverflowError) as error:
        raise UnlearnError(f"{what} is {text!r}, which is not a date. {_MEND}") from error
    if readings[0] != readings[1]:
        raise UnlearnError(f"{what} is {text!r}, which lacks its day, month or year. {_MEND}")
    if len(readings[0]) > 1:
        meanings = " or ".join(map(in_words, sorted(readings[0])))
        raise UnlearnError(f"{what} is {text!r}, which is ambiguous: {meanings}. {_MEND}")
    return readings[0].pop()
