"""Micro-batches of chats in real text, which went through the chat template and the packer."""

import random
from pydoc_data.topics import topics

from plait.data.batch import MicroBatch
from plait.layout.alignment import token_alignment
from tests.data.fixtures import prepared, write_jsonl, write_model
from tests.ops.steps import CPU

_PARAGRAPHS = [text for topic in topics.values() for text in topic.split("\n\n") if text.strip()]


def packed_chats(folder, seq_len, steps):
    """Each has one to four sequences, and is padded as for a GPU. The caller sets `PLAIT_CACHE`."""
    draw = random.Random(0)

    def chat():
        roles = ["user", "assistant"] * draw.randint(1, 3)
        return {"messages": [{"role": role, "content": draw.choice(_PARAGRAPHS)[: seq_len // 8]} for role in roles]}

    path = write_jsonl(folder / "chats.jsonl", [chat() for _ in range(5 * steps)])
    samples = prepared(write_model(folder / "model"), path, seq_len=seq_len).train()
    for step in range(steps):
        numbers = range(4 * step, 4 * step + draw.randint(1, 4))
        yield MicroBatch.pack({number: samples[number] for number in numbers}, CPU, token_alignment("cuda"))
