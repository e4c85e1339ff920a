"""ZeRO stages 2 and 3 train as stage 1 does, whatever they are combined with."""

import shlex
from functools import partial

import pytest
import torch

from plait.model.hf import loss
from plait.parallel.comm_stream import CommStream
from plait.state.stage2 import Stage2Reducer
from plait.state.stage3 import Stage3Reducer
from plait.state.unit_buffers import UnitBuffer
from tests.model.family_cases import all_cases
from tests.ranks import run_on_ranks
from tests.sweeps import sweep
from tests.train import hooks
from tests.train.reference import Reference, mean_loss
from tests.train.runs import BATCH, VOCAB, assert_bit_equal, make_model, random_rows, read_tensors, train_in_place

SUBMIT = CommStream.submit
TIMINGS = {
    "real": lambda: setattr(CommStream, "submit", SUBMIT),
    "late": hooks.lazy_collectives,
    "early": hooks.instant_collectives,
}


def train_each(commands):
    """Also fails if a view of a weight outlives its layer. That would be right, but would keep the layer in memory."""

    def take_back(buffer):
        buffer.wait()
        assert not buffer.is_viewed()

    UnitBuffer.take_back, loss.LOGITS_AT_ONCE["cpu"] = take_back, 13 * VOCAB
    for timing, words in commands:
        TIMINGS[timing]()
        train_in_place([*words, "--ddp-timeout", "60"])


def legs_of(run, legs, steps_each=1):
    ends = (f"--max-steps {len(legs) * steps_each} --stop-at-step {steps_each * (n + 1)}" for n in range(len(legs)))
    return [("real", run.words + shlex.split(f"{end} {leg}")) for end, leg in zip(ends, legs, strict=True)]


def test_legs_change_the_stage_beside_each_axis(new_run, reference, eval_data):
    legs = [
        "--sharding-stage 3 --sharding 2 --pp 2 --vpp 2 --schedule zero-bubble",
        "--sharding-stage 2 --sep 2 --dp 2 --bucket-size 30000",
        "--sharding-stage 1 --sharding 4",
        "--sharding-stage 3 --sharding 2 --tp 2 --recompute",
        "--sharding-stage 2 --sharding 2 --pp 2 --schedule zero-bubble --bucket-size 30000",
        "--sharding-stage 3 --sharding 4 --micro-batch-size 2",
    ]
    run = new_run(f"--eval-data {eval_data} --eval-steps 1")
    run_on_ranks(train_each, 4, legs_of(run, legs))
    reference(6).assert_matches(run)
    expected = mean_loss(reference(6).model, random_rows(7, seed=1)).item()
    assert run.metrics[-1]["eval_loss"] == pytest.approx(expected, rel=2e-6)


@pytest.mark.parametrize("case", [it if str(it) == "gpt_oss" else sweep(it) for it in all_cases()], ids=str)
def test_each_family(new_run, tmp_path, rows, case):
    """One rank has an empty micro-batch, in which it must still use every weight when its peer does."""
    model, ep = case.save(tmp_path / "model"), "--ep 2" * case.has_experts
    legs = [f"--sharding-stage 3 --sharding 2 --pp 2 --schedule zero-bubble {ep}"]
    legs += [f"--sharding-stage 3 --sharding 2 --sep 2 --recompute {ep}"]
    run = new_run(f"--global-batch-size 3 {case.flags}", model)
    run_on_ranks(train_each, 4, legs_of(run, legs))
    Reference(model, rows[:6], batch=3).assert_matches(run)


@pytest.mark.parametrize(
    "flags",
    [
        "--sharding-stage 3 --sharding 2 --pp 2 --schedule zero-bubble --precision bf16",
        "--sharding-stage 2 --sharding 2 --dp 2 --precision fp16",
        sweep("--sharding-stage 2 --sharding 2 --pp 2 --vpp 2 --precision bf16"),
        sweep("--sharding-stage 3 --sep 2 --dp 2 --precision bf16"),
        sweep("--sharding-stage 3 --sharding 2 --tp 2 --precision fp8"),
    ],
)
def test_overlap_changes_no_bit_however_early_or_late_collectives_act(new_run, flags):
    plain, *others = runs = [new_run(f"--max-steps 2 --bucket-size 1000 {flags}") for _ in range(3)]
    words = [[*plain.words, "--no-overlap"], runs[1].words, runs[2].words]
    run_on_ranks(train_each, 4, list(zip(TIMINGS, words, strict=True)))
    for overlapped in others:
        assert_bit_equal(plain, overlapped)


