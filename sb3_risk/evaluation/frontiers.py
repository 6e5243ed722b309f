"""Trains over risk levels and seeds, to show what each unit of safety costs."""

import copy
import io
import tempfile
import traceback
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import joblib
import numpy as np
import pandas as pd
import torch as th
from stable_baselines3.common.vec_env import unwrap_vec_normalize

from sb3_risk.algorithms.collecting import EpisodeCollector
from sb3_risk.algorithms.risk_pg import RiskPG
from sb3_risk.algorithms.risk_ppo import RiskPPO
from sb3_risk.evaluation.callback import objective_of
from sb3_risk.evaluation.evaluate import evaluate_risk
from sb3_risk.evaluation.fingerprint import fingerprint
from sb3_risk.evaluation.report import RiskReport
from sb3_risk.limits import Limit
from sb3_risk.measures import CVaR, GiniDeviation, Mean, RiskMeasure, Std, VaR
from sb3_risk.rollouts.batched_env import array_dynamics
from sb3_risk.rollouts.env_setup import as_vec_env
from sb3_risk.saving import write_atomically
from sb3_risk_envs import ArrayEnv
from sb3_risk_envs.checks import check_choice, check_count

Level = float | RiskMeasure | Limit


@dataclass(frozen=True)
class Frontier:
    """`table` has a row per finished run. `models` and `reports` are in its order. `failures` holds tracebacks."""

    table: pd.DataFrame
    models: list[Any]
    reports: list[RiskReport]
    failures: dict[str, str]
    directory: Path
    alpha: float

    def plot(self, risk: str = "std", ax: Any = None) -> Any:
        """The mean against a column of the table: "std", "gini", "VaR" or "CVaR". Returns the matplotlib axes."""
        from sb3_risk.evaluation.plots import plot_frontier

        labels = {"std": "Standard deviation of the return", "gini": "Gini deviation of the return"}
        labels |= {name: f"{name} of the worst {100 * self.alpha:g}% (higher is safer)" for name in ("VaR", "CVaR")}
        check_choice("risk", risk, *labels)
        return plot_frontier(self.table, risk, labels[risk], ax)


def frontier(
    env: str | gym.Env | Callable[[], Any],
    levels: Iterable[Level],
    *,
    env_kwargs: dict[str, Any] | None = None,
    algorithm: Any = RiskPPO,
    policy: Any = "MlpPolicy",
    seeds: int | Iterable[int] = 3,
    total_timesteps: int | None = None,
    n_eval_episodes: int = 10_000,
    alpha: float = 0.05,
    directory: str | Path | None = None,
    n_jobs: int = -1,
    backend: str | None = None,
    **algorithm_kwargs: Any,
) -> Frontier:
    """Train and evaluate one model for each level and seed, in parallel, on one thread each.

    Each run is written to `directory` as it ends. The same call with the same directory does only what is missing.
    A run that fails is reported in a warning and in `failures`, and does not stop the others.

    :param env: an id, a picklable env, or a function that makes an env or a `VecEnv`
    :param env_kwargs: the arguments for an id
    :param levels: measures or limits for `RiskPPO`, or numbers for an algorithm that takes `risk_aversion`
    :param seeds: the seeds, or how many
    :param directory: by default a new temporary one
    :param backend: a joblib backend, or "ray" for the cluster that `ray.init` has joined
    """
    check_count("n_eval_episodes", n_eval_episodes)
    tail = {"VaR": VaR(alpha), "CVaR": CVaR(alpha)}
    if isinstance(env, str):
        env = _portable(env, env_kwargs or {})
    elif env_kwargs:
        raise TypeError("env_kwargs goes with an env id")
    seeds = list(range(seeds) if isinstance(seeds, int) else seeds)
    runs = [
        _Run(algorithm, policy, env, level, int(seed), total_timesteps, n_eval_episodes, algorithm_kwargs)
        for level in levels
        for seed in seeds
    ]
    if not runs:
        raise ValueError("frontier needs at least one level and one seed")
    folder = Path(directory or tempfile.mkdtemp(prefix="frontier-"))
    paths = [folder / f"{fingerprint(run)}.zip" for run in runs]

    failures = {}
    missing = [(index, run) for index, run in enumerate(runs) if not paths[index].exists()]
    try:
        for index, outcome in _in_parallel(missing, n_jobs, backend):
            if isinstance(outcome, bytes):
                write_atomically(paths[index], outcome)
            else:
                failures[runs[index].label] = outcome
    except BaseException as error:
        error.add_note(f"Finished runs are kept. To resume, call frontier again with directory={str(folder)!r}.")
        raise

    finished = [(run, *run.read(path)) for run, path in zip(runs, paths, strict=True) if path.exists()]
    if not finished:
        raise RuntimeError(f"Every run failed. The first:\n{next(iter(failures.values()))}")
    for label, error_text in failures.items():
        warnings.warn(f"The run for {label} failed: {error_text.splitlines()[-1]}", stacklevel=2)
    measures = {"mean": Mean(), "std": Std(), "gini": GiniDeviation(), **tail}
    rows = [
        {"level": str(run.level), "seed": run.seed, "objective": objective_of(model, report)}
        | {name: report.score(measure) for name, measure in measures.items()}
        | {"limits_met": all(limit.is_met(report.returns) for limit in getattr(model, "limits", ()))}
        for run, model, report in finished
    ]
    _, models, reports = map(list, zip(*finished, strict=True))
    return Frontier(pd.DataFrame(rows), models, reports, failures, folder, alpha)


