"""Callbacks are called as they would be under PPO."""

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.callbacks import (
    CheckpointCallback,
    ConvertCallback,
    EveryNTimesteps,
    StopTrainingOnMaxEpisodes,
)
from stable_baselines3.common.env_util import make_vec_env

from sb3_risk import R2PG, RiskEvalCallback, RiskPPO, make_batched_env
from tests.helpers import Batches, Crashes, Scripted, small


@pytest.mark.parametrize("make", [lambda: make_vec_env(Crashes, 4), lambda: make_batched_env("AmericanOption-v0", 4)])
@pytest.mark.parametrize("others", [[], [ConvertCallback(lambda *_: True)]])
def test_checkpoints_fall_on_multiples_of_the_number_of_envs(make, others, tmp_path):
    small(RiskPPO, make(), n_episodes=None).learn(3000, [CheckpointCallback(250, tmp_path), *others])
    assert sorted(path.name for path in tmp_path.iterdir()) == [f"rl_model_{n}000_steps.zip" for n in (1, 2, 3)]


@pytest.mark.parametrize("make", [lambda: make_vec_env(Scripted, 3), lambda: make_batched_env("Hedging-v0", 3)])
def test_callbacks_get_ppos_locals(make):
    n_calls = []

    def check(local, _):
        assert {"total_timesteps", "tb_log_name", "self", "env", "rollout_buffer", "infos"} <= local.keys()
        assert (local["values"].shape, local.get("log_probs").shape) == ((3, 1), (3,))
        space = model.action_space
        np.testing.assert_array_equal(local["clipped_actions"], local["actions"].clip(space.low, space.high))
        expected = model.policy.get_distribution(local["obs_tensor"]).log_prob(th.tensor(local["actions"]))
        th.testing.assert_close(local["log_probs"], expected.detach(), atol=1e-4, rtol=0)
        n_calls.append(1)
        return True

    model = small(RiskPPO, make(), n_episodes=6)
    assert model.learn(200, check).num_timesteps == 3 * len(n_calls)


@pytest.mark.parametrize("n_envs", [1, 5])
def test_callbacks_see_each_lane_as_a_run_of_episodes(n_envs):
    totals, lengths, finished, batches = np.zeros(n_envs), np.zeros(n_envs), [], Batches()

    def watch(local, _):
        totals[:] += local["rewards"]
        lengths[:] += 1
        for lane in np.flatnonzero(local["dones"]):
            info = local["infos"][lane]
            finished.append(totals[lane])
            assert (info["episode"]["r"], info["episode"]["l"]) == (totals[lane], lengths[lane])
            assert round(20 * info["terminal_observation"][1]) in (lengths[lane] - 1, lengths[lane])
            assert not local["new_obs"][lane].any(), "the next episode starts at [0, 0]"
            totals[lane] = lengths[lane] = 0
        return True

    small(RiskPPO, make_batched_env("AmericanOption-v0", n_envs), n_episodes=30).learn(
        1000, [ConvertCallback(watch), batches]
    )
    played = np.concatenate(batches.returns).tolist()
    for total in finished:
        played.remove(total)
    assert len(played) < n_envs * 2, "only episodes in progress at the end go unseen"


@pytest.mark.parametrize("n_envs", [1, 7])
def test_skipping_the_quiet_calls_of_periodic_callbacks_changes_nothing(n_envs, tmp_path):
    def run(*others):
        folder, n_calls = tmp_path / str(len(others)), []
        evaluation = RiskEvalCallback("AmericanOption-v0", n_eval_episodes=5, eval_freq=130, verbose=0)
        timer = EveryNTimesteps(777, CheckpointCallback(1, folder))
        timer.on_step = lambda on_step=timer.on_step: n_calls.append(1) or on_step()
        model = small(RiskPPO, make_batched_env("AmericanOption-v0", n_envs), n_episodes=100)
        model.learn(4000, [evaluation, timer, *others])
        saved = sorted(path.name for path in folder.iterdir())
        return (saved, evaluation.evaluations_timesteps, timer.n_calls, model.num_timesteps), len(n_calls)

    (skipping, few), (stepping, many) = run(), run(ConvertCallback(lambda *_: True))
    assert skipping == stepping
    assert len(skipping[0]) >= 5
    assert few < many / 4


@pytest.mark.filterwarnings("ignore:Training stopped")
def test_a_callback_stops_the_run():
    assert small(R2PG, "Portfolio-v0").learn(10**6, StopTrainingOnMaxEpisodes(11)).num_timesteps == 550
