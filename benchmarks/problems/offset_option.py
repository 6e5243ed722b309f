"""The option, with a constant in its return."""

from dataclasses import dataclass

from sb3_risk_envs import AmericanOption


@dataclass(frozen=True)
class OffsetOption(AmericanOption):
    """The last step also pays `offset`, which changes no preference between policies."""

    offset: float = 0.0

    def step(self, state, actions, rng):
        rewards, ended = super().step(state, actions, rng)
        return rewards + self.offset * ended, ended
