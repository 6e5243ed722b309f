"""Evaluation during training, by the objective that is being trained."""

import math
import os
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback

from sb3_risk.algorithms.per_step import PerStepVariance
from sb3_risk.evaluation.evaluate import evaluate_risk
from sb3_risk.evaluation.report import RiskReport
from sb3_risk.limits import Limit
from sb3_risk.measures import Mean, RiskMeasure
from sb3_risk.measures.base import check_objective
from sb3_risk.rollouts.callback_support import PERIODIC
from sb3_risk.rollouts.env_setup import AnyEnv, as_vec_env
from sb3_risk_envs.checks import check_count


def objective_of(model: Any, report: RiskReport, risk: RiskMeasure | None = None) -> float:
    """The report's score under `risk`, or else under what the model optimises. For SB3's models that is the mean."""
    if risk is None and isinstance(model, PerStepVariance) and report.reward_moments:
        return report.reward_moments[0] - model.risk_aversion * report.reward_moments[1]
    return report.score(risk or getattr(model, "risk", Mean()))


class RiskEvalCallback(EvalCallback):
    """An `EvalCallback` that keeps the best model by the model's own objective and limits, on sampled actions.

    A model that meets every limit beats one that does not. Among those that do not, the smaller miss wins.
    For the sake of SB3's stop-training callbacks, `best_mean_reward` and `last_mean_reward` hold the objective,
    or −∞ while a limit is missed.

    :param risk: an objective to use in place of the model's
    :param limits: limits to use in place of the model's
    :param seed: every evaluation uses it, so that checkpoints are compared on the same luck
    """

    def __init__(
        self,
        eval_env: AnyEnv,
        callback_on_new_best: BaseCallback | None = None,
        callback_after_eval: BaseCallback | None = None,
        n_eval_episodes: int = 1000,
        *args: Any,
        deterministic: bool = False,
        risk: RiskMeasure | None = None,
        limits: Sequence[Limit] | None = None,
        seed: int | None = 0,
        **kwargs: Any,
    ) -> None:
        check_count("n_eval_episodes", n_eval_episodes)
        if risk is not None:
            check_objective(risk)
        env = as_vec_env(eval_env, monitor_wrapper=False)
        super().__init__(env, callback_on_new_best, callback_after_eval, n_eval_episodes, *args, **kwargs)
        self.deterministic, self.risk, self.limits, self.seed = deterministic, risk, limits, seed
        self.last_report: RiskReport | None = None
        self.evaluations_objectives: list[float] = []
        self._best_rank = (-math.inf, -math.inf)

    def _init_callback(self) -> None:
        # The two envs need not be of one type, as an id or a batched env is as good as any.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Training and eval env are not of the same type")
            super()._init_callback()

    def _on_step(self) -> bool:
        if self.eval_freq <= 0 or self.n_calls % self.eval_freq:
            return True
        rank, keep_going = self._evaluate(), True
        if rank > self._best_rank:
            self._best_rank, self.best_mean_reward = rank, self.last_mean_reward
            if self.verbose:
                print("New best model")
            if self.best_model_save_path is not None:
                self.model.save(os.path.join(self.best_model_save_path, "best_model"))
            if self.callback_on_new_best is not None:
                keep_going = self.callback_on_new_best.on_step()
        return keep_going and self._on_event()

    def _evaluate(self) -> tuple[float, float]:
        """Evaluate and log. Returns what ranks the model: minus its miss of the limits, then its objective."""
        report = self.last_report = evaluate_risk(
            self.model, self.eval_env, self.n_eval_episodes, deterministic=self.deterministic, seed=self.seed
        )
        objective = objective_of(self.model, report, self.risk)
        limits = getattr(self.model, "limits", ()) if self.limits is None else self.limits
        missed = [limit for limit in limits if not limit.is_met(report.returns)]
        miss = sum(limit.violation(report.returns) / (abs(limit.bound) or 1) for limit in missed)
        self.last_mean_reward = -math.inf if missed else objective

        self.evaluations_timesteps.append(self.num_timesteps)
        self.evaluations_objectives.append(objective)
        if self.log_path is not None:
            self.evaluations_results.append(report.returns)  # type: ignore[arg-type]
            self.evaluations_length.append(report.lengths)  # type: ignore[arg-type]
            np.savez(
                self.log_path,
                timesteps=self.evaluations_timesteps,
                results=self.evaluations_results,
                ep_lengths=self.evaluations_length,
                objectives=self.evaluations_objectives,
            )
        mean, std = report.returns.mean(), report.returns.std()
        for name, value in {
            "objective": objective,
            "mean_reward": mean,
            "std_reward": std,
            "limits_missed": len(missed),
        }.items():
            self.logger.record(f"eval/{name}", float(value))
        self.logger.record("time/total_timesteps", self.num_timesteps, exclude="tensorboard")
        self.logger.dump(self.num_timesteps)
        if self.verbose:
            misses = "".join(f", misses {limit}" for limit in missed)
            print(f"Eval num_timesteps={self.num_timesteps}, objective={objective:.5g}, mean={mean:.5g}{misses}")
        return -miss, objective


PERIODIC[RiskEvalCallback] = "eval_freq"
