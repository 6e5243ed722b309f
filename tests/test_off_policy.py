"""RiskSAC and RiskDQN: what they learn, and SB3's contract."""

import io
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import DQN, PPO, SAC, TD3, HerReplayBuffer
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback, StopTrainingOnMaxEpisodes
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_risk import Limit, RiskDQN, RiskEvalCallback, RiskSAC, evaluate_risk, frontier
from sb3_risk.measures import CVaR, Mean, MeanGini, MeanVariance, Probability, Sharpe, Spectral, Std, VaR
from sb3_risk.outcomes import Cost, Drawdown, Final
from sb3_risk.replay.family import CENTRE
from sb3_risk.replay.networks import N_CONTEXT
from sb3_risk.rollouts.batched_env import BatchedVecEnv
from sb3_risk_envs import ArrayEnv, Dynamics
from tests.helpers import Masked, Scripted, weights

both = pytest.mark.parametrize("algorithm", [RiskSAC, RiskDQN])
ACTIONS = {RiskSAC: spaces.Box(0, 1, (1,)), RiskDQN: spaces.Discrete(2)}
TINY = {"learning_starts": 20, "batch_size": 8, "buffer_size": 500, "policy_kwargs": {"net_arch": [8]}}
BRIEF = {"batch_size": 64, "policy_kwargs": {"net_arch": [32]}, "seed": 0}


def tiny(algorithm, env=None, policy="MlpPolicy", **settings):
    return algorithm(policy, env or noisy(algorithm), **{"seed": 0, "risk": CVaR(0.5)} | TINY | settings)


def noisy(algorithm, **settings):
    return Scripted(noise=1, action_space=ACTIONS[algorithm], **settings)


class Bets(Dynamics):
    """Two steps, of which the time is seen. A stake wins 2 or loses 1 on a fair coin, and costs itself."""

    horizon, observation_space, action_space = 2, spaces.Box(0, 2, (1,)), None

    def __init__(self, action_space, unit=1.0, offset=0.0):
        self.action_space, self.unit, self.offset = action_space, unit, offset

    def start(self, n_lanes, rng):
        return {"time": np.zeros(n_lanes), "cost": np.zeros(n_lanes)}

    def step(self, state, actions, rng):
        state["cost"], state["time"] = actions.reshape(-1).astype(float), state["time"] + 1
        ended = state["time"] == 2
        return self.unit * state["cost"] * rng.choice([2, -1], len(ended)) + self.offset * ended, ended

    def observe(self, state):
        return state["time"][:, None].astype(np.float32)


class Loan(Bets):
    """The first stake pays itself at once, and costs three times as much two steps later."""

    horizon = 3

    def step(self, state, actions, rng):
        borrowed = actions.reshape(-1) * (state["time"] == 0)
        state["cost"], state["time"] = state["cost"] + borrowed, state["time"] + 1
        ended = state["time"] == 3
        return borrowed - 3 * state["cost"] * ended, ended


def stakes(model):
    return model.predict(np.array([[0], [1]], np.float32))[0].ravel()


@both
def test_one_run_avoids_the_tail_and_gives_the_bolder_levels(algorithm):
    """Both bets have a CVaR(0.25) of −2, a CVaR(0.9) of 0.67 and a mean of 1, in any units."""
    env = BatchedVecEnv(Bets(ACTIONS[algorithm], unit=1e-3, offset=50), 16)
    model = algorithm("MlpPolicy", env, risk=CVaR(0.25), **BRIEF).learn(2500)
    before = weights(model)
    bold = model.at(CVaR(0.9), n_episodes=5000)
    assert stakes(model).max() < 0.15 < 0.8 < min(*stakes(bold), *stakes(model.at(Mean(), n_episodes=5000)))
    assert bold.risk == CVaR(0.9) and model.risk == CVaR(0.25) and th.equal(weights(bold), before)
    assert bold.confirmation.score(Mean()) == pytest.approx(50.001, abs=3e-4)
    assert stakes(reloaded(model).at(Mean())).min() > 0.8, "the critic chooses where there is no env"
    with pytest.raises(ValueError, match="not a level of the family that was trained, which is that of CVaR"):
        model.at(MeanVariance(1))


@both
def test_a_debt_that_no_observation_shows_is_traced_to_its_cause(algorithm):
    env = BatchedVecEnv(Loan(ACTIONS[algorithm]), 16)
    model = algorithm("MlpPolicy", env, **BRIEF).learn(2500)
    assert stakes(model)[0] < 0.1
    np.testing.assert_array_equal(reloaded(model).debts.effects, model.debts.effects)


