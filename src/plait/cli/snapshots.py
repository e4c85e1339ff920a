"""`plait checkpoint list|wait|persist|free`: the snapshots that runs keep in this machine's RAM."""

import argparse
import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from plait.errors import PlaitError

if TYPE_CHECKING:
    from plait.checkpoint.flash.area import Area


def add_commands(commands: "argparse._SubParsersAction[Any]") -> None:
    listing = commands.add_parser("list", help="show the snapshots in this machine's RAM")
    listing.add_argument("folder", nargs="?", type=Path, metavar="RUN", help="only this run's folder")
    listing.add_argument("--json", action="store_true", help="print JSON")
    wait = commands.add_parser("wait", help="wait until a failed run's savers have ended; exit 1 if they failed")
    wait.add_argument("folder", type=Path, metavar="RUN", help="the run's folder")
    persist = commands.add_parser("persist", help="write a dead run's newest snapshot as a checkpoint")
    persist.add_argument("folder", type=Path, metavar="RUN", help="the run's folder")
    free = commands.add_parser("free", help="discard a dead run's snapshots")
    free.add_argument("folder", type=Path, metavar="RUN", help="the run's folder")
    listing.set_defaults(tool=_list)
    wait.set_defaults(tool=_wait)
    persist.set_defaults(tool=_persist)
    free.set_defaults(tool=_free)


def _list(args: argparse.Namespace) -> int:
    from plait.checkpoint.flash.area import Area

    areas = [Area.of(args.folder)] if args.folder else Area.all()
    rows = [_describe(area) for area in areas if area.exists()]
    if args.json:
        print(json.dumps(rows, indent=2))
        return 0
    if not rows:
        print("no snapshots are in RAM")
    for row in rows:
        step = "no whole step" if row["step"] is None else f"step {row['step']}"
        print(f"{row['run'] or row['path']}: {step}, {row['bytes'] / 2**30:.2f} GiB, {row['state']}")
    return 0


def _describe(area: "Area") -> dict[str, Any]:
    from plait.checkpoint.flash.recovery import newest_snapshot
    from plait.parallel.group import Group

    row = {"run": None, "path": str(area.path), "bytes": area.nbytes(), "ranks": area.ranks(), "step": None}
    try:
        origin, snapshot = area.any_origin(), newest_snapshot(area, Group())
    except PlaitError:
        return row | {"state": "of another version of Plait"}
    state = "running" if area.in_use() else "stale" if origin and not origin.is_current() else "dead"
    return row | {"run": origin and str(origin.folder), "step": snapshot and snapshot.label.step, "state": state}


def _wait(args: argparse.Namespace) -> int:
    from plait.checkpoint.flash.rescue import await_rescue

    return 0 if await_rescue(args.folder, print) else 1


def _persist(args: argparse.Namespace) -> int:
    from plait.checkpoint.flash.recovery import newest_snapshot
    from plait.checkpoint.flash.rescue import record_failure
    from plait.parallel.group import Group

    with _dead_area(args.folder) as area:
        if (snapshot := newest_snapshot(area, Group())) is None:
            raise PlaitError(
                f"this machine's RAM holds no whole step of {args.folder}. If the run spanned several machines, "
                "start it again on them, and it will resume from their RAM."
            )
        snapshot.persist(snapshot.origin.settings, args.folder, Group(), print)
        record_failure(area, None)
    return 0


def _free(args: argparse.Namespace) -> int:
    with _dead_area(args.folder) as area:
        size = area.nbytes()
        area.remove()
    print(f"freed {size / 2**30:.2f} GiB")
    return 0


@contextlib.contextmanager
def _dead_area(folder: Path) -> Iterator["Area"]:
    from plait.checkpoint.flash.area import Area

    area = Area.of(folder)
    if not area.exists():
        raise PlaitError(f"this machine's RAM holds nothing of {folder}; `plait checkpoint list` shows what it holds")
    area.wait_until_idle(5.0)  # The savers of a small run that has just died are nearly done.
    with area.claimed() as idle:
        if not idle:
            raise PlaitError(f"the run in {folder} is still training or saving; stop it, or let its savers end")
        yield area
