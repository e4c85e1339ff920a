import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from plait.errors import PlaitError
from plait.snapshot import live as live_module
from plait.snapshot import live_server
from plait.snapshot.channel import Channel
from plait.snapshot.live import LiveBuffers
from plait.state.ipc import allocate_shareable, export_handle, open_handle
from tests.ranks import run_on_ranks
from tests.snapshot import toy as toys
from tests.snapshot.toy import Toy, toy_plan, until, whole


def train_until_told(folder, layout, device="cpu"):
    toy = Toy(folder, layout, device=device)
    toy.mesh.control.all_reduce(torch.ones(1))
    Path(folder, "started").touch()
    while not toy.mesh.control.all_reduce(torch.tensor([int(Path(folder, "stop").exists())])):
        toy.train(toy.step + 1)
    toy.manager.abandon()


@contextlib.contextmanager
def job(run, layout, world_size, device="cpu", train=train_until_told):
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(run_on_ranks, train, world_size, str(run), layout, device)
        try:
            until(lambda: (run / "started").exists() or running.done())
            yield
        finally:
            (run / "stop").touch()
            running.result()


def assert_reads_whole_steps(run, frozen=True):
    plan, steps = toy_plan(frozen=frozen), []
    with LiveBuffers(run) as live:
        for _ in range(5):
            with live.paused() as step:
                weights = live.weights()
            steps.append(step)
            for name in plan.tensors:
                assert torch.equal(weights[name], whole(plan, name, 0, step)), name
    assert steps == sorted(set(steps))  # An eager reader cannot starve the job.


def test_a_reader_sees_one_whole_step_of_all_ranks(run):
    with job(run, {"pp": 2, "tp": 2}, 4):
        assert_reads_whole_steps(run)


def train_at_stage_3(folder, layout, device):
    plan = replace(toy_plan(layout), sharding_stage=3)
    toys.toy_plan = lambda _: plan
    train_until_told(folder, layout, device)


def test_a_reader_gets_whole_weights_though_no_rank_holds_them(run):
    with job(run, {"sharding": 2}, 2, train=train_at_stage_3):
        assert_reads_whole_steps(run)


def train_and_speak_version_1(folder, layout, device):
    """That sent no extents. Its buckets knew nothing of layers, and its frozen weights lay as today's do unsharded."""

    def send_as_then(channel, kind, **fields):
        if kind == "buffers":
            del fields["extents"]
            fields["version"] = 1
        send(channel, kind, **fields)

    plan, send = toy_plan(layout, frozen="sharding" not in layout), Channel.send
    toys.toy_plan = lambda _: replace(plan, parameters=tuple(replace(it, layer=None) for it in plan.parameters))
    Channel.send = send_as_then
    train_until_told(folder, layout, device)


@pytest.mark.parametrize("axis", ["sharding", "pp"])
def test_a_reader_understands_a_job_that_was_started_before_an_upgrade(run, axis):
    with job(run, {axis: 2}, 2, train=train_and_speak_version_1):
        assert_reads_whole_steps(run, frozen=axis != "sharding")


def test_views_are_the_jobs_own_memory_by_name(run):
    with Toy(run, dtype="bfloat16") as toy, LiveBuffers(run) as live:
        views = live.views(0)
        toy.train(2)
        for row, name in enumerate(("master", "exp_avg", "exp_avg_sq")):
            assert torch.equal(views[f"1.k/{name}"], whole(toy.plan, "1.k", row, 2).flatten())
        assert torch.equal(views["0.out"], whole(toy.plan, "0.out", 0, 2).bfloat16())
        assert "0.out/master" not in views
        entry = next(entry for entry in live.table(0) if entry.name == "1.k/exp_avg")
        copy = live.to_host(0, entry.buffer, entry.start, entry.stop)
        toy.train(3)
        assert torch.equal(copy, whole(toy.plan, "1.k", 1, 2).flatten())
        assert torch.equal(live.to_host(0, "state"), toy.buffers.state.flatten())


def state_table(folder):
    with Toy(folder, {"sharding": 3}) as toy:
        state = toy.buffers.state.flatten()
        return {e.name: state[e.start : e.stop].tolist() for e in live_server.table(toy.buffers) if e.buffer == "state"}


