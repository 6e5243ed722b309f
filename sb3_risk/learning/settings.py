"""The tuned numbers, and what a setting left at `None` becomes. No rule of learning looks at how an env is written."""

import math
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.utils import FloatSchedule
from stable_baselines3.common.vec_env import VecEnv

from sb3_risk.policies import choice_sizes
from sb3_risk.rollouts.adapters import time_limit
from sb3_risk.rollouts.batched_env import array_dynamics
from sb3_risk.rollouts.buffer import EpisodeBuffer, step_bytes
from sb3_risk.rollouts.collector import BatchSize

#: Batches in a run, and the learning rate: for many steps on a batch, and for one or a few.
MANY_STEPS_PACE, FEW_STEPS_PACE = (250, 3e-3), (800, 5e-3)
#: Under the first, a batch of long episodes is all noise. Over the second, more updates pay better.
BATCH_STEPS = 2048, 16_384
#: A short run gets smaller batches, down to these steps, so as to have this many.
FEWEST_STEPS, FEWEST_BATCHES = 256, 50
#: Few enough that 100,000 steps of 1,000-step episodes still give 25 updates.
FEWEST_EPISODES = 4
#: Larger minibatches no longer fit the cache.
N_MINIBATCHES, LARGEST_MINIBATCH = 4, 4096
#: A batch of fewer episodes gets smaller minibatches and more epochs, or the critic lags behind the policy.
#: With more episodes, those further steps would only fit the batch's luck.
MANY_EPISODES = 100
#: The clip, and the divergence that the learning rate is cut to hold on each batch, as a narrow Gaussian needs.
CLIP_RANGE, TARGET_KL = 0.3, 0.03
#: Where twins make a gradient k times less noisy, it goes k times as far, up to this.
WIDEST_REACH = 4

#: The share of a run that searches: without limits, and with them, whose multipliers need the rest to settle.
SEARCH_SHARE = 0.9, 0.6
#: The blur at its start, in standard deviations: this, plus the second over the batch's episodes.
BLUR, FEW_EPISODES = 0.5, 40
#: The search takes its whole share only if this share of the episodes tie, or if few episodes widen the blur.
MANY_TIES = 0.1
#: How far the returns that u is fitted to are at first drawn in towards their mean.
DRAW_IN = 0.75
#: For this share of the search the mean is blended in, or a variance penalty would steer clear of a distant goal.
BLEND_SHARE = 1 / 3

#: Entropy's weight, in typical advantages: from nearly uniform play to below any signal that a run can resolve.
HOTTEST, COLDEST = 1.25, 0.0025
#: How fast that weight's logarithm falls for each share of entropy above its ceiling, and at most, on a batch.
COOLING_GAIN, FASTEST_COOLING = 3, 0.3
#: A Gaussian's entropy has no maximum, so it gets only this share of the weight.
GAUSSIAN_SHARE = 0.2
#: The learning rate of `log_std`, which has several nats to travel while the mean's own rate is being cut.
NOISE_RATE = 0.015
#: How far below its start `log_std` is capped, over a run. Noise is the signal, so most of it stays until the end.
NOISE_CAP = (0, 0.95, 1), (-0.5, 1.4, 6.5)
#: How far `log_std` may fall below that cap. One far narrower action would set the learning rate for them all.
NOISE_BAND = 2
#: At first a Gaussian's noise lasts this share of an episode. Fresh noise at each of many steps averages out.
NOISE_SPAN = 0.01
#: The logarithm of the most that a discrete policy's logits are scaled up by, as a run closes.
SHARPEST = 3

#: While the critic is trusted, credit reaches a fifth of an episode, and at most 33 steps, which a landing needs.
CREDIT_SHARE, LONGEST_CREDIT = 0.2, 33
#: The mean z² at which the critic is doubted, where pure noise gives 1, and how long evidence against it is kept.
DOUBT, TRUST_MEMORY = 2, 0.95

