"""The CUDA path. Where there are fewer cards than ranks, the ranks share one under real NCCL."""

import pytest
import torch

from tests.train import hooks
from tests.train.reference import Reference
from tests.train.runs import BATCH, assert_bit_equal, make_model, random_rows, write_rows

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900), pytest.mark.usefixtures("quick_start")]
LAYOUTS = [
    "--dp 2 --sharding 2",
    "--pp 2 --vpp 2 --sharding 2",
    "--pp 2 --tp 2 --schedule zero-bubble",
    "--tp 2 --sep 2",
]


@pytest.mark.parametrize("layout", ["--sharding 1", *LAYOUTS])
def test_parity_in_fp32(new_run, reference, layout):
    run = new_run(f"--device cuda --max-steps 4 {layout}")
    reference(4).assert_matches(run.train("--stop-at-step 2").train())


@pytest.mark.parametrize("whole_sequences", [True, False])
@pytest.mark.parametrize("flags", ["", "--sharding 2", "--no-cuda-graphs"])
def test_the_tuned_path_tracks_fp32(new_run, tmp_path, whole_sequences, flags):
    model = make_model(
        tmp_path / "model", hidden_size=192, head_dim=64, max_position_embeddings=256, initializer_range=0.03
    )
    ids = torch.randint(101, (3 * BATCH, 256), generator=torch.Generator().manual_seed(0)).tolist()
    rows = (
        [{"input_ids": row, "labels": row} for row in ids] if whole_sequences else random_rows(3 * BATCH, longest=256)
    )
    run = new_run("--device cuda --precision bf16 --seq-len 256", model, write_rows(tmp_path / "rows.jsonl", rows))
    units = {"loss": 1, "grad_norm": 5, "exp_avg": 20, "exp_avg_sq": 20, "update": 100}
    run.train(f"--max-steps 3 --micro-batch-size 2 {flags}")
    Reference(model, rows).assert_matches(run, {kind: count * 2**-8 for kind, count in units.items()})


@pytest.mark.parametrize("layout", LAYOUTS[:2])
def test_overlap_and_resume_change_no_bit_when_deterministic(new_run, layout):
    flags = f"--device cuda --precision bf16 --deterministic --max-steps 4 {layout}"
    assert_bit_equal(new_run(flags).train("--no-overlap"), new_run(flags).train("--stop-at-step 2").train())


@pytest.mark.parametrize("flags", ["--cuda-graphs", "--no-cuda-graphs"])
def test_the_host_waits_only_once_the_step_is_queued(new_run, flags):
    # No row fills this length, so all have one shape and no graph is recorded after the first step.
    run = new_run(f"--device cuda --precision bf16 --max-steps 4 --seq-len 64 {flags}")
    assert len(run.train(hooks=[hooks.forbid_host_syncs]).metrics) == 4
