"""Reads a column of dates, and refuses to guess the order of day and month."""

import re

import pandas as pd

_TIME = r"(?P<time>[ T]+\d{1,2}:\d\d.*)?"
_YEAR_FIRST = r"(?:\d{4}[-/.]\d{1,2}(?:[-/.]\d{1,2})|\d{4}-\d\d|(?:18|19|20)\d\d[01]\d[0-3]\d)" + _TIME
_NUMERIC = r"(?P<a>\d{1,2})[-/.] ?(?P<b>\d{1,2})[-/.] ?(?P<c>\d{4}|\d\d)" + _TIME
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY = r"\d{1,2}(?:st|nd|rd|th|\.)?"
_NAMED = (
    rf"(?:[a-z]+day,? |[a-z]{{3}},? )?(?:(?:{_DAY}[-/ ]?{_MONTH}|{_MONTH}[-/ ]+{_DAY}(?=\D))[-/, ]*(?:\d{{4}}|\d\d)"
    rf"|{_MONTH}[-/ ]\d{{4}}|\d{{4}}[-/ ]{_MONTH}[-/ ]\d{{1,2}})" + _TIME
)
_ZONE = r"(?<=:\d\d)(?:\.0+)? ?(?:Z|UTC|[+-]\d\d:?\d\d)$"
_ORDERS = {"day first": "cba", "month first": "cab", "year first": "abc"}


def looks_like_date(cell: str, date_format: str | None) -> bool:
    if date_format is not None:
        return not pd.isna(pd.to_datetime(cell, format=date_format, errors="coerce"))
    return any(re.fullmatch(pattern, cell, re.IGNORECASE) for pattern in (_YEAR_FIRST, _NUMERIC, _NAMED))


def parse_dates(cells: pd.Series, dayfirst: bool | None, date_format: str | None) -> pd.Series:
    """The dates in a column of text that is indexed by row number. A time zone is dropped, leaving the local time."""
    text = cells.str.replace(_ZONE, "", regex=True)
    if date_format is not None:
        dates = pd.to_datetime(text, format=date_format.removesuffix("%z").strip(), errors="coerce")
    else:
        named = text[text.str.fullmatch(_NAMED, case=False)]
        parts = [
            _from_iso(text[text.str.fullmatch(_YEAR_FIRST)]),
            _from_numeric(text[text.str.fullmatch(_NUMERIC)], dayfirst),
            pd.to_datetime(named, format="mixed", errors="coerce"),
        ]
        dates = pd.concat([part.dt.as_unit("us") for part in parts]).reindex(cells.index)
    for row in dates.index[dates.isna()][:1]:
        raise ValueError(
            f"Row {row}, column {cells.name}: {cells[row]!r} is not a date. "
            "Correct it, or pass dayfirst= or date_format=."
        )
    return dates.dt.as_unit("us")


def _from_iso(text: pd.Series) -> pd.Series:
    times = text.str.extract(_TIME[:-1] + "$")["time"].fillna("").str.lstrip(" T")
    days = pd.to_datetime(text.str.replace(_TIME + "$", "", regex=True), format="ISO8601", errors="coerce")
    if not times.any():
        return days
    return days + (pd.to_datetime("2000-01-01 " + times, format="mixed", errors="coerce") - pd.Timestamp("2000-01-01"))


def _from_numeric(text: pd.Series, dayfirst: bool | None) -> pd.Series:
    if text.empty:
        return pd.to_datetime(text)
    parts = text.str.extract(_NUMERIC).fillna("")

    def read_as(order: str) -> pd.Series:
        year, month, day = (parts[name].astype(int) for name in _ORDERS[order])
        # Two-digit years run from 1969 to 2068, as in POSIX.
        year = year.where(year >= 100, year + 1900 + 100 * (year < 69))
        return _from_iso(year.astype(str) + "-" + month.astype(str) + "-" + day.astype(str) + parts["time"])

    if dayfirst is not None:
        return read_as("day first" if dayfirst else "month first")
    readings = {order: read_as(order) for order in ("day first", "month first")}
    if (parts["c"].str.len() == 2).all():
        dates = read_as("year first")
        if dates.is_monotonic_increasing or dates.is_monotonic_decreasing:
            readings["year first"] = dates
    whole = {order: dates for order, dates in readings.items() if dates.notna().all()}
    if not whole:
        return max(readings.values(), key=pd.Series.count)
    (order, dates), *others = whole.items()
    for other_order, other in others:
        for row in text.index[dates != other][:1]:
            raise ValueError(
                f"Row {row}, column {text.name}: the date {text[row]!r} is ambiguous. It is {dates[row]:%d %B %Y} with "
                f"the {order} and {other[row]:%d %B %Y} with the {other_order}. Pass dayfirst= or date_format=."
            )
    return dates
