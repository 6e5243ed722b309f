"""The envs that a sweep trains and scores on, in a form that can travel to a worker."""

import copy
import warnings
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import gymnasium as gym
from stable_baselines3.common.vec_env import VecEnv

from sb3_risk.evaluation.identity import digest, env_behaviour
from sb3_risk.rollouts.batched_env import array_dynamics
from sb3_risk.rollouts.env_setup import as_vec_env
from sb3_risk_envs import Allocation, ArrayEnv

EnvSource = gym.Env | Callable[[], Any]
Kwargs = dict[str, Any] | None


@dataclass(frozen=True)
class Problem:
    """`eval_env` is `env` itself unless the models are scored on another."""

    env: EnvSource
    eval_env: EnvSource

    @classmethod
    def of(cls, env: str | EnvSource, kwargs: Kwargs, eval_env: str | EnvSource | None, eval_kwargs: Kwargs) -> Self:
        """From `frontier`'s arguments."""
        training = _portable(env, kwargs)
        if eval_env is not None:
            return cls(training, _portable(eval_env, eval_kwargs))
        held_out = {"period": "test"} if _is_allocation(training) else {}
        changes: dict[str, Any] = held_out | (eval_kwargs or {})
        if held_out and (kwargs or {}).get("period", "train") != "train" and changes["period"] == "test":
            warnings.warn("The models train on the test period too, so their scores will flatter them", stacklevel=3)
        if not changes:
            return cls(training, training)
        if isinstance(env, str):
            return cls(training, _portable(env, (kwargs or {}) | changes))
        with closing(_make(env)) as made:
            spec = made.spec if isinstance(made, gym.Env) else None
        if spec is None or any(wrapper.kwargs is None for wrapper in spec.additional_wrappers):
            raise ValueError(f"frontier cannot remake this env with {changes} to score the models. Pass eval_env.")
        return cls(training, partial(gym.make, spec, **changes))

    @property
    def envs(self) -> list[EnvSource]:
        return [self.env] if self.eval_env is self.env else [self.env, self.eval_env]

    def identity(self) -> str | None:
        """A digest of the envs' settings and behaviour, or `None` if one plays differently under the same seed."""
        parts = []
        for source in self.envs:
            with opened(source) as first, opened(source) as second:
                if (behaviour := env_behaviour(first)) != env_behaviour(second):
                    return None
            parts += [source.unwrapped if isinstance(source, gym.Env) else source, behaviour]
        return digest(parts)


def opened(source: EnvSource) -> closing[VecEnv]:
    """A new copy of the env, for a `with` block."""
    return closing(as_vec_env(_make(source)))


def _make(source: EnvSource) -> Any:
    return source() if callable(source) else copy.deepcopy(source)


def _is_allocation(source: EnvSource) -> bool:
    with opened(source) as env:
        return env.has_attr("dynamics") and isinstance(env.get_attr("dynamics")[0], Allocation)


def _portable(env: str | EnvSource, kwargs: Kwargs) -> EnvSource:
    """The env in a form that needs neither the registry nor the price file, which a worker may lack."""
    if not isinstance(env, str):
        if kwargs:
            raise TypeError("env_kwargs and eval_env_kwargs go with an env id")
        return env
    with gym.make(env, **(kwargs or {})) as made:
        dynamics = array_dynamics(made)
    return ArrayEnv(dynamics) if dynamics else partial(gym.make, made.spec)  # type: ignore[arg-type]
