"""The Triton kernels of blockwise attention."""

import pytest
import torch

from plait.device.self_check import judge
from plait.ops.attention_checks import blockwise_checks
from plait.ops.blockwise_attention import NO_SINK, blockwise_attention, blockwise_attention_backward, first_seen
from plait.ops.widths import BlockwiseShape, HeadShape
from tests.kernels.offline import SHARED_MEMORY
from tests.ops.steps import CPU

MODELS = {  # Query heads, KV heads, their size, and the softcap.
    "gpt-oss": (64, 8, 64, None),
    "gemma2-9b": (16, 8, 256, 50.0),
    "gemma2-27b": (32, 16, 128, 50.0),
    "gemma4-31b": (32, 4, 512, None),
}


def both_passes(form, query, key, value, gradient, sinks, first, reach, softcap):
    attended, log_totals = getattr(blockwise_attention, form)(query, key, value, sinks, first, reach, softcap)
    backward = getattr(blockwise_attention_backward, form)
    return attended, log_totals, *backward(gradient, query, key, value, attended, log_totals, first, reach, softcap)


def operands(lengths, queries, keys, dim, dtype, reach):
    generator, tokens = torch.Generator().manual_seed(0), sum(lengths)
    tensors = [torch.randn(tokens, n, dim, generator=generator).to(dtype) for n in (queries, keys, keys, queries)]
    sinks = torch.randn(queries, generator=generator)
    sinks[0] = NO_SINK
    return *tensors, sinks, first_seen(torch.cat([torch.arange(length) for length in lengths]), reach), reach


@pytest.mark.parametrize(("model", "dtype"), [*((it, torch.bfloat16) for it in MODELS), ("gpt-oss", torch.float32)])
def test_they_compile_once_for_all_lengths_and_fit_the_card(card, model, dtype):
    *heads, softcap = MODELS[model]
    with card.recording(interpreting=False) as record:
        for tokens in (1, 16, 17):
            both_passes("fast", *operands([tokens], *heads, dtype, tokens), softcap)
    assert len({launched.hash for launched in record.launched}) == 3
    for launched in record.launched:
        assert launched.asm["cubin"]
        assert launched.metadata.shared <= SHARED_MEMORY[card.capability]
        assert dtype == torch.float32 or "mma" in launched.asm["ptx"]  # On the tensor cores.


@pytest.mark.parametrize(
    ("lengths", "heads", "reach", "softcap"),
    [
        ((200, 1, 3, 70), (4, 2, 16), 200, None),
        ((200, 1, 3, 70), (3, 1, 10), 5, 1.5),
        ((128, 128), (1, 1, 64), 65, 50.0),
        ((37, 20), (2, 1, 512), 37, None),
        ((1,), (2, 2, 8), 1, 1.5),
    ],
)
def test_they_give_the_plain_results(card, lengths, heads, reach, softcap):
    arguments = *operands(lengths, *heads, torch.float32, reach), softcap
    with card.recording():
        results = both_passes("fast", *arguments)
    torch.testing.assert_close(results, both_passes("plain", *arguments), rtol=1e-4, atol=5e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_they_pass_their_self_checks(card, dtype):
    shapes = [BlockwiseShape(HeadShape(150, 2, 1, 64), 128, None), BlockwiseShape(HeadShape(70, 2, 1, 256), 70, 50.0)]
    with card.recording():
        results = [judge(check) for check in blockwise_checks(shapes, dtype, CPU)]
    assert [result.problem for result in results] == [None, None]
    assert all(result.error < result.limit / 2 for result in results)
