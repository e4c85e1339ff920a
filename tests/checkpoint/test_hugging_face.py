"""Models in, models out: transformers is the judge of both."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from plait.checkpoint.format import tensor_file
from plait.checkpoint.format.description import describe_as, read_description
from plait.checkpoint.hf.pretrained import check_model, load_model
from plait.checkpoint.trainer_state import TrainerState
from plait.cli.main import main
from plait.config.checkpoint import SaveSettings
from plait.errors import PlaitError
from plait.hub.download import description_files
from plait.layout.degrees import Layout
from plait.layout.shard_plan import ShardPlan
from plait.layout.specs import ParameterSpec, TensorSpec
from plait.state.buffers import FlatBuffers
from plait.state.owned import Owned, held
from tests.checkpoint.states import (
    contents,
    flip,
    names,
    preview,
    read_part,
    restore_into,
    save,
    save_buffers,
    small_plan,
    truth,
)
from tests.layout.plans import indices

CPU = torch.device("cpu")
# Two ends of sequence, and a temperature without sampling, which transformers refuses to save.
GENERATION = b'{"eos_token_id": [2, 5],\n "do_sample": false, "temperature": 0.3}'


def write_llama(folder, tied):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 12, "intermediate_size": 20, "num_attention_heads": 3, "num_hidden_layers": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=101, tie_word_embeddings=tied, **sizes))
    model.save_pretrained(folder, max_shard_size="4KB")
    (folder / "generation_config.json").write_bytes(GENERATION)
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    return {name: parameter.detach() for name, parameter in model.named_parameters()}


def open_model(folder):
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return {name: parameter.detach() for name, parameter in model.named_parameters()}


def assert_same(found, expected, dtype):
    torch.testing.assert_close(found, {name: tensor.to(dtype) for name, tensor in expected.items()}, rtol=0, atol=0)


def plan_of(weights):
    return ShardPlan(tuple(ParameterSpec(n, (TensorSpec(n, tuple(t.shape)),)) for n, t in weights.items()), Layout())


@pytest.mark.parametrize("tied", [True, False])
def test_a_checkpoint_and_its_export_open_with_no_key_missing_or_extra(tmp_path, tied, monkeypatch):
    source, run = tmp_path / "source", tmp_path / "run"
    weights = write_llama(source, tied)
    buffers = FlatBuffers(plan_of(weights), 0, torch.bfloat16, CPU)
    check_model(source, buffers.plan.tensors, ignore=lambda name: False)
    load_model(source, buffers)
    files = read_description(description_files(source))
    assert restore_into(Owned.of(buffers), run, buffers.plan, SaveSettings()) is None
    shutil.rmtree(source)
    save_buffers(buffers, run, SaveSettings(), TrainerState(1, {}), files)
    assert_same(open_model(run / "checkpoint-1"), weights, torch.bfloat16)
    assert main(["checkpoint", "export", str(run), str(tmp_path / "half"), "--dtype", "fp16"]) == 0
    assert_same(open_model(tmp_path / "half"), weights, torch.float16)
    assert names(tmp_path / "half") == [
        "chat_template.jinja",
        "config.json",
        "generation_config.json",
        "model.safetensors",
    ]
    monkeypatch.setattr(tensor_file, "LARGEST_FILE", 4000)
    assert main(["checkpoint", "export", str(run / "checkpoint-1"), str(tmp_path / "full"), "--dtype", "fp32"]) == 0
    assert_same(open_model(tmp_path / "full"), weights, torch.float32)
    assert "model.safetensors.index.json" in names(tmp_path / "full")
    for folder in (run / "checkpoint-1", tmp_path / "half", preview(SaveSettings(), run).copy_description()):
        assert contents(folder)["generation_config.json"] == GENERATION
        assert contents(folder)["chat_template.jinja"] == b"{{ messages }}"


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, {"dtype": "bfloat16"}),
        ({"torch_dtype": "float32"}, {"torch_dtype": "bfloat16"}),
        ({"dtype": None, "transformers_weights": "x.safetensors"}, {"dtype": "bfloat16"}),
        ({"text_config": {"dtype": "float16"}}, {"text_config": {"dtype": "bfloat16"}, "dtype": "bfloat16"}),
    ],
)
def test_the_config_says_what_is_stored_and_is_otherwise_verbatim(given, expected):
    assert json.loads(describe_as({"config.json": json.dumps(given).encode()}, "bfloat16")["config.json"]) == expected
    right = {"config.json": json.dumps(expected, indent=7).encode()}
    assert describe_as(right, "bfloat16") == right


def assert_loads(folder, weights):
    plan = small_plan(tp=2, sharding=2)
    for rank in range(4):
        buffers = FlatBuffers(plan, rank, torch.bfloat16, CPU)
        load_model(folder, buffers)
        for buffer, extents in ((buffers.master, buffers.map.owned), (buffers.parameters, buffers.map.owned_frozen)):
            for extent in extents:
                assert torch.equal(
                    held(buffer, extent), weights[extent.name].view(-1)[indices(extent)].to(buffer.dtype)
                )


@pytest.fixture
def weights():
    plan = small_plan()
    return {name: values.view(plan.tensors[name].shape) for name, values in truth(plan, 1)["master"].items()}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_weights_of_any_float_dtype_load_into_any_layout(tmp_path, weights, dtype):
    weights = {name: tensor.to(dtype) for name, tensor in weights.items()}
    save_file(weights | {"rotary.inv_freq": torch.ones(3)}, tmp_path / "model.safetensors")
    check_model(tmp_path, small_plan().tensors, ignore=lambda name: name.endswith("inv_freq"))
    assert_loads(tmp_path, weights)


def test_a_checkpoint_as_the_model_gives_its_masters_and_is_checked(tmp_path, weights):
    save(tmp_path, 1)
    checkpoint = tmp_path / "checkpoint-1"
    masters = checkpoint / "master_weights-00001-of-00001.safetensors"
    (checkpoint / "optimizer-00001-of-00001.safetensors").unlink()
    assert_loads(checkpoint, weights)
    flip(masters)
    with pytest.raises(PlaitError, match=f"{masters.name} fails its checksum"):
        assert_loads(checkpoint, weights)
    masters.unlink()
    assert_loads(checkpoint, read_part(checkpoint, "model"))


def _index(folder, file):
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"embed": file}}))


def _change(folder, **changes):
    tensors = load_file(folder / "model.safetensors") | changes
    save_file({name: it.clone() for name, it in tensors.items() if it is not None}, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")


FLAWS = {
    "it lacks embed": lambda folder: _change(folder, embed=None),
    "unexpected bias": lambda folder: _change(folder, bias=torch.ones(2)),
    r"embed \(\[24, 101\], not \[101, 24\]\)": lambda folder: _change(folder, embed=torch.ones(24, 101)),
    "embed .* is quantized": lambda folder: _change(folder, embed=torch.ones(101, 24, dtype=torch.int8)),
    "cut short: it has 20000 bytes": lambda folder: os.truncate(folder / "model.safetensors", 20_000),
    "model.safetensors is cut short": lambda folder: os.truncate(folder / "model.safetensors", 3),
    "Git LFS pointer": lambda folder: (folder / "model.safetensors").write_text("version 1\noid sha256:0\n"),
    "header that Plait cannot read": lambda folder: flip(folder / "model.safetensors", at=8),
    "only as a pickle": lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"),
    "--from-scratch": lambda folder: (folder / "model.safetensors").unlink(),
    "model-2.safetensors is missing": lambda folder: _index(folder, "model-2.safetensors"),
    "leaves the folder": lambda folder: _index(folder, "../model.safetensors"),
}


@pytest.mark.parametrize("words", FLAWS)
def test_a_flawed_model_is_named_before_anything_is_loaded(tmp_path, weights, words):
    save_file(weights, tmp_path / "model.safetensors")
    FLAWS[words](tmp_path)
    with pytest.raises(PlaitError, match=words):
        check_model(tmp_path, small_plan().tensors, ignore=lambda name: False)
