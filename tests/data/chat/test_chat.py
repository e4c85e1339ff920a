import functools
import json

import numpy as np
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plait.data.chat.messages import Completion
from plait.data.documents import Columns
from plait.data.rows import RowError
from plait.data.tokenizing.token_bytes import TokenSizes, by_bytes, by_offsets
from plait.data.tokenizing.tokenizer import Encoder, load_tokenizer
from plait.errors import PlaitError
from plait.hub.download import find_model
from tests.data.fixtures import BOS, EOS, TEMPLATES, documents, shown, write_jsonl, write_model


def chat(*turns):
    roles = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}
    return {"messages": [{"role": roles[turn[0]], "content": turn[2:]} for turn in turns]}


def head(role):
    return f"<|head|>{role}<|body|>\n\n"


TWO_TURNS = chat("s Be brief", "u why ", "a yes\n", "u yes", "a café 1")
EXPECTED = {
    "like-llama3": (
        f"<s>{head('system')}Be brief<|eot|>{head('user')}why<|eot|>{head('assistant')}⟦yes<|eot|>⟧"
        f"{head('user')}yes<|eot|>{head('assistant')}⟦café 1<|eot|>⟧"
    ),
    "like-mistral": "<s>[INST] why [/INST]⟦ yes</s>⟧[INST] Be brief\n\nyes[/INST]⟦ café 1</s>⟧",
    "like-qwen3": (
        "<|head|>system\nBe brief<|eot|>\n<|head|>user\nwhy <|eot|>\n<|head|>assistant\n⟦yes\n<|eot|>⟧\n"
        "<|head|>user\nyes<|eot|>\n<|head|>assistant\n⟦<think>\n\n</think>\n\ncafé 1<|eot|>⟧\n"
    ),
    "plain-words": "system: Be brief\nuser: why \nassistant:⟦ yes\n\n⟧user: yes\nassistant:⟦ café 1\n</s>⟧",
}


@pytest.mark.parametrize(("template", "style"), [*((name, "bytes") for name in TEMPLATES), ("like-mistral", "pieces")])
def test_exactly_the_assistants_tokens_are_trained_without_generation_markers(tmp_path, template, style):
    model = write_model(tmp_path / "model", template, style)
    path = write_jsonl(tmp_path / "chats.jsonl", [TWO_TURNS])
    assert shown(model, path) == [EXPECTED[template]]
    [(ids, _)] = documents(model, path)
    assert ids == load_tokenizer(model).apply_chat_template(TWO_TURNS["messages"], return_dict=False)


@pytest.mark.parametrize("before", ["u ", "u why", "s Be brief", "t 7"])
def test_a_header_is_not_trained_even_if_the_template_cannot_prompt_with_it(tmp_path, before):
    model = write_model(
        tmp_path / "model", "{% for m in messages %}<|head|>{{ m.role }}\n{{ m.content }}<|eot|>{% endfor %}"
    )
    [text] = shown(model, write_jsonl(tmp_path / "chats.jsonl", [chat(before, "a yes")]))
    assert text.endswith(f"{before[2:]}<|eot|><|head|>assistant\n⟦yes<|eot|>⟧")


AWKWARD_TEMPLATES = TEMPLATES | {
    # Reads all that transformers passes to a template, and keys that transformers renames or takes out.
    "nosy": (
        "{{ [bos_token, pad_token, tools is none, documents is none] }}{% for m in messages %}<|head|>{{ m.role }}\n"
        "{{ m.reasoning_content }}{{ m | length }}{% generation %}{{ m.content }}{% endgeneration %}<|eot|>{% endfor %}"
        "{{ '<|head|>assistant\n2' if add_generation_prompt }}"
    ),
    # Writes a message differently, or refuses it, for what it holds.
    "fussy": (
        "{% for m in messages %}{{ raise_exception('no smiles') if m.content == '🙂' }}<|head|>{{ m.role }}<|body|>"
        "{{ m.content.replace('\n\n', '\n') }}{{ '!' if m.content.endswith('yes') }}<|eot|>{% endfor %}"
        "{{ '<|head|>assistant<|body|>' if add_generation_prompt }}"
    ),
}
WORDS = st.lists(
    st.sampled_from(["the user", "yes", " ", "\n", "é", "e\u0301", "🙂", "<|eot|>", "<s>", "</s>", "</think>"])
)
TEXTS = WORDS.map("".join)
EXTRAS = st.sampled_from([{}] * 6 + [{"weight": 0}, {"thinking": "hm"}])
ROLES = st.sampled_from(["ua", "uaua", "suaua", "uau", "uaa", "au"])
CHATS = ROLES.flatmap(
    lambda roles: st.tuples(
        *(st.builds(lambda text, extra, r=r: chat(f"{r} {text}")["messages"][0] | extra, TEXTS, EXTRAS) for r in roles)
    )
).map(lambda messages: Columns(None).document({"messages": list(messages)}, []))


