"""Launches Triton kernels on a machine with no GPU: each is compiled to a card's machine code, then interpreted."""

import contextlib
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from tests.kernels.interpreter import interpret

SHARED_MEMORY = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10}  # That a program may use, by compute capability.


@dataclass
class Record:
    """What happened within `OfflineGpu.recording`."""

    launched: list = field(default_factory=list)  # Triton's compiled kernels, with their PTX and machine code.
    bytes_moved: int = 0


class OfflineGpu:
    def __init__(self, capability):
        self.capability = capability

    @contextlib.contextmanager
    def recording(self, interpreting=True):
        """Without `interpreting`, calls are only compiled, and their results are garbage."""
        record, run = Record(), JITFunction.run

        def launch(kernel, *args, grid, warmup, **named):
            record.launched.append(run(kernel, *args, grid=grid, warmup=True, **named))
            if interpreting:
                record.bytes_moved += interpret(kernel, grid, dict(zip(kernel.arg_names, args, strict=False)) | named)

        driver = SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", self.capability, 32),
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
        )
        with mock.patch.object(JITFunction, "run", launch), mock.patch.object(triton.runtime.driver, "_active", driver):
            # New tensors then hold NaN, so that an element that is never written shows.
            torch.use_deterministic_algorithms(interpreting)
            try:
                yield record
            finally:
                torch.use_deterministic_algorithms(False)
