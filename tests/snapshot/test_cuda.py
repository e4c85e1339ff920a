"""The real CUDA IPC path, and the side stream that stands in for it."""

import pytest
import torch

from plait.snapshot.saver import client
from tests.snapshot.toy import Toy, assert_holds

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["ipc", "export fails", "opening fails"])
def path(request, monkeypatch):
    export = client.export_handle

    def refuse(buffer):
        raise RuntimeError("pidfd_getfd: Operation not permitted")

    def mislead(buffer):
        return export(buffer) | {"gpu": "another"}

    if request.param != "ipc":
        monkeypatch.setattr(client, "export_handle", refuse if request.param == "export fails" else mislead)
    return request.param


def test_the_copy_waits_for_an_update_that_is_only_queued(run, path):
    toy = Toy(run, device="cuda", flash_steps=1, save_steps=2, ema_decay=0.5)
    assert any("side stream" in text for text in toy.notices) == (path != "ipc")
    for step in range(1, 7):
        toy.manager.before_update()
        toy.step = step
        torch.cuda._sleep(200_000_000)
        toy.buffers.state.add_(3 * 4096)  # From one step's values to the next, with no wait on the host.
        toy.manager.after_step(toy.trainer_state())
    toy.finish()
    for step in (2, 4, 6):
        assert_holds(run, step)


def test_a_gpu_job_resumes_from_ram_after_its_saver_is_killed(run, path, quick_start):
    Toy(run, device="cuda", flash_steps=1).train(3).crash()
    toy = Toy(run, device="cuda", flash_steps=1)
    assert toy.step == 3
    toy.train(4).finish()
    assert_holds(run, 4)
