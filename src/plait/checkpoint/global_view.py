"""One checkpoint as all ranks together see it. Its files may be spread over the disks of several machines."""

from dataclasses import dataclass
from typing import Any

from plait.checkpoint.catalog import Folder
from plait.checkpoint.coordination import all_or_fail, broadcast
from plait.checkpoint.format.blocks import CheckedReader
from plait.checkpoint.format.manifest import MANIFEST, Manifest, checksum
from plait.errors import Damage
from plait.parallel.group import Group

_NAMED_FILES = 8


@dataclass(frozen=True)
class Pooled:
    name: str
    manifest: Manifest
    manifest_bytes: bytes
    holders: dict[str, list[int]]  # The peers that see each file.
    reader: CheckedReader | None  # Of this rank's folder, if it holds any of the files.


def pool(folder: Folder | None, peers: Group) -> Pooled | None:
    """Join every rank's folder of one step. Gives None if it was never committed, and raises Damage if it is not whole.

    Only sizes are looked at here. Contents are checked as they are read.
    """
    views = all_or_fail(peers, lambda: _view(folder))
    committed = [peer for peer, view in enumerate(views) if "id" in view]
    if not committed:
        if problems := [view["problem"] for view in views if "problem" in view]:
            raise Damage(problems[0])
        return None
    # A machine that was away for a while may bring back the same step of a history that the others have redone.
    source = max(committed, key=lambda peer: views[peer]["saved_at"])
    agreeing = {peer for peer in committed if views[peer]["id"] == views[source]["id"]}
    name = views[source]["name"]
    data = broadcast(peers, folder.manifest_bytes if folder and peers.index in agreeing else b"", source)
    manifest = folder.manifest if folder and peers.index in agreeing else Manifest.decode(data, f"{name}/{MANIFEST}")
    sizes = folder.sizes if folder and (peers.index in agreeing or peers.index not in committed) else {}
    holders = _holders(name, manifest, sizes, agreeing, peers)
    holds_any = any(peers.index in found for found in holders.values())
    return Pooled(name, manifest, data, holders, folder.reader(manifest) if folder and holds_any else None)


def check_files(pooled: Pooled, files: list[str], peers: Group) -> None:
    """Read each of these files once, on one of its holders."""

    def check_mine() -> None:
        for number, file in enumerate(files):
            holders = pooled.holders[file]
            if pooled.reader and holders[number % len(holders)] == peers.index:
                pooled.reader.check_file(file)

    all_or_fail(peers, check_mine)


def _view(folder: Folder | None) -> dict[str, Any]:
    if folder is None or folder.is_unfinished:
        return {}
    if folder.problem:
        return {"problem": folder.problem}
    return {"name": str(folder), "id": checksum(folder.manifest_bytes), "saved_at": folder.manifest.saved_at}


def _holders(
    name: str, manifest: Manifest, sizes: dict[str, int], agreeing: set[int], peers: Group
) -> dict[str, list[int]]:
    # A letter for each file, since on a shared disk every rank sees every file.
    letters = (
        "-" if file not in sizes else "+" if sizes[file] == it.size else "!" for file, it in manifest.files.items()
    )
    seen, holders, problems = peers.gather_json("".join(letters)), {}, []
    for number, (file, stored) in enumerate(manifest.files.items()):
        found = [peer for peer in range(peers.size) if seen[peer][number] == "+"]
        # A folder without the manifest may be a leftover of another attempt, so it is the last resort.
        holders[file] = [peer for peer in found if peer in agreeing] or found
        if not found and any(row[number] == "!" for row in seen):
            problems.append(f"{name}/{file} does not have the {stored.size} bytes that were written")
        elif not found:
            problems.append(f"{name}/{file} is missing" + (" on every machine" if len(set(seen)) > 1 else ""))
    if problems:
        more = len(problems) - _NAMED_FILES
        raise Damage(", ".join(problems[:_NAMED_FILES]) + (f" (and {more} more files)" if more > 0 else ""))
    return holders
