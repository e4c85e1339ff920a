"""Tokenizers that would change the user's text, and what the preview shows of it."""

import json

import pytest
from tokenizers import Tokenizer, decoders, normalizers, pre_tokenizers

from plait.cli.main import main
from plait.data.readers import files as readers
from plait.errors import PlaitError
from tests.data.fixtures import documents, prepared, shown, write_jsonl, write_model

LIMA = "Lima is the capital."


def changed(model, **parts):
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    for name, part in parts.items():
        setattr(tokenizer, name, part)
    tokenizer.save(str(model / "tokenizer.json"))
    return model


@pytest.mark.parametrize(
    "declared",
    [
        {"tokenizer_class": "LlamaTokenizerFast"},  # Later versions of transformers mend this one themselves.
        {"tokenizer_class": "LlamaTokenizerFast", "auto_map": {"AutoTokenizer": [None, "absent.Tokenizer"]}},
        {"tokenizer_class": "GemmaTokenizerFast"},
    ],
)
def test_a_byte_level_tokenizer_keeps_spaces_whatever_class_it_declares_and_so_does_its_copy(tmp_path, declared):
    from transformers import AutoTokenizer

    model, path = write_model(tmp_path / "model"), write_jsonl(tmp_path / "a.jsonl", [{"text": LIMA}])
    settings = json.loads((model / "tokenizer_config.json").read_text())
    (model / "tokenizer_config.json").write_text(json.dumps(settings | declared))
    assert shown(model, path) == [f"⟦<s>{LIMA}</s>⟧"]
    served = AutoTokenizer.from_pretrained(prepared(model, path).description, trust_remote_code=False)
    assert served.encode(LIMA) == documents(model, path)[0][0][:-1]


def test_a_tokenizer_that_joins_the_users_words_is_refused(tmp_path):
    splits = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.ByteLevel(False)])
    model = changed(write_model(tmp_path / "model"), pre_tokenizer=splits)
    with pytest.raises(PlaitError, match=r"line 2: .*loses the spaces.*'Limaisthecapital"):
        shown(model, write_jsonl(tmp_path / "a.jsonl", [{"text": "one"}, {"text": LIMA}]))


def test_markers_that_swallow_the_space_after_them_are_no_fault(tmp_path):
    model = write_model(tmp_path / "model")
    path = model / "tokenizer.json"
    path.write_text(path.read_text().replace('"rstrip":false', '"rstrip":true'))
    notices, rows = [], [{"text": "<|head|>" + "\n" * 20 + "a<|eot|>\n<|head|>\nb"}]
    assert shown(model, write_jsonl(tmp_path / "a.jsonl", rows), notices=notices) == [
        "⟦<s><|head|>a<|eot|><|head|>b</s>⟧"
    ]
    assert not notices


def test_characters_that_have_no_token_are_counted_and_a_change_of_case_is_not(tmp_path):
    model = changed(write_model(tmp_path / "model", style="pieces"), normalizer=normalizers.Lowercase())
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": it} for it in ("Café", "Лима", "ok", "a 🙂")])
    documents(model, path, notices=(notices := []))
    assert [notice.split(": ", 1)[1] for notice in notices] == [
        f"rows with characters that the tokenizer has no token for, and so loses: 2 (first: {path}, line 2)"
    ]


@pytest.fixture
def like_llama2(tmp_path):
    """It puts a space before each text, whatever that starts with, and its decoder takes one off."""
    return changed(
        write_model(tmp_path / "model", style="pieces"),
        pre_tokenizer=None,
        normalizer=normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]),
        decoder=decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1)]),
    )


@pytest.mark.parametrize("text", ["the user asks why " * 3 + "no", "the user asks   why the user", "x" * 50])
def test_a_long_text_gains_no_space_where_it_is_cut(tmp_path, like_llama2, monkeypatch, text):
    monkeypatch.setattr(readers, "TEXT_DOCUMENT_CHARACTERS", 16)
    (tmp_path / "a.txt").write_text(text)
    parts = [ids[1:-1] for ids, _ in documents(like_llama2, tmp_path / "a.txt")]
    tokenizer = Tokenizer.from_file(str(like_llama2 / "tokenizer.json"))
    tokenizer.no_truncation()
    assert len(parts) > 1
    assert [token for part in parts for token in part] == tokenizer.encode(text, add_special_tokens=False).ids


def test_the_preview_shows_a_trained_space(tmp_path, like_llama2, capsys):
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "why", "completion": " yes"}])
    assert main(["data", "--model", str(like_llama2), "--data", str(path)]) == 0
    assert "why⟦ yes</s>⟧" in capsys.readouterr().out
