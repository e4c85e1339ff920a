"""No shared disk: each rank here is given the folder of its machine."""

import shutil
from pathlib import Path

import pytest
import torch

from plait.checkpoint.catalog import UNFINISHED
from plait.checkpoint.loading.resume import newest_step
from plait.errors import PlaitError
from plait.storage.store import LocalStore
from tests.checkpoint.states import assert_holds, contents, flip, names, resume, save, small_plan, truth, world
from tests.ranks import run_on_ranks

EXTRAS = {"counter": torch.tensor(7), "mask": torch.tensor([[True, False, True]]), "mean": torch.ones(3).double() / 3}


def _save(top, machines, degrees, steps, flags):
    peers = world()
    for step in steps:
        save(
            Path(top, machines[peers.index]), step, small_plan(**degrees), peers=peers, ema=True, extras=EXTRAS, **flags
        )


def _resume(top, machines, degrees):
    peers, plan = world(), small_plan(**degrees)
    folder = Path(top, machines[peers.index])
    try:
        trainer_state, owned, messages = resume(folder, plan, peers=peers, ema=True)
    except PlaitError as error:
        return [None, str(error).partition(" is whole")[2]]
    assert_holds(owned, truth(plan, trainer_state.step))
    torch.testing.assert_close(trainer_state.extras, EXTRAS, rtol=0, atol=0)
    assert newest_step(LocalStore(folder), range(10), peers) == trainer_state.step
    return [trainer_state.step, " ".join(messages)]


def resume_on(top, machines, **degrees):
    results = run_on_ranks(_resume, len(machines), str(top), machines, degrees)
    assert all(result == results[0] for result in results)
    return results[0]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    top = tmp_path_factory.mktemp("machines")
    run_on_ranks(_save, 4, str(top), "aabb", {"tp": 2, "pp": 2}, [1, 2, 3], {"save_total_limit": 2})
    return top


@pytest.fixture
def top(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "top")


def tensor_files(checkpoint):
    return sorted(path.name for path in checkpoint.glob("*.safetensors"))


def test_each_machine_keeps_its_own_tensors_and_all_the_small_files(top):
    assert names(top / "a") == names(top / "b") == ["checkpoint-2", "checkpoint-3"]
    first, second = contents(top / "a/checkpoint-3"), contents(top / "b/checkpoint-3")
    assert set(first) ^ set(second) == {*tensor_files(top / "a/checkpoint-3"), *tensor_files(top / "b/checkpoint-3")}
    assert all(first[name] == second[name] for name in {*first} & {*second})
    assert "manifest.json" in {*first} & {*second}


def test_resumes_on_more_machines_and_another_layout(top):
    assert resume_on(top, "cba", tp=3) == [3, ""]


def test_resumes_wherever_the_files_were_moved(top):
    (top / "c/checkpoint-3").mkdir(parents=True)
    for name in tensor_files(top / "b/checkpoint-3"):
        shutil.move(top / "b/checkpoint-3" / name, top / "c/checkpoint-3")
    assert resume_on(top, "ca", sharding=2) == [3, ""]
    shutil.copytree(top / "c", top / "a", dirs_exist_ok=True)
    assert resume(top / "a")[0].step == 3


def test_a_file_that_is_nowhere_is_named_and_nothing_is_moved(top):
    before = contents(top)
    step, message = resume_on(top, "ac", dp=2)
    assert step is None
    assert f"checkpoint-3/{tensor_files(top / 'b/checkpoint-3')[0]} is missing on every machine" in message
    assert contents(top) == before


def test_damage_on_one_machine_makes_all_fall_back(top):
    file = next(name for name in tensor_files(top / "b/checkpoint-3") if name.startswith("optimizer"))
    flip(top / "b/checkpoint-3" / file)
    step, message = resume_on(top, "abc", sharding=3)
    assert step == 2
    assert f"b/checkpoint-3/{file} fails its checksum" in message
    assert names(top / "a") == names(top / "b") == ["checkpoint-2", "damaged-checkpoint-3"]


def test_a_commit_that_reached_one_machine_is_finished_not_cleared_away(top):
    before = contents(top / "b/checkpoint-3")
    (top / "b/checkpoint-3/manifest.json").rename(top / "b/checkpoint-3" / UNFINISHED)
    (top / "b/checkpoint-3").rename(top / "b/.checkpoint-3.partial")
    run_on_ranks(_save, 2, str(top), "ab", {"dp": 2}, [4], {})
    for machine in "ab":
        shutil.rmtree(top / machine / "checkpoint-4")
    assert resume_on(top, "ab", sep=2) == [3, ""]
    assert contents(top / "b/checkpoint-3") == before
