from collections import Counter

import pytest
import torch

from plait.hub.download import read_config
from plait.ops import fp8
from plait.ops.linear import ColumnLinear
from tests.sweeps import sweep
from tests.train.reference import relative_error
from tests.train.runs import assert_bit_equal, make_model, read_tensors

EVERY_CUT = "--pp 2 --tp 2 --sep 2 --schedule zero-bubble"
KEEPING_CASTS = "--pp 2 --schedule zero-bubble"  # Under tp, half of the linear layers cast their inputs again.


def first_gradient(state, chosen=lambda name: True):
    return torch.cat([state[name].flatten() for name in sorted(state) if name.endswith("/exp_avg") and chosen(name)])


def slope(state, expected, chosen):
    """Rounding errs both ways, and so nearly cancels in this. A wrong scale does not."""
    ours, theirs = first_gradient(state, chosen), first_gradient(expected, chosen)
    return (ours @ theirs / (theirs @ theirs)).item()


def assert_tracks(run, reference, unit):
    """`unit` is the relative rounding error of the coarsest operand."""
    errors = {kind: error for kind, (error, _) in reference.errors(run).items()}
    assert errors["loss"] < unit / 16
    assert errors["grad_norm"] < unit / 2
    states = run.state(), reference.state
    assert relative_error(*map(first_gradient, states)) < 2 * unit
    # Clipping scales all gradients alike, so the products' are held against the others'.
    of_products, of_others = (
        slope(*states, lambda name: "_proj.weight" in name),
        slope(*states, lambda name: "_proj.weight" not in name),
    )
    assert abs(of_products / of_others - 1) < unit / 5, "the weight gradients have the wrong scale"


def test_fp8_tracks_fp32_and_saves_and_evaluates_as_bf16_does(new_run, reference, eval_data):
    flags = f"--max-steps 1 --eval-data {eval_data} --learning-rate 0 --precision"
    run, plain = new_run(f"{flags} fp8").train_here(), new_run(f"{flags} bf16").train_here()
    assert_tracks(run, reference(1), 2**-3)
    assert run.metrics[0]["loss"] != plain.metrics[0]["loss"]
    assert run.metrics[0]["eval_loss"] == plain.metrics[0]["eval_loss"]
    for part in ("model", "master_weights"):
        torch.testing.assert_close(*(read_tensors(it.checkpoint, part) for it in (run, plain)), rtol=0, atol=0)


def test_those_limits_refuse_weight_gradients_that_are_a_twentieth_too_small(new_run, reference, monkeypatch):
    add = fp8.Fp8Gradients.add_weight_gradient

    def add_less(matmuls, total, gradient, x):
        add(matmuls, total, gradient._replace(unit=0.95 * gradient.unit), x)

    monkeypatch.setattr(fp8.Fp8Gradients, "add_weight_gradient", add_less)
    with pytest.raises(AssertionError, match="wrong scale"):
        assert_tracks(new_run("--max-steps 1 --precision fp8").train_here(), reference(1), 2**-3)


def cast_to_16_bits():
    fp8.PRECISE = fp8.WIDE = torch.float16
    cast = fp8.cast.plain

    def transposing_whole_codes(*arguments):  # They are no longer single bytes.
        codes, _, unit = cast(*arguments)
        return codes, codes.T.contiguous(), unit

    fp8.cast.plain = transposing_whole_codes


@pytest.mark.parametrize("layout", ["--tp 2", KEEPING_CASTS])
def test_all_but_the_rounding_is_as_exact_as_bf16(new_run, reference, layout):
    run = new_run(f"--max-steps 1 --precision fp8 {layout}").train(hooks=[cast_to_16_bits])
    assert_tracks(run, reference(1), 2**-6)


def test_each_weight_is_cast_once_a_step(new_run, model, monkeypatch):
    casts, cast = Counter(), fp8.Cast.of

    def counting(values, dtype):
        if values.storage_offset():  # Only a view of the flat buffer is a weight.
            casts[values.data_ptr()] += 1
        return cast(values, dtype)

    monkeypatch.setattr(fp8.Cast, "of", counting)
    new_run("--max-steps 2 --precision fp8 --micro-batch-size 2").train_here()
    assert list(casts.values()) == [2] * 4 * read_config(model)["num_hidden_layers"]


def test_the_last_blocks_forward_pass_is_that_of_bf16(new_run, tmp_path):
    model = make_model(tmp_path / "model", num_hidden_layers=1)
    narrow, plain = (
        new_run(f"--max-steps 1 --precision {it}", model).train_here().metrics[0] for it in ("fp8", "bf16")
    )
    assert narrow["loss"] == pytest.approx(plain["loss"], rel=1e-6)
    assert narrow["grad_norm"] != pytest.approx(plain["grad_norm"], rel=1e-4)


def test_every_block_but_the_last_runs_forward_in_fp8(new_run, model, monkeypatch):
    kinds, forward = [], ColumnLinear.forward

    def recording(ctx, x, weight, this):
        product = forward(ctx, x, weight, this)
        kinds.append((int(weight.name.split(".")[2]), ctx.to_save[0].dtype == fp8.PRECISE))
        return product

    monkeypatch.setattr(ColumnLinear, "forward", recording)
    new_run("--max-steps 1 --precision fp8").train_here()
    last = read_config(model)["num_hidden_layers"] - 1
    assert set(kinds) == {(layer, layer != last) for layer in range(last + 1)}


def test_the_split_of_the_batch_hardly_changes_how_fp8_rounds(new_run):
    runs = (new_run(f"--max-steps 1 --precision fp8 --micro-batch-size {size}").train_here() for size in (1, 6))
    assert relative_error(*(first_gradient(run.state()) for run in runs)) < 2**-7


@pytest.mark.parametrize("layout", [KEEPING_CASTS, "--tp 2 --sep 2 --global-batch-size 2", sweep(EVERY_CUT)])
def test_resume_overlap_and_recompute_change_no_bit_in_fp8(new_run, layout):
    flags = f"--max-steps 2 --precision fp8 {layout}"
    plain = new_run(flags).train("--no-overlap")
    assert_bit_equal(plain, new_run(flags).train("--stop-at-step 1").train("--recompute"))


@pytest.mark.gpu
@pytest.mark.parametrize("flags", ["--sharding 1", "--tp 2", sweep(EVERY_CUT)])
def test_fp8_tracks_fp32_on_a_gpu(new_run, reference, flags, gpu, quick_start, no_fallback):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no fp8")
    assert_tracks(new_run(f"--device cuda --precision fp8 --max-steps 1 {flags}").train(), reference(1), 2**-3)
    assert not gpu or "aten::_scaled_mm" in gpu.seen("kernel")


def test_other_families_are_refused(new_run, tmp_path, capfd):
    assert new_run("--precision fp8", make_model(tmp_path / "model", "gpt2")).status() == 1
    assert "--precision fp8 is for the llama" in capfd.readouterr().err
