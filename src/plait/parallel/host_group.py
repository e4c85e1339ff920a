"""Collectives of GPU tensors by way of host memory and gloo, for machines on which NCCL fails its self-check."""

from torch import Tensor

from plait.parallel.group import Group, Transfer


class HostGroup(Group):
    """Its `handle` is a gloo group. Every call makes the host wait for the current stream."""

    def all_reduce(self, tensor: Tensor) -> Tensor:
        return tensor.copy_(super().all_reduce(tensor.cpu()))

    def broadcast(self, tensor: Tensor) -> Tensor:
        return tensor.copy_(super().broadcast(tensor.cpu()))

    def all_to_all(self, outgoing: Tensor, send_sizes: list[int], receive_sizes: list[int]) -> Tensor:
        return super().all_to_all(outgoing.cpu(), send_sizes, receive_sizes).to(outgoing.device)

    def send(self, tensor: Tensor, peer: int) -> Transfer:
        return super().send(tensor.cpu(), peer)

    def receive(self, tensor: Tensor, peer: int) -> Transfer:
        staged = tensor.new_empty(tensor.shape, device="cpu")
        return _Arrival(super().receive(staged, peer), staged, tensor)

    def _uses_nccl(self, tensor: Tensor) -> bool:
        return False


class _Arrival:
    def __init__(self, transfer: Transfer, staged: Tensor, target: Tensor) -> None:
        self._transfer, self._staged, self._target = transfer, staged, target

    def wait(self) -> None:
        self._transfer.wait()
        self._target.copy_(self._staged)
