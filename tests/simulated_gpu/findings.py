"""Faults, and notes of what ran. Every process appends them to one file, so none is lost with a thread or a process."""

import json
import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

_noted = set()
_HIDDEN = os.path.dirname(torch.__file__) + os.sep, os.path.dirname(__file__) + os.sep


class GpuFault(BaseException):
    """Not an Exception, so that code which falls back from a failed fast path cannot hide it."""


def folder():
    """Shared by all processes of a simulation."""
    return Path(os.environ["SIMULATED_GPU"])


def fail(text):
    text = f"{text}\n    at {describe(call_site(depth=4))}"
    note("fault", text)
    raise GpuFault(text)


def require(condition, text):
    if not condition:
        fail(text)


def note(kind, value):
    """Record a string, once for each process and simulation."""
    if (key := (os.environ.get("SIMULATED_GPU"), kind, value)) not in _noted and key[0]:
        _noted.add(key)
        with suppress(FileNotFoundError), open(folder() / "notes.jsonl", "a") as file:  # A saver may outlive it.
            file.write(json.dumps([kind, value]) + "\n")


def forget_notes():
    """Those of all processes so far, but for the faults."""
    _noted.clear()
    note("forget", "")


def read_notes(folder, kind):
    values = []
    for its_kind, value in map(json.loads, (folder / "notes.jsonl").read_text().splitlines()):
        if its_kind == kind:
            values.append(value)
        elif its_kind == "forget" and kind != "fault":
            values.clear()
    return list(dict.fromkeys(values))


def call_site(depth=2):
    """The innermost lines of the code under test. Each kernel keeps these, so they are formatted only for a fault."""
    frame, lines = sys._getframe(1), []
    while frame and len(lines) < depth:
        if _is_under_test(frame.f_code.co_filename):
            lines.append((frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return lines


def describe(site):
    return " < ".join(f"{'/'.join(Path(file).parts[-2:])}:{line}" for file, line in site)


@cache
def _is_under_test(file):
    return not (file.startswith(_HIDDEN) or file.endswith("contextlib.py"))
