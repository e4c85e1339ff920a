"""Each mistake in a user's loop gives the right gradient or a clear error."""

import pytest
import torch
from torch import nn
from torch.optim import AdamW
from torch.optim.lr_scheduler import ReduceLROnPlateau, StepLR
from torch.utils.checkpoint import checkpoint

from plait import Engine, PlaitError


class Loop:
    def __init__(self, **options):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(9, 9), nn.Linear(9, 9), nn.Linear(9, 9).requires_grad_(False))
        self.optimizer = AdamW(self.model.parameters())
        self.scheduler = StepLR(self.optimizer, 1)
        self.engine = Engine(self.model, self.optimizer, **{"scheduler": self.scheduler, "bucket_size": 64} | options)

    def loss(self):
        return self.model(torch.ones(9, dtype=self.model[0].weight.dtype)).square().sum()

    def backward(self, accumulate=False):
        self.engine.backward(self.loss(), accumulate=accumulate)

    def step(self, loss=None):
        result = self.engine.step(loss)
        self.scheduler.step()
        return result


BEFORE_BACKWARD = {
    "bare backward": (lambda it: it.loss().backward(), r"write engine.backward\(loss\)"),
    "cast": (lambda it: it.model.to(torch.bfloat16), "0.weight was changed, moved or replaced"),
    "load_state_dict": (lambda it: it.model.load_state_dict(it.model.state_dict()), "0.weight was changed"),
    "change through data": (lambda it: it.model[1].bias.data.zero_(), "1.bias was changed"),
    "change a frozen weight": (lambda it: nn.init.zeros_(it.model[2].bias), "2.bias was changed"),
    "new layer": (lambda it: it.model.append(nn.Linear(9, 9)), "3.weight was changed"),
    "unfreeze": (lambda it: it.model.requires_grad_(), "2.weight was frozen"),
    "extra scheduler step": (lambda it: it.scheduler.step(), "scheduler has made 2 steps and the engine 1"),
    "state with a tensor": (lambda it: it.engine.state.update(best=torch.ones(1)), "engine.state"),
    "state with number keys": (lambda it: it.engine.state.update(best={1: 2}), "engine.state"),
    "loss with no graph": (lambda it: it.engine.backward(it.loss().detach()), "gradients on"),
}
AFTER_BACKWARD = {
    "second backward": (Loop.backward, "accumulate=True"),
    "optimizer.step": (lambda it: it.optimizer.step(), r"Remove optimizer.step\(\)"),
    "zero_grad": (lambda it: it.optimizer.zero_grad(), r"remove zero_grad\(\)"),
    "zero_grad in place": (lambda it: it.optimizer.zero_grad(set_to_none=False), "holds the gradients"),
    "clip_grad_norm_": (lambda it: nn.utils.clip_grad_norm_(it.model.parameters(), 1), "max_grad_norm"),
    "clip_grad_value_": (lambda it: nn.utils.clip_grad_value_(it.model.parameters(), 1), "max_grad_norm"),
    "bare backward too": (lambda it: it.loss().backward(), "holds"),
}


@pytest.mark.parametrize("name", [*BEFORE_BACKWARD, *AFTER_BACKWARD])
def test_a_mistake_in_the_loop_is_refused_before_it_changes_a_weight(name):
    loop = Loop()
    loop.backward()
    loop.step()
    mistake, message = (BEFORE_BACKWARD | AFTER_BACKWARD)[name]
    actions = [mistake, Loop.backward] if name in BEFORE_BACKWARD else [Loop.backward, mistake]
    with pytest.raises(PlaitError, match=message):
        [act(loop) for act in (*actions, Loop.step)]
    assert loop.engine.step_count == 1


def test_zero_grad_between_accumulated_passes_is_refused():
    loop = Loop()
    loop.backward(accumulate=True)
    loop.model.zero_grad()
    with pytest.raises(PlaitError, match="cleared"):
        loop.backward()


def test_calls_that_are_left_in_between_steps_and_a_last_pass_that_accumulates_change_nothing():
    plain, cluttered = Loop(), Loop()
    for _ in range(3):
        cluttered.optimizer.zero_grad()
        torch.autograd.grad(cluttered.loss(), cluttered.model[0].weight)
        cluttered.backward(accumulate=True)
        assert plain.step(plain.loss()) == cluttered.step()
        cluttered.optimizer.step()


