"""Hedging-v0: hedge a short European option at discrete dates, under proportional costs."""

import math
from dataclasses import dataclass, field

import numpy as np
from gymnasium import spaces
from scipy.special import ndtr

from sb3_risk_envs.checks import check_choice, check_count, check_number
from sb3_risk_envs.dynamics import MAX_HORIZON, Dynamics, State, real_vector


@dataclass(frozen=True, eq=False)
class Hedging(Dynamics):
    """Sell one option at its Black-Scholes price, then choose how many shares to hold on each of `horizon` dates.

    The action is the holding: 0 to 1 for a call, −1 to 0 for a put. A trade costs `cost` times its value. Interest
    is zero, the first holding is bought from nothing, and the last is delivered or kept at no cost.

    The price follows geometric Brownian motion for `maturity` years, or a random row of `paths`, an array of shape
    (n_paths, horizon + 1). `paths` sets the horizon, and each row is rescaled to start at `initial_price`. The premium
    and the deltas always use `volatility`. `initial_price` defaults to the paths' common start, or else to 100, and
    `strike` to `initial_price`.

    A step's reward is the change in the book's value, with the option at its Black-Scholes price. So the rewards sum
    to the final P&L: premium + trading gains − costs − payoff.

    The observation is [ln(price / strike), share of the time left, holding, Black-Scholes delta, holding − delta,
    P&L so far / initial_price].
    """

    horizon: int = 30
    maturity: float = 30 / 250
    initial_price: float = None  # type: ignore[assignment]
    strike: float | None = None
    volatility: float = 0.2
    drift: float = 0.0
    cost: float = 0.0
    option_type: str = "call"
    paths: np.ndarray | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.paths is not None:
            self._adopt_paths(np.asarray(self.paths, float))
        if self.initial_price is None:
            object.__setattr__(self, "initial_price", 100.0)
        for name in ("maturity", "initial_price", "volatility"):
            check_number(name, getattr(self, name), above=0)
        if self.strike is not None:
            check_number("strike", self.strike, above=0)
        check_number("drift", self.drift)
        check_number("cost", self.cost, at_least=0, below=1)
        check_choice("option_type", self.option_type, "call", "put")
        check_count("horizon", self.horizon, at_most=MAX_HORIZON)

    def _adopt_paths(self, paths: np.ndarray) -> None:
        if paths.ndim != 2 or len(paths) == 0 or paths.shape[1] < 2:
            raise ValueError(f"paths must have shape (n_paths, horizon + 1), got {paths.shape}")
        for row, column in np.argwhere(~(np.isfinite(paths) & (paths > 0)))[:1]:
            raise ValueError(f"paths[{row}, {column}] is {paths[row, column]}, but a price must be positive")
        if self.horizon not in (Hedging.horizon, paths.shape[1] - 1):
            raise ValueError(f"horizon={self.horizon} needs paths of {self.horizon + 1} prices, got {paths.shape[1]}")
        if self.initial_price is None and np.allclose(paths[:, 0], paths[0, 0], atol=0):
            object.__setattr__(self, "initial_price", float(paths[0, 0]))
        if self.initial_price is None and self.strike is not None:
            raise ValueError(
                "The paths start at different prices, so a strike needs the initial_price to rescale them to"
            )
        object.__setattr__(self, "paths", paths / paths[:, :1])
        object.__setattr__(self, "horizon", paths.shape[1] - 1)

    @property
    def observation_space(self) -> spaces.Box:
        return real_vector(6)

    @property
    def action_space(self) -> spaces.Box:
        return spaces.Box(-self._is_put, 1 - self._is_put, (1,), np.float32)

    def start(self, n_lanes: int, rng: np.random.Generator) -> State:
        state: State = {
            "time": np.zeros(n_lanes, int),
            "price": np.full(n_lanes, float(self.initial_price)),
            "holding": np.zeros(n_lanes),
            "pnl": np.zeros(n_lanes),
        }
        if self.paths is not None:
            state["path"] = rng.integers(len(self.paths), size=n_lanes)
        self._value_option(state)
        return state

    def step(self, state: State, actions: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        holding, price, owed = actions[:, 0].astype(float), state["price"], state["option_value"]
        costs = self.cost * price * np.abs(holding - state["holding"])
        state["time"] += 1
        if self.paths is None:
            years = self.maturity / self.horizon
            shocks = self.volatility * math.sqrt(years) * rng.standard_normal(len(price))
            state["price"] = price * np.exp((self.drift - self.volatility**2 / 2) * years + shocks)
        else:
            state["price"] = self.initial_price * self.paths[state["path"], state["time"]]
        self._value_option(state)
        rewards = holding * (state["price"] - price) - (state["option_value"] - owed) - costs
        state["holding"] = holding
        state["pnl"] += rewards
        return rewards, state["time"] >= self.horizon

    def observe(self, state: State) -> np.ndarray:
        columns = [
            np.log(state["price"] / self._strike),
            1 - state["time"] / self.horizon,
            state["holding"],
            state["delta"],
            state["holding"] - state["delta"],
            state["pnl"] / self.initial_price,
        ]
        return np.array(columns, np.float32).T.copy()

    def no_hedge(self, observations: np.ndarray) -> np.ndarray:
        return np.zeros_like(observations[..., :1])

    def delta_hedge(self, observations: np.ndarray) -> np.ndarray:
        return observations[..., 3:4].copy()

    def whalley_wilmott(self, observations: np.ndarray, risk_aversion: float = 1.0) -> np.ndarray:
        """Trade only to the nearest edge of delta ± (3·cost·S·Γ² / 2λ)^⅓ (Whalley and Wilmott 1997)."""
        check_number("risk_aversion", risk_aversion, above=0)
        log_moneyness, time_left, holding, delta = np.moveaxis(observations[..., :4, None].astype(float), -2, 0)
        price, spread = self._strike * np.exp(log_moneyness), self._spread(time_left)
        gamma = np.exp(-((log_moneyness / spread + spread / 2) ** 2) / 2) / (math.sqrt(2 * math.pi) * price * spread)
        width = np.cbrt(1.5 * self.cost * price * gamma**2 / risk_aversion)
        return holding.clip(delta - width, delta + width).astype(np.float32)

    @property
    def _strike(self) -> float:
        return self.strike or self.initial_price

    @property
    def _is_put(self) -> int:
        return int(self.option_type == "put")

    def _spread(self, time_left: np.ndarray) -> np.ndarray:
        """σ√τ. The floor makes Black-Scholes give the payoff at maturity."""
        return np.maximum(self.volatility * np.sqrt(self.maturity * time_left), 1e-14)

    def _value_option(self, state: State) -> None:
        price, spread = state["price"], self._spread(1 - state["time"] / self.horizon)
        d1 = np.log(price / self._strike) / spread + spread / 2
        state["delta"] = ndtr(d1) - self._is_put
        state["option_value"] = price * state["delta"] - self._strike * (ndtr(d1 - spread) - self._is_put)
