"""Runs what the store lacks. Each run has a process of its own, so that no crash stops another."""

import multiprocessing
import sys
from collections import deque
from multiprocessing.connection import wait

import torch as th
from threadpoolctl import threadpool_limits

from benchmarks.suite.case import Case
from benchmarks.suite.store import Store


def run_missing(cases: list[Case], seeds: list[int], store: Store, n_jobs: int) -> None:
    # Seed by seed, so that an interrupted suite has something for every case.
    waiting = deque((case, seed) for seed in seeds for case in cases if store.load(case, seed) is None)
    # A fork runs the source as it was when the store took its fingerprint, even if the files have changed since.
    context, running = multiprocessing.get_context("fork"), {}
    try:
        while waiting or running:
            while waiting and len(running) < n_jobs:
                case, seed = waiting.popleft()
                process = context.Process(target=_run, args=(case, seed, store), name=f"{case}, seed {seed}")
                process.start()
                running[process.sentinel] = process
            for sentinel in wait(running):
                process = running.pop(sentinel)
                process.join()
                outcome = f"crashed with exit code {process.exitcode}" if process.exitcode else "done"
                print(f"{process.name}: {outcome}, {len(waiting) + len(running)} to go", file=sys.stderr, flush=True)
    finally:
        for process in running.values():
            process.terminate()


def _run(case, seed, store):
    th.set_num_threads(1)
    with threadpool_limits(1):
        store.save(case, seed, case.run(seed, store.settings))
