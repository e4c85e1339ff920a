import argparse

import torch

from plait.cli import train as train_command
from plait.cli.flags import read_settings
from plait.config.train import TrainConfig
from plait.layout.degrees import Layout
from plait.model.setup import Setup
from plait.model.train_module import choose_module, train_module_for
from tests.train.runs import read_tensors


def adapter_of(run):
    """Until checkpoints are peft's files."""
    parser = argparse.ArgumentParser()
    train_command.add_arguments(parser)
    config = read_settings(parser.parse_args(run.words[1:]), TrainConfig)
    setup = Setup(config=config, layout=Layout(), device="cpu", model_folder=config.model)
    setup = choose_module(setup, True, lambda _: None)[0]
    stored, found = read_tensors(run.checkpoint, "model"), {}
    for key, form in train_module_for(setup).adapter_forms(setup).items():
        found[f"base_model.model.{key}"] = tensor = torch.full(form.shape, torch.nan)
        for region in form.regions:
            region.view("stored", tensor.view(-1), 0).copy_(region.view("model", stored[region.name].flatten(), 0))
    return found
