"""The papers' figures: python -m benchmarks.reproduce [--quick] [--only markets | lander]

Figures 1 and 2 of Liu et al. (2018), and figure 4 of the slides of Luo et al. (2023). Each finished run is cached in
the output folder, so the same command resumes. The full budget takes about 40 minutes on two cores.

Every method gets the same tuning: pilot runs over one grid of learning rates, judged by its own objective.
"""

import argparse
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import gymnasium as gym
import joblib
import matplotlib.pyplot as plt
import numpy as np
import torch as th
from scipy import stats
from stable_baselines3.common.utils import LinearSchedule
from tqdm import tqdm

import sb3_risk
from sb3_risk.measures import MeanGini, MeanVariance


@dataclass(frozen=True)
class Budget:
    """What each method gets: pilot runs at every rate, and then fresh seeds at the best one."""

    rates: tuple[float, ...]
    pilot_seeds: int
    pilot_steps: int
    seeds: int
    steps: int


FULL = {
    "markets": Budget((0.01, 0.03, 0.1, 0.3, 1.0, 3.0), 3, 500_000, 10, 500_000),
    "lander": Budget((1.5e-3, 5e-3, 1.5e-2, 5e-2), 1, 300_000, 3, 2_000_000),
}
QUICK = {"markets": Budget((0.03, 0.3), 1, 5000, 2, 5000), "lander": Budget((5e-3,), 1, 1000, 2, 1000)}
MARKETS = {"Portfolio-v0": {"observe_progress": False}, "AmericanOption-v0": {}}
# At λ = 0.01 the variance of the right-hand gamble costs 81, and at λ = 1 its Gini deviation costs 51.
LANDER_METHODS = {
    "GiniPG": {"risk_aversion": 1.0},
    "Reinforce": {},
    "MeanVarPG": {"risk_aversion": 0.01},
    "TamarPG": {"risk_aversion": 0.01},
    "MVP": {"risk_aversion": 0.01},
    "MVPI": {"risk_aversion": 0.01, "batch_size": 512, "n_steps": 512},
}
# As many as the slides use.
MOST_EPISODES = 120_000


