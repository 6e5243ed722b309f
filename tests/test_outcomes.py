"""Outcomes from the env to the file: every kind of env gives the same numbers, and every tool carries them."""

import json
import pickle
import warnings
import zipfile
from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from stable_baselines3 import PPO
from stable_baselines3.common.logger import configure
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecMonitor, VecNormalize

from benchmarks.scoring import sampled_policy
from sb3_risk import (
    Limit,
    ObserveProgress,
    RiskEvalCallback,
    RiskPG,
    RiskPPO,
    RiskReport,
    VecObserveProgress,
    compare,
    evaluate_risk,
    frontier,
)
from sb3_risk.measures import CVaR, Mean, Probability
from sb3_risk.outcomes import Cost, Drawdown, Final, Outcome, Total
from sb3_risk.rollouts.adapters import ArrayAdapter
from sb3_risk.rollouts.batched_env import BatchedVecEnv, array_dynamics
from sb3_risk.rollouts.progress import Progress
from sb3_risk.rollouts.signals import StepSignals
from sb3_risk_envs import ArrayEnv, ArrayVectorEnv, Dynamics
from sb3_risk_envs.views import TimeLimitedVectorEnv
from tests.helpers import EPISODIC, PER_STEP, Scripted, small, weights

pytestmark = pytest.mark.filterwarnings(
    "ignore:The limit", "ignore:Too few", "ignore:No model can", "ignore:.*`Monitor`"
)

REWARDS = np.array([-1.0, 4.0, -2.0, 1.0, -3.0, 9.0])
COST = Mean().of(Cost())


@dataclass
class Peak(Outcome):
    key: str
    initial = -np.inf

    def step(self, state, rewards, signals):
        return np.maximum(state, signals[self.key])


OUTCOMES = [Cost(), Total("wealth"), Final("wealth"), Drawdown(), Peak("wealth")]


def by_hand(length):
    wealth = REWARDS[:length].cumsum()
    drawdown = max(earlier - later for t, later in enumerate(wealth) for earlier in [0, *wealth[: t + 1]])
    return [length * (length + 1) / 4, wealth.sum(), wealth[-1], drawdown, wealth.max()]


class Walk(Dynamics):
    """Pays `REWARDS` in turn for a random number of steps. Step t costs t / 2."""

    horizon, observation_space, action_space = 6, spaces.Discrete(7), spaces.Discrete(2)

    def start(self, n_lanes, rng):
        zeros = np.zeros(n_lanes)
        hidden = {"_end": rng.integers(1, 7, n_lanes), "pair": np.zeros((n_lanes, 2)), "episode": zeros}
        return {"time": zeros.astype(int), "cost": zeros, "wealth": zeros} | hidden

    def step(self, state, actions, rng):
        rewards = REWARDS[state["time"]]
        state["time"] += 1
        state["cost"][:] = state["time"] / 2
        state["wealth"] += rewards
        return rewards, state["time"] == state["_end"]

    def observe(self, state):
        return state["time"]


class Bet(Dynamics):
    """One step. Action 1 pays 1 and costs 10 with a chance of 0.2. Action 0 pays nothing, and costs 3."""

    horizon, observation_space, action_space = 1, spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def start(self, n_lanes, rng):
        return {"cost": np.zeros(n_lanes)}

    def step(self, state, actions, rng):
        state["cost"] = np.where(actions, 10.0 * (rng.random(len(actions)) < 0.2), 3)
        return actions, np.ones(len(actions), bool)

    def observe(self, state):
        return np.zeros((len(state["cost"]), 1))


class Reports(Scripted):
    def __init__(self, *infos):
        super().__init__(rewards=[1.0] * len(infos))
        self.infos = infos

    def step(self, action):
        return *super().step(action)[:4], dict(self.infos[self.time - 1])


WALK, BET = Walk(), Bet()


def walk():
    return ArrayEnv(WALK)


ENVS = {
    "arrays": walk,
    "wrapped": lambda: Monitor(walk()),
    "resting lanes": lambda: DummyVecEnv([walk] * 3),
    "subprocesses": lambda: SubprocVecEnv([walk] * 2, "fork"),
    "normalised": lambda: VecNormalize(DummyVecEnv([walk] * 3), norm_obs=False, clip_reward=0.1),
    "wrapped batch": lambda: VecMonitor(BatchedVecEnv(WALK, 5)),
    "truncated": lambda: gym.wrappers.TimeLimit(walk(), 4),
    "truncated vector": lambda: TimeLimitedVectorEnv(WALK, 3, 4),
    "observed arrays": lambda: ObserveProgress(walk(), outcomes=[Drawdown()]),
} | {mode.name: lambda mode=mode: SyncVectorEnv([walk] * 3, autoreset_mode=mode) for mode in AutoresetMode}


