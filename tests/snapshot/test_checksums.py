"""A GPU's first snapshot is held against the device's own checksums."""

import pytest
import torch

from plait.snapshot.saver import copier
from plait.snapshot.saver.client import SaverFailed
from tests.ranks import run_on_ranks
from tests.snapshot.toy import Toy, assert_holds, await_savers, steps_on_disk

pytestmark = pytest.mark.usefixtures("simulated_gpu", "quick_start")


def flip_a_bit(patch, applies):
    def copy_piece(source, target):
        target.copy_(source)
        if applies(target):
            target.view(torch.uint8)[-1] ^= 1

    patch.setattr(copier, "copy_piece", copy_piece)


def train_with_bad_pinned_copies_on_rank_1(folder):
    if torch.distributed.get_rank() == 1:
        flip_a_bit(pytest.MonkeyPatch(), lambda target: target.is_pinned())
    settings = {"flash_steps": 1, "save_steps": 1, "ema_decay": 0.5}
    return Toy(folder, {"sharding": 2}, device="cuda", **settings).train(3).finish().notices


def test_a_wrong_copy_is_made_again_before_anything_is_saved(run):
    notices = run_on_ranks(train_with_bad_pinned_copies_on_rank_1, 2, str(run))[0]
    assert sum("self-check: a snapshot's fast copy gave wrong bytes on ranks [1]" in text for text in notices) == 1
    for step in (1, 2, 3):
        assert_holds(run, step)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["state", "frozen weights"])
def test_when_the_plain_copy_is_wrong_too_nothing_is_saved(run, monkeypatch, dtype):
    flip_a_bit(monkeypatch, lambda target: target.dtype == dtype)
    with Toy(run, device="cuda", dtype="bfloat16", save_steps=1) as toy, pytest.raises(SaverFailed, match="plain copy"):
        toy.train(2)
    await_savers(run)
    assert steps_on_disk(run) == []
