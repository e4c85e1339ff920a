"""DeepSeek's multi-head latent attention: keys and values, and perhaps queries, are made from a narrow, normed vector.

The matrices that make the latents have no heads to be cut by. So each tp rank holds them whole and applies them to its
own tokens, and the ranks gather the latents, which are much narrower than the residual stream.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from plait.layout.specs import TensorSpec
from plait.model.config import Config, Unsupported
from plait.model.parts import linear
from plait.model.parts.attention_core import AttentionCore
from plait.model.parts.norm import Norm
from plait.model.parts.part import Cost, Forward, Parameter, Scope, Sizes, cuts_of
from plait.model.parts.rotary import Rotary
from plait.ops.linear import GatherTokens, Pass
from plait.ops.widths import LinearShape, NormShape, Widths
from plait.parallel.group import Group
from plait.parallel.ulysses import HeadExchange

_EPS = 1e-6  # Of the latents' norms, whatever the config's rms_norm_eps.
_SHRUNK = {"q_lora_rank": 24, "kv_lora_rank": 16, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16}


class _Up(NamedTuple):
    """A linear that makes heads of size `dim`, and the norm of the latent that it reads."""

    name: str
    inputs: int
    dim: int
    norm: Norm | None

    def build(self, scope: Scope) -> Forward:
        """From this rank's tokens to [all tp ranks' tokens, this rank's heads, dim]."""
        norm, up = self.norm and self.norm.build_with_add(scope), linear.column_linear(scope, self.name, bias=False)
        return lambda x, run: up(norm(x.contiguous(), None)[1] if norm else x, run).unflatten(1, (-1, self.dim))


