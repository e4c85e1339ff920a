"""The load of the experts, as metrics.jsonl holds it."""

from torch import Tensor

from plait.monitor.metrics import Record

# DeepSeek-V3 has 15,000 counts, which are too many for every line.
STEPS_BETWEEN_COUNTS = 100


def load_metrics(tokens: Tensor, aux_loss: float | None, *, with_counts: bool) -> Record:
    """`tokens` is [layers with experts, experts]. A load of 1 is the mean of its layer."""
    loads = tokens / tokens.double().mean(1, keepdim=True)
    record: Record = {"expert_load_max": loads.max().item(), "expert_load_min": loads.min().item()}
    if aux_loss is not None:
        record["router_aux_loss"] = aux_loss
    if with_counts:
        record["expert_tokens"] = tokens.tolist()
    return record
