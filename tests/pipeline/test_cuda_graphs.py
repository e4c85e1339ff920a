"""Micro-batches as CUDA graphs. On the CPU a list of operations stands in for one, and is as blind to Python."""

import contextlib

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from plait import compat
from plait.data import batch
from plait.ops import attention
from plait.pipeline import cuda_graphs
from tests.train.reference import Reference
from tests.train.runs import BATCH, SEQ_LEN, Run, assert_bit_equal, make_model, random_rows, write_rows


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.log, self.overwritten = [], []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert operation is not torch.ops.aten._local_scalar_dense.default, "a graph cannot wait for a value"
        if writes := operation._schema.is_mutable:
            self.overwritten.append((args[0], args[0].clone()))
        result = operation(*args, **kwargs or {})
        if not operation.is_view:
            self.log.append((operation, args, kwargs or {}, [] if writes else tree_leaves(result)))
        return result

    def undo(self):
        with torch._C._AutoDispatchBelowADInplaceOrView():
            for tensor, before in reversed(self.overwritten):
                tensor.copy_(before)

    def replay(self):
        with torch._C._AutoDispatchBelowADInplaceOrView():
            for operation, args, kwargs, outputs in self.log:
                for output, value in zip(outputs, tree_leaves(operation(*args, **kwargs)), strict=False):
                    output.copy_(value)


class CpuCapturer:
    warm_up = staticmethod(contextlib.nullcontext)

    def __init__(self, device):
        self.captures = 0

    def capture(self, act):
        self.captures += 1
        assert self.captures <= 24, "graphs should serve many micro-batches"
        with Operations() as operations:
            act()
        operations.undo()
        print("captured", flush=True)
        return operations.replay


def masked_attention(query, key, value, boundaries, longest, window):
    place = torch.arange(len(query))
    document, distance = torch.searchsorted(boundaries, place, right=True), place[:, None] - place
    visible = (document[:, None] == document) & (distance >= 0) & (distance < (window or longest))
    heads_first = (x.transpose(0, 1) for x in (query, key, value))
    return torch.nn.functional.scaled_dot_product_attention(*heads_first, visible, enable_gqa=True).transpose(0, 1)


def graphs_on_the_cpu():
    cuda_graphs.has_flash = attention.has_flash = lambda *_: True
    cuda_graphs.Capturer, compat.causal_varlen_attention = CpuCapturer, masked_attention
    batch._FEWEST_FIXED_TOKENS = 32


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"), "qwen3", attention_bias=True, num_hidden_layers=2)


@pytest.mark.parametrize("flags", ["--micro-batch-size 2", "--sharding 4 --recompute"])
def test_replays_follow_each_batchs_tokens_lengths_and_count_of_targets(model, tmp_path, capfd, flags):
    rows = random_rows(4 * BATCH)
    for number in (0, 1, 8, 9, 14):  # Whole sequences, which take another kind of attention.
        rows[number] = {key: (values * SEQ_LEN)[:SEQ_LEN] for key, values in rows[number].items()}
    run = Run(tmp_path / "run", model, write_rows(tmp_path / "rows.jsonl", rows), f"--max-steps 4 {flags}")
    Reference(model, rows).assert_matches(run.train(hooks=[graphs_on_the_cpu]))
    assert "captured" in capfd.readouterr().out


def test_packed_batches_and_evaluation_give_what_they_give_without_replays(model, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", random_rows(60, longest=4) + random_rows(60, seed=1))
    flags = "--max-steps 5 --packing --shuffle --micro-batch-size 3 --eval-share 0.1 --eval-steps 2"
    plain = Run(tmp_path / "plain", model, data, flags).train()
    replayed = Run(tmp_path / "replayed", model, data, flags).train(hooks=[graphs_on_the_cpu])
    for key in ("loss", "grad_norm", "eval_loss", "tokens"):
        assert [r.get(key, 0) for r in replayed.metrics] == pytest.approx(
            [r.get(key, 0) for r in plain.metrics], rel=2e-5
        )


def test_an_fp8_graph_casts_each_steps_own_weights(model, tmp_path, capfd):
    data, flags = write_rows(tmp_path / "rows.jsonl", random_rows(3 * BATCH)), "--max-steps 3 --precision fp8"
    whole = Run(tmp_path / "whole", model, data, flags).train(hooks=[graphs_on_the_cpu])
    assert "captured" in capfd.readouterr().out
    resumed = Run(tmp_path / "resumed", model, data, flags).train("--stop-at-step 2", hooks=[graphs_on_the_cpu])
    assert_bit_equal(whole, resumed.train(hooks=[graphs_on_the_cpu]))
