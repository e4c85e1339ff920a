"""`plait train`: start a job's ranks, or be one of them."""

import argparse
import os
from contextlib import nullcontext

from plait.cli.flags import add_flags, read_settings
from plait.errors import ProcessFailed
from plait.train.config import TrainConfig
from plait.train.launch import outside_world_size, run_ranks, warm_up


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, TrainConfig)


def run(args: argparse.Namespace) -> int:
    config = read_settings(args, TrainConfig)
    if (world_size := outside_world_size()) is None:
        _launch(config)
    else:
        _join(config, world_size)
    return 0


def _launch(config: TrainConfig) -> None:
    warm_up()
    from plait.checkpoint.flash.area import Area
    from plait.train import loop, run_folder
    from plait.train.preflight import preflight

    with run_folder.locked(config.output_dir):
        job = preflight(config, None, _say)
        for restart in range(config.max_restarts + 1):
            try:
                run_ranks(loop.train, job.layout.world_size, job.model_dump(mode="json"), timeout=config.ddp_timeout)
                return
            except ProcessFailed as failure:
                if restart == config.max_restarts:
                    # The savers are putting the last snapshot on disk, and a container would end them with us.
                    Area.of(config.output_dir).wait_until_idle(config.save_timeout)
                    raise
                _say(f"{failure}\nrestart {restart + 1} of {config.max_restarts}")


def _join(config: TrainConfig, world_size: int) -> None:
    from plait.train import loop, rendezvous, run_folder
    from plait.train.preflight import preflight

    first = os.environ.get("RANK", os.environ.get("SLURM_PROCID")) == "0"
    with run_folder.locked(config.output_dir) if first else nullcontext():
        job = preflight(config, world_size, _say if first else lambda _: None)
        rendezvous.join_outside_job()
        loop.train(job)
        rendezvous.leave_outside_job()


def _say(text: str) -> None:
    print(text, flush=True)
