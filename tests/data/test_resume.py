"""What a run keeps of its data and of its stop tokens, through `plait train`."""

import json
import shutil
from collections import Counter

import pytest
from tokenizers import Tokenizer

from plait.cli.main import main
from plait.train.loader import DataLoader
from tests.data.chats import MARKERS, assistant, row, template, user
from tests.data.fixtures import EOS, TEMPLATES, VOCAB_SIZE, write_jsonl, write_model
from tests.train.runs import Run, assert_bit_equal, make_model

DOCUMENTS = 48
PACKED = "--packing --shuffle --seq-len 16 --global-batch-size 3 --num-train-epochs 1"  # 12 sequences, in 4 steps.


def trainable(folder, source):
    return make_model(
        write_model(folder, source, markers=MARKERS), vocab_size=VOCAB_SIZE, num_hidden_layers=1, eos_token_id=EOS
    )


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return trainable(tmp_path_factory.mktemp("resume") / "base", template(end=""))


@pytest.fixture
def numbered(tmp_path):
    return write_jsonl(tmp_path / "rows.jsonl", [{"input_ids": [number, 1, 2, 3]} for number in range(DOCUMENTS)])


@pytest.fixture
def chats(tmp_path):
    return write_jsonl(tmp_path / "chats.jsonl", [row(user(), assistant(str(number))) for number in range(12)])


@pytest.fixture
def trained(monkeypatch):
    """How often each of the numbered documents has been trained."""
    counts, batches = Counter(), DataLoader.batches

    def counted(loader, numbers):
        for batch in batches(loader, numbers):
            counts.update(token for number in batch.numbers for token in loader.samples[number].input_ids[::4].tolist())
            yield batch

    monkeypatch.setattr(DataLoader, "batches", counted)
    return counts


def test_another_length_in_mid_epoch_is_refused_with_two_ways_to_go_on(tmp_path, base, numbered, trained, capsys):
    run = Run(tmp_path / "run", base, numbered, PACKED).train_here("--stop-at-step 2")
    for flags in ("--seq-len 32", "--seq-len 24", "--no-packing"):
        assert run.status(flags) == 1
        assert "50% through epoch 1" in (error := capsys.readouterr().err)
        assert "--restart-epoch" in error
    assert "Resume with --packing" in error
    trained.clear()
    run.train_here("--seq-len 32 --restart-epoch --stop-at-step 3").train_here("--seq-len 32 --restart-epoch")
    assert trained == Counter(range(DOCUMENTS))
    assert [(it["step"], it["epoch"]) for it in run.metrics] == [(1, 0.25), (2, 0.5), (3, 0.5), (4, 1.0)]


@pytest.mark.parametrize(("flags", "epochs"), [("--num-train-epochs 2", 2), ("--no-packing --global-batch-size 12", 1)])
def test_another_length_trains_each_document_once_where_the_position_carries_over(
    tmp_path, base, numbered, trained, flags, epochs
):
    run = Run(tmp_path / "run", base, numbered, f"{PACKED} {flags}").train_here(f"--stop-at-step {2 * epochs}")
    run.train_here("--seq-len 32")
    assert trained == Counter([*range(DOCUMENTS)] * epochs)


def test_a_resume_keeps_the_runs_template_until_another_is_asked_for(tmp_path, base, chats, capsys):
    file = tmp_path / "mine.jinja"
    file.write_text(TEMPLATES["like-llama3"])
    whole = Run(tmp_path / "whole", base, chats, f"--max-steps 2 --chat-template {file}").train_here()
    run = Run(tmp_path / "run", base, chats, "--max-steps 2").train_here(f"--stop-at-step 1 --chat-template {file}")
    run.train_here()
    assert "its own chat template" in (output := capsys.readouterr().out)
    assert "data has changed" not in output
    assert_bit_equal(run, whole)
    assert (run.checkpoint / "chat_template.jinja").read_text() == TEMPLATES["like-llama3"]
    file.write_text(TEMPLATES["like-mistral"])
    run.train_here(f"--max-steps 3 --chat-template {file}")
    assert (run.checkpoint / "chat_template.jinja").read_text() == TEMPLATES["like-mistral"]


def test_a_resume_keeps_the_runs_tokenizer_and_refuses_other_ids(tmp_path, base, chats, capsys):
    model = shutil.copytree(base, tmp_path / "model")
    run = Run(tmp_path / "run", model, chats, "--max-steps 3").train_here("--stop-at-step 1")
    own = (model / "tokenizer.json").read_bytes()
    grown = Tokenizer.from_file(str(model / "tokenizer.json"))
    grown.add_tokens(["11"])
    grown.save(str(model / "tokenizer.json"))
    run.train_here("--stop-at-step 2")
    assert "the run goes on with its own" in capsys.readouterr().out
    assert (run.checkpoint / "tokenizer.json").read_bytes() == own
    shutil.copy(write_model(tmp_path / "other", style="pieces") / "tokenizer.json", model)
    assert run.status() == 1
    assert "gives other token ids" in capsys.readouterr().err
    assert run.checkpoint.name == "checkpoint-2"


def test_an_export_stops_where_the_trained_replies_end(tmp_path, base, chats):
    from transformers import GenerationConfig

    run = Run(tmp_path / "run", base, chats, "--max-steps 1").train_here()
    assert main(["checkpoint", "export", str(run.checkpoint), str(tmp_path / "export")]) == 0
    stop = Tokenizer.from_file(str(base / "tokenizer.json")).token_to_id("<|user|>")
    for folder in (run.checkpoint, tmp_path / "export"):
        assert GenerationConfig.from_pretrained(folder).eos_token_id == [EOS, stop]
    assert json.loads((base / "generation_config.json").read_text())["eos_token_id"] == EOS