def market_run(env_id, method, rate, n_steps, seed):
    """The returns of the paper's linear softmax policy, trained at λ = 1."""
    th.set_num_threads(1)
    env = gym.make(env_id, **MARKETS[env_id])
    settings = {"learning_rate": LinearSchedule(rate, 0, 1), "policy_kwargs": {"net_arch": {"pi": [], "vf": [64, 64]}}}
    model = getattr(sb3_risk, method)("MlpPolicy", env, seed=seed, **settings).learn(n_steps)
    returns = sb3_risk.evaluate_risk(model, env, n_steps // 20, seed=0).returns
    return model.risk(returns), returns


def lander_run(method, rate, n_steps, seed):
    """The objective over the last tenth of training, and each training episode's return and whether it landed left."""
    th.set_num_threads(1)
    episodes, rewards = [], []

    def note(local, _):
        rewards.extend(local["rewards"].tolist())
        ended = (info for info in local["infos"] if "episode" in info)
        episodes.extend((info["episode"]["r"], info["landed"] and info["side"] == "left") for info in ended)
        return len(episodes) < MOST_EPISODES

    settings = LANDER_METHODS[method] | {"learning_rate": LinearSchedule(rate, 0, 1)} if rate else {"risk": MeanGini(1)}
    # PPO's rollouts are slow on one env, and cost it nothing on eight.
    env = sb3_risk.make_batched_env("RiskyLunarLander-v0", 8) if method == "MVPI" else "RiskyLunarLander-v0"
    model = getattr(sb3_risk, method)("MlpPolicy", env, seed=seed, **settings).learn(n_steps, note)
    history = np.array(episodes, float)
    risk, outcomes = (MeanVariance(model.risk_aversion), rewards) if method == "MVPI" else (model.risk, history[:, 0])
    return risk(outcomes[-len(outcomes) // 10 :]), history


def band(samples):
    """The mean over seeds, and the half-width of its 95% confidence interval."""
    return np.mean(samples, 0), stats.t.ppf(0.975, len(samples) - 1) * stats.sem(samples, 0)


def draw_band(ax, xs, samples, label, **style):
    mean, width = band(samples)
    (line,) = ax.plot(xs, mean, label=label, **style)
    ax.fill_between(
        xs, mean - width, mean + width, color=line.get_color(), alpha=0.2, linewidth=0, step="mid" if style else None
    )


class Experiment:
    def __init__(self, budgets, folder, n_jobs=-1):
        self.budgets, self.folder, self.cache = budgets, folder, joblib.Memory(folder / "cache", verbose=0)
        self.parallel = joblib.Parallel(n_jobs, return_as="generator", batch_size=1)

    def run(self, function, calls):
        results = self.parallel(joblib.delayed(self.cache.cache(function))(*call) for call in calls)
        return dict(zip(calls, tqdm(results, function.__name__, len(calls), leave=False), strict=True))

    def tuned(self, function, cases, budget, untuned=()):
        """For each case and its best pilot learning rate, the results of fresh seeds."""
        pilot_seeds, pilot_steps = range(budget.pilot_seeds), budget.pilot_steps
        pilots = self.run(
            function, [(*case, *run) for case in cases for run in product(budget.rates, [pilot_steps], pilot_seeds)]
        )
        chosen = list(untuned)
        for case in cases:
            scores = [
                np.mean([pilots[*case, rate, pilot_steps, seed][0] for seed in pilot_seeds]) for rate in budget.rates
            ]
            print(*case, "pilots:", dict(zip(budget.rates, np.round(scores, 3).tolist(), strict=True)), flush=True)
            chosen.append((*case, budget.rates[np.argmax(scores)], budget.steps))
        seeds = [1000 * (1 + index) for index in range(budget.seeds)]
        results = self.run(function, [(*call, seed) for call in chosen for seed in seeds])
        return {call[:-1]: [results[*call, seed] for seed in seeds] for call in chosen}

    def markets(self):
        for number, env_id in enumerate(MARKETS, start=1):
            cases = [(env_id, method) for method in ("TamarPG", "SCPG", "R2PG")]
            results = self.tuned(market_run, cases, self.budgets["markets"])
            pooled = np.concatenate([returns for runs in results.values() for _, returns in runs])
            edges = np.linspace(*np.quantile(pooled, [0.0005, 0.9995]), 41)
            ax = plt.subplots(figsize=(7, 4), layout="constrained")[1]
            for (_, method, rate), runs in results.items():
                shares = [np.histogram(returns, edges)[0] / len(returns) for _, returns in runs]
                draw_band(ax, (edges[1:] + edges[:-1]) / 2, shares, method, drawstyle="steps-mid")
                means, widths = band([(returns.mean(), returns.var(), objective) for objective, returns in runs])
                figures = zip(("mean", "variance", "objective"), means, widths, strict=True)
                summary = ", ".join("{} {:.4f} ± {:.4f}".format(*each) for each in figures)
                print(env_id, method, f"rate {rate}: {summary}, by seed", np.sort([run[0] for run in runs]).round(3))
            ax.set(title=f"{env_id}, linear softmax policy, λ = 1", xlabel="Episode return", ylabel="Share of episodes")
            ax.legend(title="mean over seeds, 95% band")
            ax.figure.savefig(self.folder / f"r2pg_figure_{number}.png", dpi=110)

    def lander(self):
        budget = self.budgets["lander"]
        # RiskPPO keeps all its defaults, and so also its own budget of steps.
        risk_ppo = "RiskPPO", None, None if budget is FULL["lander"] else budget.steps
        results = self.tuned(lander_run, [(method,) for method in LANDER_METHODS], budget, [risk_ppo])
        figure, axes = plt.subplots(2, len(results), figsize=(13, 5), sharex=True, sharey="row", layout="constrained")
        for column, ((method, rate), runs) in zip(axes.T, results.items(), strict=True):
            # A budget of steps buys each seed a different number of episodes, so seeds are matched by share of the run.
            histories = [np.column_stack([np.arange(len(history)), history]) for _, history in runs]
            n_parts = min(25, *map(len, histories))
            curves = np.array([[part.mean(0) for part in np.array_split(history, n_parts)] for history in histories])
            episodes, *outcomes = curves.transpose(2, 0, 1)
            for ax, values in zip(column, outcomes, strict=True):
                draw_band(ax, episodes.mean(0), values, "mean over seeds, with its 95% band")
                ax.plot(episodes.T, values.T, color="grey", linewidth=0.6)[0].set_label("one seed")
                ax.grid(alpha=0.3)
            column[0].set_title(method)
            finals = [
                f"{history[-300:, 0].mean():.0f}, {history[-300:, 1].mean():.0%} left ({len(history):,} episodes)"
                for _, history in runs
            ]
            print(f"{method} rate {rate}, last 300 episodes of each seed:", "; ".join(finals))
        axes[0, 0].set(ylabel="Return", ylim=(-250, 320))
        axes[1, 0].set(ylabel="Share that land left", ylim=(0, 1))
        figure.supxlabel("Training episodes", fontsize="medium")
        figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
        figure.savefig(self.folder / "gini_figure_4.png", dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="tiny budgets, to check the set-up in about a minute")
    parser.add_argument("--only", choices=list(FULL))
    parser.add_argument("--output", type=Path, default=Path("runs/reproduce"))
    arguments = parser.parse_args()
    experiment = Experiment(QUICK if arguments.quick else FULL, arguments.output)
    for part in [arguments.only] if arguments.only else FULL:
        print(f"{part}: {experiment.budgets[part]}", flush=True)
        getattr(experiment, part)()
    print(f"The figures are in {arguments.output}")
