import copy
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import plait
from plait.snapshot.shm_directory import ShmDirectory
from tests.engine import own_loops
from tests.engine.own_loops import Awkward, delay_collectives, make_optimizer, train, train_plainly, train_step
from tests.ranks import run_on_ranks
from tests.train.reference import relative_error
from tests.train.runs import make_model, read_tensors

READS = ["reference", "data", "list", "keyword", "index", "state_dict", "deepcopy", "kept view", "compiled late"]


def saved(folder, step):
    checkpoint = folder / f"checkpoint-{step}"
    return read_tensors(checkpoint, "model") | read_tensors(checkpoint, "optimizer")


def assert_like_torch(results, folder):
    expected, weights, moments = train_plainly(len(results))
    torch.testing.assert_close(torch.tensor(results), torch.tensor(expected), rtol=1e-5, atol=0)
    tensors = saved(folder, len(results))
    assert tensors.keys() == weights.keys() | moments.keys() | {"shift", "calls"}
    for name, value in (weights | moments).items():
        assert (tensors[name] - value).norm() <= 2e-5 * value.norm(), name
    assert torch.equal(tensors["never.weight"], Awkward().never.weight)
    assert torch.equal(tensors["shift"], Awkward().shift)


def test_importing_plait_does_not_import_torch():
    code = "import plait, sys; assert 'torch' not in sys.modules; print(*plait.__all__)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == plait.__all__
    assert [getattr(plait, name).__name__ for name in plait.__all__] == ["Engine", "LiveBuffers", "PlaitError"]
    assert not hasattr(plait, "Trainer")


def test_one_process_trains_as_torch_does_and_resumes_bit_for_bit(tmp_path):
    whole = train(6, {"output_dir": tmp_path / "whole"})
    assert_like_torch(whole, tmp_path / "whole")
    assert train(3, {"output_dir": tmp_path / "legs"}) + train(6, {"output_dir": tmp_path / "legs"}) == whole
    torch.testing.assert_close(saved(tmp_path / "legs", 6), saved(tmp_path / "whole", 6), rtol=0, atol=0)
    assert saved(tmp_path / "legs", 6)["calls"] == 6 * own_loops.ROWS


def test_ranks_built_from_different_seeds_train_as_one_process_and_resume_on_any_layout(tmp_path):
    results = []
    for steps, world_size, options in ((3, 4, {"sharding": 2}), (6, 3, {"flash_steps": 1})):
        first, *others = run_on_ranks(train, world_size, steps, {"output_dir": str(tmp_path), **options})
        assert all(other == first for other in others)
        results += first
    assert_like_torch(results + train(7, {"output_dir": tmp_path}), tmp_path)


def wrapped(model):
    model.norm = checkpoint_wrapper(model.norm)
    model.rare = torch.compile(model.rare, backend="eager")
    return torch.compile(model, backend="eager", fullgraph=False)


def train_late(folder, steps, **options):
    return train(steps, {"output_dir": folder}, delayed=True, **options)


def run_two_rank_cases(folder):
    """In one job, since torch's optimizers take seconds to import. Compiling comes last: it ends gather overlap."""
    return {
        "different models": build_another_model_on_rank_1(),
        "one weight": [train_one_weight(f"{folder}/one", steps) for steps in (2, 4)],
        "reductions": count_reductions_started_in_backward(),
        "late": [train(4, {"output_dir": f"{folder}/off", "overlap": False}), train_late(f"{folder}/late", 4)],
        "reads": {way: read_after_a_step(way) for way in READS},
        "wrapped": train_late(f"{folder}/wrapped", 2) + train_late(f"{folder}/wrapped", 4, wrap=wrapped),
    }


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two-ranks")
    first, second = run_on_ranks(run_two_rank_cases, 2, str(folder))
    assert first == second
    return first | {"folder": folder}


def test_overlap_changes_no_bit_with_late_collectives_unused_weights_or_a_compiled_and_wrapped_module(two_ranks):
    (off, late), compiled, folder = two_ranks["late"], two_ranks["wrapped"], two_ranks["folder"]
    assert off == late == compiled
    for name in ("late", "wrapped"):
        torch.testing.assert_close(saved(folder / name, 4), saved(folder / "off", 4), rtol=0, atol=0)


