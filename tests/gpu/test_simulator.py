"""The simulated GPU fails on each kind of fault, and passes the same code once it is mended."""

import subprocess
import sys
import threading
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.simulated_gpu import GpuFault, simulate

pytestmark = pytest.mark.usefixtures("simulated_gpu")


@pytest.fixture
def finds(simulated_gpu):
    @contextmanager
    def finding(text):
        with pytest.raises(GpuFault, match=text):
            yield
        assert len(simulated_gpu.take_faults()) == 1

    return finding


def ones(*shape, **options):
    return torch.ones(shape, device="cuda", **options)


@contextmanager
def on_a_side_stream():
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        yield side


def test_two_streams_may_share_bytes_only_to_read_them_or_after_a_wait(finds):
    values = ones(8)
    with on_a_side_stream() as side:
        values[:4].mul_(values[6])
    values[4:6].add_(values[6])
    with finds("missing wait: the default stream reads"):
        values[3:5].sum()
    with finds("missing wait: the default stream writes"):
        values[6].zero_()
    torch.cuda.current_stream().wait_stream(side)
    assert values[:6].tolist() == [1, 1, 1, 1, 2, 2]


@pytest.mark.parametrize("remedy", [None, "record_stream", "wait"])
def test_memory_that_another_stream_uses_must_not_be_freed(finds, remedy):
    values = ones(8)
    with on_a_side_stream() as side:
        total = values.sum()
    if remedy == "record_stream":
        values.record_stream(side)
    elif remedy == "wait":
        torch.cuda.current_stream().wait_stream(side)
    del values
    with nullcontext() if remedy else finds("freed too early"):
        ones(8)
    side.synchronize()
    assert total.item() == 8


def test_the_host_must_wait_before_it_touches_pinned_memory_that_a_copy_uses(finds):
    arriving, leaving = ones(4).to("cpu", non_blocking=True), torch.ones(4).pin_memory()
    leaving.to("cuda", non_blocking=True)
    with finds("the host reads"):
        arriving.tolist()
    with finds("the host writes"):
        leaving.zero_()
    torch.cuda.synchronize()
    assert (arriving + leaving.zero_()).tolist() == [1] * 4


@pytest.mark.parametrize(
    "mix",
    [
        lambda: ones(2) + torch.ones(2),
        lambda: torch.ones(2)[ones(1, dtype=torch.int64)],
        lambda: torch.stack([ones(), torch.ones(())]),
        lambda: ones(2).numpy(),
        lambda: ones(2).normal_(generator=torch.Generator()),
    ],
)
def test_mixed_devices(finds, mix):
    with finds("mixed devices"):
        mix()


def test_scalars_and_indices_may_come_from_the_host_and_gradients_follow_their_tensors():
    weight = torch.ones(3, requires_grad=True)
    picked = (weight.cuda() * torch.tensor(2.0))[torch.tensor([0, 2])]
    picked.sum().backward()
    assert (picked.device, weight.grad.device) == (torch.device("cuda", 0), torch.device("cpu"))
    assert weight.grad.tolist() == [2, 0, 2]


WAITS = {
    "item": lambda values: values[0].item(),
    "tolist": lambda values: values.tolist(),
    "mask": lambda values: values[values > 0],
    "nonzero": lambda values: values.nonzero(),
    "upload": lambda values: torch.tensor([1.0], device="cuda"),
    "unpinned": lambda values: values.copy_(torch.ones(2), non_blocking=True),
}


@pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)
def test_a_host_wait_fails_in_a_capture_and_in_sync_debug_mode(finds, wait):
    values = ones(2)
    with finds("inside a graph capture"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        wait(values)
    torch.cuda.set_sync_debug_mode("error")
    with pytest.raises(RuntimeError, match="synchronizing"):
        wait(values)


def test_a_graph_runs_only_when_replayed_with_the_numbers_and_addresses_of_its_capture(finds):
    graph, given, total, factor = torch.cuda.CUDAGraph(), ones(2), ones(2), torch.tensor(2.0)
    with torch.cuda.graph(graph):
        total += torch.where(given > 0, given * factor, 0)
    assert total.tolist() == [1, 1]
    given.fill_(3)
    factor.fill_(100)
    graph.replay()
    assert total.tolist() == [7, 7]
    del given
    with finds("a graph still uses it"):
        graph.replay()


def test_the_card_has_random_numbers_of_its_own():
    def draw():
        torch.default_generator.manual_seed(0)
        return torch.rand(4, device="cuda").tolist()

    assert draw() != draw()
    first, second = (torch.rand(4, device="cuda", generator=torch.Generator("cuda").manual_seed(1)) for _ in range(2))
    assert torch.equal(first, second)


def attend(length, dtype=torch.bfloat16):
    return F.scaled_dot_product_attention(*ones(3, 1, 2, length, 16, dtype=dtype), is_causal=True)


def test_attention_prefers_cudnn_which_plans_each_shape(simulated_gpu):
    for length in (3, 5, 3):
        attend(length)
    attend(7, torch.float32)
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        attend(9)
    assert simulated_gpu.seen("attention") == ["CUDNN_ATTENTION", "EFFICIENT_ATTENTION", "FLASH_ATTENTION"]
    assert len(simulated_gpu.seen("cudnn plan")) == 2


def test_a_fault_fails_the_simulation_even_if_a_thread_swallows_it():
    def swallow():
        with suppress(BaseException):
            ones(2) + torch.ones(2)

    def run_in_a_thread():
        with simulate():
            (thread := threading.Thread(target=swallow)).start()
            thread.join()

    assert not issubclass(GpuFault, Exception)
    with pytest.raises(AssertionError, match="mixed devices"):
        run_in_a_thread()


@pytest.mark.sweep
def test_any_command_can_run_on_it():
    code = "import torch; print(torch.cuda.device_count(), flush=True); torch.ones(2).cuda() + torch.ones(2)"
    command = [sys.executable, "-m", "tests.simulated_gpu", "--gpus", "3", sys.executable, "-c", code]
    ended = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=120)
    assert (ended.returncode, ended.stdout) == (1, "3\n")
    assert "the simulated GPU found:\nmixed devices" in ended.stderr
