"""How the cores are used."""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager

import joblib
import torch as th
from torch import nn

SMALL_NETWORK = 500_000


def count_weights(network: nn.Module) -> int:
    return sum(parameter.numel() for parameter in network.parameters())


def is_small(network: nn.Module) -> bool:
    """Whether each operation is too brief to gain from a GPU or from being split across cores."""
    convolves = any(isinstance(layer, nn.Conv2d) for layer in network.modules())
    return not convolves and count_weights(network) < SMALL_NETWORK


@contextmanager
def threads_for(network: nn.Module | None) -> Iterator[Executor | None]:
    """Give torch one thread or, for a large network, all cores but one. Its threads spin, so a busy core stalls all.

    Where that takes it down to one, this yields a helper thread for independent work, which waits by sleeping.
    """
    allowed = th.get_num_threads()
    n_threads = 1 if network is None or is_small(network) else min(allowed, max(1, joblib.cpu_count() - 1))
    if n_threads == allowed:
        yield None
        return
    th.set_num_threads(n_threads)
    try:
        with ThreadPoolExecutor(1, initializer=th.set_num_threads, initargs=(n_threads,)) as helper:
            yield helper if n_threads == 1 else None
    finally:
        th.set_num_threads(allowed)


@contextmanager
def alongside(job: Callable[[], None], helper: Executor | None) -> Iterator[None]:
    """Run `job` on the helper thread during the block, or before the block if there is no helper."""
    if helper is None:
        job()
        yield
        return
    future = helper.submit(job)
    try:
        yield
    finally:
        future.result()
