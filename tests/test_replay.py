"""The parts of RiskSAC and RiskDQN, each against an answer that is worked out another way."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_risk import Limit, RiskDQN
from sb3_risk.measures import CVaR, Entropic, Mean, MeanVariance
from sb3_risk.measures.sample import Sample
from sb3_risk.outcomes import Cost, Final, Total
from sb3_risk.replay.bursts import Bursts
from sb3_risk.replay.closing import Closing
from sb3_risk.replay.debts import Debts
from sb3_risk.replay.family import CENTRE, MOVES, N_MEMBERS, NEUTRAL, SLICES, Family, sliced
from sb3_risk.replay.forecast import N_CALM, N_OUTPUTS, N_SHOCKED, SHOCK_UNIT, Forecast
from sb3_risk.replay.frame import Frame
from sb3_risk.replay.ledger import Ledger, Moments
from sb3_risk.replay.trial import Trial

NORMAL = sliced(np.random.default_rng(0).standard_normal(100_000), np.ones(100_000))


def filled(episodes, capacity=100, gamma=1.0):
    """A ledger of (rewards, whether the episode ended). Each observation is its step's number."""
    buffer = ReplayBuffer(capacity, spaces.Box(0, 1e3, (1,)), spaces.Discrete(2), "cpu")
    ledger, count = Ledger(buffer, gamma, [], 0), 0
    for rewards, ends in episodes:
        for time, reward in enumerate(rewards):
            so_far = np.dot(rewards[:time], gamma ** np.arange(time))
            ledger.note(Moments(None, None, time, so_far), 0, reward, None)
            buffer.add([count], [count + 1], np.zeros(1), reward, ends and time == len(rewards) - 1, [{}])
            count += 1
    return ledger


def family_of(outlooks, outcomes=()):
    family = Family(outcomes)
    family.outlooks = np.broadcast_to(outlooks, (N_MEMBERS, 1 + len(outcomes), len(SLICES)))
    family.follow(CENTRE, np.ones(1 + len(outcomes)))
    family.spread[:] = 1
    return family


def worth(family, risk, member, returns):
    utilities = family.utilities(risk, [], 1.0, np.zeros((0, 1)), th.device("cpu"))
    values = th.tensor(returns - family.anchor, dtype=th.float32)[None, :, None]
    return utilities(th.tensor([member]), values, th.full_like(values, 1 / values.shape[-1]))[0].numpy()


def test_a_stretch_stops_at_an_end_at_a_cut_and_at_the_newest_step_of_a_full_buffer():
    ledger = filled([([9, 9], True), ([1, 2, 4], True), ([8, 16], False), ([32, 64], False)], capacity=7, gamma=0.5)
    replayed = ledger.replay(ledger.at_ages(np.arange(6.5, 0, -1) / 7), 3, None)
    assert replayed.start.observations.ravel().tolist() == [2, 3, 4, 5, 6, 7, 8]
    assert replayed.gains.ravel().tolist() == [3, 4, 4, 16, 16, 64, 64]
    assert replayed.carry.ravel().tolist() == [0, 0, 0, 0.25, 0.5, 0.25, 0.5]
    assert replayed.end.observations.ravel().tolist() == [5, 5, 5, 7, 7, 9, 9]
    assert ledger.finished().tolist() == [[3]]


def played(n_rows, capacity, n_lanes=3, longest=7):
    """A ledger of random choices among three, in uneven episodes, some of them cut. Also each one's rows and lane."""
    rng, buffer = (
        np.random.default_rng(0),
        ReplayBuffer(capacity, spaces.Discrete(1), spaces.Discrete(3), "cpu", n_lanes),
    )
    ledger, elapsed, episodes = Ledger(buffer, 1.0, [], 0), np.zeros(n_lanes, int), []
    for row in range(n_rows):
        stops = (rng.random(n_lanes) < 0.1) | (elapsed == longest - 1)
        ends = stops & (rng.random(n_lanes) < 0.9)
        ledger.note(Moments(None, None, elapsed, 0), 0, 0, None)
        buffer.add(0 * elapsed, 0 * elapsed, rng.integers(3, size=n_lanes), 0, ends, [{}] * n_lanes)
        lanes = np.flatnonzero(stops | (row == n_rows - 1))
        episodes += [(lane, range(row - elapsed[lane], row + 1), ends[lane]) for lane in lanes]
        elapsed = (elapsed + 1) * ~stops
    return ledger, sorted(episodes, key=lambda episode: episode[0])


@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize("n_new_rows", [0, 1, 9, 20, 50])
def test_the_latest_episodes_are_whole_in_a_buffer_that_has_wrapped(n_new_rows, finished):
    ledger, episodes = played(n_rows=47, capacity=60)
    expected = [
        row % 20 * 3 + lane
        for lane, rows, ended in episodes
        if rows[0] >= 27 and rows[-1] >= 47 - n_new_rows and (ended or not finished)
        for row in rows
    ]
    assert ledger.latest_episodes(3 * n_new_rows, finished).tolist() == expected


