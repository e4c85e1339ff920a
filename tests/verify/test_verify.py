import os

import pytest
import torch

from plait.cli.main import main
from plait.errors import PlaitError
from plait.layout.degrees import Layout
from plait.model.families import read_architecture, resolve_config
from plait.ops import kernels
from plait.optim import adamw
from plait.train import loop
from plait.verify import check
from plait.verify.shrink import Lengths, shrink_decoder, shrink_layout
from tests.plan.models import LLAMA_70B, write_config

QWEN = {
    "model_type": "qwen2",
    "vocab_size": 151937,
    "hidden_size": 896,
    "intermediate_size": 4865,
    "num_hidden_layers": 4,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
    "pad_token_id": 151643,
    "attention_dropout": 0.1,
    "use_sliding_window": True,
    "sliding_window": 1024,
    "max_window_layers": 2,
    "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192},
    "torch_dtype": "bfloat16",
}
GEMMA = {"model_type": "gemma3_text", "num_hidden_layers": 4, "sliding_window_pattern": 2, "sliding_window": 512}
LENGTHS = Lengths(4096, 48)


@pytest.fixture
def verify(tmp_path, capfd):
    def verify(config, flags):
        status = main(["verify", *flags.split(), "--model", str(write_config(tmp_path / "model", config))])
        return status, *capfd.readouterr()

    return verify


def test_a_training_config_is_checked_on_fewer_ranks_and_nothing_of_it_is_touched(verify, tmp_path):
    config, cache = tmp_path / "job.yaml", os.environ["PLAIT_CACHE"]
    layout = "tp: 3\npp: 2\nvpp: 2\ndp: 4\nschedule: zero-bubble\nglobal_batch_size: 10\nweight_decay: 0.1"
    config.write_text(f"data: missing\noutput_dir: {tmp_path / 'run'}\nprecision: bf16\nflash_steps: 1\n{layout}")
    status, out, err = verify(QWEN, f"{config} --device cuda --max-ranks 8")
    assert (status, err) == (0, "")
    assert "dp is lowered to 1" in out
    advice = "--max-ranks 12 checks every axis.\n"
    assert "--pp 2 --tp 3 --vpp 2 (zero-bubble)" in out
    assert "--precision bf16 is not checked" in out
    assert out.endswith("Without --dp, this layout trains as transformers does in one process. " + advice)
    assert not (tmp_path / "run").exists()
    assert os.environ["PLAIT_CACHE"] == cache


def train_with_a_wrong_gradient(job):
    """One rank's part of the norms' gradients is 2% too large, which Adam would hide from the loss."""
    right = kernels.norm_backward

    def wrong(*arguments):
        *others, weight_gradient = arguments
        input_gradient = right(*others, added := torch.zeros_like(weight_gradient))
        weight_gradient += 1.02 * added
        return input_gradient

    if os.environ["RANK"] == "1":
        kernels.norm_backward = wrong
    loop.train(job)


def test_a_wrong_gradient_is_caught_and_named(verify, monkeypatch):
    monkeypatch.setattr(check, "train_quietly", train_with_a_wrong_gradient)
    status, _, err = verify(QWEN, "--sep 2")
    assert status == 1
    assert "Do not train with this layout" in err
    assert "norm.weight" in err.splitlines()[1]


def train_with_a_wrong_last_update(job):
    """No later loss or gradient could show it."""
    right, calls = adamw.AdamW.step, []

    def wrong(self, groups, *arguments):
        calls.append(None)
        right(self, groups if len(calls) == 1 else [(h._replace(weight_decay=0.0), n) for h, n in groups], *arguments)

    adamw.AdamW.step = wrong
    loop.train(job)


def test_a_wrong_update_is_caught_in_a_model_that_has_lost_layers(verify, monkeypatch):
    monkeypatch.setattr(check, "train_quietly", train_with_a_wrong_last_update)
    deep = QWEN | {"num_hidden_layers": 40, "use_sliding_window": False, "layer_types": ["full_attention"] * 40}
    status, out, err = verify(deep, "--dp 1 --weight-decay 0.1")
    assert status == 1
    assert "in 12 layers" in out
    assert {line.split()[0] for line in err.splitlines()[1:]} == {"update"}


def train_until_a_signal(job):
    loop._catch_stop_signals = lambda state: state.request_stop()
    loop.train(job)


