"""RiskPPO: PPO on the influence function of any risk measure, under any limits."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import FloatSchedule

from sb3_risk.algorithms.episodic import EpisodicAlgorithm
from sb3_risk.hardware import compilable
from sb3_risk.learning.passes import Inputs
from sb3_risk.limits import Limit
from sb3_risk.measures import Mean, RiskMeasure
from sb3_risk.rollouts.env_setup import AnyEnv
from sb3_risk_envs.checks import check_count, check_number

# Beyond this a ratio would overflow. It has long been clipped, or has a gradient too large to follow.
LARGEST_LOG_RATIO = 20
#: PPO's default. A script that sets `n_epochs` was tuned for it, and for no early stop.
PPO_BATCH_SIZE = 64
#: Settings that gave PPO more updates than this within each episode are far from what whole episodes can give.
MOST_ROLLOUTS = 20


class RiskPPO(EpisodicAlgorithm):
    """PPO (Schulman et al. 2017) on the game that pays u(R) at each episode's end, with u refitted to every batch.

    With limits, u is the influence of the Lagrangian risk − Σ multiplier·violation.

    :param risk: the objective; by default the mean
    :param limits: bounds that the episodes must meet. `learn` ends by judging them, in `verdicts`.
    :param batch_size: steps per minibatch; by default a quarter of the batch, up to about 4,096, or 1,024 if it
        holds under 100 episodes
    :param n_epochs: by default 4, or 2 on a batch of over 8,192 steps and 100 episodes
    :param use_sde: gSDE (Raffin et al. 2021), with each step scored by its own marginal likelihood, as in PPO
    :param sde_sample_freq: how many steps one draw of its noise lasts; by default `n_steps`, or else an episode
    """

    many_steps = any_objective = True

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: AnyEnv | None,
        learning_rate: float | Schedule | None = None,
        *,
        risk: RiskMeasure | None = None,
        limits: Sequence[Limit] = (),
        batch_size: int | None = None,
        n_epochs: int | None = None,
        clip_range: float | Schedule | None = None,
        clip_range_vf: None = None,
        target_kl: float | None = None,
        **kwargs: Any,
    ) -> None:
        self.risk = Mean() if risk is None else risk
        self.limits = limits
        self.batch_size = batch_size
        self.n_epochs = n_epochs
        self.clip_range = clip_range
        self.clip_range_vf = clip_range_vf
        self.target_kl = target_kl
        super().__init__(policy, env, learning_rate, **kwargs)

    def _check_settings(self) -> None:
        for name in ("n_epochs", "batch_size"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        for name in ("clip_range", "target_kl"):
            if (value := getattr(self, name)) is not None and not callable(value):
                check_number(name, value, above=0)
        if self.clip_range_vf is not None:
            raise ValueError("clip_range_vf is not supported: the critic predicts a standardised utility, not rewards")
        super()._check_settings()

    def _build(self) -> None:
        super()._build()
        if self.clip_range is not None:
            self.clip_range = FloatSchedule(self.clip_range)

    def _plan_run(self, budget: int, callback: BaseCallback) -> None:
        super()._plan_run(budget, callback)
        if self._follows_ppo and self.n_epochs:
            given, size = self.plan.given, self.batch_size or PPO_BATCH_SIZE
            self.plan.given = given._replace(batch_size=size, target_kl=self.target_kl or math.inf)
        if self._follows_ppo and self.ent_coef is not None:
            self.plan.narrows = False

    def _check_budget(self) -> None:
        super()._check_budget()
        length = self.collector.mean_length or 0
        if self.n_steps and not self.n_episodes and self.collector.n_steps and length > MOST_ROLLOUTS * self.n_steps:
            warnings.warn(
                f"With n_steps={self.n_steps}, PPO updates {length / self.n_steps:.0f} times in each episode, but "
                "RiskPPO updates only after whole episodes. Settings that were tuned for that may learn next to "
                "nothing here: leave them out, and use the defaults.",
                stacklevel=5,
            )

    def train(self) -> None:
        """Changes the policy, its optimizer, `rng`, the log, `rollout_buffer.advantages` and three parts.

        `objective` pools the batch's outcomes and moves the limits' pressures. `advantages` runs GAE, their (11), adds
        to the evidence in `trust`, and fits `critic`, on a thread that may outlast this call. Both move their running
        `averages`, and `objective` those of `warm_up`. `plan` sets the next default learning rate.
        """
        buffer, settings = self.rollout_buffer, self.settings
        utilities = self.objective.utilities(buffer.episode_outcomes, self.batch_share)
        minibatches = self.scorer.minibatches(settings.batch_size, settings.n_epochs, self.rng)
        advantages = self.advantages.estimate(buffer, utilities, settings, minibatches)  # This also fits the critic.
        old_log_probs, clip_range = advantages.new_tensor(buffer.log_probs), settings.clip_range
        for steps in minibatches:
            index = th.as_tensor(steps, device=self.device)
            loss, log_ratios, entropy = self.loss(
                self.scorer.take(steps), old_log_probs.take(index), advantages.take(index), clip_range
            )
            if steps is not minibatches[0] and approx_kl(log_ratios) > 1.5 * settings.target_kl:
                break
            self._descend(loss)
        self.plan.hold_divergence(approx_kl(log_ratios))
        self.logger.record("train/approx_kl", approx_kl(log_ratios))
        self.logger.record("train/clip_fraction", (log_ratios.expm1().abs() > clip_range).float().mean().item())
        self.logger.record("train/entropy", entropy.mean().item())

    @compilable
    def loss(
        self, inputs: Inputs, old_log_probs: th.Tensor, advantages: th.Tensor, clip_range: float
    ) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        """−mean[min(r·A, clip(r, 1 − ε, 1 + ε)·A) + bonus], their (7) and (9). Also each step's log r and entropy.

        The value term of (9) is in `fit_critic`.
        """
        scores = self.scorer(inputs)
        log_ratios = (scores.log_probs - old_log_probs).clamp(max=LARGEST_LOG_RATIO)
        ratios = log_ratios.exp()
        surrogate = th.min(ratios * advantages, ratios.clamp(1 - clip_range, 1 + clip_range) * advantages)
        return -(surrogate + scores.bonus).mean(), log_ratios.detach(), scores.entropy


def approx_kl(log_ratios: th.Tensor) -> float:
    return (log_ratios.expm1() - log_ratios).mean().item()