@pytest.fixture(scope="module")
def encoders(tmp_path_factory):
    """For a template: the usual encoder, and one that renders twice through transformers and asks for offsets."""

    @functools.cache
    def pair(template):
        folder = write_model(tmp_path_factory.mktemp("short") / "model", AWKWARD_TEMPLATES[template])
        usual, slow = Encoder(folder), Encoder(folder)
        assert usual._sizes
        assert usual._template._direct(False)
        slow._sizes = slow._template._direct = None
        slow._template._render_if_plain = lambda *_: None
        return usual, slow

    return pair


def rendered_or_refused(encoder, document):
    try:
        return encoder.render(document)
    except RowError as error:
        return str(error)


def summary(it):
    return it if isinstance(it, str) else (it.text, it.trained, set(it.stop_tokens), set(it.notices))


def as_lists(found):
    return [(ids.tolist(), labels is None or labels.tolist(), whole) for ids, labels, whole in found]


@pytest.mark.parametrize("template", AWKWARD_TEMPLATES)
@settings(max_examples=25)
@given(batch=st.lists(CHATS | TEXTS | st.builds(Completion, TEXTS, TEXTS.filter(bool)), max_size=4))
def test_the_short_ways_give_the_tokens_and_labels_of_the_slow_way(encoders, template, batch):
    usual, slow = encoders(template)
    kept = []
    for document in batch:
        found, expected = rendered_or_refused(usual, document), rendered_or_refused(slow, document)
        assert summary(found) == summary(expected)
        kept += [] if isinstance(found, str) else [found]
    assert as_lists(usual.encode(kept, [])) == as_lists(slow.encode([it], [])[0] for it in kept)


@pytest.mark.parametrize("reach", ["messages.pop()", "m.content.__class__.__name__"])
def test_a_template_stays_in_its_sandbox_once_the_probe_has_passed(tmp_path, reach):
    template = TEMPLATES["like-llama3"].replace("| trim }}", f"}}}}{{{{ {reach} if m.content == 'no' }}}}")
    path = write_jsonl(tmp_path / "chats.jsonl", [chat("u why", "a yes"), chat("u why", "a no")])
    with pytest.raises(PlaitError, match=r"line 2: .*unsafe"):
        documents(write_model(tmp_path / "model", template), path)


def test_a_tokenizer_that_renders_in_its_own_way_is_always_asked(tmp_path, model, monkeypatch):
    kind = type(load_tokenizer(model))
    apply = kind.apply_chat_template
    monkeypatch.setattr(kind, "apply_chat_template", lambda *args, **options: "1" + apply(*args, **options))
    path = write_jsonl(tmp_path / "chats.jsonl", [TWO_TURNS])
    assert shown(model, path) == ["1" + EXPECTED["like-llama3"]]


def test_thought_is_trained_where_the_template_keeps_it(tmp_path):
    model = write_model(tmp_path / "model", "like-qwen3")
    row = chat("u why", "a <think>\nhm\n</think>\n\nno", "u why", "a <think>\nah\n</think>\n\nyes")
    turn = "<|head|>user\nwhy<|eot|>\n<|head|>assistant\n"
    assert shown(model, write_jsonl(tmp_path / "chats.jsonl", [row])) == [
        f"{turn}⟦no<|eot|>⟧\n{turn}⟦<think>\nah\n</think>\n\nyes<|eot|>⟧\n"
    ]


ASKED = f"{head('user')}why<|eot|>"
REPLY = head("assistant")


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (chat("u why", "a assistant"), f"{ASKED}{REPLY}⟦assistant<|eot|>⟧"),
        (chat("u why", "a a<|eot|>b"), f"{ASKED}{REPLY}⟦a<|eot|>b<|eot|>⟧"),
        (chat(f"u {REPLY}x", "a x"), f"{head('user')}{REPLY}x<|eot|>{REPLY}⟦x<|eot|>⟧"),
        (chat("u why", "a ", "u why"), f"{ASKED}{REPLY}⟦<|eot|>⟧{ASKED}"),
        (chat("u ", "a no"), f"{head('user')}<|eot|>{REPLY}⟦no<|eot|>⟧"),
        (chat("u why", "a no", "a yes"), f"{ASKED}{REPLY}⟦no<|eot|>⟧{REPLY}⟦yes<|eot|>⟧"),
        (chat("a Hello", "u why"), f"{REPLY}⟦Hello<|eot|>⟧{ASKED}"),
        (chat("u why", "a \ufdd00\ufdd1 🙂"), f"{ASKED}{REPLY}⟦\ufdd00\ufdd1 🙂<|eot|>⟧"),
    ],
)
def test_awkward_chats(tmp_path, model, row, expected):
    assert shown(model, write_jsonl(tmp_path / "chats.jsonl", [row])) == ["<s>" + expected]


