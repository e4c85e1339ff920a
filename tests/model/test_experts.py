"""Balancing against a reference built on transformers, uneven loads, and the host's waits."""

from unittest import mock

import pytest
import torch

from plait.errors import PlaitError
from plait.model.families import read_architecture
from plait.ops.dispatch import Exchange
from plait.train.state import TrainState
from tests.model.families.experts import GROUPED, ROUTED
from tests.model.family_cases import Case
from tests.sweeps import sweep
from tests.train import reference
from tests.train.exports import add_tensors, export, tensors_in
from tests.train.runs import BATCH, Run, assert_bit_equal, random_rows, write_rows
from tests.train.test_gpu_waits import forbid_other_waits

COEFFICIENT, RATE = 0.5, 0.02  # Large, so that they change the gradients and the choices within a step or two.
BALANCING = f"--router-aux-loss-coef {COEFFICIENT} --router-bias-update-rate {RATE}"
SIGMOID = Case("glm4_moe", GROUPED | {"num_hidden_layers": 3})
SOFTMAX = Case("qwen3_moe", ROUTED | {"num_experts": 5, "num_hidden_layers": 2, "router_aux_loss_coef": COEFFICIENT})


def new_run(tmp_path, model, rows, flags="", name="run"):
    return Run(tmp_path / name, model, write_rows(tmp_path / "rows.jsonl", rows), flags)


def biases_in(folder):
    return {name: it for name, it in tensors_in(folder).items() if name.endswith("e_score_correction_bias")}


class Balanced(reference.Reference):
    """Each row has a balancing term of its own, and weighs as much as its targets."""

    def __init__(self, model, rows):
        self.counts, self.terms, self._plain_loss = [], [], reference.mean_loss
        with mock.patch.object(reference, "mean_loss", self._loss):
            super().__init__(model, rows)

    def _loss(self, model, rows):
        routers = [module for name, module in model.named_modules() if name.endswith("mlp.gate")]
        seen, has_bias = [], hasattr(routers[0], "e_score_correction_bias")
        hooks = [router.register_forward_hook(lambda _, __, output: seen.append(output)) for router in routers]
        loss = self._plain_loss(model, rows)
        for hook in hooks:
            hook.remove()
        targets = [sum(label != -100 for label in row["labels"][1:]) for row in rows]
        counts, term = torch.zeros(len(routers), len(routers[0].weight)), 0
        for place, (logits, _, chosen) in enumerate(seen):
            row, layer = divmod(place, len(routers))
            scores, its = (
                logits.sigmoid() if has_bias else logits.exp(),
                chosen.flatten().bincount(None, logits.shape[1]),
            )
            probabilities = (scores / scores.sum(1, keepdim=True)).mean(0)
            term += len(its) * (its / len(logits) * probabilities).sum() * targets[row] / sum(targets) / len(routers)
            counts[layer] += its
        for router, its in zip(routers, counts, strict=True) if has_bias else ():
            router.e_score_correction_bias += RATE * (its.mean() - its).sign()
        self.counts.append(counts.long().tolist())
        self.terms.append(term.item())
        return loss + COEFFICIENT * (term - term.detach())

    def assert_matches(self, run):
        super().assert_matches(run)
        assert [record["router_aux_loss"] for record in run.metrics] == pytest.approx(self.terms, rel=1e-5)
        assert [record["expert_tokens"] for record in run.metrics] == self.counts
        loads = [it / it.mean(1, keepdim=True) for it in torch.tensor(self.counts).float()]
        assert [record["expert_load_max"] for record in run.metrics] == pytest.approx([it.max().item() for it in loads])
        expected = {name: it for name, it in self.model.state_dict().items() if name.endswith("correction_bias")}
        for folder in (run.checkpoint, export(run.folder)):
            torch.testing.assert_close(biases_in(folder), expected, rtol=0, atol=1e-7)


