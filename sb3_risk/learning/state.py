"""What a part of the trainer remembers from batch to batch."""

import copy
import math
from typing import Any, ClassVar

import numpy as np

# Slow enough that one rare loss is not divided by its own size.
RATE = 0.1


class Stateful:
    """The attributes named in `saved` are JSON values, and go into the model's file."""

    saved: ClassVar[tuple[str, ...]]

    def state_dict(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in self.saved}
        return {
            name: value.tolist() if isinstance(value, np.ndarray) else copy.deepcopy(value)
            for name, value in values.items()
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in self.saved:
            setattr(self, name, Averages(state[name]) if name == "averages" else copy.deepcopy(state[name]))


class Averages(dict[str, list[float]]):
    """Named moving averages, as [mean, count] pairs. Each starts as a plain mean."""

    def mean(self, name: str, value: float) -> float:
        """Take `value` in, and return the average."""
        mean, count = self.get(name, (0.0, 0))
        mean += max(RATE, 1 / (count + 1)) * (float(value) - mean)
        self[name] = [mean, count + 1]
        return mean

    def size(self, name: str, values: np.ndarray | None = None) -> float:
        """Take in any `values`, and return a slow root mean square, or 1 while that is 0.

        Dividing by one batch's own would shrink the step just when a rare loss appears, and so favour the risk.
        """
        square = self.get(name, [0.0])[0] if values is None else self.mean(name, np.square(values).mean())
        return math.sqrt(square) or 1.0
