"""One pass of an allocation policy through real history, in order."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from sb3_risk_envs.allocation import Allocation
from sb3_risk_envs.checks import check_choice, check_number
from sb3_risk_envs.dynamics import checked_actions


def backtest(
    policy: Any, env: Any, period: str = "test", initial_wealth: float = 1.0, deterministic: bool = True
) -> pd.DataFrame:
    """A row per step, dated at its end: the weights held during it, its cost and net P&L, the wealth and the drawdown.

    The policy's clock and return so far restart every `horizon` steps, as in training. Its holdings carry over.

    :param policy: a model with `predict`, or a function from an observation to an action
    :param env: an `Allocation`, or an env made from one
    """
    check_choice("period", period, "train", "test", "all")
    check_number("initial_wealth", initial_wealth, above=0)
    market, rows = _allocation_of(env), _allocation_of(env).rows(period)
    if not rows:
        raise ValueError(f"The {period} period has no steps: change split")
    state, action_space, steps = market.start_at(np.array([rows.start])), market.action_space, []
    for _ in rows:
        if state["time"][0] == market.horizon:
            state["time"][0] = state["log_growth"][0] = 0
        action = _act(policy, market.observe(state)[0], deterministic)
        weights = market.weights_of(checked_actions(action, action_space, 1))
        steps.append(np.concatenate([weights[0], *market.trade(state, weights)]))

    history = np.array(steps)
    wealth = initial_wealth * np.exp(np.append(0, history[:, -2]).cumsum())
    names = [f"weight_{name}" for name in [*market.assets, "cash"]]
    table = pd.DataFrame(history[:, :-2], market.prices.index[rows.start + 1 : rows.stop + 1], names)
    drawdown = wealth / np.maximum.accumulate(wealth) - 1
    return table.assign(
        cost=wealth[:-1] * history[:, -1], pnl=np.diff(wealth), wealth=wealth[1:], drawdown=drawdown[1:]
    )


def plot_backtest(tables: pd.DataFrame | Mapping[str, pd.DataFrame]) -> Any:
    """Wealth above drawdown, for one backtest or a dict of named ones. Returns the matplotlib figure."""
    import matplotlib.pyplot as plt
    from matplotlib.ticker import PercentFormatter

    named = {"policy": tables} if isinstance(tables, pd.DataFrame) else tables
    figure, (top, bottom) = plt.subplots(2, sharex=True, figsize=(8, 6), height_ratios=[2, 1], layout="constrained")
    for table in named.values():
        top.plot(table["wealth"], linewidth=1)
        bottom.plot(table["drawdown"], linewidth=1)
    top.set(ylabel="Wealth, after costs")
    top.legend(top.lines, [name.replace("$", r"\$") for name in named])
    bottom.set(xlabel="Date", ylabel="Drawdown")
    bottom.yaxis.set_major_formatter(PercentFormatter(1))
    return figure


def _allocation_of(env: Any) -> Allocation:
    base = getattr(env, "unwrapped", env)
    dynamics = base.get_attr("dynamics")[0] if hasattr(base, "get_attr") else getattr(base, "dynamics", base)
    if not isinstance(dynamics, Allocation):
        raise TypeError(f"backtest needs an Allocation-v0 env, got {env!r}")
    return dynamics


def _act(policy: Any, observation: np.ndarray, deterministic: bool) -> Any:
    if not hasattr(policy, "predict"):
        return policy(observation)
    if normalizer := getattr(policy, "get_vec_normalize_env", lambda: None)():
        observation = normalizer.normalize_obs(observation)
    return policy.predict(observation, deterministic=deterministic)[0]
