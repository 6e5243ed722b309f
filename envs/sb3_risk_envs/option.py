"""AmericanOption-v0: when to exercise a put and a call on a binomial lattice (Tamar et al. 2014)."""

import math
from dataclasses import dataclass

import numpy as np
from gymnasium import spaces

from sb3_risk_envs.checks import check_count, check_number
from sb3_risk_envs.dynamics import MAX_HORIZON, Dynamics, State, real_vector


@dataclass(frozen=True)
class AmericanOption(Dynamics):
    """Hold (action 0) or exercise (action 1) a put and a call together. A strike of `None` drops that leg.

    Exercising pays discountᵗ × (put + call payoff) and ends the episode. Holding multiplies the price by `up` with
    probability `p_up`, or else by `down`. The move that reaches the horizon pays the payoff there.

    The observation is [ln(price / initial_price), t / horizon].
    """

    horizon: int = 20
    initial_price: float = 1.0
    put_strike: float | None = 1.0
    call_strike: float | None = 1.0
    up: float = 9 / 8
    down: float = 8 / 9
    p_up: float = 0.45
    discount: float = 1.0

    def __post_init__(self) -> None:
        check_count("horizon", self.horizon, at_most=MAX_HORIZON)
        for name in ("initial_price", "up", "down"):
            check_number(name, getattr(self, name), above=0)
        if self.down >= self.up:
            raise ValueError(f"up ({self.up}) must exceed down ({self.down})")
        if self.put_strike is None and self.call_strike is None:
            raise ValueError("put_strike and call_strike are both None, which leaves no option")
        for name in ("put_strike", "call_strike"):
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name), above=0)
        check_number("p_up", self.p_up, at_least=0, at_most=1)
        check_number("discount", self.discount, above=0, at_most=1)

    @property
    def observation_space(self) -> spaces.Box:
        return real_vector(2)

    @property
    def action_space(self) -> spaces.Discrete:
        return spaces.Discrete(2)

    def start(self, n_lanes: int, rng: np.random.Generator) -> State:
        return {"time": np.zeros(n_lanes, int), "ups": np.zeros(n_lanes, int)}

    def step(self, state: State, actions: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        holds = actions == 0
        state["ups"] += holds & (rng.random(len(actions)) < self.p_up)
        state["time"] += holds
        ended = ~holds | (state["time"] >= self.horizon)
        return np.where(ended, self.payoff(state), 0.0), ended

    def observe(self, state: State) -> np.ndarray:
        observations = np.empty((len(state["time"]), 2), np.float32)
        observations[:, 0] = self._log_move(state)
        observations[:, 1] = state["time"] / self.horizon
        return observations

    def payoff(self, state: State) -> np.ndarray:
        """The discounted reward for exercising now."""
        price = self.initial_price * np.exp(self._log_move(state))
        put = 0.0 if self.put_strike is None else np.maximum(self.put_strike - price, 0)
        call = 0.0 if self.call_strike is None else np.maximum(price - self.call_strike, 0)
        return self.discount ** state["time"] * (put + call)

    def _log_move(self, state: State) -> np.ndarray:
        downs = state["time"] - state["ups"]
        # Where a rise and a fall cancel, rounding must not split one price into several: returns have to tie exactly.
        round_trip = round(math.log(self.up * self.down), 14)
        return (state["ups"] - downs) * math.log(self.up) + downs * round_trip
