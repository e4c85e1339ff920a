"""Short ways to write chats and templates, and to see what is trained of them."""

import json
import re
from typing import NamedTuple

from tests.data.fixtures import prepared, shown, write_jsonl, write_model

MARKERS = [f"<|{name}|>" for name in ("system", "user", "assistant", "tool", "end", "return", "calls_end")]
PROMPT = "{{ '<|assistant|>' if add_generation_prompt }}"
CALLS = (
    "{% for c in m.tool_calls or [] %}<call>{{ c.function.name }}{{ c.function.arguments | tojson }}</call>{% endfor %}"
)
LISTS_TOOLS = "{% if tools %}<|system|>{{ tools | map(attribute='function') | list | tojson }}<|end|>{% endif %}"

FUNCTION = {"name": "tide", "description": "At a port."}
TOOLS = [{"type": "function", "function": FUNCTION}]
LISTED = f"<|system|>{json.dumps([FUNCTION])}<|end|>"
CALLED = '<call>tide{"port": "Oban"}</call>'


def template(body="{{ m.content }}" + CALLS, end="<|end|>", start=LISTS_TOOLS, prompt=PROMPT):
    return start + "{% for m in messages %}<|{{ m.role }}|>" + body + end + "{% endfor %}" + prompt


def user(content="Q", **more):
    return {"role": "user", "content": content} | more


def assistant(content="A", **more):
    return {"role": "assistant", "content": content} | more


def system(content="S"):
    return {"role": "system", "content": content}


def result(content="3 m", **more):
    return {"role": "tool", "content": content} | more


def call(arguments=None, **more):
    return {"type": "function", "function": {"name": "tide", "arguments": arguments or {"port": "Oban"}}} | more


def calling(content="", **more):
    return assistant(content, **{"tool_calls": [call()]} | more)


def row(*messages, **columns):
    return {"messages": list(messages)} | columns


class Seen(NamedTuple):
    texts: list[str]
    notices: list[str]  # With FILE for the file's path.
    stops: set[str]


def seen(folder, source, *rows, **settings):
    model = write_model(folder / "model", source, markers=MARKERS)
    path, notices = write_jsonl(folder / "chats.jsonl", rows), []
    texts = shown(model, path, notices=notices, **settings)
    description = prepared(model, path, **settings).description
    generation = description / "generation_config.json"
    ids = json.loads(generation.read_text())["eos_token_id"] if generation.exists() else []
    added = json.loads((model / "tokenizer.json").read_text())["added_tokens"]
    stops = {token["content"] for token in added if token["id"] in ids}
    return Seen(texts, [notice.replace(str(path), "FILE") for notice in notices], stops)


def assert_notices(notices, *patterns):
    assert len(notices) == len(patterns), notices
    assert all(any(re.search(pattern, notice) for notice in notices) for pattern in patterns), notices
