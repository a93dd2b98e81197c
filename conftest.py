"""What must be settled before any test imports `transformers`."""

import os

import torch

os.environ["KVBOOST_STARTUP_CACHE"] = "off"  # no test touches the user's own
if not torch.cuda.is_available():  # Triton looks once, as it is imported
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:  # the workers fill the cores, and idle threads would spin
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
