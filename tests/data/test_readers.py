import csv
import gzip
import io
import json
import sys
import types

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from plait.data.readers import files as readers
from plait.data.rows import MAX_NESTING, MAX_ROW_CHARACTERS
from plait.errors import PlaitError
from tests.data.fixtures import documents, shown, write_jsonl

PAIRS = [("Say, café; or", "NA"), ("Agent?\t", "007"), ("two\nlines\u2028", 'He said "hi" 🙂')]
ROWS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]
SHOWN = [f"<s>{prompt}⟦{completion}</s>⟧" for prompt, completion in PAIRS]


def table(delimiter=",", header=("prompt", "completion")):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *PAIRS])
    return text.getvalue()


JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
PROSE = "First café\u2028line.\nSecond line.\n\nNew paragraph.\n"
CLEAN = {"a.jsonl": JSONL, "a.json": json.dumps(ROWS, indent=2) + "\n", "a.csv": table(), "a.tsv": table("\t")}
SAVED_AS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "blank lines": lambda text: f"\n\n{text}\n\n".encode(),
    "no last newline": lambda text: text[:-1].encode(),
    "gzip": lambda text: gzip.compress(text[:9].encode()) + gzip.compress(text[9:].encode()),
    "zstd": lambda text: pyarrow.compress(text.encode("utf-16"), "zstd", asbytes=True),
}


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.mark.parametrize("way", SAVED_AS)
def test_files_as_really_saved_give_the_clean_files_tokens(tmp_path, model, way):
    suffix = {"gzip": ".gz", "zstd": ".zst"}.get(way, "")
    files = CLEAN | {"A.TXT": PROSE}
    paths = [write(tmp_path / "my data [1]" / (name + suffix), SAVED_AS[way](text)) for name, text in files.items()]
    assert shown(model, *paths) == [*SHOWN * len(CLEAN), f"⟦<s>{PROSE.strip()}</s>⟧"]


@pytest.mark.parametrize(
    ("name", "content", "notice"),
    [
        ("a.csv", table(";"), None),
        ("a.csv", table("\t", (" Prompt", "COMPLETION ")), None),
        ("a.csv", table().replace("\nAgent", "\n,\n\nAgent"), None),
        ("a.csv", 'Export of "prompt" data;\n;\n' + table(";"), "lines above a table's header, left out: 1"),
        ("a.csv", table() + "prompt,completion\n", "repeats of a table's header, left out: 1"),
        ("a.csv", table(header=("prompt", " completion")).replace(",NA", ", NA"), "without the spaces"),
        ("a.json", JSONL, None),
        ("a.json", f"```json\n{json.dumps(ROWS)}\n```", "lines of a Markdown fence, left out: 2"),
        ("a.jsonl", f"```jsonl\n{JSONL}```\n", "lines of a Markdown fence, left out: 2"),
        ("a.jsonl", json.dumps(ROWS), None),
        ("a.jsonl", JSONL.replace("\n", "\n \n\ufeff").replace('"prompt"', '"Prompt"'), None),
        (
            "a.jsonl",
            JSONL + '{"text": null}\n{"text": " "}',
            "empty rows, which train nothing: 2 (first: FILE, line 4)",
        ),
    ],
)
def test_other_forms_give_the_same_tokens_and_what_is_left_out_is_told(tmp_path, model, name, content, notice):
    path, notices = write(tmp_path / name, content), []
    assert shown(model, path, notices=notices) == SHOWN
    assert [notice in text.replace(str(path), "FILE") for text in notices] == ([True] if notice else [])


def test_a_row_of_ids_that_holds_no_token_is_counted_as_empty(tmp_path, bare_model):
    rows = [{"input_ids": [1, 2]}, {"input_ids": []}, {"input_ids": [0, 0], "attention_mask": [0, 0]}]
    path, notices = write_jsonl(tmp_path / "a.jsonl", rows), []
    assert documents(bare_model, path, notices=notices) == [([1, 2], [1, 2])]
    assert notices == [f"empty rows, which train nothing: 2 (first: {path}, line 2)"]


def test_a_lone_column_needs_no_delimiter(tmp_path, model):
    path = write(tmp_path / "a.csv", 'Text\nyes, no\n"a;\nb"\n007\n')
    assert shown(model, path) == ["⟦<s>yes, no</s>⟧", "⟦<s>a;\nb</s>⟧", "⟦<s>007</s>⟧"]


