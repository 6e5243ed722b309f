"""Measures the distribution of a policy's returns."""

import copy
import inspect
import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch as th
from sb3_contrib.common.maskable.utils import get_action_masks, is_masking_supported
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_risk.actor import Actor, make_actor
from sb3_risk.algorithms.collecting import EpisodeCollector
from sb3_risk.batched_env import array_dynamics
from sb3_risk.env_setup import AnyEnv, as_vec_env, share_an_env
from sb3_risk.play import Choice, Rows, Step, check_finite, play_arrays, play_vec_env, select
from sb3_risk.report import RiskReport
from sb3_risk.threads import threads_for
from sb3_risk_envs.checks import check_count, check_number
from sb3_risk_envs.dynamics import MAX_HORIZON, Dynamics

MAX_EPISODES = 100_000_000
LANES = 4096


def evaluate_risk(
    model: Any,
    env: AnyEnv,
    n_episodes: int = 10_000,
    *,
    deterministic: bool = False,
    gamma: float | None = None,
    seed: int | None = None,
    batched: bool | None = None,
    name: str | None = None,
    max_episode_steps: int = MAX_HORIZON,
) -> RiskReport:
    """Play `n_episodes` and report on their returns. The random streams of a training run are left as they were.

    :param model: an SB3 or sb3-contrib model or policy, or a function from an observation to an action
    :param env: an env, a `VecEnv` or an id. Each of its lanes plays a fixed share of the episodes.
    :param deterministic: whether to take the likeliest action. By default actions are sampled, as in training.
    :param gamma: the discount in the return. By default 1, or the model's own if it optimises the episode return.
    :param batched: whether a function takes a batch of observations, which is far faster. The default is False,
        except for the baseline policies of `sb3_risk_envs`.
    :param name: the report's label in tables and plots
    """
    check_count("n_episodes", n_episodes, at_most=MAX_EPISODES)
    gamma = (model.gamma if isinstance(model, EpisodeCollector) else 1.0) if gamma is None else gamma
    check_number("gamma", gamma, at_least=0, at_most=1)
    vec_env, rng = as_vec_env(env, monitor_wrapper=False), np.random.default_rng(seed)
    player = _Player(model, vec_env, deterministic, batched, rng)
    policy = getattr(model, "policy", model)

    # The spare last slot takes the steps of idle lanes.
    returns, sums, squares, lengths = np.zeros((4, n_episodes + 1))
    with _own_random_streams(rng), threads_for(policy if isinstance(policy, th.nn.Module) else None):
        for first, step in _steps(player, vec_env, n_episodes, rng, max_episode_steps):
            episodes = step.episodes + first
            returns[episodes] += step.rewards if gamma == 1 else step.rewards * gamma ** lengths[episodes]
            sums[episodes] += step.rewards
            squares[episodes] += step.rewards**2
            lengths[episodes] += 1
    check_finite("reward", returns[:-1])
    if isinstance(env, str):
        vec_env.close()
    reward_mean = sums[:-1].sum() / lengths[:-1].sum()
    return RiskReport(
        returns[:-1],
        name=name or getattr(model, "__name__", type(model).__name__),
        deterministic=deterministic if hasattr(model, "predict") else None,
        lengths=lengths[:-1].astype(int),
        reward_moments=(reward_mean, squares[:-1].sum() / lengths[:-1].sum() - reward_mean**2),
    )


