"""The critic of u(R): what utility an episode can expect from where it stands."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.torch_layers import FlattenExtractor, create_mlp
from torch import nn

from sb3_risk.buffer import EpisodeBuffer, chunks
from sb3_risk.perceptron import perceptron
from sb3_risk.policies import Standardize, StandardizingExtractor


class Critic(nn.Module):
    """The policy's value architecture, which here also sees the return so far and the elapsed time.

    u is not additive over steps, so the observation alone does not determine its expectation. No weight is shared
    with the policy, which lets the two train at the same time.
    """

    def __init__(self, policy: Any) -> None:
        super().__init__()
        self.observation_space, self.normalize_images = policy.observation_space, policy.normalize_images
        self.features_extractor = policy.make_features_extractor()
        if type(self.features_extractor) is FlattenExtractor and isinstance(self.observation_space, spaces.Box):
            self.features_extractor = StandardizingExtractor(self.observation_space)
        self.progress = Standardize(2)
        widths = policy.net_arch.get("vf", []) if isinstance(policy.net_arch, dict) else policy.net_arch
        self.layers = nn.Sequential(*create_mlp(policy.features_dim + 2, 1, widths, policy.activation_fn))
        for layer in self.layers:
            policy.init_weights(layer, gain=0.1 if layer is self.layers[-1] else np.sqrt(2))
        self.to(policy.device).eval()
        self.optimizer = th.optim.Adam(self.parameters(), fused=True)
        self._network = perceptron(list(self.layers))
        self._fixed_inputs: th.Tensor | None = None

    def predict(self, buffer: EpisodeBuffer) -> np.ndarray:
        """The value of each step in a new batch."""
        self._fixed_inputs = None
        # Where the features are not learned, they are computed once for all passes over the batch.
        if not list(self.features_extractor.parameters()) and buffer.pos * self.features_extractor.features_dim < 5e7:
            self._fixed_inputs = self._inputs(buffer, slice(None))
        with th.no_grad():
            values = [self._network(self._inputs(buffer, chunk)) for chunk in chunks(buffer.pos)]
        return th.cat(values)[:, 0].cpu().numpy()

    def fit(self, buffer: EpisodeBuffer, targets: np.ndarray, minibatches: list[np.ndarray], weight: float) -> None:
        """Least squares on the batch that `predict` last saw."""
        for steps in minibatches:
            values = self._network(self._inputs(buffer, steps))
            errors = values.detach().cpu().numpy() - targets[steps, None]
            self.optimizer.zero_grad()
            values.backward(th.from_numpy(errors * (2 * weight / len(steps))).to(values))
            self.optimizer.step()

    def _inputs(self, buffer: EpisodeBuffer, steps: np.ndarray | slice) -> th.Tensor:
        if (fixed := self._fixed_inputs) is not None:
            return (
                fixed[steps]
                if isinstance(steps, slice)
                else fixed.index_select(0, th.as_tensor(steps, device=fixed.device))
            )
        observations = buffer.tensors(buffer.observations, steps)
        features = self.features_extractor(preprocess_obs(observations, self.observation_space, self.normalize_images))
        return th.cat([features, self.progress(progress_of(buffer, steps))], dim=1)


def progress_of(buffer: EpisodeBuffer, steps: np.ndarray | slice) -> th.Tensor:
    columns = [buffer.return_so_far[steps], buffer.elapsed[steps]]
    return th.from_numpy(np.stack(columns, axis=1, dtype=np.float32)).to(buffer.device)
