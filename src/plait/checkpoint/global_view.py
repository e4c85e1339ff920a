"""One checkpoint as the whole job sees it. Its files may be spread over the disks of several machines."""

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
class GlobalView:
    name: str
    manifest: Manifest
    manifest_bytes: bytes
    holders: dict[str, list[int]]  # The peers that see each file.
    reader: CheckedReader | None  # Of this rank's folder, if it holds any of the files.


def gather_view(folder: Folder | None, peers: Group) -> GlobalView | None:
    """Join every rank's folder of one step: None if it was never committed, and Damage if it is not whole.

    Only the files' sizes are checked here. Their contents are checked as they are read.
    """
    reports = all_or_fail(peers, lambda: _report(folder))
    committed = [peer for peer, report in enumerate(reports) if "id" in report]
    if not committed:
        if problems := [report["problem"] for report in reports if "problem" in report]:
            raise Damage(problems[0])
        return None
    # A machine that was out of the job may return with a step that the others have since redone. The newer wins.
    source = max(committed, key=lambda peer: reports[peer]["saved_at"])
    agreeing = {peer for peer in committed if reports[peer]["id"] == reports[source]["id"]}
    name = reports[source]["name"]
    data = broadcast(peers, folder.manifest_bytes if folder and peers.index in agreeing else b"", source)
    manifest = folder.manifest if folder and peers.index in agreeing else Manifest.decode(data, f"{name}/{MANIFEST}")
    sizes = folder.sizes if folder and (peers.index in agreeing or peers.index not in committed) else {}
    holders = _holders(name, manifest, sizes, agreeing, peers)
    holds_any = any(peers.index in found for found in holders.values())
    return GlobalView(name, manifest, data, holders, folder.reader(manifest) if folder and holds_any else None)


def check_files(view: GlobalView, files: list[str], peers: Group) -> None:
    """Verify the checksums of these files. Each is read once, by one of the ranks that see it."""

    def check_mine() -> None:
        for number, file in enumerate(files):
            holders = view.holders[file]
            if view.reader and holders[number % len(holders)] == peers.index:
                view.reader.check_file(file)

    all_or_fail(peers, check_mine)


def _report(folder: Folder | None) -> dict[str, Any]:
    if folder is None or folder.is_unfinished:
        return {}
    if folder.problem:
        return {"problem": folder.problem}
    return {"name": str(folder), "id": checksum(folder.manifest_bytes), "saved_at": folder.manifest.saved_at}


def _holders(
    name: str, manifest: Manifest, sizes: dict[str, int], agreeing: set[int], peers: Group
) -> dict[str, list[int]]:
    # One letter a file keeps the message small, as on a shared disk every rank reports every file.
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
