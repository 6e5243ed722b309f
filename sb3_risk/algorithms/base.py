"""Where the episodic algorithms meet SB3: envs, policies, seeds and the course of a run."""

import warnings
from abc import abstractmethod
from typing import Any, ClassVar, Self

import numpy as np
import torch as th
from gymnasium import spaces
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from sb3_contrib.common.maskable.utils import is_masking_supported
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ConvertCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_risk.policies import check_actor_critic, with_defaults
from sb3_risk.rollouts.batched_env import array_dynamics
from sb3_risk.rollouts.callback_support import BatchProgressBar, check_separate_eval_envs
from sb3_risk.rollouts.env_setup import AnyEnv, as_vec_env, check_trainable
from sb3_risk.saving import SafeSaving
from sb3_risk.threads import is_small, threads_for
from sb3_risk_envs.checks import check_number


class OnPolicyBase(SafeSaving, OnPolicyAlgorithm):
    """SB3's `OnPolicyAlgorithm`, with a default budget, checked settings and independent random streams."""

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = PPO.policy_aliases
    _batch_start: int

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: AnyEnv | None,
        *,
        n_steps: int | None = None,
        gamma: float = 1.0,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        device: th.device | str = "auto",
        **kwargs: Any,
    ) -> None:
        check_actor_critic(policy)
        settings: dict[str, Any] = {
            "policy": policy,
            "env": None if env is None else as_vec_env(env, kwargs.get("verbose", 0)),
            "n_steps": n_steps,
            "supported_action_spaces": (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary),
        }
        super().__init__(
            gamma=gamma, use_sde=use_sde, sde_sample_freq=sde_sample_freq, device=device, **settings, **kwargs
        )
        self.policy_defaults: dict[str, Any] = {}
        if self.env is not None:
            self.policy_class, self.policy_defaults = with_defaults(
                self.policy_class, self.observation_space, self.action_space, is_masking_supported(self.env)
            )
        self.lifetime_timesteps = 0
        self.random_stream: int | None = None
        self.collecting = False
        self._automatic_device = device == "auto"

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
        settings: dict[str, Any] = {
            "policy_kwargs": architecture,
            "use_sde": model.use_sde,
            "_init_setup_model": False,
        } | kwargs
        new = cls(model.policy_class, model.env if env is None else env, **settings)
        if (new.observation_space, new.action_space) != (model.observation_space, model.action_space):
            raise ValueError("The env's observation and action spaces must be those of the model")
        if model.get_vec_normalize_env() is not None and new.get_vec_normalize_env() is None:
            raise ValueError("The model was trained under VecNormalize, so env must be wrapped in it too")
        new.policy_class, new.policy_defaults = model.policy_class, dict(getattr(model, "policy_defaults", {}))
        new._setup_model()
        new.policy.load_state_dict(model.policy.state_dict())
        return new

    @abstractmethod
    def _default_timesteps(self) -> int:
        """The budget of `learn()`."""

    def _check_settings(self) -> None:
        check_number("gamma", self.gamma, at_least=0, at_most=1)
        if self.use_sde:
            raise ValueError("use_sde=True is not supported: gSDE's log-probabilities are not an episode's likelihood")
        if self.env is not None:
            self._check_env(self.env)

    def _check_env(self, env: VecEnv) -> None:
        check_trainable(env)
        if self._masked and not is_masking_supported(env):
            raise ValueError(f"{self.policy_class.__name__} needs an env with an action_masks() method")

    def _setup_model(self) -> None:
        if not hasattr(self, "observation_space"):
            raise ValueError("env is None: pass an env, a VecEnv or an env id")
        self._check_settings()
        self._setup_lr_schedule()
        self.set_random_seed(self.seed)
        policy_class: Any = self.policy_class
        self.policy = policy_class(
            self.observation_space, self.action_space, self.lr_schedule, **self.policy_defaults | self.policy_kwargs
        )
        if self._automatic_device and is_small(self.policy):
            self.device = th.device("cpu")
        self.policy.to(self.device)

    def set_random_seed(self, seed: int | None = None) -> None:
        super().set_random_seed(seed)
        if seed is not None or self.random_stream is None:
            self.random_stream = int(np.random.randint(2**31))
        if seed is not None and self.env is not None:
            # SB3 seeds lane i with seed + i, so that runs with seeds 0 and 1 would share all lanes but one.
            self.env.seed(self.random_stream + self.lifetime_timesteps)

    @staticmethod
    def _wrap_env(env: AnyEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        return as_vec_env(env, verbose, monitor_wrapper)

    def set_env(self, env: AnyEnv, force_reset: bool = True) -> None:
        """As in SB3, but the number of envs may change, and an id is accepted."""
        vec_env = as_vec_env(env, self.verbose)
        self._check_env(vec_env)
        n_envs, self.n_envs = self.n_envs, vec_env.num_envs
        try:
            super().set_env(vec_env)
        except ValueError:
            self.n_envs = n_envs
            raise

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, Any]:
        """As in SB3. `action_masks` is for maskable policies."""
        if self._masked and action_masks is None:
            warnings.warn(
                "This model was trained with action masks, so without them it may act invalidly", stacklevel=2
            )
        masks = {} if action_masks is None else {"action_masks": action_masks}
        return self.policy.predict(observation, state, episode_start, deterministic, **masks)

    def learn(
        self,
        total_timesteps: int | None = None,
        callback: MaybeCallback = None,
        log_interval: int = 1,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """As in SB3, but `total_timesteps` has a default. The last batch finishes its episodes, so it may overshoot."""
        env = self._vec_env
        budget = self._default_timesteps() if total_timesteps is None else total_timesteps
        check_number("total_timesteps", budget, at_least=0)
        # The env may have been stepped since the last run, so this one starts with a reset.
        self._last_obs = None
        # A resumed run continues as if it had never been saved, and does not replay its first episodes.
        self.rng = np.random.default_rng([self.random_stream or 0, self.lifetime_timesteps])
        self._begin_run(int(budget))
        bar, callback = BatchProgressBar(), self._as_callback(callback)
        if not array_dynamics(env):
            check_separate_eval_envs(callback, env)
        try:
            with threads_for(self.policy) as self._helper:
                watchers = CallbackList([callback, bar]) if progress_bar else callback
                name = tb_log_name or type(self).__name__
                super().learn(int(budget), watchers, log_interval, name, reset_num_timesteps)
        except KeyboardInterrupt:
            self._end_run()
            raise
        finally:
            self.collecting = False
            if hasattr(bar, "pbar"):
                bar.pbar.close()
        self._end_run()
        return self

    def _begin_run(self, budget: int) -> None:
        """Called as `learn` starts."""

    def _end_run(self) -> None:
        """Called as `learn` finishes, is stopped by a callback, or is interrupted."""

    @staticmethod
    def _as_callback(callback: MaybeCallback) -> BaseCallback:
        if isinstance(callback, BaseCallback):
            return callback
        return CallbackList(callback) if isinstance(callback, list) else ConvertCallback(callback)

    @property
    def _vec_env(self) -> VecEnv:
        if self.env is None:
            raise ValueError("This model has no env to learn in: pass env= to load, or call set_env")
        return self.env

    @property
    def _budget(self) -> int:
        return max(1, self._total_timesteps - self._num_timesteps_at_start)

    @property
    def _batch_share(self) -> float:
        """The share of this call's budget that the latest batch took."""
        return min(1.0, (self.num_timesteps - self._batch_start) / self._budget)

    @property
    def _run_progress(self) -> float:
        """How far through this call of `learn` the middle of the latest batch lies.

        SB3's own progress counts earlier calls too, so in a loop of short calls it would always be near the end.
        """
        end = min(self.num_timesteps, self._total_timesteps)
        return ((self._batch_start + end) / 2 - self._num_timesteps_at_start) / self._budget

    @property
    def _masked(self) -> bool:
        return issubclass(self.policy_class, MaskableActorCriticPolicy)

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        # The last batch overshoots, which would take a linear schedule below zero.
        super()._update_current_progress_remaining(min(num_timesteps, total_timesteps), total_timesteps)

    def _excluded_save_params(self) -> list[str]:
        transient = ["actor", "rng", "_helper", "collecting", "_automatic_device", "_last_obs", "_last_original_obs"]
        return [*super()._excluded_save_params(), *transient, "_last_episode_starts"]
