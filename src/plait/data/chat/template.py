"""Rendering a chat with the model's template, and finding the assistant's part of the text.

Few templates mark that part, and many render a turn differently once another follows it, so rendering ever longer
prefixes does not find it. Instead the chat is rendered a second time with marks around each piece of its messages
(marks.py). That shows where the replies are (replies.py), and what the template left out (omissions.py).

Most chats skip the second rendering: their text is their messages set in a frame that was learnt once for those roles.
"""

import inspect
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from plait.data.chat import omissions
from plait.data.chat.direct import direct_rendering
from plait.data.chat.marks import Interval, Located, Marked
from plait.data.chat.messages import REASONING_KEYS, Chat
from plait.data.chat.replies import Replies
from plait.data.chat.serving import with_last_reasoning, with_prompt_of, with_whole_prompt
from plait.data.chat.turn_format import TAG, Markup, TurnFormat
from plait.data.chat.variants import variants
from plait.data.rows import Fields, RowError

NEVER_STOPS = "warning: rows whose replies end in no special token, so that generation will not stop there by itself"
_PROBE_TOOL = {"name": "probe_tool", "description": "x", "parameters": {"type": "object", "properties": {}}}
_PROBE_TOOLS = [{"type": "function", "function": _PROBE_TOOL}]
_LONGEST_SWITCH = 16  # A longer string is content, not a switch that changes how turns are written.

Switches = tuple[tuple[str, Any], ...]  # The template's options that are flags or short words, such as enable_thinking.


class RenderedChat(NamedTuple):
    text: str
    trained: list[Interval]
    stop_tokens: Collection[str]
    notices: Collection[str] = ()


class _Frame(NamedTuple):
    """What the template writes around messages of some roles, if it writes each once and in order."""

    around: list[str]
    margins: dict[int, tuple[int, int]]  # How many characters are trained before and after each reply.
    added: str  # An end of turn that the template leaves to the next role.
    stop_tokens: Collection[str]