@pytest.mark.parametrize("fence", ["```", "~~~~"])
def test_a_markdown_fence_around_a_table_is_no_row(tmp_path, model, fence):
    lone = write(tmp_path / "a.csv", f'Here it is:\n{fence}csv\ntext\nyes\n"a\n{fence}"\n{fence}\n\nAny more?\n')
    notices = []
    assert shown(model, lone, notices=notices) == ["⟦<s>yes</s>⟧", f"⟦<s>a\n{fence}</s>⟧"]
    assert f"lines from a table's closing Markdown fence on, left out: 2 (first: {lone}, line 7)" in notices
    assert shown(model, write(tmp_path / "b.csv", f"{fence}\n{table()}{fence * 2}")) == SHOWN
    assert shown(model, write(tmp_path / "c.csv", f"text\n{fence}\n")) == [f"⟦<s>{fence}</s>⟧"]


def test_a_log_with_control_characters_is_text(tmp_path, model):
    text = "\x1b[1m\x1b[0m50%\b\b\b60%\f\x01 end"
    assert shown(model, write(tmp_path / "a.txt", text)) == [f"⟦<s>{text}</s>⟧"]


def write_arrow(path, rows, writer=pyarrow.ipc.new_stream):
    data = pyarrow.Table.from_pylist(rows)
    with writer(path, data.schema) as file:
        file.write_table(data)
    return path


def test_parquet_and_arrow(tmp_path, model):
    rows = [row | {"image": b"\xff"} for row in ROWS]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet", row_group_size=2)
    arrows = write_arrow(tmp_path / "a.arrow", rows), write_arrow(tmp_path / "b.arrow", rows, pyarrow.ipc.new_file)
    assert shown(model, tmp_path / "a.parquet", *arrows) == SHOWN * 3


