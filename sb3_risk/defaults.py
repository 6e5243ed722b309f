"""The rules behind every setting that defaults to `None`. They look at sizes and spaces, never at an env's name."""

import math
from typing import NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv

from sb3_risk.products import ROW_BLOCK
from sb3_risk.rollouts.batched_env import array_dynamics

#: The share of a run after which the entropy bonus and the barrier are gone.
EXPLORATION_SHARE = 0.8


class Pace(NamedTuple):
    """How many batches a run has, and where its learning rate, entropy bonus and barrier start."""

    n_batches: float
    learning_rate: float
    entropy: float
    barrier: float


GRADIENT_PACE = Pace(800, 5e-3, 0.02, 0.01)


def total_timesteps(env: VecEnv, most: int) -> int:
    """Enough episodes for a precise gradient, within seconds on array dynamics and a few minutes on other envs."""
    dynamics = array_dynamics(env)
    if dynamics is None:
        spec = env.get_attr("spec", 0)[0] if env.has_attr("spec") else None
        return int(np.clip(3000 * (getattr(spec, "max_episode_steps", None) or 0), 1_000_000, 3_000_000))
    steps = np.clip(250_000 * dynamics.horizon, 3_000_000, most)
    # Continuous actions take longer to settle, and wide observations make each step dearer.
    continuous = 3 if isinstance(env.action_space, spaces.Box) else 1
    return int(steps * continuous / math.sqrt(max(1, spaces.flatdim(env.observation_space) / 16)))


def batch(budget: int, n_batches: float, least_episodes: int) -> tuple[int, int]:
    """The episodes and the steps that a batch should at least hold. A short run gets small batches, not few."""
    return max(8, 4 * least_episodes), int(np.clip(budget / n_batches, 256, 65_536))


def ppo_pace(env: VecEnv, budget: int) -> Pace:
    """On array dynamics a small batch is nearly all overhead, so a short run takes fewer and bolder updates.

    Bolder updates saturate the policy sooner, so the barrier grows with them.
    """
    if array_dynamics(env) is None:
        return Pace(250, 3e-3, 0.01, 3e-3)
    n_batches = float(np.clip(budget / 4096, 50, 400))
    learning_rate = min(2e-2, 1.2 / n_batches)
    return Pace(n_batches, learning_rate, 0.01, barrier=learning_rate)


def n_epochs(env: VecEnv, mean_episode_length: float) -> int:
    return 4 if _is_dear(env, mean_episode_length) else 2


def minibatch_size(env: VecEnv, mean_episode_length: float, n_steps: int, n_minibatches: int) -> int:
    most = 1024 if _is_dear(env, mean_episode_length) else 4096
    return min(ROW_BLOCK * math.ceil(n_steps / n_minibatches / ROW_BLOCK), most)


def _is_dear(env: VecEnv, mean_episode_length: float) -> bool:
    """Long episodes of a slow env are few, so each is used more. On short ones that would only fit their noise."""
    return array_dynamics(env) is None and mean_episode_length > 50


def gae_lambda(mean_episode_length: float, kurtosis: float, twinned: bool) -> float:
    """Credit reaches about a sixth of an episode before the critic takes over.

    Where rare losses dominate the returns, they dominate the critic's fit too. Its error on ordinary steps can then
    reverse an advantage, so credit reaches further.

    Twins leave so little noise that the critic's bias would outweigh it, so there credit reaches all the way.
    """
    if twinned:
        return 1.0 if mean_episode_length <= 100 else 0.99
    reach = max(mean_episode_length / 6, kurtosis / 25)
    return float(np.clip(1 - 1 / reach, 0.5, 0.97))


def clip_range(twinned: bool) -> float:
    """A narrow Gaussian leaves PPO's usual range at the slightest move, and twins give a gradient worth following."""
    return 1.0 if twinned else 0.2


def target_kl(action_space: spaces.Space) -> float | None:
    """The clip alone does not hold a narrow Gaussian: one step too many, and its likelihood ratios explode."""
    return 0.03 if isinstance(action_space, spaces.Box) else None


def learning_rate_decay(progress: float, action_space: spaces.Space, twinned: bool) -> float:
    """A Gaussian's steps shrink with its noise. Otherwise its mean would wander by chance as its signal faded."""
    narrowing = log_std_drop(progress, twinned) if isinstance(action_space, spaces.Box) else 0
    return (1 - progress) * math.exp(-narrowing / 2)


def critic_learning_rate(progress: float, pace: Pace) -> float:
    return max(3e-3, pace.learning_rate / 2) * (1 - 0.9 * progress)


def log_std_drop(progress: float, twinned: bool) -> float:
    """How far below its start a Gaussian's `log_std` is capped. Without twins the signal fades with it, so it waits."""
    return 3.0 * progress if twinned else 3.5 * progress**4
