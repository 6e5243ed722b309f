"""Every tuning rule: what a setting left at `None` becomes. They look at sizes and spaces, never at an env's name."""

import math
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.utils import FloatSchedule
from stable_baselines3.common.vec_env import VecEnv

from sb3_risk.learning.state import Averages
from sb3_risk.rollouts.adapters import time_limit
from sb3_risk.rollouts.batched_env import array_dynamics
from sb3_risk.rollouts.buffer import EpisodeBuffer, step_bytes
from sb3_risk.rollouts.collector import BatchSize

#: The share of a run after which the entropy bonus and the barrier are gone.
EXPLORATION_SHARE = 0.8
#: The barrier's cost for a Gaussian whose mean is half the action range out of bounds.
OUT_OF_BOUNDS_COST = 300
#: The share of a run that the warm-up takes, when it blends and when it sweeps.
BLEND_SHARE, SWEEP_SHARE = 0.3, 0.7
#: The share of a sweep that is risk-neutral, and the number of policies that the rest of it compares.
NEUTRAL_PART, N_CANDIDATES = 0.15, 16
#: RiskPPO fits u to this many earlier episodes as well, or to this many batches' worth if that is fewer.
RECENT_EPISODES, RECENT_BATCHES = 4096, 7
#: Every algorithm pools enough episodes to have this many in a measure's tail.
TAIL_EPISODES = 4
#: The gains of a limit's controller.
PROPORTIONAL_GAIN, INTEGRAL_GAIN = 15, 80
#: Under limits, the share of training whose weights are averaged, and the share of the budget that judges them.
CLOSING_SHARE, JUDGING_SHARE = 0.1, 0.1
#: A default batch of large observations is cut to this size.
MOST_BATCH_BYTES = 2**29


class Arguments(NamedTuple):
    """What the user gave, the algorithm's `many_steps`, and whether the policy is of a stock class."""

    many_steps: bool = False
    stock: bool = True
    n_episodes: int | None = None
    n_steps: int | None = None
    learning_rate: Any = None
    ent_coef: Any = None
    gae_lambda: float | None = None
    vf_coef: float = 0.5
    max_grad_norm: float | None = None
    narrow_noise: bool = True
    batch_size: int | None = None
    n_epochs: int | None = None
    clip_range: Any = None
    target_kl: float | None = None


class UpdateSettings(NamedTuple):
    """Every value in use in one update. `log_std_drop` is how far below its start a Gaussian's `log_std` is capped."""

    learning_rate: float
    critic_learning_rate: float
    entropy_weight: float
    barrier_weight: float
    log_std_drop: float
    gae_lambda: float
    vf_coef: float
    max_grad_norm: float | None
    batch_size: int
    n_epochs: int
    clip_range: float
    target_kl: float | None

    def metrics(self) -> dict[str, float]:
        in_use = {f"settings/{name}": value for name, value in self._asdict().items() if value is not None}
        return in_use | {"train/learning_rate": self.learning_rate}


def default_budget(env: VecEnv, many_steps: bool, limited: bool) -> int:
    """Enough episodes for a precise gradient, within seconds on array dynamics and a few minutes on other envs."""
    if dynamics := array_dynamics(env):
        steps = np.clip(250_000 * dynamics.horizon, 3_000_000, 12_000_000 if many_steps else 5_000_000)
        # Continuous actions take longer to settle, and wide observations make each step dearer.
        steps *= 3 if isinstance(env.action_space, spaces.Box) else 1
        steps /= math.sqrt(max(1, spaces.flatdim(env.observation_space) / 16))
    else:
        steps = np.clip(3000 * (time_limit(env) or 0), 1_000_000, 3_000_000)
    # Settling on a bound takes more precision than settling on a peak, where the objective is flat.
    return int(steps) * (2 if limited else 1)


def default_estimate_rate(n_episodes: int) -> float:
    """For the two-timescale algorithms. An estimate from only a few episodes would be mostly noise."""
    return min(0.5, n_episodes / 16)


