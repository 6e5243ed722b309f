"""Takes a Gaussian policy's exploration noise away over a run, and gives it back for the next."""

import numpy as np
import torch as th

from sb3_risk.learning.state import Stateful


class ActionNoise(Stateful):
    """Action noise adds to the risk, but its own gradient is too weak to end it. So it is capped, ever lower.

    `withheld` is how much of `log_std` the cap has taken, as against what the gradient has.
    """

    saved = ("withheld",)

    def __init__(self) -> None:
        self.withheld: list[float] = []

    def begin(self, log_std: th.Tensor) -> None:
        """Each run explores with the noise that the last one took away."""
        self._resting = log_std.tolist() if any(self.withheld) else None
        log_std.data += log_std.new_tensor(self.withheld or 0.0)
        self._starting, self.withheld = log_std.tolist(), [0.0] * len(log_std)

    def narrow(self, log_std: th.Tensor, drop: float) -> None:
        self._cap(log_std, [start - drop for start in self._starting])

    def end(self, log_std: th.Tensor) -> None:
        """Even if it stops early, a run must not hand back a noisier policy than it was given."""
        if self._resting:
            self._cap(log_std, self._resting)

    def _cap(self, log_std: th.Tensor, cap: list[float]) -> None:
        excess = (log_std.data - log_std.new_tensor(cap)).relu()
        log_std.data -= excess
        self.withheld = np.add(self.withheld, excess.tolist()).tolist()
