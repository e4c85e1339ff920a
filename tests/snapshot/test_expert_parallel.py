"""Snapshots, live buffers, the EMA and compression under --ep."""

from functools import partial

import pytest
import torch

from plait.cli.main import main
from plait.snapshot import live_server
from plait.snapshot.live import LiveBuffers
from tests.model.families.experts import GROUPED
from tests.model.family_cases import Case
from tests.ranks import run_on_ranks
from tests.snapshot.toy import Toy, toy_plan, whole
from tests.sweeps import sweep
from tests.train import hooks
from tests.train.exports import tensors_in
from tests.train.runs import BATCH, Run, assert_bit_equal, random_rows, read_tensors, write_rows
from tests.train.test_self_checks import plant_in_nccl_of_rank_1


class ExpertToy(Toy):
    def _plan(self, layout):
        return toy_plan(layout, experts=3)


def crash_and_resume(folder, layouts):
    """A toy checks every element that it resumes."""
    notices = []
    for layout in layouts:
        toy = ExpertToy(folder, layout, flash_steps=1)
        notices.append(toy.notices[:1])
        toy.train(toy.step + 2).crash()
        toy.mesh.close()
    return notices


def test_a_snapshot_resumes_on_any_ep(run):
    layouts = [{"sharding": 2, "dp": 2, "ep": ep} for ep in (4, 4, 2, 1)]
    assert run_on_ranks(crash_and_resume, 4, str(run), layouts)[0][1:] == [
        ["loaded the snapshot of step 2 from RAM"],
        ["the snapshot of step 4 has another layout, so it goes to disk first"],
        ["the snapshot of step 6 has another layout, so it goes to disk first"],
    ]


def read_live(folder):
    with ExpertToy(folder, {"sharding": 4, "ep": 2}) as toy:
        state = toy.buffers.state.flatten()
        table = {
            e.name: state[e.start : e.stop].tolist() for e in live_server.table(toy.buffers) if e.buffer == "state"
        }
        toy.mesh.control.all_reduce(torch.ones(1))
        with LiveBuffers(folder) as live:
            held = {name.split(".")[2] for name in live.views(toy.mesh.rank) if name.startswith("0.experts")}
        toy.mesh.control.all_reduce(torch.ones(1))
        return table, sorted(held)


def test_live_buffers_name_each_ranks_experts(run):
    (tables, held), plan = zip(*run_on_ranks(read_live, 4, str(run)), strict=True), toy_plan(experts=3)
    assert held == (["0"], ["1", "2"]) * 2
    for name in plan.tensors.keys() - plan.frozen:
        found = sorted(value for table in tables for value in table.get(f"{name}/exp_avg", []))
        assert found == whole(plan, name, 1, 0).flatten().tolist()


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    model = Case("glm4_moe", GROUPED).save(folder / "model")
    return model, write_rows(folder / "rows.jsonl", random_rows(4 * BATCH)), "--router-bias-update-rate 0.02"


def test_a_killed_run_goes_on_from_its_snapshot_with_its_biases_and_its_ema(run, inputs):
    flags = "--max-steps 4 --sharding 2 --ep 2 --precision bf16 --ema-decay 0.5"
    killed = Run(run, *inputs).train(
        f"{flags} --flash-steps 1 --max-restarts 1", [partial(hooks.misbehave, 1, 3, "SIGKILL", run.with_name("once"))]
    )
    unbroken = Run(run.with_name("unbroken"), *inputs).train(f"{flags} --save-steps 1")
    assert_bit_equal(killed, unbroken)
    assert main(["checkpoint", "export", str(run), str(run.with_name("ema")), "--ema", "--dtype", "fp32"]) == 0
    average, exported = tensors_in(inputs[0]), tensors_in(run.with_name("ema"))
    for step in range(1, 5):
        masters = read_tensors(unbroken.folder / f"checkpoint-{step}", "master_weights")
        average = {name: (average[name] + masters[name]) / 2 for name in masters}
    biases = {name: it for name, it in read_tensors(unbroken.checkpoint, "model").items() if name not in average}
    assert len(biases) == 3
    assert not any(torch.equal(bias, tensors_in(inputs[0])[name]) for name, bias in biases.items())
    torch.testing.assert_close(exported, average | biases, rtol=1e-6, atol=1e-7)


@pytest.mark.sweep
def test_compressed_moments_resume_on_another_ep(run, inputs):
    start = Run(run, *inputs).train("--max-steps 3 --stop-at-step 1 --sharding 3 --ep 3 --compress int8")
    start.train("--max-steps 3 --sharding 2 --ep 2 --compress int8")
    alone = Run(run.with_name("alone"), *inputs).train_here("--max-steps 3 --stop-at-step 1 --compress int8")
    alone.train_here("--max-steps 3 --compress int8")
    assert [it["loss"] for it in start.metrics] == pytest.approx([it["loss"] for it in alone.metrics], rel=1e-5)


@pytest.mark.gpu
@pytest.mark.timeout(900)
@pytest.mark.usefixtures("quick_start")
@pytest.mark.parametrize(
    ("flags", "faults"),
    [
        sweep("--pp 2 --vpp 2 --dp 2 --sharding 2 --ep 2 --schedule zero-bubble --recompute --flash-steps 1", []),
        sweep("--dp 4 --ep 2", []),
        sweep("--sharding 4 --ep 2", [plant_in_nccl_of_rank_1]),
    ],
    ids=["pipeline", "dp", "without-nccl"],
)
def test_the_exchange_and_the_reductions_keep_one_order_on_gpus(run, inputs, monkeypatch, flags, faults):
    monkeypatch.setenv("PLANTED", "raises")
    common = "--max-steps 2 --eval-share 0.1"
    on_gpus = Run(run, *inputs).train(f"{common} --device cuda {flags}", faults)
    alone = Run(run.with_name("alone"), *inputs).train_here(common)
    for key in ("loss", "grad_norm", "eval_loss"):
        ours, theirs = ([record[key] for record in it.metrics if key in record] for it in (on_gpus, alone))
        assert ours == pytest.approx(theirs, rel=1e-4)
