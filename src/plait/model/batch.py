"""A micro-batch: documents laid end to end in one row of tokens."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from plait.data.samples import Sample

IGNORE = -100


@dataclass(frozen=True)
class MicroBatch:
    input_ids: Tensor
    targets: Tensor  # The next token within the document, or IGNORE. Shifted here, before anything slices the row.
    positions: Tensor  # From 0 in each document.
    boundaries: Tensor  # Where each document starts, and the last one ends.
    lengths: tuple[int, ...]
    origins: tuple[tuple[int, int], ...]  # Each document's sample and place in it, which seed its dropout.
    segment: slice  # The tokens of this sep rank.
    target_rows: Tensor | None  # The tokens of the segment that have a target, if few enough to be worth picking.

    @classmethod
    def pack(
        cls, samples: Mapping[int, Sample], device: torch.device, multiple: int = 1, segment: tuple[int, int] = (0, 1)
    ) -> "MicroBatch":
        """Join samples, given by their number in the run, for segment i of n.

        A last document with no targets pads the row to a `multiple`; it is all there is when there are no samples.
        """
        lengths = [length for sample in samples.values() for length in sample.lengths]
        origins = [(number, place) for number, sample in samples.items() for place in range(len(sample.lengths))]
        ids = [sample.input_ids for sample in samples.values()]
        targets = [shifted_labels(sample) for sample in samples.values()]
        if padding := (-sum(lengths) % multiple if lengths else multiple):
            lengths.append(padding)
            origins.append((-1, 0))
            ids.append(np.zeros(padding, np.int64))
            targets.append(np.full(padding, IGNORE))
        boundaries = np.cumsum([0, *lengths])
        positions = np.arange(boundaries[-1]) - np.repeat(boundaries[:-1], lengths)
        size = len(positions) // segment[1]
        mine = slice(segment[0] * size, (segment[0] + 1) * size)
        all_targets = np.concatenate(targets)
        rows = np.flatnonzero(all_targets[mine] != IGNORE)
        return cls(
            input_ids=_upload(np.concatenate(ids), device),
            targets=_upload(all_targets, device),
            positions=_upload(positions, device),
            boundaries=_upload(boundaries.astype(np.int32), device),
            lengths=tuple(lengths),
            origins=tuple(origins),
            segment=mine,
            target_rows=_upload(rows, device) if len(rows) < 0.9 * size else None,
        )


def shifted_labels(sample: Sample) -> np.ndarray:
    targets = np.roll(sample.labels, -1)
    targets[np.cumsum(sample.lengths) - 1] = IGNORE
    return targets


def _upload(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
