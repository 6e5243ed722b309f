"""What a part of the trainer remembers from batch to batch."""

import copy
import math
from typing import Any, ClassVar

import numpy as np

SLOW_RATE = 0.05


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

    def mean(self, name: str, value: float, rate: float) -> float:
        """Take `value` in, and return the average."""
        mean, count = self.get(name, (0.0, 0))
        mean += max(rate, 1 / (count + 1)) * (float(value) - mean)
        self[name] = [mean, count + 1]
        return mean

    def size(self, name: str, values: np.ndarray) -> float:
        """A slow root mean square, or 1 while that is 0.

        Dividing by one batch's own would shrink the step just when a rare loss appears, and so favour the risk.
        """
        return math.sqrt(self.mean(name, np.square(values).mean(), SLOW_RATE)) or 1.0

    def kurtosis(self, name: str, values: np.ndarray) -> float:
        """A slow kurtosis: 3 for a normal sample, and about n where one value in n makes all of the spread."""
        squares = np.square(values - values.mean())
        second, fourth = (self.mean(f"{name}_{power}", (squares**power).mean(), SLOW_RATE) for power in (1, 2))
        return fourth / second / second if second else 0.0
