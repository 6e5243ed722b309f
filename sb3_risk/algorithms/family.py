"""The base of `RiskSAC` and `RiskDQN`: one run learns a family of policies, and real episodes choose among them."""

import copy
import warnings
from abc import abstractmethod
from collections.abc import Sequence
from concurrent.futures import Executor
from typing import Any, ClassVar, Self

import numpy as np
import torch as th
from stable_baselines3.common import type_aliases as sb3
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.utils import update_learning_rate
from stable_baselines3.common.vec_env import VecEnv
from torch.optim.swa_utils import get_ema_multi_avg_fn

from sb3_risk.algorithms.off_policy import OffPolicyBase
from sb3_risk.evaluation.report import RiskReport
from sb3_risk.hardware import count_weights
from sb3_risk.learning.critic import descend
from sb3_risk.learning.state import Stateful
from sb3_risk.limits import Limit, Verdict
from sb3_risk.measures import Mean, RiskMeasure
from sb3_risk.measures.compound import check_objective
from sb3_risk.measures.sample import Sample
from sb3_risk.replay.bursts import Bursts
from sb3_risk.replay.closing import Closing
from sb3_risk.replay.debts import Debts
from sb3_risk.replay.family import CENTRE, Family, is_linear
from sb3_risk.replay.frame import Frame
from sb3_risk.replay.learner import Learner, Situations
from sb3_risk.replay.levels import check_level, confirm, level_of
from sb3_risk.replay.schedule import Schedule
from sb3_risk.replay.trial import Trial
from sb3_risk.rollouts.callback_support import check_separate_eval_envs
from sb3_risk.rollouts.env_setup import AnyEnv, as_vec_env, share_an_env
from sb3_risk.rollouts.rows import Rows, as_tensors, rows_at_once, select
from sb3_risk_envs.checks import check_count, check_number

#: How many updates share one pass through the target critic.
ROUND = 8
ONE_STEP = sb3.TrainFreq(1, sb3.TrainFrequencyUnit.STEP)


