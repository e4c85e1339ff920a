"""Files as runs of checksummed blocks. No byte leaves a reader unchecked, and a range costs only its own blocks."""

import errno
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from threading import Lock

import xxhash

from plait.checkpoint.faults import Damage
from plait.checkpoint.manifest import BLOCK_BYTES, CHECKSUM_DIGITS, StoredFile, checksum
from plait.checkpoint.store import Store

_KEPT_BLOCKS = 16


class BlockWriter:
    def __init__(self, store: Store, path: str) -> None:
        self._sink = store.create(path)
        self._size = 0
        self._block = xxhash.xxh3_64()
        self._checksums: list[str] = []

    def write(self, data: memoryview) -> None:
        self._sink.write(data)
        while data:
            head = data[: BLOCK_BYTES - self._size % BLOCK_BYTES]
            self._block.update(head)
            self._size, data = self._size + len(head), data[len(head) :]
            if self._size % BLOCK_BYTES == 0:
                self._end_block()

    def finish(self) -> StoredFile:
        self._sink.finish()
        if self._size % BLOCK_BYTES:
            self._end_block()
        return StoredFile(size=self._size, checksums="".join(self._checksums))

    def abandon(self) -> None:
        self._sink.abandon()

    def _end_block(self) -> None:
        self._checksums.append(self._block.hexdigest())
        self._block.reset()


def record_of(data: bytes) -> StoredFile:
    blocks = (data[start : start + BLOCK_BYTES] for start in range(0, len(data), BLOCK_BYTES))
    return StoredFile(size=len(data), checksums="".join(map(checksum, blocks)))


class FileReader:
    """Reads ranges of the files in one folder, from any number of threads."""

    def __init__(self, store: Store, folder: str) -> None:
        self.store = store
        self._prefix = folder and f"{folder}/"

    def describe(self, name: str) -> str:
        return self.store.describe(self._prefix + name)

    def read_into(self, name: str, offset: int, out: memoryview) -> None:
        try:
            count = self.store.read_into(self._prefix + name, offset, out)
        except (FileNotFoundError, IsADirectoryError):
            raise Damage(f"{self.describe(name)} is missing") from None
        except OSError as error:
            if error.errno == errno.EIO:
                raise Damage(f"{self.describe(name)} cannot be read ({error.strerror})") from None
            raise
        if count < len(out):
            raise Damage(f"{self.describe(name)} is cut short")


@dataclass
class _KeptBlock:
    lock: Lock = field(default_factory=Lock)
    data: memoryview | None = None


class CheckedReader(FileReader):
    def __init__(self, store: Store, folder: str, files: Mapping[str, StoredFile], block_bytes: int) -> None:
        super().__init__(store, folder)
        self._files = files
        self._block_bytes = block_bytes
        # A block at the edge of one range is mostly wanted by the next range too.
        self._kept = lru_cache(_KEPT_BLOCKS)(lambda name, start: _KeptBlock())
        self._lock = Lock()

    def read_into(self, name: str, offset: int, out: memoryview) -> None:
        while out:
            skip = offset % self._block_bytes
            count = 0 if skip else len(out) - len(out) % self._block_bytes
            if count:
                self._read_blocks(name, offset, out[:count])
            else:
                count = min(len(out), self._block_bytes - skip)
                out[:count] = self._edge(name, offset - skip)[skip : skip + count]
            offset, out = offset + count, out[count:]

    def read_file(self, name: str) -> bytes:
        data = bytearray(self._files[name].size)
        self._read_blocks(name, 0, memoryview(data))
        return bytes(data)

    def check_file(self, name: str) -> None:
        size, buffer = self._files[name].size, memoryview(bytearray(8 * self._block_bytes))
        for start in range(0, size, len(buffer)):
            self._read_blocks(name, start, buffer[: size - start])

    def _edge(self, name: str, start: int) -> memoryview:
        with self._lock:
            kept = self._kept(name, start)
        with kept.lock:
            if kept.data is None:
                data = memoryview(bytearray(min(self._block_bytes, self._files[name].size - start)))
                self._read_blocks(name, start, data)
                kept.data = data
            return kept.data

    def _read_blocks(self, name: str, offset: int, out: memoryview) -> None:
        super().read_into(name, offset, out)
        for start in range(0, len(out), self._block_bytes):
            at = (offset + start) // self._block_bytes * CHECKSUM_DIGITS
            if (
                checksum(out[start : start + self._block_bytes])
                != self._files[name].checksums[at : at + CHECKSUM_DIGITS]
            ):
                raise Damage(f"{self.describe(name)} fails its checksum in the block at byte {offset + start}")
