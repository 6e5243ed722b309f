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
    StopTrainingOnNoModelImprovement,
    StopTrainingOnRewardThreshold,
)
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_risk.rollouts.env_setup import share_an_env

#: The callbacks that act only on every n-th call, and the attribute that holds n.
PERIODIC: dict[type, str] = {CheckpointCallback: "save_freq", EvalCallback: "eval_freq"}
#: Those that act only once enough timesteps have passed.
TIMERS = (EveryNTimesteps, LogEveryNTimesteps)
#: Those that look only at the evaluation that calls them.
STOPPERS = (StopTrainingOnNoModelImprovement, StopTrainingOnRewardThreshold)


class BatchProgressBar(ProgressBarCallback):
    """Follows `num_timesteps`, so it needs no call on each step."""

    def _on_training_start(self) -> None:
        super()._on_training_start()
        self._start = self.model.num_timesteps

    def _on_step(self) -> bool:
        self.pbar.update(self.model.num_timesteps - self._start - self.pbar.n)
        return True

    def _on_rollout_end(self) -> None:
        self._on_step()


def as_callback(callback: MaybeCallback) -> BaseCallback:
    if isinstance(callback, BaseCallback):
        return callback
    return CallbackList(callback) if isinstance(callback, list) else ConvertCallback(callback)


def reads_steps(callback: Any) -> bool:
    """Whether it, or one nested in it, might look at what happens on a step. A subclass could do anything."""
    if type(callback) is ConvertCallback:
        return callback.callback is not None
    if type(callback) not in (*PERIODIC, *TIMERS, *STOPPERS, CallbackList, BatchProgressBar):
        return True
    return type(callback) is not LogEveryNTimesteps and any(map(reads_steps, _children(callback)))


def quiet_calls(callback: Any, n_envs: int) -> float:
    """Of a callback that reads no steps, how many of the next calls are sure to do nothing but be counted."""
    kind = type(callback)
    if kind is CallbackList:
        return min((quiet_calls(child, n_envs) for child in callback.callbacks), default=math.inf)
    if kind in TIMERS:
        return max(0, (callback.last_time_trigger + callback.n_steps - callback.model.num_timesteps - 1) // n_envs)
    if kind in PERIODIC and (period := getattr(callback, PERIODIC[kind])) > 0:
        return -(callback.n_calls + 1) % period if period % 1 == 0 else 0
    return 0 if kind in STOPPERS else math.inf


def count_calls(callback: BaseCallback, n_calls: int) -> None:
    """Leave `callback` as that many quiet calls would."""
    callback.n_calls += n_calls
    callback.num_timesteps = callback.model.num_timesteps
    for child in callback.callbacks if type(callback) is CallbackList else []:
        count_calls(child, n_calls)


def walk(callback: BaseCallback) -> Iterator[BaseCallback]:
    """`callback` and all that is nested in it."""
    yield callback
    for child in _children(callback):
        yield from walk(child)


def check_separate_eval_envs(callback: BaseCallback, training_env: VecEnv) -> None:
    for part in walk(callback):
        eval_env = getattr(part, "eval_env", None)
        if isinstance(eval_env, VecEnv) and share_an_env(eval_env, training_env):
            raise ValueError(
                f"{type(part).__name__} was given the training env. Evaluating on it would splice two training "
                "episodes into one: give the callback an env of its own."
            )


def _children(callback: BaseCallback) -> Iterator[BaseCallback]:
    nested = [getattr(callback, name, None) for name in ("callback", "callback_on_new_best")]
    children = callback.callbacks if isinstance(callback, CallbackList) else nested
    return (child for child in children if isinstance(child, BaseCallback))
