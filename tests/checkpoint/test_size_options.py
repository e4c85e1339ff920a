"""Smaller checkpoints: what each option stores, and what comes back from it."""

import itertools
import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from plait.checkpoint.format import compress
from plait.checkpoint.format.manifest import GROUP
from plait.checkpoint.loading.dither import dither
from plait.config.checkpoint import SaveSettings
from plait.errors import PlaitError
from plait.layout.degrees import Layout
from plait.state.owned import held, whole
from tests.checkpoint.states import assert_holds, items_of, names, read_part, resume, save, small_plan, truth
from tests.layout.plans import indices, make_plan

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
OPTIONS = [
    {},
    {"compress": "int8"},
    {"compress": "int4", "save_master_weights": False},
    {"save_master_weights": False},
    {"save_model_weights": False},
    {"save_only_model": True},
    {"save_only_model": True, "save_model_weights": False},
]


def round_trip(values, encoding):
    return compress.decode(compress.encode(values, encoding), encoding)[: len(values)]


def expected_after(plan, dtype, settings):
    values = truth(plan, 1, dtype)
    keeps_masters = not settings.save_model_weights or (settings.save_master_weights and not settings.save_only_model)
    for name, spec in plan.tensors.items():
        if not keeps_masters:
            values["master"][name] = values["master"][name].to(dtype).float()
        for row, grid in (("exp_avg", "sqrt"), ("exp_avg_sq", "log")):
            if settings.save_only_model:
                values[row][name] = torch.zeros(spec.numel)
            elif settings.compress and len(spec.shape) > 1:
                values[row][name] = round_trip(values[row][name], grid + settings.compress[-1])
    lossy = settings.save_only_model or settings.compress or not (keeps_masters or dtype == torch.float32)
    return values, bool(lossy)


@pytest.mark.parametrize("flags", OPTIONS, ids=lambda flags: ",".join(flags) or "full")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_option_reshards_into_every_precision_and_says_if_lossy(tmp_path, dtype, flags):
    settings, other = SaveSettings(**flags), small_plan(tp=3)
    save(tmp_path, 1, small_plan(sharding=2, pp=2), dtype=dtype, **flags)
    values, lossy = expected_after(other, dtype, settings)
    for rank, new_dtype in enumerate(DTYPES):
        _, owned, messages = resume(tmp_path, other, rank=rank, dtype=new_dtype)
        if new_dtype == dtype and not settings.save_master_weights:
            owned.rows["master"].copy_(owned.rows["master"].to(dtype))  # They were drawn anew; see below.
        assert_holds(owned, values)
        assert ["lossy" in message for message in messages] == [True] * lossy
    checkpoint, stored = tmp_path / "checkpoint-1", dtype if settings.save_model_weights else torch.float32
    assert {tensor.dtype for tensor in read_part(checkpoint, "model").values()} == {stored}
    assert f"torch.{json.loads((checkpoint / 'config.json').read_text())['dtype']}" == str(stored)
    has_masters = stored != torch.float32 and settings.save_master_weights and not settings.save_only_model
    assert any(name.startswith("master_weights") for name in names(checkpoint)) == has_masters
    assert any(name.startswith("optimizer") for name in names(checkpoint)) != settings.save_only_model


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_dropped_masters_come_back_alike_on_every_layout(tmp_path, dtype):
    save(tmp_path, 1, dtype=dtype, save_master_weights=False)
    alone, values = resume(tmp_path, dtype=dtype)[1], truth(small_plan(), 1, dtype)
    for extent in alone.extents:
        values["master"][extent.name][indices(extent)] = masters = held(alone.rows["master"], extent)
        assert not torch.equal(masters, masters.to(dtype).float())
    for rank in range(6):
        assert_holds(resume(tmp_path, small_plan(tp=3, sharding=2), rank=rank, dtype=dtype)[1], values)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_redrawn_masters_keep_their_weights_and_pass_small_updates_on(dtype):
    every = torch.arange(-(1 << 15), 1 << 15).short().view(dtype)
    weights = torch.cat([every[~every.isnan()], torch.full((300_000,), 1.5, dtype=dtype)])
    masters = weights.float()
    dither(masters, whole("weights", len(masters)), dtype, step=7)
    assert torch.equal(masters.to(dtype).view(torch.int16), weights.view(torch.int16))
    for update in (0.1 * torch.finfo(dtype).eps, -0.3 * torch.finfo(dtype).eps):
        moved = (masters[-300_000:] + update).to(dtype).double().mean() - 1.5
        assert moved == pytest.approx(update, rel=0.02)


