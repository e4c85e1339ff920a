"""Any `nn.Module` on the flat buffers: its parameters become views of them, and its gradients go straight there."""

import re
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from plait.errors import PlaitError
from plait.layout.specs import ParameterSpec, TensorSpec
from plait.parallel.mesh import Mesh
from plait.state.buffers import FlatBuffers, part
from plait.state.guards import AllGatherGuard, HeldGradient
from plait.state.module_tensors import buffer_places, fill_empty_buffers, plain_parameters, saved_buffers
from plait.state.owned import held, within
from plait.state.reducer import GradientReducer, Weight

# A write through `.data` shows only in the values. Comparing them makes the host wait for the device, so only the first
# steps do: one catches a write before the user's loop, and the next a write inside it.
_STEPS_COMPARED = 2
_BARE_BACKWARD = "the engine holds this model's gradients; write engine.backward(loss) for loss.backward()"


def parameter_specs(module: nn.Module, trained: Collection[str]) -> tuple[ParameterSpec, ...]:
    """Buckets follow the order in which the parameters were made, which is usually that of the forward pass.

    A layer is an element of an outermost `ModuleList` or `Sequential`, such as `model.layers.3`.
    """
    specs, layers = [], dict[str, int]()
    for name, parameter in plain_parameters(module).items():
        prefix = re.match(r"(.*?\.)??\d+\.", name)
        layer = layers.setdefault(prefix[0], len(layers)) if prefix else None
        tensor = TensorSpec(name, tuple(parameter.shape))
        specs.append(ParameterSpec(name, (tensor,), frozen=name not in trained, layer=layer))
    return tuple(specs)


def take_first_ranks_weights(weights: Mapping[str, Tensor], mesh: Mesh, buffers: FlatBuffers) -> None:
    """Fill the masters and frozen weights that this rank owns from rank 0's `weights`, a tensor at a time."""
    wanted: dict[str, list] = {name: [] for name in buffers.plan.tensors}
    for extents, buffer in ((buffers.map.owned, buffers.master), (buffers.map.owned_frozen, buffers.parameters)):
        for extent in extents:
            wanted[extent.name].append((extent, held(buffer, extent)))
    for name, spec in buffers.plan.tensors.items():
        mine = weights[name].detach().float() if mesh.rank == 0 else torch.empty(spec.shape, dtype=torch.float32)
        whole = _from_first_rank(mine, mesh).view(-1)
        for extent, target in wanted[name]:
            target.copy_(within(whole, 0, extent).flatten())


