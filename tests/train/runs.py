"""Tiny models of awkward sizes, rows to train them on, and runs of `plait train` on both."""

import argparse
import json
import random
import shlex
import signal
from contextlib import nullcontext
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
from safetensors.torch import load_file

from plait.cli import train as train_command
from plait.cli.flags import read_settings
from plait.cli.main import main
from plait.config.train import TrainConfig
from plait.launch.launcher import stop_signals
from plait.monitor.metrics import read_metrics
from plait.train import loop
from plait.train.preflight import preflight
from tests.train.hooks import train_after

VOCAB, SEQ_LEN, BATCH = 101, 40, 6
OPTIMIZER = {"lr": 1e-3, "weight_decay": 0.1, "eps": 1e-6, "max_norm": 0.5}
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 36,
    "intermediate_size": 53,
    "num_hidden_layers": 5,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "head_dim": 8,
    "max_position_embeddings": 128,
    "initializer_range": 0.1,
    "tie_word_embeddings": True,
    "pad_token_id": 7,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def make_model(folder, family="llama", *, seed=0, **changes):
    """Save a model whose norms and biases are random, since ones and zeros would hide a misplaced slice."""
    from transformers import AutoConfig, AutoModelForCausalLM
    from transformers.utils import logging

    logging.disable_progress_bar()
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SIZES | changes), dtype=torch.float32)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += torch.randn_like(parameter) / 10
    model.save_pretrained(folder)
    return folder


def random_rows(count, seed=0, longest=SEQ_LEN):
    """Rows of uneven length, with prompts that are not trained; every fifth is all prompt."""
    rng, rows = random.Random(seed), []
    for number in range(count):
        ids = rng.choices(range(VOCAB), k=rng.randint(3, longest))
        prompt = len(ids) if number % 5 == 2 else rng.randrange(len(ids) - 1)
        rows.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return rows


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_tensors(checkpoint, stem):
    """All tensors of a checkpoint's "model", "optimizer" or "master_weights" files."""
    files = sorted(checkpoint.glob(f"{stem}*.safetensors"))
    assert files, f"{checkpoint} has no {stem} files"
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def train_in_place(words):
    """What `plait train` does in a rank, with no new process to import transformers all over again."""
    parser = argparse.ArgumentParser()
    train_command.add_arguments(parser)
    config = read_settings(parser.parse_args(words[1:]), TrainConfig)
    config.output_dir.mkdir(exist_ok=True)
    handlers = {number: signal.getsignal(number) for number in stop_signals()}
    try:
        loop.train(preflight(config, dist.get_world_size() if dist.is_initialized() else 1, print))
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


class Run:
    """A run's folder and command. Flags given later win."""

    def __init__(self, folder, model, data, flags=""):
        self.folder = folder
        self.words = [
            *("train", "--model", str(model), "--data", str(data), "--output-dir", str(folder)),
            *shlex.split(
                f"--seq-len {SEQ_LEN} --global-batch-size {BATCH} --micro-batch-size 1 --no-shuffle --no-packing "
                f"--learning-rate {OPTIMIZER['lr']} --lr-scheduler-type constant --adam-epsilon {OPTIMIZER['eps']} "
                f"--weight-decay {OPTIMIZER['weight_decay']} --max-grad-norm {OPTIMIZER['max_norm']} "
                f"--device cpu --precision fp32 --bucket-size 4096 --ddp-timeout 120 {flags}"
            ),
        ]

    def status(self, flags="", hooks=()):
        """Each of `hooks`, a module-level function, is called in every rank before it trains."""
        with mock.patch.object(loop, "train", partial(train_after, hooks)) if hooks else nullcontext():
            return main(self.words + shlex.split(flags))

    def train(self, flags="", hooks=()):
        assert self.status(flags, hooks) == 0
        return self

    def train_here(self, flags=""):
        train_in_place(self.words + shlex.split(flags))
        return self

    @property
    def metrics(self):
        return read_metrics(self.folder)

    @property
    def checkpoint(self):
        return self.folder / f"checkpoint-{self.metrics[-1]['step']}"

    def state(self):
        """The last checkpoint's weights (its masters, if it has any) and moments."""
        weights = "master_weights" if list(self.checkpoint.glob("master_weights*")) else "model"
        return read_tensors(self.checkpoint, weights) | read_tensors(self.checkpoint, "optimizer")


def assert_bit_equal(first, second):
    keys = ("step", "loss", "grad_norm", "learning_rate", "tokens")
    assert [[r[key] for key in keys] for r in first.metrics] == [[r[key] for key in keys] for r in second.metrics]
    torch.testing.assert_close(first.state(), second.state(), rtol=0, atol=0)
