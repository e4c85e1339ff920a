"""`plait data`: what training would see of some data."""

import argparse
import sys
from pathlib import Path

from pydantic import Field

from plait.cli.flags import add_flags, read_settings
from plait.config.data import DataSettings
from plait.errors import PlaitError
from plait.hub.download import find_model, read_config


class PreviewSettings(DataSettings):
    """Preview."""

    model: str
    """The Hub id or folder of the model, whose tokenizer and chat template are used."""
    jsonl: bool = False
    """Print each document's input_ids and labels as JSON Lines, before any cutting, shuffling or packing."""
    samples: int = Field(default=3, ge=0)
    """How many documents to show."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, PreviewSettings)


def run(args: argparse.Namespace) -> int:
    from plait.data.prepare import Preparer, prepare
    from plait.data.preview import print_documents, print_overview

    settings = read_settings(args, PreviewSettings, ignore=_training_keys() if args.config else ())
    folder = find_model(settings.model, weights=False)
    vocab_size = _vocab_size(folder)
    if settings.jsonl:
        corpus, _ = Preparer(settings, folder, vocab_size, _notify).corpus(settings.data)
        print_documents(corpus)
    else:
        data = prepare(settings, folder, vocab_size, _notify)
        print_overview(data, settings.seq_len, folder, settings.samples)
    return 0


def _training_keys() -> list[str]:
    from plait.config.train import TrainConfig

    return list(TrainConfig.model_fields)


def _vocab_size(folder: Path) -> int:
    config = read_config(folder)
    size = (config.get("text_config") or config).get("vocab_size")
    if not isinstance(size, int):
        raise PlaitError(f"{folder / 'config.json'} gives no vocab_size; add it")
    return size


def _notify(notice: str) -> None:
    print(notice, file=sys.stderr, flush=True)
