from types import SimpleNamespace

import numpy as np
import pytest
import torch

from plait.data.batch import MicroBatch
from plait.data.samples import Sample
from plait.ops import kernels, vocabulary
from plait.parallel.group import Group


@pytest.mark.parametrize("share_of_targets", [1.0, 0.6])
def test_the_head_gives_the_whole_gradient_a_slice_of_logits_at_a_time(monkeypatch, share_of_targets):
    torch.manual_seed(0)
    ids = torch.randint(101, (700,)).numpy()
    labels = np.where(torch.rand(700).numpy() < share_of_targets, ids, -100)
    batch = MicroBatch.pack({0: Sample(ids, labels, (300, 400))}, torch.device("cpu"))
    hidden, matrix = torch.randn(700, 12, requires_grad=True), torch.randn(101, 12, requires_grad=True)
    expected = torch.nn.functional.cross_entropy(hidden @ matrix.T, batch.targets, reduction="sum")
    rows, statistics = [], kernels.logit_statistics
    monkeypatch.setitem(vocabulary.LOGITS_AT_ONCE, "cpu", 256 * 101)
    monkeypatch.setattr(kernels, "logit_statistics", lambda *args: rows.append(len(args[0])) or statistics(*args))
    weight = SimpleNamespace(value=matrix.detach(), gradient=torch.zeros(101, 12), gradient_ready=lambda: None)
    weight.trains, weight.device = True, matrix.device
    loss, gradient = vocabulary.HeadAndLoss(weight, Group(), 101)(hidden, batch, 0.5)
    assert max(rows) == 256
    assert loss.item() == pytest.approx(expected.item(), rel=1e-6)
    torch.testing.assert_close((gradient, weight.gradient), torch.autograd.grad(expected / 2, (hidden, matrix)))
