"""A policy swings about a limit that it meets on average, so such a run ends on its average recent weights."""

import torch as th
from torch import nn


class WeightAverage:
    """Of every parameter but the action noise, which only narrows."""

    def __init__(self, policy: nn.Module) -> None:
        self._weights = [weight for name, weight in policy.named_parameters() if name != "log_std"]
        self._averages: list[th.Tensor] = []
        self._count = 0

    def add(self) -> None:
        self._averages, self._count = (
            self._averages or [weight.data.clone() for weight in self._weights],
            self._count + 1,
        )
        for average, weight in zip(self._averages, self._weights, strict=True):
            average.lerp_(weight.data, 1 / self._count)

    def apply(self) -> None:
        for average, weight in zip(self._averages, self._weights, strict=False):
            weight.data.copy_(average)