class _Style(NamedTuple):
    """What probing has shown of the template, for one choice of tools and switches."""

    turns: TurnFormat
    base: Chat  # An empty chat, with the form of content and tools that the template accepts.


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._markup = Markup((it.content for it in tokenizer.added_tokens_decoder.values()), tokenizer.eos_token)
        held = tokenizer.chat_template
        self._source: str = held if isinstance(held, str) else "\n".join(held.values())
        known = set(re.findall(rf"{TAG}|/\w*think\b", self._source))
        known |= {token for token in self._markup.odd if token in self._source}
        self._tags = re.compile(f"({'|'.join(map(re.escape, sorted(known, key=len, reverse=True))) or '(?!)'})")
        # A row's options are variables of the template, and must not steer the call that renders it.
        self._reserved = {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters} - {"documents"}
        self._direct: Callable[[bool], Callable[..., str] | None] | None = lru_cache(
            lambda has_tools: direct_rendering(tokenizer, _PROBE_TOOLS if has_tools else None)
        )
        self._style = lru_cache(maxsize=64)(self._learn_style)
        self._frame = lru_cache(maxsize=256)(self._learn_frame)

    def usual_turns(self) -> TurnFormat:
        try:
            return self._style(False, ()).turns
        except RowError:
            return self._style(True, ()).turns

    def render(self, chat: Chat) -> RenderedChat:
        """Try variants of the chat, until the template accepts one and renders it well."""
        switches = _switches(chat.options) if chat.options else ()
        turns, base = self._style(bool(chat.tools), switches)
        if base.tools == [] or base.content_form != "text":
            chat = chat._replace(tools=chat.tools or base.tools, content_form=base.content_form)
        refusal = best = None
        for variant, notices in variants(chat):
            if best and notices:
                break
            try:
                text = self._apply(variant, variant.messages)
                if plain := self._render_if_plain(variant, text, switches, turns):
                    return plain._replace(notices=[*plain.notices, *notices]) if notices else plain
                rendered = self._render_with_marks(variant, text, turns, notices)
            except RowError as error:
                refusal = refusal or error
                continue
            if not self._may_do_better(variant, rendered):
                return rendered
            best = best or rendered
        if best is None:
            raise refusal or AssertionError
        return best

    def _may_do_better(self, chat: Chat, rendered: RenderedChat) -> bool:
        """Whether the template seems to expect another variant of the chat, though it did not refuse this one."""
        if omissions.SYSTEM in rendered.notices and any(it["role"] == "developer" for it in chat.messages):
            return True
        if omissions.TOOLS in rendered.notices and self._wants_bare_tools and "function" in (chat.tools or [{}])[0]:
            return True
        # A template that expects JSON text writes an object as Python would.
        if "{'" not in rendered.text:
            return False
        arguments = (call["function"].get("arguments") for it in chat.messages for call in it.get("tool_calls", ()))
        replies = "".join(rendered.text[start:end] for start, end in rendered.trained)
        return any(it and isinstance(it, dict) and repr(it) in replies for it in arguments)

    @cached_property
    def _wants_bare_tools(self) -> bool:
        def writes(tools: list[Fields]) -> bool:
            try:
                return "probe_tool" in self._apply(Chat([], tools), [{"role": "user", "content": "x"}], True)
            except RowError:
                return False

        return not writes(_PROBE_TOOLS) and writes([_PROBE_TOOL])

    def _render_if_plain(self, chat: Chat, text: str, switches: Switches, turns: TurnFormat) -> RenderedChat | None:
        """No second rendering is needed if `text` is just the messages set in the usual frame for their roles."""
        messages, notes = chat.messages, chat.notes
        has_more = max(map(len, messages)) > 2
        if chat.tools or (has_more and any("tool_calls" in it or REASONING_KEYS[0] in it for it in messages)):
            return None
        if notes and any(it.trained and not flag for it in notes.values() for *_, flag in it.parts):
            return None
        frame = self._frame(tuple([message["role"] for message in messages]), switches)
        if frame is None:
            return None
        contents = [message["content"] for message in messages]
        # A reply may spell out what the generation prompt holds already.
        if (prompted := turns.prompt_after_opening[:1]) and any(it.lstrip().startswith(prompted) for it in contents):
            return None
        for written in (contents, list(map(str.strip, contents))):
            parts = list(map(str.__add__, frame.around, written))
            if "".join(parts) + frame.around[-1] == text:
                ends = list(accumulate(map(len, parts)))
                trained = [
                    (ends[index] - len(written[index]) - before, ends[index] + after)
                    for index, (before, after) in frame.margins.items()
                    if not notes or chat.trains(index)
                ]
                notices = self._unused(chat, text) if has_more or chat.options else ()
                stop_tokens = frame.stop_tokens if trained else ()
                return _with_stop_notice(RenderedChat(text + frame.added, trained, stop_tokens, notices))
        return None

    def _render_with_marks(self, chat: Chat, text: str, turns: TurnFormat, notices: list[str]) -> RenderedChat:
        marked, render = Marked(chat, self._tags), partial(self._apply, chat)
        located = marked.locate(render(marked.messages), text)
        omissions.refuse_unknown_turns(chat, marked.pieces, located)
        lacking = omissions.omissions(chat, marked.pieces, located)
        if chat.trains(len(chat.messages) - 1):
            served = self._as_served(chat, marked, located, turns, lacking)
            if served is not located:
                located, lacking = served, omissions.omissions(chat, marked.pieces, served)
        replies = Replies(chat, marked, located, turns, self._markup, render)
        lacking |= self._unused(chat, located.text)
        return _with_stop_notice(
            RenderedChat(replies.text, replies.intervals, replies.stop_tokens, [*lacking, *notices])
        )

    def _as_served(self, chat: Chat, marked: Marked, located: Located, turns: TurnFormat, lacking: set[str]) -> Located:
        """Some templates drop from a finished chat what they keep in a prompt. Then follow what a server does."""
        if lacking & {omissions.SYSTEM, omissions.TOOLS} and len(chat.messages) > 1:
            with suppress(RowError):
                rendering, text = (self._apply(chat, it[:-1], True) for it in (marked.messages, chat.messages))
                spliced = with_prompt_of(marked.locate(rendering, text), located, marked.pieces)
                if omissions.omissions(chat, marked.pieces, spliced) < lacking:
                    located = spliced
        if omissions.REASONING in lacking:
            located = with_last_reasoning(located, chat, marked.pieces, turns, self._markup)
        if chat.options and self._options_change_the_prompt(chat, turns):
            located = with_whole_prompt(located, marked.pieces, turns)
        return located

    def _options_change_the_prompt(self, chat: Chat, turns: TurnFormat) -> bool:
        try:
            return turns.prompt != self._style(bool(chat.tools), ()).turns.prompt
        except RowError:
            return False

    def _unused(self, chat: Chat, text: str) -> set[str]:
        return omissions.unused_keys(chat, text, self._source, self._reserved)

    def _learn_frame(self, roles: tuple[str, ...], switches: Switches) -> _Frame | None:
        turns, base = self._style(False, switches)
        chat = base._replace(messages=[{"role": role, "content": "x"} for role in roles])
        marked = Marked(chat, self._tags)
        try:
            text, found = located = marked.locate(self._apply(chat, marked.messages))
            replies = Replies(chat, marked, located, turns, self._markup, partial(self._apply, chat))
        except RowError:
            return None
        if [it.piece for it in found] != list(range(len(roles))):
            return None
        if switches and self._as_served(chat, marked, located, turns, set()) is not located:
            return None
        edges = [(0, 0), *found, (len(text), 0)]
        own = [it for it in found if chat.trains(it.piece)]
        margins = {
            it.piece: (it.start - interval[0], interval[1] - it.end)
            for it, interval in zip(own, replies.intervals, strict=True)
        }
        around = [text[one[1] : other[0]] for one, other in pairwise(edges)]
        return _Frame(around, margins, replies.text[len(text) :], replies.stop_tokens)

    def _learn_style(self, has_tools: bool, switches: Switches) -> _Style:
        def probe(chat: Chat, prompt: bool) -> Located:
            marked = Marked(chat, self._tags)
            rendering = self._apply(chat, marked.messages, prompt)
            if "{'type': 'text'" in rendering:  # It takes no parts, and has written them as Python would.
                raise RowError("the model's chat template does not read content in parts")
            return marked.locate(rendering)

        plain = Chat([], _PROBE_TOOLS if has_tools else None, dict(switches))
        forms = [plain, plain._replace(tools=[]), plain._replace(content_form="parts")]
        refusal = None
        forms += [plain._replace(messages=[{"role": "system", "content": "x"}]), plain._replace(tools=None)]
        for base in forms:
            try:
                return _Style(TurnFormat(probe, base, self._markup), base._replace(messages=[]))
            except RowError as error:
                refusal = refusal or error
        raise refusal or AssertionError

    def _apply(self, chat: Chat, messages: list[Fields], prompt: bool = False) -> str:
        """Render `messages` with the chat's tools and options."""
        if chat.content_form != "text":
            messages = [message | {"content": _content(message, chat.content_form)} for message in messages]
        options = {key: it for key, it in chat.options.items() if key not in self._reserved} if chat.options else {}
        try:
            if self._direct and (render := self._direct(chat.tools is not None)):
                return render(options, messages=messages, tools=chat.tools, add_generation_prompt=prompt)
            apply = self._tokenizer.apply_chat_template
            return str(apply(messages, chat.tools, add_generation_prompt=prompt, tokenize=False, **options))
        except Exception as error:  # A template is a program, and may raise anything.
            raise RowError(f"the model's chat template refuses this chat: {error}") from None


def _with_stop_notice(rendered: RenderedChat) -> RenderedChat:
    if rendered.stop_tokens or not rendered.trained:
        return rendered
    return rendered._replace(notices=[*rendered.notices, NEVER_STOPS])


def _switches(options: Fields) -> Switches:
    short = {key for key, it in options.items() if isinstance(it, str) and len(it) <= _LONGEST_SWITCH}
    return tuple(sorted((key, it) for key, it in options.items() if key in short or isinstance(it, int | float)))


def _content(message: Fields, form: str) -> Any:
    if form == "parts":
        return [{"type": "text", "text": message["content"]}]
    return message["content"] or None if "tool_calls" in message else message["content"]