def test_a_limit_on_a_cost_binds_and_moves_with_at():
    env, spent = BatchedVecEnv(Bets(ACTIONS[RiskSAC]), 16), Mean().of(Cost())
    model = RiskSAC("MlpPolicy", env, limits=[Limit(spent, at_most=1.2)], **BRIEF).learn(3000)
    assert 0.5 < stakes(model).sum() <= 1.2 and [verdict.status for verdict in model.verdicts] == ["met"]
    assert model.verdicts[0].value == pytest.approx(stakes(model).sum(), abs=1e-5)
    assert stakes(model.at(Limit(spent, at_most=0.5), n_episodes=1000)).sum() <= 0.5


@both
def test_real_discounted_rewards_are_stored_and_a_time_limit_ends_the_episode(algorithm):
    def make():
        return Scripted((1e9, -1000.0, 1.0), action_space=ACTIONS[algorithm], truncate=True)

    model = tiny(algorithm, VecNormalize(make_vec_env(make, 2)), gamma=0.5).learn(50)
    model.learn(10, reset_num_timesteps=False)
    assert model.ledger.finished().ravel().tolist() == [1e9 - 500 + 0.25] * 20
    assert model.ledger.replay(np.arange(0, 6, 2), 1, None).carry.ravel().tolist() == [0.5, 0.5, 0]


@pytest.mark.parametrize(
    "risk",
    [
        VaR(0.3),
        MeanGini(2),
        Sharpe(),
        Spectral(th.sqrt),
        Probability(below=0),
        Mean() - 2 * Std(),
        Mean() - CVaR(0.5).of(Cost()),
        CVaR(0.5).of(Final("time")),
    ],
    ids=lambda risk: type(risk).__name__,
)
def test_any_measure_trains(risk):
    model = tiny(RiskDQN, BatchedVecEnv(Bets(ACTIONS[RiskDQN]), 4), risk=risk).learn(80)
    assert model._n_updates and weights(model).isfinite().all() and np.isfinite(model.family.outlooks).all()
    if model.outcomes == [Final("time")]:
        assert set(model.ledger.finished()[:, 1]) == {2}


@both
def test_a_seed_fixes_the_run(algorithm):
    first, again, other = (weights(tiny(algorithm, seed=seed).learn(60)) for seed in (0, 0, 1))
    assert th.equal(first, again) and not th.equal(first, other)


@both
@pytest.mark.parametrize(
    ("policy", "space"),
    [
        ("MlpPolicy", spaces.Discrete(3)),
        ("MlpPolicy", spaces.MultiDiscrete([2, 3])),
        ("MlpPolicy", spaces.MultiBinary([2, 2])),
        ("MlpPolicy", spaces.Box(-1, 1, (2, 2), np.float64)),
        ("CnnPolicy", spaces.Box(0, 255, (36, 36, 1), np.uint8)),
        ("MultiInputPolicy", spaces.Dict({"cell": spaces.Discrete(3), "place": spaces.Box(-1, 1, (2,))})),
    ],
)
def test_every_observation_space_trains_and_predicts(algorithm, policy, space):
    env = make_vec_env(lambda: noisy(algorithm, observation_space=space), 2)
    model = tiny(algorithm, env, policy, risk=Mean())
    before, shape = weights(model), ACTIONS[algorithm].shape
    assert not th.equal(weights(model.learn(40)), before)
    assert model.predict(env.reset())[0].shape == (2, *shape)
    assert ACTIONS[algorithm].contains(model.predict(space.sample())[0])


def test_masks_are_obeyed_in_training_in_reports_and_by_predict():
    model = tiny(RiskDQN, Masked()).learn(100)
    assert len(evaluate_risk(model, Masked(), 10).returns) == 10
    assert [model.predict(np.zeros(2), action_masks=mask)[0] for mask in np.eye(3)] == [0, 1, 2]
    with pytest.warns(UserWarning, match="Without action_masks"):
        model.predict(np.zeros(2))


def reloaded(model, **options):
    model.save(file := io.BytesIO())
    return type(model).load(file, **options)


