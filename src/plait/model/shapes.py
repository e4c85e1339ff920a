"""The decoder's parameters under a layout, and the work that they stand for. Pure, so the planner can use it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

from plait.errors import PlaitError
from plait.layout.degrees import Layout, aligned_split
from plait.layout.heads import Heads
from plait.layout.specs import ParameterSpec, TensorSpec
from plait.model.families import Architecture

EMBEDDING = "model.embed_tokens.weight"
FINAL_NORM = "model.norm.weight"
HEAD = "lm_head.weight"
# The embedding does no matmul, but its large gradient is cleared, reduced and applied on the first stage.
_EMBEDDING_SHARE_OF_HEAD = 0.05
# Of one layer, forward and backward. An H100 needs about 2 ms for these, which leaves the host time to launch the next.
_FLOPS_THAT_HIDE_LAUNCHES = 1e12
# Replays cannot overlap the reduction, and with more gradients than this that may cost what they save.
_GRADIENT_BYTES_WORTH_EXPOSING = 2 << 30


def layer_flops(model: Architecture, seq_len: int) -> float:
    """Of one layer's forward pass, per token of a whole causal sequence. The backward pass takes twice as many."""
    projected = 2 * (model.num_attention_heads + model.num_key_value_heads) * model.head_dim
    windows = [min(window or seq_len, seq_len) for window in model.windows]
    seen = sum(window * (1 - window / (2 * seq_len)) for window in windows) / len(windows)
    attention = 4 * seen * model.num_attention_heads * model.head_dim
    return 2 * model.hidden_size * (projected + 3 * model.intermediate_size) + attention


def head_flops(model: Architecture) -> float:
    return 2 * model.hidden_size * model.vocab_size


def training_flops(model: Architecture, seq_len: int) -> float:
    return 3 * (model.num_hidden_layers * layer_flops(model, seq_len) + head_flops(model))


def suits_replay(model: Architecture, layout: Layout, seq_len: int, sequences: int, gradient_bytes: int) -> bool:
    """Whether CUDA graphs would gain, and a micro-batch needs no collective and no seeding."""
    return (
        layout.size("pp", "tp", "sep") == 1
        and not model.attention_dropout
        and 3 * layer_flops(model, seq_len) * seq_len * sequences < _FLOPS_THAT_HIDE_LAUNCHES
        and (layout.world_size == 1 or gradient_bytes <= _GRADIENT_BYTES_WORTH_EXPOSING)
    )


def assign_layers(model: Architecture, layout: Layout, seq_len: int, counts: Sequence[int] = ()) -> list[range]:
    """Each chunk's layers: `counts` of them if the user chose, or else so that the stages cost the same."""
    if not counts:
        counts = _balance(model, layout, seq_len)
    elif len(counts) != layout.chunks or sum(counts) != model.num_hidden_layers or 0 in counts[1:-1]:
        raise PlaitError(
            f"--pp-split needs {layout.chunks} numbers (pp x vpp) that add up to the model's "
            f"{model.num_hidden_layers} layers; only the first and the last may be 0"
        )
    return [range(start, stop) for start, stop in pairwise(accumulate(counts, initial=0))]


def _balance(model: Architecture, layout: Layout, seq_len: int) -> list[int]:
    counts, costs = [1] * layout.chunks, [1.0] * layout.chunks
    head = head_flops(model) / layer_flops(model, seq_len)
    costs[0] += _EMBEDDING_SHARE_OF_HEAD * head
    costs[-1] += head
    for _ in range(model.num_hidden_layers - layout.chunks):
        # Ties go to later stages, which hold fewer micro-batches at once.
        stage = min(reversed(range(layout.pp)), key=lambda stage: sum(costs[stage :: layout.pp]))
        chunk = min(range(stage, layout.chunks, layout.pp), key=costs.__getitem__)
        counts[chunk] += 1
        costs[chunk] += 1
    return counts


def fits(model: Architecture, layout: Layout) -> bool:
    """Nothing has to divide; every chunk just needs a layer, and every tp and sep rank a query head."""
    return (
        layout.chunks <= model.num_hidden_layers
        and layout.tp * layout.sep <= model.num_attention_heads
        and layout.tp <= min(model.intermediate_size, model.vocab_size)
    )


def check_layout(model: Architecture, layout: Layout) -> None:
    if fits(model, layout):
        return
    if layout.chunks > model.num_hidden_layers:
        cause = f"pp x vpp is {layout.chunks} chunks, but the model has only {model.num_hidden_layers} layers"
    elif layout.tp * layout.sep > model.num_attention_heads:
        cause = f"tp x sep is {layout.tp * layout.sep}, but the model has only {model.num_attention_heads} query heads"
    else:
        cause = f"tp is {layout.tp}, more than the model's vocabulary or MLP width"
    raise PlaitError(f"{cause}. The nearest layouts that work: {'; '.join(_nearest(model, layout))}")