class FamilyAlgorithm(OffPolicyBase):
    """`None` picks a value from the run's progress and the episodes' length. Other arguments are SB3's.

    :param risk: the objective; by default the mean
    :param limits: bounds that the episodes must meet. `learn` ends by judging them, in `verdicts`.
    :param gamma: below 1, R is the discounted return
    :param train_freq: by default every 32 steps, summed over the envs, or SB3's if `gradient_steps` is given
    :param gradient_steps: by default one for every second step, and ever fewer after 2,000 steps
    :param n_steps: by default a 25th of an episode at first, and 1 at the end
    :param max_grad_norm: by default gradients are not clipped
    :param max_episode_steps: a longer episode is an error
    """

    #: The default of the algorithm that this replaces, for which a user's `gradient_steps` was chosen.
    sb3_train_freq: ClassVar[int]
    #: The episodes on which `at` confirmed this model, after it was chosen.
    confirmation: RiskReport | None = None
    #: Only while `learn` runs.
    _learner: Learner | None = None
    _closing: Closing | None = None

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: AnyEnv | None,
        learning_rate: float | sb3.Schedule | None = None,
        *,
        risk: RiskMeasure | None = None,
        limits: Sequence[Limit] = (),
        target_update_interval: int | None = None,
        max_grad_norm: float | None = None,
        **kwargs: Any,
    ) -> None:
        self.risk = Mean() if risk is None else risk
        self.limits = limits
        self.target_update_interval = target_update_interval
        self.max_grad_norm = max_grad_norm
        self.verdicts: list[Verdict] = []
        self.unmet_limits: list[str] = []
        defaults = dict.fromkeys(["train_freq", "gradient_steps", "n_steps"])
        kwargs = defaults | {"gamma": 1.0, "tau": 0.05} | kwargs
        super().__init__(policy, env, learning_rate, **kwargs)

    def _explore(self, observations: Rows, members: th.Tensor, masks: th.Tensor | None) -> np.ndarray:
        """The members' actions, with any noise of the algorithm's own, as the replay buffer holds them."""
        return self.policy.act(observations, members, masks).cpu().numpy()

    @abstractmethod
    def _random_actions(self, masks: np.ndarray | None) -> np.ndarray: ...

    @abstractmethod
    def _actor_loss(self, learner: Learner, where: Situations) -> th.Tensor: ...

    def at(self, level: RiskMeasure | Limit, env: AnyEnv | None = None, n_episodes: int | None = None) -> Self:
        """A model for another level of the same family, with no more training. It shares the env and the buffer.

        :param level: a measure of the kind that was trained on, `Mean()`, or a trained limit with another bound
        :param env: where the likeliest members play real episodes; by default the model's own env. With none at all,
            the critic chooses alone.
        :param n_episodes: how many are played in all. By default they take a tenth of the training's steps, but are at
            least 33. On array dynamics there are 100,000.
        """
        vec_env = self.env if env is None else as_vec_env(env, monitor_wrapper=False)
        shared = vec_env is not None and self.env is not None and share_an_env(vec_env, self.env)
        if shared and self._learner is not None:
            raise ValueError("The model is in the middle of an episode on its env. Give at() an env of its own.")
        risk, limits = level_of(level, self.risk, self.limits)
        check_level(self.family, risk, limits)
        new = copy.copy(self)
        vars(new).update(copy.deepcopy({name: getattr(self, name) for name in ("policy", "rng", *self._parts())}))
        new.risk, new.limits, new._progress = risk, limits, copy.copy(self._progress)
        new._last_obs = new._learner = new._closing = None
        if shared:
            self.ledger.left_at = None
        new.confirmation = confirm(new, Trial(self.family, risk, limits, centred=False), vec_env, n_episodes)
        if vec_env is not None and isinstance(env, str):
            vec_env.close()
        new._judge(Sample() if new.confirmation is None else new.confirmation.sample)
        new._warn_of_doubts(stacklevel=3)
        return new

    def _run(self, total_timesteps: int, callback: BaseCallback, helper: Executor | None, **options: Any) -> None:
        env, schedule, log_interval = self.env, self.schedule, options.pop("log_interval")
        assert env is not None
        self._check_settings()
        self._check_buffer(self.replay_buffer)
        if not self._can_carry_on:
            self._last_obs = None
        check_separate_eval_envs(callback, env)
        learner = self._begin_run(total_timesteps)
        total_timesteps, callback = self._setup_learn(total_timesteps, callback, **options)
        callback.on_training_start(locals() | options, globals())
        frequency = max(1, 32 // self.n_envs) if self.gradient_steps is None else self.sb3_train_freq
        every = self.train_freq or ONE_STEP._replace(frequency=frequency)
        self._learner = learner
        try:
            while self.lifetime_timesteps < schedule.end or (self._closing and self._closing.is_pending):
                stride: Any = every
                if stride.unit == ONE_STEP.unit:
                    n_left = -((self.lifetime_timesteps - schedule.end) // self.n_envs)
                    stride = stride._replace(frequency=max(1, min(stride.frequency, n_left)))
                rollout = self.collect_rollouts(
                    env, callback, stride, self.replay_buffer, self.action_noise, self.learning_starts, log_interval
                )
                if not rollout.continue_training:
                    break
                if self._closing is None:
                    self._after_rollout(rollout.episode_timesteps)
        finally:
            self._end_run()
        self._warn_of_doubts(stacklevel=4)
        callback.on_training_end()

    def _begin_run(self, budget: int) -> Learner:
        single = is_linear(self.risk) and not self.limits
        trial_episodes = 0 if single else max(5, 2 * self.risk.min_episodes, self.n_envs // 4)
        actor_waits = not len(self.ledger) and (self.pretrained or self._n_updates > 0)
        self.schedule.begin(self.lifetime_timesteps, budget, bool(self.limits), trial_episodes, actor_waits)
        self._next_survey, self.confirmation = 0, None
        self._members = np.full(self.n_envs, int(self.policy.member))
        self._bursts = Bursts(self._random_actions(None))
        self.debts.begin(self.ledger)
        self._judge(Sample())
        parts = self.policy, self.frame, self.family, self.ledger
        return Learner(*parts, self._vec_normalize_env, self.rng, single, self._judges())

    def _judges(self) -> Any:
        return self.policy.critic_target

    def _after_rollout(self, n_new_steps: int) -> None:
        schedule = self.schedule
        self.debts.add(self.ledger, n_new_steps)
        schedule.advance(self.lifetime_timesteps - n_new_steps // 2)
        if len(self.ledger) >= min(self.learning_starts, self.ledger.capacity):
            if self.gradient_steps is None:
                self.train(schedule.take_updates(n_new_steps, ROUND), self.batch_size)
            else:
                self.train(self.gradient_steps if self.gradient_steps >= 0 else n_new_steps, self.batch_size)
        if self.lifetime_timesteps >= schedule.training_end and self._next_survey:
            schedule.focus = 1.0
            trial = self._survey(most_starts=1024)
            if schedule.training_end < schedule.end:
                self._closing = Closing(trial, self.n_envs, (schedule.training_end, schedule.trial_end, schedule.end))

    def _end_run(self) -> None:
        if self._closing is not None:
            self.policy.member[0], evidence = self._closing.result()
            self._judge(evidence)
        self._learner = self._closing = None

    def train(self, gradient_steps: int, batch_size: int) -> None:
        """Changes the networks and, at each survey, the family, the debts and the member that `predict` plays."""
        learner, policy, schedule = self._learner, self.policy, self.schedule
        assert learner is not None, "The networks are trained only within learn()"
        rate = schedule.learning_rate(count_weights(policy.actor) + count_weights(policy.critic[0]))
        rate = rate if self.learning_rate is None else self.lr_schedule(self._current_progress_remaining)
        update_learning_rate(policy.optimizer, rate)
        at_once = min(ROUND, max(1, rows_at_once(self.observation_space) // batch_size))
        for first in range(0, gradient_steps, at_once):
            if self._n_updates >= self._next_survey:
                learner.rescale()
                self._survey(most_starts=64)
                self.debts.review(self.ledger, learner.surprises)
            n_updates = min(at_once, gradient_steps - first)
            targets = learner.targets(n_updates * batch_size, self.n_steps or schedule.n_steps)
            situations = learner.situations(n_updates * batch_size)
            policy.set_training_mode(True)
            for index in range(n_updates):
                loss = learner.critic_loss(*_batch(targets, index, batch_size))
                if self.lifetime_timesteps >= schedule.actor_starts:
                    loss = loss + self._actor_loss(learner, Situations(*_batch(situations, index, batch_size)))
                descend(policy.optimizer, loss, self.max_grad_norm)
            policy.set_training_mode(False)
            self._n_updates += n_updates
            self._follow_critic(n_updates)
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("train/learning_rate", rate)

    def _follow_critic(self, n_updates: int) -> None:
        interval = self.target_update_interval or 1
        self._move_target(self._n_updates // interval - (self._n_updates - n_updates) // interval)

    def _move_target(self, n_times: int) -> None:
        target, critic = self.policy.critic_target, self.policy.critic
        get_ema_multi_avg_fn((1 - self.tau) ** n_times)(list(target.parameters()), list(critic.parameters()), 0)
        # Such as a batch norm's running statistics.
        for theirs, ours in zip(target.buffers(), critic.buffers(), strict=True):
            theirs.copy_(ours)

    def _survey(self, most_starts: int) -> Trial:
        """Ask the critic about every member, and move the family toward the best."""
        learner, family, ledger, schedule = self._learner, self.family, self.ledger, self.schedule
        assert learner is not None
        schedule.episode_length = ledger.recent_length()
        family.outlooks = learner.outlooks(min(most_starts, rows_at_once(self.observation_space)))
        trial, finished = Trial(family, self.risk, self.limits, centred=True), ledger.finished()
        self.policy.member[0] = best = trial.best()
        family.follow(CENTRE if self.limits else best, self.frame.unit)
        if schedule.focus == 1:
            family.balance(self.limits)
        learner.utilities = family.utilities(self.risk, self.limits, schedule.focus, finished, self.device)
        # A survey reads the whole buffer, so a long run has them further apart.
        self._next_survey = self._n_updates + min(10 + self._n_updates // 10, 150 + self._n_updates // 100)
        self.logger.record("train/warmup", schedule.focus)
        self.logger.record("risk/member", best - CENTRE)
        self.logger.record("risk/forecast", family.score(self.risk, family.outlooks[best]))
        for index, limit in enumerate(self.limits):
            self.logger.record(f"limits/{index}_forecast", family.score(limit.measure, family.outlooks[best]))
        return trial

    def _sample_action(self, learning_starts: int, action_noise: Any = None, n_envs: int = 1) -> tuple[Any, Any]:
        now = self._look()
        untrained = not (self._n_updates or self.pretrained)
        bursts, share = self._bursts, 0 if self._closing else 1 if untrained else self._random_share()
        if now.masks is not None:
            bursts.stop(~now.masks[np.arange(n_envs), bursts.actions[:, 0]])
        # Bursts that shrank with the episodes could never reach a route that is longer than the one already found.
        longest = max(self.frame.horizon, self.schedule.episode_length)
        randomly = bursts.advance(self._random_actions(now.masks), share, longest, self.rng)
        if randomly.all():
            actions = bursts.actions.copy()
        else:
            with th.no_grad():
                inputs = as_tensors((now.observations, self._members, now.masks), self.device)
                actions = self.policy.act(*inputs).cpu().numpy() if self._closing else self._explore(*inputs)
            if randomly.any():
                actions = np.where(randomly[:, None], bursts.actions, actions)
        actions = actions.reshape(n_envs, *self.action_space.shape or ())
        return self.policy.unscale_action(actions) if self.policy.squash_output else actions.copy(), actions

    def _random_share(self) -> float:
        return self.schedule.random_share

    def _begin_episodes(self, lanes: np.ndarray) -> None:
        super()._begin_episodes(lanes)
        self._bursts.stop(lanes)
        assert self._learner is not None
        if self._closing:
            self._members[lanes] = self._closing.begin(np.flatnonzero(lanes), self.lifetime_timesteps)
        else:
            self._members[lanes] = self._learner.draw_members(int(lanes.sum()))

    def _end_episode(self, lane: int, episode: Sample) -> None:
        if self._closing:
            self._closing.end(lane, int(self._members[lane]), episode)

    def _judge(self, episodes: Sample) -> None:
        self.verdicts = [limit.judge(episodes) for limit in self.limits]
        self.unmet_limits = [str(each.limit) for each in self.verdicts if each.status != "met"]

    def _warn_of_doubts(self, stacklevel: int) -> None:
        doubts = [verdict for verdict in self.verdicts if verdict.status != "met"]
        for doubt in [self.caveat, *doubts] if self.caveat else doubts:
            warnings.warn(str(doubt), stacklevel=stacklevel)

    @property
    def warmup_progress(self) -> float:
        return self.schedule.focus

    @property
    def caveat(self) -> str | None:
        seeks_the_mean = is_linear(self.risk) and not self.limits
        if self._learner is not None or self.schedule.focus == 1 or not self._n_updates or seeks_the_mean:
            return None
        return (
            "Training stopped during the risk warm-up, so this policy may be bolder than you asked. Learn for longer."
        )

    def _check_settings(self) -> None:
        check_objective(self.risk)
        if not isinstance(self.limits, list | tuple) or not all(isinstance(each, Limit) for each in self.limits):
            raise TypeError(f"limits must be a list of Limit, got {self.limits!r}")
        super()._check_settings()
        check_number("tau", self.tau, above=0, at_most=1)
        for name, least in {"gradient_steps": -1, "n_steps": 1, "target_update_interval": 1}.items():
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), at_least=least)
        for name in ("learning_rate", "max_grad_norm"):
            if not (getattr(self, name) is None or callable(getattr(self, name))):
                check_number(name, getattr(self, name), at_least=0)

    def _build(self) -> None:
        super()._build()
        self.frame, self.family, self.schedule, self.debts = Frame(), Family(self.outcomes), Schedule(), Debts()

    def _convert_train_freq(self) -> None:
        if self.train_freq is not None:
            super()._convert_train_freq()

    def _default_timesteps(self, env: VecEnv) -> int:
        return 100_000

    def _parts(self) -> dict[str, Stateful]:
        return {"frame": self.frame, "family": self.family, "schedule": self.schedule, "debts": self.debts}

    def _excluded_save_params(self) -> list[str]:
        of_a_run = ["_learner", "_closing", "_members", "_bursts", "_next_survey"]
        return [*super()._excluded_save_params(), *of_a_run, "confirmation"]


def _batch(rows: Any, index: int, size: int) -> Any:
    return select(rows, slice(index * size, (index + 1) * size))