@pytest.mark.parametrize("kind", ENVS)
def test_every_kind_of_env_gives_the_real_undiscounted_outcomes(kind):
    limits = [Limit(Mean().of(outcome), at_least=-100) for outcome in OUTCOMES]
    model = small(RiskPPO, ENVS[kind](), limits=limits, gamma=0.5, n_episodes=30).learn(400)
    buffer, report = model.rollout_buffer, evaluate_risk(model, model.env, 40, seed=0)
    model.env.close()
    for outcomes, lengths in [(buffer.episode_outcomes, buffer.episode_lengths), (report.outcomes, report.lengths)]:
        assert len(set(lengths)) > 2
        np.testing.assert_array_equal(np.transpose([outcomes[each] for each in OUTCOMES]), list(map(by_hand, lengths)))
    # The critic's inputs are the states before each step.
    expected = [by_hand(int(elapsed)) if elapsed else [0] * 5 for elapsed in buffer.elapsed]
    np.testing.assert_array_equal(buffer.outcome_states[:, [0, 1, 2, 3, 5]], expected)


def test_a_states_single_values_are_in_info():
    single, vector = walk(), ArrayVectorEnv(WALK, 2)
    single.reset(seed=0)
    vector.reset(seed=0)
    assert single.step(0)[4] == {"time": 1, "cost": 0.5, "wealth": -1}
    first = vector.step([0, 0])[4]
    vector.step([0, 0])
    assert (first["cost"].tolist(), first["_cost"].tolist()) == ([0.5, 0.5], [True, True])


def test_a_wrappers_info_comes_before_the_state():
    class Doubled(VecMonitor):
        def step_wait(self):
            *result, infos = super().step_wait()
            return *result, [info | {"cost": 2.0} for info in infos]

    report = evaluate_risk(lambda _: 0, Doubled(BatchedVecEnv(WALK, 4)), 20, outcomes=[Cost()])
    np.testing.assert_array_equal(report.outcomes[Cost()], 2 * report.lengths)


def test_outcomes_restart_without_an_env():
    progress = Progress(2, outcomes=[Cost(), Drawdown()])
    for restarted in ([True, False], [False, False]):
        progress.advance(np.array([-1.0, -2.0]), StepSignals(np.array(restarted), [{"cost": 1}, {"cost": True}]))
        progress.restart(np.array(restarted))
    assert [values.tolist() for values in progress.outcomes().values()] == [[1, 2], [1, 4]]


def test_a_final_value_is_needed_only_at_the_end():
    env = Reports({}, {"won": True, "cost": np.array([2.0])})
    report = evaluate_risk(lambda _: [0], env, 3, outcomes=[Final("won"), Final("cost")])
    assert [values.tolist() for values in report.outcomes.values()] == [[1] * 3, [2] * 3]


class Broken(Outcome):
    def __init__(self, result):
        self.result = result

    def step(self, state, rewards, signals):
        return self.result


@pytest.mark.parametrize(
    ("env", "outcome", "cause"),
    [
        (Reports({"cost": 1}, {"costs": 1}), Cost(), "info has no 'cost'.*It has: 'costs'"),
        (Reports({"won": 1}, {}), Final("won"), "info has no 'won'"),
        (Reports({"cost": 1}, {"cost": np.nan}), Cost(), r"NaN or infinite info\['cost'\]"),
        *((Reports({"cost": bad}), Cost(), r"info\['cost'\] must be one number") for bad in ("1", None, [1, 2], {})),
        (walk(), Cost("wear"), "state has no 'wear'.*It has: 'time', 'cost', 'wealth'"),
        (walk(), Cost("pair"), r"state\['pair'\] must be one number"),
        (walk(), Broken(1.0), r"Broken\(result=1.0\).step must return an array"),
        (Scripted(), Broken([np.nan]), r"Broken\(result=\[nan\]\) became NaN"),
        (Scripted([np.nan]), Drawdown(), "NaN or infinite reward"),
        (SyncVectorEnv([lambda: Reports({"cost": 0}, {"cost": 0.5})] * 2), Cost(), r"info\['cost'\] changes type"),
    ],
)
def test_a_bad_signal_is_named_before_the_weights_change(env, outcome, cause):
    model = small(RiskPPO, env, risk=Mean().of(outcome))
    before = weights(model)
    with pytest.raises(ValueError, match=cause):
        model.learn(100)
    assert th.equal(weights(model), before)


