"""Variants of a chat to try on a template, since templates disagree on the form of calls, tools and content."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial, reduce
from itertools import chain, combinations

from plait.data.chat.messages import Chat, Notes
from plait.data.chat.omissions import WORDS_BESIDE_A_CALL
from plait.data.rows import Fields

Change = Callable[[Chat], Chat]

_CALLS_AS_TEXT = "rows whose function calls are trained as plain text, since the chat template does not write calls"
_MOST_AT_ONCE = 3
_ID_LENGTH = 9  # Mistral's templates insist on it.


def variants(chat: Chat) -> Iterator[tuple[Chat, list[str]]]:
    """The chat as it is, and then with ever more changes. Those that lose something come last, with a notice."""
    yield chat, []
    yield from ((it, []) for it in _equivalents(chat))
    for change, notice in ((_without_words_beside_calls, WORDS_BESIDE_A_CALL), (_with_calls_as_text, _CALLS_AS_TEXT)):
        if (changed := change(chat)) != chat:
            yield from ((it, [notice]) for it in chain([changed], _equivalents(changed)))


def _equivalents(chat: Chat) -> Iterator[Chat]:
    changes = [change for change in _CHANGES if change(chat) != chat]
    for count in range(1, _MOST_AT_ONCE + 1):
        for chosen in combinations(changes, count):
            yield reduce(lambda it, change: change(it), chosen, chat)


def _without_words_beside_calls(chat: Chat) -> Chat:
    return chat._replace(
        messages=[it | {"content": ""} if "tool_calls" in it else it for it in chat.messages],
        notes=chat.notes and {at: replace(it, parts=[]) if it.calls_trained else it for at, it in chat.notes.items()},
    )


def _with_calls_as_text(chat: Chat) -> Chat:
    """ShareGPT's calls as the text that they came as."""
    spelt = {index: it for index, it in (chat.notes or {}).items() if it.calls_text}
    messages = [
        {key: it for key, it in message.items() if key != "tool_calls"} | {"content": spelt[index].calls_text}
        if index in spelt
        else message
        for index, message in enumerate(chat.messages)
    ]
    notes = (chat.notes or {}) | {
        index: Notes(trained=it.trained and all(it.calls_trained) and all(flag for *_, flag in it.parts))
        for index, it in spelt.items()
    }
    return chat._replace(messages=messages, notes=notes) if spelt else chat


def _with_null_content(chat: Chat) -> Chat:
    has_calls = any("tool_calls" in message for message in chat.messages)
    return chat._replace(content_form="null") if has_calls and chat.content_form == "text" else chat


def _with_role(old: str, new: str, chat: Chat) -> Chat:
    return chat._replace(messages=[it | {"role": new} if it["role"] == old else it for it in chat.messages])


def _with_calls(change: Callable[[Fields, str | None], Fields], chat: Chat) -> Chat:
    messages = list(chat.messages)
    for index, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            texts = (chat.notes or {}).get(index, Notes()).argument_texts or [None] * len(calls)
            messages[index] = message | {"tool_calls": list(map(change, calls, texts))}
    return chat._replace(messages=messages)


def _arguments_as_text(call: Fields, text: str | None) -> Fields:
    text = text or json.dumps(call["function"].get("arguments", {}), ensure_ascii=False, default=str)
    return call | {"function": call["function"] | {"arguments": text}}


def _flat(call: Fields, _: str | None) -> Fields:
    return call | call["function"]


def _with_bare_tools(chat: Chat) -> Chat:
    tools = chat.tools and [it["function"] if isinstance(it.get("function"), dict) else it for it in chat.tools]
    return chat._replace(tools=tools)


def _with_defaults(chat: Chat) -> Chat:
    """Add the keys that a server's API would have added or demanded, and tie each result to its call."""
    messages: list[Fields] = []
    waiting: list[Fields] = []
    for index, message in enumerate(chat.messages):
        added: Fields = {}
        if calls := message.get("tool_calls"):
            waiting = [
                {"id": f"c{index:05}{number:03}", "type": "function"} | call | {"function": _filled(call["function"])}
                for number, call in enumerate(calls)
            ]
            added = {"tool_calls": list(waiting)}
        elif message["role"] in ("tool", "ipython") and waiting:
            call = next((it for it in waiting if it["id"] == message.get("tool_call_id")), waiting[0])
            waiting.remove(call)
            added = {"tool_call_id": call["id"], "name": call["function"]["name"]} | message
        messages.append(message | added)
    return chat._replace(messages=messages, tools=chat.tools and list(map(_described, chat.tools)))


def _filled(function: Fields) -> Fields:
    return function | {"arguments": function.get("arguments") or {}}


def _described(tool: Fields) -> Fields:
    if not isinstance(function := tool.get("function"), dict):
        return tool
    defaults = {"description": "", "parameters": {"type": "object", "properties": {}}}
    return tool | {"function": function | {key: it for key, it in defaults.items() if function.get(key) is None}}


def _with_short_ids(chat: Chat) -> Chat:
    def short(identity: object) -> str:
        return "".join(filter(str.isalnum, str(identity)))[-_ID_LENGTH:].rjust(_ID_LENGTH, "0")

    chat = _with_calls(lambda call, _: call | {"id": short(call["id"])}, _with_defaults(chat))
    results = [it | {"tool_call_id": short(it["tool_call_id"])} if "tool_call_id" in it else it for it in chat.messages]
    return chat._replace(messages=results)


_CHANGES: tuple[Change, ...] = (
    partial(_with_role, "developer", "system"),
    partial(_with_role, "ipython", "tool"),
    _with_defaults,
    partial(_with_calls, _arguments_as_text),
    _with_short_ids,
    _with_null_content,
    partial(_with_calls, _flat),
    _with_bare_tools,
    *(partial(_with_role, "tool", name) for name in ("ipython", "observation", "function")),
)
