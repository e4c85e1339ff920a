"""Tensors that are stored in other shapes than the model's, and files that a run stores once."""

import shutil
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from plait.checkpoint.format.regions import find_regions
from plait.checkpoint.format.source_map import SOURCE_MAP, SourceMap, Traced
from plait.checkpoint.hf.export import export
from plait.checkpoint.hf.pretrained import stored_tensors
from plait.checkpoint.hf.source_tensors import map_weights, untrained_file
from plait.checkpoint.loading import read
from plait.checkpoint.saving import shared, write
from plait.checkpoint.tools import find_checkpoints, verify
from plait.errors import PlaitError
from plait.layout.degrees import Layout
from plait.layout.shard_plan import ShardPlan
from plait.layout.specs import ParameterSpec, TensorSpec
from plait.storage.object_store import ObjectStore
from plait.storage.opening import open_store
from tests.checkpoint import states
from tests.checkpoint.states import assert_holds, flip, read_part, resume, resumed_step, save, truth, world
from tests.ranks import run_on_ranks

# Never write this again: it stands for the checkpoints that users already have.
VERSION_2 = Path(__file__).parent / "version-2"
SHAPES = {"experts": (2, 6, 10), "gate": (9, 8), "up": (9, 8), "table": (11, 4), "tower": (3, 5)}
UNTRAINED = "model-untrained-00001-of-00001.safetensors"
HEAD, PADDING = torch.arange(5, dtype=torch.int16), torch.full((2, 4), 0.5)


def plan_of(tp=1, sharding=1, frozen=("tower",), shapes=SHAPES):
    windows = {"gate": {"dim": 1, "windows": ((0, 3), (3, 8))}} if tp > 1 else {}
    specs = (TensorSpec(name, shape, **windows.get(name, {})) for name, shape in shapes.items())
    parameters = tuple(ParameterSpec(spec.name, (spec,), frozen=spec.name in frozen) for spec in specs)
    return ShardPlan(parameters, Layout(tp=tp, sharding=sharding), 128)


def as_stored(values, padding=PADDING):
    """Split and transposed, interleaved, padded, and stored twice."""
    model = {name: flat.view(SHAPES[name]) for name, flat in values.items()}
    stored = {f"experts.{number}": expert.T for number, expert in enumerate(model["experts"])}
    stored["gate_up"] = torch.stack([model["gate"], model["up"]], dim=1).flatten(0, 1)
    stored |= {"embed": torch.cat([model["table"], padding]), "gate_up_again": stored["gate_up"], "see": model["tower"]}
    return {key: tensor.contiguous().clone() for key, tensor in stored.items()}


def regions_by_key():
    numbers = {name: 1000 * at + torch.arange(np.prod(shape)) for at, (name, shape) in enumerate(SHAPES.items())}
    regions = {}
    for key, tensor in as_stored(numbers, torch.full((2, 4), -1)).items():
        owners, places = np.divmod(tensor.flatten().numpy(), 1000)
        found = ((name, np.flatnonzero(owners == at)) for at, name in enumerate(SHAPES))
        regions[key] = tuple(it for name, at in found if len(at) for it in find_regions(name, at, places[at]))
    return regions | {"head": ()}


def start_run(source, location):
    """Make a source, keep its untrained part in `location`, and have `save` use its map."""
    source.mkdir(parents=True, exist_ok=True)
    weights = as_stored(truth(plan_of(), 1)["master"]) | {"head": HEAD}
    save_file(weights, source / "model.safetensors")
    traced = Traced({key: tuple(it.shape) for key, it in weights.items()}, regions_by_key(), SHAPES, {"tower"})
    reader, stored = stored_tensors(source)
    made = map_weights(traced, reader, stored)
    supply = partial(untrained_file, untrained=made.untrained, reader=reader, stored=stored)
    assert shared.keep_untrained(open_store(location), made.shared, supply, []) == [UNTRAINED]
    return mock.patch.dict(states.MODEL_FILES, {SOURCE_MAP: made.encode()})


def assert_exports(location, out, row="master", notices=0):
    said = []
    export(find_checkpoints(str(location))[-1], out, "source", row == "ema", said.append)
    values = truth(plan_of(), 1)
    expected = as_stored(values[row] | {"tower": values["master"]["tower"]}) | ({} if notices else {"head": HEAD})
    torch.testing.assert_close(load_file(out / "model.safetensors"), expected, rtol=0, atol=0)
    assert len(said) == notices


