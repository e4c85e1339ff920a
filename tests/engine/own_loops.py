"""A module with every awkward kind of parameter, trained by plain torch and by the engine."""

import torch
from torch import nn

import plait

ROWS, MAX_NORM = 12, 0.5


class Awkward(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.gain = nn.Parameter(torch.rand(()) + 1)
        self.empty = nn.Parameter(torch.zeros(0, 3))
        self.embedding = nn.Embedding(23, 19)
        self.never = nn.Linear(19, 5)
        self.frozen = nn.Linear(19, 19).requires_grad_(False)
        self.borrowed = nn.Linear(19, 19)  # Its parent uses its weights, so no hook of its own would ever run.
        self.rare = nn.Linear(19, 19)
        self.norm = nn.LayerNorm(19)
        self.head = nn.Linear(19, 23)
        self.head.weight = self.embedding.weight
        self.register_buffer("shift", torch.randn(19))
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))
        self.register_buffer("kept", torch.rand(19) > 0.2, persistent=False)

    def forward(self, ids, rare):
        self.calls = self.calls + 1
        hidden = self.frozen(self.embedding(ids) * self.gain + self.shift.to(self.gain.dtype)) * self.kept
        hidden = nn.functional.linear(hidden, weight=self.borrowed.weight, bias=self.borrowed.bias).tanh()
        return self.head(self.norm(hidden + self.rare(hidden) if rare else hidden))


def make_optimizer(model):
    matrices, others = ([p for p in model.parameters() if (p.ndim > 1) == wide] for wide in (True, False))
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": others, "lr": 3e-3, "betas": (0.8, 0.9)}]
    optimizer = torch.optim.AdamW(groups, lr=1e-2, eps=1e-6)
    return optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)


def row_loss(model, step, row):
    """Only row 0 of every other step takes the rare branch, so some ranks use it, and in some steps none."""
    ids = torch.randint(23, (2, 6), generator=torch.Generator().manual_seed(step * ROWS + row))
    ids = ids.to(next(model.buffers()).device)
    return nn.functional.cross_entropy(model(ids[0], row == 0 and step % 2 == 0).float(), ids[1])


def train_plainly(steps):
    """The steps' losses and norms, and what a checkpoint of the last should hold."""
    model, results = Awkward(), []
    optimizer, scheduler = make_optimizer(model)
    for step in range(steps):
        optimizer.zero_grad()
        loss = sum(row_loss(model, step, row) for row in range(ROWS)) / ROWS
        loss.backward()
        results.append([loss.item(), nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM).item()])
        optimizer.step()
        scheduler.step()
    weights = {name: parameter.detach() for name, parameter in model.named_parameters()}
    moments = {
        f"{name}/{kind}": optimizer.state[parameter].get(kind, torch.zeros_like(parameter))
        for name, parameter in model.named_parameters()
        for kind in ("exp_avg", "exp_avg_sq")
        if parameter.requires_grad
    }
    return results, weights, moments


def train_step(engine, model):
    rows = range(engine.rank, ROWS, engine.world_size)
    for row in rows:
        engine.backward(row_loss(model, engine.step_count, row) / len(rows), accumulate=row != rows[-1])
    return engine.step()


def train(steps, options, wrap=lambda model: model, delayed=False):
    """Go on to step `steps`. Each rank builds its model from another seed."""
    model = wrap(Awkward(seed=torch.distributed.get_rank() if torch.distributed.is_initialized() else 0))
    results, (optimizer, scheduler) = [], make_optimizer(model)
    options = {"scheduler": scheduler, "max_grad_norm": MAX_NORM, "bucket_size": 200} | options
    with plait.Engine(model, optimizer, **options) as engine:
        if delayed:
            delay_collectives(engine)
        for step in range(engine.step_count, steps):
            engine.state["steps"] = [*engine.state.get("steps", []), step]
            result = train_step(engine, model)
            results.append([result.loss, result.grad_norm])
            optimizer.zero_grad()
            scheduler.step()
    assert engine.state == {"steps": list(range(steps))}
    return results


class LateCommStream:
    """Its collectives act only when awaited, so whatever fails to wait reads stale values."""

    def __init__(self):
        self.jobs = []

    def submit(self, job):
        self.jobs.append(job)

        def wait():
            while job in self.jobs:
                self.jobs.pop(0)()

        return wait


def delay_collectives(engine):
    engine._train.reducer.comm_stream = LateCommStream()
    return engine._train.reducer.comm_stream
