"""The base of the episode-return algorithms. It holds the parts, and passes each batch through them."""

import sys
import warnings
from collections.abc import Sequence
from concurrent.futures import Executor
from typing import Any, ClassVar, Self

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import update_learning_rate
from stable_baselines3.common.vec_env import VecEnv

from sb3_risk import policies
from sb3_risk.algorithms.on_policy import OnPolicyBase
from sb3_risk.hardware import check_compiler, threads_for
from sb3_risk.learning.advantages import AdvantageEstimator
from sb3_risk.learning.critic import Critic, descend, progress_of
from sb3_risk.learning.endings import AverageWeights, BestWeights
from sb3_risk.learning.exploration import ActionNoise, Sharpening, Temperature
from sb3_risk.learning.scorer import make_scorer
from sb3_risk.learning.settings import CLOSING_SHARE, Arguments, Settings, default_budget
from sb3_risk.learning.state import Stateful
from sb3_risk.learning.warm_up import WarmUp
from sb3_risk.limits import Limit, Verdict
from sb3_risk.measures import RiskMeasure
from sb3_risk.measures.compound import check_objective
from sb3_risk.measures.dependence import spaced
from sb3_risk.measures.sample import Sample
from sb3_risk.objective import Objective, outcomes_in
from sb3_risk.outcomes import Outcome
from sb3_risk.rollouts.adapters import VecEnvAdapter, View
from sb3_risk.rollouts.bridges import Clock, Locals, make_bridge
from sb3_risk.rollouts.buffer import EpisodeBuffer
from sb3_risk.rollouts.callback_support import check_separate_eval_envs, reads_steps
from sb3_risk.rollouts.collector import Collector
from sb3_risk.rollouts.cuts import Cuts
from sb3_risk.rollouts.env_setup import AnyEnv
from sb3_risk.rollouts.rows import as_tensors, rows_at_once, select
from sb3_risk.rollouts.tracker import Tracker
from sb3_risk.rollouts.windows import adapt_task, check_window
from sb3_risk_envs.checks import check_count, check_number
from sb3_risk_envs.dynamics import MAX_HORIZON

MAX_BATCH_EPISODES = 10_000_000


