import os

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tiny models run faster on one thread
os.environ["HF_HUB_OFFLINE"] = "1"


@pytest.fixture(scope="session")
def compute():
    import torch

    from prefloop.runtime.compute import Compute

    return Compute.detect(torch.device("cpu"), "fp32")


@pytest.fixture(scope="session")
def ranks():
    from prefloop.runtime.ranks import Ranks

    return Ranks()
