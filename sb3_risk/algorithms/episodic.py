"""The base of the episode-return algorithms: from one utility per episode to a step of the policy."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, Self

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import FloatSchedule, explained_variance, update_learning_rate

from sb3_risk import warmup
from sb3_risk.actor import Scores
from sb3_risk.algorithms.collecting import EpisodeCollector
from sb3_risk.batched_env import array_dynamics
from sb3_risk.buffer import chunks
from sb3_risk.critic import Critic, progress_of
from sb3_risk.env_setup import AnyEnv
from sb3_risk.limits import Limit
from sb3_risk.measures import Mean, RiskMeasure
from sb3_risk.measures.base import check_objective
from sb3_risk.perceptron import ROW_BLOCK
from sb3_risk.policies import update_scaling
from sb3_risk.threads import alongside
from sb3_risk_envs.checks import check_number

K = dict(sharp=0, lam1=.97, ent=0.01, bar=0.003, fade=0.8, lam=6, lam0=0.5, ema=0.1, smema=0.05, steps=5_000_000, mineps=8, clr=3e-3, cmb=2, sdk=3.5, sdp=2, entb=0.0, ki=150, kp=5, cap=3, nmb=4, pool=4096)


class EpisodicAlgorithm(EpisodeCollector):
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

    risk: RiskMeasure
    limits: Sequence[Limit] = ()

    peak_learning_rate: ClassVar[float] = 1e-2
    batches_per_run: ClassVar[int] = 400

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
        risk_warmup: float | None = None,
        vf_coef: float = 0.5,
        max_grad_norm: float | None = None,
        _init_setup_model: bool = True,
        **kwargs: Any,
    ) -> None:
        shared = {"ent_coef": ent_coef, "gae_lambda": gae_lambda, "vf_coef": vf_coef, "max_grad_norm": max_grad_norm}
        super().__init__(policy, env, learning_rate=learning_rate, _init_setup_model=False, **shared, **kwargs)
        self.baseline = baseline
        self.normalize_advantage = normalize_advantage
        self.risk_warmup = risk_warmup
        self.warmup_progress = 0.0
        self.withheld_log_std: list[float] = []
        self.best_mean_return: float | None = None
        self.running_averages: dict[str, list[float]] = {}
        if _init_setup_model:
            self._setup_model()

    @classmethod
    def from_model(cls, model: OnPolicyAlgorithm, env: AnyEnv | None = None, **kwargs: Any) -> Self:
        """Start from a copy of a trained PPO, A2C or sb3_risk model's policy, on `env` or else on that model's env."""
        if not isinstance(model, OnPolicyAlgorithm):
            raise TypeError(f"from_model needs an on-policy model such as PPO or A2C, got {type(model).__name__}")
        if "policy_kwargs" in kwargs:
            raise TypeError("from_model copies the model's architecture, so it takes no policy_kwargs")
        if env is None and model.env is None:
            raise ValueError("The model has no env: pass one as env=")
        architecture = {name: value for name, value in model.policy_kwargs.items() if not name.startswith("optimizer")}
        settings = {"policy_kwargs": architecture, "use_sde": model.use_sde, "_init_setup_model": False} | kwargs
        new = cls(model.policy_class, model.env if env is None else env, **settings)
        if (new.observation_space, new.action_space) != (model.observation_space, model.action_space):
            raise ValueError("The env's observation and action spaces must be those of the model")
        if model.get_vec_normalize_env() is not None and new.get_vec_normalize_env() is None:
            raise ValueError("The model was trained under VecNormalize, so env must be wrapped in it too")
        new.policy_class, new.policy_defaults = model.policy_class, dict(getattr(model, "policy_defaults", {}))
        new._setup_model()
        new.policy.load_state_dict(model.policy.state_dict())
        return new

    def _check_settings(self) -> None:
        check_objective(self.risk)
        super()._check_settings()
        optional = {"learning_rate": None, "ent_coef": None, "max_grad_norm": None, "gae_lambda": 1, "risk_warmup": 1}
        for name, most in optional.items():
            if (value := getattr(self, name)) not in (None, math.inf) and not callable(value):
                check_number(name, value, at_least=0, at_most=most)
        check_number("vf_coef", self.vf_coef, at_least=0)

    def _setup_lr_schedule(self) -> None:
        self.lr_schedule = FloatSchedule(self.peak_learning_rate if self.learning_rate is None else self.learning_rate)

    def _setup_model(self) -> None:
        super()._setup_model()
        self.critic = Critic(self.policy)
        if self.policy.optimizer_class is th.optim.Adam and "optimizer_kwargs" not in self.policy_kwargs:
            parameters, arguments = self.policy.parameters(), self.policy.optimizer_kwargs | {"fused": True}
            self.policy.optimizer = th.optim.Adam(parameters, self.lr_schedule(1), **arguments)
        self._candidates = warmup.Candidates(self.policy, self.critic)

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer", "critic", "critic.optimizer"], []

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_candidates"]

    # ---- The size of a run and of its batches

    @property
    def _measures(self) -> list[RiskMeasure]:
        return [self.risk, *(limit.measure for limit in self.limits)]

    def _least_episodes(self) -> int:
        return max(measure.min_episodes for measure in self._measures)

    def _default_timesteps(self) -> int:
        return int(K["steps"])

    def _default_batch(self) -> tuple[int, int]:
        return max(K["mineps"], 4 * self._least_episodes()), int(np.clip(self._budget / self.batches_per_run, 256, 65_536))

    def _record_batch(self) -> None:
        returns = self.rollout_buffer.episode_returns
        objective, mean = self.risk(returns), float(returns.mean())
        for name, value in {"objective": objective, "mean": mean, "std": returns.std(), "risk": mean - objective}.items():
            self.logger.record(f"risk/{name}", float(value))
        self.logger.record("rollout/episodes", len(returns))

    # ---- Warming up

    def _begin_run(self, budget: int) -> None:
        super()._begin_run(budget)
        # After a trial run, a longer one warms up afresh. The later calls of a loop do not.
        if budget > 2 * self.lifetime_timesteps:
            self.warmup_progress = 0.0
            self._candidates = warmup.Candidates(self.policy, self.critic)
        if self._warmup_share == 0:
            self.warmup_progress = 1.0
        if isinstance(self.action_space, spaces.Box) and budget:
            # Each run explores with the noise that the last one took away.
            log_std = self.policy.log_std.data
            log_std += log_std.new_tensor(self.withheld_log_std or 0.0)
            self._starting_log_std, self.withheld_log_std = log_std.tolist(), [0.0] * len(log_std)

    def _end_run(self) -> None:
        if self.warmup_progress < 1 and self.lifetime_timesteps:
            warnings.warn(
                f"Training stopped {self.warmup_progress:.0%} of the way through the risk warm-up, so this policy is "
                f"bolder than {self.risk} asks. Call learn() again, or set risk_warmup=0 for runs that stop early.",
                stacklevel=3,
            )

    @property
    def _sweeps(self) -> bool:
        return any(map(warmup.needs_sweep, self._measures))

    @property
    def _warmup_share(self) -> float:
        if not self._sweeps and (self.risk == Mean() or getattr(self.risk, "risk_aversion", None) == 0):
            return 0
        default = warmup.SWEEP_SHARE if self._sweeps else warmup.BLEND_SHARE
        return default if self.risk_warmup is None else self.risk_warmup

    def collect_rollouts(self, *args: Any, **kwargs: Any) -> bool:
        if not super().collect_rollouts(*args, **kwargs):
            return False
        if self.warmup_progress < 1:
            self.warmup_progress = min(1.0, self.warmup_progress + self._batch_share / self._warmup_share + 1e-12)
            mean = self._average("return", self.rollout_buffer.episode_returns.mean(), rate=0.3)
            self.best_mean_return = mean if self.best_mean_return is None else max(mean, self.best_mean_return)
        self.logger.record("train/warmup", self.warmup_progress)
        return True

    def _influence(self, measure: Any, returns: np.ndarray) -> np.ndarray:
        """The measure's influence, or what stands in for it during CVaR's sweep."""
        if self.warmup_progress < 1 and warmup.needs_sweep(measure):
            return warmup.swept_influence(measure, returns, self.best_mean_return or 0.0, self.warmup_progress)
        return measure.influence(returns)

    def _blended(self, utilities: np.ndarray) -> np.ndarray:
        """During the warm-up, a mix of the utilities and the plain returns, brought to one scale."""
        if self.warmup_progress == 1 or warmup.needs_sweep(self.risk):
            return utilities
        surprises = self.rollout_buffer.episode_returns - self.running_averages["return"][0]
        sizes = self._average("unblended", utilities.var(), 0.1), self._average("surprise", surprises.var(), 0.1)
        gain = math.sqrt(sizes[0] / sizes[1]) if all(sizes) else 1.0
        return self.warmup_progress * utilities + (1 - self.warmup_progress) * gain * surprises

    def _score(self, returns: np.ndarray) -> float:
        """What ranks the sweep's candidates."""
        return self.risk(returns)

    def _restore_best_candidate(self) -> None:
        self._candidates.restore_best(self._score)

    # ---- Updating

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
        """Set the buffer's advantages from one utility per episode, and fit the critic while the block steps the policy."""
        buffer = self.rollout_buffer
        if not np.isfinite(utilities @ utilities):
            raise ValueError(f"The influence of {self.risk} on this batch is NaN or too large, so no step was taken")
        if self._n_updates == 0:
            self._update_scaling()
        self._apply_schedules()
        targets = self._set_advantages(utilities)

        def fit_critic() -> None:
            if targets is not None:
                self.critic.fit(buffer, targets, critic_minibatches, self.vf_coef)

        critic_minibatches = minibatches or buffer.minibatches(self._minibatch_size(K["cmb"]), self.rng)
        with alongside(fit_critic, self._helper):
            yield
        self._narrow_action_noise()
        self._update_scaling()
        self._n_updates += 1
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        if self._sweeps and (self.warmup_progress < 1 or self._candidates):
            self._candidates.record(self.warmup_progress, buffer.episode_returns)
            if self.warmup_progress == 1:
                self._restore_best_candidate()

    def _apply_schedules(self) -> None:
        remaining = 1 - self._run_progress
        learning_rate = self.lr_schedule(self._current_progress_remaining) * (remaining if self.learning_rate is None else 1)
        update_learning_rate(self.policy.optimizer, learning_rate)
        update_learning_rate(self.critic.optimizer, K["clr"] * (0.1 + 0.9 * remaining))
        self.logger.record("train/learning_rate", learning_rate)
        if self.ent_coef is None:
            fade = max(0.0, 1 - self._run_progress / K["fade"])
            self._bonus_weights = (K["entb"] if isinstance(self.action_space, spaces.Box) else K["ent"]) * fade - K["sharp"] * max(0, self._run_progress - K["fade"]) / (1 - K["fade"]), K["bar"] * fade
        else:
            self._bonus_weights = FloatSchedule(self.ent_coef)(self._current_progress_remaining), 0.0

    def _narrow_action_noise(self) -> None:
        """Cap a Gaussian policy's noise ever lower. It adds to the risk, but its own gradient is too weak to end it."""
        if self.ent_coef is None and self.withheld_log_std:
            log_std = self.policy.log_std.data
            progress = min(1.0, (self.num_timesteps - self._num_timesteps_at_start) / self._budget)
            excess = (log_std - log_std.new_tensor(self._starting_log_std) + K["sdk"] * progress ** K["sdp"]).relu()
            log_std -= excess
            self.withheld_log_std = np.add(self.withheld_log_std, excess.tolist()).tolist()

    def _set_advantages(self, utilities: np.ndarray) -> np.ndarray | None:
        """Returns the critic's targets. Scales are slow averages: a batch's own would shrink just when a rare loss hits."""
        buffer, targets = self.rollout_buffer, None
        if self.baseline:
            offsets = utilities - self._average("utility", utilities.mean(), rate=K["ema"])
            scale = self._running_size("utility_offset", offsets)
            values = self.critic.predict(buffer)
            default_lambda = float(np.clip(1 - K["lam"] * buffer.n_episodes / buffer.pos, K["lam0"], K["lam1"]))
            gae_lambda = default_lambda if self.gae_lambda is None else self.gae_lambda
            advantages = buffer.generalized_advantages(offsets / scale, values, gae_lambda)
            targets, advantages = advantages + values, np.float64(scale) * advantages
            self.logger.record("train/explained_variance", explained_variance(values, targets))
        else:
            advantages = buffer.per_step(utilities)
        self._advantage_unit = self._running_size("advantage", advantages) if self.normalize_advantage else 1.0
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
        factors = factors.astype(np.float32)
        divisor = len(episodes) * (buffer.pos / buffer.n_episodes if self.normalize_advantage else 1)
        self.policy.optimizer.zero_grad()
        for chunk in chunks(len(steps)):
            scores = self.actor.score(buffer.batch(steps[chunk]))
            gain = scores.log_probs @ buffer.tensors(factors, chunk) + self._exploration_bonus(scores)
            (-gain / divisor).backward()
        self.logger.record("train/entropy", scores.entropy.mean().item())

    def _exploration_bonus(self, scores: Scores) -> th.Tensor | float:
        """The barrier keeps pulling on an action that has become rare, where entropy's gradient vanishes."""
        terms = zip(self._bonus_weights, (scores.entropy, scores.barrier), strict=True)
        return sum(weight * term.sum() for weight, term in terms if weight)

    def _step(self) -> None:
        if self.max_grad_norm is not None:
            th.nn.utils.clip_grad_norm_(self.policy.parameters(), self.max_grad_norm)
        self.policy.optimizer.step()

    def _minibatch_size(self, n_minibatches: int) -> int:
        return min(ROW_BLOCK * math.ceil(self.rollout_buffer.pos / n_minibatches / ROW_BLOCK), 4096)

    def _update_scaling(self) -> None:
        buffer = self.rollout_buffer
        steps = self.rng.choice(buffer.pos, min(buffer.pos, 2048), replace=False)
        observations = buffer.tensors(buffer.observations, steps)
        for extractor in (self.policy.pi_features_extractor, self.critic.features_extractor):
            update_scaling(self.policy, extractor, observations)
        self.critic.progress.update(progress_of(buffer, steps))

    def _average(self, name: str, value: float, rate: float) -> float:
        """A moving average that is saved with the model. It starts as a plain mean, so it needs no initial value."""
        mean, count = self.running_averages.get(name, (0.0, 0))
        mean += max(rate, 1 / (count + 1)) * (float(value) - mean)
        self.running_averages[name] = [mean, count + 1]
        return mean

    def _running_size(self, name: str, values: np.ndarray) -> float:
        """The moving root mean square, or 1 while that is 0."""
        return math.sqrt(self._average(name, np.square(values).mean(), rate=K["smema"])) or 1.0
