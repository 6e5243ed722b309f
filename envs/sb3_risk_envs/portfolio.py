"""Portfolio-v0: the liquid and locked assets of Tamar et al. (2012), with the values of Xie et al. (2018)."""

import math
from dataclasses import dataclass

import numpy as np
from gymnasium import spaces

from sb3_risk_envs.checks import check_choice, check_count, check_number
from sb3_risk_envs.dynamics import MAX_HORIZON, Dynamics, State, real_vector


@dataclass(frozen=True)
class Portfolio(Dynamics):
    """Keep cash (action 0), or lock some of it in a risky tranche for `maturity` steps (action 1).

    Rates are gross factors per step. The first regime, high or low, is a fair coin. One step:

    1. The oldest tranche matures. It is lost with probability `p_default`, or else joins the cash.
    2. Action 1 opens a tranche with `invest_fraction` of the cash. With `invest_from="wealth"` it is that
       fraction of total wealth, and nothing is bought if the cash does not cover it.
    3. Cash grows by `liquid_rate`, and every open tranche by the current regime's rate.
    4. The regime flips with probability `p_switch`.

    The reward is ln(wealth after / wealth before), with tranches at book value, so `initial_cash` does not affect it.

    The observation is the cash share, the tranche shares from the nearest maturity, and the rate minus its mean.
    With `observe_progress` there follow t / horizon, and the return so far over horizon × the largest |ln rate|.
    """

    horizon: int = 50
    maturity: int = 4
    liquid_rate: float = 1.001
    high_rate: float = 2.0
    low_rate: float = 1.1
    p_default: float = 0.05
    p_switch: float = 0.1
    invest_fraction: float = 0.2
    invest_from: str = "cash"
    initial_cash: float = 100.0
    observe_progress: bool = True

    def __post_init__(self) -> None:
        check_count("horizon", self.horizon, at_most=MAX_HORIZON)
        check_count("maturity", self.maturity, at_most=MAX_HORIZON)
        for name in ("liquid_rate", "high_rate", "low_rate", "initial_cash"):
            check_number(name, getattr(self, name), above=0)
        if self.low_rate > self.high_rate:
            raise ValueError(f"low_rate ({self.low_rate}) must not exceed high_rate ({self.high_rate})")
        for name in ("p_default", "p_switch", "invest_fraction"):
            check_number(name, getattr(self, name), at_least=0, at_most=1)
        if self.invest_fraction == 1 and self.p_default > 0:
            raise ValueError("invest_fraction must be below 1 when p_default > 0: losing everything has no log return")
        check_choice("invest_from", self.invest_from, "cash", "wealth")

    @property
    def observation_space(self) -> spaces.Box:
        return real_vector(self.maturity + (4 if self.observe_progress else 2))

    @property
    def action_space(self) -> spaces.Discrete:
        return spaces.Discrete(2)

    def start(self, n_lanes: int, rng: np.random.Generator) -> State:
        # Holdings are shares of wealth, which cannot overflow on a long horizon. Column 0 is the cash.
        shares = np.zeros((n_lanes, self.maturity + 1), order="F")
        shares[:, 0] = 1
        return {
            "shares": shares,
            "high": rng.random(n_lanes) < 0.5,
            "time": np.zeros(n_lanes, int),
            "log_growth": np.zeros(n_lanes),
        }

    def step(self, state: State, actions: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        shares = state["shares"]
        default_draw, switch_draw = rng.random((2, len(actions)))
        cash = shares[:, 0] + shares[:, 1] * (default_draw >= self.p_default)
        locked = shares[:, 2:]
        if self.invest_from == "cash":
            stake = self.invest_fraction * cash * actions
        else:
            stake = self.invest_fraction * (cash + locked.sum(axis=1)) * actions
            stake *= stake <= cash

        rate = np.where(state["high"], self.high_rate, self.low_rate)
        shares[:, 0] = (cash - stake) * self.liquid_rate
        shares[:, 1:-1] = locked * rate[:, None]
        shares[:, -1] = stake * rate
        growth = shares.sum(axis=1)
        shares /= growth[:, None]

        rewards = np.log(growth)
        state["high"] ^= switch_draw < self.p_switch
        state["time"] += 1
        state["log_growth"] += rewards
        return rewards, state["time"] >= self.horizon

    def observe(self, state: State) -> np.ndarray:
        width = self.maturity + 1
        observations = np.empty((len(state["time"]), width + (3 if self.observe_progress else 1)), np.float32)
        observations[:, :width] = state["shares"]
        observations[:, width] = (state["high"] - 0.5) * (self.high_rate - self.low_rate)
        if self.observe_progress:
            fastest = max(abs(math.log(rate)) for rate in (self.liquid_rate, self.low_rate, self.high_rate))
            observations[:, -2] = state["time"] / self.horizon
            observations[:, -1] = state["log_growth"] / (self.horizon * (fastest or 1.0))
        return observations

    def always_invest(self, observations: np.ndarray) -> np.ndarray:
        return np.ones(observations.shape[:-1], int)

    def invest_when_high(self, observations: np.ndarray) -> np.ndarray:
        return (observations[..., self.maturity + 1] > 0).astype(int)
