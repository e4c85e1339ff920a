"""A small version of a model and of a layout, with all that decides how the work is divided."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from plait.errors import PlaitError
from plait.layout.degrees import Layout
from plait.model.architecture import Architecture
from plait.model.families import resolve_config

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
_AT_MOST = {"num_experts": 8, "num_local_experts": 8, "n_routed_experts": 8, "num_experts_per_tok": 2}
_LAYERS = 12  # Past ten, the order of their names is no longer that of their numbers.
_OTHER_LAYERS = 6  # Enough for the usual patterns of local and global attention.


def shrink_layout(layout: Layout, max_ranks: int) -> Layout:
    """Only dp and sharding give way, since they divide no part of the model's computation."""
    if (needed := layout.size("tp", "sep", "pp")) > max_ranks:
        raise PlaitError(
            f"tp x sep x pp alone takes {needed} processes, and --max-ranks is {max_ranks}; "
            "raise that if the machine has a few hundred MB for each"
        )
    room = max_ranks // needed
    dp = min(layout.dp, max(room // layout.sharding, 2 if room >= 4 else 1))
    return replace(layout, dp=dp, sharding=min(layout.sharding, room // dp))


def shrink_split(model: Architecture, counts: Sequence[int]) -> list[int]:
    """Every chunk gives up equally many layers, whose small collectives take most of a check's time.

    The differences between the chunks stay. So do all layers, unless they are all alike.
    """
    held = [count for count in counts if count]
    spare = min(min(held) - 1, max(held) - 2, (sum(held) - _LAYERS) // len(held))
    cut = max(0, spare) if len(model.kinds) == 1 else 0
    return [count and count - cut for count in counts]


def shrink_decoder(config: Config, model: Architecture, layers: int, tp: int, seq_len: int, short_len: int) -> Config:
    """Each part of the `model` says which keys of its `config` to lower. All else stays."""
    sizes = {"num_hidden_layers": layers}
    for part in model.parts:
        sizes |= {key: min(size, sizes.get(key, size)) for key, size in part.shrunk(tp).items()}
    by_layer = {key: it[:layers] for key, it in config.items() if _is_by_layer(key, it, len(model.layers))}
    tokens = {key: it for key, it in resolve_config(config).items() if key.endswith("_token_id")}  # Defaults too.
    return _for_short_run(config | by_layer | tokens | sizes, seq_len, short_len)


def shrink_other(config: Config, seq_len: int, short_len: int) -> Config:
    """No axis divides these models' heads or layers, so few remain. A head keeps its size, on which much depends."""
    small = {
        key: shrink_other(value, seq_len, short_len) if key.endswith("_config") and isinstance(value, dict) else value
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
    return _for_short_run(small, seq_len, short_len)


def _is_by_layer(key: str, value: object, layers: int) -> bool:
    return isinstance(value, list) and "layer" in key and len(value) == layers


def _for_short_run(config: Config, seq_len: int, short_len: int) -> Config:
    """No dropout; special tokens within the vocabulary; a window that cuts the short sequences if it cut the long."""
    small = {key: value for key, value in config.items() if key not in ("dtype", "torch_dtype")}
    vocabulary = small.get("vocab_size") or _VOCABULARY
    for key, value in small.items():
        if isinstance(value, float) and ("drop" in key or "jitter" in key):
            small[key] = 0.0
        elif key.endswith("_token_id") and value is not None:
            small[key] = [token % vocabulary for token in value] if isinstance(value, list) else value % vocabulary
        elif key in ("sliding_window", "window_size") and isinstance(value, int) and value < seq_len:
            small[key] = min(value, max(2, short_len // 4))
    return small
