"""Finds the table of prices in a grid of cells, and checks it."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from sb3_risk_envs.checks import check_choice
from sb3_risk_envs.prices.cells import read_cells
from sb3_risk_envs.prices.dates import looks_like_date, parse_dates
from sb3_risk_envs.prices.numbers import looks_like_number, parse_numbers

MAX_TITLE_ROWS = 100


def load_prices(
    path: str | Path,
    *,
    columns: Sequence[str] | None = None,
    dayfirst: bool | None = None,
    date_format: str | None = None,
    decimal: str | None = None,
    missing: str = "error",
    duplicates: str = "error",
    na_values: Collection[object] = (),
    max_gap_days: float | None = None,
    header_row: int | None = None,
    separator: str | None = None,
    encoding: str = "utf-8-sig",
    sheet: str | int | None = None,
) -> pd.DataFrame:
    """Read a text or xlsx file with a column of dates and a column of prices per asset.

    The result has an ascending date index, and asset names in upper case. Whatever is ambiguous or wrong raises a
    `ValueError` that names the row, the column and the argument that settles it.

    :param columns: the assets to keep, in any case
    :param dayfirst: whether 01/02/2024 is in February; needed only if no date in the file settles it
    :param date_format: a `strptime` format, for any other spelling
    :param decimal: "." or ","; needed only if no number in the file settles it
    :param missing: "drop" removes each date that lacks a price. "ffill" repeats the last price across a gap, and
        removes the dates before or after any asset's history.
    :param duplicates: "first" or "last" says which row of a repeated date to keep
    :param na_values: further values that mean a missing price, such as 0
    :param header_row: the header's row number, from 1; needed only if two rows could be it
    :param max_gap_days: the longest time between rows; by default 14 days or 3 times the usual, whichever is more
    """
    check_choice("decimal", decimal, None, ".", ",")
    check_choice("missing", missing, "error", "drop", "ffill")
    check_choice("duplicates", duplicates, "error", "first", "last")
    try:
        date_cells, price_cells = _find_table(
            read_cells(Path(path), separator, encoding, sheet), date_format, header_row
        )
        prices = parse_numbers(_choose(price_cells, columns), decimal, na_values)
        dates = parse_dates(date_cells, dayfirst, date_format)
        dates = _without_duplicates(dates, duplicates).sort_values()
        prices = _without_missing(prices.loc[dates.index], missing)
        _check_gaps(dates[prices.index], max_gap_days)
        _check_positive(prices, "Correct it, or pass it in na_values= and choose missing=.")
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    return prices.set_axis(pd.DatetimeIndex(dates[prices.index], name="date"))


def check_prices(prices: pd.DataFrame) -> pd.DataFrame:
    """A user's own DataFrame as floats in ascending order. Its index holds dates, or numbers that give the order."""
    if not isinstance(prices, pd.DataFrame) or prices.empty:
        raise ValueError("prices must be a file's path, or a DataFrame with a date index and a column per asset")
    for name, dtype in prices.dtypes.items():
        if not pd.api.types.is_numeric_dtype(dtype):
            raise ValueError(f"Column {name} of prices is not numeric. If it holds the dates, make it the index.")
    if not isinstance(prices.index, pd.DatetimeIndex) and not pd.api.types.is_numeric_dtype(prices.index):
        text = pd.Series(prices.index.astype(str), name="index", dtype=object)
        prices = prices.set_axis(pd.DatetimeIndex(parse_dates(text, None, None), name=prices.index.name))
    for labels in (prices.index, prices.columns):
        for label in labels[labels.duplicated() | labels.isna()][:1]:
            raise ValueError(f"prices has a duplicate or missing label: {label}")
    prices = prices.sort_index().astype(float)
    _check_positive(prices, "Correct it, or use dropna() or ffill().")
    return prices


def _find_table(cells: pd.DataFrame, date_format: str | None, header_row: int | None) -> tuple[pd.Series, pd.DataFrame]:
    """The date column and the other columns, named by the header, without titles above or notes below."""
    for first_row, row in cells.head(MAX_TITLE_ROWS).iterrows():  # noqa: B007
        column = next((number for number, cell in row.items() if looks_like_date(cell, date_format)), None)
        if column is not None and any(map(looks_like_number, row.drop(column))):
            break
    else:
        raise ValueError(
            "No row holds a date and a price. If the dates are spelled unusually, pass date_format=. "
            "A spreadsheet's serial numbers must be formatted as dates first."
        )

    header_row = header_row or _find_header(cells.loc[:first_row], column)
    if header_row not in cells.index or header_row >= first_row:
        raise ValueError(f"header_row={header_row} is not a filled row above the data, which start in row {first_row}")
    names, body = cells.loc[header_row].str.upper(), cells.loc[header_row + 1 :]
    # Between the header and the data, a row with no digit holds only units or labels.
    body = body.drop(
        [number for number, row in body.loc[: first_row - 1].iterrows() if not re.search(r"\d", "".join(row))]
    )
    last = body.columns[body.loc[first_row] != ""][-1]
    if last != column and not names[last] and looks_like_number(body.at[first_row, last]):
        raise ValueError(
            f"Row {first_row}, column {last}: a number lies beyond the header, so the names may be shifted. Name every "
            'column. If decimal commas have split the prices, quote them and pass decimal=",".'
        )
    while (body.iloc[-1] != "").sum() == 1 and not looks_like_date(body.iloc[-1][column], date_format):
        if not any(map(str.isalpha, "".join(body.iloc[-1]))):
            break
        body = body.iloc[:-1]
    used = [number for number in body.columns if number != column and (names[number] or body[number].any())]
    labels = [names[number] or number for number in used]
    return body[column].rename(names[column] or column), body[used].set_axis(pd.Index(labels, dtype=object), axis=1)


