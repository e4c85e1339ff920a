"""How a template opens and ends the assistant's turn, as learnt from its rendering of a made-up chat."""

import re
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import pairwise

from plait.data.chat.marks import Located, shared_start
from plait.data.chat.messages import REASONING_KEYS, Chat
from plait.data.rows import RowError

TAG = r"<[^<>\s]{1,80}>|\[/?[A-Z_]{2,40}\]"

Probe = Callable[[Chat, bool], Located]  # Renders a chat, with the generation prompt or without.


class Markup:
    """Splits a template's own text into added tokens, tags, words and single characters."""

    def __init__(self, added_tokens: Iterable[str], eos: str | None) -> None:
        self.tokens, self.eos = {token for token in added_tokens if token.strip()}, eos
        self.odd = sorted((it for it in self.tokens if not re.fullmatch(TAG, it)), key=len, reverse=True)
        self._units = re.compile("|".join([*map(re.escape, self.odd), TAG, r"\w+", "."]), re.DOTALL)
        self.last_token = lru_cache(maxsize=256)(self._last_token)  # A template has few ways to end a reply.

    def units(self, text: str) -> list[str]:
        return self._units.findall(text)

    def shared(self, text: str, other: str) -> str:
        """The start that two texts share, in whole units: <think> and <tool_call> share nothing."""
        length = shared_start(text, other)
        if length < min(len(text), len(other)):
            length = next(unit.start() for unit in self._units.finditer(text) if unit.end() > length)
        return text[:length]

    def token_ends(self, text: str) -> list[int]:
        return [unit.end() for unit in self._units.finditer(text) if unit[0] in self.tokens]

    def through_marker(self, text: str) -> str:
        """The text through its first unit that is not space, if that is an added token or a tag."""
        unit = self._units.match(text, len(text) - len(text.lstrip()))
        return text[: unit.end()] if unit and (unit[0] in self.tokens or re.fullmatch(TAG, unit[0])) else ""

    def _last_token(self, text: str) -> str | None:
        """The added token with which the text ends, if it does."""
        units = self.units(text[-100:])
        return units[-1] if units and units[-1] in self.tokens else None


class TurnFormat:
    prompt: str  # What follows a question when the model is served.
    opening: str  # The start of `prompt` that stands before every reply, not only the last.
    header: str  # The end of `opening`, without what closes the question.
    closing: str  # What follows a reply, through the token at which generation stops.
    ending: str  # The same for a chat's last reply.
    missing_ending: str  # The part of `ending` that the template writes only when another turn follows.
    ends_at_next_role: bool  # There is no end-of-turn token, so generation stops at the next role's marker.
    trailer: str  # What the template writes at the end of every chat.

    def __init__(self, probe: Probe, base: Chat, markup: Markup) -> None:
        """`base` holds the tools, the options and any first messages that the probes need."""
        self._markup = markup

        def gaps(count: int, prompt: bool = False) -> list[str]:
            turns = [{"role": role, "content": "x"} for role in ("user", "assistant") * 2][:count]
            text, found = probe(base._replace(messages=base.messages + turns), prompt)
            own = {it.piece: it for it in found if it.piece >= len(base.messages)}
            if len(own) < count:
                raise RowError("the model's chat template leaves out the content of messages; fix the template")
            edges = [*sorted(own.values()), (len(text), 0, 0)]
            return [text[one[1] : other[0]] for one, other in pairwise(edges)]

        before, between, before_last, after = gaps(4)
        [asked], [prompted] = gaps(1), gaps(1, prompt=True)
        unshared = after[len(markup.shared(after, between)) :].strip()
        # Command R's templates end every chat with instructions or a generation prompt, asked for or not.
        has_trailer = unshared not in ("", markup.eos) and asked.rstrip().endswith(unshared)
        # With no generation prompt, all before the reply is the template's but a space, which joins the first word.
        self.prompt = prompted if asked != prompted or has_trailer else before.rstrip(" ")
        if has_trailer and (rest := before[len(markup.shared(before, prompted)) :].strip()) and prompted.endswith(rest):
            self.prompt = before
        self.opening = markup.shared(markup.shared(self.prompt, before), before_last)
        closed = asked[: next(iter(markup.token_ends(asked)), 0)] if has_trailer else markup.shared(self.opening, asked)
        self.header = self.opening[len(closed) :].lstrip()
        self.trailer = asked[len(closed) :] if has_trailer else ""
        if has_trailer and closed and closed in after:
            after = after[: after.index(closed) + len(closed)]
        self._learn_endings(between, after, asked)
        self.ends_all_calls: dict[str, bool] = {}  # A cache, by token, that `Replies` fills.
        self._inner = self._tokens_within_a_reply(probe, base)

    def _learn_endings(self, between: str, after: str, asked: str) -> None:
        markup = self._markup
        shared = markup.shared(between, after)
        marker, last = (markup.through_marker(text[len(shared) :]) for text in (between, after))
        self.ends_at_next_role, self.missing_ending = False, ""
        if ends := markup.token_ends(shared):
            stop = next((end for end in ends if markup.eos and shared.endswith(markup.eos, 0, end)), ends[-1])
            self.closing = shared[:stop]
            self.ending = self.closing + (last if last == markup.eos and stop == len(shared) else "")
        elif marker and not (shared.strip() and asked.startswith(shared.rstrip())):
            self.closing = shared + marker
            self.ending = shared + (last or marker)
            self.ends_at_next_role = not last
            self.missing_ending = marker if after == shared else ""
        else:
            self.closing = shared.rstrip() or shared
            self.ending = after[: ends[0]] if (ends := markup.token_ends(after)) else after.rstrip() or after

    def _tokens_within_a_reply(self, probe: Probe, base: Chat) -> set[str]:
        """gpt-oss closes its reasoning as it closes an earlier turn, and generation must not stop there."""
        reply = {"role": "assistant", "content": "x"} | dict.fromkeys(REASONING_KEYS, "x")
        chat = base._replace(messages=[*base.messages, {"role": "user", "content": "x"}, reply])
        try:
            text, found = probe(chat, False)
        except RowError:
            return set()
        own = [it for it in found if it.piece > len(base.messages)]
        within = text[own[0].end : own[-1].start] if own else ""
        return set(self._markup.units(within)) - {self._markup.last_token(self.ending)}

    def stop_token(self, ending: str) -> str | None:
        """The token at which generation has to stop, for a reply with this ending."""
        token = self._markup.last_token(ending)
        return None if token in self._inner else token

    @property
    def prompt_after_opening(self) -> str:
        """What a server writes for the model, and the template leaves out of some replies, such as <think>."""
        return self.prompt[len(self.opening) :]
