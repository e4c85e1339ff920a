import importlib
import os

# Before torch is imported, which reads them.
os.environ.update(WANDB_MODE="offline", AWS_EC2_METADATA_DISABLED="true", HF_HUB_DISABLE_TELEMETRY="1")
os.environ["OMP_NUM_THREADS"] = "1"  # On tiny tensors more threads only spin, on cores that the ranks need.

import pytest
import torch
from hypothesis import settings

from plait.device import fast_paths
from plait.launch import launcher
from tests.simulated_gpu import on_a_gpu, simulate
from tests.simulated_gpu.savers import fork_savers

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# Hundreds of ranks are forked from one server, so it imports for them what many would import for themselves.
launcher.PRELOADED.extend(["pytest", "torch._dynamo", "plait.train.module_trainee", "tests.simulated_gpu"])


@pytest.fixture(scope="session", autouse=True)
def private_token_cache(tmp_path_factory):
    os.environ["PLAIT_CACHE"] = str(tmp_path_factory.mktemp("token-cache"))


@pytest.fixture
def simulated_gpu(gpu):
    """For a test that needs the simulator's own findings, even where there is a card."""
    return gpu


@pytest.fixture(autouse=True)
def gpu(request, monkeypatch):
    """Puts a test that is marked `gpu` on a card, and then is None; or else on the simulated GPU, and then is that."""
    marker = request.node.get_closest_marker("gpu")
    must_simulate = "simulated_gpu" in request.fixturenames
    if not (marker or must_simulate):
        yield None
        return
    import_before_simulating()
    monkeypatch.setattr(fast_paths, "_turned_off", set())
    with simulate() if must_simulate else on_a_gpu() as simulation:
        if simulation and marker and marker.kwargs.get("real"):
            pytest.skip("needs a real card")
        yield simulation
        torch.use_deterministic_algorithms(False)  # A run in this process leaves it on.


@pytest.fixture
def quick_start(gpu, monkeypatch):
    """Ranks share a card if there are too few. On the simulated GPU, savers start without importing torch again."""
    if torch.cuda.device_count() < 4:
        monkeypatch.setenv("PLAIT_SHARE_GPU", "1")
    if gpu:
        gpu.plant(fork_savers)
        fork_savers(monkeypatch.setattr)


def import_before_simulating():
    """These keep tables of torch's functions, which later tests need to hold the real ones."""
    for module in ("torch._dynamo", "plait.state.guards"):
        importlib.import_module(module)
