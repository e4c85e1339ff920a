"""The code that the compiler writes for each kernel, at the widths of real models."""

import re

import pytest
import torch

from plait.device.comparison import Comparison
from plait.ops import fused, kernels
from plait.ops.kernel_calls import copy_of, kernel_calls
from plait.ops.widths import Widths
from tests.kernels.offline import tensors_in
from tests.ops.chats import packed_chats
from tests.ops.steps import CPU, logits_with_minus_infinity

MOST_BYTES = 1.1  # Times the least possible.


def widths(hidden, heads, head_dim, inner, vocabulary, qk_norm=False):
    # The interpreter is slow, so there are few rows. The code is the same for any number. None fills its last block.
    rows = {"seq_len": 15, "tokens": 15, "segment": 5, "residual": 63, "logit_rows": 2}
    sizes = {"hidden": hidden, "head_dim": head_dim, "inner": inner, "vocabulary": vocabulary}
    return Widths(**rows, **sizes, projected=heads, attended=heads, qk_norm=qk_norm, eps=1e-5)


RUNS = {  # The widths, the precision, and whether the matmuls are in fp8.
    "smollm2-135m": (widths(576, (9, 3), 64, 1536, 49152), torch.bfloat16, False),
    "llama-1b": (widths(2048, (32, 8), 64, 8192, 128256), torch.bfloat16, True),
    "qwen3-8b-tp2": (widths(4096, (16, 4), 128, 6144, 75904, qk_norm=True), torch.bfloat16, False),
    "llama-70b-tp8": (widths(8192, (8, 1), 128, 3584, 16032), torch.float16, False),
    "odd": (widths(1001, (7, 1), 10, 1003, 50257), torch.float32, False),
}
each_kernel = pytest.mark.parametrize(
    ("run", "kernel"), [(run, kernel) for run in RUNS for kernel in kernel_calls(*RUNS[run], CPU)], ids=str
)


@pytest.fixture
def calls(card, run, kernel):
    if card.capability < 89 and kernel.plain.__module__ == "plait.ops.fp8":
        pytest.skip("this card has no fp8")
    return kernel_calls(*RUNS[run], CPU)[kernel]


def launches(card, kernel, args):
    """The results, the arguments afterwards and the record, for each block size that the card could choose."""
    with card.recording(launching=False) as compiled:
        kernel.compiled(*copy_of(args))
    assert compiled.launched
    for candidate in range(compiled.candidates):
        given = copy_of(args)
        with card.recording(candidate=candidate) as record:
            results = kernel.compiled(*given)
        yield results, given, record


def assert_close(got, expected):
    for ours, theirs in zip(tensors_in(got), tensors_in(expected), strict=True):
        assert ours.dtype == theirs.dtype
        if theirs.element_size() == 1 or not theirs.is_floating_point():
            assert torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8))
        else:  # Both compute in fp32, in different orders, so they may round to neighbours.
            largest = theirs.nan_to_num(0, 0, 0).abs().max().item()
            torch.testing.assert_close(ours, theirs, rtol=max(torch.finfo(theirs.dtype).eps, 1e-5), atol=1e-6 * largest)


def least_bytes(kernel, args, results):
    """Each argument read once, and each result written once unless it is an argument."""
    read = tensors_in(args)
    written = [result for result in tensors_in(results) if not any(result is arg for arg in read)]
    return sum(tensor.nbytes for tensor in read + (read[:1] if kernel._in_place else written))


@each_kernel
def test_it_gives_the_plain_results_and_moves_few_bytes(card, kernel, calls, record_property):
    for args in calls:
        plain_args = copy_of(args)
        expected = kernel.plain(*plain_args)
        for results, given, record in launches(card, kernel, args):
            for launched in record.launched:
                assert f".target sm_{card.capability}" in launched.asm["ptx"]
                assert launched.asm["cubin"]
                assert launched.metadata.shared <= card.shared_memory
            assert_close((results, given), (expected, plain_args))
            for comparison in map(Comparison, tensors_in(results, given), tensors_in(expected, plain_args)):
                assert comparison.error() <= comparison.allowed()  # Or the self-check would turn a sound kernel off.
            ratio = record.bytes_moved / least_bytes(kernel, plain_args, expected)
            record_property(kernel.name, ratio)
            assert 1 <= ratio <= MOST_BYTES


@pytest.fixture(scope="module")
def row_counts(card, tmp_path_factory):
    """Those of 200 steps of packed chats, for the blocks and for the head, and some that compilers treat apart."""
    batches = list(packed_chats(tmp_path_factory.mktemp("chats"), 2048, steps=200))
    counts = {len(rows) for batch in batches for rows in (batch.input_ids, batch.target_rows) if rows is not None}
    return sorted({*counts, 2, 3, 16, 17, *range(1024, 12289, 1024)})


@each_kernel
def test_no_number_of_rows_compiles_a_variant_again(card, kernel, calls, row_counts):
    for args in calls:
        with card.recording(launching=False):
            kernel.compiled(*copy_of(args))
        with card.recording(launching=False) as record:
            kernel.compiled(*args)  # Unlike their copies, slices start within their storage.
            for rows in row_counts:
                kernel.compiled(*(resized(arg, rows) for arg in kernel.variant(*args)))
        assert record.compiles == 0


def resized(layout, rows):
    if not isinstance(layout, fused.Layout):
        return layout
    shape = fused._filled(layout.shape, {0: rows, 2: 2 + rows % 64})
    return torch.empty_strided(shape, fused._strides(shape, layout.row_stride), dtype=layout.dtype)


@pytest.mark.parametrize("vocabulary", [1024, 9001])
def test_logits_of_minus_infinity_count_for_nothing(card, vocabulary):
    logits, columns = logits_with_minus_infinity(vocabulary, torch.bfloat16)
    expected = logits.float().logsumexp(-1), logits.gather(1, columns[:, None])[:, 0].float()
    for results, _, _ in launches(card, kernels.logit_statistics, (logits, columns)):
        assert_close(results, expected)
    gradient = logits.float().softmax(-1).nan_to_num(0) - torch.nn.functional.one_hot(columns, vocabulary)
    args = logits, expected[0], columns, torch.ones(len(logits))
    for _, given, _ in launches(card, kernels.logits_to_gradient, args):
        assert_close(given[0], gradient.bfloat16())


def test_a_slice_of_the_heads_is_loaded_several_elements_at_a_time(card):
    args = torch.zeros(15, 24, 128).bfloat16()[:, :16], None, torch.zeros(128).bfloat16(), 1e-5
    for _, _, record in launches(card, kernels.add_and_norm, args):
        assert not any(re.search(r"ld\.global\S*(?<!\.v\d)\.b16", launched.asm["ptx"]) for launched in record.launched)
