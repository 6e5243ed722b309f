"""From a file to a grid of text cells, indexed by the row numbers that an editor or a spreadsheet shows."""

import csv
import io
import zipfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pandas as pd

MAX_BYTES = 200_000_000
MAX_CELLS = 30_000_000


def read_cells(path: Path, separator: str | None, encoding: str, sheet: str | int | None) -> pd.DataFrame:
    """Cells are stripped, and rows and columns with nothing in them are left out."""
    _check_size(path.stat().st_size)
    rows = (
        _sheet_rows(path, sheet) if path.suffix.lower() in (".xlsx", ".xlsm") else _text_rows(path, separator, encoding)
    )
    stripped = ([cell.strip() for cell in row] for row in rows)
    filled = {number: row for number, row in enumerate(stripped, start=1) if any(row)}
    if not filled:
        raise ValueError("The file is empty")
    width = max(map(len, filled.values()))
    if width * len(filled) > MAX_CELLS:
        raise ValueError(f"The table has more than the limit of {MAX_CELLS:,} cells")
    padded = [row + [""] * (width - len(row)) for row in filled.values()]
    cells = pd.DataFrame(padded, index=list(filled), columns=range(1, width + 1), dtype=object)
    return cells.loc[:, (cells.to_numpy() != "").any(axis=0)]


def _text_rows(path: Path, separator: str | None, encoding: str) -> list[list[str]]:
    try:
        text = path.read_text(encoding)
    except UnicodeError as error:
        raise ValueError(
            f'The file is not {encoding} text ({error}). Pass encoding=, such as "cp1252" or "utf-16".'
        ) from None
    if not text.strip():
        return []
    try:
        if separator is None:
            separator = _sniff(text)
        return list(csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True))
    except csv.Error as error:
        raise ValueError(f"The file does not split into columns ({error}). Pass separator= or encoding=.") from None


def _sniff(text: str) -> str:
    """The separator that the sniffer finds on most lines, so that a title or a note is outvoted."""
    sniffer, votes = csv.Sniffer(), Counter[str]()
    # A comma comes last, as it may be a decimal mark.
    sniffer.preferred = ["\t", ";", "|", ","]
    for line in text.split("\n", 100)[:100]:
        with suppress(csv.Error):
            votes[sniffer.sniff(line[:500].replace('"', ""), "".join(sniffer.preferred)).delimiter] += 1
    return max(sniffer.preferred, key=votes.__getitem__)


def _sheet_rows(path: Path, sheet: str | int | None) -> list[list[str]]:
    try:
        with zipfile.ZipFile(path) as archive:
            _check_size(sum(member.file_size for member in archive.infolist()))
        found = pd.read_excel(path, sheet, header=None, dtype=object, na_filter=False, engine="openpyxl")
    except ImportError as error:
        raise ImportError('Reading xlsx needs openpyxl: pip install "openpyxl>=3.1"') from error
    except (zipfile.BadZipFile, KeyError) as error:
        raise ValueError(f"The file is not a whole xlsx workbook ({error})") from None
    sheets = {name: cells for name, cells in (found if sheet is None else {sheet: found}).items() if not cells.empty}
    if len(sheets) > 1:
        raise ValueError(f"The workbook has several sheets: {', '.join(map(str, sheets))}. Choose one with sheet=.")
    return [list(map(str, row)) for cells in sheets.values() for row in cells.fillna("").to_numpy()]


def _check_size(n_bytes: int) -> None:
    if n_bytes > MAX_BYTES:
        raise ValueError(f"The file holds {n_bytes / 1e6:,.0f} MB, over the limit of {MAX_BYTES / 1e6:,.0f} MB")
