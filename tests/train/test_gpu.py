"""The CUDA path gives the reference's numbers. Where there are fewer cards than ranks, the ranks share one."""

import pytest
import torch

from plait.optim.adamw import AdamW
from plait.train.state import TrainState
from tests.simulated_gpu.findings import forget_notes
from tests.sweeps import sweep
from tests.train.reference import Reference
from tests.train.runs import BATCH, OPTIMIZER, assert_bit_equal, make_model, random_rows, write_rows

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900), pytest.mark.usefixtures("quick_start", "no_fallback")]
ROUNDING = {"bf16": 2**-8, "fp16": 2**-11}
UNITS = {"loss": 1, "grad_norm": 5, "exp_avg": 10, "exp_avg_sq": 10, "update": 10}


def test_each_axis_has_parity_in_fp32_and_resumes_the_one_before(new_run, tmp_path, rows):
    model = make_model(tmp_path / "model", "qwen3", attention_bias=True, num_hidden_layers=2)
    legs = ["--sharding 1", "--dp 2", "--sharding 2 --recompute", "--pp 2", "--tp 2", "--sep 2"]
    run = new_run(f"--device cuda --micro-batch-size 3 --max-steps {2 * len(legs)}", model)
    for number, leg in enumerate(legs, 1):
        run.train(f"--stop-at-step {2 * number} {leg}")
    Reference(model, rows[: 2 * len(legs) * BATCH]).assert_matches(run)


@pytest.mark.parametrize(
    "layout",
    [
        "--pp 2 --vpp 2 --sharding 2 --micro-batch-size 2",
        sweep("--dp 2 --sharding 2"),
        sweep("--pp 2 --tp 2 --schedule zero-bubble"),
        sweep("--tp 2 --sep 2"),
        sweep("--tp 3"),
        sweep("--pp 3 --schedule zero-bubble --recompute"),
    ],
)
def test_mixed_and_uneven_layouts_have_parity_in_fp32(new_run, reference, layout):
    run = new_run(f"--device cuda --max-steps 4 {layout}")
    reference(4).assert_matches(run.train("--stop-at-step 2").train())


@pytest.fixture
def half_precision(new_run, tmp_path, monkeypatch):
    """Makes a run at sizes that the fast kernels take, and checks it against fp32."""
    # With a far smaller epsilon, Adam's first updates are signs. Rounding flips some, which would hide a real error.
    monkeypatch.setitem(OPTIMIZER, "eps", 1e-3)
    sizes = {"hidden_size": 192, "head_dim": 64, "max_position_embeddings": 256, "num_hidden_layers": 2}

    def check(precision, whole_sequences, flags, family="llama", hooks=(), **changes):
        model = make_model(tmp_path / "model", family, initializer_range=0.03, **sizes | changes)
        rows = random_rows(3 * BATCH, longest=256)
        if whole_sequences:
            ids = torch.randint(101, (3 * BATCH, 256), generator=torch.Generator().manual_seed(0)).tolist()
            rows = [{"input_ids": row, "labels": row} for row in ids]
        run = new_run(
            f"--device cuda --precision {precision} --seq-len 256", model, write_rows(tmp_path / "rows.jsonl", rows)
        )
        run.train(f"--max-steps 3 --micro-batch-size 2 {flags}", hooks)
        for kind, (error, where) in Reference(model, rows).errors(run).items():
            assert error <= UNITS[kind] * ROUNDING[precision], f"{kind} of {where}"

    return check


def forget_what_the_self_checks_ran():
    restore = TrainState.restore
    TrainState.restore = lambda state, *args: (forget_notes(), restore(state, *args))[1]


@pytest.mark.parametrize(
    ("precision", "whole_sequences", "flags"),
    [
        ("bf16", True, "--sharding 1"),
        ("bf16", False, "--sharding 2"),
        ("fp16", False, "--sharding 1 --no-cuda-graphs"),
        sweep("bf16", False, "--sharding 1"),
        sweep("bf16", True, "--sharding 2"),
        sweep("bf16", True, "--sharding 1 --no-cuda-graphs"),
        sweep("bf16", False, "--sharding 1 --no-cuda-graphs"),
        sweep("fp16", True, "--sharding 2"),
        sweep("bf16", False, "--tp 2 --sep 2"),
    ],
)
def test_the_tuned_path_tracks_fp32(half_precision, gpu, precision, whole_sequences, flags):
    half_precision(precision, whole_sequences, flags, hooks=[forget_what_the_self_checks_ran])
    if gpu:
        kernels = gpu.seen("kernel")
        assert "aten::addmm.dtype_out" in kernels
        assert gpu.seen("cudnn plan") if whole_sequences else "torch_attn::_varlen_attn_backward" in kernels
        assert ("graph replay" in kernels) == ("--no-cuda-graphs" not in flags and "--tp" not in flags)


@pytest.mark.parametrize("whole_sequences", [False, sweep(True)])
def test_gemma_with_its_wide_heads_and_windows_tracks_fp32(half_precision, whole_sequences):
    sizes = {"head_dim": 256, "sliding_window": 100, "layer_types": ["sliding_attention", "full_attention"]}
    half_precision("bf16", whole_sequences, "--sharding 1", "gemma3_text", **sizes)


def test_another_architecture_tracks_fp32(half_precision):
    half_precision("bf16", False, "--sharding 2", "cohere")


def update_a_twentieth_too_little():
    step = AdamW.step

    def slower(adamw, groups, *args):
        step(adamw, [(settings._replace(lr=0.95 * settings.lr), names) for settings, names in groups], *args)

    AdamW.step = slower


@pytest.mark.sweep
def test_those_limits_refuse_an_update_that_is_a_twentieth_too_small(half_precision):
    with pytest.raises(AssertionError, match=r"^update of"):
        half_precision("bf16", False, "--sharding 1", hooks=[update_a_twentieth_too_little])


@pytest.mark.sweep
@pytest.mark.parametrize("layout", ["--dp 2 --sharding 2", "--pp 2 --vpp 2 --sharding 2"])
def test_overlap_and_resume_change_no_bit_when_deterministic(new_run, layout):
    flags = f"--device cuda --precision bf16 --deterministic --max-steps 4 {layout}"
    assert_bit_equal(new_run(flags).train("--no-overlap"), new_run(flags).train("--stop-at-step 2").train())
