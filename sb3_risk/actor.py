"""Samples and scores actions under a policy, leaving its value network out."""

import math
from collections.abc import Callable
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

from sb3_risk.passes import Passes, Steps
from sb3_risk.perceptron import add_gradient, make_layers
from sb3_risk.policies import ScaledGaussianPolicy, centre_and_half_range, numpy_features
from sb3_risk.rollouts.buffer import EpisodeBuffer
from sb3_risk.rollouts.play import Choice, Rows

CPU = th.device("cpu")
LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2

OUT_OF_BOUNDS_COST = 300


class Scores(NamedTuple):
    """Per step, log π(a|s) and the entropy of π(·|s).

    `backward(factors, entropy_weight, barrier_weight)` adds to the policy's `grad` the gradient of

        Σ over the steps of  factor·log π + entropy_weight·entropy + barrier_weight·barrier

    The barrier falls steeply as the policy saturates. It is the mean of log π over all actions or, for a Gaussian, a
    penalty on a mean outside the bounds, where every sample is clipped alike and no other gradient leads back.
    """

    log_probs: np.ndarray
    entropy: np.ndarray
    backward: Callable[[np.ndarray, float, float], None]


class Actor:
    """Works with any actor-critic policy, through its `get_distribution` and autograd."""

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

    def take_batch(self, buffer: EpisodeBuffer) -> None:
        """Get ready to score this batch's steps. The scaling of observations must stay as it is meanwhile."""
        self.buffer = buffer

    def n_rows(self, n_steps: int) -> int:
        """How many rows go through the network to score this many steps."""
        return n_steps

    def score(self, steps: Steps) -> Scores:
        buffer = self.buffer
        columns = (buffer.observations, buffer.action_masks, buffer.actions)
        observations, masks, actions = (buffer.tensors(rows, steps) for rows in columns)
        distribution = self._distribution(observations, masks)
        actions = actions if isinstance(self.space, spaces.Discrete) else actions.flatten(1).float()
        log_probs, entropy = distribution.log_prob(actions), distribution.entropy()
        entropy = -log_probs if entropy is None else entropy
        parts = getattr(distribution, "distributions", None) or distribution.distribution

        def backward(factors: np.ndarray, entropy_weight: float, barrier_weight: float) -> None:
            terms = th.from_numpy(factors).to(log_probs) * log_probs + entropy_weight * entropy
            if barrier_weight:
                terms = terms + barrier_weight * sum(map(self._barrier, parts if isinstance(parts, list) else [parts]))
            terms.sum().backward()

        return Scores(log_probs.detach().cpu().numpy(), entropy.detach().cpu().numpy(), backward)

    def _barrier(self, part: th.distributions.Distribution) -> th.Tensor | float:
        if isinstance(part, th.distributions.Bernoulli):
            return (th.nn.functional.logsigmoid(part.logits) - part.logits / 2).sum(1)
        if isinstance(part, th.distributions.Categorical):
            allowed = getattr(part, "masks", None)
            return part.logits.mean(1) if allowed is None else (part.logits * allowed).sum(1) / allowed.sum(1)
        if isinstance(part, th.distributions.Normal):
            centre, half_range = (part.mean.new_tensor(values) for values in centre_and_half_range(self.space))
            return -OUT_OF_BOUNDS_COST * (((part.mean - centre) / half_range).abs() - 1).relu().square().sum(1)
        return 0.0

    def _distribution(self, observations: Rows, masks: Any) -> Any:
        return self.policy.get_distribution(observations, *([] if masks is None else [masks]))


class _StockActor(Actor):
    """For SB3's stock policy on the CPU, where a torch distribution and its autograd cost more than the network."""

    def __init__(self, policy: Any) -> None:
        super().__init__(policy)
        self._layers = make_layers([*policy.mlp_extractor.policy_net, policy.action_net])
        self._numpy_features = numpy_features(policy)

    def take_batch(self, buffer: EpisodeBuffer) -> None:
        super().take_batch(buffer)
        # Holding `self` here would make a cycle, and keep each batch's features until the garbage collector came.
        policy = self.policy

        def features_at(steps: Steps) -> th.Tensor:
            return _features(policy, buffer.tensors(buffer.observations, steps))

        self._passes = Passes(self._layers, policy.pi_features_extractor, features_at, buffer.pos)

    def n_rows(self, n_steps: int) -> int:
        return self._passes.n_rows(n_steps)

    def _outputs(self, observations: Rows) -> np.ndarray:
        if self._numpy_features:
            return self._layers.predict(self._numpy_features(observations))
        with th.no_grad():
            return self._layers.predict(_features(self.policy, obs_as_tensor(observations, CPU)).numpy())


