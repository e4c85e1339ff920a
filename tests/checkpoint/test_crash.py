"""Every file operation of a save and of a recovery fails in turn. `pytest -s` prints how many points that makes."""

import os
import random
import shutil
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from plait.checkpoint import tools
from plait.checkpoint.history import search
from plait.checkpoint.saving import save as saving
from plait.errors import StoreError
from plait.layout.degrees import Layout
from plait.layout.shard_plan import ShardPlan
from plait.layout.specs import ParameterSpec, TensorSpec
from plait.storage.store import LocalStore
from tests.checkpoint.failing_store import FailingStore, PowerCut
from tests.checkpoint.states import contents, flip, names, resumed_step, save, world
from tests.ranks import run_on_ranks
from tests.sweeps import sweep

PARAMETERS = tuple(ParameterSpec(name, (TensorSpec(name, (9, 11)),)) for name in "ab")
PLAN = ShardPlan(PARAMETERS, Layout())


@pytest.fixture(autouse=True)
def _no_real_syncs(monkeypatch):
    """The failing store models what is durable; waiting for the real disk would only slow thousands of saves."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture(autouse=True)
def _no_dates(monkeypatch):
    """So that power cuts which leave the same files leave the same bytes."""
    monkeypatch.setattr(saving, "time", SimpleNamespace(**vars(time) | {"time": lambda: 0.0}))


def fresh_copy(source, target):
    shutil.rmtree(target, ignore_errors=True)
    return shutil.copytree(source, target)


def after_power_cut(store, folder, seed, seen):
    """Yield `folder` with none of the unsynced changes, with all (a mere kill), and with random ones.

    Many cuts leave the very same disk, so those that are in `seen` already are passed over.
    """
    chance = random.Random(seed)
    for survives in (lambda: False, lambda: True, *[lambda: chance.random() < 0.5] * 2):
        shutil.rmtree(folder, ignore_errors=True)
        store.disk.write_out(folder, survives)
        disk = frozenset((path, path.read_bytes() if path.is_file() else None) for path in folder.rglob("*"))
        if disk not in seen:
            seen.add(disk)
            yield folder


def assert_recovers(folder, steps):
    """A resume finds one of `steps` whole and nothing damaged, and the next save leaves no trace of the crash."""
    step = resumed_step(folder, PLAN)
    assert step in steps
    assert step is None or tools.verify(tools.find_checkpoints(str(folder))[-1]) == []
    save(folder, 3, PLAN, save_total_limit=1)
    assert names(folder) == ["checkpoint-3"]


@pytest.mark.parametrize("fault", ["error", "full", "cut"])
def test_a_save_that_fails_anywhere_leaves_the_old_or_the_new(tmp_path, fault):
    before, folder = tmp_path / "before", tmp_path / "run"
    save(before, 1, PLAN)
    healthy = FailingStore(fresh_copy(before, folder))
    save(healthy, 2, PLAN, save_total_limit=1)
    assert {"create", "write", "finish", "rename", "remove", "sync_folder"} <= {name for name, _ in healthy.log}
    outcomes, seen = set(), {True: set(), False: set()}
    for at in range(len(healthy.log) + 1):
        store, messages = FailingStore(fresh_copy(before, folder), fault, at), []
        with suppress(PowerCut, StoreError):
            messages = save(store, 2, PLAN, save_total_limit=1)
        saved = any(message.startswith("saved") for message in messages)
        outcomes.add(saved)
        for left in after_power_cut(store, tmp_path / "left", at, seen[saved]) if fault == "cut" else [folder]:
            assert_recovers(left, {2} if saved else {1, 2})
    assert outcomes == {True, False}
    print(f"\n{fault}: {len(healthy.log) + 1} points")


def test_a_first_save_that_is_cut_short_is_not_taken_for_damage(tmp_path):
    (tmp_path / "before").mkdir()
    healthy = FailingStore(fresh_copy(tmp_path / "before", tmp_path / "run"))
    save(healthy, 2, PLAN)
    for at in range(len(healthy.log)):
        store = FailingStore(fresh_copy(tmp_path / "before", tmp_path / "run"), "cut", at)
        with pytest.raises(PowerCut):
            save(store, 2, PLAN)
        assert_recovers(tmp_path / "run", {None, 2})
    print(f"\nfirst save: {len(healthy.log)} points")


def test_a_step_is_saved_again_into_the_folder_that_a_users_file_kept(tmp_path):
    before, folder = tmp_path / "before", tmp_path / "run"
    save(before, 2, PLAN)
    (before / "checkpoint-2/notes.txt").write_text("mine")
    shutil.copytree(before, tmp_path / "backup", copy_function=os.link)
    save(before, 3, PLAN, save_total_limit=1)
    shutil.rmtree(before / "checkpoint-3")
    save(before, 1, PLAN)
    healthy = FailingStore(fresh_copy(before, folder))
    save(healthy, 2, PLAN)
    assert resumed_step(folder, PLAN) == 2
    seen = set()
    for at in range(len(healthy.log)):
        store = FailingStore(fresh_copy(before, folder), "cut", at)
        with pytest.raises(PowerCut):
            save(store, 2, PLAN)
        for left in after_power_cut(store, tmp_path / "left", at, seen):
            assert resumed_step(left, PLAN) in {1, 2}
            assert (left / "checkpoint-2/notes.txt").read_text() == "mine"
    save(before, 2, PLAN)
    assert resumed_step(tmp_path / "backup", PLAN) == 2
    print(f"\nin place: {len(healthy.log)} points")


@pytest.mark.parametrize("fault", ["error", "cut"])
def test_a_fallback_that_fails_anywhere_loses_nothing(tmp_path, fault, monkeypatch):
    before, folder = tmp_path / "before", tmp_path / "run"
    for step in (1, 2):
        save(before, step, PLAN)
    flip(before / "checkpoint-2/optimizer-00001-of-00001.safetensors")

    def attempt(store):
        with monkeypatch.context() as patch, suppress(PowerCut, StoreError):
            patch.setattr(search, "open_store", lambda *_: store)
            assert resumed_step(folder, PLAN) == 1
        return store

    points, seen = len(attempt(FailingStore(fresh_copy(before, folder))).log), set()
    for at in range(points):
        store = attempt(FailingStore(fresh_copy(before, folder), fault, at))
        for left in after_power_cut(store, tmp_path / "left", at, seen) if fault == "cut" else [folder]:
            assert resumed_step(left, PLAN) == 1
            assert contents(left / "damaged-checkpoint-2") == contents(before / "checkpoint-2")
    print(f"\nfallback, {fault}: {points} points")


def test_the_power_cut_catches_a_missing_sync(tmp_path):
    save(tmp_path / "run", 1, PLAN)
    store = FailingStore(tmp_path / "run")
    store.sync_folder = lambda folder: None
    save(store, 2, PLAN)
    assert resumed_step(next(after_power_cut(store, tmp_path / "left", 0, set())), PLAN) == 1


def test_the_local_store_really_syncs(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino))
    save(LocalStore(tmp_path / "new/run"), 1, PLAN)
    assert {path.stat().st_ino for path in (tmp_path, *tmp_path.rglob("*"))} <= set(synced)


def _fail_on_one_machine(top, fault):
    """Two machines with a disk each. The second fails at every point, and both then resume."""
    peers, plan = world(), ShardPlan(PARAMETERS, Layout(sharding=2))
    before, folder = Path(top, f"before-{peers.index}"), Path(top, f"run-{peers.index}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        save(before, 1, plan, peers=peers)
        healthy, outcomes = FailingStore(fresh_copy(before, folder)), []
        save(healthy, 2, plan, peers=peers, save_total_limit=1)
        for at in range(peers.gather_json(len(healthy.log))[1]):
            store = FailingStore(fresh_copy(before, folder), fault if peers.index else None, at)
            try:
                said = save(store, 2, plan, peers=peers, save_total_limit=1)[-1].split()[0]
            except StoreError as error:
                said = str(error).replace(str(folder), "")
            outcomes.append([said, resumed_step(folder, plan, peers=peers)])
            save(folder, 3, plan, peers=peers, save_total_limit=1)
            assert names(folder) == ["checkpoint-3"]
    return outcomes


@pytest.mark.parametrize("fault", ["error", sweep("full")])
def test_all_ranks_learn_that_one_disk_failed(tmp_path, fault):
    first, second = run_on_ranks(_fail_on_one_machine, 2, str(tmp_path), fault)
    assert first == second
    for said, step in first:
        assert step == 2 if said == "saved" else step in (1, 2) and "Earlier checkpoints stand" in said
    assert {step for _, step in first} == {1, 2}
    print(f"\ntwo disks, {fault}: {len(first)} points")