@pytest.mark.parametrize(
    "legs",
    [
        ["--tp 2 --sep 2 --ep 2 --recompute --micro-batch-size 4", "--pp 2 --schedule zero-bubble"],
        sweep(["--micro-batch-size 6", "--sharding 4 --ep 4", "--pp 2 --dp 2 --ep 2 --recompute", "--tp 3", "--sep 3"]),
    ],
    ids=["covering", "more"],
)
def test_no_layout_changes_the_term_or_the_bias(tmp_path, legs):
    model, rows = SIGMOID.save(tmp_path / "model"), random_rows(len(legs) * BATCH)
    held_out = write_rows(tmp_path / "eval.jsonl", random_rows(3, seed=1))  # It must not be counted.
    run = new_run(tmp_path, model, rows, f"{BALANCING} --max-steps {len(legs)} --eval-data {held_out} --eval-steps 1")
    for step, leg in enumerate(legs, 1):
        run.train(f"--stop-at-step {step} {leg}")
    Balanced(model, rows).assert_matches(run)


def test_a_config_that_asks_for_the_term_gets_it(tmp_path):
    model, rows = SOFTMAX.save(tmp_path / "model", output_router_logits=True), random_rows(2 * BATCH)
    run = new_run(tmp_path, model, rows, "--max-steps 2 --micro-batch-size 4").train_here()
    Balanced(model, rows).assert_matches(run)


def test_by_default_only_a_run_from_scratch_balances(tmp_path):
    rows, softmax, sigmoid = random_rows(BATCH), SOFTMAX.save(tmp_path / "softmax"), SIGMOID.save(tmp_path / "sigmoid")

    def one_step(model, name, flags=""):
        return new_run(tmp_path, model, rows, f"--max-steps 1 {flags}", name).train_here()

    assert "router_aux_loss" not in one_step(softmax, "a").metrics[0]
    assert one_step(softmax, "b", "--from-scratch").metrics[0]["router_aux_loss"] > 2
    torch.testing.assert_close(biases_in(one_step(sigmoid, "c").checkpoint), biases_in(sigmoid), rtol=0, atol=0)
    for bias in biases_in(one_step(sigmoid, "d", "--from-scratch --precision bf16").checkpoint).values():
        assert bias.dtype == torch.float32
        assert bias.abs().max() == torch.tensor(0.001)


def test_a_skipped_step_leaves_the_bias_alone(tmp_path):
    model = SIGMOID.save(tmp_path / "model")
    add_tensors(model, {"model.norm.weight": torch.full((36,), 1e4)})  # Its gradients overflow in fp16.
    run = new_run(tmp_path, model, random_rows(BATCH), f"{BALANCING} --max-steps 1 --precision fp16").train_here()
    assert run.metrics[0]["skipped"]
    torch.testing.assert_close(biases_in(run.checkpoint), biases_in(model), rtol=0, atol=0)


def test_a_resume_goes_on_bit_for_bit(tmp_path):
    model, rows = SIGMOID.save(tmp_path / "model"), random_rows(3 * BATCH)
    whole, cut = (new_run(tmp_path, model, rows, f"{BALANCING} --max-steps 3 --precision bf16", name) for name in "ab")
    assert_bit_equal(whole.train_here(), cut.train_here("--stop-at-step 1").train_here())
    torch.testing.assert_close(biases_in(whole.checkpoint), biases_in(cut.checkpoint), rtol=0, atol=0)


@pytest.mark.parametrize("flags", ["--sharding 3 --ep 3", sweep("--dp 3 --ep 3 --pp 2 --schedule zero-bubble")])
def test_experts_and_ranks_with_no_token_are_ordinary(tmp_path, flags):
    """Every token chooses two experts of the first rank, and the last rank has no row."""
    model, rows = SIGMOID.save(tmp_path / "model"), random_rows(2)
    add_tensors(model, {name: 5.0 * (torch.arange(9) < 2) for name in biases_in(model)})
    run = new_run(tmp_path, model, rows, f"--max-steps 1 --global-batch-size 2 {flags}").train()
    reference.Reference(model, rows).assert_matches(run)
    assert run.metrics[0]["expert_tokens"] == [[run.metrics[0]["tokens"]] * 2 + [0] * 7] * 2


