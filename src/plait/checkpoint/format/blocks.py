"""Files with a checksum for each block. Every byte read is checked, and reading a range reads only its blocks."""

import errno
import threading
from collections.abc import Iterable, Iterator, Mapping

import xxhash

from plait.checkpoint.format.manifest import BLOCK_BYTES, CHECKSUM_DIGITS, StoredFile, checksum
from plait.errors import Damage
from plait.storage.store import Store


class _Checksums:
    def __init__(self) -> None:
        self._size = 0
        self._block = xxhash.xxh3_64()
        self._checksums: list[str] = []

    def add(self, data: memoryview) -> None:
        while data:
            head = data[: BLOCK_BYTES - self._size % BLOCK_BYTES]
            self._block.update(head)
            self._size, data = self._size + len(head), data[len(head) :]
            if self._size % BLOCK_BYTES == 0:
                self._end_block()

    def record(self) -> StoredFile:
        if self._size % BLOCK_BYTES:
            self._end_block()
        return StoredFile(size=self._size, checksums="".join(self._checksums))

    def _end_block(self) -> None:
        self._checksums.append(self._block.hexdigest())
        self._block.reset()


class BlockWriter:
    def __init__(self, store: Store, path: str) -> None:
        self._sink, self._checksums = store.create(path), _Checksums()

    def write(self, data: memoryview) -> None:
        self._sink.write(data)
        self._checksums.add(data)

    def finish(self) -> StoredFile:
        self._sink.finish()
        return self._checksums.record()

    def abandon(self) -> None:
        self._sink.abandon()


def record_of(data: bytes) -> StoredFile:
    return record_of_pieces([memoryview(data)])


def record_of_pieces(pieces: Iterable[memoryview]) -> StoredFile:
    checksums = _Checksums()
    for piece in pieces:
        checksums.add(piece)
    return checksums.record()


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

    def pieces(self, name: str, offset: int, size: int) -> Iterator[memoryview]:
        """A range, in pieces. They share one buffer, so each is valid only until the next."""
        buffer = memoryview(bytearray(min(size, 4 * BLOCK_BYTES)))
        for done in range(0, size, 4 * BLOCK_BYTES):
            self.read_into(name, offset + done, buffer[: size - done])
            yield buffer[: size - done]


class _LastBlock(threading.local):
    """The block that a thread last read in part. The thread's next range usually starts in it."""

    def __init__(self) -> None:
        self.place: tuple[str, int] | None = None
        self.buffer = bytearray()


class CheckedReader(FileReader):
    def __init__(self, store: Store, folder: str, files: Mapping[str, StoredFile], block_bytes: int) -> None:
        super().__init__(store, folder)
        self._files = files
        self._block_bytes = block_bytes
        self._last = _LastBlock()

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
        size, stride = self._files[name].size, 4 * self._block_bytes
        buffer = memoryview(bytearray(min(size, stride)))
        for start in range(0, size, stride):
            self._read_blocks(name, start, buffer[: size - start])

    def _edge(self, name: str, start: int) -> memoryview:
        last, size = self._last, min(self._block_bytes, self._files[name].size - start)
        if last.place != (name, start):
            last.place = None
            if len(last.buffer) < size:
                last.buffer = bytearray(size)
            self._read_blocks(name, start, memoryview(last.buffer)[:size])
            last.place = name, start
        return memoryview(last.buffer)[:size]

    def _read_blocks(self, name: str, offset: int, out: memoryview) -> None:
        super().read_into(name, offset, out)
        for start in range(0, len(out), self._block_bytes):
            at = (offset + start) // self._block_bytes * CHECKSUM_DIGITS
            expected = self._files[name].checksums[at : at + CHECKSUM_DIGITS]
            if checksum(out[start : start + self._block_bytes]) != expected:
                raise Damage(f"{self.describe(name)} fails its checksum in the block at byte {offset + start}")
