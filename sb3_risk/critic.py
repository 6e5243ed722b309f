"""The critic of u(R): what utility an episode can expect from where it stands."""

from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.torch_layers import create_mlp
from torch import nn

from sb3_risk.buffer import EpisodeBuffer, chunks
from sb3_risk.perceptron import perceptron
from sb3_risk.policies import Standardize


class Critic(nn.Module):
    """The policy's value architecture, which here also sees the return so far and the elapsed time.

    u is not additive over steps, so the observation alone does not determine its expectation. No weight is shared
    with the policy, which lets the two train at the same time.
    """

    def __init__(self, policy: Any) -> None:
        super().__init__()
        self.observation_space, self.normalize_images = policy.observation_space, policy.normalize_images
        self.features_extractor = policy.make_features_extractor()
        self.progress = Standardize(2)
        widths = policy.net_arch.get("vf", []) if isinstance(policy.net_arch, dict) else policy.net_arch
        self.layers = nn.Sequential(*create_mlp(policy.features_dim + 2, 1, widths, policy.activation_fn))
        for layer in self.layers:
            policy.init_weights(layer, gain=0.1 if layer is self.layers[-1] else np.sqrt(2))
        self.to(policy.device).eval()
        self._network = perceptron(list(self.layers))
        self.optimizer = th.optim.Adam(self.parameters(), fused=True)

    def forward(self, buffer: EpisodeBuffer, steps: np.ndarray | slice) -> th.Tensor:
        observations = buffer.tensors(buffer.observations, steps)
        features = self.features_extractor(preprocess_obs(observations, self.observation_space, self.normalize_images))
        return self._network(th.cat([features, self.progress(progress_of(buffer, steps))], dim=1))[:, 0]

    def predict(self, buffer: EpisodeBuffer) -> np.ndarray:
        with th.no_grad():
            return th.cat([self(buffer, chunk) for chunk in chunks(buffer.pos)]).cpu().numpy()

    def fit(self, buffer: EpisodeBuffer, targets: np.ndarray, minibatches: list[np.ndarray], weight: float) -> None:
        for steps in minibatches:
            loss = weight * nn.functional.mse_loss(self(buffer, steps), buffer.tensors(targets, steps))
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()


def progress_of(buffer: EpisodeBuffer, steps: np.ndarray | slice) -> th.Tensor:
    columns = [buffer.return_so_far[steps], buffer.elapsed[steps]]
    return th.from_numpy(np.stack(columns, axis=1, dtype=np.float32)).to(buffer.device)
