"""Registers the algorithms with RL Zoo, and makes it choose models and trials by their risk objective."""

import importlib
import sys
from pathlib import Path
from typing import Any

import gymnasium as gym
import optuna
import rl_zoo3
from rl_zoo3 import exp_manager, hyperparams_opt
from stable_baselines3.common.vec_env import VecEnv

import sb3_risk
from sb3_risk import Limit, RiskEvalCallback, measures
from sb3_risk.algorithms.episodic import EpisodicAlgorithm
from sb3_risk.rollouts.batched_env import BatchedVecEnv, array_dynamics
from sb3_risk.saving import SafeSaving

ALGORITHMS: dict[str, Any] = {
    name.lower(): value
    for name, value in vars(sb3_risk).items()
    if isinstance(value, type) and issubclass(value, SafeSaving)
}
RISK_NEUTRAL_TWIN = {"mvpi": "ppo", "trvo": "trpo", "mvpitd3": "td3"}
VOCABULARY = {name: getattr(measures, name) for name in measures.__all__} | {"Limit": Limit}
HYPERPARAMS = Path(__file__).parent / "hyperparams"


class RiskTrialCallback(RiskEvalCallback):
    """Reports the risk objective to Optuna, where RL Zoo's own callback reports the mean."""

    def __init__(self, eval_env: VecEnv, trial: optuna.Trial, **kwargs: Any) -> None:
        super().__init__(eval_env, verbose=0, **kwargs)
        self.trial, self.is_pruned = trial, False

    def _on_step(self) -> bool:
        n_evaluations = len(self.evaluations_objectives)
        super()._on_step()
        if len(self.evaluations_objectives) > n_evaluations:
            self.trial.report(self.last_mean_reward, n_evaluations + 1)
            # While risk is being warmed up, the objective says little about where the trial will end.
            self.is_pruned = getattr(self.model, "warmup_progress", 1) == 1 and self.trial.should_prune()
        return not self.is_pruned

    def _on_training_end(self) -> None:
        # The trial's value is `last_mean_reward`, which must be that of the final policy.
        if not self.is_pruned:
            self._evaluate()


class RiskExperimentManager(exp_manager.ExperimentManager):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.algo in ALGORITHMS:
            self.deterministic_eval = False
            self.config = self.args.conf_file or str(HYPERPARAMS / f"{self.algo}.yml")
            # The zoo builds its callbacks from these module names.
            exp_manager.EvalCallback, exp_manager.TrialEvalCallback = RiskEvalCallback, RiskTrialCallback

    def read_hyperparameters(self) -> Any:
        used, saved = super().read_hyperparameters()
        given = self.custom_hyperparams or {}
        # The shipped objective must not replace a resumed model's, nor join limits that the user gave alone.
        if not self.args.conf_file and (self.continue_training or "limits" in given):
            for name in {"risk", "risk_aversion"} & used.keys() - given.keys():
                del used[name], saved[name]
        return used, saved

    def _preprocess_hyperparams(self, hyperparams: dict[str, Any]) -> Any:
        settings = {name: _as_number(value) for name, value in hyperparams.items()}
        for name in {"risk", "limits"} & settings.keys():
            if isinstance(settings[name], str):
                # As the zoo does for policy_kwargs: a hyperparameter file is code.
                settings[name] = eval(settings[name], dict(VOCABULARY))
        return super()._preprocess_hyperparams(settings)

    def create_envs(self, n_envs: int, eval_env: bool = False, no_log: bool = False) -> VecEnv:
        wrapped = self.env_wrapper or self.vec_env_wrapper or self.normalize or self.frame_stack
        if self.algo in ALGORITHMS and not wrapped:
            with gym.make(self.env_name.gym_id, **(self.eval_env_kwargs if eval_env else self.env_kwargs)) as env:
                if dynamics := array_dynamics(env):
                    return BatchedVecEnv(dynamics, n_envs, self.seed)
        return super().create_envs(n_envs, eval_env, no_log)


def sample_episodic_params(trial: optuna.Trial, *_: Any) -> dict[str, Any]:
    """Only settings that leave the objective as it is, so never gamma or the risk level."""
    trial.suggest_float("learning_rate", 1e-4, 1e-2, log=True)
    trial.suggest_int("n_episodes", 128, 2048, log=True)
    trial.suggest_float("gae_lambda", 0.5, 1.0)
    trial.suggest_float("risk_warmup", 0.1, 0.7)
    return convert_episodic_params(trial.params)


def convert_episodic_params(params: dict[str, Any]) -> dict[str, Any]:
    return params | {"learning_rate": rl_zoo3.linear_schedule(params["learning_rate"])}


def register() -> None:
    # --hyperparams values are evaluated in this module of the zoo.
    vars(rl_zoo3.utils).update(VOCABULARY)
    for name, algorithm in ALGORITHMS.items():
        rl_zoo3.ALGOS[name] = algorithm
        episodic = issubclass(algorithm, EpisodicAlgorithm)
        samplers, converters = hyperparams_opt.HYPERPARAMS_SAMPLER, hyperparams_opt.HYPERPARAMS_CONVERTER
        samplers[name] = sample_episodic_params if episodic else samplers[RISK_NEUTRAL_TWIN[name]]
        converters[name] = convert_episodic_params if episodic else converters[RISK_NEUTRAL_TWIN[name]]


def launch(command: str) -> None:
    register()
    script: Any = importlib.import_module(f"rl_zoo3.{command}")
    # Defaults go first, so that the user's own arguments override them.
    if command == "train":
        script.ExperimentManager = RiskExperimentManager
        sys.argv[1:1] = ["--algo", "riskppo", "--eval-episodes", "1000", "--eval-freq", "100000"]
    else:
        sys.argv[1:1] = [
            "--algo",
            "riskppo",
            "--folder",
            "logs",
            *([] if "--deterministic" in sys.argv else ["--stochastic"]),
        ]
    getattr(script, command)()


def _as_number(value: Any) -> Any:
    """YAML reads 1e-3 as text."""
    try:
        return float(value) if isinstance(value, str) else value
    except ValueError:
        return value
