import re

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from scipy import stats
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import StopTrainingOnNoModelImprovement, StopTrainingOnRewardThreshold
from stable_baselines3.common.logger import Logger

from sb3_risk import MVPI, Limit, RiskEvalCallback, RiskPPO, RiskReport, compare, evaluate_risk
from sb3_risk.evaluation.callback import objective_of
from sb3_risk.measures import CVaR, GiniDeviation, Mean, MeanVariance, RiskMeasure, Std, VaR
from tests.helpers import Scripted, small, weights
from tests.test_limits import NORMAL, OwnCVaR


class OwnVaR(RiskMeasure):
    """The 5% quantile, whose gradient in the weights is zero."""

    def evaluate(self, returns, weights):
        return returns[(weights.cumsum(0) < 0.05).sum()] + 0 * weights.sum()


def coverage(measure, truth, samples):
    low, high = np.array([RiskReport(sample).interval(measure) for sample in samples]).T
    return np.mean((low <= truth) & (truth <= high))


@pytest.mark.parametrize(
    ("measure", "truth"),
    [
        (Mean(), 0),
        (Std(), 1),
        (GiniDeviation(), np.pi**-0.5),
        (VaR(0.05), stats.norm.ppf(0.05)),
        (OwnVaR(), stats.norm.ppf(0.05)),
        (CVaR(0.05), -stats.norm.pdf(stats.norm.ppf(0.05)) / 0.05),
    ],
    ids=str,
)
def test_intervals_cover_the_truth(measure, truth):
    assert 0.92 <= coverage(measure, truth, np.random.default_rng(0).standard_normal((200, 1000))) < 1


@pytest.mark.parametrize("rate", [0.0002, 0.001, 0.005])
def test_with_rare_losses_an_interval_covers_or_is_withheld(rate):
    samples = -100.0 * (np.random.default_rng(0).random((100, 1000)) < rate)
    truths = [(CVaR(0.05), -100 * rate / 0.05), (OwnCVaR(), -100 * rate / 0.01), (Std(), 100 * (rate - rate**2) ** 0.5)]
    for measure, truth in truths:
        assert coverage(measure, truth, samples) >= 0.93


def test_a_summary_says_what_the_sample_cannot_rule_out():
    assert "no interval for mean, std, gini, CVaR" in RiskReport(np.zeros(1000)).summary()
    # The rule of three.
    assert "up to 0.15% of episodes" in RiskReport(NORMAL).summary()
    assert "up to 0.15% of episodes" in compare([RiskReport(NORMAL)]).summary()


@pytest.mark.parametrize(("offset", "unit"), [(1_000_050, 10), (-1e12, 10), (1, 1e-8), (0, 1e-12)])
def test_printed_figures_are_right_to_within_the_spread(offset, unit):
    report = RiskReport(offset + unit * NORMAL)
    mean, cvar = (pytest.approx(offset + unit * x, rel=0, abs=unit / 20) for x in (NORMAL.mean(), CVaR()(NORMAL)))
    rows = {line.split()[0]: line.split()[1:] for line in report.summary().splitlines()[2:8]}
    assert (float(rows["mean"][0]), float(rows["CVaR"][0]), len(set(rows["mean"]))) == (mean, cvar, 3)
    row = compare([report]).summary().splitlines()[1].split()
    assert (float(row[1]), float(row[5])) == (mean, cvar)
    legend = report.plot().get_legend().get_texts()[0].get_text()
    assert tuple(map(float, re.match(r"policy: mean (.*), CVaR (.*)", legend).groups())) == (mean, cvar)


def test_notes_are_printed():
    noted = RiskReport(NORMAL, notes=("Still warming up.",))
    assert "Still warming up." in noted.summary()
    assert "young: Still warming up." in compare({"young": noted, "old": RiskReport(NORMAL)}).summary()


@pytest.mark.parametrize("mode", [th.inference_mode, th.no_grad])
def test_a_summary_needs_no_gradients_from_its_caller(mode):
    with mode():
        inside = RiskReport(NORMAL).summary()
    assert inside == RiskReport(NORMAL).summary()


def test_a_long_right_tail_leaves_the_losses_visible():
    ax = RiskReport(np.exp(1.5 * NORMAL)).plot()
    assert ax.patches[0].get_data().values.max() < 0.1
    assert "off to the right" in ax.get_legend().get_texts()[0].get_text()


def test_a_rare_loss_is_visible():
    ax = RiskReport(np.r_[NORMAL, -1000]).plot()
    height = (ax.transData + ax.transAxes.inverted()).transform((-1000, 1 / 2001))[1]
    assert height > 0.03


@pytest.mark.parametrize("returns", [[0.0], [1e17] * 3, [0.3, 0.1 + 0.2]])
def test_a_constant_return_can_be_plotted(returns):
    assert RiskReport(returns).plot().patches[0].get_data().values.sum() == pytest.approx(1)


def test_a_thin_tail_is_pointed_out():
    report = RiskReport(np.arange(100.0))
    assert "at least 1,000" in report.summary(alpha=0.01)
    assert "Too few" not in report.summary(alpha=0.5)
    with pytest.warns(UserWarning, match="Too few episodes"):
        assert report.score(CVaR(0.02)) == pytest.approx(0.5)


