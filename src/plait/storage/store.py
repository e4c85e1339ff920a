"""The one layer that every file operation passes through, so that tests can fail each of them in turn."""

import errno
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import cache
from io import FileIO
from pathlib import Path
from typing import BinaryIO, Protocol

_WRITEBACK_BYTES = 8 << 20


class Sink(Protocol):
    """A file being written from start to end."""

    def write(self, data: memoryview) -> None: ...

    def finish(self) -> None:
        """Make the contents durable, and close."""

    def abandon(self) -> None:
        """Let go of an unfinished file. Never raises."""


class Store(ABC):
    """A tree of files, named by relative POSIX paths. Every failure is an OSError that names its file.

    A PermissionError is of that file alone, which may be archived or closed to this user. Others may still be read.
    """

    location: str
    is_remote = False  # All machines see the same files, and folders are mere prefixes that cannot be renamed at once.
    retry_waits: tuple[float, ...] = ()  # Seconds to wait before each further attempt at a save.

    def describe(self, path: str) -> str:
        return f"{self.location.rstrip('/')}/{path}" if path else self.location

    @contextmanager
    def writing(self, path: str) -> Iterator[Sink]:
        """A new file, which is durable once the block has ended well."""
        sink = self.create(path)
        try:
            yield sink
            sink.finish()
        except BaseException:
            sink.abandon()
            raise

    def put(self, path: str, data: bytes) -> None:
        with self.writing(path) as sink:
            sink.write(memoryview(data))

    def get(self, path: str, size: int) -> bytes:
        """The first `size` bytes of a file, or all of a shorter one."""
        data = memoryview(bytearray(size))
        return bytes(data[: self.read_into(path, 0, data)])

    def link(self, path: str, new_path: str) -> None:
        """Give a file a second path, as cheaply as the store can. Neither may be written to afterwards."""
        self.remove(new_path)
        piece, at = memoryview(bytearray(_WRITEBACK_BYTES)), 0
        with self.writing(new_path) as sink:
            while count := self.read_into(path, at, piece):
                sink.write(piece[:count])
                at += count

    def is_link(self, folder: str) -> bool:
        return False

    def streaming(self) -> AbstractContextManager[None]:
        """A hint that this thread will read files from front to back, and that they will not change meanwhile."""
        return nullcontext()

    @abstractmethod
    def folders(self) -> list[str]:
        """The folders at the top, or none if the location does not exist."""

    @abstractmethod
    def files(self, folder: str) -> dict[str, int]:
        """The size of every file under a folder, by its path within it."""

    @abstractmethod
    def read_into(self, path: str, offset: int, out: memoryview) -> int:
        """Fill `out`, as far as the file goes, and return how many bytes that was."""

    @abstractmethod
    def create(self, path: str) -> Sink: ...

    @abstractmethod
    def remove(self, path: str) -> None:
        """Remove a file, if it is there."""

    @abstractmethod
    def rename(self, path: str, new_path: str) -> None: ...

    @abstractmethod
    def make_folder(self, folder: str) -> bool:
        """Make a folder, and say whether this call made it. Of several callers on one disk, exactly one does."""

    @abstractmethod
    def remove_folder(self, folder: str) -> None:
        """Remove a folder, if it is there and empty."""

    @abstractmethod
    def sync_folder(self, folder: str) -> None:
        """Make the creation, renaming and removal of its entries durable."""


class LocalStore(Store):
    def __init__(self, root: Path) -> None:
        self.root = root
        self.location = str(root)
        self._thread = threading.local()

    def is_link(self, folder: str) -> bool:
        return (self.root / folder).is_symlink()

    def folders(self) -> list[str]:
        try:
            return sorted(entry.name for entry in self.root.iterdir() if entry.is_dir())
        except FileNotFoundError:
            return []

    def files(self, folder: str) -> dict[str, int]:
        top, sizes = self.root / folder, {}
        for parent, _, names in os.walk(top, onerror=_raise_unless_gone):
            for path in (Path(parent, name) for name in names):
                with suppress(FileNotFoundError):  # A dangling link, or a file removed just now.
                    sizes[path.relative_to(top).as_posix()] = path.stat().st_size
        return sizes

    @contextmanager
    def streaming(self) -> Iterator[None]:
        """Files stay open, because the kernel reads ahead only within one opening."""
        with ExitStack() as files:

            @cache
            def kept_open(path: str) -> FileIO:
                file = files.enter_context(FileIO(self.root / path))
                _advise(file, "POSIX_FADV_SEQUENTIAL")
                return file

            self._thread.kept_open = kept_open
            files.callback(delattr, self._thread, "kept_open")
            yield

    def read_into(self, path: str, offset: int, out: memoryview) -> int:
        done, kept_open = 0, getattr(self._thread, "kept_open", None)
        with nullcontext(kept_open(path)) if kept_open else FileIO(self.root / path) as file:
            file.seek(offset)
            while done < len(out) and (count := file.readinto(out[done:])):
                done += count
        return done

    def create(self, path: str) -> Sink:
        return _LocalSink(self.root / path)

    def remove(self, path: str) -> None:
        (self.root / path).unlink(missing_ok=True)

    def rename(self, path: str, new_path: str) -> None:
        os.rename(self.root / path, self.root / new_path)

    def link(self, path: str, new_path: str) -> None:
        try:
            os.link((self.root / path).resolve(), self.root / new_path)
        except OSError:  # Some file systems, such as mounted buckets, have no hard links.
            super().link(path, new_path)

    def make_folder(self, folder: str) -> bool:
        path = self.root / folder
        for parent in reversed([parent for parent in path.parents if not parent.exists()]):
            parent.mkdir(exist_ok=True)
            sync_folder(parent.parent)
        try:
            path.mkdir()
        except FileExistsError:
            return False
        return True

    def remove_folder(self, folder: str) -> None:
        try:
            (self.root / folder).rmdir()
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTEMPTY, errno.EEXIST):
                raise

    def sync_folder(self, folder: str) -> None:
        sync_folder(self.root / folder)


class _LocalSink:
    def __init__(self, path: Path) -> None:
        self._file = FileIO(path, "w")
        self._unsent = 0

    def write(self, data: memoryview) -> None:
        self._unsent += len(data)
        while data:
            data = data[self._file.write(data) :]
        if self._unsent >= _WRITEBACK_BYTES:
            # Linux starts to write the new pages out, so the disk works while we do, and frees the written ones.
            _advise(self._file, "POSIX_FADV_DONTNEED")
            self._unsent = 0

    def finish(self) -> None:
        os.fsync(self._file.fileno())
        self._file.close()

    def abandon(self) -> None:
        with suppress(OSError):
            self._file.close()


def _advise(file: FileIO, advice: str) -> None:
    with suppress(OSError, AttributeError):  # Mere advice, which macOS does not take.
        os.posix_fadvise(file.fileno(), 0, 0, getattr(os, advice))


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write a small local file anew. After a crash or a power cut, it has either all its old or all its new bytes."""
    draft = path.with_name(f".{path.name}.tmp")
    with draft.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
    sync_folder(path.parent)  # Or a power cut could bring back the old file, and lose what is added to the new one.


def sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network and FUSE file systems cannot.
            raise
    finally:
        os.close(descriptor)


def _raise_unless_gone(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error
