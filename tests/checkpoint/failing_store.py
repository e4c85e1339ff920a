"""A local store that fails at a chosen operation, and knows what a power cut there would leave on the disk."""

import errno
import os
import threading
from dataclasses import dataclass, field

from plait.storage.store import LocalStore

OPERATIONS = ("folders", "files", "read_into", "remove", "rename", "make_folder", "remove_folder", "sync_folder")


class PowerCut(BaseException):
    pass


@dataclass(eq=False)
class Node:
    """A file's bytes or a folder's entries: as programs see them, and as of the last sync."""

    now: bytes | dict = field(default_factory=dict)
    synced: bytes | dict = field(default_factory=dict)

    @classmethod
    def of(cls, path):
        if path.is_file():
            return cls(path.read_bytes(), path.read_bytes())
        entries = {child.name: cls.of(child) for child in path.iterdir()}
        return cls(entries, dict(entries))

    def write_out(self, path, survives):
        """`survives()` decides for each unsynced change by itself, since a disk keeps no order among them."""
        if isinstance(self.now, bytes):
            torn = self.now[: len(self.now) // 2] if survives() else self.synced
            path.write_bytes(self.now if self.now == self.synced or survives() else torn)
            return
        path.mkdir()
        for node in dict.fromkeys([*self.now.values(), *self.synced.values()]):
            entries = self.now if survives() else self.synced  # By node, so that a rename is atomic.
            for name in (name for name in entries if entries[name] is node and not (path / name).exists()):
                node.write_out(path / name, survives)


class FailingStore(LocalStore):
    """Faults: "error" fails one operation; "full" fails all that need space from there on; "cut" stops the machine."""

    def __init__(self, root, fault=None, at=-1):
        super().__init__(root)
        self.fault, self.at, self.log, self.disk = fault, at, [], Node.of(root)
        self.turn = threading.Lock()  # A file is synced beside the next one's writing; this keeps the log in one order.
        for name in OPERATIONS:
            setattr(self, name, self._watched(name, getattr(self, name)))

    def step(self, operation, path):
        number = len(self.log)
        self.log.append((operation, path))
        if self.fault == "cut" and number >= self.at:
            raise PowerCut
        if self.fault == "error" and number == self.at:
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        if self.fault == "full" and number >= self.at and operation in ("create", "write", "finish", "make_folder"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def create(self, path):
        with self.turn:
            self.step("create", path)
        sink, (entries, name) = super().create(path), self._place(path)
        entries.setdefault(name, Node(b"", b"")).now = b""
        self.turn.acquire()
        return _Sink(self, path, sink, entries[name])

    def _watched(self, operation, method):
        def call(*arguments):
            self.step(operation, arguments[0] if arguments else "")
            result = method(*arguments)
            self._follow(operation, *arguments)
            return result

        return call

    def _follow(self, operation, path="", *more):
        if operation == "sync_folder":
            node = self._node(path)
            node.synced = dict(node.now)
        elif operation == "rename":
            (entries, name), (new_entries, new_name) = self._place(path), self._place(more[0])
            new_entries[new_name] = entries.pop(name)
        elif operation == "make_folder" and path:
            entries, name = self._place(path)
            entries.setdefault(name, Node())
        elif operation.startswith("remove") and not (self.root / path).exists() and (self.root / path).parent.exists():
            entries, name = self._place(path)
            entries.pop(name, None)

    def _node(self, path):
        node = self.disk
        for name in filter(None, path.split("/")):
            node = node.now[name]
        return node

    def _place(self, path):
        parent, _, name = path.rpartition("/")
        return self._node(parent).now, name


@dataclass
class _Sink:
    store: FailingStore
    path: str
    sink: object
    node: Node
    ended: bool = False

    def write(self, data):
        self.store.step("write", self.path)
        self.sink.write(data)
        self.node.now += bytes(data)

    def finish(self):
        try:
            self.store.step("finish", self.path)
            self.sink.finish()
            self.node.synced = self.node.now
        finally:
            self._end_turn()

    def abandon(self):
        self.sink.abandon()
        self._end_turn()

    def _end_turn(self):
        if not self.ended:
            self.ended = True
            self.store.turn.release()
