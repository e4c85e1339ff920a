"""LoRA and `--freeze` on the CUDA path, against the same run in fp32 on the CPU."""

import pytest

from plait.monitor.metrics import read_events
from tests.model.family_cases import Case
from tests.sweeps import sweep
from tests.train.conftest import no_fallback  # noqa: F401
from tests.train.runs import BATCH, random_rows
from tests.train.test_gpu_waits import no_other_waits  # noqa: F401
from tests.tuning.test_freeze import GPT2
from tests.tuning.test_lora import CASES, new_run

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900), pytest.mark.usefixtures("quick_start", "no_fallback")]
LORA = "--lora-r 8 --lora-alpha 32 --lora-target-modules all-linear"
QWEN = Case("qwen3", {"num_hidden_layers": 2, "hidden_size": 48, "attention_bias": True})
LIMITS = {"bf16": (2**-8, 2**-5), "fp16": (2**-11, 2**-8), "fp8": (2**-5, 2**-2)}  # Of the loss and the norm.


def assert_close_to_fp32(tmp_path, case, precision, flags, layout=None):
    """Adam's epsilon is so large that updates are no mere signs. Returns the fast paths taken."""
    model, rows = case.save(tmp_path / "model"), random_rows(4 * BATCH)
    flags = f"--max-steps 4 --seq-len 64 --micro-batch-size 3 --learning-rate 0.02 --adam-epsilon 1e-2 {flags}"
    expected = new_run(tmp_path, model, rows, flags, "cpu").train_here().metrics
    run = new_run(tmp_path, model, rows, f"{flags} --device cuda --precision {precision}")
    metrics = (run.train(layout) if layout else run.train_here()).metrics
    for kind, limit in zip(("loss", "grad_norm"), LIMITS[precision], strict=True):
        assert [it[kind] for it in metrics] == pytest.approx([it[kind] for it in expected], rel=limit)
    return next(event["paths"] for event in read_events(run.folder) if event["kind"] == "fast_paths")


@pytest.mark.parametrize(
    ("case", "precision", "flags", "paths"),
    [
        (QWEN, "bf16", LORA, {"cuda_graphs"}),
        (QWEN, "fp16", f"{LORA} --lora-dropout 0.2 --recompute", {"dropout"}),
        sweep(QWEN, "fp8", f"{LORA} --lora-modules-to-save lm_head", {"cuda_graphs", "scaled_mm"}),
        sweep(QWEN, "fp8", "--freeze embed_tokens layers.0 k_proj", {"cuda_graphs", "scaled_mm"}),
        sweep(CASES["qwen3_moe"], "bf16", LORA, {"cuda_graphs", "grouped_matmul"}),
        sweep(GPT2, "bf16", f"{LORA} --lora-dropout 0.2", {"dropout"}),
    ],
    ids=str,
)
def test_one_gpu_takes_the_fast_paths(tmp_path, case, precision, flags, paths):
    assert {"cuda_graphs", *paths} & assert_close_to_fp32(tmp_path, case, precision, flags).keys() == paths


@pytest.mark.parametrize("case", [QWEN, sweep(GPT2)], ids=str)
@pytest.mark.usefixtures("no_other_waits")
def test_dropout_makes_the_host_wait_for_nothing(tmp_path, case):
    flags = f"{LORA} --lora-dropout 0.2 --device cuda --precision bf16 --max-steps 3"
    assert (
        len(new_run(tmp_path, case.save(tmp_path / "model"), random_rows(3 * BATCH), flags).train_here().metrics) == 3
    )


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("case", "flags", "layout"),
    [
        (QWEN, f"{LORA} --lora-dropout 0.2", "--tp 2 --sharding 2"),
        (QWEN, f"{LORA} --freeze layers.0", "--pp 2 --schedule zero-bubble"),
        (CASES["qwen3_moe"], LORA, "--sharding 2 --ep 2 --recompute"),
    ],
    ids=str,
)
def test_so_do_several(tmp_path, case, flags, layout):
    assert all(assert_close_to_fp32(tmp_path, case, "bf16", flags, layout).values())
