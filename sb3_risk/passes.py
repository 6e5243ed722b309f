"""A network's passes over the steps of one batch, with whatever they have in common worked out once."""

from collections.abc import Callable

import numpy as np
import torch as th
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from sb3_risk.perceptron import Backward, Layers

Steps = np.ndarray | slice

MOST_KEPT_NUMBERS = 20_000_000
PROBE_ROWS = 1024


class Passes:
    """`inputs_of` gives the layers' inputs at some of the batch's steps, by way of `extractor`.

    An extractor that learns nothing is run once. Where its rows repeat, as they do on a lattice or a grid, only the
    distinct ones go through the layers.
    """

    def __init__(
        self, layers: Layers, extractor: BaseFeaturesExtractor, inputs_of: Callable[[Steps], th.Tensor], n_steps: int
    ) -> None:
        self._layers, self._inputs_of = layers, inputs_of
        self._inputs: th.Tensor | None = None
        self._repeats: tuple[th.Tensor, np.ndarray] | None = None
        if next(extractor.parameters(), None) is None and n_steps * extractor.features_dim < MOST_KEPT_NUMBERS:
            self._inputs = inputs_of(slice(None))
            self._repeats = _distinct_rows(self._inputs)

    def n_rows(self, n_steps: int) -> int:
        """How many rows go through the layers in a pass over this many steps."""
        return min(n_steps, len(self._repeats[0])) if self._repeats else n_steps

    def forward(self, steps: Steps) -> tuple[np.ndarray, Backward]:
        if self._inputs is None:
            return self._layers.forward(self._inputs_of(steps))
        if self._repeats and len(rows := self._repeats[1][steps]) > len(self._repeats[0]):
            outputs, backward = self._layers.forward(self._repeats[0])
            return outputs.take(rows, axis=0), lambda grad: backward(_sums_by_row(grad, rows, len(outputs)))
        if isinstance(steps, slice):
            return self._layers.forward(self._inputs[steps])
        return self._layers.forward(self._inputs.index_select(0, th.as_tensor(steps, device=self._inputs.device)))


def _distinct_rows(inputs: th.Tensor) -> tuple[th.Tensor, np.ndarray] | None:
    """The distinct rows and where each row lies among them, or `None` if the first rows are mostly distinct."""
    # A sum in float64 with irrational weights tells apart any two rows that a float32 network could.
    weights = th.arange(1, inputs.shape[1] + 1, dtype=th.float64, device=inputs.device).sin()
    probe = (inputs[:PROBE_ROWS].double() @ weights).cpu().numpy()
    if 2 * len(np.unique(probe)) > len(probe):
        return None
    keys, places = np.unique((inputs.double() @ weights).cpu().numpy(), return_inverse=True)
    examples = np.empty(len(keys), int)
    examples[places] = np.arange(len(places))
    return inputs[examples], places


def _sums_by_row(values: np.ndarray, rows: np.ndarray, n_rows: int) -> np.ndarray:
    return np.array([np.bincount(rows, column, n_rows) for column in values.T], np.float32).T