@both
def test_a_saved_model_and_buffer_resume(algorithm, tmp_path):
    model = tiny(algorithm, buffer_size=50).learn(90)
    model.save_replay_buffer(tmp_path / "steps")
    model.policy.save(tmp_path / "policy")
    loaded, observations = reloaded(model, env=noisy(algorithm)), np.random.default_rng(0).normal(size=(20, 2))
    loaded.load_replay_buffer(tmp_path / "steps")
    for copy in (loaded, type(model.policy).load(tmp_path / "policy")):
        np.testing.assert_array_equal(copy.predict(observations)[0], model.predict(observations, deterministic=True)[0])
    assert loaded.risk == model.risk and loaded.family.state_dict() == model.family.state_dict()
    np.testing.assert_array_equal(loaded.ledger.finished(), model.ledger.finished())
    assert loaded.learn(30, reset_num_timesteps=False).num_timesteps == 120 and len(loaded.ledger) == 50
    assert not th.equal(weights(loaded), weights(model))
    assert reloaded(model, env=noisy(algorithm)).learn(60)._n_updates > model._n_updates
    with pytest.raises(ValueError, match=r"has gamma=1\.0, but this model has 0\.5"):
        tiny(algorithm, gamma=0.5).load_replay_buffer(tmp_path / "steps")


@both
def test_callbacks_see_every_step_and_a_stopped_run_leaves_no_spliced_episode(algorithm, tmp_path):
    env = Scripted(action_space=ACTIONS[algorithm])
    checkpoints = CheckpointCallback(30, tmp_path, save_replay_buffer=True)
    plain = EvalCallback(Monitor(noisy(algorithm)), eval_freq=30, n_eval_episodes=2, verbose=0)
    risky = RiskEvalCallback(noisy(algorithm), eval_freq=30, n_eval_episodes=10, verbose=0)
    with pytest.warns(UserWarning, match="stopped during the risk warm-up"):
        model = tiny(algorithm, env).learn(1000, [checkpoints, plain, risky, StopTrainingOnMaxEpisodes(21)])
    assert model.num_timesteps == 63 and len(list(tmp_path.iterdir())) == 4
    assert len(risky.evaluations_objectives) == 2 and np.isfinite(plain.best_mean_reward)
    assert set(model.learn(20, reset_num_timesteps=False).ledger.finished().ravel()) == {6}


@pytest.mark.parametrize(("source", "algorithm"), [(SAC, RiskSAC), (TD3, RiskSAC), (DQN, RiskDQN)])
def test_from_model_starts_as_the_source_acts(source, algorithm):
    trained = source("MlpPolicy", noisy(algorithm), seed=1, **TINY | {"policy_kwargs": {"net_arch": [8]}}).learn(30)
    model = algorithm.from_model(trained, risk=CVaR(0.5), learning_starts=20, batch_size=8)
    observations = 3 * np.random.default_rng(0).normal(size=(50, 2))
    expected = trained.predict(observations, deterministic=True)[0]
    np.testing.assert_allclose(model.predict(observations)[0], expected, atol=1e-6)
    assert len(set(expected.ravel())) > 1 and model.learn(60)._n_updates


def test_sb3s_own_arguments_are_taken():
    shared = {"train_freq": (1, "episode"), "gradient_steps": -1, "n_steps": 2, "target_update_interval": 4}
    noise = NormalActionNoise(np.zeros(1), np.ones(1))
    for algorithm, own in [
        (
            RiskSAC,
            {"ent_coef": "auto_0.1", "target_entropy": -1, "action_noise": noise, "learning_rate": lambda left: left},
        ),
        (RiskDQN, {"exploration_final_eps": 0.3, "max_grad_norm": 10, "policy_kwargs": {"n_critics": 2}}),
    ]:
        model = tiny(algorithm, policy=algorithm.sources[0].policy_aliases["MlpPolicy"], **shared | own).learn(30)
        assert model._n_updates == 12


