"""The self-checks of a run on GPUs: which it needs, and the agreement of its ranks on the paths that they take."""

import gc
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

import torch

from plait.data.cache import cache_root
from plait.device import fast_paths
from plait.device.self_check import Check, Checker, Result
from plait.errors import Notify
from plait.hub.download import read_config
from plait.model.cuda_graph_checks import graph_check
from plait.model.families import FAMILIES, Architecture, read_architecture
from plait.ops import attention
from plait.ops.attention_checks import AttentionShape, attention_checks
from plait.ops.checks import kernel_checks, matmul_checks
from plait.ops.widths import Widths
from plait.optim.checks import adamw_check
from plait.parallel.checks import NCCL, check_collectives
from plait.parallel.mesh import Mesh
from plait.pipeline import cuda_graphs
from plait.train.job import Setup


class SelfChecks:
    """Its methods are collectives. A path that fails on any rank is turned off on all, so that all round alike."""

    def __init__(self, mesh: Mesh, notify: Notify, *, remember: bool = True) -> None:
        self._mesh, self._notify, self._remember, self._is_announced = mesh, notify, remember, False
        self._checker = Checker(mesh.device, cache_root() / "self-checks")
        self.results: dict[str, dict[int, Result]] = {}  # By path, then by rank.

    def of_run(self, setup: Setup) -> "SelfChecks":
        """Call before the run's buffers exist: the trials need some of their memory."""
        device = self._mesh.device
        self._check_nccl()
        config = read_config(setup.model_folder)
        if config["model_type"] not in FAMILIES:
            self._run(_other_architecture_checks(setup, device))
        else:
            model = read_architecture(config)
            self._run(_decoder_checks(setup, model, self._mesh.rank % setup.layout.world_size, device))
            self._run(_graph_checks(setup, model, device))  # A graph holds the paths that the ranks have agreed on.
        gc.collect()  # The trial's graphs must be gone before the run records its own, or they take cuBLAS's workspace.
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
        return self

    def of_engine(self, largest_parameter: int, dtype: torch.dtype) -> None:
        """The user's own module chooses its kernels itself."""
        self._check_nccl()
        self._run([adamw_check(largest_parameter, dtype, self._mesh.device)])

    def taken(self) -> dict[str, bool]:
        return {path: all(result.passed for result in ranks.values()) for path, ranks in self.results.items()}

    def _check_nccl(self) -> None:
        if self._mesh.world.size > 1:
            self._agree([check_collectives(self._mesh)])
            if not self.taken()[NCCL]:
                self._mesh.leave_nccl()

    def _run(self, checks: Iterable[Check]) -> None:
        results = []
        for check in checks:
            results.append((self._remember and self._checker.recall(check)) or self._try(check))
            if not results[-1].passed:  # At once, since later trials may use it.
                fast_paths.turn_off(check.path)
        self._agree(results)

    def _try(self, check: Check) -> Result:
        if not self._is_announced:  # Compiling may take a minute.
            self._is_announced = True
            self._notify("trying the GPU's fast paths; later starts remember the results")
        return self._checker.run(check)

    def _agree(self, mine: Sequence[Result]) -> None:
        new: dict[str, dict[int, Result]] = {}
        for rank, results in enumerate(self._mesh.control.gather_json([result.model_dump() for result in mine])):
            for result in map(Result.model_validate, results):
                new.setdefault(result.path, {})[rank] = result
                if not result.passed:
                    fast_paths.turn_off(result.path)
        self.results |= new
        faults = [(path, fault) for path, ranks in new.items() if (fault := self._describe_fault(ranks))]
        for fault, alike in groupby(faults, key=lambda pair: pair[1]):  # A missing compiler fails every kernel.
            self._notify(f"warning: self-check: {', '.join(path for path, _ in alike)} {fault}")

    def _describe_fault(self, results: dict[int, Result]) -> str | None:
        ranks = [rank for rank, result in results.items() if result.problem]
        if not ranks:
            return None
        where = f" on ranks {ranks}" if len(ranks) < self._mesh.world.size else ""
        return f"{results[ranks[0]].problem}{where}, so {results[ranks[0]].cost}"


def _decoder_checks(setup: Setup, model: Architecture, rank: int, device: torch.device) -> Iterator[Check]:
    dtype, fp8, (seq_len, sequences) = setup.dtype, setup.precision == "fp8", setup.size
    widths = Widths.of(model, setup.layout, rank, setup.size, device, fp8)
    yield from kernel_checks(widths, dtype, fp8, device)
    yield from matmul_checks(widths, dtype, fp8, device)
    windows = tuple(dict.fromkeys(window if window and window < seq_len else None for window in model.windows))
    shape = AttentionShape.of(seq_len, sequences, *widths.attended, model.head_dim, windows)
    paths = [attention.CUDNN] * (attention.suits_cudnn(device, dtype, model.head_dim) and None in windows)
    paths += [attention.VARLEN] * attention.has_flash(device, dtype, model.head_dim)
    yield from attention_checks([*paths, attention.FLASH, attention.EFFICIENT], shape, dtype, device)
    yield adamw_check(2 * widths.inner * widths.hidden, dtype, device)


def _graph_checks(setup: Setup, model: Architecture, device: torch.device) -> Iterator[Check]:
    config, dtype = setup.config, setup.dtype
    if config.cuda_graphs and cuda_graphs.is_worthwhile(model, setup.layout, device, dtype, *setup.size):
        yield graph_check(model, setup.size, dtype, device, recompute=config.recompute, fp8=setup.precision == "fp8")


def _other_architecture_checks(setup: Setup, device: torch.device) -> Iterator[Check]:
    from plait.model.hf.causal_lm import load_config  # It imports transformers, which takes seconds.

    text, (seq_len, sequences) = load_config(setup.model_folder).get_text_config(), setup.size

    def size(name: str, default: int) -> int:
        found = getattr(text, name, None)
        return found if isinstance(found, int) and found > 0 else default

    hidden = size("hidden_size", 1024)
    if queries := size("num_attention_heads", 0):
        keys, window = size("num_key_value_heads", queries), min(size("sliding_window", seq_len), seq_len - 1)
        # Any model may hand attention a mask, and a window stands for it here.
        shape = AttentionShape.of(seq_len, sequences, queries, keys, size("head_dim", hidden // queries), (window,))
        yield from attention_checks([attention.FLASH, attention.EFFICIENT], shape, setup.dtype, device)
    yield adamw_check(hidden * hidden, setup.dtype, device)
