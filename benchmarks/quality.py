"""How close default settings come to the known optima: python -m benchmarks.quality [suite ...]

Two runs go at a time, on one thread each. The seeds and the random option parameters were not used in tuning.
"""

import argparse
import time
from functools import partial

import joblib
import numpy as np
import pandas as pd
import torch as th
from scipy import optimize

import sb3_risk
from benchmarks.problems import PROBLEMS, Markowitz
from benchmarks.scoring import exact_distribution
from sb3_risk import Limit, evaluate_risk, make_batched_env
from sb3_risk.measures import CVaR, Entropic, Mean, MeanGini, MeanVariance, Std
from sb3_risk_envs import Allocation, AmericanOption, ArrayEnv, ExactOption, Hedging, Portfolio

SEEDS = (16_000, 17_000, 18_000, 19_000, 20_000)
SECOND_OPTION = {"initial_price": 1.25, "call_strike": 1.5}
PAPERS = ("MeanVarPG", "TamarPG", "SCPG", "R2PG", "MVP")


def train(name, env, risk, seed, **kwargs):
    settings = {"risk": risk} if name == "RiskPPO" else {"risk_aversion": risk.risk_aversion}
    return getattr(sb3_risk, name)("MlpPolicy", env, seed=seed, **settings, **kwargs).learn()


def simulated(policy, dynamics, risk, n_episodes=400_000):
    """Every policy meets the same luck, so differences are far more precise than the scores."""
    return evaluate_risk(policy, ArrayEnv(dynamics), n_episodes, seed=0).score(risk)


def option_run(name, kwargs, risk, seed):
    option = AmericanOption(**kwargs)
    exact = ExactOption(option)
    solve = {CVaR: exact.best_cvar, MeanGini: exact.best_mean_gini, MeanVariance: exact.best_mean_variance}
    # Changed parameters come as a user would pass them.
    model = train(
        name, make_batched_env("AmericanOption-v0", env_kwargs=kwargs) if kwargs else "AmericanOption-v0", risk, seed
    )
    # A random option may so seldom pay that its best CVaR is 0. The table leaves such a draw out.
    optimum = solve[type(risk)](*vars(risk).values()) or np.nan
    return {"% of optimum": 100 * risk(*exact_distribution(model, option)) / optimum}


def option():
    for label, kwargs in [("default", {}), ("second", SECOND_OPTION)]:
        for risk in (MeanVariance(1), MeanVariance(5), MeanGini(1), CVaR(0.25)):
            yield f"{label} {risk}", partial(option_run, "RiskPPO", kwargs, risk)