@pytest.mark.parametrize("costly_times", [[], [2], range(7)])
def test_a_debt_is_counted_from_the_actions_that_cause_it_and_none_is_found_in_noise(costly_times):
    (ledger, episodes), debts = played(n_rows=4000, capacity=12_000), Debts()
    owed, surprises = np.zeros(12_000), 0.3 * np.random.default_rng(1).standard_normal(12_000)
    for lane, rows, _ in episodes:
        steps = 3 * np.array(rows) + lane
        borrowed = (ledger.actions[steps, 0] == 1) - 1 / 3
        owed[steps] = np.cumsum(borrowed * np.isin(ledger.elapsed[steps], costly_times))
        surprises[steps[-1]] -= owed[steps[-1]]
    debts.begin(ledger)
    debts.add(ledger, 12_000)
    debts.review(ledger, surprises.take)
    if costly_times:
        assert np.corrcoef(ledger.owed[:, 1], owed)[0, 1] < -0.99
        replayed = ledger.replay(steps := np.flatnonzero(ledger.elapsed[3:] > 0), 1, None)
        np.testing.assert_allclose(replayed.end.owed, ledger.moments(steps + 3, None).owed, atol=1e-5)
    else:
        assert not ledger.owed.any()


def test_the_critics_units_hide_any_unit_and_any_constant_at_the_start_or_the_end():
    rng = np.random.default_rng(0)
    episodes = [rng.standard_normal(rng.integers(1, 6)) for _ in range(20)]

    def shifts(change):
        ledger, frame = filled([(change(rewards), True) for rewards in episodes]), Frame()
        frame.fit(ledger)
        return frame.shifts(ledger.replay(np.arange(len(ledger)), 1, None))

    def changed(rewards):
        return 1e-3 * rewards + 7 * (np.arange(len(rewards)) == 0) - 500 * (np.arange(len(rewards)) == len(rewards) - 1)

    np.testing.assert_allclose(shifts(changed), shifts(lambda rewards: rewards), atol=1e-6)


