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

from sb3_risk.policies import FORBIDDEN_LOGIT, StandardizingExtractor, action_outputs, head_of, standardized
from sb3_risk.rollouts.adapters import Choice, View
from sb3_risk.rollouts.rows import Rows, as_tensors, distinct, rows_at_once, select

# With fewer, looking for repeated observations takes longer than passing them all.
MANY_LANES = 256
MOST_DEVIATIONS = 8


class Sampler:
    """For one batch: it holds the policy's weights as they are when it is made."""

    def __init__(self, policy: Any, rng: np.random.Generator) -> None:
        self.policy, self.rng, self.space = policy, rng, policy.action_space
        self._head = head_of(policy) if policy.device.type == "cpu" else None
        self._repeats, self._most_lanes = True, rows_at_once(policy.observation_space)
        self._layers = _numpy_layers(policy) if self._head else None
        if self._head == "categorical":
            # Cosines in the action's index stand in for a column for each action.
            angles = np.pi * (np.arange(self.space.n) + 0.5) / self.space.n
            self._shapes = np.cos(np.outer(angles, np.arange(1, np.clip(self.space.n, 2, MOST_DEVIATIONS + 1)))).astype(
                np.float32
            )
        if self._head == "gaussian":
            self._centre, self._unit = policy.centre.numpy(), policy.half_range.numpy()
            self._std = self._unit * policy.log_std.detach().exp().numpy()
            self._log_height = -float(np.log(math.sqrt(2 * math.pi) * self._std).sum())

    def __call__(self, view: View) -> Choice:
        if (n_lanes := len(view.elapsed)) > (size := self._most_lanes):
            parts = [self(View(*select(view, slice(at, at + size)))) for at in range(0, n_lanes, size)]
            return Choice(*map(np.concatenate, zip(*parts, strict=True)))
        if self._head == "categorical":
            return self._categorical(self._outputs(view), view.masks)
        if self._head == "gaussian":
            return self._gaussian(self._outputs(view))
        with th.no_grad():
            masks = [] if view.masks is None else [view.masks]
            distribution = self.policy.get_distribution(as_tensors(view.observations, self.policy.device), *masks)
            actions, others = distribution.sample(), distribution.sample()
            deviations = (actions.float() - others.float()).reshape(len(actions), -1)[:, :MOST_DEVIATIONS]
            log_probs = distribution.log_prob(actions)
        return Choice(self._shaped(actions.cpu().numpy()), log_probs.cpu().numpy(), deviations.cpu().numpy())

    def _categorical(self, outputs: np.ndarray, masks: np.ndarray | None) -> Choice:
        # Laid out as (action, lane), since reductions over a short last axis are slow.
        logits = (outputs if masks is None else np.where(masks, outputs, np.float32(FORBIDDEN_LOGIT))).T.copy()
        logits -= logits.max(0)
        odds = np.exp(logits)
        cumulative = odds.cumsum(0)
        total = cumulative[-1]
        actions = (cumulative <= self.rng.random(len(total)) * total).sum(0)
        deviations = self._shapes.take(actions, axis=0) - (odds / total).T.dot(self._shapes)
        return Choice(actions, logits[actions, np.arange(len(total))] - np.log(total), deviations)

    def _gaussian(self, means: np.ndarray) -> Choice:
        noise = self.rng.standard_normal(means.shape, np.float32)
        actions = self._centre + self._unit * means + self._std * noise
        return Choice(
            self._shaped(actions), self._log_height - 0.5 * (noise * noise).sum(1), noise[:, :MOST_DEVIATIONS]
        )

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
    """The policy's layers as functions of arrays, or `None` unless every one is of a known kind and has no hook."""
    extractor, space = policy.pi_features_extractor, policy.observation_space
    modules = [*policy.mlp_extractor.policy_net, policy.action_net]
    if _any_altered([*extractor.modules(), policy.mlp_extractor.policy_net, *modules]):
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