def read_after_a_step(way):
    """Whether the gathers were left running, and whether this way of reading saw the new weights."""
    model = Awkward()
    with plait.Engine(model, make_optimizer(model)[0], bucket_size=200) as engine:
        comm_stream, weight = delay_collectives(engine), model.borrowed.weight
        view = weight.detach() if way == "kept view" else None
        train_step(engine, model)
        model.zero_grad()
        assert (weight.dtype, weight.shape, weight.device.type) == (torch.float32, (19, 19), "cpu")
        was_pending = bool(comm_stream.jobs)
        seen = {
            "reference": lambda: weight + 0,
            "data": lambda: weight.data,
            "list": lambda: torch.cat([weight]),
            "keyword": lambda: torch.add(torch.zeros(()), other=weight),
            "index": lambda: weight[:],
            "state_dict": lambda: model.state_dict()["borrowed.weight"],
            "deepcopy": lambda: copy.deepcopy(model).borrowed.weight,
            "kept view": lambda: view,
            "compiled late": lambda: torch.compile(lambda: model.borrowed.weight * 1, backend="eager")(),
        }[way]().clone()
    return [was_pending, torch.equal(seen, weight) and not torch.equal(seen, Awkward().borrowed.weight)]


def test_every_read_of_a_parameter_waits_for_its_gather(two_ranks):
    assert two_ranks["reads"] == {way: [way != "kept view", True] for way in READS}


def count_reductions_started_in_backward():
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(4)))
    with plait.Engine(model, torch.optim.AdamW(model.parameters()), bucket_size=256) as engine:
        comm_stream, counts = delay_collectives(engine), []
        for accumulate in (True, False):
            engine.backward(model(torch.ones(16)).sum(), accumulate=accumulate)
            counts.append(len(comm_stream.jobs))
        engine.step()
        return counts, len(engine._train.buffers.map.buckets)


def test_buckets_are_reduced_during_the_last_backward_pass_only(two_ranks):
    counts, buckets = two_ranks["reductions"]
    assert counts == [0, buckets]


def train_one_weight(folder, steps):
    """Rank 1 owns no state, and has no data either."""
    model = nn.Linear(1, 1, bias=False)
    nn.init.constant_(model.weight, dist.get_rank() + 1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.125, weight_decay=0)
    with plait.Engine(model, optimizer, output_dir=folder, save_steps=1) as engine:
        for _ in range(engine.step_count, steps):
            if engine.rank == 0:
                engine.backward(model(torch.ones(1)))
            engine.step()
    return model.weight.item()


def test_a_rank_that_owns_no_state_steps_saves_and_loads(two_ranks):
    assert two_ranks["one weight"] == pytest.approx([0.75, 0.5])


def train_until_killed(folder):
    own_step = own_loops.train_step

    def train_step_or_die(engine, model):
        if engine.step_count == 4 and engine.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return own_step(engine, model)

    own_loops.train_step = train_step_or_die
    train(6, {"output_dir": folder, "flash_steps": 1})


def test_a_killed_rank_costs_a_step_at_most(tmp_path):
    with pytest.raises(plait.PlaitError, match="rank 1 was killed"):
        run_on_ranks(train_until_killed, 2, str(tmp_path))
    results = train(6, {"output_dir": tmp_path})
    assert len(results) in (2, 3)
    assert_like_torch(train_plainly(6)[0][: -len(results)] + results, tmp_path)


def test_a_lone_process_that_raises_has_its_last_snapshot_on_disk_before_it_goes_on(tmp_path):
    model = nn.Linear(1, 1)
    engine = plait.Engine(model, torch.optim.AdamW(model.parameters()), output_dir=tmp_path, flash_steps=1)
    with pytest.raises(KeyError), engine:
        raise KeyError(engine.step(model(torch.ones(1))))
    assert torch.equal(saved(tmp_path, 1)["weight"], model.weight)
    shutil.rmtree(ShmDirectory.of(tmp_path).path)


def build_another_model_on_rank_1():
    model = nn.Linear(2, 2 + dist.get_rank())
    with pytest.raises(plait.PlaitError) as refusal:
        plait.Engine(model, torch.optim.AdamW(model.parameters()))
    return str(refusal.value)