@dataclass(frozen=True, kw_only=True)
class LatentAttention(AttentionCore):
    """The flash kernels take one head size. So `dim` is that of the keys or of the values, and zeros pad the other."""

    query_rank: int | None  # With None, q_proj makes the queries straight from the residual stream.
    kv_rank: int
    rotary_dim: int  # Of a query or a key. All heads share this part of the key.
    plain_dim: int  # The rest of it.
    value_dim: int
    bias: bool

    @classmethod
    def of(cls, config: Config) -> "LatentAttention":
        heads, key_dim = config.num_attention_heads, config.qk_nope_head_dim + config.qk_rope_head_dim
        config.require(num_key_value_heads=(heads,), head_dim=(config.qk_rope_head_dim,))
        if empty := [key for key in _SHRUNK if getattr(config, key) is not None and getattr(config, key) < 1]:
            raise Unsupported(f"{empty[0]} = {getattr(config, empty[0])}")
        rotary = Rotary.of(config, interleaved=bool(config.rope_interleave))
        return cls(
            config.hidden_size,
            heads,
            heads,
            max(key_dim, config.v_head_dim),
            config.attention_dropout,
            rotary,
            scale=key_dim**-0.5 * rotary.yarn_magnitude(rotary.mscale_all_dim) ** 2,
            query_rank=config.q_lora_rank,
            kv_rank=config.kv_lora_rank,
            rotary_dim=config.qk_rope_head_dim,
            plain_dim=config.qk_nope_head_dim,
            value_dim=config.v_head_dim,
            bias=config.attention_bias,
        )

    def parameters(self, tp: int) -> Iterator[Parameter]:
        cuts = partial(cuts_of, [it.query for it in self._divided(tp)])
        downs = {"self_attn.q_a_proj": self.query_rank} if self.query_rank else {}
        downs["self_attn.kv_a_proj_with_mqa"] = self.kv_rank + self.rotary_dim
        yield Parameter(
            "latents.weight", tuple(TensorSpec(f"{it}.weight", (n, self.hidden)) for it, n in downs.items())
        )
        if self.bias:
            yield Parameter("latents.bias", tuple(TensorSpec(f"{it}.bias", (n,)) for it, n in downs.items()), 0.0)
        for name, inputs, dim, norm in self._ups():
            yield from norm.parameters(tp) if norm else ()
            yield from linear.column_parameters(name, inputs, {name: cuts(dim)}, bias=False)
        yield from linear.row_parameters("self_attn.o_proj", cuts(self.value_dim), self.hidden, self.bias)

    def build(self, scope: Scope) -> Forward:
        tp, sep = scope.mesh.tp, scope.mesh.sep
        projected, shares = self._heads(tp.size, sep.size, tp.index)
        exchange, heads = HeadExchange(sep, projected, shares, scope.mesh.device), len(shares[sep.index].query)
        to_latents, alone = linear.column_linear(scope, "latents", self.bias), Group()
        to_query, to_kv = (up.build(scope) for up in self._ups())
        rotate, attend = self._build_rotation(scope, heads, heads), self._build_attention(scope)
        output = linear.row_linear(scope, "self_attn.o_proj", self.bias)

        def forward(x: Tensor, run: Pass) -> Tensor:
            latents = to_latents(x, replace(run, tp=alone))
            of_query, of_kv, rotary_key = latents.split([self.query_rank or 0, self.kv_rank, self.rotary_dim], 1)
            query, kv = to_query(of_query if self.query_rank else x, run), to_kv(of_kv, run)
            qkv = exchange.to_heads(self._fused(query, kv, GatherTokens.apply(rotary_key, tp)))
            attended = attend(*rotate(qkv, run), run)[..., : self.value_dim]
            return output(exchange.to_tokens(attended).flatten(1), run)

        return forward

    def _fused(self, query: Tensor, kv: Tensor, rotary_key: Tensor) -> Tensor:
        """[tokens, query, key and value heads, dim]. The features that turn come first, where the kernel has them."""
        plain_key, value = kv.split([self.plain_dim, self.value_dim], 2)
        key = torch.cat((rotary_key[:, None].expand(-1, kv.shape[1], -1), plain_key), 2)
        heads = query.roll(self.rotary_dim, 2), key, value
        return torch.cat([F.pad(x, (0, self.dim - x.shape[2])) if x.shape[2] < self.dim else x for x in heads], 1)

    def flops(self, seq_len: int) -> float:
        ups = sum(up.inputs * up.dim for up in self._ups())
        attention = self._seen(seq_len) * (self.plain_dim + self.rotary_dim + self.value_dim)
        return 2 * (self.hidden * self._latents + self.query_heads * (ups + attention + self.value_dim * self.hidden))

    def cost(self, sizes: Sizes) -> Cost:
        heads = len(self._divided(sizes.tp)[sizes.tp_index].query)
        own, whole = sizes.segment // sizes.tp * sizes.itemsize, sizes.segment * sizes.itemsize  # Of one feature.
        normed = (self.query_rank or 0) + self.kv_rank
        inputs, outputs = sum(up.inputs for up in self._ups()), sum(up.dim for up in self._ups())
        attended = whole * heads * self.value_dim
        # fp8 saves each linear's input in 8 bits, but not one that tp has to gather again.
        halved = (own * self.hidden + attended + (own * inputs if sizes.tp == 1 else 0)) // 2
        linears = Cost(
            saved=sizes.residual + own * (self._latents + normed) + attended,
            deferred=sizes.residual + own * self._latents + whole * (inputs + heads * outputs + self.hidden) + attended,
            saved_less_in_fp8=halved - (0 if self.query_rank else sizes.residual),  # Then two linears have that input.
            deferred_less_in_fp8=halved,
            tp_calls=4,
            tp_forward=(whole - own) * (inputs + self.rotary_dim + self.hidden),
            tp_backward=(whole - own) * (2 * inputs + self.rotary_dim + self.hidden),
        )
        core = self._core_cost(sizes, output_dim=self.value_dim, output_is_copied=self.value_dim < self.dim)
        return core.plus(linears)

    def widths(self, sizes: Sizes) -> Widths:
        heads, own = len(self._divided(sizes.tp)[sizes.tp_index].query), sizes.segment // sizes.tp
        ups = (LinearShape(sizes.segment, heads * up.dim, up.inputs) for up in self._ups())
        output = LinearShape(sizes.segment, self.hidden, heads * self.value_dim)
        return self._core_widths(sizes, self._shape(sizes))._replace(
            linears=(LinearShape(own, self._latents, self.hidden), *ups, output),
            norms=tuple(NormShape(own, up.inputs, _EPS) for up in self._ups() if up.norm),
        )

    def shrunk(self, tp: int) -> dict[str, int]:
        now = self.query_rank, self.kv_rank, self.plain_dim, self.rotary_dim, self.value_dim
        small = {key: min(size, most) for (key, most), size in zip(_SHRUNK.items(), now, strict=True) if size}
        # transformers works these out from the others, but lets a stored value win.
        derived = {"head_dim": small["qk_rope_head_dim"]}
        derived["qk_head_dim"] = small["qk_nope_head_dim"] + small["qk_rope_head_dim"]
        return super().shrunk(tp) | small | derived

    @property
    def _latents(self) -> int:
        return (self.query_rank or 0) + self.kv_rank + self.rotary_dim

    def _ups(self) -> tuple[_Up, _Up]:
        """That of the queries, and that of the keys and values."""
        query = _Up("self_attn.q_proj", self.hidden, self.plain_dim + self.rotary_dim, None)
        if rank := self.query_rank:
            query = _Up("self_attn.q_b_proj", rank, query.dim, Norm("self_attn.q_a_layernorm", rank, _EPS))
        norm = Norm("self_attn.kv_a_layernorm", self.kv_rank, _EPS)
        return query, _Up("self_attn.kv_b_proj", self.kv_rank, self.plain_dim + self.value_dim, norm)
