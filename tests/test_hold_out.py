import io
from functools import partial

import numpy as np
import pandas as pd
import pytest
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from sb3_risk import Limit, ObserveProgress, RiskPPO, evaluate_risk
from sb3_risk.measures import CVaR, Mean
from sb3_risk.outcomes import Total
from sb3_risk.validation.hold_out import draw_from
from sb3_risk_envs import Allocation, ArrayEnv, Mandate, backtest
from tests.helpers import Scripted, small

DATES = pd.bdate_range("2015-01-01", periods=500)
SIGNAL, NOISE = (pd.Series(values, DATES) for values in np.random.default_rng(0).normal(size=(2, 500)))
PLAIN = {"net_arch": [16], "features_extractor_class": FlattenExtractor}


def market(held_out_sign=1, features=SIGNAL, **settings):
    """The signal tells the next return until the held-out end, where it does so times `held_out_sign`."""
    returns = 0.01 * SIGNAL.shift().fillna(0) * np.where(np.arange(500) < 400, 1, held_out_sign) + 0.003 * NOISE
    settings = {"period": "all", "horizon": 4, "cost": 0, "mandate": Mandate(min_weight=-1)} | settings
    return Allocation(returns=returns.rename("A"), features=features, **settings)


def learn(env, steps=12_000, callback=None, **settings):
    env = ArrayEnv(env) if isinstance(env, Allocation) else env
    return RiskPPO("MlpPolicy", env, seed=0, policy_kwargs={"net_arch": [16]}, **settings).learn(steps, callback)


def test_a_real_signal_is_kept_and_traded():
    model = learn(real := market())
    assert "features" not in model.ignored_signals
    assert backtest(model, real, "all")["weight_A"].corr(SIGNAL.shift()) > 0.7


def test_a_signal_is_not_lost_because_a_blind_policy_does_well_too():
    """The policy is fixed, and sells only on a low signal. Blind, it always holds, and does nearly as well."""
    returns = 0.012 + 0.01 * SIGNAL.shift().fillna(0) + 0.02 * NOISE
    env = ArrayEnv(Allocation(returns=returns.rename("A"), features=SIGNAL, period="all", horizon=4, cost=0))
    model = RiskPPO("MlpPolicy", env, learning_rate=1e-12, seed=0, policy_kwargs={"net_arch": []})
    head = model.policy.action_net
    head.weight.data.zero_()[0, 3] = 10
    head.bias.data.fill_(4)
    model.learn(12_000)
    assert "features" not in model.ignored_signals


def test_only_the_rest_is_blurred_and_by_nothing_that_is_held_out():
    def seen(part, features):
        draw_from(DummyVecEnv([partial(ArrayEnv, env := market(features=features))]), part)
        state = env.start(20_000, np.random.default_rng(0))
        return env.observe(state)[:, 3], features.to_numpy()[state["row"]]

    for part in ("all", "held-out"):
        np.testing.assert_allclose(*seen(part, SIGNAL), rtol=1e-6)
    blurred, real = seen("rest", 50 + SIGNAL)
    assert (blurred.mean(), blurred.std()) == pytest.approx((real.mean(), real.std()), abs=0.02)
    # Scott's bandwidth for one feature and 100 episodes.
    assert np.corrcoef(blurred, real)[0, 1] == pytest.approx(1 / np.hypot(1, 100**-0.2), abs=0.01)
    np.testing.assert_array_equal(blurred, seen("rest", 50 + SIGNAL.where(np.arange(500) < 400, 9))[0])


def test_a_signal_that_fails_on_the_held_out_end_is_ignored_for_good():
    with pytest.warns(UserWarning, match="features did not help"):
        learn(market(-1)).save(file := io.BytesIO())
    model = RiskPPO.load(file, ArrayEnv(market(-1))).learn(500, reset_num_timesteps=False)
    tables = [backtest(model, market(-1, features), "all") for features in (SIGNAL, NOISE)]
    pd.testing.assert_frame_equal(*tables)


def test_the_policy_that_did_best_on_the_held_out_end_is_kept():
    """Without scaled inputs no signal can be hidden, so here all that training learns is a loss."""

    def held_out_mean(**settings):
        dynamics = market(-1, **settings)
        model = RiskPPO("MlpPolicy", ArrayEnv(dynamics), seed=0, policy_kwargs=PLAIN).learn(12_000)
        return np.log(backtest(model, dynamics, "all")["wealth"]).diff()[400:].mean()

    assert held_out_mean(hold_out=0) < 1.5 * min(0, held_out_mean())


class Dates(BaseCallback):
    def __init__(self, stop=np.inf):
        super().__init__()
        self.seen, self.stop = [], stop

    def _on_step(self):
        self.seen += [info["date"] for info in self.locals["infos"]]
        if len(self.seen) >= self.stop:
            raise KeyboardInterrupt
        return True


def test_training_never_plays_the_held_out_end_and_gives_it_back():
    dynamics, dates = market(), Dates(stop=2500)
    with pytest.raises(KeyboardInterrupt):
        learn(DummyVecEnv([lambda: Monitor(ArrayEnv(dynamics))] * 4), 10_000, dates)
    assert DATES[390] < max(dates.seen) <= DATES[400]
    assert dynamics.start(2000, np.random.default_rng(0))["date"].max() > DATES[490]


def test_envs_in_other_processes_are_reached():
    env = SubprocVecEnv([partial(ArrayEnv, market())], "fork")
    draw_from(env, "held-out")
    env.reset()
    assert min(env.step(np.ones((1, 3)))[3][0]["date"] for _ in range(30)) >= DATES[400]
    env.close()


@pytest.mark.filterwarnings("ignore:The limit")
def test_turnover_can_be_limited():
    turnover = Mean().of(Total("turnover"))
    models = [learn(market(), 20_000, limits=limits) for limits in ([], [Limit(turnover, at_most=1)])]
    free, limited = (evaluate_risk(each, ArrayEnv(market()), 2000, outcomes=[Total("turnover")]) for each in models)
    assert limited.score(turnover) < 1.05 < 2 < free.score(turnover)


def test_cash_is_found_where_nothing_else_is_safe():
    returns = pd.DataFrame(np.random.default_rng(0).normal(0, 0.02, (500, 5)), DATES)
    dynamics = Allocation(returns=returns, horizon=4, block_length=1, random_starts=0)
    report = evaluate_risk(learn(dynamics, 20_000, risk=CVaR(0.1)), ArrayEnv(dynamics), 2000, seed=0)
    assert report.score(CVaR(0.1)) > -0.001


def test_an_env_with_unpicklable_dynamics_of_its_own_trains_in_a_subprocess():
    def make():
        env = Scripted(noise=1)
        env.dynamics = lambda state, action: state + action
        return env

    env = SubprocVecEnv([make], start_method="fork")
    assert small(RiskPPO, env).learn(50).num_timesteps >= 50
    env.close()


def test_observing_progress_keeps_the_names_and_the_signals():
    env = ArrayEnv(Allocation(returns=0.01 * NOISE.to_frame("A"), features=SIGNAL.to_frame("signal")))
    plain, wrapped = env.observation_space, ObserveProgress(env).observation_space
    assert (wrapped.names[:-2], wrapped.signals) == (plain.names, plain.signals)
    assert "features" in wrapped.signals
