"""Plots. This module is imported on first use, since matplotlib is slow to load."""

from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from sb3_risk.measures import CVaR


def plot_returns(samples: Sequence[tuple[str, np.ndarray]], alpha: float, ax: Any = None) -> Any:
    """A histogram per named sample, with its worst fraction `alpha` shaded and its CVaR dashed."""
    ax = ax or _new_axes()
    edges = np.histogram_bin_edges(np.concatenate([returns for _, returns in samples]), bins=80)
    handles: list[Any] = []
    for name, returns in samples:
        ordered, weights = np.sort(returns), np.full(len(returns), 1 / len(returns))
        in_tail = np.diff(np.minimum(weights.cumsum(), alpha), prepend=0)
        cvar = CVaR(alpha)(returns)
        label = f"{_plain(name)}: mean {returns.mean():.3g}, CVaR {cvar:.3g}"
        outline = ax.stairs(np.histogram(ordered, edges, weights=weights)[0], edges, linewidth=1.5)
        colour = outline.get_edgecolor()
        ax.stairs(np.histogram(ordered, edges, weights=in_tail)[0], edges, fill=True, color=colour, alpha=0.4)
        ax.axvline(cvar, color=colour, linestyle="--", linewidth=1)
        handles.append(Line2D([], [], color=colour, label=label))
    handles.append(Patch(color="grey", alpha=0.4, label=f"worst {100 * alpha:g}% of episodes"))
    handles.append(Line2D([], [], color="grey", linestyle="--", linewidth=1, label=f"CVaR({alpha:g}), their mean"))
    ax.set(xlabel="Episode return", ylabel="Share of episodes")
    # Headroom, so that the legend covers no bar.
    ax.set_ylim(0, ax.get_ylim()[1] * (1 + 0.075 * len(handles)))
    ax.legend(handles=handles, fontsize="small", framealpha=1)
    return ax


def plot_frontier(table: pd.DataFrame, risk_column: str, risk_label: str, ax: Any = None) -> Any:
    """Mean against risk: a dot per run, and a line through each level's average."""
    ax = ax or _new_axes()
    levels = table.groupby("level", sort=False)
    averages = levels[[risk_column, "mean"]].mean().sort_values(risk_column)
    ax.plot(averages[risk_column], averages["mean"], color="grey", zorder=1, label="average over seeds")
    for level, runs in levels:
        ax.scatter(runs[risk_column], runs["mean"], label=_plain(level))
    ax.set(xlabel=_plain(risk_label), ylabel="Mean return")
    ax.legend(fontsize="small")
    return ax


def _new_axes() -> Any:
    return plt.subplots(figsize=(8, 4.5), layout="constrained")[1]


def _plain(text: object) -> str:
    """Matplotlib would read text between dollar signs as maths."""
    return str(text).replace("$", r"\$")
