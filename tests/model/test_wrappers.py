"""The head of a text model inside a vision model is the wrapper's, and not the text model's own."""

import pytest
import torch
import transformers

from plait.model.families import read_architecture

SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = SIZES | {"num_key_value_heads": 2, "head_dim": 8, "vocab_size": 32, "initializer_range": 0.5}
VISION = SIZES | {"image_size": 8, "patch_size": 4}
CAPPED, SCALED = {"final_logit_softcapping": 0.5}, {"logits_scaling": 8.0}


@pytest.mark.parametrize(
    ("wrapper", "text"),
    [
        ("llava", CAPPED | {"model_type": "gemma2"}),
        ("llava", SCALED | {"model_type": "granite"}),
        ("llava_next", SCALED | {"model_type": "granite"}),
        ("gemma3", CAPPED | {"model_type": "gemma3_text"}),
        ("gemma4", CAPPED | {"model_type": "gemma4_text", "vocab_size_per_layer_input": 32, "global_head_dim": 8}),
    ],
)
def test_logits_are_scaled_and_capped_as_the_wrapper_does_it(wrapper, text):
    settings = {"text_config": TEXT | text, "vision_config": None if wrapper == "gemma4" else dict(VISION)}
    head = read_architecture({"model_type": wrapper, **settings}).head
    model = transformers.AutoModelForImageTextToText.from_config(transformers.CONFIG_MAPPING[wrapper](**settings))
    raw = []
    model.lm_head.register_forward_hook(lambda module, inputs, output: raw.append(output))
    logits = model(input_ids=torch.arange(3, 9)[None]).logits
    ours = raw[0] * head.scale
    torch.testing.assert_close(head.softcap * (ours / head.softcap).tanh() if head.softcap else ours, logits)


@pytest.mark.parametrize(
    ("outer", "inner", "tied"),
    [
        ({}, {"model_type": "mistral"}, False),
        ({}, {"model_type": "ministral3", "tie_word_embeddings": False}, False),
        ({}, {"model_type": "ministral3", "tie_word_embeddings": True}, True),
        ({"tie_word_embeddings": True}, {"model_type": "ministral3"}, True),
    ],
)
def test_mistral3_ties_its_head_only_if_its_config_says_so(outer, inner, tied):
    assert read_architecture({"model_type": "mistral3", "text_config": TEXT | inner, **outer}).head.tied == tied