#: RiskPPO fits u to this many earlier episodes as well, or to this many batches' worth if that is fewer.
#: Fitted to n episodes alone, u would see only (1 − 1/n)² of a variance's gradient.
RECENT_EPISODES, RECENT_BATCHES = 4096, 7
#: Every algorithm pools enough episodes to have this many in a measure's tail.
TAIL_EPISODES = 4
#: The gains of a limit's controller.
PROPORTIONAL_GAIN, INTEGRAL_GAIN = 6, 80
#: It aims this many standard errors of the final verdict inside the bound, and sees no error beyond the second.
LIMIT_MARGIN, LARGEST_ERROR = 4, 0.1
#: The share of training that closes a run, and the share of the budget that then judges any limits.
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
    """Every value in use in one update.

    :param overhang_weight: the cost of a Gaussian's mean straying outside the action's bounds
    :param tests_critic: whether advantages reach further than `gae_lambda` where the critic is shown to be biased
    """

    learning_rate: float
    critic_learning_rate: float
    entropy_weight: float
    overhang_weight: float
    gae_lambda: float
    tests_critic: bool
    vf_coef: float
    max_grad_norm: float | None
    batch_size: int
    n_epochs: int
    clip_range: float
    target_kl: float

    def metrics(self) -> dict[str, float]:
        in_use = {f"settings/{name}": float(value) for name, value in self._asdict().items() if value is not None}
        return in_use | {"train/learning_rate": self.learning_rate}


def default_budget(env: VecEnv, many_steps: bool, limited: bool) -> int:
    """Enough episodes for a precise gradient, within seconds on array dynamics and a few minutes on other envs."""
    # Settling on a bound takes more precision than settling on a peak, where the objective is flat.
    effort = 2 if limited else 1
    if not (dynamics := array_dynamics(env)):
        return effort * int(np.clip(3000 * (time_limit(env) or 0), 1_000_000, 3_000_000))
    # A quantity takes longer to settle than a choice among a few, and a wide observation makes each step dearer.
    effort *= 3 if isinstance(env.action_space, spaces.Box) or choice_sizes(env.action_space).max() > 8 else 1
    steps = effort * np.clip(200_000 * dynamics.horizon, 3_000_000, 10_000_000 if many_steps else 5_000_000)
    return int(min(steps, 20_000_000) / math.sqrt(max(1, spaces.flatdim(env.observation_space) / 16)))


def default_estimate_rate(n_episodes: int) -> float:
    """For the two-timescale algorithms. An estimate from only a few episodes would be mostly noise."""
    return min(0.5, n_episodes / 16)


