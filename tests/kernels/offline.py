"""Makes `torch.compile` generate a GPU's code on a machine that has none, and run it on CPU tensors.

Dynamo traces the CPU tensors as ever. Inductor is shown CUDA tensors of the same symbolic sizes, so it writes what it
would for the card, and its guards cause the same recompiles. Triton and ptxas take every candidate down to machine
code. Only the launch is replaced, by the interpreter.
"""

import contextlib
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx
from torch._inductor.fx_passes import joint_graph
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner, GridExpr
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget

from plait.ops.fused import Fused
from tests.kernels.interpreter import interpret

GPU = torch.device("cuda", 0)
CARDS = {  # By compute capability: name, multiprocessors, MiB of L2 cache, KiB of shared memory in a multiprocessor.
    80: ("NVIDIA A100", 108, 40, 164),
    90: ("NVIDIA H100", 132, 50, 228),
}


@dataclass
class Record:
    """What happened within `OfflineGpu.recording`."""

    launching: bool
    candidate: int
    compiles: int = 0
    launched: list = field(default_factory=list)  # Triton's compiled kernels, with their PTX and machine code.
    candidates: int = 1  # The most block sizes among which the card would have chosen for one launch.
    bytes_moved: int = 0


class OfflineGpu:
    def __init__(self, capability):
        self.capability = capability
        self.shared_memory = _properties(capability).shared_memory_per_block_optin
        self._record = Record(launching=False, candidate=0)

    @contextlib.contextmanager
    def recording(self, launching=True, candidate=0):
        """Without `launching`, calls are only compiled, and their results are garbage."""
        outer, self._record = self._record, Record(launching, candidate)
        try:
            yield self._record
        finally:
            self._record = outer

    @contextlib.contextmanager
    def installed(self):
        compile_variant = Fused._compile

        def without_warm_up(kernel, variant):  # It would take the interpreter minutes.
            with mock.patch.object(self._record, "launching", False):
                return compile_variant(kernel, variant)

        replacements = [
            *_card_in_place_of_the_driver(self.capability),
            (torch, "compile", partial(torch.compile, backend=self._backend)),
            (Fused, "_compile", without_warm_up),
            (CachingAutotuner, "precompile", lambda tuner, *_, **__: tuner._precompile_worker()),
            (CachingAutotuner, "run", lambda tuner, *args, stream: self._launch(tuner, args)),
            (torch._C._dynamo.guards, "_empty_strided_cuda", self._allocate),
            # These two serve attention, matmuls and constants, and work on real CUDA tensors.
            (joint_graph, "lazy_init", lambda *_: None),
            (joint_graph, "constant_fold_uniform_value", lambda *_: None),
        ]
        with contextlib.ExitStack() as stack:
            for owner, name, replacement in replacements:
                stack.enter_context(mock.patch.object(owner, name, replacement))
            stack.enter_context(config.patch(compile_threads=1, fx_graph_cache=False, use_static_cuda_launcher=False))
            stack.enter_context(torch._functorch.config.patch(enable_autograd_cache=False))
            yield self

    def _backend(self, graph, inputs, options=None):
        self._record.compiles += 1
        traced = [node.meta["example_value"] for node in graph.graph.find_nodes(op="placeholder")]
        for node in graph.graph.nodes:
            if "device" in node.kwargs:
                node.update_kwarg("device", GPU)
        graph.recompile()
        with torch._guards.TracingContext.get().fake_mode:
            on_gpu = [_like_on_gpu(value) if isinstance(value, torch.Tensor) else value for value in traced]
        generated = compile_fx(graph, on_gpu, config_patches=options)

        def run(*args):
            with _CountedOperators(self._record):
                return generated(*args)

        return run

    def _allocate(self, shape, strides, dtype):
        with _disable_current_modes():
            tensor = torch.empty_strided(shape, strides, dtype=dtype)
            if self._record.launching:
                tensor.untyped_storage().fill_(0xFF)  # NaN in every format, so that an element never written shows.
        return tensor

    def _launch(self, tuner, args):
        record, candidates = self._record, tuner.compile_results
        chosen = candidates[record.candidate % len(candidates)]
        record.launched.append(chosen.kernel)
        record.candidates = max(record.candidates, len(candidates))
        if record.launching:
            arguments = dict(zip(tuner.fn.arg_names, args, strict=False)) | chosen.config.kwargs
            grid = GridExpr.from_meta(tuner.inductor_meta, chosen.config).eval_slow(dict(arguments))
            with _disable_current_modes():
                record.bytes_moved += interpret(tuner.fn, grid, arguments)


class _CountedOperators(TorchDispatchMode):
    """Generated code leaves some work to torch's own operators, such as adding up partial sums."""

    def __init__(self, record):
        super().__init__()
        self._record = record

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if not operator.is_view:
            self._record.bytes_moved += sum(tensor.nbytes for tensor in tensors_in(args, result))
        return result


def tensors_in(*nested):
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, torch.Tensor)]


def _like_on_gpu(tensor):
    shape, strides, offset = tensor.shape, tensor.stride(), tensor.storage_offset()
    storage = torch.empty(offset + shape[0] * strides[0] if shape else 1, dtype=tensor.dtype, device=GPU)
    return storage.as_strided(shape, strides, offset).detach()


class _Constant:
    def __init__(self, answer):
        self._answer = answer

    def __call__(self, *_, **__):
        return self._answer


def _properties(capability):
    name, multiprocessors, cache, shared = CARDS[capability]
    major, minor = divmod(capability, 10)
    return SimpleNamespace(
        name=name,
        gcnArchName=name,
        major=major,
        minor=minor,
        multi_processor_count=multiprocessors,
        total_memory=80 << 30,
        L2_cache_size=cache << 20,
        shared_memory_per_multiprocessor=shared << 10,
        shared_memory_per_block_optin=(shared - 1) << 10,
        regs_per_multiprocessor=1 << 16,
        max_threads_per_multi_processor=2048,
        max_threads_per_block=1024,
        warp_size=32,
    )


def _card_in_place_of_the_driver(capability):
    properties = _properties(capability)
    driver = SimpleNamespace(get_current_target=lambda: GPUTarget("cuda", capability, 32), get_current_device=lambda: 0)
    answers = [
        (torch.cuda, "get_device_properties", properties),
        (torch.cuda, "get_device_capability", (properties.major, properties.minor)),
        (torch.cuda, "current_device", 0),
        (torch.cuda, "_exchange_device", 0),
        (torch.cuda, "_maybe_exchange_device", 0),
        (torch.cuda, "set_device", None),
        (torch.cuda, "_lazy_init", None),
        (torch._C, "_cuda_getCurrentRawStream", 0),
        (torch.utils._triton, "has_triton", True),
        (torch._inductor.scheduler, "has_triton", True),
        (CudaInterface, "is_bf16_supported", True),
        (CudaInterface, "get_device_properties", properties),
        (CudaInterface.Worker, "get_device_properties", properties),
        (triton_helpers, "set_driver_to_gpu", None),
    ]
    constants = [(owner, name, _Constant(answer)) for owner, name, answer in answers]
    return [*constants, (triton.runtime.driver, "_active", driver)]
