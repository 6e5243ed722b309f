"""What the algorithms need to know about a user's callbacks."""

import math
from collections.abc import Iterator
from typing import Any

from stable_baselines3.common.callbacks import (
    BaseCallback,
    CallbackList,
    CheckpointCallback,
    ConvertCallback,
    EvalCallback,
    EveryNTimesteps,
    LogEveryNTimesteps,
    ProgressBarCallback,
)
from stable_baselines3.common.vec_env import VecEnv

from sb3_risk.rollouts.env_setup import share_an_env

#: The callbacks that act only on every n-th call, and the attribute that holds n.
PERIODIC: dict[type, str] = {CheckpointCallback: "save_freq", EvalCallback: "eval_freq"}
#: Those that act only once enough timesteps have passed.
TIMERS = (EveryNTimesteps, LogEveryNTimesteps)


class BatchProgressBar(ProgressBarCallback):
    """Follows `num_timesteps`, so it needs no call on each step."""

    def _on_step(self) -> bool:
        self.pbar.update(self.model.num_timesteps - self.model._num_timesteps_at_start - self.pbar.n)
        return True

    def _on_rollout_end(self) -> None:
        self._on_step()


def walk(callback: BaseCallback) -> Iterator[BaseCallback]:
    """`callback` and all that is nested in it."""
    yield callback
    children = callback.callbacks if isinstance(callback, CallbackList) else [getattr(callback, "callback", None)]
    for child in children:
        if isinstance(child, BaseCallback):
            yield from walk(child)


def watches_steps(callback: BaseCallback) -> bool:
    return quiet_calls(callback, n_envs=1) < math.inf


def reads_steps(callback: Any) -> bool:
    """Whether it might look at what happens on any step. A subclass of one that we know could do anything."""
    kind = type(callback)
    if kind is CallbackList:
        return any(map(reads_steps, callback.callbacks))
    if kind is ConvertCallback:
        return callback.callback is not None
    return kind not in (*PERIODIC, *TIMERS, BatchProgressBar)


def quiet_calls(callback: Any, n_envs: int) -> float:
    """How many of the next calls are sure to do nothing but be counted."""
    kind = type(callback)
    if kind is CallbackList:
        return min((quiet_calls(child, n_envs) for child in callback.callbacks), default=math.inf)
    if kind in TIMERS:
        return max(0, (callback.last_time_trigger + callback.n_steps - callback.model.num_timesteps - 1) // n_envs)
    if kind in PERIODIC and (period := getattr(callback, PERIODIC[kind])) > 0:
        return -(callback.n_calls + 1) % period if period % 1 == 0 else 0
    return 0 if reads_steps(callback) else math.inf


def count_calls(callback: BaseCallback, n_calls: int) -> None:
    """Leave `callback` as that many quiet calls would."""
    callback.n_calls += n_calls
    callback.num_timesteps = callback.model.num_timesteps
    for child in callback.callbacks if isinstance(callback, CallbackList) else []:
        count_calls(child, n_calls)


def check_separate_eval_envs(callback: BaseCallback, training_env: VecEnv) -> None:
    for part in walk(callback):
        eval_env = getattr(part, "eval_env", None)
        if isinstance(eval_env, VecEnv) and share_an_env(eval_env, training_env):
            raise ValueError(
                f"{type(part).__name__} was given the training env. Evaluating on it would splice two training "
                "episodes into one: give the callback an env of its own."
            )
