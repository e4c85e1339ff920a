"""Messages as chat templates take them, from the forms in which data sets hold them."""

import json
import re
import reprlib
from dataclasses import dataclass, field
from itertools import groupby
from math import isnan
from typing import Any, Literal, NamedTuple

from plait.data.chat.calls import as_call
from plait.data.rows import (
    FLAGS,
    MAX_ROW_CHARACTERS,
    Fields,
    RowError,
    as_number,
    decoded,
    is_filled,
    list_in,
    plain_name,
    string_in,
    with_plain_names,
)

# Templates differ in which of these they read, so a message gets its reasoning under all.
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")

_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_CALLING_ROLES = ("function_call", "function-call", "tool_call", "tool_calls")
_RESULT_ROLES = ("observation", "function", "function_response", "function-response", "tool_response", "tool_result")
_ROLES = dict.fromkeys(("gpt", "chatgpt", "bot", "model", "ai", *_CALLING_ROLES), "assistant") | {"human": "user"}
_ROLES |= dict.fromkeys((*_RESULT_ROLES, "tool_results", "environment"), "tool")
_RESULT_PARTS = ("tool_result", "tool_response", "function_response", "observation")
_PLAIN_ROLES = {it: it for it in _KNOWN_ROLES} | {it: role for it, role in _ROLES.items() if it not in _CALLING_ROLES}
_TAKEN = {*REASONING_KEYS, *FLAGS, "tool_calls", "function_call", "tool_responses", "train_detail"}
_PAIRS = (("human", "assistant"), ("user", "assistant"), ("input", "output"))
MEDIA_KINDS = ("image", "video", "audio")
_CALL_TAGS = re.compile(r"</?tool_call>")

_MEDIA = "rows with images or other media, of which only the text is read"
_ODD_REASONING = "rows whose reasoning is not text, and is left out"
_WEIGHTED = "rows with a weight other than 0 or 1, trained at weight 1"
_FLAGGED = "rows that flag another role's message for training, though only the assistant's are trained"


class Completion(NamedTuple):
    prompt: str
    completion: str


@dataclass
class Notes:
    """What a row says about a message that the template does not get, such as which parts are trained."""

    trained: bool = True
    parts: list[tuple[int, int, bool]] = field(default_factory=list)  # Ranges of the content, and their flags.
    reasoning_trained: bool = True
    calls_trained: list[bool] = field(default_factory=list)
    argument_texts: list[str | None] = field(default_factory=list)  # Each call's arguments, if they came as JSON text.
    calls_text: str | None = None  # The whole message as it came, if its calls were spelt in its content.


class Chat(NamedTuple):
    messages: list[Fields]
    tools: list[Any] | None = None
    options: Fields | None = None  # Further variables for the template.
    notes: dict[int, Notes] | None = None  # By message. Plain messages have none.
    without_template: Completion | None = None  # The same row as plain text, for a model with no chat template.
    content_form: Literal["text", "parts", "null"] = "text"  # "null": text, but None for no words beside a call.

    def trains(self, index: int) -> bool:
        notes = self.notes.get(index) if self.notes else None
        return self.messages[index]["role"] == "assistant" and (notes is None or notes.trained)


