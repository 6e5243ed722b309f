"""Takes a Gaussian policy's exploration noise away over a run, and gives it back for the next."""

from typing import Any, Self

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from sb3_risk import defaults
from sb3_risk.algorithms.warm_up import WarmingUp
from sb3_risk.rollouts.env_setup import AnyEnv


class NarrowingNoise(WarmingUp):
    """`withheld_log_std` is how much of `log_std` the cap has taken, as against what the gradient has."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.withheld_log_std: list[float] = []

    @classmethod
    def from_model(cls, model: OnPolicyAlgorithm, env: AnyEnv | None = None, **kwargs: Any) -> Self:
        new = super().from_model(model, env, **kwargs)
        new.withheld_log_std = list(getattr(model, "withheld_log_std", []))
        return new

    def _begin_run(self, budget: int) -> None:
        super()._begin_run(budget)
        if isinstance(self.action_space, spaces.Box):
            # Each run explores with the noise that the last one took away.
            self._resting_log_std = self.policy.log_std.tolist() if any(self.withheld_log_std) else None
            log_std = self.policy.log_std.data
            log_std += log_std.new_tensor(self.withheld_log_std or 0.0)
            self._starting_log_std, self.withheld_log_std = log_std.tolist(), [0.0] * len(log_std)

    def _end_run(self) -> None:
        super()._end_run()
        if isinstance(self.action_space, spaces.Box) and self._resting_log_std:
            # Even if it stops early, a run must not hand back a noisier policy than it was given.
            self._cap_log_std(np.array(self._resting_log_std))

    def _follow_sweep(self) -> bool:
        # Going back to earlier weights does not bring their noise back.
        log_std = getattr(self.policy, "log_std", th.zeros(0)).data
        current, went_back = log_std.clone(), super()._follow_sweep()
        log_std.copy_(current)
        return went_back

    def _narrow_action_noise(self) -> None:
        """Cap a Gaussian policy's noise ever lower. It adds to the risk, but its own gradient is too weak to end it."""
        if self.ent_coef is None and self.withheld_log_std:
            progress = min(1.0, (self.num_timesteps - self._num_timesteps_at_start) / self._budget)
            self._cap_log_std(
                np.array(self._starting_log_std) - defaults.log_std_drop(progress, self.rollout_buffer.twinned)
            )

    def _cap_log_std(self, cap: np.ndarray) -> None:
        log_std = self.policy.log_std.data
        excess = (log_std - log_std.new_tensor(cap)).relu()
        log_std -= excess
        self.withheld_log_std = np.add(self.withheld_log_std, excess.tolist()).tolist()
