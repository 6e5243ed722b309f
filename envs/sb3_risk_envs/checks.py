"""Argument checks whose messages name the argument, the rule and the value."""

import math
from numbers import Integral, Real


def check_number(
    name: str,
    value: object,
    *,
    above: float | None = None,
    at_least: float | None = None,
    below: float | None = None,
    at_most: float | None = None,
) -> None:
    """Raise a `ValueError` unless `value` is a finite number within the given bounds."""
    if isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value):
        number = float(value)
        if (
            (above is None or number > above)
            and (at_least is None or number >= at_least)
            and (below is None or number < below)
            and (at_most is None or number <= at_most)
        ):
            return
    bounds = {">": above, ">=": at_least, "<": below, "<=": at_most}
    rule = " and".join(f" {sign} {bound}" for sign, bound in bounds.items() if bound is not None)
    raise ValueError(f"{name} must be a finite number{rule}, got {value!r}")


def check_count(name: str, value: object, at_least: int = 1, at_most: int | None = None) -> None:
    """Raise a `ValueError` unless `value` is an integer within the given bounds."""
    if not isinstance(value, Integral):
        raise ValueError(f"{name} must be an integer, got {value!r}")
    check_number(name, value, at_least=at_least, at_most=at_most)


def check_choice(name: str, value: object, *choices: object) -> None:
    """Raise a `ValueError` unless `value` is one of `choices`."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
