"""LoRA on transformers' own classes at the later sharding stages, where a frozen base is sharded too."""

import pytest

from tests.model.family_cases import Case
from tests.sweeps import sweep
from tests.train.runs import BATCH, random_rows
from tests.tuning.peft_reference import adapter_of, assert_matches_peft, flags_of
from tests.tuning.test_lora import ALL_LINEAR, new_run


@pytest.mark.parametrize(
    ("case", "options"),
    [
        sweep(
            Case("gpt2", dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0)),
            {"modules_to_save": ["lm_head"]},
        ),
        sweep(Case("olmoe", {"num_experts": 5, "num_experts_per_tok": 2, "head_dim": 6}), ALL_LINEAR),
    ],
    ids=lambda it: getattr(it, "family", ""),
)
def test_they_load_and_train_as_in_peft(tmp_path, case, options):
    model, rows, options = case.save(tmp_path / "model"), random_rows(3 * BATCH, longest=24), {"r": 3} | options
    first = new_run(tmp_path, model, rows, flags_of(options), "first").train_here("--max-steps 1 --learning-rate 0")
    run = new_run(tmp_path, model, rows, f"{flags_of(options)} --max-steps 3 --sharding 2")
    run.train("--stop-at-step 2 --sharding-stage 3 --recompute").train("--sharding-stage 2")
    assert_matches_peft(run, model, options, adapter_of(first), rows)
