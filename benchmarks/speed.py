"""Us and the peers in turn, on the same cores: python -m benchmarks.speed [race ...]

Each race runs several rounds, and prints the median ratio with its range. Run it on an idle two-core Linux machine.
"""

import argparse
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch as th
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from benchmarks import peers
from benchmarks.scoring import exact_distribution
from sb3_risk import MVPITD3, R2PG, RiskPPO, evaluate_risk, make_batched_env
from sb3_risk.measures import CVaR, MeanGini, MeanVariance
from sb3_risk_envs import AmericanOption, ExactOption

SEEDS = (1000, 2000, 3000, 4000, 5000)
STEPS = 2_000_000
SAME = {"n_steps": 50, "n_epochs": 2, "batch_size": 2560, "policy_kwargs": {"activation_fn": th.nn.Tanh}}


def seconds(job):
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def rate(model, n_steps=None, callback=None):
    elapsed = seconds(lambda: model.learn(n_steps, callback))
    return model.num_timesteps / elapsed


@contextmanager
def torch_threads(count):
    before = th.get_num_threads()
    th.set_num_threads(count)
    yield
    th.set_num_threads(before)


def title(seed):
    model = R2PG("MlpPolicy", "Portfolio-v0")
    ours = rate(model)
    print(f"  R2PG's default run took {model.num_timesteps / ours:.1f} s")
    yield "R2PG / PPO on the id, steps/s", ours, rate(PPO("MlpPolicy", "Portfolio-v0"), 8192)


def throughput(seed):
    env = make_batched_env("Portfolio-v0", 512)
    ours = rate(RiskPPO("MlpPolicy", env, risk=MeanVariance(1), n_episodes=512, seed=seed, **SAME), STEPS)
    yield (
        "RiskPPO / SB3 on 512 envs, steps/s",
        ours,
        rate(PPO("MlpPolicy", make_vec_env("Portfolio-v0", 512), **SAME), 100_000),
    )
    yield "RiskPPO / SB3 on our batched env, steps/s", ours, rate(PPO("MlpPolicy", env, **SAME), 500_000)
    compiling, running = peers.rejax_seconds(STEPS, seed)
    yield "RiskPPO / Rejax with compilation, steps/s", ours, STEPS / (compiling + running)
    yield "RiskPPO / Rejax once compiled, steps/s", ours, STEPS / running
    # The first run compiles, and the second is timed.
    for n_steps in (100_000, STEPS):
        model = RiskPPO("MlpPolicy", env, risk=MeanVariance(1), n_episodes=512, seed=seed, compile=True, **SAME)
        compiled = rate(model, n_steps)
    yield "RiskPPO / Rejax, both once compiled, steps/s", compiled, STEPS / running


def fourth_of_five(seconds_of_seed, seeds):
    """The time by which four seeds are there. It gives up at the second that never is."""
    times = []
    for seed in seeds:
        times.append(seconds_of_seed(seed))
        if times.count(np.inf) == 2:
            return np.inf
    return sorted(times)[3]


def time_to_optimum(seed):
    """Our schedules span the budget, so we search for the least budget. The peer stops when it first gets there."""
    exact, seeds = ExactOption(AmericanOption()), range(seed, seed + 1000, 200)
    optima = {
        MeanVariance(5): exact.best_mean_variance(5),
        MeanGini(1): exact.best_mean_gini(1),
        CVaR(0.25): exact.best_cvar(0.25),
    }

    def our_seconds(risk, budget, seed):
        model = RiskPPO("MlpPolicy", "AmericanOption-v0", risk=risk, seed=seed)
        elapsed = seconds(partial(model.learn, budget))
        return elapsed if risk(*exact_distribution(model, AmericanOption())) >= 0.98 * optima[risk] else np.inf

    def their_seconds(risk, make, seed):
        # One thread is the faster for SB3 at this size.
        with torch_threads(1):
            return peers.reshaped_ppo_seconds(make("AmericanOption-v0", 128), risk, 0.98 * optima[risk], seed)

    for risk in optima:
        tries = (
            fourth_of_five(partial(our_seconds, risk, budget), seeds) for budget in 50_000 * 2 ** np.arange(0, 6, 0.5)
        )
        ours = next(filter(np.isfinite, tries), np.inf)
        for label, make in [("128 envs", make_vec_env), ("our batched env", make_batched_env)]:
            theirs = fourth_of_five(partial(their_seconds, risk, make), seeds)
            yield f"SB3 on {label} / RiskPPO, seconds to 98% of {risk}", theirs, ours