def test_with_one_micro_batch_every_stage_has_the_same_bits_in_fp8_and_in_the_ema(new_run, tmp_path):
    """With more, or with a tied weight, the later stages add up the ranks first, and so round differently."""
    model = make_model(tmp_path / "model", tie_word_embeddings=False, num_hidden_layers=3)
    flags = "--max-steps 2 --sharding 2 --micro-batch-size 3 --precision fp8 --ema-decay 0.5"
    first, *later = runs = [new_run(f"{flags} --sharding-stage {stage}", model) for stage in (1, 2, 3)]
    run_on_ranks(train_each, 2, [("real", run.words) for run in runs])
    for run in later:
        assert_bit_equal(first, run)
        torch.testing.assert_close(*(read_tensors(it.checkpoint, "ema") for it in (first, run)), rtol=0, atol=0)


OTHERS = {
    "gpt2": {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0},
    "olmoe": {"num_experts": 3, "num_experts_per_tok": 2, "hidden_size": 48, "tie_word_embeddings": False},
    "mamba": {"state_size": 4},
}


@pytest.mark.parametrize("family", ["gpt2", *map(sweep, list(OTHERS)[1:])])
def test_other_architectures_load_only_their_shares(new_run, tmp_path, rows, eval_data, family, capfd):
    """The ranks run different numbers of passes, and of slices of logits."""
    model = make_model(tmp_path / "model", family, **{"num_hidden_layers": 3} | OTHERS[family])
    legs = [
        "--sharding-stage 3 --sharding 4 --micro-batch-size 2",
        "--sharding-stage 2 --sharding 2 --dp 2",
        "--sharding-stage 3 --sharding 2 --dp 2 --recompute",
    ]
    run = new_run(f"--eval-data {eval_data} --eval-steps 1", model)
    run_on_ranks(train_each, 4, legs_of(run, legs))
    assert "the whole model" not in capfd.readouterr().out
    Reference(model, rows[: 3 * BATCH]).assert_matches(run)


@pytest.mark.sweep
def test_another_architecture_starts_from_a_checkpoints_model_files_at_every_stage(new_run, tmp_path):
    model = make_model(tmp_path / "model", "gpt2", num_hidden_layers=1, **OTHERS["gpt2"])
    checkpoint = new_run("--max-steps 1 --precision bf16", model).train_here().checkpoint
    runs = [new_run(f"--max-steps 1 --learning-rate 0 --sharding 2 --sharding-stage {it}", checkpoint) for it in (1, 2)]
    run_on_ranks(train_each, 2, [("real", run.words) for run in runs])
    torch.testing.assert_close(*(read_tensors(it.checkpoint, "model") for it in runs), rtol=0, atol=0)


def test_ranks_that_drop_different_layers_train_as_at_stage_1(new_run, tmp_path):
    sizes = {"layerdrop": 0.4, "ffn_dim": 20, "word_embed_proj_dim": 36, "num_hidden_layers": 4}
    model = make_model(tmp_path / "model", "opt", **sizes)
    flags = "--max-steps 2 --sharding 2 --adam-epsilon 1e-3"
    first, third, plain = runs = [new_run(f"{flags} --sharding-stage {it}", model) for it in (1, 3, "3 --no-overlap")]
    run_on_ranks(train_each, 2, [("real", run.words) for run in runs])
    torch.testing.assert_close(third.state(), first.state(), rtol=1e-4, atol=1e-7)
    assert_bit_equal(third, plain)


def count_collectives(words):
    """The layers that the last step's collectives began with, by kind."""
    seen = {"gather": [], "reduce": [], "late": []}

    def counted(kind, start):
        def count(reducer, unit, memory):
            if reducer.timeline.step == 2:
                seen[kind].append(reducer.buffers.map.units.index(unit))
            return start(reducer, unit, memory)

        return count

    def gathered(reducer, unit, real=Stage3Reducer.gathered):
        if reducer.timeline.step == 2 and all(it.unit is not unit for it in reducer._series["data", False].pair):
            seen["late"].append(reducer.buffers.map.units.index(unit))
        return real(reducer, unit)

    Stage3Reducer._gather, Stage3Reducer.gathered = counted("gather", Stage3Reducer._gather), gathered
    Stage2Reducer._reduce = counted("reduce", Stage2Reducer._reduce)
    train_in_place(words)
    return seen


def test_each_layer_is_gathered_ahead_and_is_reduced_once_a_micro_batch(new_run):
    run = new_run("--max-steps 2 --sharding-stage 3 --sharding 2 --pp 2 --pp-split 4 1 --schedule zero-bubble")
    first_stage, micro_batches = run_on_ranks(count_collectives, 4, run.words)[0], 3
    assert first_stage["late"] == []
    for layer in range(1, 5):
        assert first_stage["reduce"].count(layer) == micro_batches
        assert 0 < first_stage["gather"].count(layer) <= 2 * micro_batches


