"""Running collectives beside the computation."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

Wait = Callable[[], object]


class CommStream:
    """Does its jobs in order, each after all that was computed before it was submitted.

    That is a side stream on a GPU and a thread on the CPU. A job's tensors must stay alive until it is awaited.
    """

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        self._thread = ThreadPoolExecutor(1, "plait-comm")

    def submit(self, job: Callable[[], object]) -> Wait:
        """Start `job`. Calling the result makes later computation wait for it; on a GPU the host does not wait."""
        if self._stream is None:
            return self._thread.submit(job).result
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            job()
        return self._stream.record_event().wait