@pytest.mark.parametrize(
    ("case", "flags", "message"),
    [
        (Case("llama"), "--router-aux-loss-coef 0.1", "this model has none"),
        (SOFTMAX, "--router-bias-update-rate 0.1", "use --router-aux-loss-coef"),
        (SOFTMAX, "--sharding 6 --ep 6", "only 5 experts"),
    ],
)
def test_flags_that_the_model_cannot_use_are_refused(tmp_path, capfd, case, flags, message):
    assert new_run(tmp_path, case.save(tmp_path / "model"), random_rows(BATCH)).status(flags) == 1
    assert message in capfd.readouterr().err


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"model_type": "mixtral", "router_jitter_noise": 0.1}, "router_jitter_noise"),
        ({"model_type": "qwen3_moe", "hidden_act": "relu"}, "hidden_act"),
        ({"model_type": "qwen3_moe", "num_experts": 4}, "8 experts for each token"),
        ({"model_type": "glm4_moe", "head_dim": 8, "n_group": 3}, "n_group = 3"),
        ({"model_type": "deepseek_v3", "scoring_func": "softmax"}, "scoring_func"),
    ],
)
def test_settings_that_the_router_lacks_are_refused_by_name(config, named):
    with pytest.raises(PlaitError, match=named):
        read_architecture(config)


ON_A_GPU = f"--device cuda --precision bf16 --max-steps 4 --seq-len 64 --micro-batch-size 3 {BALANCING}"


@pytest.mark.gpu
@pytest.mark.usefixtures("quick_start")
def test_on_one_gpu_the_host_never_waits_and_graphs_count_the_same(tmp_path, monkeypatch, capfd):
    model, rows = SIGMOID.save(tmp_path / "model", num_hidden_layers=2), random_rows(4 * BATCH)
    forbid_other_waits(monkeypatch.setattr)
    graphs, plain = (
        new_run(tmp_path, model, rows, f"{ON_A_GPU} --learning-rate 0 {flags}", name).train_here().metrics
        for name, flags in (("a", "--cuda-graphs"), ("b", "--no-cuda-graphs --recompute"))
    )
    assert "self-check" not in capfd.readouterr().out
    for key in ("loss", "grad_norm", "router_aux_loss"):
        assert [it[key] for it in graphs] == pytest.approx([it[key] for it in plain], rel=2**-6)
    assert sum(graphs[-1]["expert_tokens"][0]) == sum(plain[-1]["expert_tokens"][0]) == 2 * plain[-1]["tokens"]


def allow_one_wait_for_each_exchange():
    """There are two micro-batches of one layer with experts in a step, and recomputation must not wait again."""
    forbid_other_waits()
    make, to_host, advance, waits = Exchange.__init__, torch.Tensor.cpu, TrainState.advance, []

    def counted(tensor):
        mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("default")
        waits.append(tensor.shape)
        copy = to_host(tensor)
        torch.cuda.set_sync_debug_mode(mode)
        return copy

    def make_counting(*args):
        with mock.patch.object(torch.Tensor, "cpu", counted):
            make(*args)

    def check_and_advance(state, **options):
        assert len(waits) == 2 * (state.step + 1)
        advance(state, **options)

    Exchange.__init__, TrainState.advance = make_counting, check_and_advance


@pytest.mark.gpu
@pytest.mark.timeout(900)
@pytest.mark.usefixtures("quick_start")
@pytest.mark.parametrize("layout", ["--sharding 2 --micro-batch-size 2", sweep("--tp 2 --sep 2")])
def test_under_ep_the_host_waits_once_in_a_layer(tmp_path, layout):
    model, rows = SIGMOID.save(tmp_path / "model", num_hidden_layers=2), random_rows(3 * BATCH)
    run = new_run(tmp_path, model, rows, f"{ON_A_GPU} --max-steps 3 --ep 2 --recompute {layout}")
    run.train(hooks=[allow_one_wait_for_each_exchange])
    expected = Balanced(model, rows)
    assert [it["loss"] for it in run.metrics] == pytest.approx([it["loss"] for it in expected.metrics], rel=2**-7)
    assert [it["router_aux_loss"] for it in run.metrics] == pytest.approx(expected.terms, rel=2**-5)
