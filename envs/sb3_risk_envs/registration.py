"""The environments' Gymnasium ids."""

from functools import partial
from typing import Any

import gymnasium as gym

from sb3_risk_envs.allocation import Allocation
from sb3_risk_envs.dynamics import Dynamics
from sb3_risk_envs.hedging import Hedging
from sb3_risk_envs.option import AmericanOption
from sb3_risk_envs.portfolio import Portfolio
from sb3_risk_envs.views import ArrayEnv, ArrayVectorEnv

DYNAMICS: dict[str, type[Dynamics]] = {
    "Portfolio-v0": Portfolio,
    "AmericanOption-v0": AmericanOption,
    "Allocation-v0": Allocation,
    "Hedging-v0": Hedging,
}


def make_env(name: str, /, render_mode: str | None = None, **kwargs: Any) -> ArrayEnv:
    # SB3 and RL Zoo ask every env for a render mode. These have nothing to draw.
    return ArrayEnv(DYNAMICS[name](**kwargs))


def make_vector_env(name: str, /, num_envs: int = 1, **kwargs: Any) -> ArrayVectorEnv:
    return ArrayVectorEnv(DYNAMICS[name](**kwargs), num_envs)


def register_envs() -> None:
    for name in DYNAMICS:
        _register(name, entry_point=partial(make_env, name), vector_entry_point=partial(make_vector_env, name))
    _register("RiskyLunarLander-v0", entry_point="sb3_risk_envs.lunar_lander:RiskyLunarLander", max_episode_steps=1000)


def _register(name: str, **spec: Any) -> None:
    # The bare name is a convenience, so another package's claim to it stands.
    for env_id in (f"sb3_risk/{name}", name):
        if env_id not in gym.registry:
            gym.register(env_id, **spec)
