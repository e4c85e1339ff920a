"""Tries a fast path on the card against its plain form, and remembers the result."""

import json
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import NamedTuple

import torch
import xxhash
from pydantic import BaseModel

from plait.device import card
from plait.device.comparison import Comparison
from plait.errors import ProcessFailed, first_line


class Check(NamedTuple):
    path: str  # The name of its switch in `fast_paths`.
    sizes: str  # All that the trial depends on, besides the card and the software.
    cost: str  # Of doing without the path.
    trial: Callable[[], Iterable[Comparison]]  # Gives none if the card does not offer the path at these sizes.


class Result(BaseModel):
    path: str
    cost: str
    is_offered: bool = True
    problem: str | None = None
    error: float = 0.0  # Of the comparison that came nearest to its limit.
    limit: float = 0.0

    @property
    def passed(self) -> bool:
        return self.is_offered and self.problem is None


class Checker:
    """Keeps a file for each result in `folder`."""

    def __init__(self, device: torch.device, folder: Path) -> None:
        self._device, self._folder, self._card = device, folder, card.describe(device)

    def recall(self, check: Check) -> Result | None:
        with suppress(OSError, ValueError):
            return Result.model_validate_json(self._file(check).read_bytes())
        return None

    def run(self, check: Check) -> Result:
        file, stream = self._file(check), torch.cuda.current_stream(self._device)
        try:
            result = judge(check)
        except (torch.OutOfMemoryError, MemoryError):
            raise  # That is no fault of the path.
        except Exception as error:  # Compilers and CUDA's libraries raise whatever they like.
            torch.cuda.set_stream(stream)  # A failed graph capture leaves its own stream current.
            result = failure(check, error)
            if self._device_works():
                # Not stored, since the cause may be mended by the next start, as a missing compiler is.
                with suppress(OSError):
                    file.unlink(missing_ok=True)
                return result
            remedy = "the same command trains without it" if _store(file, result) else "its result cannot be stored"
            raise ProcessFailed(f"{check.path} {result.problem}, and left the GPU unusable; {remedy}") from None
        _store(file, result)
        return result

    def _file(self, check: Check) -> Path:
        key = json.dumps([self._card, check.path, check.sizes])
        return self._folder / f"{xxhash.xxh3_128_hexdigest(key.encode())}.json"

    def _device_works(self) -> bool:
        """After an illegal memory access, CUDA refuses all further work in the process."""
        try:
            torch.cuda.synchronize(self._device)
            torch.cuda.empty_cache()
            return torch.ones((), device=self._device).item() == 1
        except RuntimeError:
            return False


def judge(check: Check) -> Result:
    """Runs the trial, and lets its exceptions pass."""
    measured = [(comparison.error(), comparison.allowed()) for comparison in check.trial()]
    if not measured:
        return Result(path=check.path, cost=check.cost, is_offered=False)
    error, limit = max(measured, key=lambda pair: pair[0] / pair[1])
    problem = f"gave wrong numbers (relative error {error:.1e}, limit {limit:.1e})" if error > limit else None
    # JSON has no infinity.
    return Result(path=check.path, cost=check.cost, problem=problem, error=min(error, 1e30), limit=limit)


def failure(check: Check, error: BaseException) -> Result:
    return Result(path=check.path, cost=check.cost, problem=f"raised {type(error).__name__} ({first_line(error)})")


def _store(file: Path, result: Result) -> bool:
    """A cache that cannot be written only costs the next start some time."""
    with suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        with NamedTemporaryFile("w", encoding="utf-8", dir=file.parent, delete=False) as written:
            written.write(result.model_dump_json())
        os.replace(written.name, file)
        return True
    return False
