"""The policies of `RiskSAC` and `RiskDQN`. Each holds a whole family of policies, and plays one member of it."""

import copy
import math
from abc import abstractmethod
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.distributions import CategoricalDistribution
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import get_action_dim
from stable_baselines3.common.torch_layers import (
    BaseFeaturesExtractor,
    FlattenExtractor,
    NatureCNN,
    create_mlp,
    get_actor_critic_arch,
)
from stable_baselines3.common.type_aliases import Schedule
from torch import nn

from sb3_risk.learning.optimizer import Soap
from sb3_risk.policies import FORBIDDEN_LOGIT, StandardizingCombinedExtractor, StandardizingExtractor, update_scaling
from sb3_risk.replay.family import CENTRE, CODES
from sb3_risk.replay.forecast import N_OUTPUTS
from sb3_risk.rollouts.rows import Rows, arrays_of
from sb3_risk_envs.checks import check_count

N_CONTEXT = 3


class Network(nn.Module):
    """Layers on an observation's features and some further inputs. Its outputs start near 0."""

    def __init__(self, extractor: BaseFeaturesExtractor, layers: list[nn.Module]) -> None:
        super().__init__()
        self.features_extractor, self.layers = extractor, nn.Sequential(*layers)
        with th.no_grad():
            for weights in layers[-1].parameters():
                weights.mul_(0.1)


