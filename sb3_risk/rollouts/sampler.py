"""Samples a policy's actions. No gradient is needed, so a plain stock policy is run without torch's overhead."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import FlattenExtractor
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from sb3_risk.policies import (
    FORBIDDEN_LOGIT,
    StandardizingExtractor,
    action_outputs,
    head_of,
    is_recurrent,
    standardized,
)
from sb3_risk.rollouts.adapters import Choice, View
from sb3_risk.rollouts.carrying import HeldNoise, NumpyLstm, blank_memory, recall
from sb3_risk.rollouts.rows import Rows, as_tensors, distinct, joined, rows_at_once, select

# With fewer, looking for repeated observations takes longer than passing them all.
MANY_LANES = 256
MOST_DEVIATIONS = 8


class Sampler:
    """For one batch: it holds the policy's weights as they are when it is made.

    :param noise_steps: how long a lane keeps one draw of gSDE's noise; by default to the end of its episode
    :param persistence: the correlation of a Gaussian's noise from one step to the next
    """

    def __init__(
        self, policy: Any, rng: np.random.Generator, noise_steps: float = math.inf, persistence: float = 0
    ) -> None:
        self.policy, self.rng, self.space, self._persistence = policy, rng, policy.action_space, persistence
        self._head = head_of(policy) if policy.device.type == "cpu" else None
        self._repeats, self._most_lanes = True, rows_at_once(policy.observation_space)
        self._layers = _numpy_layers(policy) if self._head else None
        self._recurrent = is_recurrent(policy)
        self._noise = HeldNoise(policy, noise_steps, rng) if getattr(policy, "use_sde", False) else None
        self._lstm = NumpyLstm(policy.lstm_actor) if self._recurrent and self._layers else None
        if (self._recurrent or self._noise) and not self._layers:
            self._head = None
        if self._head == "categorical":
            # Cosines in the action's index stand in for a column for each action.
            angles = np.pi * (np.arange(self.space.n) + 0.5) / self.space.n
            orders = np.arange(1, min(max(self.space.n, 2), MOST_DEVIATIONS + 1))
            self._shapes = np.cos(np.outer(angles, orders)).astype(np.float32)
        if self._head in ("gaussian", "gsde"):
            self._centre, self._unit = policy.centre.numpy(), policy.half_range.numpy()
        if self._head == "gaussian":
            self._std = self._unit * policy.log_std.detach().exp().numpy()
            self._log_height = -float(np.log(math.sqrt(2 * math.pi) * self._std).sum())

    def __call__(self, view: View) -> Choice:
        if (n_lanes := len(view.elapsed)) > (size := self._most_lanes):
            parts = [self(View(*select(view, slice(at, at + size)))) for at in range(0, n_lanes, size)]
            return Choice(*joined(parts))
        if self._noise and view.carried:
            # A window starts with no reset, and would otherwise keep the run's first draw for ever.
            view = view._replace(carried=view.carried | {"age": view.carried["age"] * (view.elapsed > 0)})
        if self._head is None:
            return self._any_distribution(view)
        if self._lstm or self._noise:
            return self._carrying(view)
        return self._draw(self._outputs(view), view, {})

    def _draw(self, outputs: np.ndarray, view: View, carried: dict[str, np.ndarray]) -> Choice:
        if self._head == "categorical":
            return Choice(*self._categorical(outputs, view.masks), carried or None)
        noise, fresh, held = self._white_or_lasting(outputs.shape, view)
        return Choice(*self._gaussian(outputs, noise), fresh[:, :MOST_DEVIATIONS], carried | held or None)

    def _white_or_lasting(self, shape: tuple[int, ...], view: View) -> tuple[np.ndarray, np.ndarray, dict[str, Any]]:
        """Standard normal noise, the draw that is new in it, and what to carry on.

        Only the new draw is a deviation. What lasts from earlier steps was to be expected.
        """
        noise = fresh = self.rng.standard_normal(shape, np.float32)
        if not self._persistence:
            return noise, fresh, {}
        if view.carried and "noise" in view.carried:
            kept = np.float32(self._persistence) * (view.elapsed > 0)[:, None]
            noise = kept * view.carried["noise"] + np.sqrt(1 - kept * kept) * fresh
        return noise, fresh, {"noise": noise}

    @th.no_grad()
    def _any_distribution(self, view: View) -> Choice:
        policy, masks, carried = self.policy, [] if view.masks is None else [view.masks], {}
        observations = as_tensors(view.observations, policy.device)
        if self._recurrent:
            memory = th.as_tensor(self._memory(view), device=policy.device)
            distribution, memory = recall(policy, observations, memory, len(memory), *masks)
            carried["memory"] = memory.cpu().numpy()
        else:
            distribution = policy.get_distribution(observations, *masks)
        if self._noise:
            actions, deviations, held = self._noise.sample(distribution, view.carried)
            carried |= held
        elif self._persistence:
            normal = distribution.distribution
            noise, fresh, held = self._white_or_lasting(normal.mean.shape, view)
            deviations, carried = th.as_tensor(fresh), carried | held
            actions = normal.mean + normal.stddev * normal.mean.new_tensor(noise)
        else:
            actions, others = distribution.sample(), distribution.sample()
            deviations = actions.float() - others.float()
        log_probs, chosen = distribution.log_prob(actions).cpu().numpy(), self._shaped(actions.cpu().numpy())
        chosen = policy.unscale_action(chosen) if policy.squash_output else chosen
        deviations = deviations.reshape(len(actions), -1)[:, :MOST_DEVIATIONS]
        return Choice(chosen, log_probs, deviations.cpu().numpy(), carried or None)

    def _memory(self, view: View) -> np.ndarray:
        return blank_memory(self.policy, len(view.elapsed)) if view.memory is None else view.memory

    def _carrying(self, view: View) -> Choice:
        extract, *layers, last = self._layers or []
        features, carried = extract(view.observations), {}
        if self._lstm:
            features, carried["memory"] = self._lstm(features, self._memory(view))
        for layer in layers:
            features = layer(features)
        if not self._noise:
            return self._draw(last(features), view, carried)
        noise, std, held = self._noise.deviate(features, view.carried)
        actions = self._shaped(self._centre + self._unit * last(features) + std * noise)
        log_probs = -(0.5 * noise * noise + np.log(math.sqrt(2 * math.pi) * std)).sum(1)
        return Choice(actions, log_probs, noise[:, :MOST_DEVIATIONS], carried | held)

    def _categorical(self, outputs: np.ndarray, masks: np.ndarray | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        # Laid out as (action, lane), since reductions over a short last axis are slow.
        logits = (outputs if masks is None else np.where(masks, outputs, np.float32(FORBIDDEN_LOGIT))).T.copy()
        logits -= logits.max(0)
        odds = np.exp(logits)
        cumulative = odds.cumsum(0)
        total = cumulative[-1]
        actions = (cumulative <= self.rng.random(len(total)) * total).sum(0)
        deviations = self._shapes.take(actions, axis=0) - (odds / total).T.dot(self._shapes)
        return actions, logits[actions, np.arange(len(total))] - np.log(total), deviations

    def _gaussian(self, means: np.ndarray, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        actions = self._centre + self._unit * means + self._std * noise
        return self._shaped(actions), self._log_height - 0.5 * (noise * noise).sum(1)

    def _shaped(self, actions: np.ndarray) -> np.ndarray:
        return actions.reshape(-1, *self.space.shape).astype(self.space.dtype, copy=False)

    def _outputs(self, view: View) -> np.ndarray:
        if self._repeats and len(view.elapsed) >= MANY_LANES:
            if found := distinct(view.observations):
                return self._forward(select(view.observations, found[0])).take(found[1], axis=0)
            self._repeats = False
        return self._forward(view.observations)

    def _forward(self, observations: Rows) -> np.ndarray:
        if self._layers is None:
            with th.no_grad():
                return action_outputs(self.policy, as_tensors(observations, self.policy.device)).numpy()
        for layer in self._layers:
            observations = layer(observations)
        return observations


def _numpy_layers(policy: Any) -> list[Callable[[np.ndarray], np.ndarray]] | None:
    """The policy's layers but an LSTM, as functions of arrays. `None` unless each is of a known kind, with no hook."""
    extractor, space = policy.pi_features_extractor, policy.observation_space
    modules = [*policy.mlp_extractor.policy_net, policy.action_net]
    lstms = [policy.lstm_actor] if is_recurrent(policy) else []
    if _any_altered([*extractor.modules(), policy.mlp_extractor.policy_net, *modules, *lstms]) or (
        lstms and policy.lstm_kwargs
    ):
        return None
    layers: list[Callable[[np.ndarray], np.ndarray]]
    if type(extractor) is StandardizingExtractor and not is_image_space(space):
        shift, gain = extractor.standardize.shift.numpy(), extractor.standardize.gain.numpy()
        layers = [lambda rows: standardized(rows.astype(np.float32, copy=False), shift, gain)]
    elif type(extractor) is FlattenExtractor and isinstance(space, spaces.Discrete):
        states = np.arange(space.n)
        layers = [lambda rows: (rows.reshape(-1, 1) == states).astype(np.float32)]
    elif type(extractor) is FlattenExtractor and isinstance(space, spaces.Box) and not is_image_space(space):
        layers = [lambda rows: rows.reshape(len(rows), -1).astype(np.float32)]
    else:
        return None
    for layer in modules:
        if type(layer) is nn.Linear and layer.bias is not None:
            weight, bias = layer.weight.detach().numpy().T, layer.bias.detach().numpy()
            layers.append(partial(_affine, np.ascontiguousarray(weight), bias))
        elif type(layer) in (nn.ReLU, nn.Tanh):
            layers.append(_tanh if type(layer) is nn.Tanh else _relu)
        else:
            return None
    return layers


def _affine(weight: np.ndarray, bias: np.ndarray, rows: np.ndarray) -> np.ndarray:
    outputs = rows.dot(weight)
    outputs += bias
    return outputs


def _tanh(rows: np.ndarray) -> np.ndarray:
    return np.tanh(rows, out=rows)


def _relu(rows: np.ndarray) -> np.ndarray:
    return np.maximum(rows, np.float32(0), out=rows)


def _any_altered(modules: list[nn.Module]) -> bool:
    """Whether a hook, such as pruning uses, or a patch could change what one of the modules does."""
    registers: list[Any] = [register_module_forward_hook, register_module_forward_pre_hook]
    for module in modules:
        registers += [module.register_forward_hook, module.register_forward_pre_hook]
    for register in registers:
        # Torch has no way to list hooks, but the handle of a new one refers to the rest.
        with register(lambda *_: None) as handle:
            if len(handle.hooks_dict_ref()) > 1:
                return True
    return any("forward" in vars(module) for module in modules)
