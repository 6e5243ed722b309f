"""Plays whole episodes, for training and for evaluation.

How many episodes count is fixed before they start. Taking the first ones to finish would favour short episodes.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_risk.rollouts.env_setup import reward_normalizer
from sb3_risk.rollouts.gymnasium_vector import GymnasiumVecEnv
from sb3_risk_envs.dynamics import MAX_HORIZON, Dynamics, take

#: An array with one row per lane or step, or a dict or tuple of them.
Rows = Any

IDLE = -1


class Choice(NamedTuple):
    """What a policy did in each lane. Continuous actions are not yet clipped."""

    actions: np.ndarray
    log_probs: np.ndarray | None = None
    masks: np.ndarray | None = None


class Step(NamedTuple):
    """One step in each lane. `episodes` numbers the lane's episode, or is `IDLE` where the step does not count."""

    episodes: np.ndarray
    observations: Rows
    choice: Choice
    rewards: np.ndarray
    dones: np.ndarray
    new_observations: Rows
    infos: list[dict[str, Any]] | None = None


def each_array(function: Callable[[np.ndarray], Any], rows: Rows) -> Rows:
    if isinstance(rows, dict):
        return {key: function(values) for key, values in rows.items()}
    return tuple(map(function, rows)) if isinstance(rows, tuple) else function(rows)


def select(rows: Rows, index: Any) -> Rows:
    return each_array(lambda values: values[index], rows)


def clip_actions(actions: np.ndarray, space: spaces.Space) -> np.ndarray:
    return np.minimum(np.maximum(actions, space.low), space.high) if isinstance(space, spaces.Box) else actions


def play_arrays(
    dynamics: Dynamics, act: Callable[[Rows], Choice], n_episodes: int, rng: np.random.Generator
) -> Iterator[Step]:
    """Start all episodes at once and drop each lane as it finishes, so that no step is wasted."""
    state, episodes, space = dynamics.start(n_episodes, rng), np.arange(n_episodes), dynamics.action_space
    observations = dynamics.observe(state)
    for _ in range(dynamics.horizon):
        choice = act(observations)
        rewards, dones = dynamics.step(state, clip_actions(choice.actions, space), rng)
        new_observations = dynamics.observe(state)
        yield Step(episodes, observations, choice, rewards, dones, new_observations)
        observations = new_observations
        if dones.any():
            live = np.flatnonzero(~dones)
            state, episodes, observations = take(state, live), episodes[live], observations[live]
            if not len(episodes):
                return
    raise ValueError(
        f"An episode of {type(dynamics).__name__} has not ended at its horizon of {dynamics.horizon} steps"
    )


def can_rest_lanes(env: VecEnv) -> bool:
    """Whether a lane can be left unstepped. A wrapper, such as `VecNormalize`, would take that for a real step."""
    return type(env) is DummyVecEnv


class _Resting(NamedTuple):
    """Stands in for an env that waits at the start of an episode."""

    observation: Any

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        return self.observation, 0.0, False, False, {}


def _step_around(env: Any, resting: dict[int, _Resting], actions: np.ndarray) -> VecEnvStepReturn:
    if not resting:
        return env.step(actions)
    lanes, env.envs = env.envs, [resting.get(index, lane) for index, lane in enumerate(env.envs)]
    try:
        return env.step(actions)
    finally:
        env.envs = lanes


def play_vec_env(
    env: VecEnv,
    act: Callable[[Rows], Choice],
    observations: Rows,
    n_episodes: int,
    max_episode_steps: int = MAX_HORIZON,
    rest: bool = False,
) -> Iterator[Step]:
    """Play from `observations`, where every lane is at an episode's start. Lane i plays episodes i, i + n_envs, …

    A lane that has met its quota idles: it plays on uncounted or, with `rest`, is not stepped at all.
    Truncation ends an episode, and the rewards are the env's real ones.
    """
    n_envs, space, normalizer, base = env.num_envs, env.action_space, reward_normalizer(env), env.unwrapped
    episodes = np.where(np.arange(n_envs) < n_episodes, np.arange(n_envs), IDLE)
    clock, started, deadline = 0, np.zeros(n_envs, int), max_episode_steps
    resting: dict[int, _Resting] = {}
    while True:
        # A VecEnv may write its next observations into the same array.
        observations = each_array(np.array, observations)
        choice = act(observations)
        new_observations, rewards, dones, infos = _step_around(env, resting, clip_actions(choice.actions, space))
        real_rewards = np.array(rewards if normalizer is None else normalizer.get_original_reward(), np.float64)
        counted = np.where(base.resetting, IDLE, episodes) if isinstance(base, GymnasiumVecEnv) else episodes
        yield Step(counted, observations, choice, real_rewards, dones, new_observations, infos)
        observations = new_observations
        clock += 1
        if np.count_nonzero(dones):
            episodes = np.where(dones & (episodes != IDLE), episodes + n_envs, episodes)
            episodes[episodes >= n_episodes] = IDLE
            if episodes.max() == IDLE:
                return
            ended = np.flatnonzero(dones)
            started[ended] = clock
            if rest:
                idle = ended[episodes[ended] == IDLE].tolist()
                resting |= {lane: _Resting(select(observations, lane)) for lane in idle}
        if clock >= deadline and clock >= (deadline := started[episodes != IDLE].min() + max_episode_steps):
            raise ValueError(
                f"An episode has not ended after {max_episode_steps:,} steps, and risk is measured on whole episodes. "
                "Wrap the env in gymnasium.wrappers.TimeLimit, or raise max_episode_steps."
            )


def check_finite(name: str, rows: Rows) -> None:
    for values in rows.values() if isinstance(rows, dict) else [rows]:
        finite = np.isfinite(values)
        if not finite.all():
            raise ValueError(f"The env gave a NaN or infinite {name} ({values[~finite][0]})")
