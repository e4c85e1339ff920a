"""peft's files: reading one of its adapters, and describing ours so that it opens them."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import xxhash

from plait.checkpoint.format.source_map import ADAPTER_CONFIG, Shapes
from plait.checkpoint.hf.pretrained import stored_tensors
from plait.config.adapter import Adapter, Matrix, Target
from plait.errors import Damage, PlaitError

PREFIX = "base_model.model."  # Of every tensor in the file.
_A, _B = ".lora_A.weight", ".lora_B.weight"
# Each makes it another method than plain LoRA, and so does any key that ends in "_config".
_VARIANTS = "use_dora use_qalora lora_bias layer_replication trainable_token_indices alora_invocation_tokens"
_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")  # Kinds of `init_lora_weights`.


def weights_digest(folder: Path) -> str:
    """Of every byte of a model's or an adapter's tensors, however its files divide them."""
    (reader, stored), digest = stored_tensors(folder), xxhash.xxh3_128()
    try:
        for key, tensor in sorted(stored.items()):
            digest.update(repr((key, tensor.dtype, tensor.shape)).encode())
            for piece in reader.pieces(tensor.file, tensor.offset, tensor.nbytes):
                digest.update(piece)
    except (Damage, OSError) as error:
        raise PlaitError(f"cannot read the weights in {folder}: {error}") from None
    return digest.hexdigest()


def read_adapter_config(folder: Path) -> dict[str, Any]:
    """It refuses what Plait would not train as peft does."""
    path = folder / ADAPTER_CONFIG
    try:
        config = dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise PlaitError(f"cannot read {path}: {error}") from None
    unknown = [key for key, it in config.items() if it and (key in _VARIANTS.split() or key.endswith("_config"))]
    allowed = {"peft_type": ("LORA",), "bias": (None, "none"), "task_type": (None, "CAUSAL_LM")}
    unknown += [key for key, values in allowed.items() if config.get(key) not in values]
    unknown += ["init_lora_weights"] * str(config.get("init_lora_weights")).startswith(_CHANGE_THE_BASE)
    unknown += ["ensure_weight_tying"] * bool(config.get("ensure_weight_tying") and config.get("modules_to_save"))
    if unknown:
        raise PlaitError(
            f"{path} has {unknown[0]} = {config.get(unknown[0])!r}, and Plait trains only plain LoRA; "
            "merge this adapter with peft, and give the result as --model"
        )
    if not (config.get("base_model_name_or_path") and isinstance(config["base_model_name_or_path"], str)):
        raise PlaitError(f"{path} names no base; set its base_model_name_or_path to that model's folder or Hub id")
    return config


def read_adapter(folder: Path, matrices: Sequence[Matrix], tensors: Collection[str]) -> Adapter:
    """As far as it has a place among the model's `matrices` and `tensors`. Its own tensors tell the targets."""
    config, shapes, targets = read_adapter_config(folder), adapter_shapes(folder), []
    factors: dict[tuple[str, int, int], int] = {}  # The rows of A, by module, outputs and inputs.
    for path in (key.removesuffix(_A) for key in shapes if key.endswith(_A)):
        if len(down := shapes[path + _A]) == len(up := shapes.get(path + _B, ())) == 2:
            factors[path.replace(".base_layer", ""), up[0], down[1]] = down[0]
    try:
        for matrix in matrices:
            if rank := factors.get((matrix.module, matrix.outputs, matrix.inputs), 0) // max(1, matrix.experts):
                patterns = (config.get("alpha_pattern") or {}).items()
                alphas = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", matrix.name))
                targets.append(Target(matrix=matrix, rank=rank, alpha=next(alphas, config.get("lora_alpha", 8))))
        saved, ends = [key for key in shapes if key in tensors], tuple(config.get("modules_to_save") or ())
        # With `save_embedding_layers` the file holds weights that peft puts into the base, where they stay frozen.
        if stray := [key for key in saved if not any(module.endswith(ends) for module in _modules([key]))]:
            raise PlaitError(
                f"the adapter in {folder} replaces its base's {stray[0]} without training it, which Plait cannot do; "
                f"add its module to modules_to_save in {ADAPTER_CONFIG}, or merge this adapter with peft"
            )
        return Adapter(
            targets=tuple(targets),
            use_rslora=config.get("use_rslora") or False,
            dropout=config.get("lora_dropout") or 0,
            modules_to_save=tuple(dict.fromkeys(key.rpartition(".")[0] for key in saved)),
        )
    except (ValueError, TypeError, AttributeError, re.error) as error:
        raise PlaitError(f"{folder / ADAPTER_CONFIG} makes no sense: {' '.join(str(error).split())}") from None


def adapter_shapes(folder: Path) -> Shapes:
    return {key.removeprefix(PREFIX): tensor.shape for key, tensor in stored_tensors(folder)[1].items()}


def adapter_config(
    adapter: Adapter, matrices: Sequence[Matrix], tensors: Collection[str], base: str, revision: str | None
) -> bytes:
    """Names are shortened only where that makes peft match nothing else."""
    (rank, alpha), _ = Counter((it.rank, it.alpha) for it in adapter.targets).most_common(1)[0]
    others = {re.escape(it.matrix.name): it for it in adapter.targets if (it.rank, it.alpha) != (rank, alpha)}
    linears, bare = ([it.matrix for it in adapter.targets if it.matrix.is_parameter == kind] for kind in (False, True))
    modules = _modules(tensors) | {name for matrix in matrices for name in matrix.former_names}
    # peft cannot load a saved module that lies inside another.
    saved = [it for it in adapter.modules_to_save if not adapter.saves(it.rpartition(".")[0])]
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": revision,
        "inference_mode": True,
        "r": rank,
        "lora_alpha": _number(alpha),
        "use_rslora": adapter.use_rslora,
        "lora_dropout": adapter.dropout,
        "bias": "none",
        "fan_in_fan_out": not bare and all(it.transposed for it in linears),
        "target_modules": _shortened((it.name for it in linears), modules, 1),
        "modules_to_save": _shortened(saved, modules, 1) or None,
        "rank_pattern": {pattern: it.rank for pattern, it in others.items()},
        "alpha_pattern": {pattern: _number(it.alpha) for pattern, it in others.items()},
    }
    parameters: Mapping[str, Any] = {"target_parameters": _shortened((it.name for it in bare), tensors, 2)}
    return json.dumps({**config, **(parameters if bare else {})}, indent=2).encode() + b"\n"


def _modules(tensors: Iterable[str]) -> set[str]:
    return {name[: dot.start()] for name in tensors for dot in re.finditer(r"\.", name)}


def _shortened(chosen: Iterable[str], among: Collection[str], parts: int) -> list[str]:
    def end(name: str) -> str:
        return ".".join(name.split(".")[-parts:])

    names = dict.fromkeys(chosen)
    ambiguous = {end(name) for name in among if name not in names}
    # A vision tower has modules of the same names, which `among` may lack.
    return list(dict.fromkeys(it if end(it) in ambiguous or "_model." in it else end(it) for it in names))


def _number(value: float) -> float:
    return int(value) if value.is_integer() else value