def random_option_run(make_risk, seed):
    rng = np.random.default_rng(seed)
    price, up = [1.0, 100.0][seed // 1000 % 2], rng.uniform(1.05, 1.2)
    kwargs = {
        "horizon": int(rng.integers(10, 31)),
        "initial_price": price,
        "put_strike": price * rng.uniform(0.85, 1.1),
        "call_strike": price * rng.uniform(1, 1.3),
        "up": up,
        "down": 1 / up,
        "p_up": rng.uniform(0.4, 0.55),
        "discount": rng.choice([1, 0.99]),
    }
    return option_run("RiskPPO", kwargs, make_risk(price), seed)


def random_options():
    yield "MeanVariance(1 / price)", partial(random_option_run, lambda price: MeanVariance(1 / price))
    yield "MeanVariance(5 / price)", partial(random_option_run, lambda price: MeanVariance(5 / price))
    yield "MeanGini(1)", partial(random_option_run, lambda price: MeanGini(1))
    yield "CVaR(0.25)", partial(random_option_run, lambda price: CVaR(0.25))


def limits():
    def run(limit, best, seed):
        found = exact_distribution(
            train("RiskPPO", "AmericanOption-v0", Mean(), seed, limits=[limit]), AmericanOption()
        )
        return {"% of best mean": 100 * Mean()(*found) / best, "% of limit": 100 * limit.measure(*found) / limit.bound}

    exact = ExactOption(AmericanOption())
    yield "CVaR(0.25) >= 0.25", partial(run, Limit(CVaR(0.25), at_least=0.25), exact.best_mean_with_cvar(0.25, 0.25))
    yield "Std() <= 0.1", partial(run, Limit(Std(), at_most=0.1), exact.best_mean_with_std(0.1))


def portfolio():
    def run(name, risk, seed):
        return {"objective": simulated(train(name, "Portfolio-v0", risk, seed), Portfolio(), risk)}

    print(f"Always investing has CVaR(0.1) {simulated(Portfolio().always_invest, Portfolio(), CVaR(0.1)):.4f}")
    cases = [(name, MeanVariance(1)) for name in ("RiskPPO", *PAPERS)] + [
        ("GiniPG", MeanGini(1)),
        ("RiskPPO", CVaR(0.1)),
    ]
    for name, risk in cases:
        yield f"{name} {risk}", partial(run, name, risk)


def papers_on_option():
    for name, risk in [*((name, MeanVariance(5)) for name in PAPERS), ("GiniPG", MeanGini(1))]:
        yield f"{name} {risk}", partial(option_run, name, {}, risk)


def xie():
    def run(dynamics, seed):
        return {"mean": simulated(train("MVP", ArrayEnv(dynamics), MeanVariance(0.01), seed), dynamics, Mean())}

    yield "portfolio (published: 15.94)", partial(run, Portfolio(invest_from="wealth"))
    yield "option (published: 0.2478)", partial(run, AmericanOption(horizon=19, **SECOND_OPTION))


def problems():
    def run(problem, seed):
        return {
            "% of optimum": 100
            * problem().exact_score(train("RiskPPO", problem(), problem.risk, seed))
            / problem().optimum()
        }

    for name, problem in PROBLEMS.items():
        yield name, partial(run, problem)


def per_step():
    """On a one-step problem, the variance of the step is the variance of the return."""

    def run(name, n_steps, seed):
        model = getattr(sb3_risk, name)("MlpPolicy", Markowitz(), risk_aversion=0.5, seed=seed).learn(n_steps)
        position, problem = model.predict(np.float32([1]), deterministic=True)[0], Markowitz()
        value = position @ problem.means - 0.5 * position @ problem.covariance @ position
        return {"% of optimum": 100 * value / problem.optimum()}

    for name, n_steps in [("MVPI", 200_000), ("TRVO", 200_000), ("MVPITD3", 10_000)]:
        yield f"{name}, {n_steps} steps", partial(run, name, n_steps)


def hedging():
    risk = CVaR(0.05)

    def run(market, seed):
        return {"CVaR": simulated(train("RiskPPO", ArrayEnv(market), risk, seed), market, risk, 200_000)}

    for market in (Hedging(), Hedging(cost=0.005)):
        bands = [partial(market.whalley_wilmott, risk_aversion=aversion) for aversion in (1, 2, 4, 8, 12, 16, 32)]
        delta, *by_band = (simulated(policy, market, risk, 200_000) for policy in [market.delta_hedge, *bands])
        print(f"Cost {market.cost}: delta hedging {delta:.3f}, best band {max(by_band):.3f}")
        yield f"cost {market.cost}", partial(run, market)


def allocation():
    """Independent monthly moves. Entropic risk of log wealth is power utility, so fixed weights are best."""
    rng, risk, horizon = np.random.default_rng(7), Entropic(4), 12
    moves = rng.multivariate_normal([0.008, 0.005, 0.0], [[36, 9, 6], [9, 25, 5], [6, 5, 16]] * np.array(1e-4), 20_000)
    prices = pd.DataFrame(np.exp(np.vstack([np.zeros(3), moves]).cumsum(0)))
    market = Allocation(prices, horizon=horizon, cost=0, period="all", block_length=1)

    def loss(weights):
        return -horizon * risk(np.log1p(np.expm1(moves) @ weights))

    best = optimize.minimize(
        loss,
        np.full(3, 0.2),
        bounds=[(0, 1)] * 3,
        constraints={"type": "ineq", "fun": lambda w: 1 - w.sum()},
        tol=1e-12,
    )
    optimum = simulated(partial(market.fixed_weights, weights=best.x), market, risk, 1_000_000)
    print(f"The best weights are {best.x.round(3)}, worth {-best.fun:.5f} exactly and {optimum:.5f} in simulation")

    def run(seed):
        return {
            "% of optimum": 100
            * simulated(train("RiskPPO", ArrayEnv(market), risk, seed), market, risk, 1_000_000)
            / optimum
        }

    yield "three assets", run


SUITES = [option, random_options, limits, portfolio, papers_on_option, xie, problems, per_step, hedging, allocation]


def timed(label, run, seed):
    th.set_num_threads(1)
    start = time.perf_counter()
    return {"case": label, **run(seed), "seconds": time.perf_counter() - start}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=" ".join(suite.__name__ for suite in SUITES))
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    arguments = parser.parse_args()
    for suite in [globals()[name] for name in arguments.suites] or SUITES:
        print(f"\n{suite.__name__}")
        rows = joblib.Parallel(2)(
            joblib.delayed(timed)(*case, seed) for case in list(suite()) for seed in arguments.seeds
        )
        table = pd.DataFrame(rows).groupby("case", sort=False).agg(["median", "min", "max", "count"])
        print(table.to_string(float_format="{:.4g}".format), flush=True)