def _portable(env_id: str, env_kwargs: dict[str, Any]) -> gym.Env | Callable[[], gym.Env]:
    """The env in a form that needs no registry, since a worker lacks the ids that the user's script registered.

    Array dynamics go whole, so that a run's hash covers what they read from a file.
    """
    with gym.make(env_id, **env_kwargs) as env:
        dynamics = array_dynamics(env)
    return ArrayEnv(dynamics) if dynamics else partial(gym.make, env.spec)  # type: ignore[arg-type]


@dataclass(frozen=True)
class _Run:
    """Its result is the model's own file with the report added, so that one atomic write stores both."""

    algorithm: Any
    policy: Any
    env: Any
    level: Level
    seed: int
    total_timesteps: int | None
    n_eval_episodes: int
    algorithm_kwargs: dict[str, Any]

    def __post_init__(self) -> None:
        if isinstance(self.level, RiskMeasure | Limit) != issubclass(self.algorithm, RiskPPO | RiskPG):
            raise TypeError(
                f"{self.algorithm.__name__} cannot take the level {self.level!r}. RiskPPO takes measures such as "
                "MeanVariance(1.0), or limits. An algorithm with risk_aversion takes numbers."
            )

    @property
    def label(self) -> str:
        return f"{self.level}, seed {self.seed}"

    def train(self) -> bytes:
        settings = dict(self.algorithm_kwargs)
        if isinstance(self.level, Limit):
            settings["limits"] = [*settings.get("limits", ()), self.level]
        else:
            settings["risk" if isinstance(self.level, RiskMeasure) else "risk_aversion"] = self.level
        env = as_vec_env(self.env() if callable(self.env) else copy.deepcopy(self.env))
        with closing(env):
            if (normalizer := unwrap_vec_normalize(env)) and normalizer.norm_obs:
                raise ValueError("The models would be useless without VecNormalize's statistics: set norm_obs=False")
            model = self.algorithm(self.policy, env, seed=self.seed, **settings).learn(self.total_timesteps)
            report = evaluate_risk(model, env, self.n_eval_episodes, seed=self.seed)
        content = io.BytesIO()
        model.save(content)
        with zipfile.ZipFile(content, "a") as archive, archive.open("report.npz", "w", force_zip64=True) as file:
            np.savez(file, returns=report.returns, lengths=report.lengths, moments=report.reward_moments)  # type: ignore[arg-type]
        return content.getvalue()

    def read(self, path: Path) -> tuple[Any, RiskReport]:
        model = self.algorithm.load(path)
        gamma = model.gamma if isinstance(model, EpisodeCollector) else 1.0
        with zipfile.ZipFile(path) as archive, np.load(io.BytesIO(archive.read("report.npz"))) as saved:
            return model, RiskReport(
                saved["returns"], self.label, False, saved["lengths"], tuple(saved["moments"]), gamma
            )


def _attempt(index: int, run: _Run) -> tuple[int, bytes | str]:
    """The run's file, or its traceback. Bytes travel back from a worker that shares no disk."""
    threads = th.get_num_threads()
    th.set_num_threads(1)
    try:
        return index, run.train()
    except Exception:
        return index, traceback.format_exc()
    finally:
        th.set_num_threads(threads)


def _in_parallel(jobs: list[tuple[int, _Run]], n_jobs: int, backend: str | None) -> Iterator[tuple[int, bytes | str]]:
    """Each run's outcome, as soon as the backend can give it."""
    if backend == "ray":
        try:
            from ray.util.joblib import register_ray
        except ImportError as error:
            raise ImportError('backend="ray" needs Ray: pip install "ray>=2.40"') from error
        register_ray()
    tasks = [joblib.delayed(_attempt)(*job) for job in jobs]
    with joblib.parallel_config(backend) if backend else nullcontext():
        if joblib.parallel.get_active_backend()[0].supports_return_generator:
            yield from joblib.Parallel(n_jobs, return_as="generator_unordered", batch_size=1)(tasks)
            return
        # Ray's backend answers only when a whole call is done, so each call gets one run per worker.
        with joblib.Parallel(n_jobs, batch_size=1) as parallel:
            n_workers = joblib.effective_n_jobs(n_jobs)
            for first in range(0, len(tasks), n_workers):
                yield from parallel(tasks[first : first + n_workers])