@pytest.mark.parametrize(("before", "after"), [(3, 1), sweep(1, 2), sweep(2, 3)])
def test_a_snapshot_in_ram_resumes_on_another_stage(new_run, reference, capfd, before, after):
    run = new_run("--max-steps 3 --sharding 2 --flash-steps 1")
    assert run.status(f"--sharding-stage {before}", [partial(hooks.misbehave, 1, 3, "SIGKILL")]) == 1
    run.train(f"--sharding-stage {after}")
    assert "resumed from step" in capfd.readouterr().out
    reference(3).assert_matches(run)


@pytest.mark.gpu
@pytest.mark.usefixtures("quick_start", "no_fallback")
@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("llama", "--sharding-stage 3 --sharding 2 --pp 2 --schedule zero-bubble"),
        sweep("llama", "--sharding-stage 2 --sharding 2 --dp 2 --flash-steps 1"),
        sweep("llama", "--sharding-stage 3 --sep 2 --pp 2 --vpp 2"),
        sweep("llama", "--sharding-stage 3 --sharding 2 --tp 2 --recompute --flash-steps 1"),
        sweep("olmoe", "--sharding-stage 3 --sharding 2"),
        sweep("gpt2", "--sharding-stage 2 --sharding 2"),
        sweep("gpt2", "--sharding-stage 3 --sharding 2 --recompute"),
        sweep("mixtral", "--sharding-stage 3 --sharding 4 --ep 2"),
        sweep("mixtral", "--sharding-stage 3 --sharding 2 --ep 2 --pp 2"),
    ],
)
def test_on_a_gpu(new_run, tmp_path, rows, family, flags):
    model = make_model(tmp_path / "model", family, **{"num_hidden_layers": 4} | OTHERS.get(family, {}))
    run = new_run(f"--device cuda --max-steps 2 --micro-batch-size 2 {flags}", model).train()
    Reference(model, rows[: 2 * BATCH]).assert_matches(run)


@pytest.mark.gpu
@pytest.mark.usefixtures("quick_start", "no_fallback")
@pytest.mark.parametrize("precision", [sweep("bf16"), sweep("fp8")])
def test_on_a_gpu_one_micro_batch_has_the_bits_of_stage_1(new_run, tmp_path, precision):
    sizes = {"hidden_size": 96, "intermediate_size": 64, "head_dim": 16, "num_hidden_layers": 3}
    model = make_model(tmp_path / "model", tie_word_embeddings=False, **sizes)
    flags = f"--device cuda --deterministic --max-steps 2 --sharding 2 --micro-batch-size 3 --precision {precision}"
    assert_bit_equal(*(new_run(f"{flags} --sharding-stage {stage}", model).train() for stage in (1, 3)))


def gather_without_waiting_for_the_last_reader():
    gather = Stage3Reducer._gather

    def too_early(reducer, unit, memory):
        stream = reducer.comm_stream._stream
        stream.wait_stream = lambda other: None
        try:
            return gather(reducer, unit, memory)
        finally:
            del stream.wait_stream

    def prefetch(reducer, series, real=Stage3Reducer._prefetch):
        Stage3Reducer._gather = too_early if all(buffer.unit for buffer in series.pair) else gather
        real(reducer, series)
        Stage3Reducer._gather = gather

    Stage3Reducer._prefetch = prefetch


def write_gradients_before_their_buffer_is_reduced():
    wait = UnitBuffer.wait
    UnitBuffer.wait = lambda buffer: buffer.pending.clear() if buffer.unit is None else wait(buffer)


@pytest.mark.usefixtures("quick_start")
@pytest.mark.parametrize(
    ("fault", "stage", "finding"),
    [
        (gather_without_waiting_for_the_last_reader, 3, "may still read"),
        sweep(write_gradients_before_their_buffer_is_reduced, 2, "may still write"),
    ],
)
def test_the_simulated_gpu_finds_a_buffer_that_is_reused_too_early(simulated_gpu, new_run, fault, stage, finding):
    flags = f"--device cuda --max-steps 2 --micro-batch-size 3 --sharding 2 --sharding-stage {stage}"
    assert new_run(flags).status(hooks=[fault]) == 1
    faults = simulated_gpu.take_faults()
    assert faults
    assert all(text.startswith("missing wait") and finding in text for text in faults), faults