def _save_and_resume(top):
    """In segments that cut every tensor, and with no shared disk."""
    peers, write.SLICE_ELEMENTS, read.SLICE_ELEMENTS = world(), 64, 64
    folder = Path(top, "ab"[peers.index // 2])
    with start_run(Path(top, f"source-{peers.index}"), folder if peers.index == 3 else Path(top, str(peers.index))):
        save(folder, 1, plan_of(tp=2, sharding=2), peers=peers, ema=True)
    for plan in (plan_of(sharding=4), plan_of(tp=2, sharding=2)):
        assert_holds(
            resume(folder if peers.index else Path(top, "new"), plan, peers=peers, ema=True)[1], truth(plan, 1)
        )


def test_every_row_is_stored_as_the_source_had_it_and_loads_on_any_layout(tmp_path):
    run_on_ranks(_save_and_resume, 4, str(tmp_path))
    checkpoint = shutil.copytree(tmp_path / "a/checkpoint-1", tmp_path / "b/checkpoint-1", dirs_exist_ok=True)
    values, trained = truth(plan_of(), 1), ("experts.0", "experts.1", "gate_up", "embed")
    moments = {row: as_stored(values[row], 0 * PADDING) for row in ("exp_avg", "exp_avg_sq")}
    expected = {f"{key}/{row}": moments[row][key] for row in moments for key in trained}
    torch.testing.assert_close(read_part(checkpoint, "optimizer"), expected, rtol=0, atol=0)
    assert_exports(checkpoint, tmp_path / "plain")
    assert_exports(checkpoint, tmp_path / "ema", "ema")


def test_quantized_moments_come_back_to_their_places(tmp_path):
    with start_run(tmp_path / "source", tmp_path / "run"):
        save(tmp_path / "run", 1, plan_of(), compress="int8")
    owned, values = resume(tmp_path / "run", plan_of())[1], truth(plan_of(), 1)
    for extent in owned.extents:
        found = states.held(owned.rows["exp_avg"], extent)
        exact = values["exp_avg"][extent.name][extent.start : extent.stop]
        # The values span a factor of 16, so the smallest are off by up to sqrt(16) / 127, and their scale's rounding.
        torch.testing.assert_close(found, exact, rtol=4 / 127 + 2**-8, atol=0)
        assert not torch.equal(found, exact)


def test_version_2_stays_readable(tmp_path):
    checkpoint = shutil.copytree(VERSION_2 / "checkpoint-1", tmp_path / "run/checkpoint-1")
    (folder,) = find_checkpoints(str(checkpoint))
    assert (folder.manifest.version, verify(folder)) == (2, [])
    assert resumed_step(tmp_path / "run", plan_of(), ema=True) == 1
    assert_exports(checkpoint, tmp_path / "out")


def test_a_save_finds_the_untrained_part_wherever_it_is_left_and_goes_on_without_it(tmp_path):
    run = tmp_path / "run"
    with start_run(tmp_path / "source", run):
        save(run, 0, plan_of())
        shutil.rmtree(run / shared.UNTRAINED)
        with mock.patch("os.link", side_effect=PermissionError):  # As on a mounted bucket.
            assert len(save(run, 1, plan_of(), save_total_limit=1)) == 1
        assert_exports(run, tmp_path / "whole")
        assert f"this checkpoint lacks {UNTRAINED}" in save(tmp_path / "elsewhere", 1, plan_of())[0]
    assert resumed_step(tmp_path / "elsewhere", plan_of()) == 1
    assert_exports(tmp_path / "elsewhere", tmp_path / "partial", notices=1)


def test_the_source_repairs_a_damaged_untrained_file_in_every_checkpoint(tmp_path):
    run = tmp_path / "run"
    with start_run(tmp_path / "source", run):
        save(run, 1, plan_of())
        save(run, 2, plan_of())
    flip(run / "checkpoint-2" / UNTRAINED, -1)
    assert [len(verify(folder)) for folder in find_checkpoints(str(run))] == [1, 1]
    start_run(tmp_path / "source", run)
    assert [verify(folder) for folder in find_checkpoints(str(run))] == [[], []]


def test_an_object_store_copies_the_untrained_part_by_itself(s3, url, tmp_path):
    uploads = mock.patch.object(ObjectStore, "create", autospec=True, side_effect=ObjectStore.create)
    with start_run(tmp_path / "source", url), uploads as create:
        save(url, 0, plan_of())
        save(url, 1, plan_of(), save_total_limit=1)
    assert not [call for call in create.call_args_list if "untrained" in call.args[1]]
    assert resumed_step(tmp_path, plan_of(), checkpoint_dir=url) == 1
    assert_exports(url, tmp_path / "out")


def test_frozen_weights_are_written_again_only_if_they_changed_or_their_file_did(tmp_path):
    plan = plan_of(sharding=2, shapes={"gate": (9, 8), "tower": (1 << 9, 1 << 10)})
    values, inodes = truth(plan, 1), []
    for step in range(1, 6):
        values["master"]["tower"][7] = step >= 3
        save(tmp_path, step, plan, owned={it: states.put(states.blank(plan, it), values) for it in range(2)})
        (file,) = tmp_path.glob(f"checkpoint-{step}/model-frozen-*")
        inodes.append(file.stat().st_ino)
        assert_holds(resume(tmp_path, plan, rank=1)[1], values)
        if step == 4:
            flip(file)
    assert [inodes.index(inode) for inode in inodes] == [0, 0, 2, 2, 4]


def test_a_snapshot_whose_plan_trained_the_tower_is_saved_and_resumed_without_its_moments(tmp_path):
    with start_run(tmp_path / "source", tmp_path / "run"):
        older = plan_of(frozen=())
        save(tmp_path / "run", 1, older, owned={0: states.put(states.blank(older, 0), truth(plan_of(), 1))})
    assert resumed_step(tmp_path / "run", plan_of()) == 1
    assert "see/exp_avg" not in read_part(tmp_path / "run/checkpoint-1", "optimizer")


def test_a_model_that_no_longer_fits_the_map_is_saved_under_its_own_names(tmp_path):
    plan = plan_of(shapes=SHAPES | {"table": (12, 4)})
    with start_run(tmp_path / "source", tmp_path / "run"):
        assert "table is no longer as in the source" in save(tmp_path / "run", 1, plan)[0]
    assert resumed_step(tmp_path / "run", plan) == 1


def test_a_map_cannot_send_a_file_out_of_the_export():
    with pytest.raises(PlaitError, match="leaves the folder"):
        SourceMap.among({SOURCE_MAP: b'{"files": {"README.md": "../outside"}}'})
