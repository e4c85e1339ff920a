"""The gated delta rule's two forms, against its definition token by token."""

import importlib.util

import pytest
import torch
import torch.nn.functional as F

from plait.device.self_check import judge
from plait.ops.delta import fla, plain
from plait.ops.delta.checks import delta_checks
from plait.ops.delta.plain import DeltaWeights
from plait.ops.widths import DeltaShape, Widths
from tests.train.reference import relative_error

SHAPE = DeltaShape(keys=2, values=4, key_dim=8, value_dim=6, taps=4, eps=1e-6)
QWEN = DeltaShape(keys=16, values=32, key_dim=128, value_dim=128, taps=4, eps=1e-6)
# Documents that start within a chunk, at a chunk, at a block and just before one, and that cross a whole block.
LENGTHS = (1, 2, 61, 64, 127, 200, 3)


@pytest.fixture(autouse=True)
def short_blocks(monkeypatch):
    monkeypatch.setattr(plain, "BLOCK", 2 * plain.CHUNK)


def inputs(shape, tokens, a_log=(-5, -2, 0, 2.77)):
    torch.manual_seed(0)
    weights = torch.randn(shape.channels, shape.taps) / 2, torch.tensor(a_log), torch.randn(4), torch.randn(6)
    return [x.float().requires_grad_() for x in (torch.randn(tokens, sum(shape.columns)), *weights)]


def run_plain(shape, lengths, projected, *weights):
    positions = torch.cat([torch.arange(length) for length in lengths])
    return plain.gated_delta(projected, DeltaWeights(*weights), shape, positions)


def by_definition(shape, lengths, *operands):
    projected, convolution, a_log, dt_bias, norm = (x.double() for x in operands)
    outputs = []
    for document in projected.split(lengths):
        qkv, gate, b, a = document.split([shape.channels, *shape.columns[3:]], 1)
        qkv = F.silu(F.conv1d(F.pad(qkv.T, (shape.taps - 1, 0)), convolution[:, None], groups=shape.channels)).T
        q, k, v = qkv.split(shape.columns[:3], 1)
        q, k = (x.unflatten(1, (shape.keys, 1, -1)).repeat_interleave(shape.values // shape.keys, 1) for x in (q, k))
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
        decay, beta = (x[..., None, None] for x in ((-a_log.exp() * F.softplus(a + dt_bias)).exp(), b.sigmoid()))
        state, read = projected.new_zeros(shape.values, shape.key_dim, shape.value_dim), []
        for query, key, value, keeps, writes in zip(
            q, k, v.unflatten(1, (shape.values, 1, -1)), decay, beta, strict=True
        ):
            state = state * keeps
            state = state + writes * key.mT * (value - key @ state)
            read.append((query @ state)[:, 0] / shape.key_dim**0.5)
        outputs.append(F.rms_norm(torch.stack(read), norm.shape, norm, shape.eps).flatten(1) * F.silu(gate))
    return torch.cat(outputs)


def errors(shape, lengths, operands):
    """Of the output and of each gradient."""
    outputs = [form(shape, lengths, *operands) for form in (run_plain, by_definition)]
    gradient = torch.randn_like(outputs[0])
    got, expected = ([it, *torch.autograd.grad(it, operands, gradient.to(it.dtype))] for it in outputs)
    return [relative_error(*pair) for pair in zip(got, expected, strict=True)]


@pytest.mark.parametrize(("shape", "lengths"), [(SHAPE, LENGTHS), (SHAPE._replace(keys=4, taps=1), (129,))])
def test_the_plain_form_is_the_definition(shape, lengths):
    assert max(errors(shape, lengths, inputs(shape, sum(lengths)))) < 1e-5


def test_a_small_decay_is_not_lost_after_huge_ones():
    operands = inputs(SHAPE, 100, a_log=(0, 0, 0, 0))
    operands[0].data[:, -4:] = -4
    operands[0].data[:20, -4:] = 1e5
    assert max(errors(SHAPE, (100,), operands)) < 1e-5


def test_keys_that_repeat_stay_accurate():
    """They make the chunk's triangular system as far from the identity as it gets."""
    operands = inputs(SHAPE, 150, a_log=(-9, -9, -9, -9))
    operands[0].data[:, : 2 * SHAPE.columns[0]] = operands[0].data[0, : 2 * SHAPE.columns[0]].clone()
    operands[0].data[:, -8:-4] = 3
    assert max(errors(SHAPE, (150,), operands)) < 1e-4


def test_not_one_bit_passes_between_documents():
    projected, *weights = inputs(SHAPE, sum(LENGTHS))
    output = run_plain(SHAPE, LENGTHS, projected, *weights)
    for rows in torch.arange(sum(LENGTHS)).split(LENGTHS):
        (gradient,) = torch.autograd.grad(output[rows].sum(), projected, retain_graph=True)
        assert gradient.any(1).nonzero()[:, 0].tolist() == rows.tolist()
        others_changed = (100 * torch.randn_like(projected)).index_copy(0, rows, projected[rows])
        assert torch.equal(run_plain(SHAPE, LENGTHS, others_changed, *weights)[rows], output[rows])


def self_check(shape, dtype):
    (check,) = delta_checks(Widths(deltas=(shape,)), dtype, torch.device("cuda", 0))
    return judge(check)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.sweep)], ids=str)
def test_the_packages_kernels_pass_their_self_check(gpu, dtype):
    if not (gpu or importlib.util.find_spec("fla")):
        pytest.skip("flash-linear-attention is not installed")
    result = self_check(SHAPE if gpu else QWEN, dtype)
    print(result)
    assert result.passed


@pytest.mark.parametrize("kernel", ["causal_conv1d", "chunk_gated_delta_rule"])
def test_the_self_check_finds_a_kernel_that_joins_documents(simulated_gpu, monkeypatch, kernel):
    right = fla.import_kernels()

    def wrong(x, *others, cu_seqlens, chunk_indices, **options):
        whole = {"cu_seqlens": cu_seqlens[[0, -1]], "chunk_indices": fla._chunks([x.shape[1]]).to(x.device)}
        return getattr(right, kernel)(x, *others, **whole, **options)

    monkeypatch.setattr(fla, "import_kernels", lambda: right._replace(**{kernel: wrong}))
    assert "wrong numbers" in self_check(SHAPE._replace(keys=1, values=2), torch.bfloat16).problem