class Settings:
    """The plan of one call of `learn`, resolved from the user's arguments, the env and the budget.

    :param sweeps: whether the warm-up sweeps a tail's level
    """

    def __init__(self, given: Arguments, env: VecEnv, budget: int, limited: bool = False, sweeps: bool = False) -> None:
        self.given, self.budget, self.limited, self.sweeps = given, budget, limited, sweeps
        self.training_budget = max(1, budget - int(limited * JUDGING_SHARE * budget))
        self._arrays, self._continuous = bool(array_dynamics(env)), isinstance(env.action_space, spaces.Box)
        self.narrows = self._continuous and given.stock and given.narrow_noise
        if not given.many_steps:
            n_batches, self._rate, self._entropy, self._barrier = 800.0, 5e-3, 0.02, 0.01
        elif not self._arrays:
            n_batches, self._rate, self._entropy, self._barrier = 250.0, 3e-3, 0.01, 3e-3
        else:
            # A small batch is nearly all overhead here, so a short run takes fewer and bolder updates.
            # Those saturate the policy sooner, so the barrier grows with them.
            n_batches = float(np.clip(self.training_budget / 4096, 50, 400))
            self._rate = self._barrier = min(2e-2, 1.2 / n_batches)
            self._entropy = 0.01
        self.batch = self._batch_size(env, n_batches)

    def _batch_size(self, env: VecEnv, n_batches: float) -> BatchSize:
        n_episodes, n_steps = self.given.n_episodes, (self.given.n_steps or 0) * env.num_envs
        if n_episodes:
            return BatchSize(n_episodes, n_steps, n_steps, 1 if self._arrays else env.num_envs)
        if n_steps:
            # The margin makes a second round rare, so that the batch's size seldom depends on its own episodes.
            return BatchSize(2, math.ceil(1.05 * n_steps), n_steps, env.num_envs)
        # A short run gets small batches, not few.
        steps = int(np.clip(self.training_budget / n_batches, 256, 65_536))
        steps = min(steps, MOST_BATCH_BYTES // step_bytes(env.observation_space))
        return BatchSize(8, steps, steps // 2, env.num_envs, fixed=False)

    def for_update(
        self, buffer: EpisodeBuffer, progress: float, remaining: float, averages: Averages
    ) -> UpdateSettings:
        """`progress` runs from 0 to 1 over this call's training. `remaining` is SB3's, for the user's schedules."""
        given, twinned = self.given, buffer.twinned
        rate = self._rate * (1 - progress) * math.exp(-self._log_std_drop(progress, twinned) / 2)
        critic_rate = max(3e-3, self._rate / 2) * (1 - 0.9 * progress)
        if given.learning_rate is not None:
            rate = FloatSchedule(given.learning_rate)(remaining)
            # For a paper's algorithm it is the paper's η, which can be far too large for a critic.
            critic_rate = rate if given.many_steps else critic_rate
        entropy, barrier = self._bonus_weights(progress)
        if given.ent_coef is not None:
            entropy, barrier = FloatSchedule(given.ent_coef)(remaining), 0.0
        # Long episodes of a slow env are few, so each is used more. On short ones that would only fit their noise.
        dear = not self._arrays and buffer.mean_length > 50
        minibatch = min(128 * math.ceil(buffer.pos / (4 if given.many_steps else 2) / 128), 1024 if dear else 4096)
        gae_lambda = _gae_lambda(buffer, averages.kurtosis("return_spread", buffer.episode_returns))
        batch_end = min(1.0, progress + buffer.pos / self.training_budget / 2)
        return UpdateSettings(
            learning_rate=rate,
            critic_learning_rate=critic_rate,
            entropy_weight=entropy,
            barrier_weight=barrier,
            log_std_drop=self._log_std_drop(batch_end, twinned),
            gae_lambda=gae_lambda if given.gae_lambda is None else given.gae_lambda,
            vf_coef=given.vf_coef,
            max_grad_norm=given.max_grad_norm,
            batch_size=given.batch_size or minibatch,
            n_epochs=(given.n_epochs or (4 if dear else 2)) if given.many_steps else 1,
            # A narrow Gaussian leaves the usual range at the slightest move, and twins give a gradient to follow.
            clip_range=FloatSchedule(given.clip_range or (1.0 if twinned else 0.2))(remaining),
            # The clip alone does not hold a narrow Gaussian: one step too many, and its likelihood ratios explode.
            target_kl=given.target_kl or (0.03 if self._continuous else None),
        )

    def _bonus_weights(self, progress: float) -> tuple[float, float]:
        fade = 1 - progress / EXPLORATION_SHARE
        if self._continuous:
            return 0.0, self._barrier * max(0.0, fade)
        if fade < 0 and self.sweeps and not self.limited:
            # Above its tail CVaR has no gradient to remove what randomness is left, so entropy becomes a cost.
            return 12 * self._entropy * fade, 0.0
        return self._entropy * max(0.0, fade), self._barrier * max(0.0, fade)

    def _log_std_drop(self, progress: float, twinned: bool) -> float:
        """Without twins the signal fades with the noise, so the cap waits. The learning rate narrows with it."""
        return (3.0 * progress if twinned else 3.5 * progress**4) if self.narrows else 0.0


def _gae_lambda(buffer: EpisodeBuffer, kurtosis: float) -> float:
    """Credit reaches about a sixth of an episode before the critic takes over.

    Where rare losses dominate the returns, they dominate the critic's fit too. Its error on ordinary steps can then
    reverse an advantage, so credit reaches further.

    Twins leave so little noise that the critic's bias would outweigh it, so there credit reaches all the way.
    """
    if buffer.twinned:
        return 1.0 if buffer.mean_length <= 100 else 0.99
    return float(np.clip(1 - 1 / max(buffer.mean_length / 6, kurtosis / 25), 0.5, 0.97))
