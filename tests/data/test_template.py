import json
import shutil

import pytest

from plait.cli.main import main
from plait.data.tokenizing.tokenizer import load_tokenizer
from plait.errors import PlaitError
from tests.data.fixtures import EOS, SPECIAL_TOKENS, TEMPLATES, VOCAB_SIZE, prepared, shown, write_jsonl, write_model
from tests.train.runs import Run, assert_bit_equal, make_model

CHAT = {"messages": [{"role": "user", "content": "why"}, {"role": "assistant", "content": "yes"}]}
LIKE_MISTRAL = ["<s>[INST] why[/INST]⟦ yes</s>⟧"]


def write(path, text):
    path.write_text(text)
    return str(path)


@pytest.fixture
def chats(tmp_path):
    return write_jsonl(tmp_path / "chats.jsonl", [CHAT])


def test_a_file_or_another_model_replaces_the_models_own_template(tmp_path, model, chats):
    file = tmp_path / "mine.jinja"
    file.write_text(TEMPLATES["like-mistral"] + "\r\n", "utf-8-sig", newline="")
    older = write_model(tmp_path / "older", style=None)
    write(older / "tokenizer_config.json", json.dumps({"chat_template": TEMPLATES["like-mistral"]}))
    for source in (file, older, write_model(tmp_path / "newer", "like-mistral")):
        assert shown(model, chats, chat_template=str(source)) == LIKE_MISTRAL
    assert shown(model, chats, chat_template=write(file, TEMPLATES["like-llama3"])) == shown(model, chats)


def test_named_templates_come_along_and_the_models_own_all_go(tmp_path, chats):
    base, donor = write_model(tmp_path / "base", template=None), write_model(tmp_path / "donor", "like-mistral")
    settings = json.loads((base / "tokenizer_config.json").read_text())
    write(base / "tokenizer_config.json", json.dumps(settings | {"chat_template": "old"}))
    for folder, name in ((base, "rag"), (donor, "tool_use")):
        (folder / "additional_chat_templates").mkdir()
        write(folder / "additional_chat_templates" / f"{name}.jinja", name)
    folder = prepared(base, chats, chat_template=str(donor)).description
    assert load_tokenizer(folder).chat_template == {"default": TEMPLATES["like-mistral"], "tool_use": "tool_use"}
    assert json.loads((folder / "tokenizer_config.json").read_text()) == settings


def test_an_end_of_turn_that_the_model_has_no_token_for_is_pointed_out(tmp_path, model, chats):
    notices, file = [], write(tmp_path / "a.jinja", TEMPLATES["like-llama3"].replace("<|eot|>", "<|im_end|>"))
    prepared(model, chats, chat_template=file, notices=notices)
    assert ["ends a turn with '<|im_end|>'" in notice for notice in notices] == [True]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("gone.jinja", None, "No such file"),
        ("gone", None, "no such folder"),
        ("", None, "has no chat template"),
        ("a.jinja", "", "has no chat template"),
        ("a.jinja", "{% for m in messages %}", "endfor"),
        ("a.jinja", "Hello", "leaves out the content"),
        ("tokenizer_config.json", "{}", "another kind of file"),
    ],
)
def test_what_is_no_template_is_refused(tmp_path, model, chats, name, content, cause):
    if content is not None:
        write(tmp_path / name, content)
    with pytest.raises(PlaitError, match=f"--chat-template .*{cause}"):
        prepared(model, chats, chat_template=str(tmp_path / name))


def test_a_checkpoint_carries_the_template_stops_at_its_end_of_turn_and_resumes_alone(tmp_path, chats, cache, capsys):
    base = write_model(tmp_path / "base", template=None)
    make_model(base, vocab_size=VOCAB_SIZE, num_hidden_layers=1, eos_token_id=EOS)
    file = tmp_path / "a.jinja"
    flags = f"--max-steps 2 --seq-len 64 --chat-template {write(file, TEMPLATES['like-llama3'])}"
    whole = Run(tmp_path / "whole", base, chats, flags).train_here()
    run = Run(tmp_path / "run", base, chats, flags).train("--stop-at-step 1")
    for folder in (base, cache):
        shutil.rmtree(folder)
    file.unlink()
    assert main(["train", *run.words[3:-2]]) == 0  # Without --model and --chat-template.
    assert "the data has changed" not in capsys.readouterr().out
    assert_bit_equal(run, whole)
    assert load_tokenizer(run.checkpoint).chat_template == TEMPLATES["like-llama3"]
    generation = json.loads((run.checkpoint / "generation_config.json").read_text())
    assert generation["eos_token_id"] == [EOS, SPECIAL_TOKENS.index("<|eot|>")]
