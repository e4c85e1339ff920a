"""How fast and how lean data preparation is, and how little packing wastes.

    python benchmarks/data.py scale      time and peak memory at 100 MB and 1 GB
    python benchmarks/data.py speed      Plait's speed as a share of the tokenizer's own
    python benchmarks/data.py packing    unfilled room when short chats are packed

The text is drawn from the language reference that ships with Python. Times leave out imports and loading the tokenizer.
"""

import argparse
import json
import multiprocessing
import os
import random
import resource
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from unittest import mock

from plait.config.data import DataSettings
from plait.data.prepare import prepare
from plait.data.tokenizing.tokenizer import load_tokenizer
from plait.hub.download import find_model, read_config

PARAGRAPHS = [text for topic in topics.values() for text in topic.split("\n\n") if text.strip()]


def text_row(draw):
    return {"text": "\n\n".join(draw.choices(PARAGRAPHS, k=draw.randint(2, 30)))}


def chat_row(draw):
    roles = ["user", "assistant"] * draw.randint(1, 3)
    return {"messages": [{"role": role, "content": draw.choice(PARAGRAPHS)[:600]} for role in roles]}


def write_rows(path, make_row, megabytes):
    draw = random.Random(0)
    with path.open("w") as file:
        written = 0
        while written < megabytes * 1e6:
            written += file.write(json.dumps(make_row(draw)) + "\n")
    return path


def cpu_seconds():
    """Of this process and of its workers that have ended."""
    return sum(os.times()[:4])


def timed_prepare(model, tokenizer, path, **settings):
    """The data, and the wall and CPU seconds that it took from a cold cache."""
    with (
        tempfile.TemporaryDirectory(dir=path.parent) as cache,
        mock.patch.dict(os.environ, PLAIT_CACHE=cache),
        mock.patch("plait.data.tokenizing.tokenizer.load_tokenizer", return_value=tokenizer),
    ):
        wall, cpu = time.perf_counter(), cpu_seconds()
        data = prepare(DataSettings(data=[str(path)], **settings), model, read_config(model)["vocab_size"], [].append)
        return data.train_sources[0], time.perf_counter() - wall, cpu_seconds() - cpu


def peak_megabytes(whose=resource.RUSAGE_SELF):
    return resource.getrusage(whose).ru_maxrss / 1024


def scale_once(model, path):
    tokenizer = load_tokenizer(model)
    loaded = peak_megabytes()
    source, wall, cpu = timed_prepare(model, tokenizer, path)
    return (
        f"{source.tokens:,} tokens, {wall:.1f} s, {cpu:.1f} CPU s, "
        f"peak {peak_megabytes():.0f} MiB ({loaded:.0f} MiB with the tokenizer loaded), "
        f"{peak_megabytes(resource.RUSAGE_CHILDREN):.0f} MiB in the largest worker"
    )


def scale(model, folder, sizes):
    for megabytes in sizes or [100, 1000]:
        path = write_rows(folder / "text.jsonl", text_row, megabytes)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:  # Each size has its own peak.
            print(f"{megabytes:g} MB: {fresh.submit(scale_once, model, path).result()}", flush=True)


def seconds_in_batches(encode, items):
    start = time.perf_counter()
    for at in range(0, len(items), 1000):
        encode(items[at : at + 1000])
    return time.perf_counter() - start


def speed(model, folder, sizes):
    """The tokenizer is handed rows that are already in memory, 1,000 at a time, and its ids are thrown away."""
    tokenizer = load_tokenizer(model)
    for kind, make_row in (("text", text_row), ("chats", chat_row)):
        path = write_rows(folder / "rows.jsonl", make_row, sizes[0] if sizes else 6)
        rows = [next(iter(json.loads(line).values())) for line in path.read_text().splitlines()]
        texts = rows if kind == "text" else tokenizer.apply_chat_template(rows, tokenize=False)
        peers = {
            "the Rust encode_batch_fast": (tokenizer.backend_tokenizer.encode_batch_fast, texts),
            "tokenizer(batch)": (tokenizer, texts),
        }
        if kind == "chats":
            peers["apply_chat_template(batch)"] = (tokenizer.apply_chat_template, rows)
        seconds = {name: [] for name in ["Plait", *peers]}
        for _ in range(3):
            seconds["Plait"].append(timed_prepare(model, tokenizer, path)[1])
            for name, (encode, items) in peers.items():
                seconds[name].append(seconds_in_batches(encode, items))
        ours = statistics.median(seconds.pop("Plait"))
        shares = (f"{statistics.median(theirs) / ours:.0%} of {name}" for name, theirs in seconds.items())
        print(f"{kind}: {path.stat().st_size / 1e6 / ours:.1f} MB/s, {', '.join(shares)}", flush=True)


def packing(model, folder, sizes):
    tokenizer = load_tokenizer(model)
    path = write_rows(folder / "chats.jsonl", chat_row, sizes[0] if sizes else 5)
    chats = len(path.read_text().splitlines())
    for seq_len in (1024, 2048, 8192):
        source, _, _ = timed_prepare(model, tokenizer, path, seq_len=seq_len)
        unfilled = 1 - source.tokens / (source.sequences * seq_len)
        print(f"{chats:,} chats of {source.tokens / chats:.0f} tokens on average in {seq_len}: {unfilled:.2%} unfilled")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    measures = {"scale": scale, "speed": speed, "packing": packing}
    parser.add_argument("what", choices=measures)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--megabytes", type=float, nargs="+")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        measures[args.what](find_model(args.model, weights=False), Path(folder), args.megabytes)


if __name__ == "__main__":
    main()