def plain_env(seed):
    for n_envs in (1, 8):
        make = partial(make_vec_env, "CartPole-v1", n_envs)
        ours = rate(RiskPPO("MlpPolicy", make(), risk=MeanGini(1), seed=seed), 150_000)
        yield f"RiskPPO / SB3 on {n_envs} CartPole, steps/s", ours, rate(PPO("MlpPolicy", make(), seed=seed), 16_384)


def evaluation(seed):
    model = PPO("MlpPolicy", "Portfolio-v0", seed=seed)
    ours = 100_000 / seconds(lambda: evaluate_risk(model, "Portfolio-v0", 100_000))
    for label, env, n_episodes in [
        ("512 envs", make_vec_env("Portfolio-v0", 512), 2048),
        ("our batched env", make_batched_env("Portfolio-v0", 512), 51_200),
    ]:
        theirs = n_episodes / seconds(partial(evaluate_policy, model, env, n_episodes, deterministic=False))
        yield f"evaluate_risk / evaluate_policy on {label}, episodes/s", ours, theirs


def busy_core(seed):
    for algorithm, env_id, n_steps in [
        (R2PG, "AmericanOption-v0", None),
        (RiskPPO, "Portfolio-v0", 3_000_000),
        (RiskPPO, "CartPole-v1", 100_000),
        (MVPITD3, "Hedging-v0", 700),
    ]:
        first, second = (partial(algorithm("MlpPolicy", env_id, seed=seed).learn, n_steps) for _ in range(2))
        idle = seconds(first)
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as hog:
            try:
                busy = seconds(second)
            finally:
                hog.kill()
        yield f"{algorithm.__name__} on {env_id} with a core taken / idle, seconds", busy, idle


FRONTIER = """
import os, tempfile, time
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:{n_cores}])
from sb3_risk import frontier, measures
levels = [measures.MeanVariance(aversion) for aversion in (0, 1, 2, 5)]
with tempfile.TemporaryDirectory() as folder:
    start = time.perf_counter()
    frontier("AmericanOption-v0", levels, seeds=range({seed}, {seed} + 3), directory=folder)
    print(time.perf_counter() - start)
"""


def parallel_frontier(seed):
    """Each in a new process, so that starting the workers counts."""
    scripts = (FRONTIER.format(n_cores=n_cores, seed=seed) for n_cores in (1, 2))
    yield (
        "frontier on one core / two, seconds",
        *(float(subprocess.check_output([sys.executable, "-c", script])) for script in scripts),
    )


RACES = [title, throughput, time_to_optimum, plain_env, evaluation, busy_core, parallel_frontier]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("races", nargs="*", help=" ".join(race.__name__ for race in RACES))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    for race in [globals()[name] for name in arguments.races] or RACES:
        results = {}
        for seed in SEEDS[: arguments.rounds]:
            for label, *pair in race(seed):
                results.setdefault(label, []).append(pair)
        for label, pairs in results.items():
            (top, bottom), ratios = np.median(pairs, 0), np.divide(*np.transpose(pairs))
            spread = f"{np.median(ratios):.2f}x ({ratios.min():.2f} to {ratios.max():.2f})"
            print(f"{label}: {top:,.2f} / {bottom:,.2f} = {spread}", flush=True)
