"""The forms in which data sets hold chats, their flags, and the rows that are not to be trained."""

import csv
import json

import pyarrow.parquet
import pytest

from plait.errors import PlaitError
from tests.data.chats import (
    CALLED,
    CALLS,
    FUNCTION,
    LISTED,
    MARKERS,
    assert_notices,
    assistant,
    call,
    calling,
    result,
    row,
    seen,
    system,
    template,
    user,
)
from tests.data.fixtures import shown, write_model

THINKS = template("{{ '<think>' + m.reasoning_content + '</think>' if m.reasoning_content }}{{ m.content }}" + CALLS)
ASKED = "<|user|>Q<|end|><|assistant|>"
TIDE = {"name": "tide", "arguments": {"port": "Oban"}}


def sharegpt(*turns, **columns):
    return {"conversations": [{"from": role, "value": text} for role, text in turns]} | columns


def text(words, **more):
    return {"type": "text", "text": words} | more


def test_every_form_of_a_call_gives_the_templates_own(tmp_path):
    as_text = TIDE | {"arguments": '{"port":"Oban"}'}
    rows = [
        sharegpt(
            ("human", "Q"), ("function_call", json.dumps(TIDE)), ("observation", "3 m"), ("gpt", "A"),
            tools=json.dumps([FUNCTION]),
        ),
        row(
            user(), {"role": "assistant", "function_call": as_text},
            {"role": "function", "name": "tide", "content": "3 m"}, assistant(), functions=[FUNCTION],
        ),
        row(
            user(), {"role": "tool_call", "content": json.dumps(as_text)}, {"role": "tool_response", "content": "3 m"},
            assistant(tool_calls=[]), tools=[json.dumps(FUNCTION)],
        ),
        row(user(), assistant(None, tool_calls=json.dumps([TIDE])), result([text("3 m")]), assistant(), tools=FUNCTION),
        row(
            user([text("Q")]), assistant([{"type": "tool_use", "id": "1", "name": "tide", "input": {"port": "Oban"}}]),
            user([{"type": "tool_result", "tool_use_id": "1", "content": "3 m"}]), assistant(), tools=[FUNCTION],
        ),
        row(
            user(), assistant([TIDE | {"type": "tool_call"}, {"type": "tool_response", "text": "3 m"}, text("A")]),
            tools=[FUNCTION],
        ),
        *(
            row(user(), assistant("", tool_calls=[it]), result(), assistant(function_call=blank), tools=[FUNCTION])
            for it, blank in [
                ({"name": "tide", "args": TIDE["arguments"], "type": "tool_call"}, {"name": None, "arguments": None}),
                ({"name": "tide", "input": TIDE["arguments"]}, {"name": "", "arguments": ""}),
                ({"function": {"name": "tide"}, "arguments": TIDE["arguments"]}, "null"),
            ]
        ),
        row(user(), calling("A", tool_responses=[{"name": "tide", "response": "3 m"}]), tools=[FUNCTION]),
    ]  # fmt: skip
    expected = f"{LISTED}{ASKED}⟦{CALLED}<|end|>⟧<|tool|>3 m<|end|><|assistant|>⟦A<|end|>⟧"
    assert seen(tmp_path, template(), *rows)[:2] == ([expected] * len(rows), [])


def test_a_schema_may_be_json_text_and_a_calls_other_keys_are_counted(tmp_path):
    noted = {"name": "tide", "arguments": None, "thoughts": "Look."}
    given = row(user(), assistant("", tool_calls=[noted]), tools=[{"name": "tide", "parameters": '{"a": 1}'}])
    texts, notices, _ = seen(tmp_path, template(), given)
    listed = '<|system|>[{"name": "tide", "parameters": {"a": 1}}]<|end|>'
    assert texts == [f"{listed}{ASKED}⟦<call>tide{{}}</call><|end|>⟧"]
    assert_notices(notices, "calls' key 'thoughts'")


def test_an_agents_words_and_calls_make_one_turn_and_a_result_may_be_any_json(tmp_path):
    calls = [{"role": "tool_call", "content": json.dumps(TIDE)}] * 2
    assert seen(tmp_path, template(), row(user(), assistant("W"), *calls, result({"m": 3}))).texts == [
        f'{ASKED}⟦W{CALLED}{CALLED}<|end|>⟧<|tool|>{{"m": 3}}<|end|>'
    ]


def test_sharegpts_calls_stay_text_under_a_template_that_writes_none(tmp_path):
    given = sharegpt(("human", "Q"), ("function_call", json.dumps(TIDE)))
    texts, notices, _ = seen(tmp_path, template("{{ m.content }}"), given)
    assert texts == [f"{ASKED}⟦{json.dumps(TIDE)}<|end|>⟧"]
    assert_notices(notices, "trained as plain text")


