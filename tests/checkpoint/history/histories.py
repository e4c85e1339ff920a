"""Random histories of runs, played through `plait.Engine` and checked against a model of what must be there.

A state is known by its *line*: the number of the job that made each of its steps.
"""

import contextlib
import random
import shutil
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path

import pytest
import torch

import plait
from tests.checkpoint.history.mishaps import Killed, await_savers, kill, manifests, settle, user_state


@dataclass
class Snapshot:
    """Copies of a folder share it, until the folder that took it trains on."""

    line: tuple
    is_intact: bool = True


@dataclass
class Folder:
    path: Path
    store: Path | None  # Its --checkpoint-dir.
    flash_steps: int
    saved: tuple = ()  # The newest good line on disk.
    snapshot: Snapshot | None = None
    owns_snapshot: bool = False
    rolled_back_to: int | None = None  # The flag stays in the command until the next rollback.
    pinned: set = field(default_factory=set)  # Lines that retention must spare.
    backup: "Folder | None" = None
    can_be_found: bool = True  # From the path that its last job had.

    @property
    def location(self):
        return self.store or self.path

    def lines(self, pattern="checkpoint-*"):
        return {tuple(user_state(checkpoint)["line"]) for checkpoint in self.location.glob(pattern)}

    def may_resume(self):
        if self.snapshot is None or len(self.snapshot.line) < len(self.saved):
            return {self.saved}
        return {self.snapshot.line} if self.snapshot.is_intact else {self.snapshot.line, self.saved}