class CategoricalActor(_StockActor):
    # Logits are laid out as (action, lane): reductions over a short last axis are slow.

    def sample(self, observations: Rows, rng: np.random.Generator, masks: np.ndarray | None = None) -> Choice:
        logits = self._outputs(observations).T.copy()
        logits -= logits.max(0)
        cumulative = np.exp(logits).cumsum(0)
        total = cumulative[-1]
        actions = (cumulative < rng.random(len(total)) * total).sum(0)
        return Choice(actions, logits[actions, np.arange(len(total))] - np.log(total))

    def score(self, steps: Steps) -> Scores:
        outputs, backward_from_logits = self._passes.forward(steps)
        log_all = outputs.T.copy()
        log_all -= log_all.max(0)
        log_all -= np.log(np.exp(log_all).sum(0))
        probs, taken = np.exp(log_all), self.buffer.actions[steps] == np.arange(len(log_all))[:, None]
        entropy = -(probs * log_all).sum(0)

        def backward(factors: np.ndarray, entropy_weight: float, barrier_weight: float) -> None:
            by_softmax = probs * (factors + barrier_weight + entropy_weight * (log_all + entropy))
            backward_from_logits((taken * factors + barrier_weight / len(probs) - by_softmax).T)

        return Scores((taken * log_all).sum(0), entropy, backward)


class GaussianActor(_StockActor):
    def __init__(self, policy: ScaledGaussianPolicy) -> None:
        super().__init__(policy)
        self._arrays = policy.centre.numpy(), policy.half_range.numpy(), policy.log_std.detach().numpy()
        self._log_unit = float((policy.half_range.log() + LOG_ROOT_TWO_PI).sum())

    def sample(self, observations: Rows, rng: np.random.Generator, masks: np.ndarray | None = None) -> Choice:
        means, (centre, unit, log_std) = self._outputs(observations), self._arrays
        noise = rng.standard_normal(means.shape, np.float32)
        actions = centre + unit * (means + np.exp(log_std) * noise)
        log_probs = (-0.5 * noise * noise - log_std).sum(1) - self._log_unit
        return Choice(actions.reshape(-1, *self.space.shape).astype(self.space.dtype, copy=False), log_probs)

    def score(self, steps: Steps) -> Scores:
        (means, backward_from_means), (centre, unit, log_std) = self._passes.forward(steps), self._arrays
        actions, inverse_std = self.buffer.actions[steps].reshape(means.shape).astype(np.float32), np.exp(-log_std)
        noise = ((actions - centre) / unit - means) * inverse_std
        squares, normaliser = noise * noise, log_std.sum() + self._log_unit

        def backward(factors: np.ndarray, entropy_weight: float, barrier_weight: float) -> None:
            by_bounds = (2 * OUT_OF_BOUNDS_COST * barrier_weight) * (means - means.clip(-1, 1))
            backward_from_means(factors[:, None] * noise * inverse_std - by_bounds)
            by_log_std = np.einsum("s,sa->a", factors, squares - 1) + entropy_weight * len(factors)
            add_gradient(self.policy.log_std, th.from_numpy(by_log_std))

        entropy = np.full(len(means), normaliser + len(log_std) / 2)
        return Scores(-0.5 * np.einsum("sa->s", squares) - normaliser, entropy, backward)


def make_actor(policy: Any) -> Actor:
    """The fastest actor that is exact for this policy."""
    if policy.device.type == "cpu":
        if type(policy) is ScaledGaussianPolicy:
            return GaussianActor(policy)
        stock = type(policy) in (ActorCriticPolicy, ActorCriticCnnPolicy, MultiInputActorCriticPolicy)
        if stock and isinstance(policy.action_space, spaces.Discrete):
            return CategoricalActor(policy)
    return Actor(policy)


def _features(policy: Any, observations: Rows) -> th.Tensor:
    return BaseModel.extract_features(policy, observations, policy.pi_features_extractor)
