"""Correcting the rendering of a finished chat, so that its last reply reads as it would when the model is served."""

import re

from plait.data.chat.marks import Located, Match, Piece
from plait.data.chat.messages import Chat
from plait.data.chat.omissions import lost_pieces
from plait.data.chat.turn_format import TAG, Markup, TurnFormat


def with_prompt_of(prompt: Located, whole: Located, pieces: list[Piece]) -> Located:
    """Mistral's templates write the system text and the tools into a question only while it is the last message."""
    first = _first_of_last_reply(whole, pieces)
    if not first or not prompt.found:
        return whole
    cut = prompt.found[-1].end
    return _replaced(whole, 0, whole.found[first - 1].end, prompt.text[:cut], prompt.found)


def with_last_reasoning(whole: Located, chat: Chat, pieces: list[Piece], turns: TurnFormat, markup: Markup) -> Located:
    """DeepSeek's templates cut the reasoning out of every reply, though the model writes it before the last."""
    first = _first_of_last_reply(whole, pieces)
    if first is None or (answer := pieces[whole.found[first].piece]).kind != "content":
        return whole
    thought = chat.messages[-1]["content"][: answer.offset]
    tags = [unit for unit in markup.units(thought) if unit in markup.tokens or re.fullmatch(TAG, unit)]
    if not tags or not thought.rstrip().endswith(tags[-1]) or tags[-1] in turns.prompt:
        return whole  # With reasoning switched off, the prompt has closed the block already.
    start = end = whole.found[first].start
    floor = whole.found[first - 1].end if first else 0
    floor += max(0, whole.text[floor:end].find(turns.opening)) + len(turns.opening.partition(tags[0])[0])
    for unit in reversed(markup.units(whole.text[floor:end])):  # An empty block that the template wrote instead.
        if unit.strip() and unit not in tags:
            break
        start -= len(unit)
    # A reply that was recorded from a server lacks the tag that the prompt held.
    opened = turns.prompt_after_opening if tags[0] == tags[-1] else ""
    restored = [
        Match(at := start + len(opened) + piece.offset, at + len(piece.text), number)
        for number in lost_pieces(pieces, whole)
        if (piece := pieces[number])[:2] == answer[:2] and piece.offset < answer.offset
    ]
    return _replaced(whole, start, end, opened + thought, restored) if restored else whole


def with_whole_prompt(whole: Located, pieces: list[Piece], turns: TurnFormat) -> Located:
    """An option such as enable_thinking=false may add to the generation prompt, and to no finished reply."""
    first, added = _first_of_last_reply(whole, pieces), turns.prompt_after_opening
    tags = re.findall(TAG, added)
    if first is None or not added.strip() or len(tags) % 2:  # A block that the prompt opens is for the reply to close.
        return whole
    start = whole.found[first].start
    return _replaced(whole, start, start, added, []) if whole.text.endswith(turns.opening, 0, start) else whole


def _first_of_last_reply(located: Located, pieces: list[Piece]) -> int | None:
    last = pieces[-1].message
    return next((index for index, it in enumerate(located.found) if pieces[it.piece].message == last), None)


def _replaced(located: Located, start: int, end: int, text: str, within: list[Match]) -> Located:
    shift = start + len(text) - end
    before = [it for it in located.found if it.start < start]
    after = [Match(it.start + shift, it.end + shift, it.piece) for it in located.found if it.start >= end]
    kept = {it.piece for it in within}
    return Located(
        located.text[:start] + text + located.text[end:],
        [*before, *within, *(it for it in after if it.piece not in kept)],
    )
