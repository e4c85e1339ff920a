"""Keeping equal the elements that several ranks update: tied weights, norms under tp, shared KV heads, replicas."""

import torch
from torch import Tensor

from plait.parallel.group import Group
from plait.parallel.mesh import Mesh
from plait.state.buffers import FlatBuffers, part

_SPREAD_AT_ONCE = 1 << 24


def sum_replica_gradients(buffers: FlatBuffers, mesh: Mesh) -> None:
    """This comes after the reduction over the data ranks, so that the copies end equal to the last bit."""
    copies = buffers.map.replicas
    _sum_copies({peer: [part(buffers.gradients, span.flat) for span in copies[peer]] for peer in copies}, mesh.world)


def broadcast_owned(buffers: FlatBuffers, mesh: Mesh) -> None:
    """Hand what each rank loaded, its owned elements, to all who keep them too. All else must still be zero.

    Adding zeros to the bits as integers changes none of them, not even the sign of a zero.
    """
    copies = buffers.map.replicas
    for row in buffers.state.view(torch.int32):
        for piece in row.split(_SPREAD_AT_ONCE):
            mesh.dp.all_reduce(piece)
        _sum_copies({peer: [part(row, span.state) for span in copies[peer]] for peer in copies}, mesh.world)
    if buffers.plan.frozen:
        for piece in buffers.parameters[buffers.map.gradient_size :].view(torch.int32).split(_SPREAD_AT_ONCE):
            mesh.dp.all_reduce(mesh.shard.all_reduce(piece))


def _sum_copies(shared: dict[int, list[Tensor]], world: Group) -> None:
    """`shared` holds, by peer, views of what that peer has too. Every holder adds all up in the order of the ranks."""
    if not shared:
        return
    mine = {peer: torch.cat(views) for peer, views in shared.items()}
    theirs = {peer: torch.empty_like(packed) for peer, packed in mine.items()}
    world.exchange(mine.items(), theirs.items())

    def unpacked(packed: dict[int, Tensor], peer: int) -> list[Tensor]:
        return list(packed[peer].split([len(view) for view in shared[peer]]))

    for views in shared.values():
        torch._foreach_zero_(views)
    for holder in sorted([*shared, world.index]):
        if holder != world.index:
            torch._foreach_add_(shared[holder], unpacked(theirs, holder))
            continue
        # Views for different peers may overlap, yet our own value counts once: so add to the side, then write back.
        for peer, views in shared.items():
            torch._foreach_add_(unpacked(mine, peer), views)
        for peer, views in shared.items():
            torch._foreach_copy_(views, unpacked(mine, peer))
