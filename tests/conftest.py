import multiprocessing

import matplotlib
import torch as th
from hypothesis import settings

matplotlib.use("Agg")
# The tests run in two processes, one per core.
th.set_num_threads(1)
# Otherwise each worker of a vector env spends seconds importing torch.
multiprocessing.set_forkserver_preload(["sb3_risk"])
settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")