def with_tool_call():
    row = chat("u why", "a ", "t 42", "a yes")
    row["messages"][1] = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "look_up"}}]}
    return row


def test_a_tool_call_is_trained_and_its_result_is_not(tmp_path, model):
    assert shown(model, write_jsonl(tmp_path / "chats.jsonl", [with_tool_call()])) == [
        f'<s>{ASKED}{REPLY}⟦{{"name": "look_up"}}<|call|>⟧{head("tool")}42<|eot|>{REPLY}⟦yes<|eot|>⟧'
    ]


def calling(arguments):
    row = with_tool_call()
    row["messages"][1]["tool_calls"][0]["function"]["arguments"] = arguments
    return row


def test_a_calls_arguments_are_written_alike_from_an_object_from_text_and_from_parquet(tmp_path, model):
    rows = [calling({"a": 1}), calling({"b": 2})]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "chats.parquet")
    as_text = write_jsonl(tmp_path / "text.jsonl", [calling('{"a":1}'), calling('{"b": 2}')])
    found = shown(model, write_jsonl(tmp_path / "chats.jsonl", rows), as_text, tmp_path / "chats.parquet")
    assert '⟦{"name": "look_up", "arguments": {"a": 1}}<|call|>⟧' in found[0]
    assert found == found[:2] * 3


def test_values_that_a_table_holds_as_json_text_give_the_tokens_of_json_lines(tmp_path, model):
    """`datasets` stores messages and calls so wherever their keys or types differ."""
    row = calling({"a": None, "b": "007"})
    as_json = pyarrow.array(map(json.dumps, row["messages"]), pyarrow.json_())
    texts = pyarrow.array(['"a\\n"', "42", '{"a":1}', "null"], pyarrow.json_())
    tables = [{"messages": pyarrow.ListArray.from_arrays([0, 4], as_json)}, {"text": texts}]
    for name, columns in zip("ab", tables, strict=True):
        pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / f"{name}.parquet")
    rows = [row, *({"text": text} for text in ("a\n", "42", '{"a":1}', "null"))]
    assert shown(model, tmp_path / "*.parquet") == shown(model, write_jsonl(tmp_path / "a.jsonl", rows))


def test_a_system_column_is_never_dropped(tmp_path, model):
    row = {"system": "S", "prompt": "why", "completion": chat("a no")["messages"]}
    assert shown(model, write_jsonl(tmp_path / "a.jsonl", [row])) == [
        f"<s>{head('system')}S<|eot|>{ASKED}{REPLY}⟦no<|eot|>⟧"
    ]
    with pytest.raises(PlaitError, match=r"line 1: .*no place for system"):
        shown(model, write_jsonl(tmp_path / "a.jsonl", [row | {"completion": "no"}]))


@pytest.fixture(scope="module")
def backend(model):
    return load_tokenizer(model).backend_tokenizer


@given(st.lists(st.sampled_from(["the user", " ", "\n", "é", "🙂", "<|eot|>", "yes"]), min_size=1), st.data())
def test_counting_bytes_finds_the_tokens_that_offsets_do(backend, words, data):
    text = "".join(words)
    start = data.draw(st.integers(0, len(text) - 1))
    spans = [(start, data.draw(st.integers(start + 1, len(text))))]
    encoding = backend.encode(text, add_special_tokens=False)
    edges = TokenSizes(backend).edges(np.array([BOS, *encoding.ids]))[1:]
    assert by_bytes(edges, text, spans) == by_offsets(encoding.offsets, spans)


def test_a_tokenizer_that_drops_characters_does_not_shift_the_trained_tokens(tmp_path):
    path = write_model(tmp_path / "model") / "tokenizer.json"
    path.write_text(path.read_text().replace('"lstrip":false', '"lstrip":true'))
    row = {"prompt": "why      <|body|>12", "completion": "34"}
    assert shown(path.parent, write_jsonl(tmp_path / "a.jsonl", [row])) == ["<s>why<|body|>12⟦34</s>⟧"]