class Settings:
    """The plan of one call of `learn`, resolved from the user's arguments, the env and the budget.

    :param uncut: the fewest episodes from which the algorithm can see risk
    """

    def __init__(self, given: Arguments, env: VecEnv, budget: int, limited: bool = False, uncut: int = 1) -> None:
        self.given, self.budget, self.search_share = given, budget, SEARCH_SHARE[limited]
        self.training_budget = max(1, budget - int(limited * JUDGING_SHARE * budget))
        self.narrows = isinstance(env.action_space, spaces.Box) and given.stock and given.narrow_noise
        # A limit can need a random policy, and an entropy bonus of the user's asks for one.
        wants_randomness = limited or given.ent_coef is not None or not given.narrow_noise
        self.sharpens = not isinstance(env.action_space, spaces.Box) and given.stock and not wants_randomness
        n_batches, self._rate = MANY_STEPS_PACE if given.many_steps else FEW_STEPS_PACE
        batch = self._batch_size(env, n_batches)
        # A batch that was kept whole could take all the steps that were to judge the limits.
        self.batch = batch._replace(fixed=batch.fixed and not limited, uncut=uncut)
        self._pace, self._progress, self._reach = 1.0, 0.0, 1.0

    def _batch_size(self, env: VecEnv, n_batches: int) -> BatchSize:
        n_episodes, n_steps = self.given.n_episodes, (self.given.n_steps or 0) * env.num_envs
        if n_episodes:
            return BatchSize(n_episodes, n_steps, n_steps, 1 if array_dynamics(env) else env.num_envs)
        if n_steps:
            # The margin makes a second round rare, so that the batch's size seldom depends on its own episodes.
            return BatchSize(2, math.ceil(1.05 * n_steps), n_steps, env.num_envs)
        least = min(BATCH_STEPS[0], self.training_budget / FEWEST_BATCHES) * self.given.many_steps
        steps = int(np.clip(self.training_budget / n_batches, max(FEWEST_STEPS, least), BATCH_STEPS[1]))
        steps = min(steps, MOST_BATCH_BYTES // step_bytes(env.observation_space))
        return BatchSize(FEWEST_EPISODES, steps, steps // 2, env.num_envs, fixed=False)

    def for_update(
        self, buffer: EpisodeBuffer, progress: float, remaining: float, temperature: float = 0, precision: float = 1
    ) -> UpdateSettings:
        """The values for this batch.

        :param progress: from 0 to 1 over this call's training
        :param remaining: SB3's progress, for the user's schedules
        :param temperature: entropy's weight, unless the user gave one
        :param precision: how many times less noisy twins have made the advantages
        """
        given, self._progress, self._reach = self.given, progress, float(np.clip(precision, 1, WIDEST_REACH))
        self._pace = min(self._pace, 1 - progress)
        rate, critic_rate = self._rate * self._pace, MANY_STEPS_PACE[1] * (1 - 0.9 * progress)
        if given.learning_rate is not None:
            rate = FloatSchedule(given.learning_rate)(remaining)
            # For a paper's algorithm it is the paper's η, which can be far too large for a critic.
            critic_rate = rate if given.many_steps else critic_rate
        # A batch that is small, or holds few episodes because they are long, is used more.
        long = buffer.n_episodes < MANY_EPISODES
        n_epochs = given.n_epochs or (4 if long or buffer.pos <= 2 * LARGEST_MINIBATCH else 2)
        n_minibatches = round(buffer.pos / LARGEST_MINIBATCH * (4 if long else 1))
        n_minibatches = max(n_minibatches, N_MINIBATCHES if given.many_steps else N_MINIBATCHES // 2)
        credit = min(LONGEST_CREDIT, 1 + CREDIT_SHARE * buffer.mean_length)
        return UpdateSettings(
            learning_rate=rate,
            critic_learning_rate=critic_rate,
            entropy_weight=temperature if given.ent_coef is None else FloatSchedule(given.ent_coef)(remaining),
            # `ent_coef=0` is part of a paper's literal rule. The cost undoes a random walk, and so falls with its
            # variance. More would flatten a policy that swings from one bound to the other.
            overhang_weight=(given.many_steps or given.ent_coef is None) / max(1, precision) ** 2,
            gae_lambda=1 - 1 / credit if given.gae_lambda is None else given.gae_lambda,
            tests_critic=given.gae_lambda is None,
            vf_coef=given.vf_coef,
            max_grad_norm=given.max_grad_norm,
            batch_size=given.batch_size or math.ceil(buffer.pos / n_minibatches),
            n_epochs=n_epochs if given.many_steps else 1,
            clip_range=FloatSchedule(given.clip_range or CLIP_RANGE * math.sqrt(self._reach))(remaining),
            target_kl=given.target_kl or 2 * TARGET_KL * self._reach,
        )

    def persistence(self, n_steps: int, mean_length: float | None) -> float:
        """The correlation of the noise from step to step. It biases the gradient, so it ends with the blend."""
        span = NOISE_SPAN * (mean_length or 0) * (1 - n_steps / (BLEND_SHARE * self.training_budget))
        return 1 - 1 / span if span > 1 and self.narrows and self.given.many_steps else 0.0

    def hold_divergence(self, kl: float) -> None:
        """Given how far the last update moved the policy, adjust the default learning rate: fast down, slowly up."""
        wanted = TARGET_KL * self._reach * (1 - self._progress)
        self._pace *= float(np.clip((wanted / max(kl, 1e-12)) ** 0.25, 0.5, 1.2))
