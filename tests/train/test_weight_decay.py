"""Norms and biases get no weight decay, whatever their number of dimensions."""

import pytest
import torch

from plait.model.families import FAMILIES
from tests.model.hf.architectures import make_tiny
from tests.train.exports import tensors_in
from tests.train.runs import Run, write_rows


@pytest.mark.parametrize(
    ("family", "wide"),
    [
        ("gpt_oss", ("gate_up_proj_bias", "down_proj_bias")),
        ("cohere", ("q_norm.weight", "k_norm.weight")),
        ("inkling_text", ()),  # Its embedding's class is called "normed", and is no norm.
    ],
)
def test_with_no_gradient_only_the_matrices_shrink(tmp_path, monkeypatch, family, wide):
    monkeypatch.delitem(FAMILIES, family, raising=False)  # The decoder's parts say for themselves what decays.
    source = make_tiny(tmp_path / "source", family)
    rows = [{"input_ids": [8, 9, 10], "labels": [-100] * 3}, {"input_ids": [8, 9, 10]}]
    flags = "--global-batch-size 1 --stop-at-step 1 --learning-rate 0.5 --weight-decay 1 --bucket-size 1000000"
    run = Run(tmp_path / "run", source, write_rows(tmp_path / "rows.jsonl", rows), flags).train_here()
    before = tensors_in(source)
    assert all(any(name.endswith(end) and it.ndim == 2 for name, it in before.items()) for end in wide)
    expected = {name: it if it.ndim == 1 or name.endswith(wide) else it / 2 for name, it in before.items()}
    torch.testing.assert_close(tensors_in(run.checkpoint), expected, rtol=0, atol=0)
