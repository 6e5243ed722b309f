"""The other libraries' side of the speed and hedging benchmarks."""

import time

import numpy as np
import torch as th
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnvWrapper

from benchmarks.scoring import exact_distribution
from sb3_risk.measures import CVaR, MeanGini, MeanVariance
from sb3_risk_envs import AmericanOption, Portfolio

# The best of eleven settings for each objective, on six seeds of their own.
RESHAPED = {
    "n_steps": 32,
    "batch_size": 1024,
    "n_epochs": 4,
    "learning_rate": 1e-2,
    "gae_lambda": 0.5,
    "ent_coef": 0.01,
}
TUNED = {MeanVariance: {"learning_rate": 5e-3}, MeanGini: {"ent_coef": 0.003}, CVaR: {"gae_lambda": 0.8}}


def rejax_seconds(n_steps, seed):
    """Seconds for Rejax's PPO on the portfolio: to compile, and then to run."""
    import jax
    import jax.numpy as jnp
    from gymnax.environments import environment, spaces
    from rejax import PPO as RejaxPPO

    market = Portfolio()

    class JaxPortfolio(environment.Environment):
        """The rules of `Portfolio`. A state is (shares, high, time, log growth)."""

        def reset_env(self, key, params):
            state = jnp.zeros(market.maturity + 1).at[0].set(1), jax.random.bernoulli(key), 0.0, 0.0
            return self.get_obs(state), state

        def step(self, key, state, action, params):
            # Overridden whole, since Rejax expects five values where gymnax gives six.
            key, reset_key = jax.random.split(key)
            (shares, high, steps, total), draws = state, jax.random.uniform(key, (2,))
            cash = shares[0] + shares[1] * (draws[0] >= market.p_default)
            stake, rate = market.invest_fraction * cash * action, jnp.where(high, market.high_rate, market.low_rate)
            grown = jnp.hstack([(cash - stake) * market.liquid_rate, shares[2:] * rate, stake * rate])
            reward, done = jnp.log(grown.sum()), steps + 1 >= market.horizon
            moved = grown / grown.sum(), high ^ (draws[1] < market.p_switch), steps + 1, total + reward
            state = jax.tree.map(
                lambda new, old: jnp.where(done, new, old), self.reset_env(reset_key, params)[1], moved
            )
            return self.get_obs(state), state, reward, done, {}

        def get_obs(self, state, params=None, key=None):
            shares, high, steps, total = state
            return jnp.hstack([shares, (high - 0.5) * 0.9, steps / market.horizon, total / 35])

        def action_space(self, params):
            return spaces.Discrete(2)

        def observation_space(self, params):
            return spaces.Box(-1e6, 1e6, market.observation_space.shape)

    jax.clear_caches()
    start = time.perf_counter()
    sizes = {"num_envs": 512, "num_steps": 50, "num_minibatches": 10, "num_epochs": 2}
    algorithm = RejaxPPO.create(
        env=JaxPortfolio(), total_timesteps=n_steps, eval_freq=n_steps, agent_kwargs={"activation": "tanh"}, **sizes
    ).replace(eval_callback=lambda *_: (), skip_initial_evaluation=True)
    key = jax.random.PRNGKey(seed)
    train = jax.jit(lambda key: algorithm.train(key)[0].actor_ts.params).lower(key).compile()
    compiled = time.perf_counter()
    jax.block_until_ready(train(key))
    return compiled - start, time.perf_counter() - compiled


class Reshaped(VecEnvWrapper):
    """What an SB3 user would write: pay the standardised u(R) at each episode's end, and refit u after each rollout."""

    def __init__(self, venv, risk):
        super().__init__(venv)
        self.risk, self.returns, self.curve = risk, [], ([0, 10], [0, 50])

    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        observations, rewards, dones, infos = self.venv.step_wait()
        self.returns.append(rewards[dones])
        return observations, dones * np.interp(rewards, *self.curve), dones, infos

    def refit(self, risk_weight):
        returns, self.returns = np.sort(np.concatenate(self.returns)), []
        parts = [(part - part.mean()) / (part.std() + 1e-8) for part in (returns, self.risk.influence(returns))]
        self.curve = returns, (1 - risk_weight) * parts[0] + risk_weight * parts[1]


def reshaped_ppo_seconds(options, risk, target, seed, most_steps=1_000_000, warmup_steps=60_000):
    """Training seconds until SB3's PPO on u(R) first reaches `target` on a `VecEnv` of options, or infinity."""
    env = Reshaped(options, risk)

    class Watch(BaseCallback):
        seconds, reached = 0.0, False

        def _on_rollout_start(self):
            self.seconds += time.perf_counter()
            self.reached = risk(*exact_distribution(self.model, AmericanOption())) >= target
            self.elapsed = self.seconds - start
            self.seconds -= time.perf_counter()

        def _on_step(self):
            return not self.reached

        def _on_rollout_end(self):
            env.refit(min(1, self.num_timesteps / warmup_steps))

    settings = RESHAPED | TUNED[type(risk)]
    model = PPO("MlpPolicy", env, gamma=1, seed=seed, policy_kwargs={"activation_fn": th.nn.ReLU}, **settings)
    start, watch = time.perf_counter(), Watch()
    model.learn(most_steps, watch)
    return watch.elapsed if watch.reached else np.inf


def deep_hedger_cvar(cost, n_epochs=1000):
    """CVaR(0.05) of pfhedge's deep hedger on Hedging-v0's defaults, and its training seconds."""
    from pfhedge.instruments import BrownianStock, EuropeanOption
    from pfhedge.nn import BlackScholes, ExpectedShortfall, Hedger, MultiLayerPerceptron

    th.manual_seed(0)
    option = EuropeanOption(BrownianStock(sigma=0.2, cost=cost), maturity=30 / 250)
    inputs = ["log_moneyness", "time_to_maturity", "prev_hedge"]
    hedger = Hedger(MultiLayerPerceptron(n_layers=2, n_units=64), inputs, ExpectedShortfall(0.05))
    start = time.perf_counter()
    hedger.fit(option, n_epochs=n_epochs, n_paths=2000, validation=False, verbose=False)
    seconds = time.perf_counter() - start
    with th.no_grad():
        option.simulate(200_000)
        premium = BlackScholes(option).price(th.tensor(0.0), th.tensor(option.maturity), th.tensor(0.2))
        return 100 * float(premium - hedger.criterion(hedger.compute_pl(option))), seconds


if __name__ == "__main__":
    print("pfhedge at a cost of 0.5%: CVaR {:.3f} after {:.0f} s".format(*deep_hedger_cvar(0.005)))