def test_ranks_with_different_models_are_refused(two_ranks):
    assert "the ranks differ" in two_ranks["different models"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_low_precision_tracks_fp32_with_masters_from_before_the_cast(tmp_path, precision, device):
    results = train(8, {"output_dir": tmp_path, "precision": precision, "device": device})
    (expected, weights, moments), unit = train_plainly(8), {"bf16": 2**-8, "fp16": 2**-11}[precision]
    for ours, theirs, units in zip(torch.tensor(results).T, torch.tensor(expected).T, (1, 5), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=units * unit, atol=0)  # The losses, then the norms.
    masters, stored = read_tensors(tmp_path / "checkpoint-8", "master_weights"), saved(tmp_path, 8)
    for name, start in Awkward().named_parameters():  # One that is never used has to keep every bit.
        if start.requires_grad:
            assert relative_error(masters[name] - start, weights[name] - start) < 20 * unit, name
    for name, moment in moments.items():
        assert relative_error(stored[name], moment) < 20 * unit, name


def test_fp16_gradients_are_scaled_so_that_small_ones_survive():
    model = nn.Linear(1, 1, bias=False)
    with plait.Engine(model, torch.optim.AdamW(model.parameters()), precision="fp16") as engine:
        engine.backward(model(torch.ones(1).half()).float() * 2**-30)
        assert engine.step().grad_norm == 2**-30


def test_batch_norm_statistics_and_buffers_that_are_filled_late_resume(tmp_path):
    def start():
        model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
        model.register_buffer("late", None)
        return model, plait.Engine(model, torch.optim.AdamW(model.parameters()), output_dir=tmp_path, precision="bf16")

    model, engine = start()
    with engine:
        engine.backward(model(torch.randn(5, 3).bfloat16())[0, 0])
        model.late = torch.tensor([True, False])
        engine.step()
    resumed, engine = start()
    engine.close()
    assert model[1].running_mean.any()
    torch.testing.assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("reused", [False, True])
@pytest.mark.parametrize("kind", ["sequential", "chained", "one cycle"])
def test_a_scheduler_goes_on_where_it_was_whether_new_or_reused(tmp_path, kind, reused):
    def start():
        model, lr = nn.Linear(1, 1), torch.optim.lr_scheduler
        optimizer = torch.optim.AdamW(model.parameters())
        if kind == "one cycle":
            return model, optimizer, lr.OneCycleLR(optimizer, 0.1, total_steps=9)
        parts = [lr.LinearLR(optimizer), lr.MultiStepLR(optimizer, [1, 4])]
        chained = kind == "chained"
        return model, optimizer, lr.ChainedScheduler(parts) if chained else lr.SequentialLR(optimizer, parts, [2])

    def settings(model, optimizer, scheduler, folder, steps):
        with plait.Engine(model, optimizer, scheduler=scheduler, output_dir=tmp_path / folder) as engine:
            for _ in range(engine.step_count, steps):
                yield optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["betas"]
                engine.step()
                scheduler.step()

    first = start()
    legs = [*settings(*first, "legs", 3), *settings(*(first if reused else start()), "legs", 7)]
    assert legs == [*settings(*start(), "whole", 7)]


def test_a_parameter_that_a_later_engine_unfreezes_starts_adam_afresh(tmp_path):
    model = nn.Linear(1, 1)
    optimizer, start = torch.optim.AdamW(model.parameters(), lr=0.125, weight_decay=0), model.bias.item()
    for steps in (3, 1):
        model.bias.requires_grad_(steps == 1)
        with plait.Engine(model, optimizer, output_dir=tmp_path) as engine:
            for _ in range(steps):
                engine.backward(model(torch.ones(1)))
                engine.step()
    assert model.bias.item() == pytest.approx(start - 0.125, abs=1e-6)


def test_a_closed_engine_leaves_an_ordinary_module():
    model = Awkward()
    with plait.Engine(model, make_optimizer(model)[0]) as engine:
        train_step(engine, model)
    own_loops.row_loss(model, 0, 0).backward()
    assert model.rare.weight.grad.any()
    assert model.rare.weight.untyped_storage().nbytes() == model.rare.weight.nbytes
    assert engine.step_count == 1
    with pytest.raises(plait.PlaitError, match="closed"):
        engine.step()


def test_a_hugging_face_models_checkpoint_opens_with_from_pretrained(tmp_path):
    from transformers import AutoModelForCausalLM

    model, ids = AutoModelForCausalLM.from_pretrained(make_model(tmp_path / "model")), torch.arange(9)[None]
    with plait.Engine(model, torch.optim.AdamW(model.parameters()), output_dir=tmp_path / "run") as engine:
        engine.backward(model(ids, labels=ids).loss)
        engine.step()
    opened, report = AutoModelForCausalLM.from_pretrained(tmp_path / "run/checkpoint-1", output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(opened.state_dict(), model.state_dict(), rtol=0, atol=0)
