import os

import pytest
from hypothesis import settings

from plait.train import launch

os.environ.update(WANDB_MODE="offline", AWS_EC2_METADATA_DISABLED="true", HF_HUB_DISABLE_TELEMETRY="1")
os.environ["OMP_NUM_THREADS"] = "1"  # On tiny tensors more threads only spin, on cores that the ranks need.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# Hundreds of ranks are forked from one server, so it imports for them what many would import for themselves.
launch.PRELOADED.extend(["pytest", "torch._dynamo", "plait.train.module_trainee"])


@pytest.fixture(scope="session", autouse=True)
def private_token_cache(tmp_path_factory):
    os.environ["PLAIT_CACHE"] = str(tmp_path_factory.mktemp("token-cache"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