@pytest.mark.parametrize("algorithm", [each for each in EPISODIC + PER_STEP if each not in (RiskPPO, RiskPG)])
def test_other_algorithms_refuse_by_name(algorithm):
    limits = [Limit(COST, at_most=1)]
    for setting in ({"risk": COST}, {"limits": limits}):
        with pytest.raises(TypeError, match=rf"{algorithm.__name__} .* cannot take .*Cost"):
            small(algorithm, Scripted(), **setting)
    if algorithm in EPISODIC:
        (model := small(algorithm, Scripted())).limits = limits
        with pytest.raises(ValueError, match=r"cannot take .*Cost"):
            model.learn(10)


@pytest.mark.parametrize("algorithm", [RiskPPO, RiskPG])
@pytest.mark.parametrize(
    ("settings", "least", "most"),
    [
        ({"risk": COST}, 0.8, 1),
        ({"risk": CVaR(0.1).of(Cost())}, 0, 0.2),
        ({"risk": Mean() - 0.05 * CVaR(0.4).of(Cost())}, 0.8, 1),
        ({"risk": Mean() - 20 * Probability(above=5).of(Cost())}, 0, 0.2),
        # The chance is 0.2 times the share of bets, so the best share is a half. Training keeps a margin.
        ({"limits": [Limit(Probability(above=5).of(Cost()), at_most=0.1)]}, 0.3, 0.5),
    ],
    ids=str,
)
def test_the_share_of_bets_is_the_one_worked_out_by_hand(algorithm, settings, least, most):
    # At the higher rates a policy swings widely about a limit.
    rate, plain_rate, budget = (0.005, 0.02, 120_000) if "limits" in settings else (0.02, 0.05, 40_000)
    pace = {"learning_rate": plain_rate} if algorithm is RiskPG else {"learning_rate": rate, "n_epochs": 1}
    model = small(algorithm, ArrayEnv(BET), n_episodes=1000, **settings | pace).learn(budget)
    assert least <= sampled_policy(model)([[0.0]])[0, 1] <= most


def test_the_wrappers_and_their_dynamics_show_the_same():
    def trace(env):
        rows = [env.reset()[0]]
        while not (step := env.step(np.zeros(1, int)))[2][0]:
            rows.append(step[0][0])
        return np.array([*rows, step[3][0]["terminal_observation"]])

    options = {"gamma": 0.5, "return_scale": 2, "outcomes": [Cost(), Drawdown()]}
    for env in [
        DummyVecEnv([lambda: ObserveProgress(walk(), **options)]),
        VecObserveProgress(BatchedVecEnv(WALK, 1), **options),
        BatchedVecEnv(array_dynamics(ObserveProgress(walk(), **options)), 1),
    ]:
        env.seed(0)
        rows = trace(env)
        assert len(rows) > 3
        np.testing.assert_array_equal(rows[:, :7], np.eye(7)[: len(rows)])
        np.testing.assert_array_equal(rows[[0, 3], 7:], [[0] * 5, [3, 0.25, 3, 2, 2]])


def test_observe_progress_keeps_the_batched_path_unless_subclassed():
    subclass = type("Mine", (ObserveProgress,), {})
    for env, batched in [
        (pickle.loads(pickle.dumps(ObserveProgress(gym.make("Hedging-v0"), outcomes=[Drawdown()]))), True),
        (VecObserveProgress(BatchedVecEnv(WALK, 4)), True),
        (subclass(walk()), False),
        (ObserveProgress(Monitor(walk())), False),
    ]:
        model = small(RiskPPO, env, risk=CVaR(0.5).of(Drawdown()))
        model.learn(200, lambda shown, _: shown["values"].isfinite().all())
        assert model.num_timesteps >= 200
        assert isinstance(model.collector.adapter, ArrayAdapter) == batched


@pytest.mark.parametrize("algorithm", [RiskPPO, RiskPG])
def test_a_file_holds_outcomes_as_data_and_resumes_exactly(algorithm, tmp_path):
    risk = Mean() + 2 * CVaR(0.2).of(Final("wealth")) - Mean().of(Final("time", higher_is_better=False))
    limits = [Limit(COST, at_most=2), Limit(Probability(above=3).of(Drawdown()), at_most=0.1)]
    model = small(algorithm, walk(), risk=risk, limits=limits).learn(600)
    model.save(tmp_path / "model")
    with zipfile.ZipFile(tmp_path / "model.zip") as archive:
        assert "pickle" not in archive.read("sb3_risk.json").decode()
        assert isinstance(json.loads(archive.read("data"))["critic_inputs"], list)
    resumed = algorithm.load(tmp_path / "model", walk())
    assert (resumed.risk, resumed.limits, resumed.verdicts) == (risk, limits, model.verdicts)
    for each in (model, resumed):
        each.learn(300, reset_num_timesteps=False)
    assert th.equal(weights(model), weights(resumed))