def test_the_tables_of_shards_cover_each_tensor_once(run):
    tables, plan = run_on_ranks(state_table, 3, str(run)), toy_plan()
    for name in set(plan.tensors) - plan.frozen:
        found = sorted(value for table in tables for value in table.get(f"{name}/exp_avg", []))
        assert found == whole(plan, name, 1, 0).flatten().tolist()


def test_a_reader_that_outstays_the_pause_is_told_and_the_job_goes_on(run):
    def dawdle():
        with live.paused():
            until(lambda: toy.notices)

    with Toy(run, timeout=0.2) as toy, LiveBuffers(run) as live, ThreadPoolExecutor(1) as pool:
        reading = pool.submit(dawdle)
        until(lambda: toy.train(toy.step + 1).notices)
        with pytest.raises(PlaitError, match="may mix steps"):
            reading.result()


def test_a_reader_that_vanishes_frees_the_job_at_once(run):
    def vanish():
        with contextlib.suppress(PlaitError), live.paused():
            live.close()

    with Toy(run) as toy, LiveBuffers(run) as live:
        reader = threading.Thread(target=vanish)
        reader.start()
        until(lambda: toy.train(toy.step + 1) and not reader.is_alive())
        assert toy.notices == []


def test_a_reader_waits_neither_for_a_missing_nor_a_stuck_nor_an_ended_job(run):
    with pytest.raises(PlaitError, match="no job of yours"):
        LiveBuffers(run)
    with Toy(run):
        impatient, patient = LiveBuffers(run), LiveBuffers(run)
        impatient._timeout = 0.1
        with pytest.raises(PlaitError, match="did not reach a step boundary"):
            impatient.weights()
    with patient, pytest.raises(PlaitError, match="ended"):
        patient.weights()


@pytest.mark.parametrize("side", [live_server, live_module], ids=["job", "reader"])
def test_handles_pass_only_between_processes_of_one_user(run, monkeypatch, side):
    monkeypatch.setattr(side, "is_same_user", lambda connection: False)
    with Toy(run), pytest.raises(PlaitError, match=r"has ended|another user"):
        LiveBuffers(run)


def test_a_reader_is_told_that_the_system_cannot_share_memory(run, monkeypatch):
    monkeypatch.setattr("plait.state.ipc._anonymous_file", lambda: -1)
    toy = Toy(run)
    with pytest.raises(PlaitError, match=r"rank 0 .* cannot share anonymous memory"):
        LiveBuffers(run)
    toy.manager.abandon()


def test_a_reader_that_connects_as_the_job_ends_is_told_so(run, monkeypatch):
    toy, introduce = Toy(run), live_server.LiveServer._introduce

    def end_first(self, reader):
        toy.manager.abandon()
        introduce(self, reader)

    monkeypatch.setattr(live_server.LiveServer, "_introduce", end_first)
    with pytest.raises(PlaitError, match=r"rank 0 .* it has ended"):
        LiveBuffers(run)


@pytest.mark.parametrize("size", [0, 5])
def test_a_handle_is_plain_data(size):
    buffer = allocate_shareable(size, torch.bfloat16, torch.device("cpu"))
    opened = open_handle(json.loads(json.dumps(export_handle(buffer))))
    buffer += 3
    assert opened.tolist() == [3] * size


@pytest.mark.gpu
def test_a_reader_maps_a_gpu_job(run):
    with job(run, None, 1, "cuda"):
        assert_reads_whole_steps(run)
        with LiveBuffers(run) as live:
            assert live.views(0)["embed"].is_cuda
            assert live.to_host(0, "state", 3, 99).is_pinned()


def test_cpu_buffers_are_shared_on_a_python_without_memfd_create(monkeypatch):
    monkeypatch.delattr("os.memfd_create", raising=False)
    buffer = allocate_shareable(5, torch.float32, torch.device("cpu"))
    mapped = open_handle(export_handle(buffer))
    buffer += 3
    assert mapped.tolist() == [3] * 5


def test_a_buffer_is_allocated_where_proc_numbers_the_processes_otherwise(monkeypatch):
    """As in a PID namespace that has the host's /proc. Only another process needs this one's number."""
    monkeypatch.setattr("os.getpid", lambda: 1 << 30)
    buffer = allocate_shareable(5, torch.float32, torch.device("cpu"))
    assert buffer.tolist() == [0.0] * 5
    with pytest.raises(FileNotFoundError):
        open_handle(export_handle(buffer))
