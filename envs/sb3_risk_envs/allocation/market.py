"""Allocation-v1: weights over the user's own assets, with the rest in cash."""

import copy
import math
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from gymnasium import spaces

from sb3_risk_envs.allocation.history import History, frequency_of, read_history, split_row, warn_of_yearly_rates
from sb3_risk_envs.allocation.mandate import Mandate, per_asset
from sb3_risk_envs.checks import check_choice, check_count, check_number
from sb3_risk_envs.dynamics import MAX_HORIZON, Dynamics, State, real_vector
from sb3_risk_envs.named_box import NamedBox

#: The share of wealth that is left when all is lost, so that its logarithm stays finite.
RUIN = 1e-6


class Allocation(Dynamics):
    """Trade at a row of a price history, and earn the move to the next row.

    The action is a number a per asset, an exposure e and an urgency u, each in [0, 1], or in [−1, 1] for an asset
    that may be shorted. The target is e·clip(leverage·a / max(1, Σ|a|)), within the mandate's bounds, and the
    weights go the share u² of the way there. So e = 0 aims at cash, u = 0 trades nothing, and without leverage
    (w, 1, 1) holds the weights w. A trade costs Σ cost·|new weight − drifted weight| of wealth.

    The reward is ln(wealth after / wealth before), less the benchmark's. Losing everything ends the episode with a
    millionth of the wealth. `info` has the step's "turnover", Σ|new weight − drifted weight|, and the "date" reached.

    The observation is the drifted weights, each asset's trailing mean and root mean square of log returns in
    percent, the features, t / horizon, the return so far, and its fall from its peak. The trailing figures are
    exponential averages of the episode's own past, starting from the history before its first date.

    :param prices: a DataFrame with a column per asset, or a file, as `load_prices` takes them
    :param returns: in place of prices, each row's simple returns, with 0.01 for 1%
    :param features: a DataFrame or Series of signals, or a dict of them, dated when they became known. A date gets
        the latest of each, and dates before all have begun are left out.
    :param cost: the proportional cost of a trade: one number, a number per asset, or a mapping from asset names
    :param cash_rate: interest on cash per row: a number, or a Series dated when it became known
    :param split: the first date of the test period, or the share of dates that come before it; by default 0.8
    :param period: "train", "test", or "all" for both
    :param hold_out: the share at the period's end on which `learn` checks what the policy has learned from the rest
    :param sampling: "bootstrap" strings together blocks of the period with a mean length of `block_length` steps
        (Politis and Romano 1994). "window" takes `horizon` consecutive steps from a random date.
    :param random_starts: the share of episodes that start from random weights within the mandate, and not from its
        holdings. In use a policy inherits whatever its last episode left, so it must learn to trade from anywhere.
    :param lookback: the span of the trailing averages, in rows
    """

    env_id: ClassVar[str] = "Allocation-v1"

    def __init__(
        self,
        prices: Any = None,
        *,
        returns: Any = None,
        features: Any = None,
        mandate: Mandate | None = None,
        horizon: int = 60,
        cost: Any = 0.001,
        cash_rate: Any = 0.0,
        split: Any = None,
        period: str = "train",
        hold_out: float = 0.2,
        sampling: str = "bootstrap",
        block_length: float = 10,
        random_starts: float = 0.5,
        lookback: float = 60,
    ) -> None:
        check_count("horizon", horizon, at_most=MAX_HORIZON)
        check_number("hold_out", hold_out, at_least=0, at_most=0.5)
        check_number("random_starts", random_starts, at_least=0, at_most=1)
        check_number("block_length", block_length, at_least=1)
        check_number("lookback", lookback, at_least=1)
        check_choice("period", period, "train", "test", "all")
        check_choice("sampling", sampling, "bootstrap", "window")
        if not isinstance(mandate := Mandate() if mandate is None else mandate, Mandate):
            raise TypeError(f"mandate must be a Mandate, got {mandate!r}")
        self.mandate, self.horizon, self.hold_out, self.lookback = mandate, horizon, hold_out, lookback
        self.sampling, self.block_length, self.random_starts = sampling, block_length, random_starts
        history = read_history(prices, returns, features, cash_rate, mandate.benchmark)
        self.assets, self.frequency = list(history.prices), frequency_of(history.prices.index)
        # Selling everything and buying anew trades twice the wealth.
        self.cost = per_asset("cost", cost, self.assets, at_least=0, below=0.5)
        self._short_fee = per_asset("short_fee", mandate.short_fee, self.assets, 0, at_least=0, below=1)
        self._least, self._most = mandate.bounds(self.assets)
        self._holdings = mandate.starting_weights(self.assets)
        self._borrows = bool(self._least.any()) or mandate.leverage > 1
        first = int(history.features.isna().any(axis=1).sum())
        self._set_history(history.between(first), max(0, split_row(history.prices.index, split) - first), period)
        rates = {"cash_rate": history.cash_rate.mean(), "short_fee": self._short_fee.max()}
        warn_of_yearly_rates(history.prices.index, **rates, borrow_spread=mandate.borrow_spread)

    def _set_history(self, history: History, first_test_row: int, period: str) -> None:
        self.history, self.prices, self.period, self._first_test_row = history, history.prices, period, first_test_row
        self._rows, self._blur = self.rows(period), 0.0
        if len(self._rows) < (self._episode_rows + 1 if self.sampling == "window" else 2):
            raise ValueError(
                f"The {period} period has {len(self._rows)} steps with prices and features, too few for varied "
                f"episodes with sampling={self.sampling!r} and horizon={self.horizon}. Give a longer history, or "
                "change split or horizon."
            )
        levels, dates = np.ascontiguousarray(self.prices), self.prices.index
        self._dates = np.asarray(dates.tz_localize(None) if isinstance(dates, pd.DatetimeIndex) else dates)
        self._growth, self._cash_growth = levels[1:] / levels[:-1], 1 + history.cash_rate.to_numpy()
        self._hurdle = np.diff(np.log(history.benchmark.to_numpy()))
        self._features = np.ascontiguousarray(history.features, np.float32)
        self._percent = (100 * np.log(self._growth)).astype(np.float32)
        # Row i of these averages covers only the moves that end on or before date i.
        past = pd.DataFrame(np.hstack([self._percent, self._percent**2])).ewm(span=self.lookback).mean()
        self._trailing = np.vstack([np.zeros(past.shape[1]), past], dtype=np.float32)

    def between(self, first: int, stop: int) -> Self:
        """The same market with only these rows of history, all for training."""
        other = copy.copy(self)
        other._set_history(self.history.between(first, stop), stop - first, "train")
        return other

    def rows(self, period: str) -> range:
        """The rows at which a move of this period starts. The move from the last training date is in neither."""
        start = self._first_test_row if period == "test" else 0
        return range(start, (self._first_test_row if period == "train" else len(self.prices)) - 1)

    @property
    def _episode_rows(self) -> int:
        return self.horizon * self.mandate.rebalance_every

    @property
    def held_out_episodes(self) -> float:
        """How many episodes the held-out rows would fill end to end. Less than one is too little to hold out."""
        episodes = int(self.hold_out * len(self.rows(self.period))) / self._episode_rows
        return episodes if episodes >= 1 else 0

    def draw_from(self, part: str) -> None:
        """Draw episodes from "all" of the period, from its "held-out" end, or from the "rest".

        The rest's features are blurred, or their exact values would tell a network the date and so the next move.
        That is a smoothed bootstrap (Silverman and Young 1987), at Scott's bandwidth for the episodes that it fills.
        """
        rows = self.rows(self.period)
        cut = len(rows) - round(self.held_out_episodes * self._episode_rows)
        self._rows = {"all": rows, "rest": rows[:cut], "held-out": rows[cut:]}[part]
        n_features = self._features.shape[1]
        self._blur = (cut / self._episode_rows) ** (-1 / (n_features + 4)) if part == "rest" and n_features else 0.0
        self._usual_features = self._features[self._rows.start : self._rows.stop].mean(axis=0)

    @cached_property
    def observation_space(self) -> spaces.Box:
        groups = {kind: [f"{kind} {asset}" for asset in self.assets] for kind in ("weight", "mean", "volatility")}
        groups["features"] = [f"feature {name}" for name in self.history.features]
        names = [name for group in groups.values() for name in group] + ["time", "return so far", "drawdown"]
        places = {name: place for place, name in enumerate(names)}
        signals = {kind: [places[name] for name in group] for kind, group in groups.items() if kind != "weight"}
        return self._named(real_vector(len(names)), names, {kind: group for kind, group in signals.items() if group})

    @cached_property
    def action_space(self) -> spaces.Box:
        low = np.float32(np.append(np.sign(self._least), [0, 0]))
        return self._named(spaces.Box(low, np.ones_like(low)), [*map(str, self.assets), "(exposure)", "(urgency)"])

    def _named(self, box: spaces.Box, names: list[str], signals: Any = None) -> NamedBox:
        # The same action is another trade under another leverage.
        terms = {"rebalance_every": self.mandate.rebalance_every, "leverage": self.mandate.leverage}
        basis = {"env": self.env_id, "frequency": self.frequency, "lookback": self.lookback} | terms
        bounds = {"min_weight": self._least.tolist(), "max_weight": self._most.tolist()}
        notes = {
            "assets": list(map(str, self.assets)),
            "features": list(self.history.features),
            "horizon": self.horizon,
            "mandate": bounds | terms,
        }
        return NamedBox(box, names, basis, notes, signals)

    def start(self, n_lanes: int, rng: np.random.Generator) -> State:
        stop = self._rows.stop - (self._episode_rows - 1 if self.sampling == "window" else 0)
        state = self.start_at(rng.integers(self._rows.start, stop, n_lanes))
        if self.random_starts:
            # From nearly even weights to nearly all in one asset.
            spread, size, chance = rng.random((3, n_lanes, 1))
            shares = rng.uniform(np.sign(self._least), 1, state["weights"].shape)
            sizes = np.abs(shares) / np.abs(shares).max(axis=1, keepdims=True)
            shares = np.sign(shares) * sizes ** (3 * len(self.assets)) ** spread
            drawn = self._bounded(self.mandate.leverage * size * shares / np.abs(shares).sum(axis=1, keepdims=True))
            state["weights"] = np.where(chance < self.random_starts, drawn, state["weights"])
        if self._blur:
            state["blur_shift"] = rng.integers(len(self._rows), size=n_lanes)
        return state

    def start_at(self, rows: np.ndarray) -> State:
        state = {name: np.zeros(len(rows)) for name in ("log_growth", "drawdown", "turnover")}
        state |= {"time": np.zeros(len(rows), int), "row": rows, "date": self._dates[rows]}
        return state | {"weights": np.tile(self._holdings, (len(rows), 1)), "trailing": self._trailing[rows]}

    def step(self, state: State, actions: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        before, rows, kept = state["log_growth"], self._rows, 1 - self.trade(state, actions)
        ruined = np.zeros(len(actions), bool)
        for _ in range(self.mandate.rebalance_every):
            ruined |= self.move(state, kept)[0] == RUIN
            kept = 1.0
            state["row"] = np.where(state["row"] < rows.stop, state["row"], rows.start)
        if self.sampling == "bootstrap":
            jumps = rng.random(len(actions)) * self.block_length < 1
            state["row"] = np.where(jumps, rng.integers(rows.start, rows.stop, len(jumps)), state["row"])
        return state["log_growth"] - before, ruined | (state["time"] >= self.horizon)

    def trade(self, state: State, actions: np.ndarray) -> Any:
        """Rebalance as the actions say. Returns the costs as a share of wealth."""
        weights = self.weights_of(actions.astype(float), state["weights"])
        trades = np.abs(weights - state["weights"])
        state["weights"], state["turnover"] = weights, trades.sum(axis=1)
        state["time"] += 1
        return np.einsum("ij,j", trades, self.cost)

    def move(self, state: State, kept: Any) -> tuple[np.ndarray, Any]:
        """Go on one row, with the share of wealth `kept` after trading. Returns the growth, and borrowing's costs."""
        weights, row, fees = state["weights"], state["row"], 0.0
        cash, grown = 1 - weights.sum(axis=1), weights * self._growth[row]
        if self._borrows:
            fees = np.maximum(-weights, 0) @ self._short_fee + np.maximum(-cash, 0) * self.mandate.borrow_spread
        value = np.maximum(grown.sum(axis=1) + cash * self._cash_growth[row] - fees, RUIN)
        growth = np.where(value > RUIN, np.maximum(value * kept, RUIN), RUIN)
        rewards, percent = np.log(growth) - self._hurdle[row], self._percent[row]
        state["weights"] = grown * ((growth > RUIN) / value)[:, None]
        state["trailing"] += 2 / (self.lookback + 1) * (np.hstack([percent, percent**2]) - state["trailing"])
        state["log_growth"] = state["log_growth"] + rewards
        state["drawdown"] = np.maximum(state["drawdown"] - rewards, 0)
        state["row"], state["date"] = row + 1, self._dates[row + 1]
        return growth, fees * kept

    def weights_of(self, actions: np.ndarray, held: np.ndarray) -> np.ndarray:
        shares, exposure, pace = actions[:, :-2], actions[:, -2:-1], actions[:, -1:] ** 2
        leverage = self.mandate.leverage
        target = shares * (leverage / np.maximum(np.abs(shares).sum(axis=1, keepdims=True), 1))
        weights = self._bounded((1 - pace) * held + pace * exposure * self._bounded(target))
        return weights * (leverage / np.maximum(np.abs(weights).sum(axis=1, keepdims=True), leverage))

    def _bounded(self, weights: np.ndarray) -> np.ndarray:
        return np.minimum(np.maximum(weights, self._least), self._most)

    def observe(self, state: State) -> np.ndarray:
        mean, square = state["trailing"][:, : len(self.assets)], state["trailing"][:, len(self.assets) :]
        market = [state["weights"], mean, np.sqrt(square), self._seen_features(state)]
        progress = [state["time"] / self.horizon, state["log_growth"], state["drawdown"]]
        return np.concatenate([*market, *(column[:, None] for column in progress)], 1, dtype=np.float32)

    def _seen_features(self, state: State) -> np.ndarray:
        """The blur is another stretch of the same features, so their means, covariances and persistence stay."""
        features = self._features[state["row"]]
        if "blur_shift" not in state:
            return features
        usual, others = self._usual_features, self._features[(state["row"] + state["blur_shift"]) % len(self._rows)]
        return usual + (features - usual + self._blur * (others - usual)) / math.hypot(1, self._blur)

    def fixed_weights(self, observations: np.ndarray, weights: Any) -> np.ndarray:
        """Rebalance to these weights on every step, as far as the caps allow. A mapping or Series goes by name."""
        weights, leverage = per_asset("weights", weights, self.assets, 0), self.mandate.leverage
        if (weights < -1e-6)[self._least == 0].any() or np.abs(weights).sum() > leverage + 1e-6:
            raise ValueError(f"weights must sum to {leverage:g} or less, and be non-negative unless min_weight is")
        return np.tile(self._action_for(weights), (*observations.shape[:-1], 1))

    def _action_for(self, weights: np.ndarray) -> np.ndarray:
        return np.append(weights / self.mandate.leverage, [1, 1])

    def equal_weights(self, observations: np.ndarray) -> np.ndarray:
        return self.fixed_weights(observations, min(1, self.mandate.leverage) / len(self.assets))

    def buy_and_hold(self, observations: np.ndarray) -> np.ndarray:
        """Keep the starting holdings, or buy equal weights if there are none. Then trade only to keep to the caps."""
        return self.equal_weights(observations) * ~observations[..., : len(self.assets)].any(axis=-1, keepdims=True)
