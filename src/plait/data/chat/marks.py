"""Finding where a template puts each piece of a chat, by rendering the chat again with marks around the pieces."""

import re
from bisect import bisect_right
from difflib import SequenceMatcher
from itertools import accumulate
from os.path import commonprefix
from typing import Any, Literal, NamedTuple

from plait.data.chat.messages import REASONING_KEYS, Chat, Notes
from plait.data.rows import Fields

# A mark is ASCII without letters, so JSON escapes and changes of case keep it. Piece n lies between 2n and 2n + 1.
_MARK = "~9351742#"
_MARKS = re.compile(_MARK + "([0-9]{1,9})~")
_WORDS = re.compile(r"\w+|\s+|.")
_PLAIN = Notes()

Interval = tuple[int, int]  # A start and an end, in characters or in tokens.
Kind = Literal["content", "reasoning", "call", "argument"]


class Piece(NamedTuple):
    """Some text of a message, with no space around it."""

    message: int
    kind: Kind
    text: str
    trained: bool = True
    offset: int = 0  # Where it starts in the message's content, for a piece of that kind.


class Match(NamedTuple):
    """Where a piece stands in the rendered text."""

    start: int
    end: int
    piece: int  # Its index in `Marked.pieces`.


class Located(NamedTuple):
    text: str
    found: list[Match]  # In the order of the text.


class Marked:
    """A chat's pieces, and its messages with marks around those.

    Templates strip messages, and split them at tags such as </think>. So that the marks change none of that, they go
    inside any leading and trailing space, and the content is split into pieces at the `tags` that the template knows.
    """

    def __init__(self, chat: Chat, tags: re.Pattern[str]) -> None:
        self.pieces: list[Piece] = []
        self._chat, self._tags = chat, tags
        self.messages = [self._message(index, message) for index, message in enumerate(chat.messages)]

    def _message(self, index: int, message: Fields) -> Fields:
        notes = (self._chat.notes or {}).get(index, _PLAIN)
        marked = dict(message)
        if reasoning := message.get(REASONING_KEYS[0]):
            marked |= dict.fromkeys(REASONING_KEYS, self._mark(index, "reasoning", reasoning, notes.reasoning_trained))
        marked["content"] = self._content(index, message, notes)
        if calls := message.get("tool_calls"):
            flags = notes.calls_trained or [True] * len(calls)
            marked["tool_calls"] = [self._call(index, call, flag) for call, flag in zip(calls, flags, strict=True)]
        return marked

    def _mark(self, index: int, kind: Kind, text: str, trained: bool = True, offset: int = 0) -> str:
        words, number = text.strip(), 2 * len(self.pieces)
        start = text.find(words[:1])
        self.pieces.append(Piece(index, kind, words, trained, offset + start))
        return f"{text[:start]}{_MARK}{number}~{words}{_MARK}{number + 1}~{text[start + len(words) :]}"

    def _content(self, index: int, message: Fields, notes: Notes) -> str:
        content, chunks, count = message["content"], [], len(self.pieces)
        for at, end, trained in notes.parts or [(0, len(content), True)]:
            for number, chunk in enumerate(self._tags.split(content[at:end])):
                is_words = number % 2 == 0 and chunk and not chunk.isspace()
                chunks.append(self._mark(index, "content", chunk, trained, at) if is_words else chunk)
                at += len(chunk)
        marked, length = "".join(chunks), len(content.rstrip())
        last = self.pieces[-1] if len(self.pieces) > count else None
        # A message with no words needs a place too, and so does a reply that the template may cut at its last tag.
        if "tool_calls" in message or (last and (message["role"] != "assistant" or _stop(last) == length)):
            return marked
        return marked.rstrip() + self._mark(index, "content", "", offset=length) + content[length:]

    def _call(self, index: int, call: Fields, trained: bool) -> Fields:
        function = call["function"] | {"name": self._mark(index, "call", call["function"]["name"], trained)}
        if "arguments" in function:
            function["arguments"] = self._arguments(index, function["arguments"], trained)
        return call | {key: it for key, it in function.items() if key in call} | {"function": function}

    def _arguments(self, index: int, value: Any, trained: bool) -> Any:
        if isinstance(value, dict):
            return {key: self._arguments(index, member, trained) for key, member in value.items()}
        if isinstance(value, list):
            return [self._arguments(index, member, trained) for member in value]
        return self._mark(index, "argument", value, trained) if isinstance(value, str) and value.strip() else value

    def locate(self, rendering: str, text: str | None = None) -> Located:
        """Find the pieces in a `rendering` of the marked messages, or in the unmarked `text` if that is given."""
        parts = _MARKS.split(rendering)
        unmarked, places = "".join(parts[::2]), list(accumulate(map(len, parts[:-1:2])))
        if text is None:
            text = unmarked
        elif text != unmarked:  # The template has looked at a marked piece, to compare it or to measure it.
            places = _aligned(unmarked, text, places)
        marks = [it for it in zip(map(int, parts[1::2]), places, strict=True) if it[0] < 2 * len(self.pieces)]
        found, seen = [], set()
        for position, (mark, at) in enumerate(marks):
            piece = self.pieces[number := mark // 2]
            if mark % 2 and position and marks[position - 1][0] == mark - 1:
                continue
            if number in seen and self._chat.messages[piece.message]["role"] == "assistant":
                continue  # Some templates repeat a call's name above its result.
            seen.add(number)
            if mark % 2:  # The template has cut off the piece's start.
                found.append(Match(at - shared_end(piece.text, text[max(0, at - len(piece.text)) : at]), at, number))
            elif position + 1 < len(marks) and marks[position + 1][0] == mark + 1:
                found.append(Match(at, marks[position + 1][1], number))
            else:
                found.append(Match(at, at + shared_start(piece.text, text[at : at + len(piece.text)]), number))
        return Located(text, found)


def _stop(piece: Piece) -> int:
    return piece.offset + len(piece.text)


def shared_start(one: str, other: str) -> int:
    return len(other) if one.startswith(other) else len(commonprefix([one, other]))  # noqa: RUF071 (these are not paths)


def shared_end(one: str, other: str) -> int:
    return shared_start(one[::-1], other[::-1])


def _aligned(source: str, target: str, places: list[int]) -> list[int]:
    """Map positions in `source` to the matching ones in `target`, by a diff of their words."""
    head = shared_start(source, target)
    tail = shared_end(source[head:], target[head:])
    words = [_WORDS.findall(text[head : len(text) - tail]) for text in (source, target)]
    ours, theirs = (list(accumulate(map(len, it), initial=head)) for it in words)
    matches = SequenceMatcher(None, words[0], words[1]).get_matching_blocks()
    blocks = [(0, 0, head), *((ours[a], theirs[b], ours[a + size] - ours[a]) for a, b, size in matches[:-1])]
    blocks.append((len(source) - tail, len(target) - tail, tail))
    starts = [start for start, _, _ in blocks]

    def moved(place: int) -> int:
        index = bisect_right(starts, place) - 1
        if index and place == starts[index - 1] + blocks[index - 1][2]:
            index -= 1  # What only the target has comes after the place.
        start, there, size = blocks[index]
        return there + min(place - start, size)

    return list(map(moved, places))
