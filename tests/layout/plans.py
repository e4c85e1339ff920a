"""Small shard plans with every kind of cut, and a way to read their maps."""

import torch
from hypothesis import strategies as st

from plait.layout.degrees import Layout, split
from plait.layout.shard_plan import ShardPlan
from plait.layout.specs import ParameterSpec, TensorSpec


def make_plan(
    layout, *, hidden=24, heads=9, kv_heads=3, vocab=101, layers=8, tied=True, frozen=False, bucket=1024, experts=0
):
    """With `frozen` some matrices are frozen; if it is "replicas", so are experts and what several ranks hold."""
    all_frozen = frozen == "replicas"

    def windows(total, unit=1):
        return tuple((part.start * unit, part.stop * unit) for part in split(total, layout.tp))

    def whole(name, shape, chunk, **options):
        return ParameterSpec(name, (TensorSpec(name, shape),), (chunk,), **options)

    def expert_parameters(n, chunk, count):
        prefix = f"{n}.experts.{{expert}}"
        stacks = {
            "gate_up": tuple(TensorSpec(f"{prefix}.{kind}", (7, hidden), 0, windows(7)) for kind in ("gate", "up")),
            "down": (TensorSpec(f"{prefix}.down", (hidden, 7), 1, windows(7)),),
            "bias": (TensorSpec(f"{prefix}.bias", (hidden,)),),
        }
        return [
            ParameterSpec(f"{n}.{name}", it, (chunk,), all_frozen and name != "bias", n, count)
            for name, it in stacks.items()
        ]

    group, last = heads // kv_heads, layout.chunks - 1
    kv_windows = tuple((start // group * 4, ((stop - 1) // group + 1) * 4) for start, stop in windows(heads))
    embedding = TensorSpec("embed", (vocab, hidden), 0, windows(vocab))
    parameters = [ParameterSpec("embed", (embedding,), (0, last) if tied else (0,), all_frozen)]
    for chunk, numbers in enumerate(split(layers, layout.chunks)):
        for n in numbers:
            q = TensorSpec(f"{n}.q", (heads * 4, hidden), 0, windows(heads, 4))
            k, v = (TensorSpec(f"{n}.{kind}", (kv_heads * 4, hidden), 0, kv_windows) for kind in "kv")
            out = TensorSpec(f"{n}.out", (hidden, heads * 4), 1, windows(heads, 4))
            parameters += [
                whole(f"{n}.norm", (hidden,), chunk, layer=n, frozen=all_frozen and n % 2 == 1),
                ParameterSpec(f"{n}.qkv", (q, k, v), (chunk,), all_frozen, layer=n),
                ParameterSpec(f"{n}.out", (out,), (chunk,), frozen=bool(frozen) and n % 2 == 0, layer=n),
            ]
            if experts and n != 1:  # Layers differ in how many they have, and one has none.
                parameters += expert_parameters(n, chunk, experts + n % 2)
    parameters.append(whole("scale", (), last))
    if not tied:
        parameters.append(ParameterSpec("head", (TensorSpec("head", (vocab, hidden), 0, windows(vocab)),), (last,)))
    return ShardPlan(tuple(parameters), layout, bucket)


@st.composite
def layouts(draw, most=3):
    degrees = {axis: draw(st.integers(1, most)) for axis in ("dp", "sharding", "pp", "tp", "sep")}
    ranks = Layout(**degrees).expert_ranks
    ep = draw(st.sampled_from([ep for ep in range(1, ranks + 1) if ranks % ep == 0]))
    return Layout(**degrees, vpp=draw(st.integers(1, 2)) if degrees["pp"] > 1 else 1, ep=ep)


def indices(extent):
    """The places of an extent's elements in its flattened tensor."""
    return (extent.start + torch.arange(extent.rows)[:, None] * extent.stride + torch.arange(extent.width)).flatten()