class Conversation:
    """Collects a row's messages. What they cannot hold is added to `notices`."""

    def __init__(self, notices: list[str]) -> None:
        self.messages: list[Fields] = []
        self.notes: dict[int, Notes] = {}
        self._notices = notices

    def say(self, role: str, content: str, trained: bool = True) -> None:
        if not trained:
            self.notes[len(self.messages)] = Notes(trained=False)
        self.messages.append({"role": role, "content": content})

    def add(self, given: Any, trained: bool = True) -> None:
        if not isinstance(given, dict):
            raise RowError(f"a message must be an object with a role and content, not {reprlib.repr(given)}")
        role_key, content_key = ("role", "content") if "role" in given else ("from", "value")
        role, content = given.get(role_key), given.get(content_key)
        # The fast path, for a role and a text alone. ShareGPT's messages often have a null weight too.
        is_plain = len(given) == 2 or (len(given) == 3 and given.get("weight", 0) is None)
        is_plain = is_plain and type(role) is str and role in _PLAIN_ROLES
        if is_plain and type(content) is str and len(content) <= MAX_ROW_CHARACTERS:
            self.say(_PLAIN_ROLES[str(role)], content, trained)
            return
        named = with_plain_names(given)
        # A key that only some messages have is null in Parquet and NaN in pandas, which a template would take as given.
        fields = {key: it for key, it in named.items() if it is not None and not (type(it) is float and isnan(it))}
        role_key = "role" if "role" in fields else "from"
        content_key = "content" if "content" in fields or (role_key == "role" and "value" not in fields) else "value"
        says_more = fields.keys() & {"tool_calls", "function_call", "tool_responses", *REASONING_KEYS}
        if role_key in fields and (content_key in named or says_more):
            self._add_message(string_in(fields, role_key), fields.pop(content_key, ""), fields, role_key, trained)
        elif pair := next((pair for pair in _PAIRS if fields.keys() >= set(pair)), None):
            if system := string_in(fields, "system"):
                self.say("system", system)
            self.say("user", string_in(fields, pair[0]))
            others = {key: value for key, value in fields.items() if key not in (*pair, "system")}
            self.add(others | {"role": "assistant", "content": fields[pair[1]]}, trained)
        else:
            raise RowError(f"a message needs role and content (or from and value), not {reprlib.repr(list(fields))}")

    def _add_message(self, given_role: str, content: Any, fields: Fields, role_key: str, trained: bool) -> None:
        del fields[role_key]
        role, is_call = _ROLES.get(name := plain_name(given_role), name), name in _CALLING_ROLES
        if role not in _KNOWN_ROLES:  # Guessing would train on the wrong side of the chat, or on none.
            raise RowError(f"unknown role {reprlib.repr(given_role)}; use system, user, assistant or tool")
        if isinstance(content, list) and role in ("user", "assistant") and any(map(_is_result, content)):
            self._add_around_results(role, content, fields, trained)
            return
        flag = self._flag(fields, role, True)
        message: Fields = {"role": role, "content": ""}
        notes, results = Notes(reasoning_trained=flag), list_in(fields, "tool_responses")
        for key in filter(fields.__contains__, REASONING_KEYS):
            self._add_reasoning(message, fields[key])
        if is_call:
            content = self._take_calls(content, message, notes, flag)
        if role in ("tool", "ipython") and not isinstance(content, str) and not _is_parts(content):
            content = json.dumps(content, ensure_ascii=False, default=str)
        if isinstance(content, list):
            self._add_parts(content, message, notes, flag)
        else:
            message["content"] = string_in({"content": content}, "content")
            notes.parts = self._flagged_ranges(fields, len(message["content"]), flag)
        for key in filter(fields.__contains__, ("tool_calls", "function_call")):
            if is_filled(calls := decoded(fields[key])):
                for call in calls if isinstance(calls, list) else [calls]:
                    self._add_call(call, message, notes, flag)
        message = {key: value for key, value in fields.items() if key not in _TAKEN} | message
        flags = [it for *_, it in notes.parts] + notes.calls_trained
        flags += [notes.reasoning_trained] if "thinking" in message else []
        notes.trained = trained and any(flags or [flag])
        # Gemma's form holds the calls, their results and the answer to those in one message.
        answer = message["content"] if results else ""
        if results:
            message["content"], notes.parts = "", []
        self._append(message, notes, joins=is_call)
        for result in results:
            named = result if isinstance(result, dict) and "response" in result else {"response": result}
            self.add({"role": "tool", "name": named.get("name"), "content": named["response"]})
        if answer:
            self.say("assistant", answer, trained and flag)

    def _add_around_results(self, role: str, parts: list[Any], fields: Fields, trained: bool) -> None:
        """Anthropic's form has tools' results among a message's parts. Each becomes a message, in its place."""
        for are_results, run in groupby(parts, _is_result):
            if not are_results:
                self.add(fields | {"role": role, "content": list(run)}, trained)
                fields = {key: fields[key] for key in FLAGS if key in fields}
                continue
            for part in run:
                key = _key_of_value(part, "result", "output")
                others = {name: it for name, it in part.items() if it and name not in ("type", "tool_use_id", key)}
                result = {"role": "tool", "content": part.get(key)}
                self.add({"tool_call_id": part.get("tool_use_id")} | others | result)

    def _append(self, message: Fields, notes: Notes, joins: bool) -> None:
        """With `joins`, merge a call into the reply before it: agents' logs split what a server has as one turn."""
        index = len(self.messages) - 1
        joins &= message.keys() == {"role", "content", "tool_calls"} and not message["content"]
        if not (joins and index >= 0 and self.messages[index]["role"] == "assistant"):
            self.notes[index + 1] = notes
            self.messages.append(message)
            return
        last, earlier = self.messages[index], self.notes.setdefault(index, Notes())
        earlier.parts = earlier.parts or [(0, len(last["content"]), earlier.trained)]
        if earlier.calls_text or "tool_calls" not in last:
            earlier.calls_text = "\n".join(filter(None, (earlier.calls_text or last["content"], notes.calls_text)))
        last["tool_calls"] = last.get("tool_calls", []) + message["tool_calls"]
        earlier.trained |= notes.trained
        earlier.calls_trained += notes.calls_trained
        earlier.argument_texts += notes.argument_texts

    def _flag(self, fields: Fields, role: str, default: bool) -> bool:
        """Whether a message or a part is trained, by its weight or a similar key."""
        weights = {key: as_number(it) for key, it in fields.items() if key in FLAGS and it not in (None, "")}
        for key, weight in weights.items():
            if weight is None or not weight >= 0:
                raise RowError(f"{key} must be true, false or a number from 0 up, not {reprlib.repr(fields[key])}")
        if weights and all(weights.values()):
            if role != "assistant":
                self._notices.append(_FLAGGED)
            elif set(weights.values()) != {1}:
                self._notices.append(_WEIGHTED)
        return all(weights.values()) if weights else default

    def _flagged_ranges(self, fields: Fields, length: int, flag: bool) -> list[tuple[int, int, bool]]:
        """Axolotl's `train_detail`, whose ends are inclusive. It trains nothing outside the ranges that it lists."""
        if not (details := list_in(fields, "train_detail")):
            return [(0, length, flag)] if length else []
        ranges, at = [], 0
        for detail in details:
            start, last = map((detail if isinstance(detail, dict) else {}).get, ("begin_offset", "end_offset"))
            if not (isinstance(start, int) and isinstance(last, int) and at <= start <= min(last, length - 1)):
                raise RowError("train_detail must list each range's begin_offset and end_offset, in order")
            end = min(last + 1, length)
            ranges += [(at, start, False), (start, end, self._flag(detail, "assistant", flag))]
            at = end
        return [it for it in [*ranges, (at, length, False)] if it[0] < it[1]]

    def _add_parts(self, parts: list[Any], message: Fields, notes: Notes, default: bool) -> None:
        has_media = False
        for given in parts:
            part = {"text": given} if isinstance(given, str) else given
            if not isinstance(part, dict):
                raise RowError(f"a part of a message must be an object such as a text, not {reprlib.repr(part)}")
            kind, flag = part.get("type") or "text", self._flag(part, message["role"], default)
            value = part.get(own := _key_of_value(part))
            has_media |= any(word in f"{kind} {key}" for key in part if is_filled(part[key]) for word in MEDIA_KINDS)
            if kind in ("reasoning", "thinking", "think") and value is not None:
                self._add_reasoning(message, value)
                notes.reasoning_trained = flag
                self._count_unread(part, own)
            elif isinstance(value, str) and (kind in ("text", "refusal") or own == "text"):
                notes.parts.append((len(message["content"]), len(message["content"]) + len(value), flag))
                message["content"] += value
                self._count_unread(part, own)
            elif kind in ("tool_use", "tool_call"):
                filled = {key: it for key, it in part.items() if is_filled(it)}
                self._add_call(value or filled | {"arguments": filled.get("arguments")}, message, notes, flag)
            elif any(is_filled(it) for key, it in part.items() if (key, it) != ("type", "text")):
                has_media = True
        if has_media:
            if not message["content"].strip() and "tool_calls" not in message:
                raise RowError("a message holds only a part that is not text; Plait trains on text alone")
            self._notices.append(_MEDIA)

    def _count_unread(self, part: Fields, own: str) -> None:
        for key in part.keys() - {"type", own, *FLAGS} if len(part) > 2 or "type" not in part else ():
            if is_filled(part[key]) and not any(word in key for word in MEDIA_KINDS):
                self._notices.append(f"rows with a key in a message's part that is not read ({key[:50]!r})")

    def _add_reasoning(self, message: Fields, text: Any) -> None:
        if _is_parts(text) and all(isinstance(part.get("text"), str) for part in text):  # As Mistral gives it.
            text = "".join(part["text"] for part in text)
        if not isinstance(text, str):
            self._notices += [_ODD_REASONING] if text else []
        elif text.strip() and text != (held := message.get("thinking", "")):
            message.update(dict.fromkeys(REASONING_KEYS, f"{held}\n\n{text}" if held else text))

    def _take_calls(self, content: Any, message: Fields, notes: Notes, flag: bool) -> Any:
        """Read the JSON in a message whose role says that it is a call. Returns what is left of the content."""
        words, calls = "", [content]
        if isinstance(content, str):
            has_tags = content.lstrip().startswith("<")
            thought, end, rest = content.rpartition("</think>") if has_tags else ("", "", content)
            words, calls = thought + end, [decoded(it) for it in _CALL_TAGS.split(rest) if it.strip()]
        calls = [call for it in calls for call in (it if isinstance(it, list) else [it])]
        if not calls or not all(isinstance(it, dict) and ("name" in it or "function" in it) for it in calls):
            if isinstance(content, str) and content.strip():
                self._notices.append("rows with a function call that is not JSON with a name, trained as plain text")
            return content
        for call in calls:
            self._add_call(call, message, notes, flag)
        notes.calls_text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False, default=str)
        return words

    def _add_call(self, given: Any, message: Fields, notes: Notes, flag: bool) -> None:
        if not (found := as_call(given)):
            return
        call, text = found
        notes.argument_texts.append(text)
        notes.calls_trained.append(self._flag(call, message["role"], flag))
        message.setdefault("tool_calls", []).append({key: it for key, it in call.items() if key not in FLAGS})


def _key_of_value(part: Fields, *others: str) -> str:
    keys = ("text", "value", "content", str(part.get("type")), *others)
    return next((key for key in keys if part.get(key) is not None), "text")


def _is_result(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _RESULT_PARTS


def _is_parts(content: Any) -> bool:
    """A tool's result may be any JSON, so it is taken for parts only if it has a part of text."""
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        return False
    return any(part.get("type") == "text" or part.keys() == {"text"} for part in content)
