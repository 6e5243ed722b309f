"""Likelihood ratios of whole episodes, for reusing a batch after the policy has moved."""

import numpy as np
import torch as th

from sb3_risk.actor import Actor
from sb3_risk.rollouts.buffer import EpisodeBuffer, chunks


def trajectory_ratios(actor: Actor, buffer: EpisodeBuffer, episodes: np.ndarray) -> np.ndarray:
    """w = Π π(a|s) / π_old(a|s) for each of `episodes`, summed in log space."""
    steps, lengths = buffer.steps_of(episodes), buffer.episode_lengths[episodes]
    with th.no_grad():
        log_probs = np.concatenate([actor.score(steps[chunk]).log_probs for chunk in chunks(len(steps))])
    per_step = log_probs - buffer.log_probs[steps]
    return np.exp(np.add.reduceat(per_step, lengths.cumsum() - lengths, dtype=np.float64).clip(-50, 50))


def effective_sample_share(ratios: np.ndarray) -> float:
    """Kish's effective sample size over n, lowered where the ratios' mean is off its expectation of 1."""
    mean = ratios.mean()
    return float(mean**2 / np.square(ratios).mean() * min(mean, 1 / mean))