def test_reports_compare_in_one_table_and_plot():
    comparison = compare({"low": RiskReport(np.arange(100.0)), "_high $1 $2": RiskReport(np.arange(100.0) + 10)}, 0.25)
    assert comparison.to_frame()["CVaR"].tolist() == [12, 22]
    assert comparison.to_frame(intervals=True)["worst", "high"].tolist() == [0, 10]
    ax = comparison.plot()
    assert [text.get_text()[:5] for text in ax.get_legend().get_texts()] == ["low: ", "_high", "worst", "CVaR("]
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("Episode return", "Share of episodes")


def test_a_per_step_model_is_judged_over_whole_episodes():
    model = small(MVPI, Scripted(), risk_aversion=2)
    # The rewards 1, 2 and 3 sum to 6, and their squared distances from the mean reward to 2.
    assert objective_of(model, evaluate_risk(model, Scripted(), 2)) == pytest.approx(6 - 2 * 2)


def show(callback, model, *payoffs):
    """Evaluate once for each (mean, std) of the env. Returns whether each would let training go on."""
    model.set_logger(Logger(None, []))
    callback.init_callback(model)
    verdicts = []
    for model.num_timesteps, (mean, std) in enumerate(payoffs):
        callback.eval_env.envs[0].rewards, callback.eval_env.envs[0].noise = [mean], std
        verdicts.append(callback.on_step())
    return verdicts


@pytest.mark.parametrize(
    ("settings", "best"),
    [
        ({"risk": MeanVariance(1)}, 1),
        ({"risk": Mean()}, 0),
        ({"risk": Mean(), "limits": [Limit(Std(), at_most=0.5)]}, 2),
    ],
)
def test_the_best_model_is_chosen_by_its_own_objective(settings, best, tmp_path):
    callback = RiskEvalCallback(
        Scripted(), eval_freq=1, n_eval_episodes=200, best_model_save_path=tmp_path, log_path=tmp_path
    )
    model = small(RiskPPO, Scripted(), **settings)
    show(callback, model, (10, 5), (5, 1), (2, 0.1), (1, 0.1))
    saved = RiskPPO.load(tmp_path / "best_model")
    assert saved.num_timesteps == best
    assert th.equal(weights(saved), weights(model))
    assert np.load(tmp_path / "evaluations.npz")["results"].shape == (4, 200)


def test_sb3s_stop_callbacks_follow_the_objective():
    model, settings = PPO("MlpPolicy", Scripted()), {"eval_freq": 1, "n_eval_episodes": 200, "risk": MeanVariance(1)}
    callback = RiskEvalCallback(Scripted(), StopTrainingOnRewardThreshold(3), **settings)
    assert show(callback, model, (10, 5), (5, 1)) == [True, False]
    callback = RiskEvalCallback(Scripted(), callback_after_eval=StopTrainingOnNoModelImprovement(1), **settings)
    assert show(callback, model, (5, 1), (10, 5), (20, 9)) == [True, True, False]


def test_a_warm_up_is_not_taken_for_a_stall():
    model, stop = PPO("MlpPolicy", Scripted()), StopTrainingOnNoModelImprovement(1)
    callback = RiskEvalCallback(Scripted(), callback_after_eval=stop, eval_freq=1, n_eval_episodes=2)
    model.warmup_progress = 0.5
    assert all(show(callback, model, (4, 0), (3, 0), (2, 0), (1, 0)))
    model.warmup_progress = 1
    assert show(callback, model, (1, 0), (1, 0)) == [True, False]


def test_met_beats_undecided_beats_missed_whatever_the_objective():
    callback = RiskEvalCallback(Scripted(), eval_freq=1, n_eval_episodes=200, limits=[Limit(Std(), at_most=1.1)])
    model, best = PPO("MlpPolicy", Scripted()), []
    for payoff in [(50, 3), (40, 2), (30, 1), (60, 1.9), (20, 0.5), (70, 0.99)]:
        show(callback, model, payoff)
        best.append(callback.evaluations_verdicts.index(callback.best_verdicts))
    statuses = [verdict.status for (verdict,) in callback.evaluations_verdicts]
    assert statuses == ["missed", "missed", "undecided", "missed", "met", "undecided"]
    assert best == [0, 1, 2, 2, 4, 4]
    assert callback.last_verdicts == [callback.limits[0].judge(callback.last_report.returns)]


def test_too_few_evaluation_episodes_are_pointed_out_at_the_start():
    callback = RiskEvalCallback(Scripted(), limits=[Limit(CVaR(0.001), at_least=0)])
    with pytest.warns(UserWarning, match="n_eval_episodes >= 10000"):
        show(callback, PPO("MlpPolicy", Scripted()))


def test_the_callback_prints_distinct_figures(capsys):
    callback = RiskEvalCallback(Scripted(), eval_freq=1, n_eval_episodes=2)
    show(callback, PPO("MlpPolicy", Scripted()), (1_000_050, 0), (1_000_050.5, 0))
    assert re.findall(r"objective=(.*),", capsys.readouterr().out) == ["1000050", "1000050.5"]


def test_a_per_step_model_that_lasts_longer_is_the_better_checkpoint(tmp_path):
    env = gym.make("CartPole-v1")
    callback = RiskEvalCallback(env, eval_freq=1, n_eval_episodes=5, best_model_save_path=tmp_path)
    model = small(MVPI, "CartPole-v1")
    model.set_logger(Logger(None, []))
    callback.init_callback(model)
    # A wider angle of failure stands in for a better policy.
    for model.num_timesteps, env.unwrapped.theta_threshold_radians in enumerate([0.1, 1.0, 0.2]):
        callback.on_step()
    assert MVPI.load(tmp_path / "best_model").num_timesteps == 1
