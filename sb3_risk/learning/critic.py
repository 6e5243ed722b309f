"""The critic of u(R): what utility an episode can expect from where it stands."""

from functools import partial
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.torch_layers import FlattenExtractor, create_mlp
from torch import nn

from sb3_risk import optimizers
from sb3_risk.passes import Passes, Steps
from sb3_risk.perceptron import make_layers
from sb3_risk.policies import Standardize, StandardizingExtractor
from sb3_risk.rollouts.buffer import EpisodeBuffer, chunks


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

    def take_batch(self, buffer: EpisodeBuffer) -> np.ndarray:
        """Get ready to fit this batch, and return the value of each of its steps."""
        layers, inputs_of = make_layers(list(self.layers)), partial(self._inputs, buffer)
        self._passes = Passes(layers, self.features_extractor, inputs_of, buffer.pos)
        with th.no_grad():
            return np.concatenate([self._passes.forward(chunk)[0][:, 0] for chunk in chunks(buffer.pos)])

    def fit(self, targets: np.ndarray, minibatches: list[np.ndarray], weight: float) -> None:
        """Least squares on the batch last taken."""
        for steps in minibatches:
            values, backward = self._passes.forward(steps)
            optimizers.zero_grad(self.optimizer)
            backward((values - targets[steps][:, None]) * (2 * weight / len(steps)))
            optimizers.step(self.optimizer)

    def _inputs(self, buffer: EpisodeBuffer, steps: Steps) -> th.Tensor:
        observations = buffer.tensors(buffer.observations, steps)
        features = self.features_extractor(preprocess_obs(observations, self.observation_space, self.normalize_images))
        return th.cat([features, self.progress(progress_of(buffer, steps))], dim=1)


def progress_of(buffer: EpisodeBuffer, steps: Steps) -> th.Tensor:
    columns = [buffer.return_so_far[steps], buffer.elapsed[steps]]
    return th.from_numpy(np.stack(columns, axis=1, dtype=np.float32)).to(buffer.device)
