"""How close default settings come to known optima. The command is `python -m benchmarks.suite`. From Python:

>>> [case] = select(["trading/discrete"], tuning=True)
>>> case.run(seed=0, settings={"total_timesteps": 20_000}).figures  # doctest: +SKIP
"""

from benchmarks.suite.case import Case, Figure, Result, Trainer
from benchmarks.suite.catalog import select

__all__ = ["Case", "Figure", "Result", "Trainer", "select"]
