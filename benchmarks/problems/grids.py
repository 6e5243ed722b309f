"""What the problems with a continuous state share: quantities and normal draws on a grid."""

import numpy as np
from gymnasium import spaces


def quantity_space(low, high, n_values):
    """Any quantity from `low` to `high` if `n_values` is `None`, or else one of that many, evenly spaced."""
    return spaces.Box(low, high, (1,), np.float32) if n_values is None else spaces.Discrete(n_values)


def quantities(actions, low, high, n_values):
    """What a batch of actions in `quantity_space` stands for."""
    return actions[:, 0].astype(float) if n_values is None else np.linspace(low, high, n_values)[actions]


def normal_weights(scores):
    """The probabilities of evenly spaced values of a standard normal, along the last axis."""
    density = np.exp(-(scores**2) / 2)
    return density / density.sum(-1, keepdims=True)
