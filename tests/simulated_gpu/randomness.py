"""The card's random numbers. They come from a generator of their own, so seeding only the host's is seen to fail."""

import torch

from tests.simulated_gpu.findings import require

_HostGenerator = torch.Generator
_default = _HostGenerator()
_on_device = {_default._cdata: _default}  # By address, since an operator may be handed another Python object.


class _GeneratorType(type):
    def __instancecheck__(cls, value):
        return isinstance(value, _HostGenerator)

    def __call__(cls, device="cpu"):
        generator = _HostGenerator()
        if torch.device(device).type == "cuda":
            _on_device[generator._cdata] = generator
        return generator


class Generator(metaclass=_GeneratorType):
    """In place of `torch.Generator`, which a CPU build cannot make for CUDA."""


def on_device(run, generator):
    """`run`, drawing from the card's generator unless it is given one."""
    if generator is not None:
        require(generator._cdata in _on_device, "mixed devices: a CPU generator is to fill a tensor on the GPU")
        return run

    def run_with_the_cards_state(*args, **kwargs):
        of_host = torch.default_generator.get_state()
        torch.default_generator.set_state(_default.get_state())
        try:
            return run(*args, **kwargs)
        finally:
            _default.set_state(torch.default_generator.get_state())
            torch.default_generator.set_state(of_host)

    return run_with_the_cards_state


class _DefaultGenerators:
    """One serves all cards, since a rank uses one card."""

    def __getitem__(self, index):
        return _default


def replacements():
    yield torch, {"Generator": Generator}
    yield (
        torch.cuda,
        {
            "default_generators": _DefaultGenerators(),
            "manual_seed": _default.manual_seed,
            "manual_seed_all": _default.manual_seed,
            "get_rng_state": lambda device=None: _default.get_state(),
            "set_rng_state": lambda state, device=None: _default.set_state(state),
        },
    )
