"""`ObserveProgress` on spaces that SB3 cannot take directly."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from sb3_contrib.common.maskable.utils import get_action_masks, is_masking_supported
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_risk import ObserveProgress, RiskPPO, VecObserveProgress
from tests.helpers import Scripted, small

IMAGE = spaces.Box(0, 255, (36, 36, 1), np.uint8)
SHIFTED = spaces.Discrete(3, start=-1)
GRID = spaces.MultiDiscrete([[2, 3], [4, 2]])
ONE_LEVEL = [
    SHIFTED,
    GRID,
    spaces.Box(0, 1, ()),
    spaces.Tuple([SHIFTED, spaces.Box(0, 1, (2,)), spaces.MultiBinary(2)]),
    spaces.Tuple([IMAGE, spaces.Discrete(2)]),
    spaces.Dict(shifted=SHIFTED, grid=GRID, plain=spaces.Discrete(2)),
]
NESTED = [
    spaces.Tuple([spaces.Tuple([SHIFTED, GRID]), spaces.Dict(a=SHIFTED)]),
    spaces.Dict(robot=spaces.Dict(camera=IMAGE, joints=spaces.Tuple([SHIFTED, SHIFTED]))),
    spaces.OneOf([SHIFTED, spaces.Box(0, 1, (2,))]),
    spaces.Text(3),
]


def test_blackjack_is_one_hot_then_progress():
    env, plain = ObserveProgress(gym.make("Blackjack-v1")), gym.make("Blackjack-v1")
    for seen, (total, dealer, ace), steps in [
        (env.reset(seed=0)[0], plain.reset(seed=0)[0], 0),
        (env.step(1)[0], plain.step(1)[0], 1),
    ]:
        np.testing.assert_array_equal(seen, [*np.eye(32)[total], *np.eye(11)[dealer], *np.eye(2)[ace], steps, 0])
    small(RiskPPO, env).learn(200)


@pytest.mark.parametrize("space", ONE_LEVEL + NESTED, ids=str)
def test_sb3_takes_the_result(space):
    env = ObserveProgress(Scripted(observation_space=space))
    assert all(map(env.observation_space.contains, [env.reset()[0], env.step(0)[0]]))
    policy = "MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy"
    PPO(policy, env, n_steps=4, batch_size=4, n_epochs=1).learn(4)


@pytest.mark.parametrize("space", ONE_LEVEL, ids=str)
def test_the_two_wrappers_agree(space):
    def observations(wrap):
        env = wrap(Scripted(observation_space=space))
        first, steps = env.reset(), [env.step(np.zeros((1, 1))) for _ in range(3)]
        return [first, *(step[0] for step in steps), steps[-1][3][0]["terminal_observation"]]

    inside = observations(lambda env: DummyVecEnv([lambda: ObserveProgress(env)]))
    outside = observations(lambda env: VecObserveProgress(DummyVecEnv([lambda: env])))
    np.testing.assert_equal(inside, outside)


def test_a_space_of_no_fixed_size_is_refused():
    with pytest.raises(ValueError, match="no fixed size"):
        ObserveProgress(Scripted(observation_space=spaces.Sequence(SHIFTED)))


def test_masks_pass_through():
    env = Scripted(observation_space=spaces.Tuple([SHIFTED]), action_space=spaces.Discrete(2))
    assert not is_masking_supported(ObserveProgress(env))
    env.action_masks = lambda: np.array([False, True])
    for wrapped in (ObserveProgress(env), VecObserveProgress(DummyVecEnv([lambda: env]))):
        assert get_action_masks(wrapped).ravel().tolist() == [False, True]
        small(RiskPPO, wrapped).learn(100)
    assert set(env.actions) == {1}
