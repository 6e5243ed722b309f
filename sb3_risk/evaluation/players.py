"""Gives every kind of model the same interface: a batch of observations in, a batch of actions out."""

import inspect
from functools import partial
from typing import Any

import numpy as np
from sb3_contrib.common.maskable.utils import get_action_masks, is_masking_supported
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_risk.actor import Actor, make_actor
from sb3_risk.algorithms.base import OnPolicyBase
from sb3_risk.rollouts.batched_env import array_dynamics
from sb3_risk.rollouts.play import Choice, Rows, select
from sb3_risk_envs import Dynamics
from sb3_risk_envs.dynamics import checked_actions


class Player:
    """Plays a function of one observation, or of a batch."""

    recurrent = False
    episode_starts: np.ndarray | None = None

    def __init__(self, model: Any, env: VecEnv, batched: bool | None) -> None:
        owner = getattr(model.func if isinstance(model, partial) else model, "__self__", None)
        self.model, self.env, self._batched = model, env, isinstance(owner, Dynamics) if batched is None else batched

    def __call__(self, observations: Rows) -> Choice:
        dynamics = array_dynamics(self.env)
        n_lanes = len(observations) if dynamics else self.env.num_envs
        if self._batched:
            actions = np.asarray(self.model(observations))
        else:
            actions = np.array([self.model(select(observations, lane)) for lane in range(n_lanes)])
        if dynamics:
            return Choice(checked_actions(actions, self.env.action_space, n_lanes))
        return Choice(actions.reshape(n_lanes, *(self.env.action_space.shape or ())))


class ModelPlayer(Player):
    """Plays anything that has SB3's `predict`."""

    def __init__(self, model: Any, env: VecEnv, deterministic: bool, rng: np.random.Generator) -> None:
        self.model, self.env, self._deterministic, self._rng = model, env, deterministic, rng
        self._policy = getattr(model, "policy", model)
        self.recurrent = hasattr(self._policy, "lstm_actor")
        self._masked = "action_masks" in inspect.signature(self._policy.predict).parameters and is_masking_supported(
            env
        )
        self._actor: Actor | None = None
        self._normalizer, self._state = None, None
        if not isinstance(model, BaseAlgorithm):
            return
        if model.observation_space.shape != env.observation_space.shape:
            raise ValueError(f"The model observes {model.observation_space}, but env gives {env.observation_space}")
        if (normalizer := model.get_vec_normalize_env()) and normalizer.norm_obs and not unwrap_vec_normalize(env):
            if normalizer.observation_space.shape != env.observation_space.shape:
                raise ValueError("Wrap env in a VecNormalize at the same place as in the model's own env")
            self._normalizer = normalizer
        stock_predict = type(model).predict in (BaseAlgorithm.predict, OnPolicyBase.predict)
        if stock_predict and not deterministic and type(actor := make_actor(model.policy)) is not Actor:
            model.policy.set_training_mode(False)
            self._actor = actor

    def __call__(self, observations: Rows) -> Choice:
        n_lanes = len(observations) if array_dynamics(self.env) else self.env.num_envs
        if self._normalizer is not None:
            observations = self._normalizer.normalize_obs(observations)
        if self._actor is not None:
            return self._actor.sample(observations, self._rng)
        if not self._deterministic and hasattr(self.model, "exploration_rate"):
            # DQN flips one coin for all lanes, which would tie their episodes together.
            actions = self._predict(observations, deterministic=True)
            explores = self._rng.random(n_lanes) < self.model.exploration_rate
            return Choice(np.where(explores, self._rng.integers(self.model.action_space.n, size=n_lanes), actions))
        if not self._deterministic and getattr(self.model, "use_sde", False):
            # gSDE would reuse one draw of noise throughout, and that draw belongs to the training run.
            noise = vars(getattr(self._policy, "actor", self._policy).action_dist)
            held = dict(noise)
            self._policy.reset_noise(n_lanes)
            actions = self._predict(observations, deterministic=False)
            noise.update(held)
            return Choice(actions)
        return Choice(self._predict(observations, self._deterministic))

    def _predict(self, observations: Rows, deterministic: bool) -> np.ndarray:
        extra: dict[str, Any] = {"action_masks": get_action_masks(self.env)} if self._masked else {}
        if self.recurrent:
            extra |= {"state": self._state, "episode_start": self.episode_starts}
        actions, self._state = self.model.predict(observations, deterministic=deterministic, **extra)
        return actions
