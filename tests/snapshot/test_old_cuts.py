"""Snapshots that were made when widths were cut evenly, and not at round places."""

import os
import signal

import torch.distributed as dist

from plait.layout.degrees import split
from plait.model.parts import mlp
from plait.model.parts import vocabulary as parts
from plait.ops import vocabulary
from tests.train import hooks
from tests.train.reference import Reference
from tests.train.runs import BATCH, Run, make_model, random_rows, write_rows


def cut_evenly_and_crash_in_step_3():
    def before(state, step):
        if step == 3:
            state.checkpoints.before_update()
            dist.barrier()
            os.kill(state.checkpoints._saver.pid, signal.SIGKILL)  # So that nothing reaches the disk.
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)

    mlp.aligned_split = parts.aligned_split = vocabulary.aligned_split = split
    hooks.around_update(before=before)


def test_a_snapshot_with_even_cuts_resumes_on_aligned_ones(run, tmp_path, capfd):
    model = make_model(tmp_path / "model", num_hidden_layers=1, vocab_size=211, intermediate_size=200)
    rows = random_rows(3 * BATCH)
    job = Run(run, model, write_rows(tmp_path / "rows.jsonl", rows), "--max-steps 3 --tp 3 --flash-steps 1")
    assert job.status(hooks=[cut_evenly_and_crash_in_step_3]) == 1
    assert not list(run.glob("checkpoint-*"))
    Reference(model, rows).assert_matches(job.train())
    assert "resumed from step 2" in capfd.readouterr().out
