import gc
import importlib
import os
import secrets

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
launcher.PRELOADED.extend(["pytest", "hypothesis", "torch._dynamo", "plait.model.hf.module", "tests.simulated_gpu"])
# These folders hold the longest files. Started first, they leave the short ones to even out the workers at the end.
LONGEST_FIRST = ["train", "launch", "test_examples.py", "model", "checkpoint", "snapshot", "storage", "verify", "plan"]


def pytest_collection_modifyitems(items):
    places = {f"tests/{name}": place for place, name in enumerate(LONGEST_FIRST)}
    items.sort(key=lambda item: places.get("/".join(item.nodeid.split("::")[0].split("/")[:2]), len(places)))


@pytest.fixture(scope="session", autouse=True)
def private_token_cache(tmp_path_factory):
    os.environ["PLAIT_CACHE"] = str(tmp_path_factory.mktemp("token-cache"))


@pytest.fixture(scope="module", autouse=True)
def cheap_collections():
    """Engines and self-checks collect garbage, which would otherwise walk all that earlier tests have imported."""
    gc.collect()
    gc.freeze()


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


@pytest.fixture(scope="session")
def s3_port(tmp_path_factory):
    from tests.storage.s3 import s3_server

    with s3_server(tmp_path_factory.mktemp("s3")) as port:
        yield port


@pytest.fixture
def s3(s3_port, monkeypatch):
    """The relay to the server, with this process and its ranks set up to use it and nothing else."""
    import s3fs

    from tests.storage.s3 import KEYS, Relay

    relay = Relay(s3_port)
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    settings = {"aws_endpoint_url": relay.url, "aws_default_region": "us-east-1", "aws_max_attempts": "1"}
    isolation = {"aws_ec2_metadata_disabled": "true", "aws_config_file": os.devnull, "no_proxy": "127.0.0.1"}
    for name, value in (KEYS | settings | isolation).items():
        monkeypatch.setenv(name.upper(), value)
    s3fs.S3FileSystem.clear_instance_cache()
    yield relay
    relay.close()


@pytest.fixture
def url(s3, monkeypatch):
    """Of a new run in the bucket."""
    from tests.storage.s3 import BUCKET

    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)  # Its patience would only make the tests slow.
    return f"s3://{BUCKET}/{secrets.token_hex(4)}/run"


def import_before_simulating():
    """These keep tables of torch's functions, which later tests need to hold the real ones."""
    for module in ("torch._dynamo", "plait.state.guards"):
        importlib.import_module(module)