def test_a_frontier_trains_once_for_each_seed(monkeypatch, tmp_path):
    runs, learn = [], RiskDQN.learn
    monkeypatch.setattr(RiskDQN, "learn", lambda model, budget: runs.append(model.risk) or learn(model, budget))
    levels = [Mean(), CVaR(0.8), CVaR(0.5), CVaR(0.25)]
    options = {"seeds": 1, "total_timesteps": 60, "n_eval_episodes": 200, "n_jobs": 1, "directory": tmp_path} | TINY
    for _ in range(2):
        result = frontier(ArrayEnv(Bets(ACTIONS[RiskDQN])), levels, algorithm=RiskDQN, **options)
    assert runs == [CVaR(0.5)] and [model.risk for model in result.models] == levels


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"replay_buffer_kwargs": {"n_steps": 3}}, "replay_buffer_kwargs"),
        ({"risk": CVaR(0.1).of(Drawdown())}, r"cannot optimise or limit Drawdown\(\)"),
        ({"risk": Std()}, "is a spread"),
        ({"use_sde": True}, "use_sde"),
        ({"replay_buffer_class": HerReplayBuffer}, "HerReplayBuffer"),
        ({"policy": PPO.policy_aliases["MlpPolicy"]}, "must extend RiskSACPolicy"),
        ({"ent_coef": "high"}, "ent_coef"),
        ({"env": VecFrameStack(VecNormalize(make_vec_env(Scripted)), 2)}, "Put VecNormalize outermost"),
        ({"env": gym.make_vec("Pendulum-v1", 2)}, "make_vec_env"),
        ({"env": Scripted((1.0, np.nan))}, "NaN or infinite reward"),
        ({"env": Scripted([0.0] * 100), "max_episode_steps": 10}, "TimeLimit"),
    ],
)
def test_what_cannot_be_done_rightly_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        tiny(RiskSAC, **settings).learn(30)


def test_a_new_unit_rescales_each_outcomes_quantiles_and_not_its_chance():
    policy = tiny(RiskDQN, ArrayEnv(Bets(ACTIONS[RiskDQN])), risk=Mean() - Mean().of(Cost())).policy
    inputs = th.ones(1, 1), th.tensor([3]), th.ones(1, N_CONTEXT)
    before = policy.forecasts(policy.critic_target[0], *inputs)
    policy.convert(th.tensor([2.0, 0.5]))
    before[..., :-1] *= th.tensor([[2.0], [0.5]])
    th.testing.assert_close(policy.forecasts(policy.critic_target[0], *inputs), before)


class Late(Scripted):
    """Pays nothing for 60 steps, and then in `unit`s."""

    def __init__(self, algorithm, unit):
        super().__init__(noise=1, action_space=ACTIONS[algorithm])
        self.unit = unit

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, self.unit * reward * (len(self.actions) > 60), *rest


@both
def test_units_change_nothing_when_the_first_reward_comes_after_training_has_begun(algorithm):
    plain, small = (weights(tiny(algorithm, Late(algorithm, unit)).learn(200)) for unit in (1, 2**-20))
    th.testing.assert_close(small, plain, atol=1e-4, rtol=0)


class Cued(gym.Env):
    """Pays for the action that matches a cue. After `turn` steps the rule is reversed, and that is shown."""

    observation_space = spaces.Box(0, 1, (2,))

    def __init__(self, algorithm, length=1, turn=1):
        self.action_space, self.length, self.turn = ACTIONS[algorithm], length, turn

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self._show(), {}

    def step(self, action):
        reward = -abs(np.ravel(action)[0] - (self.cue != (self.time >= self.turn)))
        self.time += 1
        return self._show(), float(reward), self.time == self.length, False, {}

    def _show(self):
        self.cue = self.np_random.integers(2)
        return np.array([self.cue, self.time >= self.turn], np.float32)


@both
def test_late_steps_are_learned_under_a_discount(algorithm):
    model = algorithm("MlpPolicy", Cued(algorithm, length=60, turn=30), gamma=0.5, **BRIEF).learn(1500)
    actions = model.predict(np.array([[0, 0], [1, 0], [0, 1], [1, 1]], np.float32))[0]
    np.testing.assert_allclose(actions.ravel(), [0, 1, 1, 0], atol=0.2)


def test_a_target_that_stands_still_does_not_hold_back_the_policy_or_its_forecast():
    model = RiskDQN("MlpPolicy", Cued(RiskDQN), target_update_interval=10_000, **BRIEF).learn(600)
    assert model.predict(np.array([[0, 0], [1, 0]], np.float32))[0].tolist() == [0, 1]
    assert model.family.score(Mean(), model.family.outlooks[CENTRE]) == pytest.approx(0, abs=0.1)


@pytest.mark.parametrize(("algorithm", "n_updates"), [(RiskSAC, 42), (RiskDQN, 12)])
def test_gradient_steps_alone_come_as_often_as_in_sb3(algorithm, n_updates):
    assert tiny(algorithm, gradient_steps=2).learn(40)._n_updates == n_updates


class Normed(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 2)
        self.norm = th.nn.BatchNorm1d(2)

    def forward(self, observations):
        return self.norm(observations)


