"""NCCL: its streams and its refusals. The bytes travel by gloo's sends and receives, and call_order.py checks order."""

import os
import threading
import weakref
from functools import reduce, wraps

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup, ReduceOp, distributed_c10d

from tests.simulated_gpu.call_order import Board, Message
from tests.simulated_gpu.dispatch import tensors_in
from tests.simulated_gpu.findings import fail, note, require
from tests.simulated_gpu.memory import accesses_of, device_of, launch, memory_of, touch_from_host, unobserved
from tests.simulated_gpu.streams import Stream, current_stream, lock, thread

_communicators = weakref.WeakKeyDictionary()  # By process group.
_boards = weakref.WeakKeyDictionary()  # By default process group.
_batch = threading.local()
_COLLECTIVE_TAG, _TRANSFER_TAG = 1, 2
_REDUCTIONS = [(ReduceOp.SUM, torch.add), (ReduceOp.MAX, torch.maximum), (ReduceOp.MIN, torch.minimum)]


class Work:
    """Waiting holds up the current stream, and not the host."""

    def __init__(self, stream):
        self._ended = stream.record_event()

    def wait(self, timeout=None):
        self._ended.synchronize() if timeout else self._ended.wait()
        return True

    def is_completed(self):
        return self._ended.query()


class Communicator:
    """Its public methods are those of a ProcessGroup. Peers are named by their rank in the group."""

    def __init__(self, group):
        self._ranks = dist.get_process_group_ranks(group)
        self._me, self._name = group.rank(), f"{group.group_name}{self._ranks}"
        self._everyone = range(len(self._ranks))
        if dist.group.WORLD not in _boards:
            _boards[dist.group.WORLD] = Board()
        self._board, self._gloo = _boards[dist.group.WORLD], group._get_backend(torch.device("cpu"))
        self._streams = {}
        self._is_set_up = self._is_aborted = False

    def allreduce(self, tensors, options):
        (tensor,) = tensors
        name = f"all_reduce of {tensor.numel()} x {tensor.dtype}"
        return self._reduce(name, [tensor for _ in self._everyone], tensor, options)

    def reduce_scatter_single(self, mine, whole, options):
        name = f"reduce_scatter of {whole.numel()} x {whole.dtype}"
        return self._reduce(name, self._cuts(mine, whole), mine, options)

    def all_gather_single(self, whole, mine, options):
        name = f"all_gather of {whole.numel()} x {whole.dtype}"
        return self._collective(name, [mine for _ in self._everyone], self._cuts(mine, whole), options)

    def allgather(self, outputs, inputs, options):
        name = f"all_gather of {inputs[0].numel()} x {inputs[0].dtype} each"
        return self._collective(name, [inputs[0] for _ in self._everyone], outputs[0], options)

    def broadcast(self, tensors, options):
        (tensor,), root = tensors, options.rootRank
        name, nothing = f"broadcast of {tensor.nbytes} bytes from {root}", tensor.flatten()[:0]
        outgoing = [tensor if self._me == root else nothing for _ in self._everyone]
        incoming = [tensor if peer == root != self._me else nothing for peer in self._everyone]
        outgoing[self._me] = nothing
        return self._collective(name, outgoing, incoming, options)

    def all_to_all_single(self, output, given, output_sizes, given_sizes, options):
        outgoing, incoming = (
            tensor.split(sizes or len(tensor) // len(self._ranks))
            for tensor, sizes in ((given, given_sizes), (output, output_sizes))
        )
        return self._collective("all_to_all", outgoing, incoming, options)

    # Their names in torch 2.11.
    _reduce_scatter_base, _allgather_base, alltoall_base = reduce_scatter_single, all_gather_single, all_to_all_single

    def send(self, tensors, peer, tag):
        return self._transfer([(peer, tensors[0])], [], peer)

    def recv(self, tensors, peer, tag):
        return self._transfer([], [(peer, tensors[0])], peer)

    def abort(self):
        self._is_aborted = True
        self._board.withdraw()

    def run_batch(self, sends, receives):
        if not self._is_set_up:  # The first call sets the communicator up, which takes every member.
            self._set_up((sends + receives)[0][1])
        return self._transfer(sends, receives, None)

    def _cuts(self, mine, whole):
        require(mine.numel() * len(self._ranks) == whole.numel(), "NCCL takes only even cuts")
        require(mine.dtype == whole.dtype and whole.is_contiguous(), "NCCL takes contiguous tensors of one dtype")
        cuts = whole.view(len(self._ranks), mine.numel()).unbind()
        if memory_of(mine) is memory_of(whole) and 0 <= mine.data_ptr() - whole.data_ptr() < whole.nbytes:
            require(mine.data_ptr() == cuts[self._me].data_ptr(), "in place, NCCL takes only the rank's own cut")
        return cuts

    def _reduce(self, name, outgoing, result, options):
        combine = next((function for kind, function in _REDUCTIONS if options.reduceOp == kind), None)
        require(combine, "this reduction is not simulated")
        return self._collective(name, outgoing, [result for _ in self._everyone], options, combine)

    def _set_up(self, tensor):
        """Ranks tell each other their cards, since NCCL refuses two on one."""
        self._is_set_up = True
        card = f"{os.environ.get('NCCL_HOSTID')} {device_of(tensor)}".ljust(64).encode()
        with unobserved():
            mine = torch.frombuffer(bytearray(card), dtype=torch.uint8)
            pairs = [(peer, mine) for peer in self._everyone]
            cards = self._exchange("the first call of a group", _COLLECTIVE_TAG, pairs, pairs)
            require(sum(torch.equal(mine, other) for other in cards) == 1, "NCCL refuses two ranks on one GPU")

    def _collective(self, name, outgoing, incoming, options, combine=None):
        stream = self._launch(name, outgoing, incoming, "all" if options.asyncOp else None)
        if not self._is_set_up:
            self._set_up(outgoing[0])
        with unobserved():
            arrived = self._exchange(name, _COLLECTIVE_TAG, list(enumerate(outgoing)), list(enumerate(incoming)))
            _deliver(incoming, [reduce(combine, arrived)] if combine else arrived)
        return Work(stream)

    def _transfer(self, sends, receives, peer):
        if peer is not None and hasattr(_batch, "sends"):
            _batch.sends += sends
            _batch.receives += receives
            return None
        name = " and ".join(verb for verb, pairs in (("send", sends), ("recv", receives)) if pairs)
        outgoing, incoming = ([tensor for _, tensor in pairs] for pairs in (sends, receives))
        stream = self._launch(name, outgoing, incoming, "all" if peer is None else f"peer {peer}")
        with unobserved():  # A batch and a lone transfer use different communicators, and so never match.
            _deliver(incoming, self._exchange(name, _TRANSFER_TAG + (peer is None), sends, receives))
        return Work(stream)

    def _launch(self, name, reads, writes, own_stream):
        """On the current stream, or after it on the one of NCCL's own that is named."""
        if self._is_aborted:
            raise dist.DistBackendError("NCCL communicator was aborted")
        tensors = [*reads, *writes]
        devices = {device_of(tensor) for tensor in tensors}
        require(len(devices) == 1 and None not in devices, f"mixed devices: NCCL's {name} takes tensors on one GPU")
        require(all(tensor.is_contiguous() for tensor in tensors), f"NCCL's {name} takes contiguous tensors")
        require(thread.capture is None, f"NCCL's {name} inside a graph capture is not simulated")
        note("nccl", name.partition(" of ")[0])
        stream = current = current_stream(*devices)
        if own_stream:
            stream = self._streams.setdefault(own_stream, Stream(current.device, name="NCCL's stream"))
            stream.wait_stream(current)
        launch(stream, accesses_of(reads, writes))
        return stream

    def _exchange(self, name, tag, sends, receives):
        """What arrives for each of `receives`. It returns when every peer has made the same call."""
        messages, parcels, arrived = [], [], []
        to_myself = [tensor.clone() for peer, tensor in sends if peer == self._me]
        for is_send, (peer, tensor) in [(True, pair) for pair in sends] + [(False, pair) for pair in receives]:
            if peer == self._me:
                arrived += [] if is_send else [to_myself.pop(0).view(tensor.shape)]
                continue
            parcel = torch.empty(tensor.nbytes + 1, dtype=torch.uint8)  # One more, so that none is empty.
            values = parcel[:-1].view(tensor.dtype).view(tensor.shape)
            values.copy_(tensor) if is_send else arrived.append(values)
            route = f"{self._me}>{peer}" if is_send else f"{peer}>{self._me}"
            signature = f"{name if tag == _COLLECTIVE_TAG else 'a transfer'} [{tensor.nbytes} bytes]"
            messages.append(Message(f"{self._name} {tag} {route}", self._ranks[peer], signature))
            parcels.append((self._gloo.send if is_send else self._gloo.recv, parcel, peer))
        with self._board.blocking(f"{name} on ranks {self._ranks}", messages):
            for work in [start([parcel], peer, tag) for start, parcel, peer in parcels]:
                work.wait()
        return arrived


def _deliver(targets, values):
    with lock:
        for target, value in zip(targets, values, strict=False):
            target.copy_(value)


def _routed(name):
    """A method of ProcessGroup that goes to the group's communicator, if it stands for an NCCL group."""
    real = getattr(ProcessGroup, name)

    def method(group, *args, **options):
        if group in _communicators:
            if not hasattr(Communicator, name):
                fail(f"NCCL's {name} is not simulated")
            return getattr(_communicators[group], name)(*args, **options)
        tensors = tensors_in(args)
        require(not any(map(device_of, tensors)), f"mixed devices: gloo's {name} is given a tensor on the GPU")
        touch_from_host(tensors)
        with torch._C._DisableTorchDispatch():
            return real(group, *args, **options)

    return method


def _making_groups(make, backend_position):
    @wraps(make)
    def made(*args, **options):
        args = list(args)
        holder, key = (args, backend_position) if len(args) > backend_position else (options, "backend")
        backend = holder[key] if holder is args else options.get(key)
        if is_nccl := backend == "nccl" or (backend is None and dist.group.WORLD in list(_communicators)):
            holder[key] = "gloo"
            options.pop("device_id", None)
        result = make(*args, **options)
        if is_nccl and isinstance(group := result or dist.group.WORLD, ProcessGroup):
            _communicators[group] = Communicator(group)
        return result

    return made


def _batched(real):
    def batch_isend_irecv(operations):
        if (communicator := _communicators.get(operations[0].group or dist.group.WORLD)) is None:
            return real(operations)
        sends, receives = _batch.sends, _batch.receives = [], []
        try:
            real(operations)
        finally:
            del _batch.sends, _batch.receives
        return [communicator.run_batch(sends, receives)]

    return batch_isend_irecv


def replacements():
    simulated = ["allreduce", "reduce_scatter_single", "all_gather_single", "allgather", "broadcast"]
    simulated += ["all_to_all_single", "send", "recv", "abort"]
    simulated += ["_reduce_scatter_base", "_allgather_base", "alltoall_base"]
    others = ["alltoall", "barrier", "gather", "gather_single", "reduce", "reduce_scatter", "scatter"]
    yield ProcessGroup, {name: _routed(name) for name in simulated + others if hasattr(ProcessGroup, name)}
    functions = {
        "init_process_group": _making_groups(dist.init_process_group, 0),
        "new_group": _making_groups(dist.new_group, 2),
        "batch_isend_irecv": _batched(dist.batch_isend_irecv),
    }
    yield dist, functions | {"is_nccl_available": lambda: True}
    yield distributed_c10d, functions
