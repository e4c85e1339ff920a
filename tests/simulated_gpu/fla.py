"""Stands in for the kernels of flash-linear-attention 0.6.2, with the inputs that they refuse or would wait on."""

from itertools import pairwise

import torch
import torch.nn.functional as F

from plait.ops.delta import fla
from tests.simulated_gpu.findings import note, require

_read = torch._C.TensorBase.tolist  # As a kernel reads it, with no wait.


def _documents(name, x, cu_seqlens, chunk_indices):
    note("kernel", f"fla.{name}")
    require(x.is_cuda and cu_seqlens.is_cuda, f"{name} takes tensors on the GPU")
    require(len(x) == 1, f"with cu_seqlens, {name} takes one row")
    require(chunk_indices is not None, f"{name} waits for the GPU unless it is given chunk_indices")
    require(chunk_indices.is_cuda and chunk_indices.dtype == cu_seqlens.dtype, "chunk_indices are as cu_seqlens")
    lengths = [stop - start for start, stop in pairwise(_read(cu_seqlens))]
    chunks = [[number, chunk] for number, length in enumerate(lengths) for chunk in range(-(-length // 64))]
    require(_read(chunk_indices) == chunks, "chunk_indices must list each document's chunks of 64 tokens")
    return lengths


def causal_conv1d(x, weight, *, activation, cu_seqlens, chunk_indices=None):
    require(activation == "silu" and weight.shape[:-1] == x.shape[2:], "causal_conv1d takes [channels, taps]")
    documents = x[0].float().T.split(_documents("causal_conv1d", x, cu_seqlens, chunk_indices), 1)
    each = [(F.pad(it, (weight.shape[1] - 1, 0)).unfold(1, weight.shape[1], 1) * weight[:, None]) for it in documents]
    return F.silu(torch.cat(each, 1).sum(2)).T[None].to(x.dtype).contiguous(), None


def chunk_gated_delta_rule(q, k, v, g, beta, *, use_qk_l2norm_in_kernel, cu_seqlens, chunk_indices=None):
    require(q.dtype == k.dtype == v.dtype and q.itemsize == 2, "in fp32 the gated delta rule multiplies in TF32")
    require(q.shape == k.shape and v.shape[2] % k.shape[2] == 0, "each key head must serve equally many value heads")
    require(g.shape == beta.shape == v.shape[:3] and g.dtype == torch.float32, "g and beta are [1, tokens, heads]")
    require(k.shape[3] <= 256 and k.shape[3] % 2 == v.shape[3] % 2 == 0, "heads must be even, and keys at most 256")
    lengths, group = _documents("chunk_gated_delta_rule", q, cu_seqlens, chunk_indices), v.shape[2] // k.shape[2]
    if use_qk_l2norm_in_kernel:
        q, k = ((x / (x.float().square().sum(-1, keepdim=True) + 1e-6).sqrt()).to(v.dtype) for x in (q, k))
    operands = q.repeat_interleave(group, 2), k.repeat_interleave(group, 2), v, g[..., None], beta[..., None]
    outputs = map(_as_one_chunk, *(x[0].float().transpose(0, 1).split(lengths, 1) for x in operands))
    return torch.cat(list(outputs), 1).transpose(0, 1)[None].to(v.dtype).contiguous(), None


def _as_one_chunk(q, k, v, g, beta):
    total = g.cumsum(1)
    decay = (total - total.mT).tril().exp().tril()
    updates = torch.linalg.solve_triangular(k @ k.mT * decay * beta, v * beta, upper=False, unitriangular=True)
    return (q @ k.mT * decay) @ updates * q.shape[2] ** -0.5


def rms_norm_gated(x, g, weight, bias, *, eps):
    note("kernel", "fla.rms_norm_gated")
    require(x.shape == g.shape and weight.shape == x.shape[-1:] and bias is None, "rms_norm_gated takes equal shapes")
    return (x * (x.float().square().mean(-1, keepdim=True) + eps).rsqrt() * weight * F.silu(g.float())).to(x.dtype)


def replacements():
    yield fla, {"import_kernels": lambda: fla.Kernels(causal_conv1d, chunk_gated_delta_rule, rms_norm_gated)}