class FamilyPolicy(BasePolicy):
    """The actor sees the observation and a member's code, and so needs nothing that `predict` is not given.

    The critic forecasts what that member will still gain. It also sees the time and any hidden debt.

    :param net_arch: the hidden widths, or {"pi": the actor's, "qf": the critic's}
    :param activation_fn: by default ReLU in the actor, and in the critic SiLU, whose slopes are smooth
    :param n_critics: how many critics are averaged
    :param n_outcomes: how many gains the critic forecasts. The algorithm sets it.
    """

    default_widths: ClassVar[dict[str, list[int]]]
    sees_images: ClassVar[bool] = False
    codes: th.Tensor
    member: th.Tensor

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        net_arch: list[int] | dict[str, list[int]] | None = None,
        activation_fn: type[nn.Module] | None = None,
        features_extractor_class: type[BaseFeaturesExtractor] | None = None,
        n_critics: int = 1,
        n_outcomes: int = 1,
        **kwargs: Any,
    ) -> None:
        check_count("n_critics", n_critics)
        extractor = features_extractor_class or _default_extractor(observation_space, self.sees_images)
        squashed = isinstance(action_space, spaces.Box)
        kwargs.setdefault("optimizer_class", th.optim.Adam if kwargs.get("optimizer_kwargs") else Soap)
        super().__init__(observation_space, action_space, extractor, squash_output=squashed, **kwargs)
        self.net_arch = self.default_widths if net_arch is None else net_arch
        self.activation_fn, self.n_critics, self.n_outcomes = activation_fn, n_critics, n_outcomes
        self.register_buffer("codes", th.tensor(CODES, dtype=th.float32), persistent=False)
        self.register_buffer("member", th.tensor([float(CENTRE)]))
        actor_widths, critic_widths = get_actor_critic_arch(self.net_arch)
        n_choices, n_inputs, n_rows = self._sizes()
        self.actor = self._network(0, n_choices, actor_widths, activation_fn or nn.ReLU)
        shape = N_CONTEXT + n_inputs, n_rows * n_outcomes * N_OUTPUTS, critic_widths, activation_fn or nn.SiLU
        self.critic = nn.ModuleList([self._network(*shape, nn.LayerNorm) for _ in range(n_critics)])
        self.critic_target = copy.deepcopy(self.critic).requires_grad_(False).eval()
        learned = [*self.actor.parameters(), *self.critic.parameters()]
        options: Any = {"lr": lr_schedule(1)} | self.optimizer_kwargs
        self.optimizer = self.optimizer_class(learned, **options)

    @abstractmethod
    def _sizes(self) -> tuple[int, int, int]:
        """The actor's outputs, the critic's inputs for an action, and its rows of outputs."""

    @abstractmethod
    def act(self, observations: Rows, members: th.Tensor, masks: th.Tensor | None = None) -> th.Tensor:
        """What each member does, as the replay buffer would hold it."""

    @abstractmethod
    def forecast(
        self, critic: Any, observations: Rows, members: th.Tensor, context: th.Tensor, actions: th.Tensor
    ) -> th.Tensor:
        """The outputs of one critic for these actions. Axes: step, outcome, output."""

    def through(self, network: Any, observations: Rows, members: th.Tensor, *inputs: th.Tensor) -> th.Tensor:
        features = self.extract_features(observations, network.features_extractor)
        return network.layers(th.cat([features, self.codes[members], *inputs], dim=1))

    def set_training_mode(self, mode: bool) -> None:
        """The target critics are never trained."""
        self.training = mode
        self.actor.train(mode)
        self.critic.train(mode)

    def forward(self, observations: Rows, deterministic: bool = False, masks: th.Tensor | None = None) -> th.Tensor:
        """Noise belongs to training. The policy that was scored is the one that plays, whatever `deterministic` is."""
        return self.act(observations, self.member.long().expand(len(arrays_of(observations)[0])), masks)

    def _predict(self, observation: Rows, deterministic: bool = False) -> th.Tensor:
        return self(observation)

    def rescale(self, observations: Rows) -> None:
        """Show observations to the standardising layers."""
        networks: Any = [self.actor, *self.critic, *self.critic_target]
        for network in networks:
            update_scaling(self, network.features_extractor, observations)

    @th.no_grad()
    def convert(self, ratios: th.Tensor) -> None:
        """Multiply each outcome's quantiles, so that a new unit leaves the forecasts as they are."""
        critics: Any = [*self.critic, *self.critic_target]
        for weights in (weights for critic in critics for weights in critic.layers[-1].parameters()):
            rows = weights.view(len(weights) // (self.n_outcomes * N_OUTPUTS), self.n_outcomes, N_OUTPUTS, -1)
            rows[:, :, :-1] *= ratios[:, None, None]

    def _network(self, n_inputs: int, n_outputs: int, widths: list[int], activation: Any, *norms: Any) -> Network:
        extractor = self.make_features_extractor()
        n_inputs += extractor.features_dim + CODES.shape[1]
        return Network(extractor, create_mlp(n_inputs, n_outputs, widths, activation, post_linear_modules=list(norms)))

    def _get_constructor_parameters(self) -> dict[str, Any]:
        names = ["net_arch", "activation_fn", "n_critics", "n_outcomes", "optimizer_class", "optimizer_kwargs"]
        own = {name: getattr(self, name) for name in [*names, "features_extractor_class", "features_extractor_kwargs"]}
        return super()._get_constructor_parameters() | own | {"lr_schedule": self._dummy_schedule}


class RiskSACPolicy(FamilyPolicy):
    """For `Box` actions, which are in [−1, 1] here. The actor gives means and then log stds, before a tanh."""

    default_widths: ClassVar = {"pi": [64, 64], "qf": [128, 128]}

    def _sizes(self) -> tuple[int, int, int]:
        n_actions = get_action_dim(self.action_space)
        return 2 * n_actions, n_actions, 1

    def act(self, observations: Rows, members: th.Tensor, masks: th.Tensor | None = None) -> th.Tensor:
        return self.through(self.actor, observations, members).chunk(2, dim=1)[0].tanh()

    def draw(self, observations: Rows, members: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """Noisy actions before the tanh, and the log std of their noise."""
        means, log_stds = self.through(self.actor, observations, members).chunk(2, dim=1)
        log_stds = log_stds.clamp(-10, 2)
        return th.addcmul(means, th.randn_like(means), log_stds.exp()), log_stds

    def forecast(
        self, critic: Any, observations: Rows, members: th.Tensor, context: th.Tensor, actions: th.Tensor
    ) -> th.Tensor:
        # Uniform actions have a std of 1/√3.
        outputs = self.through(critic, observations, members, context, math.sqrt(3) * actions.float())
        return outputs.view(len(outputs), self.n_outcomes, N_OUTPUTS)


class RiskDQNPolicy(FamilyPolicy):
    """For `Discrete` actions. The actor gives each action's advantage, and then the log of their unit."""

    action_space: spaces.Discrete
    default_widths: ClassVar = {"pi": [64, 64], "qf": [64, 64]}

    def _sizes(self) -> tuple[int, int, int]:
        return int(self.action_space.n) + 1, 0, int(self.action_space.n) + 1

    def act(self, observations: Rows, members: th.Tensor, masks: th.Tensor | None = None) -> th.Tensor:
        values = self.through(self.actor, observations, members)[:, :-1]
        return (values if masks is None else values.where(masks, -th.inf)).argmax(1, keepdim=True)

    def forecasts(self, critic: Any, observations: Rows, members: th.Tensor, context: th.Tensor) -> th.Tensor:
        """Axes: step, action, outcome, output. The last row is shared, so that one action's step teaches all."""
        rows = self.through(critic, observations, members, context).view(len(context), -1, self.n_outcomes, N_OUTPUTS)
        return rows[:, :-1] + rows[:, -1:]

    def forecast(
        self, critic: Any, observations: Rows, members: th.Tensor, context: th.Tensor, actions: th.Tensor
    ) -> th.Tensor:
        rows = self.through(critic, observations, members, context).view(len(context), -1, self.n_outcomes * N_OUTPUTS)
        wanted = th.cat([actions.long(), th.full_like(actions.long(), int(self.action_space.n))], dim=1)
        both = rows.gather(1, wanted[..., None].expand(-1, -1, rows.shape[2]))
        return both.sum(1).view(len(context), self.n_outcomes, N_OUTPUTS)

    def get_distribution(self, observations: Rows) -> CategoricalDistribution:
        """As for an on-policy model. All the probability is on one action."""
        n_actions = int(self.action_space.n)
        chosen = self(observations) == th.arange(n_actions, device=self.device)
        return CategoricalDistribution(n_actions).proba_distribution(th.where(chosen, 0.0, FORBIDDEN_LOGIT))

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, Any]:
        if action_masks is None:
            return super().predict(observation, state, episode_start, deterministic)
        self.set_training_mode(False)
        observations, vectorized = self.obs_to_tensor(observation)
        masks = th.as_tensor(np.asarray(action_masks, bool), device=self.device).reshape(-1, int(self.action_space.n))
        with th.no_grad():
            actions = self(observations, masks=masks).cpu().numpy()[:, 0]
        return actions if vectorized else actions.squeeze(0), state


class RiskSACCnnPolicy(RiskSACPolicy):
    sees_images = True


class RiskDQNCnnPolicy(RiskDQNPolicy):
    sees_images = True


def mean_over(critics: Any, forecast: Any, *inputs: Any) -> th.Tensor:
    first, *others = [forecast(critic, *inputs) for critic in critics]
    return sum(others, first) / len(critics) if others else first


def _default_extractor(space: spaces.Space, sees_images: bool) -> type[BaseFeaturesExtractor]:
    if sees_images:
        return NatureCNN
    if isinstance(space, spaces.Dict):
        return StandardizingCombinedExtractor
    return StandardizingExtractor if isinstance(space, spaces.Box) else FlattenExtractor
