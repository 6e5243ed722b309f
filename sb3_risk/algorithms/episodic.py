"""The base of the episode-return algorithms: from one utility per episode to a step of the policy."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import FloatSchedule, explained_variance, update_learning_rate

from sb3_risk import defaults, optimizers
from sb3_risk.actor import Scores, make_actor
from sb3_risk.algorithms.action_noise import NarrowingNoise
from sb3_risk.learning.critic import Critic, progress_of
from sb3_risk.measures.base import check_objective
from sb3_risk.policies import update_scaling
from sb3_risk.rollouts.buffer import chunks
from sb3_risk.rollouts.env_setup import AnyEnv
from sb3_risk.threads import alongside, count_weights, threads_for
from sb3_risk_envs.checks import check_number

# In rows × weights. A smaller pass spends its time in Python, which only one thread can run at once.
LEAST_SHARED_WORK = 4_000_000


class EpisodicAlgorithm(NarrowingNoise):
    """Every objective here has the gradient E[u(R)·Σ∇log π]. A subclass's `train` supplies u.

    Arguments that SB3's PPO also has keep their meaning. `None` picks a value from the budget and the episodes' length.

    :param n_episodes: the batch size in episodes, rounded up to a whole number per env
    :param n_steps: the least number of steps per env in a batch
    :param learning_rate: by default it falls to 0 over each call of `learn`
    :param ent_coef: by default a small entropy bonus and log-barrier, both of which fade out during each call
    :param gamma: below 1, R is the discounted return
    :param baseline: whether a critic of u(R) turns utilities into advantages
    :param gae_lambda: 1 makes the advantages unbiased whatever the critic's error
    :param normalize_advantage: whether to divide by a running scale, which makes the reward's units irrelevant
    :param risk_warmup: the share of the first run over which risk aversion is brought in
    :param max_grad_norm: by default gradients are not clipped, as that would discount rare large losses
    :param max_episode_steps: a longer episode is an error
    """

    critic: Critic

    most_timesteps: ClassVar[int] = 5_000_000

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: AnyEnv | None,
        learning_rate: float | Schedule | None = None,
        *,
        ent_coef: float | Schedule | None = None,
        baseline: bool = True,
        gae_lambda: float | None = None,
        normalize_advantage: bool = True,
        vf_coef: float = 0.5,
        max_grad_norm: float | None = None,
        _init_setup_model: bool = True,
        **kwargs: Any,
    ) -> None:
        shared: dict[str, Any] = {
            "ent_coef": ent_coef,
            "gae_lambda": gae_lambda,
            "vf_coef": vf_coef,
            "max_grad_norm": max_grad_norm,
        }
        super().__init__(policy, env, learning_rate=learning_rate, _init_setup_model=False, **shared, **kwargs)
        self.baseline = baseline
        self.normalize_advantage = normalize_advantage
        if _init_setup_model:
            self._setup_model()

    def _check_settings(self) -> None:
        check_objective(self.risk)
        super()._check_settings()
        optional = {"learning_rate": None, "ent_coef": None, "max_grad_norm": None, "gae_lambda": 1, "risk_warmup": 1}
        for name, most in optional.items():
            if (value := getattr(self, name)) not in (None, math.inf) and not callable(value):
                check_number(name, value, at_least=0, at_most=most)
        check_number("vf_coef", self.vf_coef, at_least=0)

    def _setup_lr_schedule(self) -> None:
        self.lr_schedule = FloatSchedule(self.learning_rate or 0.0)

    def _setup_model(self) -> None:
        # The rounding of orthogonal weights depends on the number of threads, and a seed's run must not.
        with threads_for(None):
            super()._setup_model()
            self.critic = Critic(self.policy)
        if self.policy.optimizer_class is th.optim.Adam and "optimizer_kwargs" not in self.policy_kwargs:
            arguments = self.policy.optimizer_kwargs
            self.policy.optimizer = th.optim.Adam(
                self.policy.parameters(), self.lr_schedule(1), fused=True, **arguments
            )

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer", "critic", "critic.optimizer"], []

    def _least_episodes(self) -> int:
        return max(measure.min_episodes for measure in self._measures)

    @property
    def _wants_twins(self) -> bool:
        return self.baseline and isinstance(self.action_space, spaces.Box)

    def _default_timesteps(self) -> int:
        return defaults.total_timesteps(self._vec_env, self.most_timesteps)

    def _pace(self) -> defaults.Pace:
        return defaults.GRADIENT_PACE

    def _default_batch(self) -> tuple[int, int]:
        return defaults.batch(self._budget, self._pace().n_batches, self._least_episodes())

    def _note_batch(self) -> None:
        super()._note_batch()
        returns = self.rollout_buffer.episode_returns
        objective, mean = self.risk(returns), float(returns.mean())
        for name, value in {
            "objective": objective,
            "mean": mean,
            "std": returns.std(),
            "risk": mean - objective,
        }.items():
            self.logger.record(f"risk/{name}", float(value))
        self.logger.record("rollout/episodes", len(returns))

    def _reinforce(self, utilities: np.ndarray) -> None:
        """One step along the batch's mean of u(R)·Σ∇log π."""
        with self._update(self._blended(utilities)):
            self._backward()
            self._step()

    def _centred(self, utility: Callable[[Any], Any], typical_return: float) -> np.ndarray:
        """u(R) for the batch. With a baseline, less u at a typical return, so the critic has no drift to chase."""
        return utility(self.rollout_buffer.episode_returns) - (utility(typical_return) if self.baseline else 0)

    @contextmanager
    def _update(self, utilities: np.ndarray, minibatches: list[np.ndarray] | None = None) -> Iterator[None]:
        """Set the advantages from one utility per episode, and fit the critic while the block steps the policy."""
        buffer = self.rollout_buffer
        if self._n_updates == 0:
            self._update_scaling()
        self._apply_schedules()
        # A callback may have replaced the weights that the last actor holds views of.
        self.actor = make_actor(self.policy)
        self.actor.take_batch(buffer)
        targets = self._set_advantages(utilities)

        def fit_critic() -> None:
            if targets is not None:
                self.critic.fit(targets, critic_minibatches, self.vf_coef)

        critic_minibatches = minibatches or buffer.minibatches(
            defaults.minibatch_size(self._vec_env, buffer.mean_length, buffer.pos, 2), self.rng
        )
        work = self.actor.n_rows(len(critic_minibatches[0])) * count_weights(self.critic)
        with alongside(fit_critic, self._helper if work >= LEAST_SHARED_WORK else None):
            yield
        self._narrow_action_noise()
        self._update_scaling()
        self._n_updates += 1
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self._follow_sweep()

    def _apply_schedules(self) -> None:
        progress, pace = self._run_progress, self._pace()
        if self.learning_rate is None:
            decay = defaults.learning_rate_decay(progress, self.action_space, self.rollout_buffer.twinned)
            learning_rate = pace.learning_rate * decay
        else:
            learning_rate = self.lr_schedule(self._current_progress_remaining)
        update_learning_rate(self.policy.optimizer, learning_rate)
        update_learning_rate(self.critic.optimizer, defaults.critic_learning_rate(progress, pace))
        self.logger.record("train/learning_rate", learning_rate)
        if self.ent_coef is not None:
            self._bonus_weights = FloatSchedule(self.ent_coef)(self._current_progress_remaining), 0.0
            return
        fade = 1 - progress / defaults.EXPLORATION_SHARE
        entropy, barrier = (weight * max(0.0, fade) for weight in (pace.entropy, pace.barrier))
        if isinstance(self.action_space, spaces.Box):
            entropy = 0.0
        elif fade < 0 and self._sweeps and not self.limits:
            # Above its tail CVaR has no gradient to remove what randomness is left, so entropy becomes a cost.
            entropy = 12 * pace.entropy * fade
        self._bonus_weights = entropy, barrier

    def _set_advantages(self, utilities: np.ndarray) -> np.ndarray | None:
        """Returns the critic's targets."""
        buffer, targets = self.rollout_buffer, None
        if self.baseline:
            offsets = utilities - self.averages.mean("utility", utilities.mean(), rate=0.1)
            scale = self.averages.size("utility_offset", offsets)
            values = self.critic.take_batch(buffer)
            kurtosis = self.averages.kurtosis("return_spread", buffer.episode_returns)
            default_lambda = defaults.gae_lambda(buffer.mean_length, kurtosis, buffer.twinned)
            gae_lambda = default_lambda if self.gae_lambda is None else self.gae_lambda
            advantages = buffer.generalized_advantages(offsets / scale, values, gae_lambda)
            targets, advantages = advantages + values, buffer.less_shared_luck(np.float64(scale) * advantages)
            self.logger.record("train/explained_variance", explained_variance(values, targets))
        else:
            advantages = buffer.per_step(utilities)
        self._advantage_unit = self.averages.size("advantage", advantages) if self.normalize_advantage else 1.0
        buffer.advantages = (advantages / self._advantage_unit).astype(np.float32)
        return targets

    def _backward(
        self,
        episodes: np.ndarray | None = None,
        ratios: np.ndarray | None = None,
        utility_changes: np.ndarray | None = None,
    ) -> None:
        """Set the policy's `grad` to minus the mean over `episodes` (by default, all) of ratio·Σ advantage·∇log π.

        `utility_changes` says how far each of those episodes' utilities has moved since the advantages were set.
        """
        buffer = self.rollout_buffer
        episodes = np.arange(buffer.n_episodes) if episodes is None else episodes
        steps, lengths = buffer.steps_of(episodes), buffer.episode_lengths[episodes]
        factors = buffer.advantages[steps]
        if utility_changes is not None:
            factors = factors + (self.warmup_progress * utility_changes / self._advantage_unit).repeat(lengths)
        if ratios is not None:
            factors = factors * ratios.repeat(lengths)
        divisor = len(episodes) * (buffer.mean_length if self.normalize_advantage else 1)
        optimizers.zero_grad(self.policy.optimizer)
        for chunk in chunks(len(steps)):
            scores = self.actor.score(steps[chunk])
            self._add_gradient(scores, factors[chunk], divisor)
        self.logger.record("train/entropy", float(scores.entropy.mean()))

    def _add_gradient(self, scores: Scores, factors: np.ndarray, divisor: float) -> None:
        """Add to `grad` the gradient of the loss −(Σ factor·log π + the exploration bonus) / divisor.

        The bonus's barrier keeps pulling on an action that has become rare, where entropy's gradient vanishes.
        """
        entropy_weight, barrier_weight = (float(-weight / divisor) for weight in self._bonus_weights)
        scores.backward((factors / -divisor).astype(np.float32, copy=False), entropy_weight, barrier_weight)

    def _step(self) -> None:
        if self.max_grad_norm is not None:
            th.nn.utils.clip_grad_norm_(self.policy.parameters(), self.max_grad_norm)
        optimizers.step(self.policy.optimizer)

    def _update_scaling(self) -> None:
        buffer = self.rollout_buffer
        steps = self.rng.choice(buffer.pos, min(buffer.pos, 2048), replace=False)
        observations = buffer.tensors(buffer.observations, steps)
        for extractor in (self.policy.pi_features_extractor, self.critic.features_extractor):
            update_scaling(self.policy, extractor, observations)
        self.critic.progress.update(progress_of(buffer, steps))
