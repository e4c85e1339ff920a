"""Which characters of a rendered chat are trained: what the model must write when it is served.

A reply starts after the generation prompt, and ends with the token at which generation stops. Both are looked for only
between the reply's own pieces and its neighbours', so no other message's text is ever taken for part of it.
"""

from collections.abc import Callable, Iterator
from itertools import groupby

from plait.data.chat.marks import Interval, Located, Marked, Match, shared_end, shared_start
from plait.data.chat.messages import Chat
from plait.data.chat.turn_format import Markup, TurnFormat
from plait.data.rows import Fields, RowError

Render = Callable[[list[Fields], bool], str]  # Renders some messages, with the generation prompt or without.


class Replies:
    """Finds the trained `intervals` of `text`, and the `stop_tokens` that end the replies."""

    def __init__(
        self, chat: Chat, marked: Marked, located: Located, turns: TurnFormat, markup: Markup, render: Render
    ) -> None:
        self._chat, self._marked, self._turns, self._markup, self._render = chat, marked, turns, markup, render
        self._pieces, self._found = marked.pieces, located.found
        self.text = located.text
        self.intervals: list[Interval] = []
        self.stop_tokens: set[str] = set()
        if turns.missing_ending and self._found and self._role(self._found[-1]) == "assistant":
            self.text += self._next_marker(self._found[-1])
        at = 0
        # A template may put a tool's result in the middle of a reply, which then has several runs of pieces.
        for index, members in groupby(self._found, lambda found: self._pieces[found.piece].message):
            run = list(members)
            previous = self._found[at - 1] if at else None
            at += len(run)
            if chat.trains(index):
                self._train(run, previous, self._found[at] if at < len(self._found) else None)

    def _role(self, found: Match) -> str:
        return str(self._chat.messages[self._pieces[found.piece].message]["role"])

    def _train(self, run: list[Match], previous: Match | None, following: Match | None) -> None:
        """Add the intervals of one reply, given its pieces and those on either side."""
        start, end = self._start(run[0], previous), self._end(run[-1], following)
        start = max(start, self.intervals[-1][1]) if self.intervals else start
        token, usual = map(self._turns.stop_token, (self.text[run[-1].end : end], self._turns.ending))
        if token and (token == usual or self._ends_all_calls(token, run[-1])):
            self.stop_tokens.add(token)
        if usual:
            self.stop_tokens.add(usual)
        for hole_start, hole_end in sorted(self._untrained(run, start, end)) if self._chat.notes else ():
            if start < hole_start:
                self.intervals.append((start, hole_start))
            start = max(start, hole_end)
        if start < end:
            self.intervals.append((start, end))

    def _ends_all_calls(self, token: str, last: Match) -> bool:
        """DeepSeek's first templates give a lone call no end of turn. Generation must not stop at its last tag."""
        *earlier, message = self._marked.messages[: self._pieces[last.piece].message + 1]
        if "tool_calls" not in message or token in self._turns.closing:
            return True
        if token not in self._turns.ends_all_calls:
            replies = (message | {"tool_calls": message["tool_calls"][:1] * count} for count in (1, 2))
            try:
                one, two = (self._render([*earlier, reply], False).rstrip() for reply in replies)
            except RowError:
                return True
            self._turns.ends_all_calls[token] = two.endswith(token) or not one.endswith(token)
        return self._turns.ends_all_calls[token]

    def _rest_of(self, found: Match) -> str:
        """The tags and space that follow a piece in its message."""
        piece = self._pieces[found.piece]
        content: str = self._chat.messages[piece.message]["content"]
        return content[piece.offset + len(piece.text) :] if piece.kind == "content" else ""

    def _past_tags(self, found: Match) -> int:
        rest = self._rest_of(found).rstrip()
        return found.end + len(rest) * self.text.startswith(rest, found.end)

    def _after(self, found: Match, messages: list[Fields], prompt: bool) -> str:
        """What follows a piece in the rendering of other messages."""
        text, others = self._marked.locate(self._render(messages, prompt))
        ends = [it.end for it in others if it.piece == found.piece]
        if not ends:
            raise RowError(
                f"cannot tell which part of the chat template's output around message "
                f"{self._pieces[found.piece].message + 1} is the assistant's; give this chat as token ids"
            )
        return text[ends[-1] :]

    def _start(self, first: Match, previous: Match | None) -> int:
        """Where a reply starts: after the text that a server would have put in the prompt."""
        turns, at = self._turns, min(self._past_tags(previous), first.start) if previous else 0
        gap = self.text[at : first.start]
        for header in (turns.header, turns.opening if previous and self._role(previous) == "user" else ""):
            if header.strip() and (offset := gap.find(header) if previous else gap.rfind(header)) >= 0:
                return at + offset + len(self._markup.shared(gap[offset:], header + turns.prompt_after_opening))
        if previous is None:
            return first.start
        # Ask the template how it would prompt for this reply.
        count = max(self._pieces[first.piece].message, self._pieces[previous.piece].message + 1)
        prompt, gap = self._after(previous, self._marked.messages[:count], True), self.text[previous.end : first.start]
        shared = len(self._markup.shared(gap, prompt))
        if (units := self._markup.units(prompt[shared:].rstrip())) and (offset := gap.find(units[-1], shared)) >= 0:
            shared = offset + len(units[-1])  # The previous turn closes in another way while it is the last.
        return previous.end + shared

    def _end(self, last: Match, following: Match | None) -> int:
        """Where a reply ends: after the token at which generation would stop."""
        turns, markup, at = self._turns, self._markup, self._past_tags(last)
        tail = self.text[at : following.start if following else None]
        tail = tail if following else tail.removesuffix(turns.trailer)
        closings = (turns.closing, turns.ending) if following else (turns.ending, turns.closing)
        rest = self._rest_of(last)
        for closing in closings if self._pieces[last.piece].kind == "content" else ():
            for ending in (rest[len(rest.rstrip()) :] + closing, closing):
                if closing and tail.startswith(ending):
                    return at + len(ending)
        for ending in (*closings, *(markup.last_token(it) or "" for it in closings)):
            if ending.strip() and (offset := tail.find(ending)) >= 0:
                return at + offset + len(ending)
        # A tool call may have an end of turn of its own. See how far the template writes when the reply is the last.
        tail = self.text[last.end : following.start if following else None]
        if following is None:
            return last.end + len(tail.removesuffix(turns.trailer).rstrip())
        alone = self._after(last, self._marked.messages[: self._pieces[last.piece].message + 1], False)
        alone = alone.removesuffix(turns.trailer)
        shared = markup.shared(tail, alone)
        goes_on = turns.ends_at_next_role or alone[len(shared) :].strip()
        marker = markup.through_marker(tail[len(shared) :]) if goes_on and self._role(following) != "assistant" else ""
        return last.end + len(shared + marker if marker else shared.rstrip())

    def _next_marker(self, last: Match) -> str:
        """The marker of the role that would speak next, for a template that has no end of turn."""
        if calls := self._chat.messages[self._pieces[last.piece].message].get("tool_calls"):
            result = {"role": "tool", "content": "x", "name": calls[0]["function"]["name"]}
            result["tool_call_id"] = calls[0].get("id")
            try:
                longer = self._after(last, [*self._marked.messages, result], False)
            except RowError:
                return self._turns.missing_ending
            if marker := self._markup.through_marker(longer.removeprefix(self.text[last.end :])):
                return marker
        return self._turns.missing_ending

    def _untrained(self, run: list[Match], start: int, end: int) -> Iterator[Interval]:
        """The parts of a reply that the row flags as not to be trained."""
        index = self._pieces[run[0].piece].message
        if not self._chat.notes or index not in self._chat.notes:
            return
        for position, found in enumerate(run):
            piece = self._pieces[found.piece]
            if not piece.trained and piece.kind != "content":  # With the template's text around it.
                neighbours = run[position - 1] if position else None, run[position + 1 : position + 2]
                kept = neighbours[0] and self._pieces[neighbours[0].piece].kind in ("call", "argument")
                hole_start = found.start if kept else neighbours[0].end if neighbours[0] else start
                yield hole_start, self._hole_end(found, neighbours[1], end)
        words = [found for found in run if self._pieces[found.piece].kind == "content"]
        for first, last, trained in self._chat.notes[index].parts if words else ():
            if not trained:
                yield self._place(words, first, opens=True), self._place(words, last, opens=False)

    def _hole_end(self, found: Match, following: list[Match], end: int) -> int:
        if not following:
            return end
        piece = self._pieces[following[0].piece]
        # What introduces a trained call is trained.
        return found.end if piece.trained and piece.kind == "call" else following[0].start

    def _place(self, words: list[Match], offset: int, opens: bool) -> int:
        """Where an offset in a message's content lies in the text, skipping anything that the template added there."""
        pieces = [self._pieces[found.piece] for found in words]
        content = self._chat.messages[pieces[0].message]["content"]
        passed = sum(piece.offset < offset for piece in pieces)
        if passed == len(words) or (opens and passed):
            at, piece = words[passed - 1].end, pieces[passed - 1]
            between = content[piece.offset + len(piece.text) : offset]
            return at + shared_start(between, self.text[at : at + len(between)])
        at, between = words[passed].start, content[offset : pieces[passed].offset]
        return at - shared_end(between, self.text[max(0, at - len(between)) : at])
