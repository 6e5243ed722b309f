"""Reads a grid of prices, and refuses to guess the decimal mark."""

import re
from collections.abc import Collection

import numpy as np
import pandas as pd

MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "-", "--", ".")

_CURRENCY = re.compile(r"^[$€£¥]\s*|\s*[$€£¥]$")
_SPACED_THOUSANDS = re.compile(r"(?<=\d)[\s'’](?=\d{3}(?!\d))")
_NUMBER = {
    mark: re.compile(rf"[-+]?((\d+|[1-9]\d?\d?([{group}]\d\d\d)+)([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?")
    for mark, group in [(".", ","), (",", ".")]
}


def looks_like_number(cell: str) -> bool:
    return any(pattern.fullmatch(_bare(cell)) for pattern in _NUMBER.values())


def parse_numbers(cells: pd.DataFrame, decimal: str | None, na_values: Collection[object]) -> pd.DataFrame:
    """The numbers in a grid of text that is indexed by row number, with NaN for a missing one."""
    codes, distinct = pd.factorize(cells.to_numpy().ravel())
    missing = {*MISSING, *(str(value).lower() for value in na_values)}
    texts = ["" if cell.lower() in missing else _bare(cell) or cell for cell in distinct]

    def place(code: int) -> str:
        row, column = divmod(int(np.argmax(codes == code)), cells.shape[1])
        return f"Row {cells.index[row]}, column {cells.columns[column]}: {distinct[code]!r}"

    def misfits(mark: str) -> list[int]:
        return [code for code, text in enumerate(texts) if text and not _NUMBER[mark].fullmatch(text)]

    has_comma = any("," in text for text in texts)
    fits = {mark: misfits(mark) for mark in ([decimal] if decimal else [".", ","] if has_comma else ["."])}
    mark = min(fits, key=lambda mark: len(fits[mark]))
    if fits[mark]:
        raise ValueError(
            f"{place(fits[mark][0])} is not a number. Correct it, pass decimal= or na_values=, or choose columns=."
        )
    if decimal is None and (not any(fits.values()) if has_comma else _points_may_group(texts)):
        marked = next(code for code, text in enumerate(texts) if "," in text or "." in text)
        raise ValueError(
            f"{place(marked)} is ambiguous: its mark may be a decimal mark or a thousands separator. "
            'Pass decimal="," or decimal=".".'
        )
    group = "," if mark == "." else "."
    values = np.array([float(text.replace(group, "").replace(mark, ".") or "nan") for text in texts])
    values[np.isin(values, [value for value in na_values if isinstance(value, int | float)])] = np.nan
    return pd.DataFrame(values[codes].reshape(cells.shape), cells.index, cells.columns)


def _bare(cell: str) -> str:
    return cell if cell.replace(".", "").isdigit() else _SPACED_THOUSANDS.sub("", _CURRENCY.sub("", cell))


def _points_may_group(texts: list[str]) -> bool:
    """As in 998 followed by 1.002: whole numbers under a thousand, and points only ever before three digits."""
    if not all(_NUMBER[","].fullmatch(text) for text in texts if text):
        return False
    return any("." in text for text in texts) and any(text.isdigit() and len(text) <= 3 for text in texts)