def test_a_loss_in_one_step_of_500_adds_up_over_an_episode():
    """A table of forecasts, one for each of ten steps. Each pays N(0, 0.1²), and now and then loses 30."""
    horizon, size = 10, 500
    th.manual_seed(0)
    table = th.zeros(horizon + 1, 1, N_OUTPUTS, requires_grad=True)
    optimizer, times = th.optim.Adam([table]), th.arange(horizon).repeat(size // horizon)
    for step in range(700):
        optimizer.param_groups[0]["lr"] = 0.2 * (1 - step / 700) ** 2
        # Each time has its loss once in ten batches.
        rewards = 0.1 * th.randn(size, 1, 1) - 30 * (th.arange(size) == step % horizon)[:, None, None]
        target = Forecast.of(table.detach()[times + 1]).backed_up(rewards, (times < horizon - 1).float()[:, None, None])
        optimizer.zero_grad()
        Forecast.of(table[times]).loss(target).backward()
        optimizer.step()
    values, chances = (each.numpy() for each in Forecast.of(table.detach()[0, 0]).atoms())
    assert chances[values < -15].sum() == pytest.approx(1 - (499 / 500) ** horizon, rel=0.25)
    assert chances @ values == pytest.approx(-30 * horizon / 500, rel=0.25)


def test_slices_keep_the_mean_and_a_rare_tail():
    outlook = sliced(np.array([5.0, -1000.0, 1.0]), np.array([0.5, 0.002, 0.498]))
    assert outlook @ SLICES == pytest.approx(0.998)
    assert CVaR(0.01)(outlook, SLICES) == pytest.approx(-199.2)


@pytest.mark.parametrize("member", [5, CENTRE, 22])
def test_members_have_the_shortfall_or_the_square_about_a_moved_target(member):
    family, returns = family_of(10 + NORMAL), np.linspace(7, 13, 25)[:, None]
    shortfall = np.minimum(returns[:, 0] - (10 - 0.674 + MOVES[member]), 0)
    square = -((returns[:, 0] - (10 + 0.5 + MOVES[member])) ** 2)
    for risk, expected in [(CVaR(0.25), shortfall), (MeanVariance(1), square)]:
        assert np.corrcoef(worth(family, risk, member, returns), expected)[0, 1] > 0.999
        np.testing.assert_allclose(np.diff(worth(family, risk, NEUTRAL, returns)), 0.25, rtol=1e-3)


def test_the_entropic_centre_has_the_certainty_equivalent():
    returns = np.array([[-30.0, 0.0, 1.0]])
    family = family_of(NORMAL)
    assert worth(family, Entropic(5), CENTRE, returns)[0] + family.anchor[0] == pytest.approx(Entropic(5)(returns[0]))


def test_many_real_episodes_overrule_the_critic_and_a_few_do_not():
    family = family_of(NORMAL + 0.3 * (np.arange(N_MEMBERS) == 10)[:, None, None])
    for n_copies, winner in [(1, 10), (2000, 13)]:
        trial = Trial(family, Mean(), [], centred=False)
        for member, mean in [(10, 0.0), (13, 0.3)]:
            trial.record(member, Sample.of(mean + np.tile([-1, 1], n_copies)))
        assert trial.winner() == winner


def test_a_limit_picks_the_boldest_member_whose_real_costs_meet_it():
    means, limit = np.arange(N_MEMBERS)[:, None] / 10, Limit(Mean().of(Cost()), at_most=2.05)
    family = family_of(np.stack([means + NORMAL, -means + NORMAL], axis=1), [Cost()])
    trial = Trial(family, Mean(), [limit], centred=True)
    assert trial.best() == 20
    for heat in range(2):
        for member in trial.entrants(heat):
            noise = np.tile([-1, 1], 5000)
            trial.record(member, Sample({None: means[member] + noise, Cost(): means[member] + 0.4 + noise}))
    assert trial.winner() == 16


def test_a_verdict_waits_for_every_episode_that_was_begun_for_it():
    closing = Closing(Trial(family_of(NORMAL), Mean(), [], centred=True), 2, (0, 10, 20))
    assert closing.begin(np.arange(2), 10).tolist() == [CENTRE, CENTRE]
    closing.end(0, CENTRE, Sample.of([-1.0]))
    closing.begin(np.array([0]), 20)
    closing.end(0, CENTRE, Sample.of([-2.0]))
    assert closing.is_pending and closing.result()[1].n_episodes == 0
    closing.end(1, CENTRE, Sample.of([1.0]))
    assert closing.result()[1][None].tolist() == [-1, 1]


def test_bursts_take_their_share_of_steps_and_hold_their_action():
    rng, bursts = np.random.default_rng(0), Bursts(np.zeros((500, 1)))
    steps = [
        (bursts.advance(np.full((500, 1), time), 0.2, 40, rng), time - bursts.actions[:, 0]) for time in range(200)
    ]
    bursting, ages = map(np.array, zip(*steps, strict=True))
    assert bursting.mean() == pytest.approx(0.2, abs=0.01) and ages[bursting].max() == 19


def worth_of_second_column(risk, outcome, member, focus, values):
    utilities = family_of(NORMAL, [outcome]).utilities(risk, [], focus, np.zeros((0, 2)), th.device("cpu"))
    both = th.tensor(np.stack([0 * values, values], axis=1), dtype=th.float32)[None]
    return utilities(th.tensor([member]), both, th.full_like(both, 1 / values.shape[1]))[0].numpy()


@pytest.mark.parametrize("member", [8, CENTRE, 22])
def test_members_of_an_entropic_outcome_differ_in_their_aversion(member):
    values, wealth = np.array([[-3.0, 0.0, 1.0]]), Final("wealth")
    found = worth_of_second_column(Entropic(2).of(wealth), wealth, member, 1.0, values)
    assert found[0] == pytest.approx(Entropic(2 * np.exp(-MOVES[member]))(values[0]), rel=1e-4)


def test_a_signal_that_is_taken_off_the_objective_is_not_sought_in_the_warm_up():
    turnover = Total("turnover")
    less, more = worth_of_second_column(CVaR(0.2) - Mean().of(turnover), turnover, CENTRE, 0.0, np.array([[0.0], [1]]))
    assert less > more


def test_a_shock_that_follows_a_shock_is_added_to_it():
    """Of 100 steps, one loses 30 and is then sure to lose 30 more."""
    outputs = th.zeros(100, 1, N_OUTPUTS)
    outputs[..., N_CALM:-1] = -45 / SHOCK_UNIT
    rewards = -30.0 * (th.arange(100) == 0)[:, None, None]
    later = Forecast(th.zeros(100, 1, N_CALM), th.full((100, 1, N_SHOCKED), -30.0), th.full((100, 1, 1), 20.0))
    Forecast.of(outputs.requires_grad_()).loss(later.backed_up(rewards, th.ones(100, 1, 1))).backward()
    assert (outputs.grad[0, 0, N_CALM:-1] > 0).all(), "its shocked quantiles fall from -45 toward -60"


class Detour(gym.Env):
    """Action 0 ends an episode, and action 1 goes on at a cost. The first episode lasts 40 steps regardless."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def __init__(self):
        self.lengths = []

    def reset(self, seed=None, options=None):
        self.lengths.append(0)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.lengths[-1] += 1
        ends = self.lengths[-1] == 40 or (action == 0 and len(self.lengths) > 1)
        return np.zeros(1, np.float32), -float(action), bool(ends), False, {}


def test_exploration_still_goes_far_once_episodes_are_short():
    env = Detour()
    RiskDQN("MlpPolicy", env, batch_size=8, policy_kwargs={"net_arch": [8]}, seed=0).learn(1500)
    late = env.lengths[len(env.lengths) // 2 :]
    assert np.median(late) == 1 and max(late) >= 10
