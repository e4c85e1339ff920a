"""Files that do not change during a run, and so are written once.

Every checkpoint has such a file as a hard link or, in an object store, as a copy made by the server. So each checkpoint
is whole by itself, and can be removed, moved or copied like any other. A file's *key* is a digest of its contents.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from itertools import islice
from typing import NamedTuple

from plait.checkpoint.catalog import Catalog, Folder
from plait.checkpoint.format.blocks import BlockWriter, CheckedReader, FileReader, record_of_pieces
from plait.checkpoint.format.manifest import BLOCK_BYTES, MANIFEST, StoredFile, checksum
from plait.errors import Damage, PlaitError
from plait.storage.store import Store

# A folder beside the checkpoints. It is filled when a run starts, since the source may be gone by the first save.
UNTRAINED = ".plait-untrained"
_CHECKPOINTS_SEARCHED = 3  # A save looks no further back: what the newest few lack, older ones hardly have.

Supplier = Callable[[], Iterable[memoryview]]  # Gives bytes that should be the file's. They are checked before use.


class Copy(NamedTuple):
    store: Store
    path: str
    record: StoredFile

    def is_whole(self) -> bool:
        """Only a disk is read through. An object store keeps its own checksums, but may have archived the object."""
        reader = CheckedReader(self.store, "", {self.path: self.record}, BLOCK_BYTES)
        try:
            if self.store.is_remote:
                self.store.get(self.path, 1)
            else:
                reader.check_file(self.path)
        except (Damage, FileNotFoundError, PermissionError):
            return False
        return True

    def pieces(self) -> Iterator[memoryview]:
        return FileReader(self.store, "").pieces(self.path, 0, self.record.size)


def key_of(record: StoredFile) -> str:
    return checksum(record.model_dump_json().encode())


def find_untrained(store: Store, records: Iterable[StoredFile]) -> dict[str, Copy]:
    """Copies of these files, by key. Those in UNTRAINED were verified when the job started, so sizes will do."""
    wanted = {key_of(record): record for record in records}
    sizes = store.files(UNTRAINED) if wanted else {}
    found = {key: Copy(store, f"{UNTRAINED}/{key}", it) for key, it in wanted.items() if sizes.get(key) == it.size}
    found = {key: copy for key, copy in found.items() if not store.is_remote or copy.is_whole()}
    return found | find_whole(store, wanted.keys() - found.keys())


def find_whole(store: Store, keys: Collection[str]) -> dict[str, Copy]:
    """Verified copies of these files in the newest checkpoints, by key."""
    found: dict[str, Copy] = {}
    for folder in islice(_checkpoints(store), _CHECKPOINTS_SEARCHED) if keys else ():
        found |= {key: copy for key, copy in _copies(folder) if key in keys and key not in found and copy.is_whole()}
        if len(found) == len(keys):
            break
    return found


def keep_untrained(
    store: Store,
    wanted: Mapping[str, StoredFile],
    source: Callable[[str], Iterable[memoryview]],
    elsewhere: list[Store],
) -> list[str]:
    """Put a whole copy of each wanted file in UNTRAINED, and return the names of those that now have one.

    A copy comes from a checkpoint in `store`, from `source(name)`, or from the run's other checkpoint dirs.
    """
    store.make_folder(UNTRAINED)
    sizes, copies_in = store.files(UNTRAINED), cache(_copies_by_key)

    def suppliers(name: str, key: str) -> Iterator[Supplier]:
        yield partial(source, name)
        for place in (store, *elsewhere):
            yield Copy(place, f"{UNTRAINED}/{key}", wanted[name]).pieces
            with suppress(OSError):
                yield from (copy.pieces for copy in copies_in(place)[key])

    def keep(name: str, key: str) -> bool:
        kept = Copy(store, f"{UNTRAINED}/{key}", wanted[name])
        if key not in sizes and (others := copies_in(store)[key]):
            with suppress(PermissionError):  # Archived.
                store.link(others[0].path, kept.path)
                sizes[key] = kept.record.size
        if sizes.get(key) == kept.record.size and kept.is_whole():
            return True
        # A damaged file is written over in place, which repairs every checkpoint that links to it.
        supplier = next((it for it in suppliers(name, key) if _supplies(it, kept.record)), None)
        return supplier is not None and _write(kept, supplier)

    names = [name for name, record in wanted.items() if keep(name, key_of(record))]
    store.sync_folder(UNTRAINED)
    store.sync_folder("")
    return names


def _supplies(supplier: Supplier, record: StoredFile) -> bool:
    try:
        return record_of_pieces(supplier()) == record
    except (OSError, PlaitError):
        return False


def _write(copy: Copy, supplier: Supplier) -> bool:
    writer = BlockWriter(copy.store, copy.path)
    try:
        for piece in supplier():
            writer.write(piece)
        written = writer.finish()
    except BaseException:
        writer.abandon()
        raise
    if written != copy.record:  # Its source changed meanwhile.
        copy.store.remove(copy.path)
    return written == copy.record


def _checkpoints(store: Store) -> Iterator[Folder]:
    """Newest first. The location may also be a checkpoint itself."""
    folders = [folder for _, folder in sorted(Catalog(store).folders, key=lambda found: -found[0])]
    for folder in folders or [Folder(store, "")]:
        with suppress(PlaitError, PermissionError):  # A newer Plait's, or archived.
            if MANIFEST in folder.sizes and not folder.problem:
                yield folder


def _copies(folder: Folder) -> Iterator[tuple[str, Copy]]:
    for name, key in folder.manifest.shared.items():
        if folder.sizes.get(name) == (record := folder.manifest.files[name]).size:
            yield key, Copy(folder.store, folder.path(name), record)


def _copies_by_key(store: Store) -> Mapping[str, list[Copy]]:
    copies = defaultdict(list)
    for folder in _checkpoints(store):
        for key, copy in _copies(folder):
            copies[key].append(copy)
    return copies
