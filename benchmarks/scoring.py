"""Scores of trained models that the benchmarks and the tests share."""

import numpy as np
import torch as th

from sb3_risk_envs import AmericanOption, ExactOption


def action_distribution(model, observations):
    with th.no_grad():
        return model.policy.get_distribution(model.policy.obs_to_tensor(np.array(observations))[0]).distribution


def sampled_policy(model):
    """A model with discrete actions, as a function from a batch of observations to action probabilities."""
    return lambda observations: action_distribution(model, observations).probs.numpy()


def exact_distribution(model, option: AmericanOption):
    """The returns of the model's sampled policy on the option, and their probabilities."""
    found = ExactOption(option).distribution(lambda rows: action_distribution(model, rows).probs[:, 1].numpy())
    return found.returns, found.probabilities