def _nearest(model: Architecture, layout: Layout) -> list[str]:
    """Layouts on as many ranks, which give to sharding what the other axes cannot use."""

    def divisors(degree: int) -> list[int]:
        return [part for part in range(degree, 0, -1) if degree % part == 0]

    ranks = layout.world_size // layout.dp
    candidates = [
        replace(layout, pp=pp, tp=tp, sep=sep, sharding=ranks // (pp * tp * sep), vpp=vpp if pp > 1 else 1)
        for pp in divisors(layout.pp)
        for tp in divisors(layout.tp)
        for sep in divisors(layout.sep)
        for vpp in [max(1, min(layout.vpp, model.num_hidden_layers // pp))]
    ]
    working = sorted((found for found in candidates if fits(model, found)), key=lambda found: found.sharding)
    return [found.flags() for found in working[:3]]


def parameter_specs(model: Architecture, tp: int, chunk_layers: Sequence[range]) -> tuple[ParameterSpec, ...]:
    last = len(chunk_layers) - 1
    vocabulary = _windows(aligned_split(model.vocab_size, tp))
    table = TensorSpec(EMBEDDING, (model.vocab_size, model.hidden_size), 0, vocabulary)
    specs = [ParameterSpec(EMBEDDING, (table,), (0, last) if model.tie_word_embeddings else (0,))]
    for chunk, layers in enumerate(chunk_layers):
        for layer in layers:
            prefix = f"model.layers.{layer}."
            for name, tensors in _layer_parameters(model, tp):
                named = tuple(replace(tensor, name=prefix + tensor.name) for tensor in tensors)
                specs.append(ParameterSpec(prefix + name, named, (chunk,)))
    specs.append(ParameterSpec(FINAL_NORM, (TensorSpec(FINAL_NORM, (model.hidden_size,)),), (last,)))
    if not model.tie_word_embeddings:
        specs.append(ParameterSpec(HEAD, (replace(table, name=HEAD),), (last,)))
    return tuple(specs)


_Parameters = Iterator[tuple[str, list[TensorSpec]]]
_Cuts = tuple[tuple[int, int], ...]


def _layer_parameters(model: Architecture, tp: int) -> _Parameters:
    hidden, heads = model.hidden_size, Heads.of(model.num_attention_heads, model.num_key_value_heads, tp)
    query = _windows([share.query for share in heads], model.head_dim)
    kv = _windows([share.kv for share in heads], model.head_dim)
    inner = _windows(aligned_split(model.intermediate_size, tp))

    def whole(name: str, size: int) -> tuple[str, list[TensorSpec]]:
        return name, [TensorSpec(name, (size,))]

    def column(name: str, parts: dict[str, _Cuts], bias: bool) -> _Parameters:
        yield f"{name}.weight", [TensorSpec(f"{p}.weight", (cuts[-1][1], hidden), 0, cuts) for p, cuts in parts.items()]
        if bias:
            yield f"{name}.bias", [TensorSpec(f"{p}.bias", (cuts[-1][1],), 0, cuts) for p, cuts in parts.items()]

    def row(name: str, cuts: _Cuts, bias: bool) -> _Parameters:
        tensor = TensorSpec(f"{name}.weight", (hidden, cuts[-1][1]))
        yield tensor.name, [replace(tensor, dim=1, windows=cuts) if tp > 1 else tensor]
        if bias:
            yield whole(f"{name}.bias", hidden)

    yield whole("input_layernorm.weight", hidden)
    yield from column(
        "qkv", {"self_attn.q_proj": query, "self_attn.k_proj": kv, "self_attn.v_proj": kv}, model.qkv_bias
    )
    if model.qk_norm:
        yield whole("self_attn.q_norm.weight", model.head_dim)
        yield whole("self_attn.k_norm.weight", model.head_dim)
    yield from row("self_attn.o_proj", query, model.output_bias)
    yield whole("post_attention_layernorm.weight", hidden)
    yield from column("gate_up", {"mlp.gate_proj": inner, "mlp.up_proj": inner}, model.mlp_bias)
    yield from row("mlp.down_proj", inner, model.mlp_bias)


def _windows(cuts: Sequence[range], unit: int = 1) -> _Cuts:
    return tuple((cut.start * unit, cut.stop * unit) for cut in cuts)
