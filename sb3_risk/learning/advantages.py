"""From one utility per episode to one advantage per step."""

from concurrent.futures import Executor, Future

import numpy as np
import torch as th
from stable_baselines3.common.utils import explained_variance, update_learning_rate

from sb3_risk.hardware import count_weights
from sb3_risk.learning.critic import Critic, descend, progress_of
from sb3_risk.learning.passes import Table
from sb3_risk.learning.settings import UpdateSettings
from sb3_risk.learning.state import Averages, Stateful
from sb3_risk.rollouts.buffer import EpisodeBuffer

# In rows × weights. A smaller pass spends its time in Python, which only one thread can run at once.
LEAST_SHARED_WORK = 4_000_000


class AdvantageEstimator(Stateful):
    """GAE on the game that pays u(R) at each episode's end. With no critic, each step gets its episode's u(R).

    :param normalize: whether to divide by a slow running scale, which is then `unit`
    """

    saved = ("averages",)

    def __init__(self, critic: Critic | None, normalize: bool = True) -> None:
        self.critic, self.normalize, self.averages, self.unit = critic, normalize, Averages(), 1.0
        #: A thread on which to fit the critic while the policy is trained.
        self.helper: Executor | None = None
        self.metrics: dict[str, float] = {}
        self._fitting: Future | None = None

    def estimate(
        self, buffer: EpisodeBuffer, utilities: np.ndarray, settings: UpdateSettings, minibatches: list[np.ndarray]
    ) -> th.Tensor:
        """The advantages under the critic as it is. It is then fitted to the batch, by one step on each minibatch."""
        if self.critic is None:
            advantages = buffer.per_step(utilities)
        else:
            offsets = utilities - self.averages.mean("utility", utilities.mean(), rate=0.1)
            scale = self.averages.size("utility_offset", offsets)
            table = Table((buffer.observations, progress_of(buffer)), buffer.observation_space, buffer.device)
            with th.no_grad():
                values = table.take().through(self.critic)[0].cpu().numpy()
            surprises = generalized_advantages(buffer, offsets / scale, values, settings.gae_lambda)
            advantages, targets = less_shared_luck(buffer, np.float64(scale) * surprises), surprises + values
            self.metrics = {"train/explained_variance": explained_variance(values, targets)}
            job = self.critic, table, targets, minibatches, settings
            if self.helper and table.n_rows(len(minibatches[0])) * count_weights(self.critic) >= LEAST_SHARED_WORK:
                self._fitting = self.helper.submit(fit_critic, *job)
            else:
                fit_critic(*job)
        self.unit = self.averages.size("advantage", advantages) if self.normalize else 1.0
        buffer.advantages = (advantages / self.unit).astype(np.float32)
        return th.as_tensor(buffer.advantages, device=buffer.device)

    def wait_for_critic(self) -> None:
        fitting, self._fitting = self._fitting, None
        if fitting is not None:
            fitting.result()


def fit_critic(
    critic: Critic, table: Table, targets: np.ndarray, minibatches: list[np.ndarray], settings: UpdateSettings
) -> None:
    update_learning_rate(critic.optimizer, settings.critic_learning_rate)
    for steps in minibatches:
        (values,) = table.take(steps).through(critic)
        loss = settings.vf_coef * th.nn.functional.mse_loss(values, th.as_tensor(targets[steps], device=values.device))
        descend(critic.optimizer, loss, settings.max_grad_norm)


def generalized_advantages(
    buffer: EpisodeBuffer, utilities: np.ndarray, values: np.ndarray, gae_lambda: float
) -> np.ndarray:
    """A_t = δ_t + λ·A_{t+1}, with δ_t = V_{t+1} − V_t and u(R) in place of the last V (Schulman et al. 2016)."""
    following = np.append(values[1:], values[:1])
    following[buffer.last_steps] = utilities
    advantages = following - values
    # The recursion is solved by doubling its reach on each pass.
    decay, reach = np.full_like(advantages, gae_lambda), 1
    decay[buffer.last_steps] = 0
    while decay.max() > 1e-7:
        advantages[:-reach] += decay[:-reach] * advantages[reach:]
        decay[:-reach] *= decay[reach:]
        reach *= 2
    return advantages


def less_shared_luck(buffer: EpisodeBuffer, advantages: np.ndarray) -> np.ndarray:
    """Take out of each step's advantage what its twin's predicts.

    A twin's actions are independent of this step's, so it is a valid baseline. Unlike a critic it knows what the
    market is about to do, which is most of the noise once actions vary little.
    """
    advantages = advantages.copy()
    for first, count in buffer.twin_rounds:
        twins = advantages[buffer.first_steps[first] : buffer.last_steps[first + 2 * count - 1] + 1].reshape(2, -1)
        twins -= 2 * (twins[0] * twins[1]).sum() / (np.square(twins).sum() or 1) * twins[::-1]
    return advantages
