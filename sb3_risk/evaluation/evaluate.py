"""Measures the distribution of a policy's returns."""

import copy
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecTransposeImage, unwrap_vec_normalize

from sb3_risk.algorithms.collecting import EpisodeCollector
from sb3_risk.evaluation.players import ModelPlayer, Player
from sb3_risk.evaluation.report import RiskReport
from sb3_risk.rollouts.batched_env import array_dynamics
from sb3_risk.rollouts.env_setup import AnyEnv, as_vec_env, check_real_rewards, share_an_env
from sb3_risk.rollouts.play import Step, can_rest_lanes, check_finite, play_arrays, play_vec_env
from sb3_risk.threads import threads_for
from sb3_risk_envs.checks import check_count, check_number
from sb3_risk_envs.dynamics import MAX_HORIZON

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
    check_real_rewards(vec_env)
    if hasattr(model, "predict"):
        player: Player = ModelPlayer(model, vec_env, deterministic, rng)
    elif callable(model) and getattr(model, "__name__", None) != "predict":
        # SB3 puts an image's channels first for its own networks. A function expects what the env gives.
        vec_env = vec_env.venv if isinstance(vec_env, VecTransposeImage) and vec_env is not env else vec_env
        player = Player(model, vec_env, batched)
    else:
        raise TypeError(f"Pass a model itself, or a function from an observation to an action, not {model!r}")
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
        gamma=gamma,
        lengths=lengths[:-1].astype(int),
        reward_moments=(reward_mean, squares[:-1].sum() / lengths[:-1].sum() - reward_mean**2),
    )


def _steps(
    player: Player, env: VecEnv, n_episodes: int, rng: np.random.Generator, max_episode_steps: int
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
        for step in play_vec_env(env, player, env.reset(), n_episodes, max_episode_steps, can_rest_lanes(env)):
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
    """Hold the env's normalisation at the model's and, if the model trains on it, put its random streams back."""
    shared = getattr(model, "env", None) is not None and share_an_env(env, model.env)
    if shared and getattr(model, "collecting", False):
        raise ValueError("The model is in the middle of an episode on this env. Evaluate on an env of its own.")
    streams = copy.deepcopy(env.get_attr("np_random")) if shared else []
    pending_seeds = list(env.unwrapped._seeds)
    normalizer = unwrap_vec_normalize(env)
    settings = dict(vars(normalizer)) if normalizer else {}
    if normalizer is not None:
        normalizer.training = False
        trained = model.get_vec_normalize_env() if isinstance(model, BaseAlgorithm) else None
        if trained is not None and trained.norm_obs:
            normalizer.obs_rms = trained.obs_rms
    try:
        yield
    finally:
        if shared and isinstance(model, EpisodeCollector):
            model._last_obs = None
        elif shared:
            # Its next rollout would otherwise continue from an observation that is long gone.
            model._last_obs, model._last_episode_starts = model.env.reset(), np.ones(env.num_envs, bool)
        if normalizer is not None:
            vars(normalizer).update({name: settings[name] for name in ("training", "obs_rms") if name in settings})
        env.unwrapped._seeds = pending_seeds
        for lane, stream in enumerate(streams):
            env.set_attr("np_random", stream, lane)