class EpisodicAlgorithm(OnPolicyBase):
    """Every objective here has the gradient E[u(R)·Σ∇log π]. A subclass's `train` supplies u and descends its loss.

    `None` picks a value from the budget and the episodes' length. Other arguments are those of SB3's PPO.

    :param n_episodes: the batch size in episodes, rounded up to a whole number per env
    :param n_steps: the least number of steps per env in a batch
    :param learning_rate: by default it falls to 0 over each call of `learn`
    :param ent_coef: by default it starts high enough to keep the policy random, and falls during the first run
    :param gamma: below 1, R is the discounted return
    :param baseline: whether a critic of u(R) turns utilities into advantages
    :param gae_lambda: by default advantages also reach further wherever the critic is shown to be biased
    :param normalize_advantage: whether to divide by a running scale, which makes the reward's units irrelevant
    :param risk_warmup: the share of the first run over which the objective is brought into focus; by default, as needed
    :param narrow_noise: whether a stock policy's randomness is taken away during each call
    :param max_grad_norm: by default gradients are not clipped, as that would discount rare large losses
    :param window: for a task that never ends, the number of steps that count as one episode
    :param max_episode_steps: a longer episode is an error, unless it is cut as lost
    :param compile: whether the loss goes through `torch.compile`, which repays its start-up on a long run
    """

    #: Whether `train` takes many steps on a batch, which calls for other defaults.
    many_steps: ClassVar[bool] = False
    #: Whether `train` follows `objective.utilities`, and so serves any measure, outcome and limit.
    any_objective: ClassVar[bool] = False

    risk: RiskMeasure
    limits: Sequence[Limit] = ()
    rollout_buffer: EpisodeBuffer
    collector: Collector
    #: Only while `learn` runs.
    _bridge: Clock | None = None

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: AnyEnv | None,
        learning_rate: float | Schedule | None = None,
        *,
        n_episodes: int | None = None,
        baseline: bool = True,
        normalize_advantage: bool = True,
        risk_warmup: float | None = None,
        narrow_noise: bool = True,
        window: int | None = None,
        max_episode_steps: int = MAX_HORIZON,
        compile: bool = False,
        **kwargs: Any,
    ) -> None:
        self.n_episodes = n_episodes
        self.baseline = baseline
        self.normalize_advantage = normalize_advantage
        self.risk_warmup = risk_warmup
        self.narrow_noise = narrow_noise
        self.window = window
        self.max_episode_steps = max_episode_steps
        self.compile = compile
        self.mean_episode_length: float | None = None
        self.verdicts: list[Verdict] = []
        self.unmet_limits: list[str] = []
        #: The outcomes' states that the critic was built to see. `load` may bring a new objective to an old critic.
        self.critic_inputs = Tracker(self.outcomes).names if self.any_objective else []
        super().__init__(policy, env, learning_rate, **kwargs)

    def _run(self, total_timesteps: int, callback: BaseCallback, helper: Executor | None, **options: Any) -> None:
        self._plan_run(total_timesteps, callback)
        log_interval, self._last_obs = options.pop("log_interval"), None
        total_timesteps, callback = self._setup_learn(total_timesteps, callback, **options)
        shown: Any = Locals(locals() | options | {"env": self.env, "rollout_buffer": self.rollout_buffer}, self._values)
        callback.on_training_start(shown, globals())
        self._begin_run(callback, helper)
        collector, plan, judged = self.collector, self.plan, []
        try:
            iteration = 0
            while collector.n_steps < plan.budget:
                if judging := collector.n_steps >= plan.training_budget:
                    # A verdict takes its episodes to be independent.
                    collector.twins = False
                if not self.collect_rollouts(self.env, callback, self.rollout_buffer, 0):  # type: ignore[arg-type]
                    break
                if log_interval is not None and (iteration := iteration + 1) % log_interval == 0:
                    self.dump_logs(iteration)
                if judging:
                    judged.append(self.rollout_buffer.episode_outcomes)
                else:
                    self._update()
        finally:
            self._end_run(Sample.joined(judged))
        callback.on_training_end()

    def _plan_run(self, budget: int, callback: BaseCallback) -> None:
        """Resolve the settings, and refuse a run that cannot work, before anything has changed."""
        env, objective = self.env, self.objective
        assert env is not None
        self._check_settings()
        if self.compile:
            check_compiler(self.device)
        objective.aim(self.risk, self.limits)
        given = {name: getattr(self, name, None) for name in Arguments._fields}
        arguments = Arguments(**given | {"stock": policies.is_stock(self.policy_class)})  # type: ignore[arg-type]
        self.plan = Settings(arguments, env, budget, bool(self.limits), 1 + self._compares_episodes)
        adapter = adapt_task(
            env, self.window, self.gamma, self.max_episode_steps, not reads_steps(callback), self.outcomes, self.cuts
        )
        if isinstance(adapter, VecEnvAdapter):
            check_separate_eval_envs(callback, env)
        # A resumed run continues as if it had never been saved, and does not replay its first episodes.
        self.rng = np.random.default_rng([self.random_stream or 0, self.lifetime_timesteps])
        self.collector = Collector(
            adapter, self.rollout_buffer, self.plan.batch, self.rng, self.baseline, self.mean_episode_length
        )
        self._check_budget()

    def _check_budget(self) -> None:
        policies.hold_still(self.policy)
        unseen = self.objective.tail_episodes - len(self.objective.recent_returns)
        self.collector.check_run(self.make_sampler(self.rng), self.plan.budget, unseen)

    def _begin_run(self, callback: BaseCallback, helper: Executor | None) -> None:
        if (inputs := Tracker(self.outcomes).names) != self.critic_inputs:
            self.critic_inputs = inputs
            self._build_critic()
            self.advantages.critic = self.critic if self.baseline else None
        self._bridge, self.advantages.helper = make_bridge(callback, self.collector.adapter), helper
        if isinstance(self.collector.adapter, VecEnvAdapter):
            self.collector.adapter.start = self._last_obs
        # After a trial run, a much longer one warms up afresh. The later calls of a loop do not.
        self._afresh = afresh = self.plan.budget > 2 * self.lifetime_timesteps
        share = self.plan.search_share if self.risk_warmup is None else self.risk_warmup
        self.warm_up.begin(self.objective.measures, share, afresh)
        self.temperature.begin(afresh)
        if self.plan.narrows:
            self.noise.begin(self.policy.log_std.data.view(-1))
        self.sharpening.begin(self.policy, self.plan.sharpens)
        self.ending = AverageWeights(self.policy) if self.limits else BestWeights(self.policy, self.risk)
        if self.compile:
            self.critic.use_compiler()
        self._judge(Sample())

    def collect_rollouts(self, env: VecEnv, callback: BaseCallback, rollout_buffer: Any, n_rollout_steps: int) -> bool:
        """Fill `self.rollout_buffer` with one batch of episodes. False if a callback stopped the run."""
        collector, buffer, bridge, plan = self.collector, self.rollout_buffer, self._bridge, self.plan
        assert bridge is not None, "Batches are collected only within learn()"
        callback.on_rollout_start()
        policies.hold_still(self.policy)
        start = collector.n_steps
        budget = plan.training_budget if start < plan.training_budget else plan.budget
        self.cuts.progress = min(1.0, start / plan.training_budget)
        persistence = plan.persistence(start, self.mean_episode_length) if self._afresh else 0
        if not all(map(bridge.on_step, collector.collect(self.make_sampler(self.rng, persistence), budget))):
            return False
        if start == 0:
            self._check_budget()
        self._batch_span = start, collector.n_steps
        self.lifetime_timesteps += collector.n_steps - start
        self.mean_episode_length = buffer.mean_length
        self.cuts.add(buffer.is_cut, judged=start >= plan.training_budget)
        self._episode_num += buffer.n_episodes
        infos = collector.final_infos(self._stats_window_size)
        self._update_info_buffer(infos, np.ones(len(infos), bool))
        self._record(self.objective.metrics(buffer.episode_outcomes) | {"rollout/episodes": buffer.n_episodes})
        if not bridge.on_batch(buffer, last=collector.n_steps >= plan.budget):
            return False
        callback.on_rollout_end()
        return True

    def _update(self) -> None:
        """`train`, and all else that changes with a batch."""
        buffer, plan, (start, end) = self.rollout_buffer, self.plan, self._batch_span
        budget, earlier = plan.training_budget, self._num_timesteps_at_start
        self._update_current_progress_remaining(earlier + end, earlier + budget)
        # SB3's progress counts earlier calls too, so in a loop of short calls it would always be near the end.
        progress, self.batch_share = (start + min(end, budget)) / 2 / budget, min(1.0, (end - start) / budget)
        # Without a cap, nothing would stop a Gaussian's noise from growing.
        heated = plan.narrows or not isinstance(self.action_space, spaces.Box)
        temperature = heated * self.advantages.typical * self.temperature.cool(buffer, progress / plan.search_share)
        remaining = self._current_progress_remaining
        self.settings = plan.for_update(buffer, progress, remaining, temperature, self.advantages.precision)
        self.warm_up.advance(self.batch_share, buffer.episode_outcomes.values() if self.risk_warmup is None else ())
        self.objective.exploring = self._afresh and progress < plan.search_share
        if self._n_updates == 0 or not self.critic.progress.count:
            self._update_input_scaling()
        update_learning_rate(self.policy.optimizer, self.settings.learning_rate)
        self.scorer = make_scorer(self.policy, buffer, self.settings.entropy_weight, self.settings.overhang_weight)
        try:
            self.train()
            if plan.sharpens and progress > 1 - CLOSING_SHARE and end < budget:
                self.sharpening.sharpen(self.scorer.sharpness_slopes(), self.batch_share / CLOSING_SHARE)
        finally:
            self.advantages.wait_for_critic()
            # It holds the batch's observations, which must be freed before the next.
            del self.scorer
        if plan.narrows:
            default_rate = self.settings.learning_rate if self.learning_rate is None else None
            self.noise.narrow(self.policy.log_std.data.view(-1), min(1, end / budget), default_rate)
        # New statistics move the policy. A falling learning rate cannot undo that, nor can an average of weights.
        if progress < plan.search_share:
            self._update_input_scaling()
        # A cut flatters an episode's return, so such batches are no evidence of which weights were best.
        if self.ending.add(buffer.episode_outcomes.take(slice(0 if self.cuts.begun else None)), min(1, end / budget)):
            self.sharpening.withheld = 0.0
            self.logger.record("train/went_back", 1)
        self._n_updates += 1
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self._record(self.settings.metrics() | self.advantages.metrics | {"train/warmup": self.warm_up.progress})

    def _descend(self, loss: th.Tensor) -> None:
        """One step of the policy's optimizer."""
        descend(self.policy.optimizer, loss, self.max_grad_norm)

    def _end_run(self, judged: Sample) -> None:
        """`judged` are episodes of the policy as it now is."""
        self._bridge = self.advantages.helper = None
        if isinstance(self.collector.adapter, VecEnvAdapter):
            self.collector.adapter.playing = False
        if self.plan.narrows:
            self.noise.end(self.policy.log_std.data.view(-1))
        if self.use_sde:
            self.policy.reset_noise()
        self.sharpening.end()
        self._judge(Sample() if self.cuts.n_cut else spaced(judged, self.n_envs) if self.window else judged)
        if sys.exception() is None or isinstance(sys.exception(), KeyboardInterrupt):
            for doubt in filter(None, [self.caveat, *(each for each in self.verdicts if each.status != "met")]):
                warnings.warn(str(doubt), stacklevel=4)

    def _judge(self, episodes: Sample) -> None:
        self.verdicts = [limit.judge(episodes) for limit in self.limits]
        self.unmet_limits = [str(verdict.limit) for verdict in self.verdicts if verdict.status != "met"]

    def _update_input_scaling(self) -> None:
        buffer = self.rollout_buffer
        steps = self.rng.choice(buffer.pos, min(buffer.pos, 2048, rows_at_once(self.observation_space)), replace=False)
        observations, progress = as_tensors(select((buffer.observations, progress_of(buffer)), steps), self.device)
        for extractor in (self.policy.pi_features_extractor, self.critic.features_extractor):
            policies.update_scaling(self.policy, extractor, observations)
        self.critic.progress.update(progress)

    def _values(self, view: View) -> th.Tensor:
        with th.no_grad():
            return self.critic(*as_tensors((view.observations, progress_of(view)), self.device))[0]

    def _record(self, metrics: dict[str, Any]) -> None:
        for name, value in metrics.items():
            self.logger.record(name, value)

    @property
    def outcomes(self) -> list[Outcome]:
        """Those that the objective and the limits name."""
        return outcomes_in(self.risk, self.limits)

    @property
    def warmup_progress(self) -> float:
        return self.warm_up.progress

    @property
    def caveat(self) -> str | None:
        if self._bridge is not None or self.warmup_progress == 1 or not self.lifetime_timesteps:
            return None if self._bridge else self.cuts.caveat
        return (
            f"Training stopped {self.warmup_progress:.0%} of the way through the risk warm-up, so this policy may be "
            "bolder and more random than you asked. Call learn() again, or set risk_warmup=0 for runs that stop early."
        )

    def _check_settings(self) -> None:
        check_objective(self.risk)
        if not isinstance(self.limits, list | tuple) or not all(isinstance(limit, Limit) for limit in self.limits):
            raise TypeError(f"limits must be a list of Limit, got {self.limits!r}")
        if not self.any_objective and (self.limits or self.outcomes):
            raise ValueError(self._refusal(" or ".join(map(str, self.limits or [self.risk]))))
        super()._check_settings()
        check_number("risk_warmup", self.risk_warmup or 0, at_least=0, at_most=1)
        check_window(self.window, self.gamma, self.baseline)
        if self.use_sde and not self.many_steps:
            raise ValueError("use_sde=True needs RiskPPO: this algorithm's gradient needs an episode's true likelihood")
        for name, most in {"max_episode_steps": None, "n_steps": None, "n_episodes": MAX_BATCH_EPISODES}.items():
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), at_most=most)
        if not issubclass(self.rollout_buffer_class or EpisodeBuffer, EpisodeBuffer):
            raise ValueError("rollout_buffer_class must be a subclass of sb3_risk.rollouts.buffer.EpisodeBuffer")
        if self.n_episodes == 1 and self._compares_episodes:
            raise ValueError(
                f"n_episodes=1 is too small a batch: {type(self).__name__} needs at least 2 for {self.risk}"
            )

    @property
    def _follows_ppo(self) -> bool:
        """Whether `n_epochs` and `ent_coef` act as in the PPO script that they were tuned in."""
        return self.many_steps and (self.use_sde or policies.is_recurrent(self.policy))

    @property
    def _compares_episodes(self) -> bool:
        """Whether an episode's utility depends on the others in its batch."""
        return any(measure.min_episodes > 1 for measure in [self.risk, *(limit.measure for limit in self.limits)])

    def _build(self) -> None:
        super()._build()
        self._build_critic()
        both_spaces = self.observation_space, self.action_space
        buffer_class: Any = self.rollout_buffer_class or EpisodeBuffer
        self.rollout_buffer = buffer_class(0, *both_spaces, self.device, gamma=self.gamma, **self.rollout_buffer_kwargs)
        self.warm_up, self.temperature, self.noise = WarmUp(), Temperature(), ActionNoise()
        self.sharpening, self.cuts = Sharpening(), Cuts()
        # Only a paper's literal rule, with no baseline, leaves its utilities as they are.
        wide, normalize = self.many_steps, self.normalize_advantage
        self.objective = Objective(self.risk, self.limits, self.warm_up, wide, centres=self.baseline or wide)
        critic = self.critic if self.baseline else None
        self.advantages = AdvantageEstimator(critic, normalize, normalize and wide, evenly=wide)

    def _build_critic(self) -> None:
        with threads_for(None):
            self.critic = Critic(self.policy, len(self.critic_inputs))

    def _default_timesteps(self, env: VecEnv) -> int:
        budget = default_budget(env, self.many_steps, bool(self.limits))
        # Windows are played on the env's own lanes, so array dynamics are no faster than their number.
        return min(budget, 2_000_000 * env.num_envs) if self.window else budget

    @classmethod
    def from_model(cls, model: OnPolicyAlgorithm, env: AnyEnv | None = None, **kwargs: Any) -> Self:
        new = super().from_model(model, env, **kwargs)
        if isinstance(model, EpisodicAlgorithm):
            new.noise.load_state_dict(model.noise.state_dict())
            new.sharpening.load_state_dict(model.sharpening.state_dict())
        return new

    def set_parameters(self, *args: Any, **kwargs: Any) -> None:
        """As in SB3. The next run explores with at least the action noise of a new policy."""
        super().set_parameters(*args, **kwargs)
        self.sharpening.withheld = 0.0
        if hasattr(self.policy, "log_std"):
            initial = ((self.policy_defaults or {}) | self.policy_kwargs).get("log_std_init", 0.0)
            self.noise.withheld = (initial - self.policy.log_std.data.view(-1)).relu().tolist()

    def set_env(self, env: AnyEnv, force_reset: bool = True) -> None:
        super().set_env(env, force_reset)
        self.objective.recent_returns, self.cuts = [], Cuts()

    def _parts(self) -> dict[str, Stateful]:
        names = "objective", "warm_up", "advantages", "temperature", "noise", "sharpening", "cuts"
        return {name: getattr(self, name) for name in names} | {"trust": self.advantages.trust}

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer", "critic", "critic.optimizer"], []

    def _excluded_save_params(self) -> list[str]:
        of_a_run = ["plan", "settings", "collector", "scorer", "ending", "rng", "batch_share", "_batch_span"]
        of_a_run += ["_bridge", "_afresh"]
        return [*super()._excluded_save_params(), *of_a_run, "_last_obs", "_last_original_obs", "_last_episode_starts"]