def test_an_interrupted_check_gives_no_verdict(verify, monkeypatch):
    monkeypatch.setattr(check, "train_quietly", train_until_a_signal)
    status, out, err = verify(QWEN, "--dp 1")
    assert (status, err) == (130, "")
    assert "trains as" not in out


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "gpt2", "n_embd": 192, "n_layer": 2},
        {"model_type": "cohere2", "hidden_size": 1024, "num_hidden_layers": 8, "sliding_window": 256},
    ],
    ids=["gpt2", "cohere2"],
)
def test_other_models_are_checked_on_the_data_axes(verify, config):
    status, out, _ = verify(config, "--seq-len 512 --global-batch-size 3")
    assert status == 0
    assert "--sharding 2 on the CPU" in out


def test_a_family_whose_layers_differ_is_checked_on_the_model_axes(verify):
    status, out, err = verify(GEMMA, "--tp 2 --pp 2")
    assert (status, err) == (0, "")
    assert "in 4 layers" in out


def test_what_training_refuses_is_refused(verify):
    status, _, err = verify(QWEN, "--tp 4 --sep 4")
    assert status == 1
    assert "only 14 query heads" in err


@pytest.mark.parametrize("config", [QWEN, LLAMA_70B, GEMMA, {"model_type": "smollm3"}])
@pytest.mark.parametrize("tp", [1, 3, 8])
def test_shrinking_keeps_all_that_decides_the_splits(config, tp):
    full = read_architecture(config)
    shrunk, _ = shrink_decoder(config, [1] * len(full.layers), Layout(tp=tp), LENGTHS)
    before, after = resolve_config(config), resolve_config(shrunk)
    changed = {name for name, value in before.items() if after[name] != value}
    widths = {"vocab_size", "intermediate_size", "hidden_size", "head_dim"}
    tokens = "pad_token_id", "bos_token_id", "eos_token_id"
    assert widths <= changed <= widths | {"sliding_window", "attention_dropout", *tokens}
    assert [after[key] % tp for key in ("vocab_size", "intermediate_size")] == [
        before[key] % tp for key in ("vocab_size", "intermediate_size")
    ]
    assert (after["pad_token_id"] or 0) < after["vocab_size"]

    def windows(model):
        return [layer.parts[1].window for layer in model.layers]

    assert windows(read_architecture(shrunk)) == [window and 12 for window in windows(full)]


@pytest.mark.parametrize(
    ("counts", "expected"),
    [([80], [12]), ([41, 39], [7, 5]), ([0, 41, 39, 0], [0, 7, 5, 0]), ([4] * 20, [2] * 20), ([79, 1], [79, 1])],
)
def test_chunks_lose_layers_alike(counts, expected):
    assert shrink_decoder(LLAMA_70B, counts, Layout(), LENGTHS)[1] == expected


@pytest.mark.parametrize(("unwindowed", "expected"), [(2, [6, 6]), (9, [10, 10]), (39, [40, 40])])
def test_each_chunk_keeps_its_kinds_of_layer(unwindowed, expected):
    config = QWEN | {"num_hidden_layers": 80, "max_window_layers": unwindowed}
    assert shrink_decoder(config, [40, 40], Layout(), LENGTHS)[1] == expected


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        (Layout(dp=3, sharding=5, tp=2), (3, 5)),
        (Layout(dp=16, sharding=8, tp=4), (2, 4)),
        (Layout(sharding=64), (1, 32)),
        (Layout(dp=64), (32, 1)),
        (Layout(dp=4, sharding=4, tp=4, pp=4), (1, 2)),
    ],
)
def test_only_the_data_axes_give_way(layout, expected):
    assert shrink_layout(layout, 32) == Layout(*expected, layout.pp, layout.tp)


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        (Layout(dp=4, sharding=12, ep=6, tp=2), Layout(dp=2, sharding=6, ep=6, tp=2)),
        (Layout(sharding=64, ep=64, pp=4), Layout(sharding=8, ep=8, pp=4)),
        (Layout(sharding=8, ep=16, sep=4, pp=2), Layout(sharding=4, ep=16, sep=4, pp=2)),
    ],
)
def test_ep_gives_way_last(layout, expected):
    assert shrink_layout(layout, 32) == expected


def test_too_many_model_ranks_are_refused():
    with pytest.raises(PlaitError, match="takes 64 processes"):
        shrink_layout(Layout(tp=8, pp=8), 32)