TWO_TURNS = f"<|system|>S<|end|><|user|>P<|end|><|assistant|>⟦B<|end|>⟧{ASKED}⟦A<|end|>⟧"
QUERY = {"system": "S", "query": "Q", "response": "A", "history": [["P", "B"]]}


def test_every_form_of_two_turns_gives_the_same_chat(tmp_path):
    parts = [system(), user("P"), assistant("B"), user(), assistant()]
    rows = [
        QUERY,
        {"prompt": "Q", "response": "A", "history": parts[:3]},
        {"src": ["P", "Q"], "tgt": ["B", "A"], "context": {"system": "S"}},
        {"src": '["P", "Q"]', "tgt": '["B", "A"]', "system": "S"},
        {"conversation": [{"system": "S", "input": "P", "output": "B"}, {"human": "Q", "assistant": "A"}]},
        row(*(it | {"content": [{"type": "text", "value": it["content"]}]} for it in parts), system="S"),
    ]
    assert seen(tmp_path, template(), *rows)[:2] == ([TWO_TURNS] * len(rows), [])


def test_naming_the_columns_keeps_the_history(tmp_path):
    rows = QUERY, QUERY | {"system": None, "history": None}
    assert seen(tmp_path, template(), *rows, column="query,response").texts == [TWO_TURNS, f"{ASKED}⟦A<|end|>⟧"]


def test_a_reply_that_is_flagged_in_any_way_is_not_trained(tmp_path):
    flags = [{"loss": False}, {"train": "False"}, {"loss_weight": 0.0}, {"weight": "0"}, {"loss": False, "weight": 1}]
    rows = [row(user(), assistant("B", **flag), user(), assistant(loss=True, weight=None)) for flag in flags]
    rows.append({"src": ["Q", "Q"], "tgt": ["B", "A"], "label": [0, 1]})
    assert seen(tmp_path, template(), *rows)[:2] == ([f"{ASKED}B<|end|>{ASKED}⟦A<|end|>⟧"] * len(rows), [])


def test_flags_on_parts_of_a_reply(tmp_path):
    detail = [{"begin_offset": 0, "end_offset": 0, "train": False}, {"begin_offset": 1, "end_offset": 1, "train": True}]
    expected = {
        "1⟦2<|end|>⟧": assistant([text("1", loss=False), text("2")]),
        "⟦1⟧ 2 ⟦3<|end|>⟧": assistant([text("1"), text(" 2 ", weight=0), text("3")]),
        "1⟦3<|end|>⟧": assistant([text("1"), text("3", train=True)], train=False),
        "3⟦4<|end|>⟧": assistant("34", train_detail=detail),
        "<think></think>⟦1<|end|>⟧": assistant([text("<think></think>", train=False), text("1")]),
        "<think>1</think>⟦2<|end|>⟧": assistant([{"type": "reasoning", "value": "1", "loss": False}, text("2")]),
        "⟦<think>1</think>3<|end|>⟧": assistant([{"type": "thinking", "thinking": [text("1")]}, text("3")]),
        f"⟦1⟧{CALLED}<|end|>": assistant("1", tool_calls=[call(weight=0)]),
        f"1⟦{CALLED}<|end|>⟧": calling([text("1", loss=False)]),
        "12<|end|>": assistant([text("1", loss=False), text("2", loss=False)]),
    }
    found = seen(tmp_path, THINKS, *(row(user(), reply) for reply in expected.values()))
    assert found[:2] == ([ASKED + reply for reply in expected], [])


@pytest.mark.parametrize(
    ("given", "notice"),
    [
        (row(user(), assistant(weight=0.5)), "weight other than 0 or 1"),
        (row(user(train=True), assistant()), "only the assistant's are trained"),
        (row(user([{"type": "image_url", "image_url": {"url": "a.png"}}, text("Q")]), assistant()), "images"),
        (row(user(), assistant([text("A", masked=True)])), r"part that is not read \('masked'\)"),
        (row(user(), assistant(thinking=True)), "reasoning is not text"),
        ({"instruction": "Q", "output": "A", "tools": "saw", "functions": ["main"]}, "'functions', 'tools'"),
        (row(user(), assistant(), images=["a.png"]), "images.*'images'"),
        (row(user(), assistant(), reasoning="T", source="", id=None), r"not read \('reasoning'\)"),
        ({"instruction": "Q", "output": "A", "rationale": "T"}, r"not read \('rationale'\)"),
    ],
)
def test_what_is_not_read_is_counted(tmp_path, given, notice):
    texts, notices, _ = seen(tmp_path, template(), row(user(), assistant()), given)
    assert texts == [f"{ASKED}⟦A<|end|>⟧"] * 2
    assert_notices(notices, rf"{notice}.*: 1 \(first: FILE, line 2\)")