class BoundModule:
    """Made once the buffers hold the weights. A step is `backward`s, `before_update`, the update, `after_update`."""

    def __init__(self, module: nn.Module, reducer: GradientReducer, buffer_values: Mapping[str, Tensor]) -> None:
        """The module's buffers take rank 0's `buffer_values`, or else the values that they have there."""
        self.module, self.reducer = module, reducer
        self.parameters = plain_parameters(module)
        self.trained = {name: it for name, it in self.parameters.items() if name not in reducer.buffers.plan.frozen}
        self._used: set[str] = set()
        for name, parameter in self.parameters.items():
            parameter.grad, parameter.data = None, self._data_of(reducer.weights[name])
        self._place_buffers(buffer_values)
        self._hooks = []
        for name, parameter in self.trained.items():
            self._hooks.append(parameter.register_hook(partial(self._protect_stand_in, name)))
            self._hooks.append(parameter.register_post_accumulate_grad_hook(partial(self._take_gradient, name)))
        # `.grad` is one of these between a backward pass and the update, so that any use of it raises.
        self._stand_ins = {name: HeldGradient.of(parameter) for name, parameter in self.trained.items()}
        self._all_gather_guard = AllGatherGuard(
            module, {it: reducer.weights[name] for name, it in self.trained.items()}, reducer
        )
        self._fingerprints = self._read_fingerprints()
        self._steps = 0
        self._in_backward = self._had_last_backward = self._backward_failed = self._can_watch = False

    def running(self, *, training: bool, is_last: bool) -> AbstractContextManager[None]:
        """Run a micro-batch's forward and backward passes within this. Only later sharding stages need to know."""
        return nullcontext()

    def end_passes(self) -> None:
        """Call after a batch's last micro-batch, and before any collective."""

    def backward(self, loss: Tensor, *, last: bool) -> None:
        """Add the gradient of `loss`. In the step's `last` pass, each bucket is reduced as soon as it is full."""
        if self._had_last_backward:
            raise PlaitError(
                "backward() came after the step's last one, whose gradients have been sent; "
                "call step() first, or give accumulate=True to every backward() of a step but the last"
            )
        if not self._used:
            self._refuse_changes(self._changed_since_update())
        self._remove_stand_ins()
        if last:
            self.reducer.expect(1)
        self._in_backward, self._had_last_backward = True, last
        try:
            loss.backward()
        except BaseException:
            self._backward_failed = True
            raise
        finally:
            self._in_backward = False
        with torch._C.DisableTorchFunctionSubclass():
            for name in self._used:
                self.trained[name].grad = self._stand_ins[name]

    def before_update(self) -> set[str]:
        """Check that the step can be made. Returns the parameters that had a gradient on this rank."""
        self._all_gather_guard.await_all()
        self._refuse_changes(
            self._changed_since_update() or (self._differing_from_masters() if self._steps < _STEPS_COMPARED else [])
        )
        self._remove_stand_ins()
        self._can_watch = (
            self.reducer.enabled and self.reducer.mesh.shard.size > 1 and self._all_gather_guard.can_watch()
        )
        used, self._used, self._had_last_backward = self._used, set(), False
        return used

    def after_update(self) -> None:
        # So that autograd refuses a graph that was built on the old weights.
        torch.autograd.graph.increment_version(list(self.trained.values()))
        self._fingerprints, self._steps = self._read_fingerprints(), self._steps + 1
        if self._can_watch:
            self._all_gather_guard.watch()
        else:
            self.reducer.await_gathers()

    def extras(self) -> dict[str, Tensor]:
        """The module's persistent buffers, which are saved with the weights."""
        return saved_buffers(self.module)

    def unhook(self) -> None:
        """Give the gradients back to autograd."""
        for hook in self._hooks:
            hook.remove()
        with torch._C.DisableTorchFunctionSubclass():
            for parameter in self.trained.values():
                parameter.grad = None

    def release(self) -> None:
        """Leave an ordinary module, whose parameters have memory of their own."""
        self._all_gather_guard.await_all()
        for parameter in self.parameters.values():
            parameter.data = parameter.data.clone()

    def _data_of(self, weight: Weight) -> Tensor:
        return weight.value

    def _place_buffers(self, values: Mapping[str, Tensor]) -> None:
        mesh, dtype = self.reducer.mesh, self.reducer.buffers.parameters.dtype
        fill_empty_buffers(self.module, values)
        for name, owner, key in buffer_places(self.module):
            buffer = getattr(owner, key)
            value = values.get(name, buffer).detach().to(buffer.dtype)
            if value.shape != buffer.shape:
                raise PlaitError(
                    f"the buffer {name} was saved with shape {list(value.shape)}, but has {list(buffer.shape)}; "
                    "give it that shape before training starts, or register it with persistent=False"
                )
            # Batch norm wants statistics of its weights' dtype. Others, such as rotary tables, need their digits.
            follows = isinstance(owner, _NormBase) and buffer.is_floating_point()
            buffer.data = _from_first_rank(value, mesh).to(dtype if follows else buffer.dtype)

    def _protect_stand_in(self, name: str, _gradient: Tensor) -> None:
        if name in self._used and not self._in_backward:
            raise PlaitError(_BARE_BACKWARD)

    def _take_gradient(self, name: str, parameter: Tensor) -> None:
        gradient, parameter.grad = parameter.grad, None
        if not self._in_backward:
            raise PlaitError(_BARE_BACKWARD)
        if gradient is None:  # A custom function may give none.
            return
        self._used.add(name)
        try:
            self.reducer.weights[name].add_gradient(gradient.to_dense() if gradient.is_sparse else gradient)
        except PlaitError:
            raise PlaitError(
                f"{name} got a second gradient in one backward pass, after the first had been sent. Reentrant "
                "checkpointing does that to a shared weight: pass use_reentrant=False, or give the engine "
                "overlap=False"
            ) from None

    def _remove_stand_ins(self) -> None:
        if self._backward_failed:
            raise PlaitError("a backward pass failed halfway, so its gradients are incomplete; run the job again")
        with torch._C.DisableTorchFunctionSubclass():
            for name, parameter in self.trained.items():
                if parameter.grad is not (self._stand_ins[name] if name in self._used else None):
                    raise PlaitError(
                        f"the gradient of {name} was cleared or set in the middle of a step, which the engine cannot "
                        "follow; remove zero_grad() and assignments to `.grad`, and call engine.backward() only"
                    )
                parameter.grad = None

    def _read_fingerprints(self) -> dict[str, tuple[int, ...]]:
        with torch._C.DisableTorchFunctionSubclass():
            return {name: (id(it), it.data_ptr(), it._version) for name, it in plain_parameters(self.module).items()}

    def _changed_since_update(self) -> list[str]:
        now = self._read_fingerprints()
        return [name for name in now | self._fingerprints if now.get(name) != self._fingerprints.get(name)]

    @staticmethod
    def _refuse_changes(changed: list[str]) -> None:
        """The update starts from the masters, and would silently undo any other change."""
        if changed:
            raise PlaitError(
                f"{changed[0]} was changed, moved or replaced outside engine.step(). Call load_state_dict(), to() and "
                "whatever else sets weights before you make the engine, which can also cast and move them for you"
            )

    def _differing_from_masters(self) -> list[str]:
        buffers = self.reducer.buffers
        return [
            it.parameter
            for it in buffers.map.param_ranges
            if not _same_bits(buffers.weight_of(it), part(buffers.master, it.state))
        ]


def _same_bits(weight: Tensor, master: Tensor) -> bool:
    return torch.equal(weight.view(torch.uint8), master.to(weight.device, weight.dtype).view(torch.uint8))


def _from_first_rank(tensor: Tensor, mesh: Mesh) -> Tensor:
    """Rank 0's tensor, as a copy on this rank's device. It travels as bytes, so any dtype will do."""
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=mesh.device)
    if mesh.rank == 0:
        copy.copy_(tensor)
    if copy.numel():
        mesh.world.broadcast(copy.view(-1).view(torch.uint8))
    return copy