def _find_header(top: pd.DataFrame, date_column: int) -> int:
    """The header's row, given the rows down to the first one of data."""
    above, priced = top.iloc[:-1], top.columns[top.iloc[-1] != ""].drop(date_column)
    # A row with a mistyped date is still data, so that it is reported and not taken for the header.
    rows = above[~above[date_column].str.contains(r"\d\D+\d|\d{4}") & (above[priced] != "").any(axis=1)]
    if rows.empty:
        raise ValueError(f"Row {top.index[-1]} is data, but no header row above it names the assets")
    rivals, last = rows.index[:-1][(rows[priced].iloc[:-1] != "").all(axis=1)], rows.iloc[-1]
    if len(rivals) and (not last[date_column] or all(map(looks_like_number, last[priced]))):
        raise ValueError(f"Rows {rivals[-1]} and {last.name} could each be the header. Choose one with header_row=.")
    return last.name


def _choose(cells: pd.DataFrame, columns: Sequence[str] | None) -> pd.DataFrame:
    if columns is not None:
        wanted = [name.strip().upper() for name in ([columns] if isinstance(columns, str) else columns)]
        if unknown := [name for name in wanted if name not in cells.columns]:
            raise ValueError(f"columns= names {unknown}, but the file has {list(cells.columns)}")
        cells = cells[wanted]
    elif {"OPEN", "HIGH", "LOW"} <= set(cells.columns) or "VOLUME" in cells.columns:
        raise ValueError('Open, High, Low and Volume describe one asset. Choose its price with columns=["Close"].')
    for name in cells.columns:
        if isinstance(name, int):
            raise ValueError(
                f"Row {(cells[name] != '').idxmax()}, column {name}: a value has no name in the header. "
                "Name it, or choose columns=."
            )
    for name in cells.columns[cells.columns.duplicated()][:1]:
        raise ValueError(f"Two columns are named {name}. Rename one, or choose others with columns=.")
    return cells.set_axis(list(cells.columns), axis=1)


def _without_duplicates(dates: pd.Series, duplicates: str) -> pd.Series:
    if duplicates != "error":
        return dates.drop_duplicates(keep=duplicates)
    for row in dates.index[dates.duplicated()][:1]:
        raise ValueError(
            f"Row {row}, column {dates.name}: duplicate date {_day(dates[row])}, also in row "
            f'{(dates == dates[row]).idxmax()}. Remove one, or pass duplicates="first" or "last".'
        )
    return dates


def _check_gaps(dates: pd.Series, max_gap_days: float | None) -> None:
    days = dates.diff().dropna() / pd.Timedelta(days=1)
    limit = max(14, 3 * days.median()) if max_gap_days is None else max_gap_days
    for row in days.index[days > limit][:1]:
        raise ValueError(
            f"Row {row}, column {dates.name}: a gap of {days[row]:g} days before {_day(dates[row])}, which would count "
            "as one step. Add the missing rows, or pass max_gap_days=."
        )


def _without_missing(prices: pd.DataFrame, missing: str) -> pd.DataFrame:
    filled = prices.ffill(limit_area="inside")
    if missing == "error":
        for row, column in np.argwhere(prices.isna())[:1]:
            place = f"Row {prices.index[row]}, column {prices.columns[column]}: the price is missing"
            if np.isnan(filled.iat[row, column]):
                raise ValueError(
                    f'{place}, so the histories have unequal lengths. Pass missing="drop" or choose columns=.'
                )
            raise ValueError(f'{place}, which leaves a gap. Pass missing="drop" or missing="ffill".')
    kept = (filled if missing == "ffill" else prices).dropna()
    if kept.empty:
        raise ValueError("No date has a price for every asset. Choose fewer with columns=.")
    return kept


def _check_positive(prices: pd.DataFrame, remedy: str) -> None:
    for row, column in np.argwhere(~(np.isfinite(prices) & (prices > 0)))[:1]:
        raise ValueError(
            f"Row {_day(prices.index[row])}, column {prices.columns[column]}: the price is "
            f"{prices.iat[row, column]:g}, but must be positive and finite. {remedy}"
        )


def _day(label: object) -> str:
    return str(label).removesuffix(" 00:00:00")