def test_a_graph_from_before_the_update_is_refused():
    loop = Loop()
    stale = loop.loss()
    loop.backward()
    loop.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loop.engine.backward(stale)
    with pytest.raises(PlaitError, match="failed halfway"):
        loop.step()


def test_a_parameter_frozen_later_is_left_alone():
    loop = Loop()
    before = loop.model[0].requires_grad_(False).weight.clone()
    loop.backward()
    loop.step()
    assert torch.equal(loop.model[0].weight, before)


def gradient_norm(layers, *, reentrant, **options):
    loop = Loop(**options)
    hidden = torch.ones(9, requires_grad=True)
    for layer in layers:
        hidden = checkpoint(loop.model[layer], hidden, use_reentrant=reentrant)
    loop.engine.backward(hidden.sum())
    return loop.step().grad_norm


def test_reentrant_checkpointing_is_right_or_refused():
    assert gradient_norm([0, 1], reentrant=True) == gradient_norm([0, 1], reentrant=False)
    shared = gradient_norm([1, 0, 1], reentrant=False)
    assert gradient_norm([1, 0, 1], reentrant=True, overlap=False) == pytest.approx(shared)
    with pytest.raises(PlaitError, match="use_reentrant=False"):
        gradient_norm([1, 0, 1], reentrant=True)


def test_a_sparse_gradient_counts_as_the_dense_one():
    model = nn.Embedding(5, 4, sparse=True)
    with Engine(model, AdamW(model.parameters())) as engine:
        engine.backward(model(torch.tensor([1, 1, 3])).sum())
        assert engine.step().grad_norm == pytest.approx((4 * 2**2 + 4) ** 0.5)


def stepped(model):
    optimizer = AdamW(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    return optimizer


def sharing_memory(model):
    model[1].weight.data = model[0].weight.data
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda m: Engine(m, torch.optim.SGD(m.parameters())), "not SGD"),
        (lambda m: Engine(m, torch.optim.Adam(m.parameters())), "not Adam"),
        (lambda m: Engine(m, AdamW(m.parameters(), amsgrad=True)), "no amsgrad"),
        (lambda m: Engine(m, AdamW(m.parameters(), maximize=True)), "no maximize"),
        (lambda m: Engine(m, stepped(m)), "moments of its own"),
        (lambda m: Engine(m[0], AdamW(m.parameters())), "the model lacks"),
        (lambda m: Engine(m.requires_grad_(False), AdamW(m.parameters())), "nothing to train"),
        (lambda m: Engine(nn.DataParallel(m), AdamW(m.parameters())), "place of DataParallel"),
        (lambda m: Engine(m.to("meta"), AdamW(m.parameters())), "no values yet"),
        (lambda m: Engine(m.double(), AdamW(m.parameters())), "set precision"),
        (lambda m: Engine(sharing_memory(m), AdamW(m.parameters())), "one memory"),
        (lambda m: Engine(m, o := AdamW(m.parameters()), scheduler=ReduceLROnPlateau(o)), "cannot resume"),
        (lambda m: Engine(m, AdamW(m.parameters()), scheduler=StepLR(stepped(m), 1)), "another optimizer"),
        (lambda m: Engine(m, AdamW(m.parameters()), save_steps=5), "no output_dir"),
        (lambda m: Engine(m, AdamW(m.parameters()), save_step=5), "did you mean save_steps"),
        (lambda m: Engine(m, AdamW(m.parameters()), sharding=2), "does not divide"),
        (lambda m: Engine(m, AdamW(m.parameters()), max_grad_norm=-1), "above 0"),
    ],
)
def test_what_the_engine_cannot_honour_is_refused_at_once(make, message):
    with pytest.raises(PlaitError, match=message):
        make(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)))


def test_a_folder_takes_one_engine_at_a_time_and_one_model(tmp_path, capsys):
    loop, other = Loop(output_dir=tmp_path, scheduler=None), nn.Linear(2, 2)
    with pytest.raises(PlaitError, match="another job is running"):
        Loop(output_dir=tmp_path)
    loop.backward()
    loop.step()
    loop.engine.close()
    assert "starts over on a resume" in capsys.readouterr().out
    with pytest.raises(PlaitError, match="another model"):
        Engine(other, AdamW(other.parameters()), output_dir=tmp_path)
    with Loop(output_dir=tmp_path).engine as engine:
        assert engine.step_count == 1