class _Player:
    """Gives every kind of model the same interface: a batch of observations in, a batch of actions out."""

    def __init__(self, model: Any, env: VecEnv, deterministic: bool, batched: bool | None, rng: Any) -> None:
        self.model, self._env, self._deterministic, self._rng = model, env, deterministic, rng
        owner = getattr(model.func if isinstance(model, partial) else model, "__self__", None)
        self._batched = isinstance(owner, Dynamics) if batched is None else batched
        self._actor: Actor | None = None
        self._normalizer, self._masked = None, False
        self._state: Any = None
        self.episode_starts = np.ones(env.num_envs, bool)
        self.recurrent = hasattr(getattr(model, "policy", model), "lstm_actor")
        if hasattr(model, "predict"):
            self._masked = "action_masks" in inspect.signature(getattr(model, "policy", model).predict).parameters
            self._masked = self._masked and is_masking_supported(env)
        elif not callable(model):
            raise TypeError(f"model must have a predict method or be a function of the observation, got {model!r}")
        if isinstance(model, BaseAlgorithm):
            if model.observation_space.shape != env.observation_space.shape:
                raise ValueError(f"The model observes {model.observation_space}, but env gives {env.observation_space}")
            self._normalizer = None if unwrap_vec_normalize(env) else model.get_vec_normalize_env()
            stock_predict = type(model).predict in (BaseAlgorithm.predict, EpisodeCollector.predict)
            if stock_predict and not deterministic and type(actor := make_actor(model.policy)) is not Actor:
                model.policy.set_training_mode(False)
                self._actor = actor

    def __call__(self, observations: Rows) -> Choice:
        if self._normalizer is not None:
            observations = self._normalizer.normalize_obs(observations)
        if self._actor is not None:
            return self._actor.sample(observations, self._rng)
        n_lanes = len(next(iter(observations.values())) if isinstance(observations, dict) else observations)
        if hasattr(self.model, "predict"):
            return Choice(self._predict(observations))
        if self._batched:
            actions = np.asarray(self.model(observations))
        else:
            actions = np.array([self.model(select(observations, lane)) for lane in range(n_lanes)])
        if dynamics := array_dynamics(self._env):
            return Choice(dynamics.checked(actions, n_lanes))
        return Choice(actions.reshape(n_lanes, *self._env.action_space.shape))  # type: ignore[misc]

    def _predict(self, observations: Rows) -> np.ndarray:
        extra: dict[str, Any] = {"action_masks": get_action_masks(self._env)} if self._masked else {}
        if self.recurrent:
            extra |= {"state": self._state, "episode_start": self.episode_starts}
        actions, self._state = self.model.predict(observations, deterministic=self._deterministic, **extra)
        return actions


def _steps(
    player: _Player, env: VecEnv, n_episodes: int, rng: np.random.Generator, max_episode_steps: int
) -> Iterator[tuple[int, Step]]:
    """Each step, with the number that its episodes are counted from."""
    dynamics = array_dynamics(env)
    if dynamics and not player.recurrent:
        # Apart from the policy's stream, so that policies under one seed meet the same luck.
        env_rng = rng.spawn(1)[0]
        for first in range(0, n_episodes, LANES):
            for step in play_arrays(dynamics, player, min(LANES, n_episodes - first), env_rng):
                yield first, step
        return
    with _borrowed(env, player.model):
        env.seed(int(rng.integers(2**31)))
        for step in play_vec_env(env, player, env.reset(), n_episodes, max_episode_steps):
            player.episode_starts = step.dones
            yield 0, step


@contextmanager
def _own_random_streams(rng: np.random.Generator) -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with th.random.fork_rng(devices=range(th.cuda.device_count() if th.cuda.is_initialized() else 0)):
            seed = int(rng.integers(2**31))
            random.seed(seed)
            np.random.seed(seed)
            th.manual_seed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def _borrowed(env: VecEnv, model: Any) -> Iterator[None]:
    """Freeze the env's normalisation and, if the model trains on it, put its random streams back afterwards."""
    shared = getattr(model, "env", None) is not None and share_an_env(env, model.env)
    if shared and getattr(model, "collecting", False):
        raise ValueError("The model is in the middle of an episode on this env. Evaluate on an env of its own.")
    streams = copy.deepcopy(env.get_attr("np_random")) if shared else []
    pending_seeds = list(env.unwrapped._seeds)
    normalizer = unwrap_vec_normalize(env)
    training = normalizer is not None and normalizer.training
    if normalizer is not None:
        normalizer.training = False
    try:
        yield
    finally:
        if normalizer is not None:
            normalizer.training = training
        env.unwrapped._seeds = pending_seeds
        for lane, stream in enumerate(streams):
            env.set_attr("np_random", stream, lane)
        if shared and isinstance(model, EpisodeCollector):
            model._last_obs = None
