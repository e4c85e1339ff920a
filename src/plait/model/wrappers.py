"""Models that the decoder trains under another name: text models inside vision models, and Kimi K2."""

import logging
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

ALIASES = {"kimi_k2": "deepseek_v3"}  # transformers has no class under the first name.
# Each hands text to its `text_config`'s model as it is. The keys are the prefixes that `save_pretrained` gives that.
_BY_PREFIX = {
    "model.language_model.": "gemma4 qwen3_5 qwen3_5_moe deepseek_vl deepseek_vl_hybrid janus lighton_ocr minicpm_ocr "
    "minicpmv4_6 minicpmv4_7 moss_transcribe_diarize ovis2 video_llama_3",
    "language_model.model.": "gemma3 mistral3 got_ocr2 internvl llava llava_next llava_next_video "
    "llava_onevision pp_chart2table video_llava vipllava",
    "model.text_model.": "idefics2 idefics3 smolvlm",
    "model.model.": "llava_onevision1_5",
    "llm.model.": "ovis2_5",
}
WRAPPERS = {name: prefix for prefix, names in _BY_PREFIX.items() for name in names.split()}
PREFIXES = ("model.", *_BY_PREFIX, "language_model.")  # Files may have any. The decoder's own names have the first.
# A wrapper has a head of its own. For each key that changes a text model's: its neutral value, and who else heeds it.
_OF_THE_HEAD = {"final_logit_softcapping": (None, ("gemma4",)), "logits_scaling": (1.0, ("llava_next",))}


def prefix_in_class(kind: str) -> str:
    """Of the text model's tensors in the class that opens a model of that type for text."""
    if kind not in WRAPPERS or kind.startswith("qwen3_5"):
        return "model."
    return "model.text_model." if WRAPPERS[kind] == "model.text_model." else "model.language_model."


def head_beside(prefix: str) -> str:
    """The name of the head in files that keep the rest of the text model under `prefix`."""
    return f"{'' if prefix.startswith('model.') else prefix.removesuffix('model.')}lm_head.weight"


def text_config(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The config.json that the text model would have alone. For a wrapper, this imports transformers."""
    kind = stored["model_type"]
    if kind not in WRAPPERS:
        return {**stored, "model_type": ALIASES.get(kind, kind)}
    from transformers import CONFIG_MAPPING

    logging.disable(logging.ERROR)  # transformers' remarks are about its own classes.
    try:
        whole = CONFIG_MAPPING[kind].from_dict(deepcopy(dict(stored)))
    except Exception as error:  # Each class raises whatever it likes.
        raise ValueError(" ".join(str(error).split())) from None
    finally:
        logging.disable(logging.NOTSET)
    text, tied = whole.text_config.to_dict(), bool(getattr(whole, "tie_word_embeddings", False))
    if kind.startswith("qwen3_5"):  # transformers opens these as causal models by their text's config alone.
        tied = tied or text["tie_word_embeddings"]
    # Its class ties by default, for Ministral 3B's sake. The larger models' files say nothing here, and hold a head.
    if kind == "mistral3" and "tie_word_embeddings" not in stored:
        tied = text["tie_word_embeddings"]
    text |= {key: neutral for key, (neutral, heeding) in _OF_THE_HEAD.items() if key in text and kind not in heeding}
    return text | {"tie_word_embeddings": tied}
