"""`plait checkpoint inspect|verify|export|diff`, and the checkpoints of version 1 that must stay readable."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from plait.cli.main import main
from plait.layout.degrees import Layout
from plait.layout.shard_plan import ShardPlan
from plait.layout.specs import ParameterSpec, TensorSpec
from tests.checkpoint.states import assert_holds, blank, contents, flip, names, put, resume, save, small_plan, truth

# Never write these again: they stand for the checkpoints that users already have.
VERSION_1 = Path(__file__).parent / "version-1"
VERSION_1_PLAN = ShardPlan(
    (
        ParameterSpec("matrix", (TensorSpec("matrix", (7, 11)),)),
        ParameterSpec("norm", (TensorSpec("norm", (5,)),)),
        ParameterSpec("frozen", (TensorSpec("frozen", (2, 3)),), frozen=True),
    ),
    Layout(),
)


@pytest.fixture
def plait(capsys):
    def call(*words):
        status = main(["checkpoint", *map(str, words)])
        return status, "".join(capsys.readouterr())

    return call


def test_inspect_tells_step_sizes_tensors_and_losses(tmp_path, plait):
    save(tmp_path, 9)
    save(tmp_path, 10, small_plan(tp=2), compress="int4")
    facts = json.loads(plait("inspect", tmp_path, "--json")[1])
    files = contents(tmp_path / "checkpoint-10")
    assert facts["files"] == {name: len(data) for name, data in files.items() if name != "manifest.json"}
    assert (facts["step"], facts["lossy"], facts["layout"]["tp"]) == (10, True, 2)
    assert facts["parameters"] == sum(spec.numel for spec in small_plan().tensors.values())
    assert facts["tensors"]["optimizer"]["embed/exp_avg"]["shape"] == [101, 24]
    assert "lossy: its Adam moments are quantized to int4" in plait("inspect", tmp_path)[1]
    assert "resume          exact" in plait("inspect", tmp_path / "checkpoint-9")[1]


def test_verify_finds_damage_in_every_file(tmp_path, plait):
    save(tmp_path, 1, ema=True)
    save(tmp_path, 2)
    checkpoint = tmp_path / "checkpoint-1"
    assert plait("verify", tmp_path) == (0, f"{checkpoint} is whole\n{tmp_path}/checkpoint-2 is whole\n")
    for name, data in contents(checkpoint).items():
        for harm in (lambda path: flip(path, 0), lambda path: flip(path, -1), Path.unlink):
            harm(checkpoint / name)
            for target in (checkpoint, tmp_path):
                status, text = plait("verify", target)
                assert status == 1
                assert f"checkpoint-1/{name}" in text
            (checkpoint / name).write_bytes(data)


@pytest.mark.parametrize("command", ["inspect", "verify", "export"])
def test_a_folder_with_no_checkpoint_is_one_message(tmp_path, plait, command):
    (tmp_path / "notes.txt").touch()
    for folder in (tmp_path, tmp_path / "absent", tmp_path / "notes.txt"):
        status, text = plait(command, folder)
        assert (status, text.count("\n")) == (1, 1)
        assert str(folder) in text


def test_export_takes_the_ema_and_keeps_buffers_as_they_are(tmp_path, plait, monkeypatch):
    plan, values = small_plan(), truth(small_plan(), 4)
    save(tmp_path / "run", 4, ema=True, extras={"counter": torch.tensor([3])})
    monkeypatch.chdir(tmp_path)
    assert plait("export", "run", "--ema", "--dtype", "fp32")[0] == plait("export", "run", "plain")[0] == 0
    ema, plain = load_file("model-4/model.safetensors"), load_file("plain/model.safetensors")
    assert ema.pop("counter").dtype == plain.pop("counter").dtype == torch.int64
    for name in plan.tensors:
        assert torch.equal(ema[name].view(-1), values["master" if name in plan.frozen else "ema"][name])
        assert torch.equal(plain[name].view(-1), values["master"][name].bfloat16())


def test_a_failed_export_leaves_nothing_and_overwrites_nothing(tmp_path, plait):
    run, out, values = tmp_path / "run", tmp_path / "out", truth(small_plan(), 1)
    values["master"]["embed"][5] = 1e6
    save(run, 1, owned={0: put(blank(small_plan(), 0), values)})
    assert "already exists" in plait("export", run, run)[1]
    assert "has no EMA" in plait("export", run, out, "--ema")[1]
    assert "embed has values too large for fp16" in plait("export", run, out, "--dtype", "fp16")[1]
    flip(run / "checkpoint-1/model-00001-of-00001.safetensors")
    assert "fails its checksum" in plait("export", run, out)[1]
    assert names(tmp_path) == ["run"]


def test_diff_ignores_the_layout_and_finds_one_changed_element(tmp_path, plait):
    values = truth(small_plan(), 1)
    values["exp_avg"]["1.q"][17] += 0.5
    save(tmp_path / "a", 1)
    save(tmp_path / "b", 1, small_plan(tp=2, dp=2))
    save(tmp_path / "c", 1, owned={0: put(blank(small_plan(), 0), values)})
    save(tmp_path / "d", 2, save_only_model=True, dtype=torch.float32)
    assert plait("diff", tmp_path / "a", tmp_path / "b") == (0, "identical\n")
    status, text = plait("diff", tmp_path / "a", tmp_path / "c")
    assert (status, text.count("\n")) == (1, 2)
    assert text.startswith("optimizer 1.q/exp_avg: largest difference 0.5, relative")
    text = plait("diff", tmp_path / "a", tmp_path / "d")[1]
    for words in ("step: 1 and 2", "config.json: differs", "model embed: BF16 and F32", "optimizer: only in"):
        assert words in text


@pytest.mark.parametrize("step", [1, 2, 3], ids=["exact", "int8", "int4 without masters"])
def test_version_1_stays_readable(tmp_path, plait, step):
    checkpoint = shutil.copytree(VERSION_1 / f"checkpoint-{step}", tmp_path / f"checkpoint-{step}")
    assert plait("verify", checkpoint)[0] == 0
    trainer_state, owned, _ = resume(tmp_path, VERSION_1_PLAN, ema=True)
    assert (trainer_state.step, trainer_state.trainer, trainer_state.extras) == (
        step,
        {"record": {"step": step}},
        {"counter": 7},
    )
    expected = load_file(VERSION_1 / f"expected-{step}.safetensors")
    for extent in owned.extents:
        for row, buffer in owned.rows.items():  # The last bit of a logarithm may differ between machines.
            found = buffer[extent.offset : extent.offset + extent.size]
            if (step, row) == (3, "master"):  # Only their rounding was stored.
                found = found.bfloat16().float()
            torch.testing.assert_close(found, expected[f"{extent.name}/{row}"], atol=0, rtol=1e-5 if step > 1 else 0)
    if step == 1:
        assert_holds(owned, truth(VERSION_1_PLAN, 1))
