"""How the cores are used."""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager

import torch as th
from torch import nn

SMALL_NETWORK = 500_000


def is_small(network: nn.Module) -> bool:
    """Whether each operation is too brief to gain from a GPU or from being split across cores."""
    convolves = any(isinstance(layer, nn.Conv2d) for layer in network.modules())
    return not convolves and sum(parameter.numel() for parameter in network.parameters()) < SMALL_NETWORK


@contextmanager
def threads_for(network: nn.Module | None) -> Iterator[Executor | None]:
    """Give torch one thread, unless the network is large. Its threads wait by spinning, so one busy core stalls all.

    Yields a helper thread for independent work, which waits by sleeping, unless the user had limited torch to one.
    """
    allowed = th.get_num_threads()
    if allowed == 1 or (network is not None and not is_small(network)):
        yield None
        return
    th.set_num_threads(1)
    try:
        with ThreadPoolExecutor(1, initializer=th.set_num_threads, initargs=(1,)) as helper:
            yield helper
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
