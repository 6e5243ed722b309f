"""Figures that stay distinct at any offset and in any unit."""

import math
from collections.abc import Callable

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

#: Numbers that differ by less than this share of their size differ only by floating-point error.
RELATIVE_ROUNDING = 1e-13


def figure_format(values: ArrayLike, digits: int = 4) -> Callable[[float], str]:
    """A format with at least `digits` significant digits, and enough to tell these values apart.

    >>> list(map(figure_format([1_000_050.123, 1_000_049.5]), [1_000_050.123, 1_000_049.5]))
    ['1000050.12', '1000049.5']
    """
    numbers = np.asarray(values, float)
    numbers = np.unique(numbers[np.isfinite(numbers)])
    gaps = np.diff(numbers)
    resolution = gaps[gaps > RELATIVE_ROUNDING * np.abs(numbers[1:])].min(initial=10.0)

    def write(value: float) -> str:
        if not 0 < abs(value) < math.inf:
            return f"{value + 0.0:g}"
        needed = math.floor(math.log10(abs(value))) - math.floor(math.log10(resolution)) + 2
        return f"{value:.{min(max(digits, needed), 15)}g}"

    return write


def table_text(table: pd.DataFrame) -> str:
    return table.to_string(float_format=figure_format(table.select_dtypes(float)))
