"""Every causal language model that transformers knows, and every vision model around one, made tiny.

Each is trained both by Plait and by transformers, and is exported.

`pytest -m sweep tests/model/hf/test_architectures.py` checks them all, as is due after an upgrade of transformers.
`python -m tests.model.hf.architectures [MODEL_TYPE ...]` prints each one's result.
"""

import contextlib
import copy
import io
import itertools
import re
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
import transformers
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from plait.errors import PlaitError
from plait.model.hf.loss import LOGITS_AT_ONCE
from tests.train.exports import export, unlike_source
from tests.train.reference import Reference, load, mean_loss, relative_error, text_class
from tests.train.runs import VOCAB, Run, read_tensors, write_rows

ALL = sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES})
LAYERS, LARGEST = 4, 10_000_000
TOLERANCES = {"loss": 2e-6, "grad_norm": 2e-5, "gradient": 1e-4, "reopened": 2e-6, "bf16 loss": 2e-2, "bf16 buffers": 0}
# The most that a setting may be. The first pattern that matches its whole name counts.
LIMITS = {
    r"ngram_vocab_size_base|encoder_hash_byte_group_vocab|.*vocab_size.*": VOCAB,
    r"num_expert_group|n_input_layers|n_output_layers|n_layers_per_attn_res_block": 1,
    r".*token_(id|index)|vocab_offset": 7,
    r"num_kv_shared_layers|num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts": 2,
    r"n_recurrent_layers|n_group|topk_group|(mamba_)?n_groups": 2,
    r"first_k_dense_replace|num_dense_layers|loop_layer_index_start": 1,
    r"(n|num|.*coder|.*hidden)_(layers?|blocks)|n_\w+_layers|depth|num_layers_per_stack": LAYERS,
    r"moe_layer_end_index|loop_layer_index_end|max_window_layers": 2,
    r"mamba_d_head|mamba_head_?dim": 16,
    r"(?!d_|dim_).*heads?|num_query_groups|.*experts|zero_expert_num|split_ngram_parts": 4,
    r"qk_head_dim": 16,
    r".*head_(dim|size)|d_(head|kv|rel)|dim_head|kv_channels|.*d_state|.*state_size|.*rank|.*chunk_?size": 8,
    r"rotary_dim": 4,
    r"base_channels|latent_channels|num_embeddings|codebook_size": 32,
    r"vision_feature_layer": 1,
    r".*window(_size|_len)?|local_attention|index_topk|indexer_budget": 16,
    r"max_position_embeddings|n_positions|n_ctx|max_seq_len|max_target_positions": 64,
    r"mamba_d_ssm": 64,
    r".*(hidden|intermediate|embed|embedding|forward)_(size|dim).*|.*_dim|d_model|n_embd|d_?ff|d_inner|.*_width": 32,
    r".*(dropout|pdrop|layerdrop|jitter|drop_path).*": 0,
}
HEAD = {"head_dim": 8}
EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1}
INDEXER = {f"indexer_{key}": 4 for key in ("n_heads", "budget", "compress_ratio")}
INDEXER |= {"indexer_kv_heads": 1, "indexer_head_dim": 8}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}}
# What the limits cannot know. None drops a setting, so that the config derives it from the others.
CHANGES = {
    "bailing_hybrid": {"topk_group": 1},
    **{
        f"cohere_compass{kind}": {"rope_parameters": {"full_attention": MROPE["rope_parameters"]}}
        for kind in ("", "_text")
    },
    **dict.fromkeys(("cosmos3_edge", "ernie4_5_vl_moe", "glm46v", "glm4v", "glm_ocr", "glmga", "paddleocr_vl"), MROPE),
    **dict.fromkeys(("qwen2_5_omni_thinker", "qwen2_5_vl", "qwen2_vl"), MROPE),
    "glm4v_moe": MROPE | {"head_dim": 16},
    "hunyuan_vl": MROPE | HEAD,
    "hy_v4_vl": MROPE,
    "mistral4": {"qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "head_dim": None, "rope_parameters": None},
    "cohere": {"use_qk_norm": True},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": EXPERTS,
    "dory": {"layer_types": None},
    "dots3_note_text": {"use_dsa": False, "use_sliding_window": False, "layer_types": None},
    "dots1": EXPERTS,
    "falcon_h1": {"mamba_d_head": 16, "mamba_n_heads": 4, "mamba_d_ssm": 64},
    **{f"gemma4{kind}": {"global_head_dim": 16} for kind in ("", "_text", "_unified", "_unified_text")},
    "hunyuan_v1_dense": HEAD,
    "hunyuan_v1_moe": HEAD,
    "kolibri1_1": {
        "index_layers": None,
        "kv_source_layers": None,
        "head_dim": 16,
        "index_head_dim": 16,
        "index_num_heads": 1,
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "ministral": HEAD,
    "muse_spark": {"qk_scale_factor": 1.0},  # With its own, a tiny model's attention magnifies fp32's rounding.
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp": INDEXER,
    "qwen4_exp_text": INDEXER,
    "step3p7": {"sliding_window": 16},
    "xlm": {"causal": True},
    "xmod": {"default_language": "en_XX"},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "max_inference_chunksize": None},
    "zamba": {"attention_hidden_size": 64, "attention_head_dim": 16},
    "zamba2": {"attention_hidden_size": 64, "attention_head_dim": 16, "hybrid_layer_ids": None},
}

# What a config needs to have its towers at all.
TOWERS = {
    "chameleon": {"vocabulary_map": {"<image>": 7}},
    "gemma4": {"vision_config": {}, "audio_config": {}},
    "gemma4_unified": {"vision_config": {}, "audio_config": {}},
}


def shrink(settings):
    layers = next((settings[key] for key in ("num_hidden_layers", "num_layers", "n_layer") if key in settings), None)
    small = {}
    for key, value in settings.items():
        limit = next((limit for pattern, limit in LIMITS.items() if re.fullmatch(pattern, str(key))), None)
        if key == "per_layer_config":  # By the layers' numbers, which change.
            continue
        if isinstance(value, dict):
            value = shrink(value)
        elif isinstance(value, list | tuple) and len(value) == layers:  # Some of each kind of layer.
            kinds = [kind for at, kind in enumerate(value) if kind not in value[:at]]
            value = [shrink({key: kind})[key] for kind in itertools.islice(itertools.cycle(kinds), LAYERS)]
        elif key == "vision_feature_layer" and isinstance(value, list):
            value = [min(layer, limit) for layer in value]
        elif limit is not None and type(value) in (int, float):
            value = min(value, type(value)(limit))
        elif key == "eos_token_id":
            value = 2
        elif key in ("is_decoder", "is_encoder_decoder"):
            value = key == "is_decoder"
        small[key] = value
    return small


def tiny_config(family):
    kind = transformers.CONFIG_MAPPING[family]
    settings = shrink(kind(**TOWERS.get(family, {})).to_dict())
    text = settings.get("text_config", settings)
    for key, value in CHANGES.get(family, {}).items():
        text[key] = copy.deepcopy(value)
        if value is None:
            del text[key]
    return kind.from_dict(settings)


def whole_class(config):
    """With the model's towers, if they can be made small."""
    for kind in (transformers.AutoModelForImageTextToText, text_class(config)):
        try:
            with torch.device("meta"):
                if (size := kind.from_config(config).num_parameters()) <= LARGEST:
                    return kind
            problem = ValueError(f"it still has {size:,} parameters")
        except Exception as error:
            problem = error
    raise problem


def make_tiny(folder, family):
    """Save a model of which no weight is constant, since ones and zeros would hide one that is not loaded."""
    config = tiny_config(family)
    kind = whole_class(config)
    torch.manual_seed(0)
    model = kind.from_config(config, dtype=torch.float32)
    for tensor in model.state_dict(keep_vars=True).values():
        if tensor.is_floating_point() and (tensor.ndim == 1 or tensor.requires_grad):  # A mask has to stay one.
            tensor.data += torch.randn_like(tensor) / 20
    transformers.utils.logging.disable_progress_bar()
    model.save_pretrained(folder)
    config.save_pretrained(folder)  # Of a model that also sees or hears, the causal class saves the text's part alone.
    return folder


def differences(folder, model, reference):
    """Of two steps with a resume between them, of the reopened checkpoint, and of a bf16 step and its export."""
    rows = sample_rows()
    data, flags = write_rows(folder / "rows.jsonl", rows), "--global-batch-size 2 --micro-batch-size 2"
    run, low = (Run(folder / name, model, data, f"{flags} --bucket-size 1000000") for name in ("run", "low"))
    with mock.patch.dict(LOGITS_AT_ONCE, cpu=16 * VOCAB):  # Two slices.
        run.train_here("--stop-at-step 1")
    run.train_here("--recompute" if reference.model.supports_gradient_checkpointing else "")
    state, errors = reference.state_of(run), {}
    for kind in ("loss", "grad_norm"):
        errors[kind] = relative_error(*([step[kind] for step in it.metrics] for it in (run, reference)))
    moments = {name: moment for name, moment in reference.state.items() if name.endswith("/exp_avg")}
    # A gradient that is zero but for rounding, such as a key's bias, is judged by the others' size.
    floor = 1e-3 * max(moment.norm() for moment in moments.values())
    errors["gradient"] = max(((state[name] - it).norm() / (it.norm() + floor)).item() for name, it in moments.items())
    with torch.no_grad():
        errors["reopened"] = relative_error(mean_loss(load(run.checkpoint), rows), mean_loss(reference.model, rows))
    if found := beyond_tolerance(errors):
        return found
    try:
        low.train_here("--max-steps 1 --learning-rate 0 --precision bf16")
    except PlaitError as error:
        if unlike := unlike_source(export(low.train_here("--max-steps 1 --learning-rate 0").folder), model):
            return {"export": unlike}
        raise PlaitError(f"in bf16, though fp32 matches: {error}") from None
    if unlike := unlike_source(export(low.folder, "--dtype", "source"), model):
        return {"export": unlike}
    errors["bf16 loss"] = relative_error(low.metrics[0]["loss"], run.metrics[0]["loss"])
    saved = read_tensors(low.checkpoint, "model")
    given, buffers = read_tensors(model, "model"), load(model, torch.bfloat16).named_buffers()
    expected = {name: given.get(name, it).to(it.dtype) for name, it in buffers if name in saved}
    errors["bf16 buffers"] = sum(not torch.equal(saved[name], it) for name, it in expected.items())
    return beyond_tolerance(errors)


def beyond_tolerance(errors):
    return {kind: error for kind, error in errors.items() if not error <= TOLERANCES[kind]}


def sample_rows():
    """Each pair shares a forward pass, so its shorter row is padded."""
    ids = torch.randint(8, VOCAB, (4, 19), generator=torch.Generator().manual_seed(0)).tolist()
    ids = [row[:length] for row, length in zip(ids, (19, 15, 9, 11), strict=True)]
    return [{"input_ids": row, "labels": [-100] * 3 + row[3:]} for row in ids]


def verdict(folder, family):
    try:
        model = make_tiny(folder / "model", family)
        reference = Reference(model, sample_rows(), batch=2)
    except Exception as error:
        return f"not checked, as transformers cannot build or train it so small: {error!r:.200}"
    try:
        found = differences(folder, model, reference)
    except PlaitError as error:
        return f"refused: {error}"
    except Exception as error:
        return f"FAILS: {error!r:.300}"
    return f"DIFFERS: {found}" if found else "matches"


if __name__ == "__main__":
    transformers.utils.logging.set_verbosity_error()
    for name in sys.argv[1:] or ALL:
        with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
            print(name, verdict(Path(scratch), name), file=sys.__stdout__, flush=True)
