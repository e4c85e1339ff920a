"""cuDNN's attention takes about a second to plan each new shape, so a run must show it only a few."""

import shutil

import pytest

from tests.data.fixtures import VOCAB_SIZE, write_model
from tests.train.chats import write_chats
from tests.train.runs import make_model

pytestmark = [pytest.mark.sweep, pytest.mark.timeout(1800), pytest.mark.usefixtures("quick_start", "no_fallback")]
SIZES = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}


@pytest.mark.parametrize(
    ("family", "config", "flags"),
    [
        ("llama", {}, "--cuda-graphs"),
        ("llama", {}, "--no-cuda-graphs"),
        ("llama", {"attention_dropout": 0.1}, ""),
        ("starcoder2", {}, ""),
    ],
)
def test_200_steps_of_packed_chats_show_cudnn_at_most_16_shapes(
    simulated_gpu, new_run, tmp_path, family, config, flags
):
    model = write_model(tmp_path / "model")
    weights = make_model(
        tmp_path / "weights", family, vocab_size=VOCAB_SIZE, max_position_embeddings=512, **SIZES | config
    )
    shutil.copytree(weights, model, dirs_exist_ok=True)
    run = new_run("--device cuda --precision bf16 --packing --shuffle", model, write_chats(tmp_path / "chats.jsonl"))
    run.train_here(f"--max-steps 200 --seq-len 512 --global-batch-size 2 --micro-batch-size 2 {flags}")
    assert len(run.metrics) == 200
    assert simulated_gpu.seen("attention") or "torch_attn::_varlen_attn" in simulated_gpu.seen("kernel")
    print(f"{len(simulated_gpu.seen('cudnn plan'))} shapes")
    assert len(simulated_gpu.seen("cudnn plan")) <= 16