@both
def test_a_batch_norm_learns_its_statistics_in_updates_only(algorithm):
    model = tiny(algorithm, policy_kwargs={"net_arch": [8], "features_extractor_class": Normed}).learn(60)
    networks = model.policy.actor, *model.policy.critic, *model.policy.critic_target
    actor, critic, target = (network.features_extractor.norm for network in networks)
    assert critic.num_batches_tracked == actor.num_batches_tracked == model._n_updates > 0
    assert th.equal(target.running_mean, critic.running_mean)


def test_at_plays_no_member_that_a_run_on_the_mean_left_untrained():
    model = tiny(RiskSAC, risk=Mean()).learn(60)
    for seed in range(3):
        model.set_random_seed(seed)
        assert model.at(Mean(), noisy(RiskSAC)).policy.member == CENTRE


@pytest.mark.parametrize("disturbance", ["at", "relative", "buffer"])
def test_an_episode_that_another_has_played_into_is_not_carried_on(disturbance):
    env = Scripted(action_space=ACTIONS[RiskDQN])
    model = tiny(RiskDQN, env).learn(60)
    bold = model.at(CVaR(0.9))
    model.learn(4, reset_num_timesteps=False)
    if disturbance == "at":
        model.at(CVaR(0.9), env)
    elif disturbance == "relative":
        bold.learn(5, reset_num_timesteps=False)
    else:
        tiny(RiskDQN, Scripted((7.0, 7.0), action_space=env.action_space)).learn(1).save_replay_buffer(
            file := io.BytesIO()
        )
        file.seek(0)
        model.load_replay_buffer(file)
    ledger = model.learn(9, reset_num_timesteps=False).ledger
    assert set(ledger.finished().ravel()) == {6}
    assert set(ledger.replay(ledger.starts(), 3, None).gains.ravel()) <= {1, 3, 6, 7}


@pytest.mark.parametrize("play", [lambda model, env: model.at(Mean(), env), partial(evaluate_risk, n_episodes=2)])
def test_a_callback_may_not_play_on_the_training_env(play):
    model = tiny(RiskDQN).learn(60)
    with pytest.raises(ValueError, match=r"middle of an episode|mid-episode"):
        model.learn(9, lambda *_: play(model, model.env))


def test_a_model_keeps_the_outcomes_the_discount_and_the_actions_that_it_was_made_for():
    model = tiny(RiskDQN, ArrayEnv(Bets(ACTIONS[RiskDQN])), risk=Mean() - Mean().of(Cost()))
    for risk in (Mean(), Mean().of(Final("time"))):
        with pytest.raises(ValueError, match="made for the outcomes"):
            reloaded(model, risk=risk)
    model.gamma = 0.9
    with pytest.raises(ValueError, match=r"has gamma=1\.0, but this model has 0\.9"):
        model.learn(10)
    tiny(RiskSAC, Scripted()).save_replay_buffer(file := io.BytesIO())
    file.seek(0)
    with pytest.raises(ValueError, match="has action_space=Box"):
        tiny(RiskSAC).load_replay_buffer(file)


def test_the_wrong_kind_of_action_gives_sb3s_kind_of_error():
    with pytest.raises(AssertionError, match="RiskDQN takes Discrete"):
        tiny(RiskSAC, noisy(RiskDQN))


def test_a_loaded_model_carries_on_its_episode_if_asked_to():
    env = VecNormalize(make_vec_env(lambda: Scripted(action_space=ACTIONS[RiskDQN])))
    loaded = reloaded(tiny(RiskDQN, env, gamma=0.5).learn(31), env=env, force_reset=False)
    assert loaded.learn(2, reset_num_timesteps=False).ledger.finished().tolist() == [[1 + 2 / 2 + 3 / 4]]


def test_a_freed_buffer_can_be_loaded_again_but_not_filled_by_hand(tmp_path):
    model = tiny(RiskDQN, replay_buffer_kwargs={"handle_timeout_termination": False}).learn(30)
    model.save_replay_buffer(tmp_path / "steps")
    model.replay_buffer = None
    model.load_replay_buffer(tmp_path / "steps")
    assert len(model.learn(3).ledger) == 33
    model.replay_buffer.add(np.zeros(2), np.zeros(2), np.zeros(1), 5.0, False, [{}])
    with pytest.raises(ValueError, match="by hand"):
        model.learn(3)
