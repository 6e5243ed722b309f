"""The interface of a risk measure."""

from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np
import torch as th
from numpy.typing import ArrayLike


class RiskMeasure(ABC):
    """A function ρ of the distribution of the episode return. A subclass writes `evaluate` and nothing else:

    >>> class MeanAbsoluteDeviation(RiskMeasure):
    ...     def evaluate(self, returns, weights):
    ...         mean = weights @ returns
    ...         return mean - weights @ (returns - mean).abs()
    >>> MeanAbsoluteDeviation()([0.0, 4.0])
    0.0
    """

    #: False for a spread such as `Std`, which suits a limit or a report but must not be maximised.
    higher_is_better: ClassVar[bool] = True

    @abstractmethod
    def evaluate(self, returns: th.Tensor, weights: th.Tensor) -> th.Tensor:
        """ρ as a scalar that torch can differentiate in `weights`.

        :param returns: distinct returns in ascending order, in float64. Ties have been merged.
        :param weights: their probabilities, which sum to 1
        """

    @property
    def min_episodes(self) -> int:
        """The smallest batch whose influences carry a gradient of this measure."""
        return 2

    def __call__(self, returns: ArrayLike, weights: ArrayLike | None = None) -> float:
        """ρ of a sample. `weights` need not sum to 1."""
        if weights is None:
            # A plain sort is several times faster than one that tracks where each return went.
            values, counts = np.unique(_checked(returns), return_counts=True)
            return float(self.evaluate(th.from_numpy(values), th.from_numpy(counts / counts.sum())))
        return float(self.evaluate(*_distribution(returns, weights)[:2]))

    def influence(self, returns: ArrayLike, weights: ArrayLike | None = None) -> np.ndarray:
        """u(R) for each return: the gain in ρ from more probability on it, up to a constant. ∇ρ = E[u(R)·Σ∇log π]."""
        with th.inference_mode(False), th.enable_grad():
            values, probabilities, position = _distribution(returns, weights)
            value = self.evaluate(values, probabilities.requires_grad_())
            if not getattr(value, "requires_grad", False):
                raise TypeError(f"{type(self).__name__}.evaluate must compute its result from `weights` with torch")
            return th.autograd.grad(value, probabilities)[0].numpy()[position]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"


def check_objective(risk: object) -> None:
    """Raise unless `risk` is a measure that it makes sense to maximise."""
    if not isinstance(risk, RiskMeasure):
        raise TypeError(f"risk must be a RiskMeasure instance, such as CVaR(0.1), got {risk!r}")
    if not risk.higher_is_better:
        raise ValueError(f"{risk} is a spread, so maximising it would seek risk. Use it in a Limit, or use MeanStd.")


def _checked(returns: ArrayLike) -> np.ndarray:
    sample = np.asarray(returns, np.float64)
    if sample.ndim != 1 or sample.size == 0:
        raise ValueError(f"returns must be a non-empty 1-D sequence, got shape {sample.shape}")
    if not np.isfinite(sample).all():
        raise ValueError("returns must be finite, but hold NaN or infinity")
    return sample


def _distribution(returns: ArrayLike, weights: ArrayLike | None) -> tuple[th.Tensor, th.Tensor, np.ndarray]:
    """The distinct returns, their probabilities, and where each return stands among them."""
    sample = _checked(returns)
    mass = None if weights is None else np.asarray(weights, np.float64)
    if mass is not None and not (mass.shape == sample.shape and (mass >= 0).all() and 0 < mass.sum() < np.inf):
        raise ValueError("weights must be one finite, non-negative number per return, and not all zero")
    values, position = np.unique(sample, return_inverse=True)
    merged = np.bincount(position, mass)
    return th.from_numpy(values), th.from_numpy(merged / merged.sum()), position