def test_lists_are_read_from_parquet_and_from_cells(tmp_path, model):
    messages = [{"role": "user", "content": "why"}, {"role": "assistant", "content": "no", "name": "A"}]
    rows = [{"messages": messages, "input_ids": None}, {"messages": None, "input_ids": [3, 4]}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    cells = write(tmp_path / "a.tsv", f"messages\tinput_ids\n{json.dumps(messages)}\t\n\t[3, 4.0]\n")
    assert (
        documents(model, tmp_path / "a.parquet", cells) == documents(model, write_jsonl(tmp_path / "a.jsonl", rows)) * 2
    )


def test_other_columns_can_be_named(tmp_path, model):
    path = write(tmp_path / "a.csv", table(header=("Question", "Answer")))
    assert shown(model, path, column="question,answer") == SHOWN
    assert shown(model, path, column="Answer") == [f"⟦<s>{answer}</s>⟧" for _, answer in PAIRS]
    with pytest.raises(PlaitError, match=r"nothing matches --column body .*Question,Answer"):
        shown(model, path, column="body")


def test_token_rows_are_used_as_they_are_but_for_masked_padding(tmp_path, bare_model):
    rows = [{"input_ids": [5, 6, 7], "labels": [9, -100, 8]}, {"input_ids": [5, 6, 0], "attention_mask": [1, 1, 0]}]
    assert documents(bare_model, write_jsonl(tmp_path / "a.jsonl", rows)) == [
        ([5, 6, 7], [9, -100, 8]),
        ([5, 6], [5, 6]),
    ]


def test_a_mask_of_the_trained_tokens_stands_for_labels(tmp_path, bare_model):
    row = {"input_ids": [5, 6, 7], "completion_mask": [0, 1, 1]}
    rows = [row, row | {"assistant_masks": [1, 1, 0]}, row | {"labels": [5, -100, 7]}]
    found = documents(bare_model, write_jsonl(tmp_path / "a.jsonl", rows))
    assert [labels for _, labels in found] == [[-100, 6, 7], [-100, 6, -100], [5, -100, 7]]


def test_a_test_split_in_a_folder_of_training_data_is_pointed_out(tmp_path, bare_model):
    for name in ("latest.jsonl", "test-00001.jsonl", "train.jsonl"):
        write(tmp_path / "set" / name, '{"input_ids": [1]}')
    notices = []
    assert len(documents(bare_model, tmp_path / "set", notices=notices)) == 3
    assert ["test-00001.jsonl is trained on too" in notice for notice in notices] == [True]


@pytest.mark.parametrize(("unit", "texts"), [("paragraph", ["a\nb", " c"]), ("line", ["a", "b", " c"])])
def test_text_units(tmp_path, model, unit, texts):
    path = write(tmp_path / "a.txt", "a\r\nb\r\n \r\n\r\n c")
    assert shown(model, path, text_unit=unit) == [f"⟦<s>{text}</s>⟧" for text in texts]


def test_a_large_text_is_cut_between_paragraphs(tmp_path, model, monkeypatch):
    monkeypatch.setattr(readers, "TEXT_DOCUMENT_CHARACTERS", 20)
    path = write(tmp_path / "a.txt", "one two three\n\nfour\nfive six\n\n" + "x" * 25)
    assert shown(model, path) == [f"⟦<s>{text}</s>⟧" for text in ("one two three", "four\nfive six", "x" * 18, "x" * 7)]


JSON_TEXT = st.text('a"\\\n]é🙂', max_size=30)
JSON_VALUES = st.sampled_from([None, False, -1.5e-300, -float("inf"), [[], {"a": [12345]}]]) | JSON_TEXT


@given(st.lists(st.dictionaries(JSON_TEXT, JSON_VALUES, max_size=3), max_size=4), st.integers(1, 40), st.booleans())
def test_a_json_array_reads_the_same_wherever_its_chunks_end(rows, chunk, indent):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(readers, "_JSON_CHUNK", chunk)
        values = readers._JsonValues(io.StringIO(json.dumps(rows, indent=1 if indent else None)), None)
        assert [row for _, row in values.rows()] == rows


GOOD = '{"text": "fine"}\n\n'
DEEP = "[" * MAX_NESTING + "]" * MAX_NESTING
BROKEN = [
    ("a.jsonl", GOOD + '{"text": "cut', "line 3: not valid JSON"),
    ("a.jsonl", GOOD + '{"text": "a",}', "line 3: not valid JSON .*comma"),
    ("a.json", "// Rows\n[]", "line 1: .*JSON has no comments"),
    ("a.jsonl", GOOD + '"text"', "line 3: a row must be an object"),
    ("a.jsonl", GOOD + '{"body": "x"}', "line 3: no known column .*body.* --column"),
    ("a.jsonl", GOOD + '{"text": 7}', "line 3: text must be a string"),
    ("a.jsonl", GOOD + '{"text": "a", "text": "b"}', "line 3: the key 'text' stands twice"),
    ("a.jsonl", GOOD + '{"text": "a", "Text": "b"}', "line 3: two of the keys"),
    ("a.jsonl", GOOD + '{"text": "\\ud83d"}', "line 3: .*not valid Unicode"),
    ("a.jsonl", GOOD + '{"input_ids": [1, 2.5]}', "line 3: input_ids must hold whole numbers, not 2.5"),
    ("a.jsonl", GOOD + '{"input_ids": [1, true]}', "line 3: input_ids must hold whole numbers, not True"),
    ("a.jsonl", GOOD + '{"input_ids": [1, 1e30]}', "line 3: .*outside any vocabulary"),
    ("a.jsonl", GOOD + '{"input_ids": [1, 2], "labels": [2]}', "line 3: input_ids has 2 values and labels has 1"),
    ("a.jsonl", GOOD + f'{{"text": "a", "b": {DEEP}}}', "line 3: the row nests deeper"),
    ("a.jsonl", GOOD + "[" * 100_000, "line 3: the row nests deeper"),
    ("a.jsonl", GOOD.encode("utf-16-le"), "line 1: .*UTF-16 with no byte order mark"),
    ("a.txt", "Привет, мир".encode("utf-16-le"), "line 1: this is not text"),
    ("a.txt", "Привет".encode("utf-16-be"), "line 1: this is not text.*UTF-16"),
    ("a.csv", b"text\none\n" + "two\n".encode("utf-16-le"), "line 3: this is not text"),
    ("a.txt", b"one\ntwo\n" + bytes(100), "line 3: this is not text"),
    ("a.json", b"[\n" + bytes(100), "line 2: this is not text"),
    ("a.json", "[" * 100_000, "line 1: the row nests deeper"),
    ("a.json", f"[{GOOD},\n{{'text': 1}}]", "line 4: not valid JSON"),
    ("a.json", f"[{GOOD}", "line 3: .*expected ',' or ']'"),
    ("a.csv", 'id,text\n1,"a\nb"\n2,yes, no\n', "line 4: the row has 3 cells and the header has 2"),
    ("a.csv", "text,id\na,1\nb\n", "line 3: the row has 1 cells"),
    ("a.csv", 'id,text\n1,a\n2,"open\n3,b\n', "line 3: a quote in this row is not closed"),
    ("a.csv", "text,Text\na,b\n", "line 1: two columns are named 'text'"),
    ("a.csv", "id,text\n1,a\n2,café\n".encode("cp1252"), "line 3: the text after 'caf' is not valid Unicode"),
    ("a.txt", "a\n\nb\ncafé\nc".encode("cp1252"), "line 4: .*save the file as UTF-8"),
    ("a.jsonl.gz", gzip.compress(GOOD.encode())[:-9], "cut short or damaged"),
    ("a.jsonl.zst", pyarrow.compress(GOOD.encode(), "zstd", asbytes=True)[:-3], "cut short or damaged"),
    ("a.parquet", "not Parquet", "at row 1"),
]


@pytest.mark.parametrize(("name", "content", "cause"), BROKEN, ids=[f"{name} {cause}" for name, _, cause in BROKEN])
def test_a_bad_row_is_named_by_file_line_and_cause(tmp_path, model, cache, name, content, cause):
    with pytest.raises(PlaitError, match=f"{name}.*{cause}"):
        documents(model, write(tmp_path / name, content))
    assert not [path for path in cache.iterdir() if path.is_dir()]


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [("a.jsonl", '\n{"text": "', "x"), ("a.json", '[\n{"text": "', "x"), ("a.csv", 'text\n"', "x" * 1023 + "\n")],
    ids=["jsonl", "json", "csv"],
)
def test_an_endless_row_is_refused_at_the_limit(tmp_path, model, name, start, filler):
    path = write(tmp_path / name, start + filler * (MAX_ROW_CHARACTERS // len(filler) + 1))
    with pytest.raises(PlaitError, match="line 2: the row is over the limit of 16,777,216 characters"):
        documents(model, path)


def test_folders_and_globs_are_read_in_order_of_name(tmp_path, bare_model):
    for token, name in enumerate(["a.jsonl", "b/c.jsonl", "d.jsonl", ".hidden.jsonl", "README.md"]):
        write(tmp_path / "set" / name, json.dumps({"input_ids": [token]}))
    (tmp_path / "set" / "b" / "loop").symlink_to(tmp_path / "set")
    notices = []
    assert [ids for ids, _ in documents(bare_model, tmp_path / "set", notices=notices)] == [[0], [1], [2]]
    assert ["README.md" in notice for notice in notices] == [True]
    assert [ids for ids, _ in documents(bare_model, tmp_path / "set" / "*.jsonl")] == [[0], [2]]


def test_a_saved_datasets_rows_are_read_once_after_a_map(tmp_path, bare_model):
    write(tmp_path / "set" / "state.json", "{}")
    for name in ("data-00000-of-00001", "cache-0123456789abcdef", "cache-0123456789abcdef_00000_of_00002"):
        write_arrow(tmp_path / "set" / f"{name}.arrow", [{"input_ids": [1]}])
    assert len(documents(bare_model, tmp_path / "set")) == 1


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("gone.jsonl", "no such data file"),
        ("*.csv", "no such data file"),
        ("a.xlsx", "its format"),
        ("", "no data file"),
    ],
)
def test_missing_data_is_named(tmp_path, bare_model, name, cause):
    write(tmp_path / "set" / "a.xlsx", "")
    with pytest.raises(PlaitError, match=cause):
        documents(bare_model, tmp_path / "set" / name)


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.json", "a.csv"])
@pytest.mark.parametrize("content", ["", "\ufeff\r\n \r\n"])
def test_empty_data_is_named(tmp_path, bare_model, name, content):
    with pytest.raises(PlaitError, match=f"{name} is empty"):
        documents(bare_model, write(tmp_path / name, content))


def test_a_hub_dataset_is_read_from_the_files_that_datasets_keeps(tmp_path, model, monkeypatch):
    def load_dataset(name, config, split, revision, keep_in_memory=None):
        if (name, split) != ("someone/pairs", "test"):
            raise FileNotFoundError("no such dataset")
        files = [{"filename": str(write_arrow(tmp_path / "a.arrow", ROWS))}] if keep_in_memory is False else []
        return types.SimpleNamespace(cache_files=files, info=types.SimpleNamespace(builder_name=config))

    monkeypatch.setitem(sys.modules, "datasets", types.SimpleNamespace(load_dataset=load_dataset))
    notices = []
    assert shown(model, "someone/pairs@json:test", "someone/pairs@csv:test", notices=notices) == SHOWN * 2
    assert ["pairs@csv:test is CSV" in notice for notice in notices] == [True]
    with pytest.raises(PlaitError, match="no such dataset"):
        shown(model, "someone/pears")
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(PlaitError, match="pip install datasets"):
        shown(model, "someone/pairs")
