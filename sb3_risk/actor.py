"""Samples and scores actions under a policy, leaving its value network out."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import (
    ActorCriticCnnPolicy,
    ActorCriticPolicy,
    BaseModel,
    MultiInputActorCriticPolicy,
)
from stable_baselines3.common.utils import obs_as_tensor

from sb3_risk.buffer import Batch
from sb3_risk.perceptron import numpy_perceptron, perceptron
from sb3_risk.play import Choice, Rows
from sb3_risk.policies import ScaledGaussianPolicy, centre_and_half_range, numpy_features

CPU = th.device("cpu")
LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2

# With more, NumPy's BLAS would start threads of its own.
FEW_LANES = 60


class Scores(NamedTuple):
    """Per step: log π(a|s), the entropy of π(·|s), and a barrier that falls steeply as the policy saturates.

    The barrier is the mean of log π over all actions or, for a Gaussian, a penalty on a mean outside the bounds.
    """

    log_probs: th.Tensor
    entropy: th.Tensor
    barrier: th.Tensor


class Actor:
    """Works with any actor-critic policy, through its `get_distribution`."""

    def __init__(self, policy: Any) -> None:
        self.policy = policy
        self.space = policy.action_space

    def sample(self, observations: Rows, rng: np.random.Generator, masks: np.ndarray | None = None) -> Choice:
        with th.no_grad():
            distribution = self._distribution(obs_as_tensor(observations, self.policy.device), masks)
            actions = distribution.sample()
            log_probs = distribution.log_prob(actions)
        shaped = actions.cpu().numpy().reshape(-1, *self.space.shape).astype(self.space.dtype)
        return Choice(shaped, log_probs.cpu().numpy(), masks)

    def score(self, batch: Batch) -> Scores:
        distribution = self._distribution(batch.observations, batch.masks)
        actions = batch.actions if isinstance(self.space, spaces.Discrete) else batch.actions.flatten(1).float()
        log_probs, entropy = distribution.log_prob(actions), distribution.entropy()
        parts = getattr(distribution, "distributions", None) or distribution.distribution
        barrier = th.zeros_like(log_probs) + sum(map(self._barrier, parts if isinstance(parts, list) else [parts]))
        return Scores(log_probs, -log_probs if entropy is None else entropy, barrier)

    def _barrier(self, part: th.distributions.Distribution) -> th.Tensor | float:
        if isinstance(part, th.distributions.Bernoulli):
            return (th.nn.functional.logsigmoid(part.logits) - part.logits / 2).sum(1)
        if isinstance(part, th.distributions.Categorical):
            allowed = getattr(part, "masks", None)
            return part.logits.mean(1) if allowed is None else (part.logits * allowed).sum(1) / allowed.sum(1)
        if isinstance(part, th.distributions.Normal):
            centre, half_range = (part.mean.new_tensor(values) for values in centre_and_half_range(self.space))
            return _out_of_bounds_barrier((part.mean - centre) / half_range)
        return 0.0

    def _distribution(self, observations: Rows, masks: Any) -> Any:
        return self.policy.get_distribution(observations, *([] if masks is None else [masks]))


class _StockActor(Actor):
    """For SB3's stock policy on the CPU, where building a torch distribution costs more than the network does."""

    def __init__(self, policy: Any) -> None:
        super().__init__(policy)
        layers = [*policy.mlp_extractor.policy_net, policy.action_net]
        self._network = perceptron(layers)
        self._numpy_features, self._numpy_network = numpy_features(policy), numpy_perceptron(layers)

    def _outputs(self, observations: Rows) -> th.Tensor:
        return self._network(BaseModel.extract_features(self.policy, observations, self.policy.pi_features_extractor))

    def _outputs_for_sampling(self, observations: Rows) -> np.ndarray:
        if self._numpy_features and self._numpy_network and len(observations) <= FEW_LANES:
            return self._numpy_network(self._numpy_features(observations))
        with th.no_grad():
            return self._outputs(obs_as_tensor(observations, CPU)).numpy()


class CategoricalActor(_StockActor):
    # Logits are laid out as (action, lane): reductions over a short last axis are slow.

    def sample(self, observations: Rows, rng: np.random.Generator, masks: np.ndarray | None = None) -> Choice:
        logits = self._outputs_for_sampling(observations).T.copy()
        logits -= logits.max(0)
        cumulative = np.exp(logits).cumsum(0)
        total = cumulative[-1]
        actions = (cumulative < rng.random(len(total)) * total).sum(0)
        return Choice(actions, logits[actions, np.arange(len(total))] - np.log(total))

    def score(self, batch: Batch) -> Scores:
        log_all = self._outputs(batch.observations).T.log_softmax(0)
        return Scores(log_all.gather(0, batch.actions[None])[0], -(log_all.exp() * log_all).sum(0), log_all.mean(0))


class GaussianActor(_StockActor):
    def __init__(self, policy: ScaledGaussianPolicy) -> None:
        super().__init__(policy)
        self._centre, self._unit = policy.centre, policy.half_range
        self._arrays = self._centre.numpy(), self._unit.numpy(), policy.log_std.detach().numpy()
        self._log_unit = float((self._unit.log() + LOG_ROOT_TWO_PI).sum())

    def sample(self, observations: Rows, rng: np.random.Generator, masks: np.ndarray | None = None) -> Choice:
        means, (centre, unit, log_std) = self._outputs_for_sampling(observations), self._arrays
        noise = rng.standard_normal(means.shape, np.float32)
        actions = centre + unit * (means + np.exp(log_std) * noise)
        log_probs = (-0.5 * noise * noise - log_std).sum(1) - self._log_unit
        return Choice(actions.reshape(-1, *self.space.shape).astype(self.space.dtype, copy=False), log_probs)

    def score(self, batch: Batch) -> Scores:
        means, log_std = self._outputs(batch.observations), self.policy.log_std
        offsets = (batch.actions.flatten(1).float() - self._centre) / self._unit - means
        normaliser = log_std.sum() + self._log_unit
        log_probs = offsets.square() @ (-0.5 * (-2 * log_std).exp()) - normaliser
        return Scores(log_probs, (normaliser + len(log_std) / 2).expand_as(log_probs), _out_of_bounds_barrier(means))


def make_actor(policy: Any) -> Actor:
    """The fastest actor that is exact for this policy."""
    if policy.device.type == "cpu":
        if type(policy) is ScaledGaussianPolicy:
            return GaussianActor(policy)
        stock = type(policy) in (ActorCriticPolicy, ActorCriticCnnPolicy, MultiInputActorCriticPolicy)
        if stock and isinstance(policy.action_space, spaces.Discrete):
            return CategoricalActor(policy)
    return Actor(policy)


def _out_of_bounds_barrier(means: th.Tensor) -> th.Tensor:
    """For means in half-ranges from the centre. Out there every sample is clipped alike, so no gradient leads back."""
    return -30 * (means.abs() - 1).relu().square().sum(1)
