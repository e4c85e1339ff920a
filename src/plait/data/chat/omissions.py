"""Finding what the template left out of a chat, so that the user hears of it."""

import json
import re
from collections.abc import Iterator
from typing import Any

from plait.data.chat.marks import Located, Piece
from plait.data.chat.messages import REASONING_KEYS, Chat
from plait.data.rows import Fields, RowError, is_filled, strings_in

_WORDS = re.compile(r"\w+|\S")
_END_OF_THOUGHT = re.compile(r"[<\[◁]\|?/[\w:]*(think|thought|reason)|<channel\|>", re.IGNORECASE)
# tool_call_id only ties a result to its call, and most templates go by the order instead.
_CHECKED_ELSEWHERE = {"role", "content", "tool_calls", "tool_call_id", *REASONING_KEYS}
_OF_EVERY_CALL = {"id", "type", "index", "function", "name", "arguments"}


def _lacks(what: str) -> str:
    return f"rows whose {what} the chat template leaves out"


REASONING, SYSTEM, TOOLS = _lacks("reasoning"), _lacks("system message"), _lacks("tools, or details of those,")
WORDS_BESIDE_A_CALL, _CALLS = _lacks("words beside a tool call"), _lacks("tool calls or arguments, or some of those,")
_TEXT = _lacks("messages, or parts of those,")


def lost_pieces(pieces: list[Piece], located: Located) -> list[int]:
    """The indices of the pieces that are missing from the text, in whole or in part."""
    text = located.text
    whole = {number for start, end, number in located.found if _is_within(pieces[number].text, text[start:end])}
    if len(whole) == len(pieces):
        return []
    return [number for number, piece in enumerate(pieces) if piece.text and number not in whole]


def _is_within(piece: str, written: str) -> bool:
    """Whether all words of `piece` are in `written`, in order. Spacing, case and JSON escapes do not matter."""
    if piece == written:
        return True
    at, written = 0, written.lower()
    for word in _WORDS.findall(piece):
        places = (written.find(form.lower(), at) for form in (word, json.dumps(word)[1:-1]))
        if (place := next((it for it in places if it >= 0), None)) is None:
            return False
        at = place + len(word)
    return True


def refuse_unknown_turns(chat: Chat, pieces: list[Piece], located: Located) -> None:
    """If the template drops a whole role or a reply's calls, the model would learn to answer what it never saw."""
    written = [pieces[found.piece] for found in located.found]
    roles = {chat.messages[piece.message]["role"] for piece in written}
    calling = {piece.message for piece in written if piece.kind == "call"}
    for index, message in enumerate(chat.messages):
        if "tool_calls" in message:
            if index not in calling and chat.trains(index):
                raise RowError(
                    "the model's chat template does not write this chat's tool_calls; use a model that has tools"
                )
        elif message["role"] not in (*roles, "system", "developer") and message["content"].strip():
            raise RowError(
                f"the model's chat template leaves out message {index + 1} (role {message['role']}); "
                "remove it, or use a model whose template knows that role"
            )


def omissions(chat: Chat, pieces: list[Piece], located: Located) -> set[str]:
    notices = {_notice_for(pieces[number], chat) for number in lost_pieces(pieces, located)}
    text = located.text
    calls = [call["function"] for message in chat.messages for call in message.get("tool_calls", ())]
    if not all(_holds(text, word) for call in calls for word in _keys_and_numbers(call.get("arguments"))):
        notices.add(_CALLS)
    if chat.tools and not _holds_tools(chat.tools, located):
        notices.add(TOOLS)
    return notices


def unused_keys(chat: Chat, text: str, source: str, reserved: set[str]) -> set[str]:
    """Notices for keys of messages, calls and options that the template, whose text is `source`, ignores."""
    notices = set()
    for message in chat.messages:
        for key in message.keys() - _CHECKED_ELSEWHERE if len(message) > 2 else ():
            if (key, message["role"]) == ("name", "tool"):
                continue
            if not _is_used(key, message[key], text, source) or _is_only_mentioned(message[key], chat, text):
                notices.add(_lacks(f"messages' key {key[:50]!r}"))
        for fields in (it for call in message.get("tool_calls", ()) for it in (call, call["function"])):
            for key in fields.keys() - _OF_EVERY_CALL:
                if not _is_used(key, fields[key], text, source + text):  # A template may write the whole call.
                    notices.add(_lacks(f"calls' key {key[:50]!r}"))
    for key, value in (chat.options or {}).items():
        written = value if isinstance(value, list | dict) or _is_prose(value) else True
        if key in reserved or not _is_used(key, written, text, source):
            notices.add(_lacks("documents" if key == "documents" else f"chat_template_kwargs key {key[:50]!r}"))
    return notices


def _is_prose(value: Any) -> bool:
    """A single word may be a switch, which a template reads and does not write."""
    return isinstance(value, str) and (not value or " " in value.strip())


def _is_used(key: str, value: Any, text: str, source: str) -> bool:
    return not is_filled(value) or (key in source and all(_holds(text, it) for it in strings_in(value)))


def _is_only_mentioned(value: Any, chat: Chat, text: str) -> bool:
    """A speaker's name may be in the text just because a message says it."""
    if not (isinstance(value, str) and value.strip() and value in text):
        return False
    return text.count(value) <= sum(message["content"].count(value) for message in chat.messages)


def _notice_for(piece: Piece, chat: Chat) -> str:
    message = chat.messages[piece.message]
    if piece.kind in ("call", "argument"):
        return _CALLS
    if message["role"] in ("system", "developer"):
        return SYSTEM
    if piece.kind == "reasoning" or _END_OF_THOUGHT.search(message["content"], piece.offset):
        return REASONING
    return WORDS_BESIDE_A_CALL if "tool_calls" in message else _TEXT


def _holds(text: str, words: str) -> bool:
    if words in text:
        return True
    forms = (json.dumps(words)[1:-1], json.dumps(words, ensure_ascii=False)[1:-1], repr(words)[1:-1])
    return any(form in text for form in forms) or all(line.strip() in text for line in words.splitlines())


def _keys_and_numbers(value: Any) -> Iterator[str]:
    """The parts of a call's arguments that cannot be marked, and so have to be searched for."""
    if isinstance(value, dict | list):
        yield from value if isinstance(value, dict) else ()
        for member in value.values() if isinstance(value, dict) else value:
            yield from _keys_and_numbers(member)
    elif type(value) in (int, float):
        yield str(value)


def _holds_tools(tools: list[Fields], located: Located) -> bool:
    """Whether the template's own text describes the tools. Their names in calls and messages do not count."""
    text, found = located
    edges = zip([0, *(it.end for it in found)], [*(it.start for it in found), len(text)], strict=True)
    own = "\n".join(text[start:end] for start, end in edges)
    return all(_holds(own, words) for tool in tools for words in _described(tool))


def _described(value: Any) -> Iterator[str]:
    """A tool's names, descriptions and choices. Templates spell types and the rest of a schema in their own ways."""
    for key, member in value.items() if isinstance(value, dict) else ():
        if key in ("name", "description", "enum") and not isinstance(member, dict):
            yield from strings_in(member)
        elif isinstance(member, dict):
            yield from member if key == "properties" else ()
            yield from _described(member)
