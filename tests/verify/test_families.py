"""`plait verify` on the shapes of well-known models: experts, latent attention, hybrids and vision models."""

import os

import pytest
import torch

from plait.cli.main import main
from plait.layout.degrees import Layout, split
from plait.model.families import read_architecture
from plait.model.stages import assign_layers
from plait.state.reducer import Weight
from plait.train import loop
from plait.verify import check, ties
from plait.verify.shrink import Lengths, shrink_decoder
from tests.plan.models import write_config
from tests.verify.models import MODELS

SHALLOW = MODELS["Qwen3-30B-A3B"] | {"num_hidden_layers": 2, "num_attention_heads": 4}


def verify(tmp_path, config, flags):
    return main(["verify", *flags.split(), "--model", str(write_config(tmp_path / "model", config))])


@pytest.mark.parametrize("name", MODELS)
def test_shrinking_keeps_each_stages_kinds_of_layer_and_the_uneven_cuts(name):
    full, layout = read_architecture(MODELS[name]), Layout(sharding=3, ep=3, tp=3, pp=2)
    chunks = assign_layers(full, layout, 8192)
    config, counts = shrink_decoder(MODELS[name], list(map(len, chunks)), layout, Lengths(8192, 48))
    small = read_architecture(config)
    assert sum(spec.numel for spec in small.parameter_specs()) < 20e6

    def kinds(model, layers):
        return sorted([type(part).__name__ for part in kind.parts] for kind in {model.layers[it] for it in layers})

    for chunk, shorter in zip(chunks, assign_layers(small, layout, 48, counts), strict=True):
        assert kinds(small, shorter) == kinds(full, chunk)
    assert small.experts % 3 == full.experts % 3
    assert not full.experts or min(map(len, split(small.experts, 3))) >= 2


@pytest.mark.sweep
@pytest.mark.parametrize("name", MODELS)
def test_each_model_passes(tmp_path, name):
    experts = "--ep 2" if read_architecture(MODELS[name]).experts else ""
    assert verify(tmp_path, MODELS[name], f"--pp 2 --tp 2 --sep 2 {experts} --seq-len 8192 --global-batch-size 2") == 0


def test_a_quantized_vision_model_is_checked_by_its_text_model(tmp_path, capfd):
    config = MODELS["Qwen3.5-35B-A3B"] | {"quantization_config": MODELS["DeepSeek-V3"]["quantization_config"]}
    config["text_config"] = config["text_config"] | {"num_hidden_layers": 2, "full_attention_interval": 2}
    assert verify(tmp_path, config, "--sharding 4 --ep 4 --max-ranks 2 --global-batch-size 4") == 0
    out = capfd.readouterr().out
    assert "and so ep to 2" in out
    assert "16 of its 256 experts" in out


def train_with_one_wrong_expert(job):
    right = Weight.gradient_ready

    def wrong(weight):
        if weight.name == "model.layers.1.mlp.experts.{expert}.down_proj.weight":
            weight.gradient[-1] *= 1.02
        right(weight)

    if os.environ["RANK"] == "1":
        Weight.gradient_ready = wrong
    loop.train(job)


def test_one_experts_wrong_gradient_is_caught_and_named(tmp_path, capfd, monkeypatch):
    monkeypatch.setattr(check, "train_quietly", train_with_one_wrong_expert)
    assert verify(tmp_path, SHALLOW, "--sharding 2 --ep 2 --global-batch-size 2") == 1
    assert "gradient of model.layers.1.mlp.experts.15.down_proj.weight" in capfd.readouterr().err


def test_a_near_tie_is_found_at_the_edge_of_the_choice_and_not_in_padding():
    scores = torch.tensor([0.4, 0.3, 0.2, 0.1]).repeat(3, 3, 1)
    scores[0, 0, 0] = 0.3  # Both are chosen.
    scores[1, 1, 2] = scores[1, 2, 2] = scores[2, 2, 2] = 0.3 - 1e-7
    with ties.WatchedRouting([torch.tensor(ids) for ids in ([1, 2, 3], [4, 5, 6], [7, 8])]) as routing:
        torch.topk(scores.flatten(0, 1), 2, dim=-1)
    assert routing.near_ties() == {(4, 5, 6): 1}


def test_tokens_that_nearly_tie_are_drawn_again(tmp_path, monkeypatch):
    found, near_ties = [], ties.WatchedRouting.near_ties
    monkeypatch.setattr(ties, "_MARGIN", 1e-3)
    monkeypatch.setattr(ties.WatchedRouting, "near_ties", lambda self: found.append(near_ties(self)) or found[-1])
    assert verify(tmp_path, SHALLOW, "--dp 1 --global-batch-size 1") == 0
    assert any(found)
    assert not found[-1]
