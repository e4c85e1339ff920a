"""The tiny models on which families are held against transformers. Each file in families/ lists some as `CASES`."""

import importlib
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path

import torch

from tests.train.exports import add_tensors, tensors_in
from tests.train.runs import SIZES, make_model

# For families in which one rounding error would otherwise outgrow the tolerances.
CALM = {"rms_norm_eps": 0.1, "initializer_range": 0.05}


@dataclass(frozen=True)
class Case:
    """Documents have 3 to 24 tokens, so a window or a rotary threshold acts if it is 16 or less."""

    family: str
    # Laid over `SIZES`, with 4 layers. Turn every option on: one that is off is not checked.
    config: dict = field(default_factory=dict)
    variant: str = ""  # Names a family's further cases, which `make test` leaves out unless they are `covering`.
    # `make test` runs every check, on every axis, for one such case of each kind of part. Others get one layout there.
    covering: bool = False
    flags: str = ""

    def __str__(self):
        return "-".join(filter(None, (self.family, self.variant)))

    @property
    def has_experts(self):
        return any("expert" in key and value for key, value in self.config.items())

    def config_json(self):
        return {"model_type": self.family} | self._keys()

    def save(self, folder, **changes):
        """Also buffers and the experts' biases are random, since ones and zeros would hide a misplaced slice."""
        make_model(folder, self.family, **self._keys() | changes)
        changed = {}
        for name, tensor in tensors_in(folder).items():
            if name.endswith("A_log"):  # As initialised, a recurrent layer forgets at once, which would hide a leak.
                tensor = torch.full_like(tensor, -2)
            if (tensor.ndim == 1 or name.endswith("bias")) and tensor.min() == tensor.max():
                changed[name] = tensor + torch.randn_like(tensor) / 10
        return add_tensors(folder, changed)

    def _keys(self):
        return SIZES | {"num_hidden_layers": 4} | deepcopy(self.config)  # transformers changes nested values.


def all_cases():
    files = sorted(Path(__file__).with_name("families").glob("*.py"))
    return [case for file in files for case in importlib.import_module(f"tests.model.families.{file.stem}").CASES]