class World:
    def __init__(self, top, seed):
        self.top, self.random, self.numbers = top, random.Random(seed), count(1)
        self.folders, self.log = [], []
        self.weights = {}  # By line.
        self.start_run()

    def play(self, length):
        acts = {self.train: 8, self.diverge: 2, self.roll_back: 3, self.copy: 2, self.rename: 3, self.back_up: 1}
        acts |= {self.restore: 2, self.start_run: 1, self.intrude: 1}
        for act in self.random.choices(list(acts), list(acts.values()), k=length):
            self.do(act, self.random.choice(self.folders))
        for folder in self.folders:
            self.do(self.train, folder)

    def do(self, act, folder):
        self.log.append(f"{act.__name__} {folder.path.name}")
        others = [(other, manifests(other.location)) for other in self.folders if other is not folder]
        act(folder)
        for other, before in others:
            assert manifests(other.location) == before, f"{other.path.name}'s checkpoints changed"
        for each in self.folders:
            assert {each.saved, *each.pinned} - {()} <= each.lines(), f"{each.path.name} lost a good state"

    def start_run(self, _=None):
        """Perhaps at a path that another has left."""
        path = next(path for number in count() if not (path := self.top / f"run-{number}").exists())
        path.mkdir()
        self.folders.append(Folder(path, self.random.choice([None, self._new("store")]), self.random.choice([0, 1, 1])))

    def train(self, folder, expected=None):
        ending, every, limit = (self.random.choice(it) for it in (["close", "kill", "raise"], [0, 2, 3], [None, 1, 2]))
        self.log[-1] += f", {ending}, save_steps={every}, save_total_limit={limit}"
        with contextlib.suppress(Killed), self._job(folder, 1e-3, every, limit, expected) as (engine, step):
            for _ in range(self.random.randint(1, 4)):
                line = step()
                if every and len(line) % every == 0:
                    folder.saved = line
            settle(engine._train.checkpoints)
            if ending == "kill":
                kill(engine._train.checkpoints)
            if ending == "raise":
                raise Killed
        await_savers(folder.path)
        if ending == "close" or (ending == "raise" and folder.flash_steps):
            folder.saved = line
        if ending == "kill" and folder.flash_steps:
            folder.snapshot, folder.owns_snapshot = Snapshot(line), True
        assert all(line[: len(stored)] == stored for stored in folder.lines()), "it holds another history's step"
        if limit and ending == "close" and not folder.store:
            named = {it for it in folder.lines() if len(it) == folder.rolled_back_to}
            assert len(folder.lines() - folder.pinned - named) <= limit

    def diverge(self, folder):
        if not folder.saved and not (folder.snapshot and folder.snapshot.is_intact):
            return

        def train_to_ruin():
            with self._job(folder, 1e30, self.random.choice([1, 2, 3]), 1) as (engine, step):
                folder.saved = tuple(engine.state["line"])
                for _ in range(20):
                    step()

        with pytest.raises(plait.PlaitError, match="not finite") as caught:
            train_to_ruin()
        await_savers(folder.path)
        assert str(caught.value).endswith(f"checkpoint-{len(folder.saved)}"), caught.value

    def roll_back(self, folder):
        good = [line for line in folder.lines() if folder.saved[: len(line)] == line != folder.saved]
        if not (choices := sorted(line for line in good if len(line) != folder.rolled_back_to)):
            return
        target, newest = self.random.choice(choices), folder.may_resume()
        later = {line for line in folder.lines() if len(line) > len(target)}
        folder.rolled_back_to, folder.saved = len(target), target
        folder.pinned = {line for line in folder.pinned if len(line) < len(target)} | {target}
        self.train(folder, expected={target})
        abandoned = folder.lines("abandoned-checkpoint-*")
        assert later <= abandoned
        assert newest & abandoned

    def copy(self, folder):
        copy = self._clone(folder, self._new("copy"))
        if folder.store:
            if folder.saved and folder.can_be_found:
                self._assert_refused(copy)
            copy.store = self._new("store")
            if folder.store.exists():
                shutil.copytree(folder.store, copy.store)
        self.folders.append(copy)

    def rename(self, folder):
        parent = self.random.choice([folder.path.parent, self._new("elsewhere")])
        parent.mkdir(exist_ok=True)
        folder.can_be_found &= parent == folder.path.parent
        folder.path = folder.path.rename(parent / self._new("renamed").name)

    def back_up(self, folder):
        if not folder.store:
            folder.backup = self._clone(folder, self._new("backup"))

    def restore(self, folder):
        if not folder.backup:
            return self.back_up(folder)
        for snapshot in filter(None, (folder.snapshot, folder.backup.snapshot)):
            snapshot.is_intact = False  # The restored folder may count as the one that took it.
        shutil.rmtree(folder.path)
        vars(folder).update(vars(self._clone(folder.backup, folder.path)), backup=folder.backup)

    def intrude(self, folder):
        """A new run is given another's --checkpoint-dir."""
        if folder.store and folder.saved:
            self._assert_refused(Folder(self._new("intruder"), folder.store, flash_steps=1))

    def _new(self, kind):
        return self.top / f"{kind}-{next(self.numbers)}"

    def _clone(self, folder, path):
        shutil.copytree(folder.path, path)
        return replace(folder, path=path, owns_snapshot=False, pinned=set(folder.pinned), can_be_found=False)

    def _assert_refused(self, folder):
        with pytest.raises(plait.PlaitError, match="another run"), self._job(folder, 1e-3, 1, 1):
            pass

    @contextlib.contextmanager
    def _job(self, folder, rate, every, limit, expected=None):
        job, model = next(self.numbers), torch.nn.Linear(4, 1, bias=False)
        torch.nn.init.ones_(model.weight)
        back = folder.rolled_back_to and folder.location / f"checkpoint-{folder.rolled_back_to}"
        saving = {"flash_steps": folder.flash_steps, "save_steps": every, "save_total_limit": limit}
        saving |= {"output_dir": folder.path, "checkpoint_dir": folder.store, "resume_from": back}
        with plait.Engine(model, torch.optim.AdamW(model.parameters(), lr=rate), **saving) as engine:
            line = tuple(engine.state.setdefault("line", []))
            assert line in (expected or folder.may_resume())
            assert model.weight.tolist() == self.weights.get(line, [[1.0] * 4])
            if folder.snapshot and folder.owns_snapshot:
                folder.snapshot.is_intact = False
            elif len(line) > len(folder.saved) and (folder.snapshot.is_intact or line in folder.lines()):
                folder.saved = line  # Another folder's snapshot goes to disk first.
            folder.snapshot, folder.can_be_found = None, True

            def step():
                engine.state["line"].append(job)
                engine.step((model(1 + torch.arange(4).roll(job) / 100) - 1).square())
                self.weights[line := tuple(engine.state["line"])] = model.weight.tolist()
                return line

            yield engine, step