def test_a_saved_model_can_be_given_other_outcomes(tmp_path):
    small(RiskPPO, walk(), n_episodes=100).learn(200).save(tmp_path / "model")
    for outcome in (Drawdown(), Peak("cost")):
        model = RiskPPO.load(tmp_path / "model", walk(), limits=[Limit(Mean().of(outcome), at_most=100)])
        model.learn(2000).save(tmp_path / "model")
        assert [verdict.status for verdict in RiskPPO.load(tmp_path / "model").verdicts] == ["met"]
        assert model.critic.progress.mean[2] > 0


def test_the_logger_shows_outcomes_in_their_own_sign(tmp_path):
    model = small(RiskPPO, Reports({"a cost, in $": 2}), risk=Mean().of(Cost("a cost, in $")))
    model.set_logger(configure(str(tmp_path), ["json", "log"]))
    model.learn(20)
    logged = json.loads((tmp_path / "progress.json").read_text().splitlines()[0])
    assert (logged["risk/objective"], logged["outcomes/0_cost_a_in"], logged["risk/mean"]) == (2, 2, 1)


def test_the_callback_keeps_the_lowest_cost_of_any_model(tmp_path):
    callback = RiskEvalCallback(ArrayEnv(BET), eval_freq=64, risk=COST, log_path=tmp_path, verbose=0)
    PPO("MlpPolicy", ArrayEnv(BET), n_steps=64, n_epochs=2, learning_rate=0.003, seed=0).learn(256, callback)
    logged = np.load(tmp_path / "evaluations.npz")
    np.testing.assert_allclose(logged["objectives"], logged["outcome_0_cost"].mean(1))
    assert callback.best_mean_reward == -logged["objectives"].min() > -logged["objectives"].max()


def test_tables_and_plots_show_a_costs_high_end():
    report = RiskReport(np.zeros(400), outcomes={Cost(): np.arange(400.0)})
    table = report.to_frame(0.1, outcome=Cost())
    assert table["value"][["mean", "VaR", "CVaR", "worst"]].tolist() == pytest.approx([199.5, 360, 379.5, 399])
    assert table.loc["worst", "high"] == np.inf
    both = compare({"costly": report, "plain": RiskReport(np.ones(400))}, 0.1)
    assert all("highest are the worst" in text and "379.5" in text for text in (report.summary(0.1), both.summary()))
    ax = report.plot(0.1, outcome=Cost())
    shares, edges, _ = ax.patches[1].get_data()
    assert shares[edges[1:] >= 360].sum() == pytest.approx(shares.sum()) == 0.1
    assert (ax.get_xlabel(), ax.lines[0].get_xdata()[0]) == ("Cost(key='cost')", pytest.approx(379.5))


def test_a_frontier_stores_outcomes_and_notices_a_changed_one(tmp_path, monkeypatch):
    def sweep():
        levels = [Mean() - weight * CVaR(0.2).of(Cost()) for weight in (0, 1)]
        sizes = {"seeds": 1, "total_timesteps": 200, "n_eval_episodes": 200, "n_jobs": 1}
        limits = [Limit(COST, at_most=100)]
        return frontier(walk(), levels, outcomes=[Peak("wealth")], limits=limits, directory=tmp_path, **sizes)

    first = sweep()
    assert first.table["verdict"].tolist() == ["met"] * 2
    costs = np.mean([by_hand(length)[0] for length in first.reports[0].lengths])
    assert first.table["mean of Cost(key='cost')"][0] == pytest.approx(costs)
    assert "of(Cost(key='cost')) with 95% intervals (lower is safer)" in first.plot().get_xlabel()
    with monkeypatch.context() as patch, warnings.catch_warnings(action="error"):
        patch.setattr(RiskPPO, "learn", lambda *_: 1 / 0)
        assert sweep().table.equals(first.table)
    monkeypatch.setattr(Peak, "step", lambda self, state, rewards, signals: rewards)
    with pytest.warns(UserWarning, match="an outcome has changed"):
        sweep()


@pytest.mark.parametrize("base", [Total, Cost, Final])
def test_subclasses_that_differ_in_an_argument_of_their_own_are_different_outcomes(base):
    class Over(base):
        def __init__(self, key, level):
            super().__init__(key)
            self.level = level

    assert Over("x", 0) == Over("x", 0) != Over("x", 5)