def test_a_flag_that_is_no_number_is_refused(tmp_path):
    with pytest.raises(PlaitError, match=r"line 1: loss must be true, false or a number from 0 up, not 'some'"):
        seen(tmp_path, template(), row(user(), assistant(loss="some")))


BAD = [
    row(user(), assistant("B"), label=False),
    {"prompt": "Q", "completion": "B", "label": "False"},
    row(user(), assistant("B"), kto_tag=False),
    sharegpt(("human", "Q"), ("gpt", "B"), ("human", "Q"), chosen=assistant(), rejected=assistant("B")),
    {"instruction": "Q", "output": "A", "rejected_response": "B"},
    {"prompt": "Q", "chosen": "A", "rejected": "B"},
    row(user(), assistant("B"), user(), chosen="4", rejected="No"),
    {"src": ["Q"], "tgt": [], "response": ["A", "B"], "sort": [1, 0]},
]


def test_preference_rows_and_bad_answers_are_left_out_by_the_name_of_their_column(tmp_path):
    good = [row(user(), assistant(), label=True, rejected=None), {"text": "T", "label": 0}]
    texts, notices, _ = seen(tmp_path, template(), *BAD, *good)
    assert texts == [f"{ASKED}⟦A<|end|>⟧", "⟦<s>T</s>⟧"]
    patterns = ["label is false.*: 2 .*line 1", "kto_tag", "chosen and rejected.*: 3 .*line 4", "rejected_response"]
    assert_notices(notices, *patterns, "with sort", r"not read \('label'\)")


@pytest.mark.parametrize(("labels", "kept"), [([0, 1, "0"], [1]), ([0, "1", 2, False, "0"], [0, 1, 2, 4])])
def test_a_label_of_0_marks_a_bad_answer_unless_the_column_holds_classes(tmp_path, labels, kept):
    rows = [row(user(), assistant(str(number)), label=label) for number, label in enumerate(labels)]
    texts, notices, _ = seen(tmp_path, template(), *rows)
    assert texts == [f"{ASKED}⟦{number}<|end|>⟧" for number in kept]
    assert_notices(notices, "label is false", *["taken for classes"] * (2 in labels))


def test_a_file_of_preferences_is_refused_with_the_way_to_train_on_the_better_answers(tmp_path):
    pair = {"prompt": "Q", "chosen": [user(), assistant()], "rejected": [user(), assistant("B")]}
    with pytest.raises(PlaitError, match=r"no row to train on: .*chosen and rejected.*--column chosen"):
        seen(tmp_path, template(), pair | {"messages": pair["chosen"]})
    for column in ("chosen", "prompt,chosen", "messages"):
        assert shown(tmp_path / "model", tmp_path / "chats.jsonl", column=column) == [f"{ASKED}⟦A<|end|>⟧"]


def test_columns_that_only_share_a_name_with_those_of_chats_change_nothing(tmp_path):
    spelt = json.dumps([user()])
    rows = [
        row(user(), assistant(weight=float("nan")), rejected=False, functions="none"),
        {"instruction": "Q", "output": spelt},
        {"prompt": "Q", "completion": "A", "history": "edited"},
    ]
    texts, notices, _ = seen(tmp_path, template(), *rows)
    assert texts == [f"{ASKED}⟦A<|end|>⟧", f"{ASKED}⟦{spelt}<|end|>⟧", "<s>Q⟦A</s>⟧"]
    assert_notices(notices, r"\('functions', 'rejected'\)", r"\('history'\)")


def test_tables_are_held_to_the_same_rules(tmp_path):
    model = write_model(tmp_path / "model", template(start="{{ mode }}"), markers=MARKERS)
    rows = [
        row(user(), assistant(), label=label, chat_template_kwargs={"mode": "M"}, topic="x") for label in (False, True)
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    with (tmp_path / "a.csv").open("w") as file:
        csv.writer(file).writerows([rows[0], *(map(json.dumps, it.values()) for it in rows)])
    for name in ("a.parquet", "a.csv"):
        notices = []
        assert shown(model, tmp_path / name, notices=notices) == [f"M{ASKED}⟦A<|end|>⟧"]
        assert_notices(notices, "label is false.*: 1 ", r"not read \('topic'\): 1 ")


def test_a_file_with_endless_names_of_columns_gets_few_notices(tmp_path):
    notices = seen(tmp_path, template(), *({"text": "T", f"key{n}": 1} for n in range(100))).notices
    assert len(notices) < 40
    assert sum(int(notice.split(" (first")[0].split()[-1]) for notice in notices) == 100