def test_earlier_replies_in_a_prompt_or_of_weight_zero_are_not_trained(tmp_path, model):
    messages = chat("u why", "a no", "u why", "a yes")["messages"]
    rows = [
        {"prompt": messages[:3], "completion": messages[3:]},
        {"messages": [messages[0], messages[1] | {"weight": 0}, *messages[2:]]},
    ]
    expected = f"<s>{ASKED}{REPLY}no<|eot|>{ASKED}{REPLY}⟦yes<|eot|>⟧"
    assert shown(model, write_jsonl(tmp_path / "chats.jsonl", rows)) == [expected] * 2


def test_sharegpt_and_alpaca_give_the_tokens_of_messages(tmp_path, model):
    turns = [("system", "S"), ("human", "Add\n\n1 2"), ("gpt", "3")]
    rows = [
        chat("s S", "u Add\n\n1 2", "a 3"),
        {"conversations": [{"from": role, "value": text} for role, text in turns]},
        {"system": "S", "instruction": "Add", "input": "1 2", "output": "3", "text": "a rendering that Alpaca keeps"},
        {
            "system": "S",
            "messages": [
                {"role": "User", "content": [{"type": "text", "text": "Add\n\n1 2"}]},
                {"role": "assistant", "content": "3"},
            ],
        },
    ]
    first, *others = documents(model, write_jsonl(tmp_path / "chats.jsonl", rows))
    assert others == [first] * 3


def test_completions_and_alpaca_need_no_template(tmp_path):
    model = write_model(tmp_path / "model", template=None)
    rows = [{"prompt": "why", "completion": " yes"}, {"instruction": "Add", "input": "", "output": "3"}]
    assert shown(model, write_jsonl(tmp_path / "a.jsonl", rows)) == ["<s>why⟦ yes</s>⟧", "<s>Add\n\n⟦3</s>⟧"]


def test_eos_is_trained_though_it_is_the_pad_token_and_bos_stands_once(tmp_path):
    model = write_model(tmp_path / "model", "like-mistral")
    rows = [
        {"text": "why"},
        {"text": "<s>why</s>"},
        {"prompt": "<s>why", "completion": " no</s>"},
        chat("u why", "a no"),
    ]
    found = documents(model, write_jsonl(tmp_path / "rows.jsonl", rows))
    assert len(found) == 4
    for ids, labels in found:
        assert (ids[0], ids.count(BOS), ids.count(EOS), labels[-1]) == (BOS, 1, 1, EOS)


@pytest.mark.parametrize(
    ("template", "row", "cause"),
    [
        (None, chat("u why", "a no"), "no chat template"),
        ("{{ raise_exception('roles must alternate') }}", chat("u why", "a no"), "roles must alternate"),
        ("like-mistral", chat("u why", "t 42", "a no"), r"leaves out message 2 \(role tool\)"),
        ("like-qwen3", with_tool_call(), "does not write this chat's tool_calls"),
        ("like-llama3", {"conversations": [{"from": "Bob", "value": "Hi"}]}, "unknown role 'Bob'"),
        ("like-llama3", {"messages": [{"role": "user", "text": "Hi"}]}, "needs role and content"),
        ("like-llama3", {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "not text"),
    ],
)
def test_a_chat_that_cannot_be_trained_as_written_is_refused(tmp_path, template, row, cause):
    path = write_jsonl(tmp_path / "chats.jsonl", [{"text": "fine"}, row])
    with pytest.raises(PlaitError, match=f"chats.jsonl, line 2: .*{cause}"):
        documents(write_model(tmp_path / "model", template), path)


@pytest.mark.hub
def test_smollm2_chats(tmp_path):
    model = find_model("HuggingFaceTB/SmolLM2-135M-Instruct", weights=False)
    path = write_jsonl(tmp_path / "chats.jsonl", [TWO_TURNS])
    assert shown(model, path) == [
        "<|im_start|>system\nBe brief<|im_end|>\n<|im_start|>user\nwhy <|im_end|>\n<|im_start|>assistant\n"
        "⟦yes\n<|im_end|>⟧\n<|im_start|>user\nyes<|im_end|>\n<|im_start|>assistant\n⟦café 1<|im_end|>⟧\n"
    ]
    [(ids, _)] = documents(model, path)
    assert ids == load_tokenizer(model).apply_chat_template(TWO_TURNS["messages"], return_dict=False)
