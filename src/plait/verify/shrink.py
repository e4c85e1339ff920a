"""A small version of a model and of a layout, with all that decides how the work is divided."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from plait.errors import PlaitError
from plait.layout.degrees import Layout
from plait.model.families import read_architecture, resolve_config
from plait.model.parts import Experts, Layer, Router
from plait.model.wrappers import text_config

Config = dict[str, Any]

_VOCABULARY, _HIDDEN = 211, 32
# What other architectures call these.
_NAMES = {
    "hidden": ("hidden_size", "n_embd", "n_embed", "d_model"),
    "heads": ("num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads"),
    "kv_heads": ("num_key_value_heads", "num_kv_heads"),
    "layers": ("num_hidden_layers", "n_layer", "n_layers", "num_layers"),
}
_WIDTHS = ("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size")
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts")
_AT_MOST = dict.fromkeys(_EXPERTS, 8) | {"num_experts_per_tok": 2}
_LAYERS = 12  # Past ten, the order of their names is no longer that of their numbers.
_OTHER_LAYERS = 6  # Enough for the usual patterns of local and global attention.


class Lengths(NamedTuple):
    """Of a sequence in the user's job, and in the check."""

    full: int
    short: int

    @property
    def threshold(self) -> int:
        """The check's documents lie on both sides of it. It stands in for the length at which rotary scaling starts."""
        return max(2, self.short // 2)


def shrink_layout(layout: Layout, max_ranks: int) -> Layout:
    """Only dp and sharding give way, since they divide no part of the model; and ep, if too few of them remain."""
    if (needed := layout.size("tp", "sep", "pp")) > max_ranks:
        raise PlaitError(
            f"tp x sep x pp alone takes {needed} processes, and --max-ranks is {max_ranks}; "
            "raise that if the machine has a few hundred MB for each"
        )
    room = max_ranks // needed
    candidates = (
        replace(layout, dp=dp, sharding=sharding, ep=math.gcd(layout.ep, dp * sharding * layout.sep))
        for dp in range(1, min(layout.dp, room) + 1)
        for sharding in range(1, min(layout.sharding, room // dp) + 1)
    )
    return max(candidates, key=lambda it: (it.ep, min(it.dp, 2) + min(it.sharding, 2), it.sharding, it.dp))


def shrink_decoder(config: Config, counts: Sequence[int], layout: Layout, lengths: Lengths) -> tuple[Config, list[int]]:
    """The config of a small, unquantized text model, and how many layers each chunk has in place of its `counts`.

    Layers' small collectives take most of a check's time. So all chunks give up equally many, which keeps the
    differences between them, as long as each keeps every kind of layer that it has.
    """
    text = {key: it for key, it in text_config(config).items() if key not in ("auto_map", "quantization_config")}
    narrow = _for_short_run(_narrowed(text, layout), lengths)
    kinds, held = _kinds(narrow, counts), [count for count in counts if count]
    for cut in range(min(min(held) - 1, max(held) - 2, (sum(held) - _LAYERS) // len(held)), 0, -1):
        fewer = [count and count - cut for count in counts]
        shallow = _with_layers(narrow, sum(counts), sum(fewer))
        with suppress(PlaitError):  # Such as a layer that would be left to share the keys of one that is gone.
            if _kinds(shallow, fewer) == kinds:
                return shallow, fewer
    return narrow, list(counts)


def _narrowed(config: Config, layout: Layout) -> Config:
    """Each part of the model says which keys to lower. Those that follow from them are put right here."""
    model, resolved = read_architecture(config), resolve_config(config)
    sizes: Config = {}
    for part in model.parts:
        sizes |= {key: min(size, sizes.get(key, size)) for key, size in part.shrunk(layout.tp).items()}
        if isinstance(part, Experts):
            sizes |= {key: _fewer_experts(part.router, layout.ep) for key in _EXPERTS if key in config | resolved}
    small = config | {key: it for key, it in resolved.items() if key.endswith("_token_id")} | sizes  # Defaults too.
    if config.get("per_layer_config"):  # Gemma 4's global layers stay wider than the others, in either spelling.
        wider = {"head_dim": 2 * sizes["head_dim"]}
        small["per_layer_config"] = {
            layer: its | wider if "head_dim" in its else its for layer, its in config["per_layer_config"].items()
        }
    elif resolved.get("per_layer_config") or resolved.get("global_head_dim"):
        small["global_head_dim"] = 2 * sizes["head_dim"]
    for rotary in model.rotaries:
        if rotary.rope_type == "longrope":
            # Its lists have a number for each pair that turns, and transformers takes a head's size from the hidden.
            pairs, key = int(sizes["head_dim"] * rotary.partial_rotary_factor) // 2, _rope_key(config)
            small[key] = config[key] | {"short_factor": _some(rotary.short_factor, pairs)}
            small[key]["long_factor"] = _some(rotary.long_factor, pairs)
            small["hidden_size"] = sizes["head_dim"] * resolved["num_attention_heads"]
    return small


def _fewer_experts(router: Router, ep: int) -> int:
    """The groups and the remainder over ep stay. A rank keeps two, and a token has twice as many as it takes."""
    groups, used = router.groups
    least = max(2 * ep, 2 * groups, math.ceil(2 * router.chosen * groups / used))
    return min(range(router.experts, least - 1, -math.lcm(ep, groups)), default=router.experts)


def _rope_key(config: Config) -> str:
    return "rope_scaling" if config.get("rope_scaling") else "rope_parameters"


def _some(factors: Sequence[float], count: int) -> list[float]:
    return [factors[place * len(factors) // count] for place in range(count)]


def _with_layers(config: Config, layers: int, kept: int) -> Config:
    """The first so many are `kept`."""
    small = config | {key: it[:kept] for key, it in config.items() if _is_by_layer(key, it, layers)}
    if by_number := config.get("per_layer_config"):
        small["per_layer_config"] = {layer: its for layer, its in by_number.items() if int(layer) < kept}
    return small | {"num_hidden_layers": kept}


def _kinds(config: Config, counts: Sequence[int]) -> list[set[Layer]]:
    layers = read_architecture(config).layers
    return [set(layers[start:stop]) for start, stop in pairwise(accumulate(counts, initial=0))]


def shrink_other(config: Config, lengths: Lengths) -> Config:
    """No axis divides these models' heads or layers, so few remain. A head keeps its size, on which much depends."""
    small = {
        key: shrink_other(value, lengths) if key.endswith("_config") and isinstance(value, dict) else value
        for key, value in config.items()
    }
    given = {kind: next((config[name] for name in names if config.get(name)), 0) for kind, names in _NAMES.items()}
    sizes = {
        "hidden": 2 * (given["hidden"] // given["heads"] if given["heads"] else _HIDDEN),
        "heads": 2,
        "kv_heads": 2 if given["kv_heads"] == given["heads"] else 1,
        "layers": min(given["layers"], _OTHER_LAYERS),
    }
    limits = _AT_MOST | {name: sizes[kind] for kind, names in _NAMES.items() for name in names}
    limits |= {key: 2 * _HIDDEN for key in config if key.endswith(_WIDTHS)}
    limits |= {"vocab_size": _VOCABULARY, "word_embed_proj_dim": sizes["hidden"]}
    for key, value in small.items():
        if key in limits and isinstance(value, int):
            small[key] = min(value, limits[key])
        elif _is_by_layer(key, value, given["layers"]):
            small[key] = config[key][: sizes["layers"]]
    return _for_short_run(small, lengths)


def _is_by_layer(key: str, value: object, layers: int) -> bool:
    return isinstance(value, list) and "layer" in key and len(value) == layers


def _for_short_run(config: Config, lengths: Lengths) -> Config:
    """No dropout; special tokens within the vocabulary; limits that short sequences pass if the long ones do."""
    small = {key: value for key, value in config.items() if key not in ("dtype", "torch_dtype")}
    vocabulary = small.get("vocab_size") or _VOCABULARY
    for key, value in small.items():
        if isinstance(value, float) and ("drop" in key or "jitter" in key):
            small[key] = 0.0
        elif key.endswith("_token_id") and value is not None:
            small[key] = [token % vocabulary for token in value] if isinstance(value, list) else value % vocabulary
        elif key in ("sliding_window", "window_size") and isinstance(value, int) and value < lengths.full:
            small[key] = min(value, max(2, lengths.short // 4))
        elif key == "original_max_position_embeddings" and isinstance(value, int | float) and value < lengths.full:
            small[key] = lengths.threshold
        elif key in ("rope_parameters", "rope_scaling") and isinstance(value, dict):
            small[key] = _for_short_run(value, lengths)
    return small
