"""The gated delta rule as a part: its cuts, its counts, its start and its GPU paths."""

import importlib.util

import numpy as np
import pytest
import torch

from plait.errors import PlaitError
from plait.layout.degrees import Layout
from plait.model import stages
from plait.model.families import read_architecture
from plait.monitor.metrics import read_events
from plait.ops.delta import fla
from plait.plan import memory
from plait.plan.traffic import traffic
from tests.model.families.hybrid import DELTA
from tests.model.family_cases import Case
from tests.plan.test_counts import AWKWARD, kept_by_a_forward_pass, on_ranks, one_step, workload
from tests.sweeps import sweep
from tests.train.exports import tensors_in
from tests.train.reference import Reference
from tests.train.runs import BATCH, Run, random_rows, write_rows
from tests.train.test_gpu_waits import forbid_other_waits

RECURRENT = DELTA | {"num_hidden_layers": 1, "layer_types": ["linear_attention"]}
# Wide enough that the tensors of indices, which the planner leaves out, are small beside the activations.
CONFIG = AWKWARD | RECURRENT | {"model_type": "qwen3_5_text", "linear_key_head_dim": 32, "linear_value_head_dim": 48}


def new_run(tmp_path, rows, flags, **changes):
    model = Case("qwen3_5_text", RECURRENT).save(tmp_path / "model", **changes)
    return model, Run(tmp_path / "run", model, write_rows(tmp_path / "rows.jsonl", rows), flags)


@pytest.mark.parametrize("layout", ["--tp 2 --sep 2", sweep("--sep 5"), sweep("--tp 5 --recompute")])
def test_documents_of_several_chunks_lose_no_state_at_a_cut(tmp_path, layout):
    rows = random_rows(BATCH, longest=200)
    changes = {"max_position_embeddings": 256}
    model, run = new_run(tmp_path, rows, "--seq-len 200 --max-steps 1 --micro-batch-size 2", **changes)
    Reference(model, rows).assert_matches(run.train(layout))


def counts(described):
    return one_step(described), kept_by_a_forward_pass(described)


@pytest.mark.parametrize(
    "work",
    [
        workload(Layout(tp=2, sep=2), CONFIG, seq_len=60, micro_batch_size=8),
        sweep(workload(Layout(), CONFIG, seq_len=100, micro_batch_size=11, precision="fp32")),
        sweep(workload(Layout(tp=4), CONFIG, seq_len=60, micro_batch_size=8)),
    ],
    ids=lambda work: work.layout.flags(),
)
def test_the_planner_counts_what_ranks_hold_and_send(work):
    for rank, (step, saved) in enumerate(on_ranks(counts, work)):
        assert step == [memory.memory(work, rank).buffers, list(traffic(work, rank))]
        assert memory.Activations(work, rank).saved(0) == pytest.approx(saved, rel=0.03)


def test_from_scratch_the_rates_of_decay_are_uniform_up_to_16(tmp_path):
    flags = "--max-steps 1 --global-batch-size 1 --learning-rate 0 --from-scratch"
    _, run = new_run(tmp_path, random_rows(1), flags, linear_num_value_heads=400, linear_value_head_dim=2)
    rates = tensors_in(run.train_here().checkpoint)["model.layers.0.linear_attn.A_log"].exp().sort().values
    assert rates[0] >= 0.01
    assert np.allclose(rates, np.linspace(0, 16, 400), rtol=0, atol=1.6)


@pytest.mark.parametrize(
    "setting",
    [
        {"linear_num_value_heads": 5},
        {"linear_conv_kernel_dim": 0},
        {"hidden_act": "gelu"},
        {"layer_types": ["sliding_attention"]},
    ],
    ids=str,
)
def test_what_it_cannot_honour_is_named(setting):
    with pytest.raises(PlaitError, match=next(iter(setting))):
        read_architecture(CONFIG | setting)


def test_every_rank_needs_a_value_head():
    with pytest.raises(PlaitError, match=r"only 6 value heads.*--sharding 2"):
        stages.check_layout(read_architecture(CONFIG), Layout(tp=4, sep=2))


def missing_package():
    raise ModuleNotFoundError("No module named 'fla'")


@pytest.mark.gpu
@pytest.mark.timeout(900)
@pytest.mark.usefixtures("quick_start")
@pytest.mark.parametrize(
    ("flags", "is_installed", "takes_kernels"),
    [
        ("--precision bf16", True, True),
        ("--precision bf16", False, False),
        sweep("--precision fp16 --recompute", True, True),
        sweep("--precision bf16 --deterministic", True, False),
        sweep("--precision fp32", True, False),
    ],
)
def test_a_gpu_trains_with_or_without_the_package_and_never_waits(
    tmp_path, gpu, monkeypatch, capfd, flags, is_installed, takes_kernels
):
    if takes_kernels and not (gpu or importlib.util.find_spec("fla")):
        pytest.skip("flash-linear-attention is not installed")
    if not is_installed:
        monkeypatch.setattr(fla, "import_kernels", missing_package)
    monkeypatch.setenv("PLAIT_CACHE", str(tmp_path / "cache"))  # So that no earlier self-check is remembered.
    forbid_other_waits(monkeypatch.setattr)
    rows = random_rows(3 * BATCH)
    sizes = {} if gpu else {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    model, run = new_run(tmp_path, rows, f"--max-steps 3 --micro-batch-size {BATCH} --device cuda {flags}", **sizes)
    try:
        run.train_here()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    (taken,) = (event["paths"] for event in read_events(run.folder) if event["kind"] == "fast_paths")
    assert taken.get(fla.FLA, False) == takes_kernels
    if gpu:
        assert ("fla.chunk_gated_delta_rule" in gpu.seen("kernel")) == takes_kernels
    assert ("pip install 'fla-core" in capfd.readouterr().out) != is_installed
    for got, expected in zip(run.metrics, Reference(model, rows).metrics, strict=True):
        assert got["loss"] == pytest.approx(expected["loss"], rel=2**-8)
        assert got["grad_norm"] == pytest.approx(expected["grad_norm"], rel=2**-5)


@pytest.mark.gpu
@pytest.mark.sweep
@pytest.mark.timeout(900)
@pytest.mark.usefixtures("quick_start")
def test_so_do_gpus_that_cut_its_heads_unevenly(tmp_path):
    rows = random_rows(3 * BATCH)
    model, run = new_run(tmp_path, rows, "--max-steps 3 --device cuda --precision bf16 --tp 2 --sep 2")
    run.train(hooks=[forbid_other_waits])
    for got, expected in zip(run.metrics, Reference(model, rows).metrics, strict=True):
        assert got["grad_norm"] == pytest.approx(expected["grad_norm"], rel=2**-5)