def test_dropping_both_kinds_of_weights_is_refused():
    with pytest.raises(PlaitError, match="would save no weights"):
        SaveSettings.parse({"save_master_weights": False, "save_model_weights": False})


def test_int4_without_masters_is_77_percent_smaller(tmp_path):
    plan, sizes = make_plan(Layout(), hidden=256, vocab=2048, layers=2), []
    for number, flags in enumerate([{}, {"compress": "int4", "save_master_weights": False}]):
        save(tmp_path / str(number), 1, plan, **flags)
        sizes.append(sum(path.stat().st_size for path in (tmp_path / str(number)).rglob("*") if path.is_file()))
        assert sizes[-1] > sum(item.entry.nbytes for item in items_of(plan, **flags))
    assert sizes[1] <= 0.23 * sizes[0]


def test_an_ema_is_optional_on_both_sides(tmp_path):
    save(tmp_path / "with", 1, ema=True)
    assert_holds(resume(tmp_path / "with")[1], values := truth(small_plan(), 1))
    save(tmp_path / "without", 1)
    _, owned, (message,) = resume(tmp_path / "without", ema=True)
    assert "has no EMA" in message
    assert_holds(owned, values | {"ema": values["master"]})


def test_a_tensor_may_thaw_or_freeze_between_runs(tmp_path):
    frozen, thawed = small_plan(), make_plan(Layout(), layers=2)
    save(tmp_path / "frozen", 1, frozen)
    _, owned, (message,) = resume(tmp_path / "frozen", thawed)
    values = truth(frozen, 1)
    for row, name in itertools.product(("exp_avg", "exp_avg_sq"), frozen.frozen):
        values[row][name].zero_()
    assert_holds(owned, values)
    assert "0.out, were frozen then" in message
    save(tmp_path / "thawed", 1, thawed)
    assert_holds(resume(tmp_path / "thawed", frozen)[1], truth(thawed, 1))


@given(st.integers(1, 4 * GROUP), st.integers(-90, 60), st.integers(0, 20), st.sampled_from([4, 8]))
def test_second_moments_keep_their_relative_size_and_their_zeros(count, exponent, octaves, bits):
    generator = torch.Generator().manual_seed(count)
    values = 2.0 ** (exponent - octaves * torch.rand(count, generator=generator))
    values[torch.rand(count, generator=generator) < 0.1] = 0
    back = round_trip(values, f"log{bits}")
    assert torch.equal(back == 0, values == 0)
    half_step, bf16_rounding = octaves / (2**bits - 2) / 2, 0.01
    assert ((back[values > 0] / values[values > 0]).log2().abs() <= half_step + bf16_rounding).all()


@given(st.integers(1, 4 * GROUP), st.integers(-90, 60), st.sampled_from([4, 8]))
def test_first_moments_keep_their_sign_and_never_grow_much(count, exponent, bits):
    values = torch.randn(count, generator=torch.Generator().manual_seed(count)) ** 3 * 2.0**exponent
    back = round_trip(values, f"sqrt{bits}")
    assert (back.sign() * values.sign() >= 0).all()
    assert (back.abs() <= 4.001 * values.abs()).all()
    assert ((back - values).abs() <= values.abs().max() * (1 / (2 ** (bits - 1) - 1) + 2**-8)).all()


@pytest.mark.parametrize("encoding", ["sqrt4", "sqrt8", "log4", "log8"])
def test_the_extremes_of_fp32_stay_finite(encoding):
    assert not round_trip(torch.zeros(GROUP), encoding).any()
    for pair in itertools.combinations_with_replacement([0, 1e-45, 1e-38, 1, torch.finfo(torch.float32).max], 2):
        back = round_trip(torch.tensor(pair, dtype=torch.float32), encoding)
        assert back.isfinite().all()
        assert encoding.startswith("sqrt") or (back >= 0.4 * torch.tensor(pair)).all()
