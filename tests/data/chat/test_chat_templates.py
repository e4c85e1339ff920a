"""Habits of published templates: what is trained under each, and what the user is told."""

import pytest

from plait.errors import PlaitError
from tests.data.chats import (
    CALLED,
    CALLS,
    LISTED,
    PROMPT,
    TOOLS,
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

HEADED_PROMPT = "{{ '<|head|><|assistant|>' if add_generation_prompt }}"
ASKED = "<|user|>Q<|end|><|assistant|>"
STRIPS_THOUGHT = "{{ m.content.split('</think>')[-1] }}"
OPENS_THOUGHT = "{{ '<|assistant|><think>\n' if add_generation_prompt }}"
SYSTEM_IN_LAST_QUESTION = (
    "{% for m in messages if m.role != 'system' %}<|{{ m.role }}|>{% if loop.last and m.role == 'user' %}"
    "{{ messages[0].content + ' ' if messages[0].role == 'system' }}{% endif %}{{ m.content }}<|end|>{% endfor %}"
) + PROMPT
KEEPS_THOUGHT_SINCE_LAST_QUESTION = template(
    "{% set later = messages[loop.index :] | selectattr('role', 'eq', 'user') | list %}"
    "{{ m.content.split('</think>')[-1].lstrip() if later else m.content }}" + CALLS
)
# Closes its reasoning as it closes an earlier turn, and has other ends for a call and for the last reply.
CHANNELS = template(
    "{% if m.thinking %}{{ m.thinking }}<|end|><|assistant|>{% endif %}{{ m.content }}" + CALLS,
    "{{ '<|call|>' if m.tool_calls else '<|return|>' if loop.last and m.role == 'assistant' else '<|end|>' }}",
)
# Writes a call's result inside the reply, before the words that came with the call.
RESULT_WITHIN_REPLY = (
    "{% for m in messages if m.role != 'tool' %}<|{{ m.role }}|>" + CALLS + "{% if m.tool_calls %}<|tool|>"
    "{% for r in messages if r.role == 'tool' %}{{ r.content }}<|body|>{% endfor %}{% endif %}"
    "{% if m.content %}{{ m.content }}<|end|>{% endif %}{% endfor %}" + PROMPT
)
ALWAYS_PROMPTS = template("<r>{{ m.content }}</r>", prompt="<|assistant|>").replace("<|{{", "<|head|><|{{")
ALWAYS_PROMPTS = ALWAYS_PROMPTS.removesuffix("<|assistant|>") + "<|head|><|assistant|>"

WHOLE = {
    "no end of turn": (
        template(end=""),
        row(user(), assistant(), user(), assistant("B")),
        "<|user|>Q<|assistant|>⟦A<|user|>⟧Q<|assistant|>⟦B<|user|>⟧",
        {"<|user|>"},
    ),
    "no end of turn after calls": (
        template(end=""),
        row(user(), calling(), result(), calling()),
        f"<|user|>Q<|assistant|>⟦{CALLED}<|tool|>⟧3 m<|assistant|>⟦{CALLED}<|tool|>⟧",
        {"<|user|>", "<|tool|>"},
    ),
    "thought cut from the last reply": (
        template(STRIPS_THOUGHT),
        row(user(), assistant("<think>T</think>A")),
        f"{ASKED}⟦<think>T</think>A<|end|>⟧",
        {"<|end|>"},
    ),
    "thought opened by the prompt": (
        template(STRIPS_THOUGHT, prompt=OPENS_THOUGHT),
        row(user(), assistant("<think>\nT\n</think>\n\nA")),
        f"{ASKED}<think>\n⟦T\n</think>\n\nA<|end|>⟧",
        {"<|end|>"},
    ),
    "thought recorded after such a prompt": (
        template(STRIPS_THOUGHT, prompt=OPENS_THOUGHT),
        row(user(), assistant("T</think>A")),
        f"{ASKED}<think>\n⟦T</think>A<|end|>⟧",
        {"<|end|>"},
    ),
    "system text in the last question": (
        SYSTEM_IN_LAST_QUESTION,
        row(system(), user("P"), assistant(), user(), assistant("B")),
        "<|user|>P<|end|><|assistant|>⟦A<|end|>⟧<|user|>S Q<|end|><|assistant|>⟦B<|end|>⟧",
        {"<|end|>"},
    ),
    "channels": (
        CHANNELS,
        row(user(), calling(), result(), assistant(), user(), assistant("B", reasoning="T")),
        f"{ASKED}⟦{CALLED}<|call|>⟧<|tool|>3 m<|end|><|assistant|>⟦A<|end|>⟧{ASKED}⟦T<|end|><|assistant|>B<|return|>⟧",
        {"<|call|>", "<|return|>"},
    ),
    "a result within the reply": (
        RESULT_WITHIN_REPLY,
        row(user(), calling("A"), result()),
        f"{ASKED}⟦{CALLED}<|tool|>⟧3 m<|body|>⟦A<|end|>⟧",
        {"<|tool|>", "<|end|>"},
    ),
    "always prompts": (
        ALWAYS_PROMPTS,
        row(user(), assistant()),
        "<|head|><|user|><r>Q</r><|end|><|head|><|assistant|>⟦<r>A</r><|end|>⟧<|head|><|assistant|>",
        {"<|end|>"},
    ),
    "always ends with instructions": (
        template(
            start="", prompt="<|head|><|system|>Go on<|end|>{{ '<|head|><|assistant|>' if add_generation_prompt }}"
        ).replace("<|{{", "<|head|><|{{"),
        row(user(), assistant()),
        "<|head|><|user|>Q<|end|><|head|><|assistant|>⟦A<|end|>⟧<|head|><|system|>Go on<|end|>",
        {"<|end|>"},
    ),
    "always ends with instructions, and never ends a call": (
        template(
            end="{{ '<|end|>' if not m.tool_calls }}", prompt="<|head|><|system|>Go on<|end|>" + HEADED_PROMPT
        ).replace("<|{{", "<|head|><|{{"),
        row(user(), calling(), result(), calling()),
        f"<|head|><|user|>Q<|end|><|head|><|assistant|>⟦{CALLED}⟧<|head|><|tool|>3 m<|end|>"
        f"<|head|><|assistant|>⟦{CALLED}⟧<|head|><|system|>Go on<|end|>",
        {"<|end|>"},
    ),
    "joins arguments as text": (
        template(
            CALLS.replace("{{ c.function.arguments | tojson }}", "{{ '' + c.function.arguments }}{{ m.content }}")
        ).replace("|>{% for c", "|>{{ m.content }}{% for c"),
        row(user(), assistant(None, tool_calls=[call('{"port":"Oban"}')])),
        f'{ASKED}⟦<call>tide{{"port":"Oban"}}</call><|end|>⟧',
        {"<|end|>"},
    ),
    "prints arguments as they come": (
        template().replace("arguments | tojson", "arguments"),
        row(user(), calling()),
        f"{ASKED}⟦{CALLED}<|end|>⟧",
        {"<|end|>"},
    ),
    "needs arguments": (
        template(),
        row(user(), assistant("", tool_calls=[{"name": "tide"}])),
        f"{ASKED}⟦<call>tide{{}}</call><|end|>⟧",
        {"<|end|>"},
    ),
    "loops over tools that it was not given": (
        template(start="{% for t in tools %}{{ t.function.name }}{% endfor %}"),
        row(user(), assistant()),
        f"{ASKED}⟦A<|end|>⟧",
        {"<|end|>"},
    ),
    "takes only parts": (
        template("{% for part in m.content %}{{ part.text }}{% endfor %}"),
        row(user(), assistant()),
        f"{ASKED}⟦A<|end|>⟧",
        {"<|end|>"},
    ),
    "wants ids of nine characters": (
        template("{{ m.content }}{{ m.tool_call_id }}" + CALLS).replace(
            "<call>", "{{ c.id if c.id | length == 9 else raise_exception('id') }}<call>"
        ),
        row(user(), calling(tool_calls=[call(id="call_0123456789")]), result(tool_call_id="call_0123456789")),
        f"{ASKED}⟦123456789{CALLED}<|end|>⟧<|tool|>3 m123456789<|end|>",
        {"<|end|>"},
    ),
    "writes calls only for no content, and ends only several": (
        template(
            "{% if m.content is none %}" + CALLS + "<|calls_end|>{% else %}{{ m.content }}{% endif %}",
            "{{ '<|end|>' if not m.tool_calls or m.tool_calls[1:] }}",
        ),
        row(user(), calling(), result()),
        f"{ASKED}⟦{CALLED}<|calls_end|>⟧<|tool|>3 m<|end|>",
        {"<|end|>"},
    ),
    "knows no developer": (
        template().replace("in messages", "in messages if m.role != 'developer'"),
        row({"role": "developer", "content": "S"}, user(), assistant()),
        f"<|system|>S<|end|>{ASKED}⟦A<|end|>⟧",
        {"<|end|>"},
    ),
    "compares messages": (
        template("{{ '!' if m == messages[-2] }}{{ m.content }}"),
        row(user(), assistant(), user(), assistant("B", thinking=" ")),
        "<|user|>!Q<|end|><|assistant|>⟦A<|end|>⟧<|user|>!Q<|end|><|assistant|>⟦B<|end|>⟧",
        {"<|end|>"},
    ),
    "escapes results": (
        template("{{ m.content | tojson(ensure_ascii=True) if m.role == 'tool' else m.content }}" + CALLS),
        row(user(), calling(), result('é\n"x"'), assistant(), tools=TOOLS),
        f'{LISTED}{ASKED}⟦{CALLED}<|end|>⟧<|tool|>"\\u00e9\\n\\"x\\""<|end|><|assistant|>⟦A<|end|>⟧',
        {"<|end|>"},
    ),
    "an option": (
        template(start="{{ 'Effort: ' + effort if effort }}"),
        row(user(), assistant(), chat_template_kwargs='{"effort": "high", "unset": null}'),
        f"Effort: high{ASKED}⟦A<|end|>⟧",
        {"<|end|>"},
    ),
    "an option that only the prompt shows": (
        template(prompt=PROMPT + "{{ '<think></think>' if add_generation_prompt and enable_thinking is false }}"),
        row(user(), assistant(), chat_template_kwargs={"enable_thinking": False}),
        f"{ASKED}<think></think>⟦A<|end|>⟧",
        {"<|end|>"},
    ),
    "documents": (
        template(start="{% for d in documents or [] %}{{ d.text }}{% endfor %}"),
        row(user(), assistant(), documents=[{"text": "D"}]),
        f"D{ASKED}⟦A<|end|>⟧",
        {"<|end|>"},
    ),
}


@pytest.mark.parametrize("habit", WHOLE)
def test_the_whole_row_is_rendered_and_the_assistants_part_trained_through_its_stop(tmp_path, habit):
    source, given, text, stops = WHOLE[habit]
    assert seen(tmp_path, source, given) == ([text], [], stops)


LOSSY = {
    "reasoning": (template(), row(user(), assistant(reasoning_content="T")), f"{ASKED}⟦A<|end|>⟧"),
    "reasoning ": (
        KEEPS_THOUGHT_SINCE_LAST_QUESTION,
        row(user(), calling("<think>T</think>\n\n"), result(), assistant(), user(), assistant("B")),
        f"{ASKED}⟦{CALLED}<|end|>⟧<|tool|>3 m<|end|><|assistant|>⟦A<|end|>⟧{ASKED}⟦B<|end|>⟧",
    ),
    "reasoning t": (  # The prompt has closed the block, so a served model would write no thought.
        template(STRIPS_THOUGHT, prompt="{{ '<|assistant|><think></think>' if add_generation_prompt }}"),
        row(user(), assistant("<think>T</think>A")),
        f"{ASKED}⟦A<|end|>⟧",
    ),
    "words beside a tool call": (
        template("{{ m.content if not m.tool_calls }}" + CALLS),
        row(user("Q"), calling("Q")),
        f"{ASKED}⟦{CALLED}<|end|>⟧",
    ),
    "words beside": (
        template().replace(
            "{{ m.content }}", "{{ raise_exception('no') if m.content and m.tool_calls else m.content }}"
        ),
        row(user(), calling("W")),
        f"{ASKED}⟦{CALLED}<|end|>⟧",
    ),
    "tools": (
        template(start=""),
        row(user(), calling(), tools=[{"name": "tide"}]),
        f"{ASKED}⟦{CALLED}<|end|>⟧",
    ),
    "tools, or details": (
        template(start="<|system|>{% for t in tools %}{{ t.function.name }}{% endfor %}<|end|>"),
        row(user(), calling(), tools=TOOLS),
        f"<|system|>tide<|end|>{ASKED}⟦{CALLED}<|end|>⟧",
    ),
    "tool calls": (
        template().replace("m.tool_calls or []", "(m.tool_calls or [])[:1]"),
        row(user(), assistant("", tool_calls=[call(), call()])),
        f"{ASKED}⟦{CALLED}<|end|>⟧",
    ),
    "arguments": (
        template().replace("{{ c.function.arguments | tojson }}", ""),
        row(user(), assistant("", tool_calls=[call({"depth": 7})])),
        f"{ASKED}⟦<call>tide</call><|end|>⟧",
    ),
    "system message": (
        template().replace("in messages", "in messages if m.role != 'system'"),
        row(system("Q"), user(), assistant()),
        f"{ASKED}⟦A<|end|>⟧",
    ),
    "parts of those": (
        template("{{ m.content.split('PS')[0] }}"),
        row(user("QPS more"), assistant()),
        f"{ASKED}⟦A<|end|>⟧",
    ),
    "key 'name'": (template(), row(user(name="Ann"), assistant()), f"{ASKED}⟦A<|end|>⟧"),
    "documents": (template(), row(user(), assistant(), documents=[{"text": "D"}]), f"{ASKED}⟦A<|end|>⟧"),
    "key 'chat_template'": (  # A row cannot bring a template of its own.
        template(start="{# chat_template #}"),
        row(user(), assistant(), chat_template_kwargs={"chat_template": "x"}),
        f"{ASKED}⟦A<|end|>⟧",
    ),
}


@pytest.mark.parametrize("lost", LOSSY)
def test_what_a_template_leaves_out_is_counted_with_the_first_such_row(tmp_path, lost):
    source, given, text = LOSSY[lost]
    texts, notices, _ = seen(tmp_path, source, row(user(), assistant()), given, given)
    assert texts[1:] == [text] * 2
    assert_notices(notices, rf"{lost}.* leaves out: 2 \(first: FILE, line 2\)")


def test_replies_that_no_token_ends_are_pointed_out(tmp_path):
    source = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}"
    assert_notices(seen(tmp_path, source, row(user(), assistant())).notices, "generation will not stop")


def test_a_refusal_gives_the_templates_reason_for_the_chat_as_it_was_written(tmp_path):
    source = template(CALLS + "{{ raise_exception('one call at a time') if (m.tool_calls or [])[1:] else m.content }}")
    with pytest.raises(PlaitError, match=r"line 1: .*one call at a time"):
        seen(tmp_path, source, row(user(), assistant("W", tool_calls=[call(), call()])))


def test_a_name_or_a_number_that_is_left_out_is_counted_though_its_like_is_in_the_text(tmp_path):
    keys_only = "{{ m.content }}{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | join }}"
    rows = row(user(name="Bob"), assistant("Hi Bob")), row(user(), assistant(tool_calls=[call({"depth": 2.5})]))
    notices = seen(tmp_path, template(keys_only + "{% endfor %}"), *rows).notices
    assert_notices(notices, "key 'name'.*line 1", "arguments.*line 2")


def test_parts_are_never_trained_as_python_writes_them(tmp_path):
    with pytest.raises(PlaitError, match="leaves out the content"):
        seen(tmp_path, template("{{ m.content | truncate(12) }}"), row(user(), assistant()))
